"""The globals that a pickled checkpoint may name, and the functions that replace them. None is imported."""

import argparse
import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from segwright.common.pickle_limits import (
    CheckpointError,
    check_format,
    check_indices,
    check_key,
    check_limit,
)
from segwright.common.torch_internals import create_negated_view

MAX_DIMENSION_COUNT = 64


@dataclass(frozen=True, eq=False)
class Storage:
    """A one-dimensional uint8 tensor, and the dtype of the elements in it."""

    data: Tensor
    dtype: torch.dtype


@dataclass(frozen=True)
class Global:
    """An allowed class or function, as a name without behaviour."""

    name: str


class Placeholder:
    """Replaces an object that a checkpoint contains and no loader uses. Its arguments and state are discarded."""


_STORAGE_DTYPES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
    "ComplexFloat": torch.complex64,
    "ComplexDouble": torch.complex128,
}
_TYPE_PREFIXES = {
    f"{module}.{name}": dtype for module in ("torch", "torch.cuda") for name, dtype in _STORAGE_DTYPES.items()
}
# A storage class is only the dtype in a persistent ID, so it resolves to that dtype and cannot be called.
_DTYPES = {
    **{str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)},
    **{f"{prefix}Storage": dtype for prefix, dtype in _TYPE_PREFIXES.items()},
    "torch.storage.UntypedStorage": torch.uint8,
}
# Older releases of PyTorch stored a method in a scheduler's state, and with it the whole optimizer.
# Training scripts also store NumPy scalars as learning rates and scores.
_PLACEHOLDER_GLOBALS = frozenset(
    {
        "builtins.getattr",
        "builtins.dict",
        "torch.optim.lr_scheduler.OneCycleLR",
        "pointcept.utils.scheduler.OneCycleLR",
        "torch.optim.adamw.AdamW",
        "torch.optim.adam.Adam",
        "torch.optim.sgd.SGD",
        "numpy.dtype",
        "numpy.core.multiarray.scalar",
        "numpy._core.multiarray.scalar",
    }
)


