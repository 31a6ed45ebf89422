"""Sparse convolution as an implicit matrix product: feature rows are gathered directly into the operands.

Each kernel is one flat loop over an index from `indexing.py`. No sum is atomic, and tile sizes depend only on the
channel counts and the dtype, so results are reproducible bit for bit.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from segwright.models.ops.kernels import indexing
from segwright.models.ops.sparse.fallback import Epilogue

# The weight gradient splits each offset's pairs over several programs, and then adds their partial sums.
TARGET_PROGRAM_COUNT = 2048
MIN_SPLIT_ROWS = 1024
PAIR_BLOCK = 64
CHANNEL_ALIGNMENT = 8  # asynchronous copies need rows of a multiple of 16 bytes


class TileConfig(NamedTuple):
    """Launch parameters of a kernel."""

    in_block: int
    out_block: int
    warp_count: int
    stage_count: int


def select_convolution_tiles(in_channels: int, out_channels: int, dtype: torch.dtype) -> TileConfig:
    if dtype == torch.float32:
        return TileConfig(_fit_block(in_channels, 32), _fit_block(out_channels, 64), 4, 3)
    out_block = _fit_block(out_channels, 128)
    # With 4 warps, the epilogue of the widest tile spills registers.
    return TileConfig(_fit_block(in_channels, 32), out_block, 8 if out_block == 128 else 4, 5)


def select_weight_gradient_tiles(in_channels: int, out_channels: int, dtype: torch.dtype) -> TileConfig:
    if dtype == torch.float32:
        return TileConfig(_fit_block(in_channels, 64), _fit_block(out_channels, 64), 4, 3)
    return TileConfig(_fit_block(in_channels, 128), _fit_block(out_channels, 128), 4, 5)


def _fit_block(channel_count: int, max_size: int) -> int:
    """Return the smallest power of two that covers `channel_count`, between `tl.dot`'s minimum 16 and `max_size`."""
    return min(max(1 << (channel_count - 1).bit_length(), 16), max_size)


def _select_precision(features: Tensor) -> str:
    """Three TF32 products are nearly as accurate as float32. Triton's interpreter cannot multiply bfloat16."""
    if features.is_cpu:
        return "upcast"
    if features.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32":
        return "tf32x3"
    return "tf32"


def compute_convolution(
    features: Tensor,
    weight: Tensor,
    block_index: Sequence[Tensor] | None,
    epilogue: Epilogue | None = None,
    weight_indices: Tensor | None = None,
) -> Tensor:
    """Run the convolution kernel.

    Args:
        features: Tensor of shape (input_count, in_channels).
        weight: Tensor of shape (offset_count, in_channels, out_channels), with the dtype of `features`. A view with
            the last two axes transposed is read without a copy.
        block_index: The fields of a `BlockIndex`, or None for a pointwise convolution.
        epilogue: Is applied to the float32 sums.
        weight_indices: The weight matrix of each offset of the index, if they are not in order.

    Returns:
        Tensor of shape (output_count, out_channels).
    """
    if padding := -features.shape[1] % CHANNEL_ALIGNMENT:
        features = F.pad(features, (0, padding))
        weight = F.pad(weight, (0, 0, 0, padding))
    output_rows, slot_counts, slot_offsets, slot_neighbors = block_index or (None,) * 4
    if weight_indices is not None and slot_offsets is not None:
        slot_offsets = weight_indices.index_select(0, slot_offsets)
    row_count = (features if output_rows is None else output_rows).shape[0]
    offset_count, in_channels, out_channels = weight.shape
    output = features.new_empty(row_count, out_channels)
    if not row_count:
        return output
    norm_tensors, eps, residual, has_relu = epilogue or ((None,) * 4, 0.0, None, False)
    is_transposed = not weight.is_contiguous() and weight.mT.is_contiguous()
    tiles = select_convolution_tiles(in_channels, out_channels, features.dtype)
    program_count = math.ceil(row_count / indexing.BLOCK_ROWS) * math.ceil(out_channels / tiles.out_block)
    with torch.cuda.device_of(features):
        _convolution_kernel[(program_count,)](
            features.contiguous(),
            weight if is_transposed else weight.contiguous(),
            output_rows,
            slot_counts,
            slot_offsets,
            slot_neighbors,
            *norm_tensors,
            eps,
            None if residual is None else residual.contiguous(),
            output,
            row_count,
            offset_count,
            IN_CHANNELS=in_channels,
            OUT_CHANNELS=out_channels,
            IS_TRANSPOSED=is_transposed,
            HAS_RELU=has_relu,
            BLOCK_ROWS=indexing.BLOCK_ROWS,
            IN_BLOCK=tiles.in_block,
            OUT_BLOCK=tiles.out_block,
            PRECISION=_select_precision(features),
            num_warps=tiles.warp_count,
            num_stages=tiles.stage_count,
        )
    return output


