"""Select the Triton kernels or the PyTorch implementations, as `SEGWRIGHT_KERNELS` requests. See docs/kernels.md."""

import hashlib
import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import DistError

from segwright.common.errors import UserError
from segwright.common.io import get_cache_directory
from segwright.common.logging import log
from segwright.common.torch_internals import clone_default_store, map_tensors

KERNELS_VARIABLE = "SEGWRIGHT_KERNELS"
MODES = ("auto", "triton", "torch")
# Limits of the relative L2 difference from the PyTorch implementation in float32
FLOAT32_TOLERANCE = 1e-3
REDUCED_PRECISION_TOLERANCE = 2e-2  # float16, bfloat16 and TF32
STORE_POLL_SECONDS = 0.2
STORE_KEY = "segwright/kernel_failure"
MISMATCH_FILE = "mismatch.txt"


class Operator[Result](NamedTuple):
    """Two implementations of one function, which returns a tensor or a tuple of tensors.

    Attributes:
        name: The name in the log and in results.
        run_triton: Imports and launches the kernel.
        run_torch: The fallback and the reference.
        create_check_inputs: Derives the arguments of the comparison from those of the first call.
        is_deterministic: Whether the kernel may run under `torch.use_deterministic_algorithms`.
    """

    name: str
    run_triton: Callable[..., Result]
    run_torch: Callable[..., Result]
    create_check_inputs: Callable[..., Sequence[Any]] = lambda *inputs: inputs
    is_deterministic: bool = True


class KernelSelector:
    """This process's verdicts on the kernels.

    Ranks reach a kernel at different times or never, so they share a failure through the process group's key-value
    store. A collective operation could deadlock.
    """

    def __init__(self) -> None:
        self._failure = ""
        self._verified_variants: set[tuple[Any, ...]] = set()
        self._cache_directories: dict[torch.device, Path] = {}
        self._names_by_backend: dict[str, set[str]] = {"Triton": set(), "PyTorch": set()}
        self._next_poll_time = 0.0

    def should_use_triton(self, x: Tensor) -> bool:
        """Return whether the kernels are enabled and support the device and dtype of `x`."""
        mode = _get_mode(x)
        if mode == "auto" and time.monotonic() >= self._next_poll_time:
            self._poll_other_ranks()
        return mode == "triton" or (mode == "auto" and not self._failure)

    def run_operator[Result](self, operator: Operator[Result], variant: tuple[Any, ...], *inputs: Any) -> Result:
        """Run the selected implementation. In mode `auto`, a variant's first call compares the two.

        Args:
            operator: The implementations.
            variant: Everything but the dtype that the kernel is compiled for, such as channel counts.
            inputs: The operator's arguments. The first is a tensor, which gives the device and the dtype.

        Returns:
            The operator's result, which does not depend on whether the verdict was cached.
        """
        x = inputs[0]

        def verify_and_launch() -> Result | None:
            key = (x.device, operator.name, x.dtype, *variant)
            if key not in self._verified_variants and _get_mode(x) == "auto":
                self._verify_variant(operator, key, inputs)
                if self._failure:
                    return None
            return operator.run_triton(*inputs)

        is_allowed = operator.is_deterministic or not torch.are_deterministic_algorithms_enabled()
        result = self.try_kernel(operator.name, x, verify_and_launch) if is_allowed else None
        self._names_by_backend["PyTorch" if result is None else "Triton"].add(operator.name)
        return operator.run_torch(*inputs) if result is None else result

    def try_kernel[Result](self, name: str, x: Tensor, launch: Callable[[], Result]) -> Result | None:
        """Return `launch()`, or None if the kernels are disabled for `x` or, in mode `auto`, if it fails."""
        if not self.should_use_triton(x):
            return None
        try:
            return launch()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton, the C compiler and the driver each raise their own types
            if _get_mode(x) == "triton":
                raise
            last_line = str(error).strip().rpartition("\n")[2]
            self._report_failure(f"{name} cannot run ({type(error).__name__}: {last_line:.200})")
            return None

    def describe_kernels(self) -> str:
        """Return which implementations have run in this process: "Triton", "PyTorch", or each with its operators."""
        self._poll_other_ranks()
        if not self._names_by_backend["Triton"]:
            return "PyTorch"
        if not self._names_by_backend["PyTorch"]:
            return "Triton"
        backends = self._names_by_backend.items()
        return "; ".join(f"{backend} ({', '.join(sorted(names))})" for backend, names in backends)

    def _verify_variant(self, operator: Operator[Any], key: tuple[Any, ...], inputs: Sequence[Any]) -> None:
        """Read or write the verdict: an empty file for each verified variant, or `MISMATCH_FILE`."""
        device, *properties = key
        if device not in self._cache_directories:
            self._cache_directories[device] = _get_verdict_directory(device)
        directory = self._cache_directories[device]
        variant_path = directory / "-".join(map(str, properties)).replace(" ", "_")
        with suppress(OSError):
            self._report_failure((directory / MISMATCH_FILE).read_text())
        if self._failure or os.path.exists(variant_path):  # noqa: PTH110 (pathlib's raises on a permission error)
            self._verified_variants.add(key)
            return
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return  # a comparison needs a synchronization; the warm-up calls have made it
        error = _measure_relative_error(operator, operator.create_check_inputs(*inputs))
        if error is None:
            return
        is_exact = inputs[0].dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
        if error <= (FLOAT32_TOLERANCE if is_exact else REDUCED_PRECISION_TOLERANCE):
            self._verified_variants.add(key)
            _write_verdict(variant_path, "")
        else:
            self._report_failure(f"{operator.name} differs from PyTorch by {error:.2g} (cached in {directory})")
            _write_verdict(directory / MISMATCH_FILE, self._failure)

    def _report_failure(self, message: str) -> None:
        if self._failure or not message:
            return
        self._failure = message
        log.warning(f"Using PyTorch instead of the Triton kernels: {message}.")
        if _has_other_ranks():
            with suppress(DistError):
                self._store.compare_set(STORE_KEY, "", message)

    def _poll_other_ranks(self) -> None:
        self._next_poll_time = time.monotonic() + STORE_POLL_SECONDS
        if not self._failure and _has_other_ranks():
            with suppress(DistError):  # the store ends with the first rank
                if self._store.check([STORE_KEY]):
                    self._report_failure(self._store.get(STORE_KEY).decode())

    @cached_property
    def _store(self) -> Any:
        return clone_default_store()


