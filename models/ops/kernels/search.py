"""Neighbor search over sorted int64 keys in Triton.

Offsets that are consecutive along the last axis form a line. Their keys are consecutive too, so one binary search
serves a whole line: 9 searches instead of 27 for a 3×3×3 kernel.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from segwright.models.ops.devices import get_constant_tensor

BLOCK_SIZE = 256  # centers per program


def search_lines(keys: Tensor, center_keys: Tensor, line_deltas: Tensor, lines: Sequence[Sequence[int]]) -> Tensor:
    """Find the row of `keys` at each offset from each center.

    Args:
        keys: Strictly increasing int64 keys of shape (key_count,). Must not be empty.
        center_keys: Int64 keys of shape (center_count,). Must not be empty.
        line_deltas: Key difference between a center and the first cell of each line, of shape (line_count,).
        lines: The offset indices of each line, in key order. Every offset occurs exactly once.

    Returns:
        Int32 rows of shape (offset_count, center_count), with -1 where the key does not exist.
    """
    line_length = max(map(len, lines))
    padded_lines = tuple((*line, *[-1] * (line_length - len(line))) for line in lines)
    table = keys.new_empty(sum(map(len, lines)), len(center_keys), dtype=torch.int32)
    with torch.cuda.device_of(keys):
        _search_kernel[triton.cdiv(len(center_keys), BLOCK_SIZE), len(lines)](
            keys,
            center_keys,
            line_deltas,
            get_constant_tensor(padded_lines, keys.device),
            table,
            len(keys),
            len(center_keys),
            len(keys).bit_length(),
            LINE_LENGTH=line_length,
            BLOCK_SIZE=BLOCK_SIZE,
        )
    return table


@triton.jit(do_not_specialize=["key_count", "center_count", "bit_count"])
def _search_kernel(
    keys,
    center_keys,
    line_deltas,
    lines,
    table,
    key_count,
    center_count,
    bit_count,
    LINE_LENGTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    center = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    line = tl.program_id(1)
    is_center = center < center_count
    target = tl.load(center_keys + center, is_center, 0) + tl.load(line_deltas + line)

    # Count the keys below `target`, from the most significant bit of the count to the least.
    position = tl.zeros((BLOCK_SIZE,), tl.int32)
    step = tl.full((), 1, tl.int32) << (bit_count - 1)
    for _ in range(bit_count):
        candidate = position + step
        in_bounds = candidate <= key_count
        is_below = in_bounds & (tl.load(keys + candidate - 1, in_bounds, 0) < target)
        position = tl.where(is_below, candidate, position)
        step = step >> 1

    for cell in tl.static_range(LINE_LENGTH):
        offset = tl.load(lines + line * LINE_LENGTH + cell)
        in_bounds = position < key_count
        exists = in_bounds & (tl.load(keys + position, in_bounds, 0) == target + cell)
        if offset >= 0:
            tl.store(table + offset * center_count + center, tl.where(exists, position, -1), is_center)
        position += exists.to(tl.int32)
