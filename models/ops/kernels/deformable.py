"""Multi-scale deformable attention in Triton.

A program handles one head of a block of queries, as a (query, point, channel) tile. The points of a level are adjacent
in memory, so their offsets, weights and gradients are accessed in whole cache sectors.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class TileConfig(NamedTuple):
    """Launch parameters of the kernel."""

    element_count: int  # queries × points × channels of a program
    warp_count: int


FORWARD_TILE = TileConfig(1024, 4)
BACKWARD_TILE = TileConfig(1024, 4)


class AttentionInputs(NamedTuple):
    """The arguments of `multi_scale_deformable_attention`, whose docstring gives the shapes."""

    values: Tensor
    level_sizes: list[int]  # height and width of each level, flattened
    sources: Tensor
    reference: Tensor
    offsets: Tensor | None
    weights: Tensor


def compute_attention(inputs: AttentionInputs) -> Tensor:
    """Run the forward pass.

    Args:
        inputs: The operator's arguments.

    Returns:
        Tensor of shape (query_count, head_count * head_channels), with the dtype of `inputs.values`.
    """
    _, _, head_count, head_channels = inputs.values.shape
    output = inputs.values.new_empty(len(inputs.sources), head_count * head_channels)
    _launch_kernel(inputs, output, (None, None, None), FORWARD_TILE)
    return output


def compute_attention_gradients(
    inputs: AttentionInputs, grad_output: Tensor, grad_values: Tensor, grad_offsets: Tensor, grad_weights: Tensor
) -> None:
    """Run the backward pass into contiguous float32 tensors.

    Args:
        inputs: The operator's arguments.
        grad_output: Tensor of shape (query_count, head_count * head_channels).
        grad_values: Output with the shape of `inputs.values`. It is summed atomically, so its rounding varies.
        grad_offsets: Output of shape (*inputs.weights.shape, 2), or empty if `grad_weights` is.
        grad_weights: Output with the shape of `inputs.weights`, or empty to compute only `grad_values`.
    """
    point_gradients = (grad_offsets, grad_weights) if grad_weights.numel() else (None, None)
    _launch_kernel(inputs, grad_output.contiguous(), (grad_values.zero_(), *point_gradients), BACKWARD_TILE)


def _launch_kernel(
    inputs: AttentionInputs, output: Tensor, gradients: tuple[Tensor | None, ...], tile: TileConfig
) -> None:
    if not output.numel():
        return
    query_count, head_count, level_count, point_count = inputs.weights.shape
    _, pixel_count, _, head_channels = inputs.values.shape
    reference = inputs.reference.float().expand(-1, level_count, point_count, 2)
    point_block = triton.next_power_of_2(point_count)
    channel_block = triton.next_power_of_2(head_channels)
    query_block = max(tile.element_count // (point_block * channel_block), 1)
    with torch.cuda.device_of(output):
        _attention_kernel[(triton.cdiv(query_count, query_block) * head_count,)](
            inputs.values.contiguous(),
            tuple(inputs.level_sizes),
            inputs.sources.contiguous(),
            reference,
            *reference.stride(),
            None if inputs.offsets is None else inputs.offsets.contiguous(),
            inputs.weights.contiguous(),
            output,
            *gradients,
            query_count,
            pixel_count,
            HEAD_COUNT=head_count,
            LEVEL_COUNT=level_count,
            POINT_COUNT=point_count,
            HEAD_CHANNELS=head_channels,
            QUERY_BLOCK=query_block,
            POINT_BLOCK=point_block,
            CHANNEL_BLOCK=channel_block,
            num_warps=tile.warp_count,
        )


@triton.jit
def _split_position(position, size):
    """Return the floor of `position` and its fraction. A NaN gets an index outside the map and a NaN fraction."""
    position = tl.where(position < -2, -2.0, tl.where(position > size + 1, size + 1.0, position))
    floor = tl.floor(position)
    return tl.where(floor == floor, floor, -2.0).to(tl.int32), position - floor


@triton.jit(do_not_specialize=["query_count", "pixel_count"])
def _attention_kernel(
    values,
    level_sizes,  # a tuple of integers, so that a CUDA graph depends on no cached tensor
    sources,
    reference,
    query_stride,
    level_stride,
    point_stride,
    axis_stride,
    offsets,
    weights,
    output,  # in the backward pass, the output's gradient
    grad_values,  # None in the forward pass
    grad_offsets,
    grad_weights,
    query_count,
    pixel_count,
    HEAD_COUNT: tl.constexpr,
    LEVEL_COUNT: tl.constexpr,
    POINT_COUNT: tl.constexpr,
    HEAD_CHANNELS: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    POINT_BLOCK: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
):
    head = tl.program_id(0) % HEAD_COUNT
    query = (tl.program_id(0) // HEAD_COUNT).to(tl.int64) * QUERY_BLOCK + tl.arange(0, QUERY_BLOCK)[:, None, None]
    point = tl.arange(0, POINT_BLOCK)[None, :, None]
    channel = tl.arange(0, CHANNEL_BLOCK)[None, None, :]
    is_query = query < query_count
    is_sample = is_query & (point < POINT_COUNT)
    is_channel = channel < HEAD_CHANNELS
    outputs = output + (query * HEAD_COUNT + head) * HEAD_CHANNELS + channel
    level_start = tl.load(sources + query, is_query, 0).to(tl.int64) * pixel_count
    total = tl.zeros((QUERY_BLOCK, POINT_BLOCK, CHANNEL_BLOCK), tl.float32)
    if grad_values is not None:
        grad_output = tl.load(outputs, is_query & is_channel, 0.0).to(tl.float32)

    for level in range(LEVEL_COUNT):
        height = tl.zeros((), tl.int32)
        width = tl.zeros((), tl.int32)
        for index in tl.static_range(LEVEL_COUNT):
            height = tl.where(level == index, level_sizes[2 * index], height)
            width = tl.where(level == index, level_sizes[2 * index + 1], width)
        sample = ((query * HEAD_COUNT + head) * LEVEL_COUNT + level) * POINT_COUNT + point
        anchor = reference + query * query_stride + tl.cast(level, tl.int64) * level_stride
        anchor += point.to(tl.int64) * point_stride
        x = tl.load(anchor, is_sample, 0.0) * width - 0.5
        y = tl.load(anchor + axis_stride, is_sample, 0.0) * height - 0.5
        if offsets is not None:
            x += tl.load(offsets + 2 * sample, is_sample, 0.0).to(tl.float32)
            y += tl.load(offsets + 2 * sample + 1, is_sample, 0.0).to(tl.float32)
        weight = tl.load(weights + sample, is_sample, 0.0).to(tl.float32)
        left, x_fraction = _split_position(x, width)
        top, y_fraction = _split_position(y, height)
        top_left_pixel = level_start + top.to(tl.int64) * width + left
        level_start += height.to(tl.int64) * width
        grad_weight = tl.zeros((QUERY_BLOCK, POINT_BLOCK, 1), tl.float32)
        x_slope = grad_weight
        y_slope = grad_weight

        for corner in tl.static_range(4):
            column = left + corner % 2
            row = top + corner // 2
            x_weight = x_fraction if corner % 2 == 1 else 1 - x_fraction
            y_weight = y_fraction if corner // 2 == 1 else 1 - y_fraction
            in_bounds = is_sample & (column >= 0) & (column < width) & (row >= 0) & (row < height) & is_channel
            pixel = top_left_pixel + corner // 2 * width + corner % 2
            element = (pixel * HEAD_COUNT + head) * HEAD_CHANNELS + channel
            corner_weight = weight * x_weight * y_weight
            if grad_values is None:
                total += corner_weight * tl.load(values + element, in_bounds, 0.0).to(tl.float32)
            else:
                tl.atomic_add(grad_values + element, corner_weight * grad_output, in_bounds, sem="relaxed")
            if grad_weights is not None:
                value = tl.load(values + element, in_bounds, 0.0).to(tl.float32)
                dot = tl.sum(grad_output * value, 2, keep_dims=True)
                grad_weight += dot * x_weight * y_weight
                x_slope += dot * y_weight * (2 * (corner % 2) - 1)
                y_slope += dot * x_weight * (2 * (corner // 2) - 1)

        if grad_weights is not None:
            tl.store(grad_weights + sample, grad_weight, is_sample)
            tl.store(grad_offsets + 2 * sample, weight * x_slope, is_sample)
            tl.store(grad_offsets + 2 * sample + 1, weight * y_slope, is_sample)

    if grad_values is None:
        tl.store(outputs, tl.sum(total, 1, keep_dims=True).to(output.dtype.element_ty), is_query & is_channel)
