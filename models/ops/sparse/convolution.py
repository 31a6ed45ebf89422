"""Sparse convolution as a differentiable operator that `torch.compile` can trace.

The backward pass gathers again, so it saves only the input and the weight. A compiled graph calls the implementations
through custom operators. Eager mode calls them directly, since that dispatch takes longer than most kernels.
"""

from typing import Any

import torch
from torch import Tensor

from segwright.common.torch_internals import is_exporting
from segwright.models.ops.kernel_selection import Operator, get_kernel_selector
from segwright.models.ops.sparse import fallback
from segwright.models.ops.sparse.fallback import Epilogue
from segwright.models.ops.sparse.kernel_map import KernelMap, NeighborTable


def apply_kernel_map(
    features: Tensor, weight: Tensor, kernel_map: KernelMap | None, epilogue: Epilogue | None = None
) -> Tensor:
    """Apply a sparse convolution, in the autocast dtype if autocast is enabled.

    Args:
        features: Tensor of shape (input_count, in_channels).
        weight: Tensor of shape (offset_count, in_channels, out_channels).
        kernel_map: The connectivity between input and output rows, or None for a pointwise convolution.
        epilogue: Operations to apply to the result. Without gradients, the kernel does so in the same launch.

    Returns:
        Tensor of shape (output_count, out_channels).
    """
    neighbors = None if kernel_map is None else kernel_map.neighbors
    if is_exporting() or (neighbors is None and (epilogue is None or torch.is_grad_enabled())):
        return fallback.compute_output(features, weight, neighbors, epilogue)
    device_type = features.device.type
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else features.dtype
    features = features.to(dtype).contiguous()
    if not torch.is_grad_enabled():
        return _compute_output(features, weight.to(dtype), neighbors, epilogue)
    output: Tensor = _Convolution.apply(features, weight, kernel_map)
    return output if epilogue is None else epilogue.apply_to(output)


