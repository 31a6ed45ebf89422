"""The description of one ONNX file."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from segwright.common.config import Config
from segwright.evaluate.predictor import LoadedModel


class OnnxExportSpec(NamedTuple):
    """A function that is traced on `example_inputs`, and must give `expected_outputs` on `verification_inputs`."""

    name: str  # the suffix of the file's name, if a task has several files
    function: Callable[..., Sequence[Tensor]]
    example_inputs: Mapping[str, Tensor]
    verification_inputs: Mapping[str, Tensor]
    expected_outputs: Mapping[str, Tensor]  # from the PyTorch model
    dynamic_axes: Mapping[str, Mapping[int, str]]  # by input: the axes that may have any size, and their names


@torch.no_grad()
def get_default_onnx_specs(loaded: LoadedModel[Any, Any], options: Mapping[str, Any]) -> list[OnnxExportSpec]:
    """Return the model's `forward`, with the shapes of its example inputs. It has no `onnx.*` options."""
    Config().apply_overrides(options)
    model = loaded.model
    verification_inputs = model.create_example_inputs(1)
    expected_outputs = {"logits": model(**verification_inputs)}
    example_inputs = model.create_example_inputs(0)
    return [
        OnnxExportSpec(
            "", lambda **inputs: [model(**inputs)], example_inputs, verification_inputs, expected_outputs, {}
        )
    ]
