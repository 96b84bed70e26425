import copy

import pytest
import torch
from torch import nn

from rcnn.stages.backbones.layers import CONVOLUTIONS
from rcnn.stages.kernels.winograd_training import replace_layers_with_kernels


def assert_kernel_matches(layer, *input_shape):
    """Compare outputs and gradients twice, so that stale buffer content would show."""
    model = nn.Sequential(copy.deepcopy(layer))
    replace_layers_with_kernels(model, jobs=2)
    assert not isinstance(model[0], type(layer))
    for scale in (3, 1):
        inputs = (scale * torch.randn(input_shape)).requires_grad_()
        output_gradient = scale * torch.randn_like(layer(inputs))
        results = []
        for module in model, layer:
            outputs = module(inputs)
            results.append(
                [outputs, *torch.autograd.grad(outputs, [inputs, *module.parameters()], output_gradient)]
            )
        for actual, expected in zip(*results, strict=True):
            torch.testing.assert_close(actual, expected, rtol=0, atol=5e-4 * expected.abs().max().item())


@pytest.mark.parametrize(
    ("name", "count", "size"), [("conv2", 2, 27), ("conv3", 2, 13), ("conv4", 19, 3), ("conv5", 1, 14)]
)
def test_convolution_kernel_matches_conv2d(name, count, size):
    torch.manual_seed(0)
    layer = nn.Conv2d(*CONVOLUTIONS[name][:5])
    assert_kernel_matches(layer, count, layer.in_channels, size, size)


def test_linear_kernel_matches_linear():
    torch.manual_seed(0)
    assert_kernel_matches(nn.Linear(600, 530), 7, 600)
