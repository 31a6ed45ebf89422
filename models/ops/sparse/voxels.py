"""A set of occupied voxels, with the cached kernel maps that its convolutions share."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise, product

import torch
from torch import Tensor

from segwright.common.torch_internals import disable_compilation
from segwright.models.ops.devices import get_constant_tensor
from segwright.models.ops.sparse.kernel_map import KernelMap
from segwright.models.ops.sparse.offsets import Offsets
from segwright.models.ops.sparse.search import (
    Bounds,
    compute_bounds,
    find_first_rows,
    find_neighbors,
    find_unique_rows,
    rank_rows,
)


class Voxels:
    """The occupied cells of one resolution level.

    Args:
        cells: Distinct int64 rows in lexicographic order, of shape (voxel_count, 1 + D), in units of `stride`.
        stride: Cell size along each of the D axes, in input units.
        bounds: Limits that contain `cells`.
        source: For a downsampled level, the finer level and the row of `cells` that contains each of its voxels.
    """

    def __init__(
        self, cells: Tensor, stride: tuple[int, ...], bounds: Bounds, source: "tuple[Voxels, Tensor] | None" = None
    ) -> None:
        self.cells = cells
        self.stride = stride
        self.bounds = bounds
        self._source = source
        self._submanifold_maps: dict[Offsets, KernelMap] = {}
        self._strided_maps: dict[Offsets, KernelMap] = {}

    @property
    def coords(self) -> Tensor:
        """Coordinates in input units, of shape (voxel_count, 1 + D)."""
        return self.cells * self._get_column_factors(self.stride)

    @property
    def finer(self) -> "Voxels":
        """The level that this one was downsampled from."""
        if self._source is None:
            raise ValueError("These voxels have no finer level. A transposed convolution must follow a strided one.")
        return self._source[0]

    @property
    def parents(self) -> Tensor:
        """The row of this level that contains each voxel of the finer level, of shape (finer_voxel_count,)."""
        assert self._source is not None
        return self._source[1]

    @disable_compilation  # the shapes depend on the data
    def downsample(self, factors: Sequence[int]) -> "Voxels":
        """Downsample the voxels, rounding down.

        Args:
            factors: Downsampling factor along each of the D axes.

        Returns:
            The coarse cells that contain at least one voxel.
        """
        cells = self.cells.div(self._get_column_factors(factors), rounding_mode="floor")
        first_rows, parents = find_unique_rows(cells, _downsample_bounds(self.bounds, factors))
        return self.attach_coarser_level(cells[first_rows], factors, parents)

    def attach_coarser_level(self, cells: Tensor, factors: Sequence[int], parents: Tensor) -> "Voxels":
        """Return the result of `downsample(factors)`, given its `cells` and its `parents`."""
        stride = tuple(size * factor for size, factor in zip(self.stride, factors, strict=True))
        return Voxels(cells, stride, _downsample_bounds(self.bounds, factors), (self, parents))

    @disable_compilation
    def get_submanifold_map(self, offsets: Offsets) -> KernelMap:
        """Get the kernel map of a convolution with stride 1.

        Args:
            offsets: Kernel offsets in cells of this level.

        Returns:
            The cached map from this level to itself.
        """
        if offsets not in self._submanifold_maps:
            self._submanifold_maps[offsets] = self._build_submanifold_map(offsets)
        return self._submanifold_maps[offsets]

    @disable_compilation
    def get_strided_map(self, offsets: Offsets) -> KernelMap:
        """Get the kernel map of a strided convolution.

        Args:
            offsets: Kernel offsets in cells of the finer level.

        Returns:
            The cached map from the finer level to this one.
        """
        if offsets not in self._strided_maps:
            self._strided_maps[offsets] = self._build_strided_map(offsets)
        return self._strided_maps[offsets]

    def _get_column_factors(self, factors: Sequence[int]) -> Tensor:
        return get_constant_tensor((1, *factors), self.cells.device)

    def _build_submanifold_map(self, offsets: Offsets) -> KernelMap:
        table = self._find_submanifold_neighbors(offsets)
        negated_indices = _find_negated_indices(offsets)
        if negated_indices is None:
            return KernelMap.from_table(table, len(self.cells))
        return KernelMap.from_symmetric_table(table, negated_indices)

    def _find_submanifold_neighbors(self, offsets: Offsets) -> Tensor:
        """Return the neighbor table, without a search if an earlier kernel, such as a stem's, has all `offsets`."""
        for known_offsets, kernel_map in self._submanifold_maps.items():
            if set(offsets) <= set(known_offsets):
                offset_indices = get_constant_tensor(tuple(map(known_offsets.index, offsets)), self.cells.device)
                return kernel_map.neighbors.table.index_select(0, offset_indices)
        return find_neighbors(self.cells, self.cells, offsets, self.bounds)

    def _build_strided_map(self, offsets: Offsets) -> KernelMap:
        finer = self.finer
        factors = [size // finer_size for size, finer_size in zip(self.stride, finer.stride, strict=True)]
        if set(offsets) == set(product(*map(range, factors))):
            # The kernel covers exactly one coarse cell, so a finer voxel's offset is its remainder: no search.
            remainders = finer.cells[:, 1:] % get_constant_tensor(tuple(factors), self.cells.device)
            has_offset = (remainders == get_constant_tensor(offsets, self.cells.device)[:, None]).all(2)
            return KernelMap.from_table(torch.where(has_offset, self.parents.int(), -1), len(self.cells)).transpose()
        centers = self.cells * self._get_column_factors(factors)
        # A center is a finer cell rounded down, so it can only extend the lower bound.
        lower = [limit * factor for limit, factor in zip(self.bounds.lower, (1, *factors), strict=True)]
        table = find_neighbors(finer.cells, centers, offsets, Bounds(lower, finer.bounds.upper))
        return KernelMap.from_table(table, len(finer.cells))


def build_pyramid(
    coords: Tensor, factors: Sequence[int] = (), level_count: int = 1
) -> tuple[list[Voxels], Tensor, Tensor]:
    """Find the distinct rows of `coords` and downsample them repeatedly, with two host synchronizations.

    Args:
        coords: Integer tensor of shape (N, 1 + D), batch index first.
        factors: Downsampling factor between two levels, along each of the D axes.
        level_count: The number of levels, including that of `coords`.

    Returns:
        The levels from fine to coarse, the first row of `coords` in each voxel of the finest level, and each row's
        voxel, of shape (N,).
    """
    coords = coords.long()
    bounds = compute_bounds(coords)
    if level_count > 1 and len(coords) and not coords.is_cpu:
        return _build_levels_together(coords, bounds, factors, level_count)
    first_rows, voxel_indices = find_unique_rows(coords, bounds)
    levels = [Voxels(coords[first_rows], (1,) * (coords.shape[1] - 1), bounds)]
    while len(levels) < level_count:
        levels.append(levels[-1].downsample(factors))
    return levels, first_rows, voxel_indices


def split_rows_by_batch_index(levels: Sequence[Voxels]) -> list[list[Tensor]]:
    """For each level of a pyramid, return the rows of each batch item that has voxels, with one synchronization."""
    coarsest = levels[-1]
    max_item_count = min(coarsest.bounds.upper[0] - coarsest.bounds.lower[0] + 1, len(coarsest.cells))
    item_ranks = torch.arange(max_item_count + 1, device=coarsest.cells.device)
    item_starts = []
    for voxels in levels:
        batch_indices = voxels.cells[:, 0]
        is_new_item = batch_indices.diff(prepend=batch_indices[:1]) != 0
        item_starts.append(torch.searchsorted(is_new_item.cumsum(0), item_ranks))
    return [
        [torch.arange(start, stop, device=item_ranks.device) for start, stop in pairwise(starts) if stop > start]
        or [item_ranks[:0]]
        for starts in torch.stack(item_starts).tolist()
    ]


def _build_levels_together(
    coords: Tensor, bounds: Bounds, factors: Sequence[int], level_count: int
) -> tuple[list[Voxels], Tensor, Tensor]:
    """Sort every row once for each level, with the level as a leading column. That is more work, in fewer launches."""
    column_factors = tuple((1, *(factor**level for factor in factors)) for level in range(level_count))
    cells = coords.div(get_constant_tensor(column_factors, coords.device)[:, None], rounding_mode="floor")
    level_column = torch.arange(level_count, device=coords.device)[:, None, None].expand(-1, len(coords), 1)
    # Rounding down moves a coordinate toward 0 or -1, so the coarsest level has the other extreme of each column.
    coarsest = _downsample_bounds(bounds, column_factors[-1][1:])
    lower = [0, *map(min, bounds.lower, coarsest.lower)]
    upper = [level_count - 1, *map(max, bounds.upper, coarsest.upper)]
    ranks = rank_rows(torch.cat([level_column, cells], 2).flatten(0, 1), Bounds(lower, upper))
    level_ranks = ranks.view(level_count, -1)
    starts = [0, *(level_ranks.amax(1) + 1).tolist()]
    first_rows = find_first_rows(ranks, starts[-1])
    unique_cells = cells.flatten(0, 1)[first_rows]
    levels = [Voxels(unique_cells[: starts[1]], (1,) * len(factors), bounds)]
    for finer_start, start, stop in zip(starts, starts[1:], starts[2:], strict=False):
        parents = ranks[first_rows[finer_start:start] + len(coords)] - start
        levels.append(levels[-1].attach_coarser_level(unique_cells[start:stop], factors, parents))
    return levels, first_rows[: starts[1]].clone(), level_ranks[0].clone()


def _downsample_bounds(bounds: Bounds, factors: Sequence[int]) -> Bounds:
    lower, upper = ([limit // factor for limit, factor in zip(limits, (1, *factors), strict=True)] for limits in bounds)
    return Bounds(lower, upper)


@lru_cache(maxsize=64)
def _find_negated_indices(offsets: Offsets) -> tuple[int, ...] | None:
    """Return the index of each offset's negation, or None if one is missing."""
    negated_offsets = [tuple(-step for step in offset) for offset in offsets]
    return tuple(map(offsets.index, negated_offsets)) if set(negated_offsets) == set(offsets) else None