def compute_weight_gradient(features: Tensor, grad_output: Tensor, pair_index: Sequence[Tensor]) -> Tensor:
    """Return the float32 gradient (offset_count, in_channels, out_channels), given the fields of a `PairIndex`."""
    offset_count, row_count = pair_index[1].shape
    in_channels = features.shape[1]
    out_channels = grad_output.shape[1]
    if padding := -in_channels % CHANNEL_ALIGNMENT:
        padded_gradient = compute_weight_gradient(F.pad(features, (0, padding)), grad_output, pair_index)
        return padded_gradient[:, :in_channels].contiguous()
    if not (row_count and len(features)):
        return features.new_zeros(offset_count, in_channels, out_channels, dtype=torch.float32)
    tiles = select_weight_gradient_tiles(in_channels, out_channels, features.dtype)
    tile_count = math.ceil(in_channels / tiles.in_block) * math.ceil(out_channels / tiles.out_block)
    split_count = max(min(TARGET_PROGRAM_COUNT // (tile_count * offset_count), row_count // MIN_SPLIT_ROWS), 1)
    partial_sums = features.new_empty(split_count, offset_count, in_channels, out_channels, dtype=torch.float32)
    with torch.cuda.device_of(features):
        _weight_gradient_kernel[tile_count, offset_count, split_count](
            features.contiguous(),
            grad_output.contiguous(),
            *pair_index,
            partial_sums,
            row_count,
            IN_CHANNELS=in_channels,
            OUT_CHANNELS=out_channels,
            PAIR_BLOCK=PAIR_BLOCK,
            IN_BLOCK=tiles.in_block,
            OUT_BLOCK=tiles.out_block,
            PRECISION=_select_precision(features),
            num_warps=tiles.warp_count,
            num_stages=tiles.stage_count,
        )
    return partial_sums.sum(0) if split_count > 1 else partial_sums[0]


@triton.jit
def _accumulate_product(total, left, right, PRECISION: tl.constexpr):
    if PRECISION == "upcast":
        total = tl.dot(left.to(tl.float32), right.to(tl.float32), total)
    else:
        total = tl.dot(left, right, total, input_precision=PRECISION)
    return total


@triton.jit(do_not_specialize=["row_count", "offset_count"])
def _convolution_kernel(
    features,
    weight,
    output_rows,  # None for a pointwise convolution, like the next three
    slot_counts,
    slot_offsets,
    slot_neighbors,
    norm_mean,  # None without an epilogue, like the next three
    norm_variance,
    norm_weight,
    norm_bias,
    eps,
    residual,
    output,
    row_count,
    offset_count,
    IN_CHANNELS: tl.constexpr,
    OUT_CHANNELS: tl.constexpr,
    IS_TRANSPOSED: tl.constexpr,
    HAS_RELU: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    IN_BLOCK: tl.constexpr,
    OUT_BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """One program computes `OUT_BLOCK` channels of one block of rows."""
    IN_TILES: tl.constexpr = (IN_CHANNELS + IN_BLOCK - 1) // IN_BLOCK
    OUT_TILES: tl.constexpr = (OUT_CHANNELS + OUT_BLOCK - 1) // OUT_BLOCK
    block = (tl.program_id(0) // OUT_TILES).to(tl.int64)
    out_channel = (tl.program_id(0) % OUT_TILES * OUT_BLOCK + tl.arange(0, OUT_BLOCK))[None, :]
    is_out_channel = out_channel < OUT_CHANNELS
    lane = tl.arange(0, BLOCK_ROWS)
    row = block * BLOCK_ROWS + lane
    is_row = row < row_count
    slot_count = 1 if output_rows is None else tl.load(slot_counts + block)

    total = tl.zeros((BLOCK_ROWS, OUT_BLOCK), tl.float32)
    for step in range(slot_count * IN_TILES):
        in_channel = step % IN_TILES * IN_BLOCK + tl.arange(0, IN_BLOCK)
        is_in_channel = in_channel < IN_CHANNELS
        if output_rows is None:
            neighbor = tl.where(is_row, row, -1)[:, None]
            matrix = weight
        else:
            slot = block * offset_count + step // IN_TILES
            neighbor = tl.load(slot_neighbors + slot * BLOCK_ROWS + lane)[:, None]
            matrix = weight + tl.load(slot_offsets + slot).to(tl.int64) * (IN_CHANNELS * OUT_CHANNELS)
        sources = features + neighbor.to(tl.int64) * IN_CHANNELS + in_channel[None, :]
        left = tl.load(sources, (neighbor >= 0) & is_in_channel[None, :], 0.0)
        if IS_TRANSPOSED:
            element = out_channel * IN_CHANNELS + in_channel[:, None]
        else:
            element = in_channel[:, None] * OUT_CHANNELS + out_channel
        right = tl.load(matrix + element, is_in_channel[:, None] & is_out_channel, 0.0)
        total = _accumulate_product(total, left, right, PRECISION)

    if output_rows is not None:
        row = tl.load(output_rows + row, is_row, 0)
    targets = row[:, None] * OUT_CHANNELS + out_channel
    is_target = is_row[:, None] & is_out_channel
    if norm_mean is not None:
        variance = tl.load(norm_variance + out_channel, is_out_channel, 1.0).to(tl.float32)
        scale = tl.load(norm_weight + out_channel, is_out_channel, 0.0).to(tl.float32) / tl.sqrt(variance + eps)
        total = (total - tl.load(norm_mean + out_channel, is_out_channel, 0.0).to(tl.float32)) * scale
        total += tl.load(norm_bias + out_channel, is_out_channel, 0.0).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + targets, is_target, 0.0).to(tl.float32)
    if HAS_RELU:
        total = tl.where(total < 0, 0.0, total)  # unlike `tl.maximum`, this keeps a NaN
    tl.store(output + targets, total.to(output.dtype.element_ty), is_target)


@triton.jit(do_not_specialize=["row_count"])
def _weight_gradient_kernel(
    features,
    grad_output,
    pair_counts,
    input_rows,
    output_rows,
    partial_sums,
    row_count,
    IN_CHANNELS: tl.constexpr,
    OUT_CHANNELS: tl.constexpr,
    PAIR_BLOCK: tl.constexpr,
    IN_BLOCK: tl.constexpr,
    OUT_BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """One program sums one tile of one offset's matrix over a contiguous range of that offset's pairs."""
    OUT_TILES: tl.constexpr = (OUT_CHANNELS + OUT_BLOCK - 1) // OUT_BLOCK
    in_channel = tl.program_id(0) // OUT_TILES * IN_BLOCK + tl.arange(0, IN_BLOCK)
    out_channel = (tl.program_id(0) % OUT_TILES * OUT_BLOCK + tl.arange(0, OUT_BLOCK))[None, :]
    is_in_channel = in_channel < IN_CHANNELS
    is_out_channel = out_channel < OUT_CHANNELS
    offset = tl.program_id(1).to(tl.int64)
    split = tl.program_id(2).to(tl.int64)
    pair_count = tl.load(pair_counts + offset)
    step_count = tl.cdiv(pair_count.to(tl.int64), PAIR_BLOCK)
    first_step = (step_count * split // tl.num_programs(2)).to(tl.int32)
    end_step = (step_count * (split + 1) // tl.num_programs(2)).to(tl.int32)

    total = tl.zeros((IN_BLOCK, OUT_BLOCK), tl.float32)
    for step in range(first_step, end_step):
        pair = step * PAIR_BLOCK + tl.arange(0, PAIR_BLOCK)
        is_pair = pair < pair_count
        input_row = tl.load(input_rows + offset * row_count + pair, is_pair, 0)[:, None].to(tl.int64)
        output_row = tl.load(output_rows + offset * row_count + pair, is_pair, 0)[:, None].to(tl.int64)
        sources = features + input_row * IN_CHANNELS + in_channel[None, :]
        left = tl.load(sources, is_pair[:, None] & is_in_channel[None, :], 0.0)
        right = tl.load(grad_output + output_row * OUT_CHANNELS + out_channel, is_pair[:, None] & is_out_channel, 0.0)
        total = _accumulate_product(total, tl.trans(left), right, PRECISION)

    matrix = partial_sums + (split * tl.num_programs(1) + offset) * (IN_CHANNELS * OUT_CHANNELS)
    tl.store(matrix + in_channel[:, None] * OUT_CHANNELS + out_channel, total, is_in_channel[:, None] & is_out_channel)
