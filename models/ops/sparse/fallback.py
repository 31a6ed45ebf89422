"""Sparse convolution in PyTorch operators: on a CPU, and on an accelerator without the Triton kernels.

An accelerator gathers zeros for missing neighbors, since skipping them would need a host synchronization. Nothing is
scattered, so the summation order is fixed on every device.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from segwright.common.torch_internals import is_exporting
from segwright.models.ops.sparse import cpu
from segwright.models.ops.sparse.kernel_map import KernelMap, NeighborTable

MAX_GATHERED_ELEMENTS = 1 << 27


class Epilogue(NamedTuple):
    """What follows a convolution in inference: a batch norm, and optionally a residual addition and a ReLU."""

    norm_tensors: list[Tensor]  # running mean, running variance, weight and bias, each of shape (out_channels,)
    eps: float
    residual: Tensor | None
    has_relu: bool

    def apply_to(self, output: Tensor) -> Tensor:
        """Return the result for a convolution's `output`, of shape (row_count, out_channels)."""
        mean, variance, weight, bias = self.norm_tensors
        output = F.batch_norm(output, mean, variance, weight, bias, eps=self.eps)
        if self.residual is not None:
            output.add_(self.residual)
        return output.relu_() if self.has_relu else output

    def create_tile_function(self) -> Callable[[Tensor, Tensor, slice], None]:
        """Return `apply_to` as the `store_tile` of `cpu.gather_and_multiply`."""
        mean, variance, weight, bias = self.norm_tensors
        scale = weight * (variance + self.eps).rsqrt()
        shift = bias - mean * scale

        def store_tile(output: Tensor, sums: Tensor, rows: slice) -> None:
            tile = torch.addcmul(shift, sums, scale, out=output[rows])
            if self.residual is not None:
                tile.add_(self.residual[rows])
            if self.has_relu:
                tile.relu_()

        return store_tile


def compute_output(
    features: Tensor, weight: Tensor, neighbors: NeighborTable | None, epilogue: Epilogue | None
) -> Tensor:
    """Return the convolution of shape (row_count, out_channels). Without `neighbors`, it is pointwise."""
    if neighbors is None:
        output = features @ weight.squeeze(0)
    elif is_exporting():
        output = _convolve_for_export(features, weight, neighbors.table)
    elif not features.is_cpu:
        output = _convolve_gathered(features, weight, neighbors.table)
    elif features.shape[1] <= cpu.MAX_IM2COL_CHANNELS:
        output = cpu.convolve_narrow_features(features, weight, neighbors.table)
    else:
        store_tile = None if epilogue is None else epilogue.create_tile_function()
        return cpu.gather_and_multiply(
            features, weight.unbind(), neighbors.get_tile_index(), neighbors.identity_offset, store_tile=store_tile
        )
    return output if epilogue is None else epilogue.apply_to(output)


def compute_gradients(
    grad_output: Tensor, features: Tensor, weight: Tensor, kernel_map: KernelMap, needs_gradients: list[bool]
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `features` and, in at least float32, of `weight`. One that is not needed is empty."""
    neighbors, inverse, weight_indices = kernel_map
    needs_features, needs_weight = needs_gradients
    grad_features = features.new_empty(0)
    sum_dtype = torch.promote_types(weight.dtype, torch.float32)
    grad_weight = weight.new_zeros(weight.shape if needs_weight else 0, dtype=sum_dtype)
    if not features.is_cpu:
        if needs_features:
            inverse_weight = weight if weight_indices is None else weight[weight_indices]
            grad_features = _convolve_gathered(grad_output, inverse_weight.mT, inverse.table)
        if needs_weight:
            for rows, gathered in _iterate_gathered_rows(features, neighbors.table):
                grad_weight += (gathered.T @ grad_output[rows]).view_as(weight)
    elif features.shape[1] <= cpu.MAX_IM2COL_CHANNELS and not needs_features:
        cpu.accumulate_narrow_weight_gradient(grad_weight, features, grad_output, neighbors.table)
    else:
        order = range(len(weight)) if weight_indices is None else weight_indices.tolist()
        matrices = [weight[index].T for index in order]
        accumulator = cpu.WeightGradient(features, [grad_weight[index] for index in order]) if needs_weight else None
        output = cpu.gather_and_multiply(
            grad_output, matrices, inverse.get_tile_index(), inverse.identity_offset, accumulator
        )
        grad_features = output if needs_features else grad_features
    return grad_features, grad_weight


def _convolve_gathered(features: Tensor, weight: Tensor, table: Tensor) -> Tensor:
    output = features.new_empty(table.shape[1], weight.shape[2])
    flat_weight = weight.flatten(0, 1)
    for rows, gathered in _iterate_gathered_rows(features, table):
        torch.mm(gathered, flat_weight, out=output[rows])
    return output


def _iterate_gathered_rows(features: Tensor, table: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield ranges of rows with their inputs, of shape (row_count, offset_count * in_channels), zero where missing."""
    padded = F.pad(features, (0, 0, 1, 0))
    chunk_rows = max(MAX_GATHERED_ELEMENTS // (len(table) * features.shape[1]), 1)
    for start in range(0, table.shape[1], chunk_rows):
        rows = slice(start, start + chunk_rows)
        yield rows, F.embedding(table[:, rows].T + 1, padded).flatten(1)


def _convolve_for_export(features: Tensor, weight: Tensor, table: Tensor) -> Tensor:
    """Like `_convolve_gathered`, but nine offsets at a time: the row count is symbolic."""
    padded = F.pad(features, (0, 0, 1, 0))
    rows = table.T + 1
    products = [
        F.embedding(rows[:, start : start + 9], padded).flatten(1) @ weight[start : start + 9].flatten(0, 1)
        for start in range(0, len(weight), 9)
    ]
    return sum(products[1:], products[0])
