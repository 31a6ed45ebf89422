"""Build a model without values, for weights that are loaded from a file."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# The other functions of `nn.init` do not dispatch to a mode, but call these methods.
_INITIALIZERS = frozenset(
    {
        *(nn.init.uniform_, nn.init.normal_, nn.init.constant_, nn.init.kaiming_uniform_),
        *(Tensor.uniform_, Tensor.normal_, Tensor.fill_, Tensor.zero_, Tensor.copy_),
        *(Tensor.erfinv_, Tensor.mul_, Tensor.add_, Tensor.clamp_),
    }
)


class _SkipInitialization(TorchFunctionMode):
    """PyTorch implements these operators for meta tensors in Python, with imports that take up to two seconds."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _INITIALIZERS:
            tensor = args[0] if args else kwargs["tensor"]
            if tensor.is_meta:
                return tensor
        if func is torch.randn and not kwargs:
            return torch.empty(*args)
        return func(*args, **kwargs)


@contextmanager
def use_meta_device() -> Iterator[None]:
    """Within the block, new tensors have a shape and no values, and initializing them does nothing."""
    with torch.device("meta"), _SkipInitialization():
        yield
