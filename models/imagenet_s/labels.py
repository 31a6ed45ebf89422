"""Convert logits to labels at an image's full size, without allocating logits of that size.

Inside the tile between four neighboring logits, every class is the same convex combination of its four corners. A
class that exceeds a reference class at no corner is therefore the argmax nowhere in the tile. On natural images, only
a few classes per tile remain to be interpolated.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_TILE_LENGTH = 64  # pixels
# The number of values that are interpolated at once
CPU_CHUNK_SIZE = 1 << 19
GPU_CHUNK_SIZE = 1 << 26


def full_size_labels(logits: Tensor, size: tuple[int, int], max_res: int = 1000) -> Tensor:
    """Return the argmax of the bilinearly resized logits. A tie goes to the lowest class id.

    Args:
        logits: Float tensor of shape (num_classes, h, w).
        size: The height and width of the result.
        max_res: Above `max_res`² pixels, the argmax is taken at a long side of `max_res` and then resized, as in the
            benchmark's protocol. 0 disables this.

    Returns:
        int16 tensor of shape `size`, on the device of `logits`.
    """
    argmax_size = get_argmax_size(size, max_res)
    return resize_to_nearest(_upsample_and_argmax(logits, *argmax_size)[None], size)[0]


def compute_full_size_probabilities(logits: Tensor, size: tuple[int, int], max_res: int) -> Tensor:
    """Return the softmax of the resized logits, as float32 of shape (num_classes, *size).

    The arguments are those of `full_size_labels`, whose result is the argmax of this one up to rounding.
    """
    argmax_size = get_argmax_size(size, max_res)
    probabilities: Tensor = F.interpolate(logits[None].float(), argmax_size, mode="bilinear").softmax(1)
    return resize_to_nearest(probabilities[0], size)


def resize_to_nearest(maps: Tensor, size: tuple[int, int]) -> Tensor:
    """Return labels or probabilities of shape (channels, h, w) resized to `size`, in the same type."""
    if maps.shape[1:] == tuple(size):
        return maps
    resized_maps: Tensor = F.interpolate(maps[None].float(), size, mode="nearest")
    return resized_maps[0].to(maps.dtype)


def get_argmax_size(size: tuple[int, int], max_res: int) -> tuple[int, int]:
    """Return the (height, width) at which labels of `size` are computed. See `full_size_labels`."""
    height, width = size
    if not max_res or height * width <= max_res**2:
        return height, width
    return max(1, max_res * height // max(size)), max(1, max_res * width // max(size))


class _AxisTiling(NamedTuple):
    """One image axis, divided into spans of pixels that lie between the same two logits."""

    logit_indices: Tensor  # (span_count, 2): those two logits
    weights: Tensor  # (span_count, max_span_length): each pixel's interpolation weight of the second logit
    pixel_indices: Tensor  # (pixel_count,): each pixel's index into the flattened `weights`


def _tile_axis(logit_count: int, pixel_count: int, device: torch.device) -> _AxisTiling:
    coordinates = (torch.arange(pixel_count) + 0.5) * (logit_count / pixel_count) - 0.5
    lower_indices = coordinates.floor().long()
    offsets = (torch.arange(pixel_count) - torch.searchsorted(lower_indices, lower_indices)) % MAX_TILE_LENGTH
    is_span_start = offsets == 0
    span_indices = is_span_start.cumsum(0) - 1
    max_span_length = int(offsets.max()) + 1
    weights = torch.zeros(int(span_indices[-1]) + 1, max_span_length)
    weights[span_indices, offsets] = coordinates - lower_indices
    logit_indices = (lower_indices[is_span_start, None] + torch.arange(2)).clamp(0, logit_count - 1)
    pixel_indices = span_indices * max_span_length + offsets
    return _AxisTiling(*(tensor.to(device, non_blocking=True) for tensor in (logit_indices, weights, pixel_indices)))


def _upsample_and_argmax(logits: Tensor, height: int, width: int) -> Tensor:
    num_classes, logit_rows, logit_columns = logits.shape
    logits = logits.permute(1, 2, 0).float().nan_to_num(0, 1e30, -1e30).contiguous().flatten(0, 1)
    rows = _tile_axis(logit_rows, height, logits.device)
    columns = _tile_axis(logit_columns, width, logits.device)
    tile_height = rows.weights.shape[1]
    tiles_per_row, tile_width = columns.weights.shape
    # (tile_count, 4): top left, top right, bottom left and bottom right
    corner_indices = (rows.logit_indices[:, None, :, None] * logit_columns + columns.logit_indices[:, None]).view(-1, 4)

    chunk_size = CPU_CHUNK_SIZE if logits.is_cpu else GPU_CHUNK_SIZE
    corner_chunks = corner_indices.split(max(1, chunk_size // (4 * num_classes)))
    is_candidate = torch.cat([_find_candidate_classes(logits, chunk) for chunk in corner_chunks])
    candidate_counts = is_candidate.sum(1)
    candidate_ids = is_candidate.nonzero()[:, 1]  # of all tiles, concatenated
    candidate_starts = candidate_counts.cumsum(0) - candidate_counts
    tile_labels = candidate_ids[candidate_starts].short()[:, None, None].repeat(1, tile_height, tile_width)

    # Tiles are processed by descending candidate count, so that the tiles of a chunk need little padding.
    sorted_counts, tile_order = candidate_counts.sort(descending=True, stable=True)
    host_counts = sorted_counts.tolist()
    start = 0
    while start < len(host_counts) and host_counts[start] > 1:
        max_count = host_counts[start]
        tiles = tile_order[start : start + max(1, chunk_size // (max_count * tile_height * tile_width))]
        offsets = torch.arange(max_count, device=logits.device).minimum(candidate_counts[tiles, None] - 1)
        class_ids = candidate_ids[candidate_starts[tiles, None] + offsets]  # (tiles, max_count); the last id repeats
        corner_logits = logits[corner_indices[tiles, :, None], class_ids[:, None]]
        row_weights = rows.weights[tiles // tiles_per_row]
        column_weights = columns.weights[tiles % tiles_per_row]
        best_candidates = _argmax_last_axis(_interpolate_tiles(corner_logits, row_weights, column_weights))
        tile_labels[tiles] = class_ids.short().gather(1, best_candidates.flatten(1)).view(-1, tile_height, tile_width)
        start += len(tiles)

    padded_labels = tile_labels.view(-1, tiles_per_row, tile_height, tile_width).transpose(1, 2)
    padded_labels = padded_labels.reshape(-1, tiles_per_row * tile_width)
    return padded_labels.index_select(0, rows.pixel_indices).gather(1, columns.pixel_indices.expand(height, -1))


def _find_candidate_classes(logits: Tensor, corner_indices: Tensor) -> Tensor:
    """Find the classes that can be the argmax inside each tile.

    The reference is the class with the highest minimum over the tile's corners.

    Args:
        logits: Float tensor of shape (pixel_count, num_classes).
        corner_indices: Rows of `logits` at each tile's corners, of shape (tile_count, 4).

    Returns:
        Boolean mask of shape (tile_count, num_classes).
    """
    corner_logits = F.embedding(corner_indices, logits)  # (tile_count, 4, num_classes)
    reference_ids = _argmax_last_axis(corner_logits.amin(1))[:, None]
    reference_logits = corner_logits.gather(2, reference_ids[:, None].expand(-1, 4, 1))
    max_margins = corner_logits.sub_(reference_logits).amax(1)
    is_preferred_in_tie = torch.arange(logits.shape[1], device=logits.device) <= reference_ids
    return (max_margins > 0) | ((max_margins == 0) & is_preferred_in_tie)


def _interpolate_tiles(corner_logits: Tensor, row_weights: Tensor, column_weights: Tensor) -> Tensor:
    """Interpolate bilinearly between the corners of each tile.

    Args:
        corner_logits: Shape (tile_count, 4, candidate_count).
        row_weights: The weights of the bottom corners, of shape (tile_count, tile_height).
        column_weights: The weights of the right corners, of shape (tile_count, tile_width).

    Returns:
        Tensor of shape (tile_count, tile_height, tile_width, candidate_count).
    """
    left, right = corner_logits.view(len(corner_logits), 2, 2, 1, -1).unbind(2)
    top, bottom = torch.lerp(left, right, column_weights[:, None, :, None]).split(1, dim=1)
    return torch.addcmul(top, bottom - top, row_weights[:, :, None, None])


def _argmax_last_axis(values: Tensor) -> Tensor:
    """Unlike PyTorch's argmax, NumPy's uses the CPU's vector instructions."""
    return torch.from_numpy(values.detach().numpy().argmax(-1)) if values.is_cpu else values.argmax(-1)
