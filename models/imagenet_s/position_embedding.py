"""Resize a ViT's position embedding, in forms that export for images of any size."""

import torch
import torch.nn.functional as F
from torch import Tensor

from segwright.common.torch_internals import is_exporting

SIZE_OFFSET = 0.1  # DINO adds this to the grid size when it computes the scale factor


def resize_position_embedding(
    embedding: Tensor, stored_size: tuple[int, int], grid_size: tuple[int, int], height_minus_width: int
) -> Tensor:
    """Resize the patch positions as DINO does: bicubically, unless the image is square and has the stored grid size.

    timm's own resizing would change a tenth of the labels that the published weights predict.

    Args:
        embedding: Shape (1, 1 + stored rows × stored columns, channels). The first position is the class token's.
        stored_size: The rows and columns of patches in `embedding`.
        grid_size: The rows and columns of patches in the image.
        height_minus_width: Of the image, in pixels.

    Returns:
        Tensor of shape (1, 1 + rows × columns, channels).
    """
    stored_rows, stored_columns = stored_size
    rows, columns = grid_size
    if not is_exporting() and (rows, columns, height_minus_width) == (stored_rows, stored_columns, 0):
        return embedding
    grid = torch.unflatten(embedding[:, 1:], 1, stored_size).permute(0, 3, 1, 2)
    if is_exporting():
        grid = _resize_with_symbolic_size(grid, rows, columns, height_minus_width)
    else:
        scale_factors = ((rows + SIZE_OFFSET) / stored_rows, (columns + SIZE_OFFSET) / stored_columns)
        grid = F.interpolate(grid, scale_factor=scale_factors, mode="bicubic")
    return torch.cat([embedding[:, :1], grid.flatten(2).mT], 1)


def resize_with_antialiasing(embedding: Tensor, stored_size: tuple[int, int], grid_size: tuple[int, int]) -> Tensor:
    """Resize patch positions of shape (1, stored rows × stored columns, channels) to `grid_size`, as timm does."""
    grid = torch.unflatten(embedding, 1, stored_size).permute(0, 3, 1, 2)
    row_matrix = _create_antialiasing_matrix(stored_size[0], grid_size[0], grid.device)
    column_matrix = _create_antialiasing_matrix(stored_size[1], grid_size[1], grid.device)
    with torch.autocast(grid.device.type, enabled=False):
        return (row_matrix @ grid.float() @ column_matrix.T).flatten(2).mT.to(embedding.dtype)


def _resize_with_symbolic_size(grid: Tensor, rows: int, columns: int, height_minus_width: int) -> Tensor:
    """Resize `grid` (1, channels, stored rows, stored columns) by two matrix products, which export with any size."""
    stored_rows, stored_columns = grid.shape[2:]
    # An exported graph cannot branch on the size. With an offset of 0, both matrices are identities.
    size_difference = abs(rows - stored_rows) + abs(columns - stored_columns) + abs(height_minus_width)
    offset = SIZE_OFFSET * torch.full((), size_difference).float().sign()
    row_matrix = _create_bicubic_matrix(stored_rows, rows, offset)
    column_matrix = _create_bicubic_matrix(stored_columns, columns, offset)
    return row_matrix @ grid @ column_matrix.T


def _create_bicubic_matrix(input_length: int, output_length: int, offset: Tensor) -> Tensor:
    """Return the (output_length, input_length) weights of PyTorch's bicubic kernel, whose parameter is -0.75."""
    coordinates = (torch.arange(output_length).float() + 0.5) * input_length / (offset + output_length) - 0.5
    taps = coordinates.floor()[:, None] + torch.arange(-1, 3)
    tap_weights = _evaluate_cubic_kernel((taps - coordinates[:, None]).abs(), -0.75)
    one_hot_taps = taps.clamp(0, input_length - 1)[..., None] == torch.arange(input_length)
    return (tap_weights[..., None] * one_hot_taps).sum(1)


def _create_antialiasing_matrix(input_length: int, output_length: int, device: torch.device) -> Tensor:
    """Return the (output_length, input_length) weights of PyTorch's bicubic kernel with `antialias=True`."""
    scale = input_length / torch.full((), output_length, device=device).float()
    coordinates = (torch.arange(output_length, device=device).float() + 0.5) * scale - 0.5
    distances = (torch.arange(input_length, device=device) - coordinates[:, None]).abs() / scale.clamp(min=1)
    weights = _evaluate_cubic_kernel(distances.clamp(max=2), -0.5)
    return weights / weights.sum(1, keepdim=True)


def _evaluate_cubic_kernel(distances: Tensor, slope: float) -> Tensor:
    """Return Keys's kernel at `distances` in [0, 2]. `slope` is its derivative at distance 1."""
    inner_weights = ((slope + 2) * distances - (slope + 3)) * distances * distances + 1
    outer_weights = slope * (((distances - 5) * distances + 8) * distances - 4)
    return torch.where(distances <= 1, inner_weights, outer_weights)
