"""Sparse convolution for a CPU: gather, multiply and sum, one cache-sized tile of rows at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

TILE_ROWS = 3072
IM2COL_TILE_ROWS = 256
# Up to this many input channels, multiplying zeros for missing neighbors is faster than skipping them.
MAX_IM2COL_CHANNELS = 8


class TileIndex(NamedTuple):
    """The (input row, output row) pairs by tile and then by offset, without the identity offset. All are 1D."""

    pair_counts: Tensor  # for each tile and offset
    input_rows: Tensor
    output_rows: Tensor  # relative to the start of the tile
    pair_order: Tensor  # each tile's pair indices, sorted by output row
    row_starts: Tensor  # index of each output row's first pair in its tile's `pair_order`


class WeightGradient(NamedTuple):
    """Accumulates the weight gradient from the rows that the input gradient gathers anyway."""

    features: Tensor
    matrices: list[Tensor]  # for each offset, a view of shape (in_channels, out_channels)

    def accumulate_product(self, offset: int, features: Tensor, grad_output: Tensor) -> None:
        matrix = self.matrices[offset]
        if features.dtype == matrix.dtype:
            matrix.addmm_(features.T, grad_output)
        else:
            matrix.add_(features.T @ grad_output)


def build_tile_index(table: Tensor, identity_offset: int | None) -> TileIndex:
    """Return the index of a neighbor table of shape (offset_count, row_count)."""
    tiles = []
    for tile_table in table.split(TILE_ROWS, 1):
        # NumPy's `nonzero` and its radix sort of 16-bit integers are several times faster than PyTorch's.
        neighbors = np.ascontiguousarray(tile_table.numpy())
        offset_count, row_count = neighbors.shape
        exists = neighbors >= 0
        if identity_offset is not None:
            exists[identity_offset] = False  # it needs no gather
        entries = np.flatnonzero(exists)
        offset_starts = np.arange(offset_count + 1) * row_count
        pair_counts = np.diff(entries.searchsorted(offset_starts))
        output_rows = entries - offset_starts[:-1].repeat(pair_counts)
        neighbor_counts = np.bincount(output_rows, minlength=row_count)
        pair_order = output_rows.astype(np.uint16).argsort(kind="stable")
        row_starts = neighbor_counts.cumsum() - neighbor_counts
        tiles.append((pair_counts, neighbors.take(entries), output_rows, pair_order, row_starts))
    return TileIndex(*(torch.from_numpy(np.concatenate(field, dtype=np.int32)) for field in zip(*tiles, strict=True)))


def gather_and_multiply(
    source: Tensor,
    matrices: Sequence[Tensor],
    index: TileIndex,
    identity_offset: int | None,
    weight_gradient: WeightGradient | None = None,
    store_tile: Callable[[Tensor, Tensor, slice], None] | None = None,
) -> Tensor:
    """For each row of `index`, return the sum of its neighbor in `source` times `matrices[offset]` over all offsets.

    `store_tile(output, sums, rows)` replaces `output[rows] = sums`, to transform each tile while it is cached.
    """
    channel_count = matrices[0].shape[1]
    tile_pair_counts = index.pair_counts.view(-1, len(matrices)).tolist()
    output = source.new_empty(len(index.row_starts), channel_count)
    buffer = source.new_empty(max(map(sum, tile_pair_counts)), channel_count)
    # A new tensor for each offset would usually get memory that is not cached.
    gather_buffer = source.new_empty(max(map(max, tile_pair_counts)), source.shape[1])
    pairs = slice(0, 0)
    for tile, pair_counts in enumerate(tile_pair_counts):
        rows = slice(tile * TILE_ROWS, (tile + 1) * TILE_ROWS)
        pairs = slice(pairs.stop, pairs.stop + sum(pair_counts))
        products = buffer[: pairs.stop - pairs.start]
        input_rows = index.input_rows[pairs].split_with_sizes(pair_counts)
        output_rows = index.output_rows[pairs].split_with_sizes(pair_counts) if weight_gradient else ()
        for offset, product in enumerate(products.split_with_sizes(pair_counts)):
            if not pair_counts[offset]:
                continue
            gathered = torch.index_select(source, 0, input_rows[offset], out=gather_buffer[: pair_counts[offset]])
            torch.mm(gathered, matrices[offset], out=product)
            if weight_gradient is not None:
                features = weight_gradient.features[rows].index_select(0, output_rows[offset])
                weight_gradient.accumulate_product(offset, features, gathered)
        if len(products):
            sums = F.embedding_bag(index.pair_order[pairs], products, index.row_starts[rows], mode="sum")
        else:
            sums = torch.zeros_like(output[rows])
        if identity_offset is not None:
            sums.addmm_(source[rows], matrices[identity_offset])
            if weight_gradient is not None:
                weight_gradient.accumulate_product(identity_offset, weight_gradient.features[rows], source[rows])
        if store_tile is None:
            output[rows] = sums
        else:
            store_tile(output, sums, rows)
    return output


def convolve_narrow_features(features: Tensor, weight: Tensor, table: Tensor) -> Tensor:
    """Return the convolution, of shape (row_count, out_channels), of at most `MAX_IM2COL_CHANNELS` channels."""
    output = features.new_empty(table.shape[1], weight.shape[2])
    flat_weight = weight.transpose(0, 1).flatten(0, 1)
    for rows, columns in _iterate_im2col_tiles(features, table):
        torch.mm(columns.T, flat_weight, out=output[rows])
    return output


def accumulate_narrow_weight_gradient(
    grad_weight: Tensor, features: Tensor, grad_output: Tensor, table: Tensor
) -> None:
    """Add the weight gradient of `convolve_narrow_features` to `grad_weight`."""
    for rows, columns in _iterate_im2col_tiles(features, table):
        grad_weight += (columns @ grad_output[rows]).unflatten(0, (features.shape[1], -1)).transpose(0, 1)


def _iterate_im2col_tiles(features: Tensor, table: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield each tile's rows and inputs, of shape (in_channels * offset_count, tile_rows), zero where missing."""
    channels = F.pad(features.T, (1, 0)).contiguous()
    for start in range(0, table.shape[1], IM2COL_TILE_ROWS):
        rows = slice(start, start + IM2COL_TILE_ROWS)
        indices = table[:, rows] + 1
        yield rows, channels.index_select(1, indices.flatten()).view(-1, indices.shape[1])
