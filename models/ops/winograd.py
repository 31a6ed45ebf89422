"""A 3×3 convolution by Winograd's F(4×4, 3×3) (Lavin and Gray, CVPR 2016), for inference on a CPU.

It needs a quarter of the multiplications in the product over channels, so it suits layers with many channels.
Its rounding error in float32 is about 1e-5 of the largest output.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from segwright.models.ops.devices import should_use_cpu_form

OUTPUT_TILE_LENGTH = 4
INPUT_TILE_LENGTH = 6
TILES_PER_STRIP = 128  # the transformed tiles of a strip stay in the CPU's cache

# The one-dimensional transforms for the interpolation points 0, ±1, ±2 and infinity
_INPUT_TRANSFORM = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_KERNEL_TRANSFORM = (
    (1 / 4, 0, 0),
    (-1 / 6, -1 / 6, -1 / 6),
    (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6),
    (1 / 24, -1 / 12, 1 / 6),
    (0, 0, 1),
)
_OUTPUT_TRANSFORM = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))


def should_use_winograd(x: Tensor) -> bool:
    """Return whether `x` is in an eager float32 pass on a CPU without gradients."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return False
    return should_use_cpu_form(x) and x.dtype == torch.float32


class WinogradConvolution:
    """A convolution with `weight` (out_channels, in_channels, 3, 3), stride 1 and padding 1."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self._input_transform = weight.new_tensor(_INPUT_TRANSFORM)
        self._output_transform = weight.new_tensor(_OUTPUT_TRANSFORM)
        kernels = _transform_tiles(weight.new_tensor(_KERNEL_TRANSFORM), weight.permute(2, 3, 1, 0))
        self._weight = kernels.flatten(0, 1)  # (36, in_channels, out_channels)
        self._bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        """Convolve `x` of shape (N, H, W, in_channels). Return (N, H, W, out_channels), which may be a strided view."""
        image_count, height, width, _ = x.shape
        padded = F.pad(x, (0, 0, 1, 1 + -width % OUTPUT_TILE_LENGTH, 1, 1 + -height % OUTPUT_TILE_LENGTH))
        tiles = padded.unfold(1, INPUT_TILE_LENGTH, OUTPUT_TILE_LENGTH).unfold(2, INPUT_TILE_LENGTH, OUTPUT_TILE_LENGTH)
        row_count, column_count = tiles.shape[1:3]
        output = x.new_empty(
            image_count, row_count, OUTPUT_TILE_LENGTH, column_count, OUTPUT_TILE_LENGTH, len(self._bias)
        )
        strip_height = max(TILES_PER_STRIP // column_count, 1)
        for image_tiles, image_output in zip(tiles, output, strict=True):
            for strip, strip_output in zip(
                image_tiles.split(strip_height), image_output.split(strip_height), strict=True
            ):
                self._convolve_tiles(strip.permute(3, 4, 0, 1, 2), strip_output.permute(1, 3, 0, 2, 4))
        return output.flatten(3, 4).flatten(1, 2)[:, :height, :width]

    def _convolve_tiles(self, tiles: Tensor, output: Tensor) -> None:
        """Read `tiles` (6, 6, rows, columns, in_channels), and write `output` (4, 4, rows, columns, out_channels)."""
        element_count, in_channels, _ = self._weight.shape
        transformed = _transform_tiles(self._input_transform, tiles)
        products = transformed.view(element_count, -1, in_channels) @ self._weight
        output_tiles = _transform_tiles(self._output_transform, products.view(*tiles.shape[:-1], -1))
        torch.add(output_tiles, self._bias, out=output)


def _transform_tiles(matrix: Tensor, tiles: Tensor) -> Tensor:
    """Apply `matrix` (m, n) along both leading axes of `tiles` (n, n, ...). Return (m, m, ...)."""
    output_length, input_length = matrix.shape
    rows = (matrix @ tiles.reshape(input_length, -1)).view(output_length, input_length, -1)
    return torch.bmm(matrix.expand(output_length, -1, -1), rows).view(output_length, output_length, *tiles.shape[2:])
