"""Sort integer coordinates and find their neighbors, using collision-free keys.

Coordinates are packed into one int64 key if their range allows it. Otherwise the columns are split into groups, and
the key of each group is prefixed with the rank of the previous group's key.
"""

from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from segwright.models.ops.devices import copy_to_device
from segwright.models.ops.kernel_selection import Operator, get_kernel_selector
from segwright.models.ops.sparse.offsets import Offsets

# A CPU looks neighbors up in a dense grid, unless filling that would take longer than searching the keys.
MAX_GRID_CELLS = 1 << 26
MAX_GRID_CELLS_PER_LOOKUP = 2


class Bounds(NamedTuple):
    """Inclusive limits of each coordinate column. They are on the host, so using them needs no synchronization."""

    lower: list[int]
    upper: list[int]


class _KeyLayout(NamedTuple):
    """The key of a group of columns is `sum((coords - origin) * scales)`, which lies in `range(key_range)`."""

    scales: list[int]  # 0 for the columns of other groups
    origin: list[int]
    key_range: int

    def pack_keys(self, coords: Tensor) -> Tensor:
        """Convert coordinates of shape (row_count, column_count) to keys of shape (row_count,)."""
        if not coords.is_cpu:  # fewer kernel launches than the loop
            origin, scales = copy_to_device([self.origin, self.scales], coords.device)
            return coords.sub(origin).mul_(scales).sum(1)
        keys = coords.new_zeros(len(coords))
        for column, scale, lower in zip(coords.unbind(1), self.scales, self.origin, strict=True):
            keys.add_(column - lower, alpha=scale)
        return keys

    def compute_key_delta(self, offset: tuple[int, ...]) -> int:
        """Return the change of a key when its voxel moves by `offset`, which has no batch column."""
        return sum(scale * step for scale, step in zip(self.scales[1:], offset, strict=True))


def compute_bounds(coords: Tensor) -> Bounds:
    """Read the range of each column, with one host synchronization.

    Args:
        coords: Integer tensor of shape (row_count, column_count).

    Returns:
        The minimum and maximum of each column, or zeros if there are no rows.
    """
    if not len(coords):
        return Bounds([0] * coords.shape[1], [0] * coords.shape[1])
    return Bounds(*torch.stack(coords.aminmax(dim=0)).tolist())


def rank_rows(coords: Tensor, bounds: Bounds) -> Tensor:
    """Sort the distinct rows lexicographically, without a host synchronization.

    Args:
        coords: Int64 tensor of shape (row_count, column_count).
        bounds: Limits that contain `coords`.

    Returns:
        The rank of each row among the distinct ones, of shape (row_count,).
    """
    first_layout, *other_layouts = _create_key_layouts(bounds, len(coords), margin=0)
    ranks = _rank_keys(first_layout.pack_keys(coords))
    for layout in other_layouts:
        ranks = _rank_keys(ranks * layout.key_range + layout.pack_keys(coords))
    return ranks


def find_first_rows(ranks: Tensor, rank_count: int) -> Tensor:
    """Return the index of the first occurrence of each value of `ranks`, of shape (rank_count,)."""
    rows = torch.arange(len(ranks), device=ranks.device)
    return ranks.new_full((rank_count,), len(ranks)).scatter_reduce_(0, ranks, rows, "amin")


def find_unique_rows(coords: Tensor, bounds: Bounds) -> tuple[Tensor, Tensor]:
    """Return the results of `find_first_rows` and `rank_rows`, with one host synchronization."""
    ranks = rank_rows(coords, bounds)
    return find_first_rows(ranks, int(ranks.max()) + 1 if len(ranks) else 0), ranks


def find_neighbors(coords: Tensor, centers: Tensor, offsets: Offsets, bounds: Bounds) -> Tensor:
    """Find the row of `coords` at each offset from each center.

    Args:
        coords: Distinct int64 rows in lexicographic order, of shape (row_count, 1 + D), batch index first.
        centers: Int64 tensor of shape (center_count, 1 + D).
        offsets: Displacements of D integers each.
        bounds: Limits that contain both `coords` and `centers`.

    Returns:
        Int32 rows of shape (offset_count, center_count), with -1 where there is no voxel.
    """
    if not (len(coords) and len(centers)):
        return coords.new_full((len(offsets), len(centers)), -1, dtype=torch.int32)
    margin = max(abs(step) for offset in offsets for step in offset)
    layouts = _create_key_layouts(bounds, len(coords), margin)
    if len(layouts) > 1:
        return _search_with_torch(coords, centers, offsets, layouts)
    return get_kernel_selector().run_operator(_SEARCH, (len(offsets),), coords, centers, offsets, layouts)


def _rank_keys(keys: Tensor) -> Tensor:
    sorted_keys, order = keys.sort()
    is_new_key = sorted_keys != torch.cat([sorted_keys[:1], sorted_keys[:-1]])
    return torch.empty_like(keys).scatter_(0, order, is_new_key.cumsum(0))