class _Convolution(torch.autograd.Function):
    """Casts the weight itself, so that its float32 gradient is not rounded to the autocast dtype."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, kernel_map: KernelMap) -> Tensor:
        weight = weight.to(features.dtype)
        ctx.save_for_backward(features, weight)
        ctx.kernel_map = kernel_map
        return _compute_output(features, weight, kernel_map.neighbors, None)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        features, weight = ctx.saved_tensors
        needs_features, needs_weight = ctx.needs_input_grad[:2]
        grad_features, grad_weight = _compute_gradients(
            grad_output.contiguous(), features, weight, ctx.kernel_map, [needs_features, needs_weight]
        )
        return grad_features if needs_features else None, grad_weight if needs_weight else None, None


def _compute_output(
    features: Tensor, weight: Tensor, neighbors: NeighborTable | None, epilogue: Epilogue | None
) -> Tensor:
    if not torch.compiler.is_compiling():
        return _run_forward(features, weight, neighbors, epilogue)
    table_fields: tuple[Any, ...] = (None, None, [], [])
    if neighbors is not None:
        table_fields = (neighbors.table, neighbors.identity_offset, neighbors.tile_index, neighbors.block_index)
    epilogue_fields = ([], 0.0, None, False) if epilogue is None else epilogue
    output: Tensor = _forward_operator(features, weight, *table_fields, *epilogue_fields)
    return output


def _compute_gradients(
    grad_output: Tensor, features: Tensor, weight: Tensor, kernel_map: KernelMap, needs_gradients: list[bool]
) -> tuple[Tensor, Tensor]:
    if not torch.compiler.is_compiling():
        return _run_backward(grad_output, features, weight, kernel_map, needs_gradients)
    neighbors, inverse, weight_indices = kernel_map
    gradients: tuple[Tensor, Tensor] = _backward_operator(
        grad_output,
        features,
        weight,
        needs_gradients,
        neighbors.table,
        neighbors.pair_index,
        weight_indices,
        inverse.table,
        inverse.identity_offset,
        inverse.tile_index,
        inverse.block_index,
    )
    return gradients


def _run_forward(
    features: Tensor, weight: Tensor, neighbors: NeighborTable | None, epilogue: Epilogue | None
) -> Tensor:
    epilogue_variant = () if epilogue is None else (epilogue.residual is not None, epilogue.has_relu)
    variant = (*weight.shape, *epilogue_variant)
    return get_kernel_selector().run_operator(_FORWARD, variant, features, weight, neighbors, epilogue)


def _run_backward(
    grad_output: Tensor, features: Tensor, weight: Tensor, kernel_map: KernelMap, needs_gradients: list[bool]
) -> tuple[Tensor, Tensor]:
    inputs = grad_output, features, weight, kernel_map, needs_gradients
    return get_kernel_selector().run_operator(_BACKWARD, (*weight.shape, *needs_gradients), *inputs)


def _launch_forward(
    features: Tensor, weight: Tensor, neighbors: NeighborTable | None, epilogue: Epilogue | None
) -> Tensor:
    from segwright.models.ops.kernels.convolution import compute_convolution

    return compute_convolution(features, weight, None if neighbors is None else neighbors.get_block_index(), epilogue)


def _launch_backward(
    grad_output: Tensor, features: Tensor, weight: Tensor, kernel_map: KernelMap, needs_gradients: list[bool]
) -> tuple[Tensor, Tensor]:
    from segwright.models.ops.kernels.convolution import compute_convolution, compute_weight_gradient

    neighbors, inverse, weight_indices = kernel_map
    needs_features, needs_weight = needs_gradients
    if needs_features:
        grad_features = compute_convolution(grad_output, weight.mT, inverse.get_block_index(), None, weight_indices)
    else:
        grad_features = features.new_empty(0)
    if needs_weight:
        return grad_features, compute_weight_gradient(features, grad_output, neighbors.get_pair_index())
    return grad_features, weight.new_empty(0, dtype=torch.float32)


_FORWARD = Operator("sparse convolution", _launch_forward, fallback.compute_output)
_BACKWARD = Operator("sparse convolution backward", _launch_backward, fallback.compute_gradients)


@torch.library.custom_op("segwright::sparse_convolution", mutates_args=())
def _forward_operator(
    features: Tensor,
    weight: Tensor,
    table: Tensor | None,
    identity_offset: int | None,
    tile_index: list[Tensor],
    block_index: list[Tensor],
    norm_tensors: list[Tensor],
    eps: float,
    residual: Tensor | None,
    has_relu: bool,
) -> Tensor:
    neighbors = None if table is None else NeighborTable(table, identity_offset, tile_index, block_index)
    epilogue = Epilogue(norm_tensors, eps, residual, has_relu) if norm_tensors else None
    return _run_forward(features, weight, neighbors, epilogue)


@torch.library.custom_op("segwright::sparse_convolution_backward", mutates_args=())
def _backward_operator(
    grad_output: Tensor,
    features: Tensor,
    weight: Tensor,
    needs_gradients: list[bool],
    table: Tensor,
    pair_index: list[Tensor],
    weight_indices: Tensor | None,
    inverse_table: Tensor,
    identity_offset: int | None,
    tile_index: list[Tensor],
    block_index: list[Tensor],
) -> tuple[Tensor, Tensor]:
    inverse = NeighborTable(inverse_table, identity_offset, tile_index, block_index)
    kernel_map = KernelMap(NeighborTable(table, pair_index=pair_index), inverse, weight_indices)
    return _run_backward(grad_output, features, weight, kernel_map, needs_gradients)


@_forward_operator.register_fake
def _allocate_output(features: Tensor, weight: Tensor, table: Tensor | None, *_: Any) -> Tensor:
    return features.new_empty(features.shape[0] if table is None else table.shape[1], weight.shape[2])


@_backward_operator.register_fake
def _allocate_gradients(
    grad_output: Tensor, features: Tensor, weight: Tensor, needs_gradients: list[bool], *_: Any
) -> tuple[Tensor, Tensor]:
    needs_features, needs_weight = needs_gradients
    sum_dtype = torch.promote_types(weight.dtype, torch.float32)
    return (
        features.new_empty(features.shape if needs_features else 0),
        weight.new_empty(weight.shape if needs_weight else 0, dtype=sum_dtype),
    )
