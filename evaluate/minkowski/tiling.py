"""Division of a large scene into overlapping tiles. Coordinates are not shifted, so the strided grids stay aligned."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor


class Tile(NamedTuple):
    voxel_indices: Tensor  # (T,): rows of the scene
    core_mask: Tensor  # (T,): False for the voxels that only provide context


def iterate_tiles(positions: Tensor, max_voxel_count: int, overlap: int) -> Iterator[Tile]:
    """Split a scene recursively at the median of its longest axis.

    Args:
        positions: Integer voxel coordinates of shape (V, 3).
        max_voxel_count: Tile size, including context, above which a tile is split.
        overlap: Width of the context, in voxels.

    Yields:
        Tiles whose cores contain each voxel exactly once.
    """
    voxel_indices = torch.arange(len(positions), device=positions.device)
    pending_tiles = [Tile(voxel_indices, torch.ones_like(voxel_indices, dtype=torch.bool))]
    while pending_tiles:
        tile = pending_tiles.pop()
        halves = _split_tile(tile, positions, overlap) if len(tile.voxel_indices) > max_voxel_count else []
        if halves:
            pending_tiles += halves
        else:
            yield tile


def _split_tile(tile: Tile, positions: Tensor, overlap: int) -> list[Tile]:
    """Return two halves, or none if the core is no wider than `overlap`, where splitting only duplicates context."""
    voxel_indices, core_mask = tile
    lower, upper = positions[voxel_indices[core_mask]].aminmax(dim=0)
    axis = int((upper - lower).argmax())
    if upper[axis] - lower[axis] <= overlap:
        return []
    coordinates = positions[voxel_indices, axis]
    threshold = coordinates[core_mask].median().clamp(max=upper[axis] - 1)
    lower_mask = coordinates <= threshold + overlap
    upper_mask = coordinates > threshold - overlap
    return [
        Tile(voxel_indices[lower_mask], (core_mask & (coordinates <= threshold))[lower_mask]),
        Tile(voxel_indices[upper_mask], (core_mask & (coordinates > threshold))[upper_mask]),
    ]
