"""Everything in Point Transformer V3 whose shape depends on the coordinates, computed before its first layer."""

from collections.abc import Sequence
from itertools import accumulate, zip_longest
from typing import Any

import torch
from torch import Tensor

from segwright.common.errors import UserError
from segwright.models.minkowski.ptv3.config import CURVES, Curve, PointTransformerConfig
from segwright.models.minkowski.ptv3.curves import MAX_DEPTH, compute_curve_codes
from segwright.models.ops.devices import copy_to_device
from segwright.models.ops.sparse import cube
from segwright.models.ops.sparse.voxels import Voxels, build_pyramid

STEM_SIZE = 5
BLOCK_KERNEL_SIZE = 3
STEM_OFFSETS = cube(*[STEM_SIZE] * 3, last_axis_fastest=True)
BLOCK_OFFSETS = cube(*[BLOCK_KERNEL_SIZE] * 3, last_axis_fastest=True)
STRIDE = (2, 2, 2)


def compute_indices(
    config: PointTransformerConfig, coords: Tensor, level_curves: Sequence[Sequence[Curve]] | None = None
) -> dict[str, Any]:
    """Find the voxels of all levels, their neighbors and their patches, with four host synchronizations.

    Each cloud is moved to the origin, and has its own curves and patches, so the clouds of a batch never interact.

    Args:
        config: The model's settings.
        coords: Integer tensor of shape (N, 4), batch index first, with N > 0.
        level_curves: For each level, the order in which its blocks use the curves. By default `config.curves`.

    Returns:
        Under the names of docs/export.md, a `KernelMap` for each `stem` and `block`, and a tensor for the others.
        `mask_L` exists only if the patches of level L differ in length.
    """
    shape = config.shape
    level_count = len(shape.encoder_depths)
    cells, max_cells = _move_clouds_to_origin(coords.long())
    levels, first_rows, voxel_indices = build_pyramid(cells, STRIDE, level_count)
    cloud_bounds = torch.arange(len(max_cells) + 1, device=coords.device)
    cloud_starts = torch.stack([torch.searchsorted(voxels.cells[:, 0].contiguous(), cloud_bounds) for voxels in levels])
    *level_row_counts, host_max_cells = torch.cat([cloud_starts.diff(), max_cells[None]]).tolist()
    level_codes = _compute_level_codes(config, levels, host_max_cells)

    indices: dict[str, Any] = {"first": first_rows, "rows": voxel_indices}
    if config.family == "ptv3":
        indices["stem_0"] = levels[0].get_submanifold_map(STEM_OFFSETS)
    block_counts = zip_longest(shape.encoder_depths, shape.decoder_depths if config.decoder else (), fillvalue=0)
    for level, (voxels, row_counts, depths) in enumerate(zip(levels, level_row_counts, block_counts, strict=True)):
        if level:
            indices[f"children_{level}"] = voxels.get_strided_map(cube(*STRIDE)).neighbors.table
            indices[f"parents_{level}"] = voxels.parents
        indices[f"block_{level}"] = voxels.get_submanifold_map(BLOCK_OFFSETS)
        if config.position_bias:
            indices[f"cells_{level}"] = voxels.cells[:, 1:].T.int()
        curves = (level_curves[level] if level_curves else config.curves)[: max(depths)]
        orders = torch.stack([level_codes[level][CURVES.index(curve)].argsort() for curve in curves])
        if len(row_counts) > 1:
            orders = orders.gather(1, voxels.cells[:, 0][orders].argsort(stable=True))
        patches, slots, mask = split_into_patches(row_counts, config.patch_size, coords.device)
        indices[f"patches_{level}"] = orders[:, patches]
        indices[f"slots_{level}"] = torch.empty_like(orders).scatter_(1, orders, slots.expand_as(orders))
        if mask is not None:
            indices[f"mask_{level}"] = mask
    return indices


def split_into_patches(
    row_counts: Sequence[int], patch_size: int, device: torch.device
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Cut consecutive clouds into patches of equal length, without a host synchronization.

    A cloud's last patch holds its last `patch_size` rows, and so overlaps the one before. A smaller cloud is padded.

    Args:
        row_counts: The number of rows of each cloud.
        patch_size: The largest patch length.
        device: Where to create the results.

    Returns:
        The rows of each patch, of shape (patch_count, length); the index of each row's own entry in the flattened
        patches; and a mask like the first that is false for padding, or None if there is no padding.
    """
    length = min(patch_size, max(row_counts))
    patch_ranges: list[tuple[int, int]] = []
    slot_shifts = []
    query_counts = []
    for cloud_stop, row_count in zip(accumulate(row_counts), row_counts, strict=True):
        cloud_start = cloud_stop - row_count
        for query_start in range(cloud_start, cloud_stop, length):
            stop = min(query_start + length, cloud_stop)
            start = max(stop - length, cloud_start)
            slot_shifts.append(len(patch_ranges) * length - start)
            query_counts.append(stop - query_start)
            patch_ranges.append((start, stop))
    starts, stops = copy_to_device(patch_ranges, device)[:, :, None].unbind(1)
    patches = starts + torch.arange(length, device=device)
    shifts, repeats = copy_to_device([slot_shifts, query_counts], device)
    total_count = sum(row_counts)
    slots = torch.arange(total_count, device=device) + shifts.repeat_interleave(repeats, output_size=total_count)
    if min(row_counts) >= length:
        return patches, slots, None
    return patches.minimum(stops - 1), slots, patches < stops


def _move_clouds_to_origin(coords: Tensor) -> tuple[Tensor, Tensor]:
    """Return `coords` with consecutive batch indices and each cloud's minimum at 0, and each cloud's largest value."""
    batch_indices, clouds = coords[:, 0].unique(return_inverse=True)
    cells = coords[:, 1:]
    limits = cells.new_empty(len(batch_indices), 3)
    index = clouds[:, None].expand_as(cells)
    lower = limits.scatter_reduce(0, index, cells, "amin", include_self=False)
    upper = limits.scatter_reduce(0, index, cells, "amax", include_self=False)
    return torch.cat([clouds[:, None], cells - lower[clouds]], 1), (upper - lower).amax(1)


def _compute_level_codes(
    config: PointTransformerConfig, levels: Sequence[Voxels], max_cells: Sequence[int]
) -> Sequence[Tensor]:
    """Return the codes of each level, of shape (4, voxel_count). All levels share one sequence of kernel launches."""
    depths = [[config.compute_curve_depth(max_cell, level) for max_cell in max_cells] for level in range(len(levels))]
    max_depth = max(depths[0])
    if max_depth > MAX_DEPTH:
        raise UserError(
            f"A cloud spans {max(max_cells) + 1:,} voxels along one axis, and model.architecture=ptv3 takes fewer than "
            f"{2**MAX_DEPTH:,}. Remove its outliers, split it, or increase data.voxel."
        )
    cloud_depths = copy_to_device(depths, levels[0].cells.device)
    row_depths = torch.cat([cloud_depths[level][voxels.cells[:, 0]] for level, voxels in enumerate(levels)])
    codes = compute_curve_codes(torch.cat([voxels.cells[:, 1:] for voxels in levels]), row_depths, max_depth)
    return codes.split_with_sizes([len(voxels.cells) for voxels in levels], 1)
