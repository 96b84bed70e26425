"""The default length of training. Imports neither numpy nor torch."""

from typing import Literal

# Steps per training image and the minimum step count, by input: warped crops, stored feature maps, or whole
# images through a trainable backbone.
_DEFAULTS = {"crops": (2, 300), "maps": (4, 1000), "images": (3, 300)}


def resolve_step_count(
    steps: int | None, image_count: int, inputs: Literal["crops", "maps", "images"]
) -> int:
    """Return the setting `steps` or, if it is None, the default for `image_count` training images."""
    steps_per_image, min_steps = _DEFAULTS[inputs]
    return max(min_steps, steps_per_image * image_count) if steps is None else steps
