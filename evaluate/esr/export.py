"""The ONNX graph of an event model: one step on a sensor of any size, with the state as an input and an output."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from segwright.common.config import Config
from segwright.evaluate.export.spec import OnnxExportSpec
from segwright.evaluate.predictor import LoadedModel
from segwright.models.esr.base import EventModel


@torch.no_grad()
def get_onnx_specs(loaded: LoadedModel[Any, EventModel], options: Mapping[str, Any]) -> list[OnnxExportSpec]:
    """Return the one graph. There are no `onnx.*` options."""
    Config().apply_overrides(options)
    model = loaded.model

    def create_inputs(seed: int, size: tuple[int, int]) -> dict[str, Tensor]:
        inputs = model.create_example_inputs(seed, size)
        if shape := model.get_state_shape(size):
            inputs["state"] = torch.rand(shape, generator=torch.Generator().manual_seed(seed)) - 0.5
        return inputs

    verification_inputs = create_inputs(0, (64, 43))
    expected_outputs = dict(zip(("counts", "next_state"), model.run_export_step(**verification_inputs), strict=False))
    dynamic_axes = {"windows": {3: "height", 4: "width"}}
    if (state := verification_inputs.get("state")) is not None:
        dynamic_axes["state"] = {state.ndim - 2: "state_height", state.ndim - 1: "state_width"}
    example_inputs = create_inputs(1, (37, 90))
    return [
        OnnxExportSpec("", model.run_export_step, example_inputs, verification_inputs, expected_outputs, dynamic_axes)
    ]
