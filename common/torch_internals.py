"""Every use of PyTorch's private API. Check this module when PyTorch is upgraded."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import _pytree

BatchNorm = _BatchNorm  # the base class of all batch-norm layers, `SyncBatchNorm` included


def shut_down_workers(loader_iterator: Iterator[Any]) -> None:
    """End the worker processes of an iterator over a `DataLoader`."""
    loader_iterator._shutdown_workers()  # type: ignore[attr-defined]


def create_negated_view(tensor: Tensor) -> Tensor:
    """Return `-tensor` without allocating: a view that PyTorch negates when it is read."""
    return torch._neg_view(tensor)


def clone_default_store() -> Any:
    """Return a new connection to the process group's key-value store, which answers while a collective blocks."""
    return torch.distributed.distributed_c10d._get_default_store().clone()


def copy_tensors(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source to its target; on a GPU with one launch, if all have the same dtype."""
    torch._foreach_copy_(list(targets), list(sources))


def compute_embedding_dots(vectors: Tensor, table: Tensor, rows: Tensor, bag_starts: Tensor, bags: Tensor) -> Tensor:
    """Return `(vectors[bags] * table[rows]).sum(1)` without gathering. `bag_starts` indexes each bag's first row."""
    dots: Tensor = torch.ops.aten._embedding_bag_per_sample_weights_backward(vectors, table, rows, bag_starts, bags, 0)
    return dots


def get_weight_versions(modules: Iterable[nn.Module]) -> list[tuple[int, int]]:
    """Return the address and the count of in-place changes of each parameter and buffer of `modules`."""
    return [
        (tensor.data_ptr(), tensor._version)
        for module in modules
        for tensor in (*module._parameters.values(), *module._buffers.values())
        if tensor is not None
    ]


def _is_compiler_imported() -> bool:
    """Return whether `torch.compile` may be in use. Importing its tracer takes as long as importing PyTorch."""
    return torch.compiler.is_compiling() or "torch._dynamo" in sys.modules


def disable_compilation[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Like the decorator `torch.compiler.disable`, which imports the compiler even if nothing is compiled."""
    disabled_function: Callable[P, R] = _disable_dynamo(function)  # it imports the compiler when it is called

    @wraps(function)
    def call_function(*arguments: P.args, **options: P.kwargs) -> R:
        return (disabled_function if _is_compiler_imported() else function)(*arguments, **options)

    return call_function


def mark_dynamic_axes(tensor: Tensor, *axes: int) -> Tensor:
    """Return an alias of `tensor` for which `torch.compile` builds one graph for all sizes of `axes`."""
    if torch.compiler.is_compiling() or not _is_compiler_imported():
        return tensor
    alias = tensor[...]
    torch._dynamo.maybe_mark_dynamic(alias, axes)
    return alias


def copy_with_dynamic_axes(tensor: Tensor) -> Tensor:
    """Return a copy of `tensor` that keeps the marks of `mark_dynamic_axes`, which are Python attributes."""
    copy = tensor.clone()
    vars(copy).update(vars(tensor))
    return copy


def disable_ddp_graph_splitting() -> None:
    """Keep `torch.compile` from splitting a graph at each of DDP's gradient buckets, in this process."""
    torch._dynamo.config.optimize_ddp = False


def flatten_tree(tree: Any) -> list[Any]:
    """Return the leaves of nested tuples, lists and dicts."""
    return _pytree.tree_leaves(tree)


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """Return nested tuples, lists and dicts with `function` applied to each tensor."""
    return _pytree.tree_map_only(Tensor, function, tree)


def is_exporting() -> bool:
    """Return whether `torch.export` is tracing. In PyTorch 2.11, its own function is also true in `torch.compile`."""
    return torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()


def get_tracing_exceptions() -> tuple[type[Exception], ...]:
    """Return the exception types with which `torch.export` rejects a model."""
    return RuntimeError, torch._dynamo.exc.UserError
