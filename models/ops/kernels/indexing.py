"""Convert a neighbor table into the index layouts of the convolution kernels, without a host synchronization.

The layouts list only the work that exists, so the kernels' loops have no branch and Triton can pipeline them. They are
allocated at their maximum size, and their actual lengths stay on the device. No size is 1 for ordinary inputs, since
`torch.compile` would specialize on it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_ROWS = 128  # output rows per program of the convolution kernel
SCAN_ROWS = 1024  # table columns per program of the kernels that scan a table
SORT_WINDOW_ROWS = 1 << 16  # rows are reordered only within windows, whose input features stay in the L2 cache
MAX_MASK_BITS = 31


class BlockIndex(NamedTuple):
    """Output rows in blocks of `BLOCK_ROWS`. A block has one slot for each offset at which any row has a neighbor."""

    output_rows: Tensor  # (row_count,) int64: the rows, block by block
    slot_counts: Tensor  # (block_count + 1,) int32; the last is unused
    slot_offsets: Tensor  # (block_count * offset_count,) int32: the weight index of each slot; 0 in unused slots
    slot_neighbors: Tensor  # (block_count * offset_count * BLOCK_ROWS,) int32: input rows or -1; undefined if unused


class PairIndex(NamedTuple):
    """The (input row, output row) pairs of each offset, by increasing output row."""

    pair_counts: Tensor  # (offset_count,) int32
    input_rows: Tensor  # (offset_count, row_count) int32; undefined from the offset's pair count on
    output_rows: Tensor  # likewise


def build_block_index(table: Tensor) -> BlockIndex:
    """Group rows with similar neighbor masks into blocks, and list the offsets that each block needs.

    Args:
        table: Int32 input rows of shape (offset_count, row_count), with -1 for a missing neighbor.

    Returns:
        The index for the forward pass. That of the inverse table serves the input gradient.
    """
    table = table.contiguous()
    offset_count, row_count = table.shape
    block_count = triton.cdiv(row_count, BLOCK_ROWS)
    sort_keys = table.new_empty(row_count, dtype=torch.int64)
    slot_counts = table.new_empty(block_count + 1)
    slot_offsets = table.new_zeros(block_count * offset_count)
    slot_neighbors = table.new_empty(block_count * offset_count * BLOCK_ROWS)
    if not row_count:
        return BlockIndex(sort_keys, slot_counts, slot_offsets, slot_neighbors)
    with torch.cuda.device_of(table):
        _sort_key_kernel[(triton.cdiv(row_count, SCAN_ROWS),)](
            table,
            sort_keys,
            row_count,
            OFFSET_COUNT=offset_count,
            OFFSET_STEP=triton.cdiv(offset_count, MAX_MASK_BITS),
            SORT_WINDOW_ROWS=SORT_WINDOW_ROWS,
            SCAN_ROWS=SCAN_ROWS,
        )
        index = BlockIndex(sort_keys.argsort(stable=True), slot_counts, slot_offsets, slot_neighbors)
        _block_index_kernel[(block_count,)](table, *index, row_count, offset_count, BLOCK_ROWS=BLOCK_ROWS, num_warps=1)
    return index


def build_pair_index(table: Tensor) -> PairIndex:
    """Remove the missing neighbors from each offset of a table.

    Args:
        table: Int32 input rows of shape (offset_count, row_count), with -1 for a missing neighbor.

    Returns:
        The index for the weight gradient.
    """
    table = table.contiguous()
    offset_count, row_count = table.shape
    input_rows = torch.empty_like(table)
    output_rows = torch.empty_like(table)
    if not row_count:
        return PairIndex(table.new_zeros(offset_count), input_rows, output_rows)
    scan_count = triton.cdiv(row_count, SCAN_ROWS)
    scan_ends = table.new_empty(offset_count, scan_count)
    with torch.cuda.device_of(table):
        _pair_count_kernel[scan_count, offset_count](table, scan_ends, row_count, SCAN_ROWS=SCAN_ROWS)
        scan_ends.cumsum_(1)
        _pair_index_kernel[scan_count, offset_count](
            table, scan_ends, input_rows, output_rows, row_count, SCAN_ROWS=SCAN_ROWS
        )
    return PairIndex(scan_ends[:, -1].clone(memory_format=torch.contiguous_format), input_rows, output_rows)


@triton.jit(do_not_specialize=["row_count"])
def _sort_key_kernel(
    table,
    sort_keys,
    row_count,
    OFFSET_COUNT: tl.constexpr,
    OFFSET_STEP: tl.constexpr,
    SORT_WINDOW_ROWS: tl.constexpr,
    SCAN_ROWS: tl.constexpr,
):
    """The key is the row's window, followed by the rank of its neighbor mask in Gray code order."""
    row = tl.program_id(0).to(tl.int64) * SCAN_ROWS + tl.arange(0, SCAN_ROWS)
    is_row = row < row_count
    key = row // SORT_WINDOW_ROWS
    parity = tl.zeros((SCAN_ROWS,), tl.int64)
    for offset in range(OFFSET_COUNT - 1, -1, -OFFSET_STEP):
        neighbor = tl.load(table + row_count.to(tl.int64) * offset + row, is_row, -1)
        parity ^= (neighbor >= 0).to(tl.int64)
        key = 2 * key + parity
    tl.store(sort_keys + row, key, is_row)


