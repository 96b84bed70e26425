import numpy as np
import torch
from random_boxes import generate_boxes
from torchvision.models.detection import _utils as torchvision_utils

from rcnn.stages.ops.box_coder import BoxCoder


def test_box_coder_agrees_with_torchvision():
    rng = np.random.default_rng(0)
    proposals, targets = (generate_boxes(rng, 50, 200, 100) for _ in range(2))
    coder = BoxCoder((10, 9, 5, 4))
    reference = torchvision_utils.BoxCoder(coder.weights)
    deltas = reference.encode_single(torch.from_numpy(targets), torch.from_numpy(proposals))
    np.testing.assert_allclose(coder.encode(proposals, targets), deltas, rtol=1e-4, atol=1e-4)
    deltas[0, 2:] = 1000  # Clamped before `exp`.
    expected = reference.decode_single(deltas, torch.from_numpy(proposals))
    np.testing.assert_allclose(coder.decode(proposals, deltas.numpy()), expected, rtol=1e-5, atol=1e-3)