@cache
def get_kernel_selector() -> KernelSelector:
    """Return the process's selector. Like Triton's compiled kernels, the verdicts are shared by all models."""
    return KernelSelector()


def _get_mode(x: Tensor) -> str:
    """Return the mode for `x`. Triton's interpreter counts as a device only if the variable is set."""
    requested = os.environ.get(KERNELS_VARIABLE)
    if requested and requested not in MODES:
        raise UserError(f"{KERNELS_VARIABLE}={requested} is not a kernel backend: choose auto, triton or torch.")
    is_interpreted = requested and x.is_cpu and os.environ.get("TRITON_INTERPRET") == "1"
    if not (x.is_cuda or is_interpreted) or x.dtype == torch.float64:
        return "torch"
    if requested == "triton" and not find_spec("triton"):
        raise UserError(
            f"{KERNELS_VARIABLE}=triton needs Triton, which is not installed. "
            f"Install one of PyTorch's CUDA builds for Linux, which include it, or unset {KERNELS_VARIABLE}."
        )
    return requested or "auto"


def _has_other_ranks() -> bool:
    distributed = torch.distributed
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


def _get_verdict_directory(device: torch.device) -> Path:
    """The name depends on the device model, the library versions and the source of the kernels."""
    import triton

    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"
    digest = hashlib.sha256(f"{device_name} {torch.__version__} {torch.version.cuda} {triton.__version__}".encode())
    for path in sorted(Path(__file__).with_name("kernels").glob("*.py")):
        digest.update(path.read_bytes())
    return get_cache_directory() / "kernels" / digest.hexdigest()[:16]


def _write_verdict(path: Path, text: str) -> None:
    with suppress(OSError):  # without a writable cache, each process repeats the comparison
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def _measure_relative_error(operator: Operator[Any], inputs: Sequence[Any]) -> float | None:
    """Return the outputs' largest relative L2 error, or None if the reference is all zero or not finite."""
    with torch.autocast(inputs[0].device.type, enabled=False):
        results = operator.run_triton(*inputs), operator.run_torch(*map_tensors(_convert_to_float32, inputs))
    errors = []
    for actual, expected in zip(*([value] if isinstance(value, Tensor) else value for value in results), strict=True):
        if not actual.is_floating_point():
            errors.append(0.0 if torch.equal(actual, expected) else math.inf)
            continue
        limits = torch.finfo(actual.dtype)
        if not (expected.abs() < limits.max / 2).all():  # such as gradients while the fp16 loss scale is too high
            return None
        # Subnormal values have a fixed absolute error.
        scale = float(expected.norm(dtype=torch.float64)) + limits.smallest_normal * math.sqrt(expected.numel())
        if actual.any() or expected.any():
            errors.append(float((actual - expected).norm(dtype=torch.float64).nan_to_num(math.inf)) / scale)
    return max(errors, default=None)


def _convert_to_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor
