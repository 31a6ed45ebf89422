"""BEVCar's ONNX graph: one sample, with its calibration and any number of radar voxels as inputs."""

from collections.abc import Mapping
from typing import Annotated, Any

import torch
from pydantic import Field

from segwright.common.config import Config
from segwright.evaluate.bevcar.config import InferenceConfig
from segwright.evaluate.export.spec import OnnxExportSpec
from segwright.evaluate.predictor import LoadedModel
from segwright.models.bevcar.base import BevModel
from segwright.models.bevcar.example_inputs import create_random_inputs


class OnnxConfig(Config):
    cameras: Annotated[int, Field(ge=1, le=64)] = 6
    """The number of cameras that the ONNX graph takes."""


class ExportConfig(Config):
    onnx: OnnxConfig = OnnxConfig()


@torch.no_grad()
def get_onnx_specs(loaded: LoadedModel[InferenceConfig, BevModel], options: Mapping[str, Any]) -> list[OnnxExportSpec]:
    """Return the graph for `onnx.cameras` images of `data.image_size`."""
    model = loaded.model
    camera_count = ExportConfig().apply_overrides(options).onnx.cameras
    image_size = loaded.config.data.image_size
    verification_inputs = create_random_inputs(model.config, camera_count, image_size, seed=1)
    # The last camera gets a fisheye lens, so that the graph is verified with both projections.
    verification_inputs["intrinsics"][0, -1, 2, 0] = 1.7
    verification_inputs["intrinsics"][0, -1, 3] = torch.tensor([-0.05, 0.02, -0.004, 0.0003])
    spec = OnnxExportSpec(
        name="",
        function=lambda **inputs: [model(**inputs)],
        example_inputs=create_random_inputs(model.config, camera_count, image_size, seed=0),
        verification_inputs=verification_inputs,
        expected_outputs={"logits": model(**verification_inputs)},
        dynamic_axes={name: {1: "rows"} for name in ("voxel_features", "voxel_coords")},
    )
    return [spec]
