"""Device-dependent helpers of the operators. `kernel_selection.py` decides whether a Triton kernel runs."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from segwright.common.torch_internals import is_exporting


def should_use_cpu_form(x: Tensor) -> bool:
    """Return whether `x` is on the CPU and no export is in progress. Exported graphs use the plain implementations."""
    return x.is_cpu and not is_exporting()


@lru_cache(maxsize=256)
@torch.inference_mode(False)  # a later training pass could not use an inference tensor
def get_constant_tensor(values: tuple[Any, ...], device: torch.device) -> Tensor:
    """Return `values` as a cached, read-only tensor. Each copy to a device would synchronize the host."""
    return torch.tensor(values, device=device)


def copy_to_device(values: Sequence[int] | Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """Copy without a synchronization. CUDA stages pageable memory before it returns, so the source may be freed."""
    return torch.tensor(values).to(device, non_blocking=True)