@triton.jit(do_not_specialize=["row_count", "offset_count"])
def _block_index_kernel(
    table, output_rows, slot_counts, slot_offsets, slot_neighbors, row_count, offset_count, BLOCK_ROWS: tl.constexpr
):
    block = tl.program_id(0).to(tl.int64)
    lane = tl.arange(0, BLOCK_ROWS)
    is_row = block * BLOCK_ROWS + lane < row_count
    row = tl.load(output_rows + block * BLOCK_ROWS + lane, is_row, 0)
    slot_count = tl.zeros((), tl.int32)
    for offset in range(offset_count):
        neighbor = tl.load(table + row_count.to(tl.int64) * offset + row, is_row, -1)
        if tl.max(neighbor) >= 0:
            slot = block * offset_count + slot_count
            tl.store(slot_offsets + slot, offset)
            tl.store(slot_neighbors + slot * BLOCK_ROWS + lane, neighbor)
            slot_count += 1
    tl.store(slot_counts + block, slot_count)


@triton.jit(do_not_specialize=["row_count"])
def _pair_count_kernel(table, pair_counts, row_count, SCAN_ROWS: tl.constexpr):
    scan = tl.program_id(0).to(tl.int64)
    offset = tl.program_id(1).to(tl.int64)
    row = scan * SCAN_ROWS + tl.arange(0, SCAN_ROWS)
    exists = tl.load(table + offset * row_count + row, row < row_count, -1) >= 0
    tl.store(pair_counts + offset * tl.num_programs(0) + scan, tl.sum(exists.to(tl.int32)))


@triton.jit(do_not_specialize=["row_count"])
def _pair_index_kernel(table, scan_ends, input_rows, output_rows, row_count, SCAN_ROWS: tl.constexpr):
    scan = tl.program_id(0).to(tl.int64)
    offset = tl.program_id(1).to(tl.int64)
    row = scan * SCAN_ROWS + tl.arange(0, SCAN_ROWS)
    neighbor = tl.load(table + offset * row_count + row, row < row_count, -1)
    exists = neighbor >= 0
    scan_start = tl.load(scan_ends + offset * tl.num_programs(0) + scan - 1, scan > 0, 0)
    pair = offset * row_count + scan_start + tl.cumsum(exists.to(tl.int32), 0) - 1
    tl.store(input_rows + pair, neighbor, exists)
    tl.store(output_rows + pair, row.to(tl.int32), exists)
