"""torchvision's AlexNet."""

from collections.abc import Mapping

import torch
import torchvision


def create_alexnet(weights: Mapping[str, torch.Tensor]) -> torch.nn.Module:
    """Return the layers up to the ReLU of fc7, in evaluation mode."""
    with torch.device("meta"):
        model = torchvision.models.alexnet()
    del model.classifier[6]
    model.load_state_dict({key: weights[key] for key in model.state_dict()}, assign=True)
    # Adaptive pooling has no effect on 227 x 227 crops, and would only add time.
    model.avgpool = torch.nn.Identity()
    return model.eval()
