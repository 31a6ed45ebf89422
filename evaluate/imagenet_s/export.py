"""The ONNX graph of an image model: one uint8 image of any size."""

from collections.abc import Mapping
from typing import Any

import torch

from segwright.common.config import Config
from segwright.evaluate.export.spec import OnnxExportSpec
from segwright.evaluate.predictor import LoadedModel

# The two differ in both axes, so that verification detects a size that was traced as a constant.
EXAMPLE_SHAPE = (1, 3, 171, 237)
VERIFICATION_SHAPE = (1, 3, 289, 160)


@torch.no_grad()
def get_onnx_specs(loaded: LoadedModel[Any, Any], options: Mapping[str, Any]) -> list[OnnxExportSpec]:
    """Return the model's `forward`, with a dynamic height and width. This task has no `onnx.*` options."""
    Config().apply_overrides(options)
    model = loaded.model
    generator = torch.Generator().manual_seed(0)
    example_images = torch.randint(256, EXAMPLE_SHAPE, dtype=torch.uint8, generator=generator)
    verification_images = torch.randint(256, VERIFICATION_SHAPE, dtype=torch.uint8, generator=generator)
    spec = OnnxExportSpec(
        name="",
        function=lambda images: [model(images)],
        example_inputs={"images": example_images},
        verification_inputs={"images": verification_images},
        expected_outputs={"logits": model(verification_images)},
        dynamic_axes={"images": {2: "height", 3: "width"}},
    )
    return [spec]
