"""The connectivity of a sparse convolution, and the indices that its implementations derive from it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from segwright.common.torch_internals import mark_dynamic_axes
from segwright.models.ops.devices import get_constant_tensor
from segwright.models.ops.kernel_selection import get_kernel_selector
from segwright.models.ops.sparse import cpu


@dataclass(eq=False)
class NeighborTable:
    """A neighbor table with its cached indices. An index is empty until its first use or `precompute_indices`.

    Attributes:
        table: Int32 input rows of shape (offset_count, row_count), with -1 for a missing neighbor.
        identity_offset: Index of the offset at which every row is its own neighbor, if there is one.
        tile_index: The fields of the CPU implementation's `TileIndex`.
        block_index: The fields of the convolution kernel's `BlockIndex`.
        pair_index: The fields of the weight-gradient kernel's `PairIndex`.
    """

    table: Tensor
    identity_offset: int | None = None
    tile_index: list[Tensor] = field(default_factory=list)
    block_index: list[Tensor] = field(default_factory=list)
    pair_index: list[Tensor] = field(default_factory=list)

    def get_tile_index(self) -> cpu.TileIndex:
        """Return `tile_index`, building it if it is empty."""
        self.tile_index = self.tile_index or list(cpu.build_tile_index(self.table, self.identity_offset))
        return cpu.TileIndex(*self.tile_index)

    def get_block_index(self) -> list[Tensor]:
        """Return `block_index`, building it if it is empty."""
        if not self.block_index:
            from segwright.models.ops.kernels.indexing import build_block_index

            self.block_index = list(build_block_index(self.table))
        return self.block_index

    def get_pair_index(self) -> list[Tensor]:
        """Return `pair_index`, building it if it is empty."""
        if not self.pair_index:
            from segwright.models.ops.kernels.indexing import build_pair_index

            self.pair_index = list(build_pair_index(self.table))
        return self.pair_index

    def precompute_indices(self, in_channels: int) -> None:
        """Build the indices that convolutions of up to `in_channels` channels need: a compiled graph cannot cache."""
        selector = get_kernel_selector()
        if selector.try_kernel("sparse indexing", self.table, self.get_block_index):
            if torch.is_grad_enabled():
                selector.try_kernel("sparse indexing", self.table, self.get_pair_index)
        elif self.table.is_cpu and in_channels > cpu.MAX_IM2COL_CHANNELS:
            self.get_tile_index()
        self.table = mark_dynamic_axes(self.table, 1)
        for index in (self.tile_index, self.block_index):
            index[:] = [mark_dynamic_axes(tensor, 0) for tensor in index]
        self.pair_index[1:] = [mark_dynamic_axes(rows, 1) for rows in self.pair_index[1:]]


class KernelMap(NamedTuple):
    """The connectivity of a convolution, in both directions."""

    neighbors: NeighborTable  # the input rows of each output row
    inverse: NeighborTable  # the output rows of each input row
    inverse_weight_indices: Tensor | None = None  # the weight matrix of each offset of `inverse`, if not in order

    @classmethod
    def from_table(cls, table: Tensor, input_count: int) -> "KernelMap":
        """Build a map by inverting a neighbor table.

        Args:
            table: Int32 input rows of shape (offset_count, output_count), with -1 for a missing neighbor.
            input_count: Number of input rows.

        Returns:
            The map, whose inverse table has shape (offset_count, input_count).
        """
        inverse = table.new_full((len(table), input_count + 1), -1)  # column 0 receives the missing neighbors
        output_rows = torch.arange(table.shape[1], dtype=table.dtype, device=table.device)
        inverse.scatter_(1, table.long() + 1, output_rows.expand_as(table))
        return cls(NeighborTable(table), NeighborTable(inverse[:, 1:].contiguous()))

    @classmethod
    def from_symmetric_table(cls, table: Tensor, negated_indices: tuple[int, ...]) -> "KernelMap":
        """Build a map from a voxel set to itself, whose table is its own inverse with the offsets negated.

        Args:
            table: Int32 rows of shape (offset_count, voxel_count), with -1 for a missing neighbor.
            negated_indices: The index of each offset's negation.

        Returns:
            The map, in which both directions share one table.
        """
        identity_offset = next((index for index, negated in enumerate(negated_indices) if index == negated), None)
        neighbors = NeighborTable(table, identity_offset)
        return cls(neighbors, neighbors, get_constant_tensor(negated_indices, table.device))

    def transpose(self) -> "KernelMap":
        """Return the map of the transposed convolution. Only valid for a map built by `from_table`."""
        return KernelMap(self.inverse, self.neighbors)
