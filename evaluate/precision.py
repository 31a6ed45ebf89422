"""The `dtype` setting of the predictor and the commands."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from accelerate import Accelerator

from segwright.common.errors import UserError, format_suggestion

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# The compute capabilities from which NVIDIA's GPUs have tensor cores for these types
_MIN_FLOAT16_CAPABILITY = (7, 0)
_MIN_BFLOAT16_CAPABILITY = (8, 0)


def resolve_dtype(dtype: object, device: torch.device) -> torch.dtype:
    """Return the autocast dtype for a `torch.dtype`, its name, or "auto": the half precision that a GPU accelerates."""
    name = str(dtype).removeprefix("torch.")
    if name == "auto":
        capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
        if capability >= _MIN_BFLOAT16_CAPABILITY:
            return torch.bfloat16
        return torch.float16 if capability >= _MIN_FLOAT16_CAPABILITY else torch.float32
    if name not in _DTYPES:
        raise UserError(f"dtype={name} is not supported. {format_suggestion(name, ['auto', *_DTYPES])}")
    if name == "float16" and device.type == "cpu":
        raise UserError("dtype=float16 needs a GPU. On a CPU choose float32 or bfloat16.")
    return _DTYPES[name]


def get_autocast_dtype(accelerator: Accelerator) -> torch.dtype:
    """Return the dtype that `--mixed_precision` selects."""
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(accelerator.mixed_precision, torch.float32)


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Keep a GPU from rounding float32 operands to 10 bits, as cuDNN does by default, in this context only."""
    cudnn: Any = torch.backends.cudnn
    mkldnn: Any = torch.backends.mkldnn
    backends = (cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul, mkldnn.matmul)
    precisions = [backend.fp32_precision for backend in backends]
    # Parts of PyTorch still read the two older settings, which raises an error if they contradict `fp32_precision`.
    # In that case the application has set only `fp32_precision`, and they have their defaults.
    matmul_precision = "highest"
    cudnn_allows_tf32 = True
    with suppress(RuntimeError):
        matmul_precision = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        cudnn_allows_tf32 = cudnn.allow_tf32
    torch.set_float32_matmul_precision("highest")
    cudnn.allow_tf32 = False
    for backend in backends:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(matmul_precision)
        cudnn.allow_tf32 = cudnn_allows_tf32
        for backend, precision in zip(backends, precisions, strict=True):
            backend.fp32_precision = precision