def _search_with_triton(coords: Tensor, centers: Tensor, offsets: Offsets, layouts: list[_KeyLayout]) -> Tensor:
    from segwright.models.ops.kernels.search import search_lines

    (layout,) = layouts
    lines = _group_into_lines(offsets)
    keys = layout.pack_keys(coords)
    center_keys = keys if centers is coords else layout.pack_keys(centers)
    line_deltas = copy_to_device([layout.compute_key_delta(offsets[line[0]]) for line in lines], coords.device)
    return search_lines(keys, center_keys, line_deltas, lines)


def _search_with_torch(coords: Tensor, centers: Tensor, offsets: Offsets, layouts: list[_KeyLayout]) -> Tensor:
    max_grid_cells = min(MAX_GRID_CELLS_PER_LOOKUP * len(offsets) * len(centers), MAX_GRID_CELLS)
    if coords.is_cpu and len(layouts) == 1 and layouts[0].key_range <= max_grid_cells:
        return _look_up_in_grid(coords, centers, offsets, layouts[0])
    stages = []
    ranks = coords.new_zeros(len(coords))
    for layout in layouts:
        keys = ranks * layout.key_range + layout.pack_keys(coords)
        sentinel = keys.new_full((1,), torch.iinfo(keys.dtype).max)  # keeps every search result in bounds
        stages.append((layout, torch.cat([keys, sentinel]), layout.pack_keys(centers)))
        if layout is not layouts[-1]:
            ranks = torch.searchsorted(keys, keys)  # the first row with an equal key, which a search also finds

    table = coords.new_empty(len(offsets), len(centers), dtype=torch.int32)
    for first_index, *other_indices in _group_into_lines(offsets):
        rows = centers.new_zeros(len(centers))
        for layout, keys, center_keys in stages:
            targets = rows * layout.key_range + center_keys + layout.compute_key_delta(offsets[first_index])
            positions = torch.searchsorted(keys, targets)
            exists = keys.index_select(0, positions) == targets
            rows = torch.where(exists, positions, -1)
        table[first_index] = rows
        for index in other_indices:
            # The next cell of the line can only be the next key, so it needs no search.
            exists = keys.index_select(0, positions.add_(exists)) == targets.add_(1)
            table[index] = torch.where(exists, positions, -1)
    return table


def _look_up_in_grid(coords: Tensor, centers: Tensor, offsets: Offsets, layout: _KeyLayout) -> Tensor:
    grid = coords.new_full((layout.key_range,), -1, dtype=torch.int32)
    keys = layout.pack_keys(coords)
    grid[keys] = torch.arange(len(coords), dtype=grid.dtype, device=grid.device)
    center_keys = (keys if centers is coords else layout.pack_keys(centers)).int()
    table = grid.new_empty(len(offsets), len(centers))
    for line in _group_into_lines(offsets):  # in this order, the cells of a line are still cached
        for index in line:
            torch.index_select(grid, 0, center_keys + layout.compute_key_delta(offsets[index]), out=table[index])
    return table


_SEARCH = Operator("neighbor search", _search_with_triton, _search_with_torch)


@lru_cache(maxsize=64)
def _group_into_lines(offsets: Offsets) -> tuple[tuple[int, ...], ...]:
    """Group the indices of offsets that are consecutive along the last axis."""
    sorted_indices = sorted(range(len(offsets)), key=offsets.__getitem__)

    def get_line_key(entry: tuple[int, int]) -> tuple[int, ...]:
        rank, index = entry
        return (*offsets[index][:-1], offsets[index][-1] - rank)

    return tuple(tuple(index for _, index in line) for _, line in groupby(enumerate(sorted_indices), get_line_key))


def _create_key_layouts(bounds: Bounds, row_count: int, margin: int) -> list[_KeyLayout]:
    """Split the columns into as few groups as fit int64, with `margin` unused cells on both sides of each axis."""
    margins = [0] + [margin] * (len(bounds.lower) - 1)  # no offset changes the batch index
    origin = [lower - column_margin for lower, column_margin in zip(bounds.lower, margins, strict=True)]
    max_key_range = 2**62 // (row_count + 1)  # leaves room for a rank, which the first group does not need
    layouts = [_KeyLayout([0] * len(origin), origin, 1)]
    for column, (lower, upper) in enumerate(zip(bounds.lower, bounds.upper, strict=True)):
        extent = upper - lower + 2 * margins[column] + 1
        if extent > max_key_range:
            raise ValueError(f"Coordinates from {lower} to {upper} are too far apart. They must fit 32 bits.")
        if layouts[-1].key_range * extent > (max_key_range if len(layouts) > 1 else 2**62):
            layouts.append(_KeyLayout([0] * len(origin), origin, 1))
        scales = [scale * extent for scale in layouts[-1].scales]
        scales[column] = 1
        layouts[-1] = _KeyLayout(scales, origin, layouts[-1].key_range * extent)
    return layouts
