"""Ways to reduce peak memory that leave results unchanged."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from segwright.common.torch_internals import BatchNorm, is_exporting
from segwright.models.ops.devices import should_use_cpu_form


def is_cpu_inference(x: Tensor) -> bool:
    """Return whether `x` is on a CPU, in eager mode without gradients."""
    return should_use_cpu_form(x) and not torch.is_grad_enabled() and not torch.compiler.is_compiling()


def split_for_cpu_inference(x: Tensor, chunk_size: int) -> tuple[Tensor, ...]:
    """Return `x` in chunks for inference on a CPU, where large temporaries cost more than arithmetic; else whole."""
    return x.split(chunk_size) if is_cpu_inference(x) else (x,)


def apply_in_cpu_chunks(function: Callable[[Tensor], Tensor], x: Tensor, chunk_size: int) -> Tensor:
    """Return `function(x)` for a cheap, row-wise function with wide temporaries.

    A CPU computes it in chunks of rows, and again in the backward pass, so that the temporaries stay in its cache.
    """
    if not should_use_cpu_form(x) or len(x) <= 4 * chunk_size or torch.compiler.is_compiling():
        return function(x)
    if torch.is_grad_enabled():
        return torch.cat([checkpoint(function, chunk, use_reentrant=False) for chunk in x.split(chunk_size)])
    return torch.cat([function(chunk) for chunk in x.split(chunk_size)])


def run_with_gradient_checkpointing(
    enabled: bool, module: nn.Module, *inputs: Any, method: Callable[..., Any] | None = None
) -> Any:
    """Call `module`, or its `method`, on `inputs`. If `enabled`, keep only the inputs and run it again in backward."""
    function = module if method is None else method
    if not (enabled and torch.is_grad_enabled()):
        return function(*inputs)
    if torch.compiler.is_compiling():  # the compiler updates batch-norm statistics once by itself
        return checkpoint(function, *inputs, use_reentrant=False)
    return checkpoint(
        function, *inputs, use_reentrant=False, context_fn=lambda: (nullcontext(), _freeze_statistics(module))
    )


def run_repeated_block(recompute: bool, block: nn.Module, *inputs: Any) -> Any:
    """Like `run_with_gradient_checkpointing`, for a block that updates no buffer and that the model has several of.

    `torch.compile` generates its code once, and calls that for every block of the same structure.
    """
    if torch.compiler.is_compiling() and not is_exporting() and not recompute:
        return _call_as_region(block, *inputs)
    return run_with_gradient_checkpointing(recompute, block, *inputs)


@torch.compiler.nested_compile_region
def _call_as_region(block: nn.Module, *inputs: Any) -> Any:
    return block(*inputs)


@contextmanager
def _freeze_statistics(module: nn.Module) -> Iterator[None]:
    """Keep the recomputation from updating batch-norm statistics a second time."""
    states = [
        (norm, norm.momentum, norm.num_batches_tracked) for norm in module.modules() if isinstance(norm, BatchNorm)
    ]
    for norm, _, batch_count in states:
        norm.momentum = 0.0
        norm.num_batches_tracked = None if batch_count is None else batch_count.clone()
    try:
        yield
    finally:
        for norm, momentum, batch_count in states:
            norm.momentum = momentum
            norm.num_batches_tracked = batch_count
