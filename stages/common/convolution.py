"""The geometry of a convolutional block, which a backbone and its kernel share."""

from typing import NamedTuple


class Convolution(NamedTuple):
    """A convolution with its ReLU and, if `is_pooled`, max pooling."""

    in_channels: int
    out_channels: int
    kernel_size: int
    stride: int
    padding: int
    is_pooled: bool

    @property
    def weight_shape(self) -> tuple[int, int, int, int]:
        """The shape of `nn.Conv2d.weight`."""
        return self.out_channels, self.in_channels, self.kernel_size, self.kernel_size
