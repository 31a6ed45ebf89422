"""The one inference path: users' programs, `predict`, `evaluate` and validation all run a model through it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor

from segwright.common.checkpoint import ModelMetadata
from segwright.common.config import Config
from segwright.common.errors import UserError
from segwright.evaluate.precision import disable_tf32
from segwright.models.spec import TaskModel


@dataclass(frozen=True)
class LoadedModel[C: Config, M: TaskModel]:
    """A model on its device, with all that a predictor needs."""

    model: M
    config: C  # the task's defaults, then the stored settings, then `overrides`
    metadata: ModelMetadata
    device: torch.device
    dtype: torch.dtype = torch.float32  # another type enables autocast
    path: Path | None = None  # the weights file; None in validation
    overrides: Mapping[str, Any] = field(default_factory=dict)  # the user's settings, by dotted name


class NonFiniteOutputError(UserError):
    """The model returned NaN or infinity."""


class Predictor[Batch, Output](ABC):
    """Runs a model on arrays. It starts no `Accelerator`, thread or signal handler, and changes no global setting.

    A subclass defines `preprocess` and `postprocess`. One instance must not be called from several threads at once.

    Attributes:
        class_names: The names of the model's output channels.
        has_placeholder_names: Whether `class_names` are only numbers, because nothing names the classes.
        model: The `nn.Module`.
        device: Where the model runs.
    """

    def __init__(self, loaded: LoadedModel[Any, Any]) -> None:
        self.loaded = loaded
        self.model = loaded.model
        self.config = loaded.config
        self.device = loaded.device
        self.class_names = loaded.metadata.class_names
        self.has_placeholder_names = False

    def predict(self, *arrays: Any, **options: Any) -> Output:
        """Return the result for one input. The arguments are those of `preprocess`."""
        return self.predict_batch(self.preprocess(*arrays, **options))[0]

    def predict_batch(self, batch: Batch) -> list[Output]:
        """Return one result for each sample of a preprocessed batch."""
        with self.inference_context():
            return self.postprocess(self.run_model(batch), batch)

    @contextmanager
    def inference_context(self) -> Iterator[None]:
        """Disable gradients, and activate the model's `WeightCache`."""
        weight_cache = self.model.weight_cache
        cache_context = weight_cache.activate() if weight_cache else nullcontext()
        # State that was created in a caller's inference mode could not be updated by a later call outside it.
        with torch.inference_mode(False), torch.no_grad(), cache_context:
            yield

    @abstractmethod
    def preprocess(self, *args: Any, **kwargs: Any) -> Batch:
        """Check the user's arrays, and return them as a batch of one. The dataset shares this code."""

    def run_model(self, batch: Batch) -> Tensor:
        """Return the model's float32 output. Override it if `batch` is not the model's only argument."""
        output: Tensor = self.call_model(batch)
        return output

    @abstractmethod
    def postprocess(self, output: Tensor, batch: Batch) -> list[Output]:
        """Return each sample's result, in the user's units and sizes."""

    def reset(self) -> None:  # noqa: B027 (only a stateful predictor overrides it)
        """Forget the earlier inputs of a sequence."""

    def get_exported_settings(self) -> dict[str, Any]:
        """Return the JSON values of `data.*` fields that `export` stores in place of settings that weights omit."""
        return {}

    def call_model(self, *arguments: Any, **keywords: Any) -> Tensor:
        """Call the model's `forward` on the device, under autocast, and return its checked output as float32."""
        if self.device.type != "cpu":
            arguments, keywords = send_to_device((arguments, keywords), self.device)
        with self.autocast():
            output = self.model(*arguments, **keywords)
        return self.check_finite(output.float())

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Select the precision in which the model runs. For float32 it disables a caller's autocast, and TF32."""
        if self.loaded.dtype != torch.float32:
            with torch.autocast(self.device.type, self.loaded.dtype):
                yield
        else:
            tf32_context = disable_tf32() if self.device.type == "cuda" else nullcontext()
            with torch.autocast(self.device.type, enabled=False), tf32_context:
                yield

    def check_finite(self, output: Tensor) -> Tensor:
        """Return `output`, or raise `NonFiniteOutputError`. It waits for the device."""
        if not output.sum().isfinite():  # much faster than testing each value
            raise NonFiniteOutputError(
                f"The model's outputs are not finite in {self.describe_precision()}. "
                f"Check the input, the precision (dtype=float32) and {self.loaded.path or 'the weights'}."
            )
        return output

    def describe_precision(self) -> str:
        """Return the precision as results record it."""
        return {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(self.loaded.dtype, "float32")


def check_array(name: str, value: object, shape: Sequence[int | str], *dtypes: type) -> np.ndarray:
    """Return `value` if it is a NumPy array of the expected shape and type; else raise a `UserError` that names both.

    Args:
        name: The argument's name.
        value: What the user passed.
        shape: For each axis its size, or a name such as "H" if any size is valid.
        dtypes: The valid types, such as `np.uint8` or `np.floating`.
    """
    if isinstance(value, np.ndarray):
        has_shape = value.ndim == len(shape) and all(
            isinstance(expected, str) or size == expected for size, expected in zip(value.shape, shape, strict=True)
        )
        if has_shape and any(np.issubdtype(value.dtype, dtype) for dtype in dtypes):
            return value
        actual = f"shape {value.shape} and dtype {value.dtype}"
    else:
        actual = f"a {type(value).__name__}"
    expected_shape = str(tuple(shape)).replace("'", "")
    expected_dtypes = " or ".join(dtype.__name__ for dtype in dtypes)
    raise UserError(
        f"{name}: expected a NumPy array of shape {expected_shape} and dtype {expected_dtypes}, got {actual}."
    )
