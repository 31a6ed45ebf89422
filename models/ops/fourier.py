"""A 7×7 convolution of a mostly empty map. A CPU computes it in the Fourier domain, on the occupied tiles only.

A tile of 10 cells has an output of 16. Along each axis, the 16 frequencies take 23 real products (three for a complex
one), so a tile needs 529 matrix products where its 100 cells would need 4,900.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

TILE_SIZE = 10
KERNEL_SIZE = 7
OUTPUT_TILE_SIZE = TILE_SIZE + KERNEL_SIZE - 1
PADDING = KERNEL_SIZE // 2


def _create_transforms() -> tuple[np.ndarray, np.ndarray]:
    """Return the matrix (23, 16) that gives the factors of the products, and the inverse (16, 23) for the products."""
    size = OUTPUT_TILE_SIZE
    angles = 2 * np.pi / size * np.outer(np.arange(size // 2 + 1), np.arange(size))
    real = np.cos(angles[[0, -1]])  # the two frequencies without an imaginary part
    cos = np.cos(angles[1:-1])
    sin = np.sin(angles[1:-1])
    inverse = np.concatenate([real, 2 * (cos + sin), 2 * (sin - cos), -2 * sin]).T / size
    return np.concatenate([real, cos, -sin, cos - sin]), inverse


_FORWARD_TRANSFORM, _INVERSE_TRANSFORM = _create_transforms()


def prepare_kernel(weight: Tensor) -> Tensor:
    """Return `weight` (out_channels, in_channels, 7, 7) in the form that `convolve_cells` takes on its device."""
    if not weight.is_cpu:
        return weight
    with torch.autocast("cpu", enabled=False):
        flipped_transform = _FORWARD_TRANSFORM[:, KERNEL_SIZE - 1 :: -1]
        return _transform_both_axes(flipped_transform, weight.permute(2, 3, 1, 0)).flatten(0, 1)


def scatter_cells(values: Tensor, cell_indices: Tensor, shape: tuple[int, int, int]) -> Tensor:
    """Return the dense maps (*shape, channels) of the cells that `convolve_cells` takes."""
    dense = values.new_zeros(math.prod(shape), values.shape[1]).index_copy_(0, cell_indices, values)
    return dense.view(*shape, -1)


def convolve_cells(values: Tensor, cell_indices: Tensor, shape: tuple[int, int, int], kernel: Tensor) -> Tensor:
    """Convolve maps that are zero except in some cells.

    Args:
        values: The features of those cells, of shape (N, in_channels).
        cell_indices: Their distinct row-major indices into `shape`, of shape (N,).
        shape: The maps' batch size, height and width.
        kernel: The result of `prepare_kernel`.

    Returns:
        Tensor of shape (batch_size, out_channels, height, width).
    """
    batch_size, height, width = shape
    in_channels = values.shape[1]
    if not values.is_cpu:
        return F.conv2d(scatter_cells(values, cell_indices, shape).permute(0, 3, 1, 2), kernel, padding=PADDING)

    batch_indices = cell_indices // (height * width)
    rows = cell_indices // width % height
    columns = cell_indices % width
    # The canvas has a margin for the tiles' outputs. A tile is identified by the index of its corner in the canvas.
    canvas_height = height + OUTPUT_TILE_SIZE
    canvas_width = width + OUTPUT_TILE_SIZE
    corner_rows = batch_indices * canvas_height + rows - rows % TILE_SIZE
    corners, tile_indices = (corner_rows * canvas_width + columns - columns % TILE_SIZE).unique(return_inverse=True)
    tiles = kernel.new_zeros(TILE_SIZE * TILE_SIZE * len(corners), in_channels)
    indices_in_tile = rows % TILE_SIZE * TILE_SIZE + columns % TILE_SIZE
    tiles.index_copy_(0, indices_in_tile * len(corners) + tile_indices, values.to(kernel.dtype))

    with torch.autocast("cpu", enabled=False):  # terms of the transforms cancel, which needs float32
        tiles = tiles.view(TILE_SIZE, TILE_SIZE, len(corners), in_channels)
        factors = _transform_both_axes(_FORWARD_TRANSFORM[:, :TILE_SIZE], tiles)
        products = torch.unflatten(factors.flatten(0, 1) @ kernel, 0, factors.shape[:2])
        output_tiles = _transform_both_axes(_INVERSE_TRANSFORM, products)  # (16, 16, tile_count, out_channels)

    offsets = torch.arange(OUTPUT_TILE_SIZE)
    canvas_indices = (offsets[:, None, None] * canvas_width + offsets[:, None] + corners).flatten()
    canvas = output_tiles.new_zeros(batch_size * canvas_height * canvas_width, output_tiles.shape[-1])
    canvas.index_add_(0, canvas_indices, output_tiles.flatten(0, 2))
    canvas = canvas.view(batch_size, canvas_height, canvas_width, -1)
    return canvas[:, PADDING : PADDING + height, PADDING : PADDING + width].permute(0, 3, 1, 2)


def _transform_both_axes(matrix: np.ndarray, x: Tensor) -> Tensor:
    """Apply `matrix` (m, n) to the first two axes of `x` (n, n, ...), giving (m, m, ...)."""
    output_size, input_size = matrix.shape
    transform = x.new_tensor(matrix.copy())
    intermediate = (transform @ x.flatten(1)).view(output_size, input_size, x.shape[2:].numel())
    return torch.bmm(transform.expand(output_size, -1, -1), intermediate).view(output_size, output_size, *x.shape[2:])