def rebuild_tensor(storage: Storage, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    check_format(isinstance(storage, Storage) and isinstance(shape, tuple) and isinstance(strides, tuple))
    check_limit(len(shape), MAX_DIMENSION_COUNT, "dimensions in one tensor")
    check_format(len(shape) == len(strides))
    check_format(not str(storage.dtype).startswith("torch.q"))  # a quantized tensor is invalid without a quantizer
    check_indices(offset, *shape, *strides)
    element_count = len(storage.data) // storage.dtype.itemsize
    last_index = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if all(shape) and last_index >= element_count:
        raise CheckpointError(
            f"a tensor with shape {shape}, strides {strides} and offset {offset} "
            f"exceeds its storage of {element_count:,} elements"
        )
    tensor = torch.empty(0, dtype=storage.dtype, device="cpu")
    offset += int(storage.data.storage_offset()) // storage.dtype.itemsize
    return tensor.set_(storage.data.untyped_storage(), offset, shape, strides)


def _rebuild_tensor_v2(*arguments: Any) -> Tensor:
    """The arguments of `rebuild_tensor`, then requires_grad, the backward hooks and optionally the lazy flags."""
    tensor = rebuild_tensor(*arguments[:4])
    flags = arguments[6] if len(arguments) > 6 and arguments[6] else {}
    if flags.get("conj"):
        tensor = tensor.conj()
    return create_negated_view(tensor) if flags.get("neg") else tensor


def _rebuild_tensor_v3(storage: Storage, *arguments: Any) -> Tensor:
    """Like version 2, with the dtype before the flags, since newer dtypes have no storage class."""
    dtype = arguments[5]
    check_format(isinstance(storage, Storage) and isinstance(dtype, torch.dtype))
    return _rebuild_tensor_v2(Storage(storage.data, dtype), *arguments[:5], *arguments[6:])


def _rebuild_tensor_with_attributes(function: Global, _type: object, arguments: tuple[Any, ...], _: object) -> Tensor:
    check_format(function.name.startswith("torch._utils._rebuild_tensor") and len(arguments) <= 8)
    return cast(Tensor, CONSTRUCTORS[function.name](*arguments))


def _create_empty_tensor() -> Tensor:
    """Takes no arguments, unlike the tensor classes, which allocate any shape. BUILD supplies the data."""
    return torch.empty(0, device="cpu")


def _rebuild_parameter(data: Tensor | None = None, *_: object) -> Tensor:
    check_format(data is None or isinstance(data, Tensor))
    return _create_empty_tensor() if data is None else data


def _create_ordered_dict(items: Iterable[Any] = ()) -> OrderedDict[Any, Any]:
    """Python 2 passes the items as a list of pairs."""
    check_format(isinstance(items, list | tuple) and all(isinstance(item, list | tuple) for item in items))
    return OrderedDict((check_key(key), value) for key, value in items)


def create_set(items: Iterable[Any] = ()) -> set[Any]:
    check_format(isinstance(items, list | tuple))
    return set(map(check_key, items))


def _create_counter(counts: dict[Any, int]) -> Counter[Any]:
    check_format(isinstance(counts, dict))
    return Counter(counts)


def _create_size(sizes: tuple[int, ...]) -> torch.Size:
    check_format(isinstance(sizes, tuple))
    check_indices(*sizes)
    return torch.Size(sizes)


def _create_bytes(content: bytes | str = b"", encoding: str = "latin1") -> bytes:
    """Protocol 2 stores bytes as Latin-1 text. An integer, which `bytearray` takes as a length, is rejected."""
    check_format(isinstance(content, bytes | str) and encoding in ("latin1", "latin-1"))
    return content.encode("latin-1") if isinstance(content, str) else content


def _create_device(device_type: str, index: int | None = None) -> torch.device:
    check_format(isinstance(device_type, str) and isinstance(index, int | None))
    return torch.device(device_type) if index is None else torch.device(device_type, index)


def _create_complex(real: float, imaginary: float) -> complex:
    check_format(isinstance(real, float) and isinstance(imaginary, float))
    return complex(real, imaginary)


def _rebuild_device_tensor(data: Tensor, *_: object) -> Tensor:
    """A device without storages, such as XLA, saves a CPU copy of the tensor. Loading casts it to the model's dtype."""
    check_format(isinstance(data, Tensor))
    return data


# No supported model has such weights, but a checkpoint's optimizer state or extra entries may.
_NON_DENSE_GLOBALS = (
    "torch._utils._rebuild_sparse_tensor",
    "torch.serialization._get_layout",
    "torch._utils._rebuild_meta_tensor_no_storage",
)
CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _rebuild_device_tensor,
    "torch._utils._rebuild_tensor": rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor_v2,
    "torch._utils._rebuild_tensor_v3": _rebuild_tensor_v3,
    "torch._tensor._rebuild_from_type_v2": _rebuild_tensor_with_attributes,
    "torch._utils._rebuild_parameter": _rebuild_parameter,
    "torch._utils._rebuild_parameter_with_state": _rebuild_parameter,
    "torch.nn.parameter.Parameter": _rebuild_parameter,
    **{f"{prefix}Tensor": _create_empty_tensor for prefix in _TYPE_PREFIXES},
    "torch.Tensor": _create_empty_tensor,
    "torch.Size": _create_size,
    "torch.device": _create_device,
    "collections.OrderedDict": _create_ordered_dict,
    "collections.Counter": _create_counter,
    "collections.defaultdict": lambda *_: {},
    "argparse.Namespace": argparse.Namespace,
    "builtins.set": create_set,
    "builtins.frozenset": lambda *arguments: frozenset(create_set(*arguments)),
    "builtins.complex": _create_complex,
    "builtins.bytes": _create_bytes,
    "builtins.bytearray": lambda *arguments: bytearray(_create_bytes(*arguments)),
    "_codecs.encode": _create_bytes,
    **dict.fromkeys((*_PLACEHOLDER_GLOBALS, *_NON_DENSE_GLOBALS), lambda *_: Placeholder()),
}


def resolve_global(module: str, name: str) -> Global | torch.dtype:
    check_format(isinstance(module, str) and isinstance(name, str))
    qualified_name = f"{'builtins' if module == '__builtin__' else module}.{name}"
    check_format(re.fullmatch(r"[\w.<>]{3,300}", qualified_name))
    if qualified_name in _DTYPES:
        return _DTYPES[qualified_name]
    if qualified_name in CONSTRUCTORS:
        return Global(qualified_name)
    if qualified_name.startswith("torch._utils._rebuild_"):
        raise CheckpointError(f"it has a quantized or otherwise unsupported tensor ({qualified_name})")
    raise CheckpointError(f"loading it would run code ({qualified_name}), which is never allowed")
