"""ONNX graphs of the frame encoder, the memory's update and the decoder. The caller projects the frames."""

from collections.abc import Mapping
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from segwright.common.config import Config
from segwright.common.logging import log
from segwright.evaluate.export.spec import OnnxExportSpec
from segwright.evaluate.predictor import LoadedModel
from segwright.models.smnet.decoding import Box
from segwright.models.smnet.encoders import FrameEncoder
from segwright.models.smnet.mapper import MISSING_ENCODER_MESSAGE, Mapper

_FrameLength = Annotated[int, Field(ge=16, le=8192)]
# The graphs are traced and verified with different sizes, which tests their dynamic axes.
_EXAMPLE_CELL_COUNT = 50
_VERIFICATION_CELL_COUNT = 77


class OnnxConfig(Config):
    frame_size: tuple[_FrameLength, _FrameLength] = (480, 640)
    """The height and width of the frames that the exported encoder takes."""


class ExportConfig(Config):
    onnx: OnnxConfig = OnnxConfig()


@torch.no_grad()
def get_onnx_specs(loaded: LoadedModel[Any, Mapper], options: Mapping[str, Any]) -> list[OnnxExportSpec]:
    """Return the graphs "encoder", "memory" and "decoder". A model without a frame encoder has only the last two."""
    mapper = loaded.model
    frame_size = ExportConfig().apply_overrides(options).onnx.frame_size
    torch.manual_seed(0)
    specs = []
    if mapper.encoder is None:
        log.warning(f"only the memory and the decoder are exported: {MISSING_ENCODER_MESSAGE}")
    else:
        specs.append(_get_encoder_spec(mapper.encoder, frame_size))
    return [*specs, _get_memory_spec(mapper), _get_decoder_spec(mapper)]


def _get_encoder_spec(encoder: FrameEncoder, frame_size: tuple[int, int]) -> OnnxExportSpec:
    def create_inputs(cell_count: int) -> dict[str, Tensor]:
        return {
            "colour": torch.randint(256, (*frame_size, 3), dtype=torch.uint8),
            "depth": 5 * torch.rand(frame_size),
            "pixels": torch.randint(frame_size[0] * frame_size[1], (cell_count,)),
            "heights": -torch.rand(cell_count),
        }

    def encode_frame(**inputs: Tensor) -> list[Tensor]:
        return [encoder(inputs["colour"], inputs["depth"], inputs["pixels"], inputs["heights"])]

    example_inputs = create_inputs(_EXAMPLE_CELL_COUNT)
    verification_inputs = create_inputs(_VERIFICATION_CELL_COUNT)
    expected_outputs = {"features": encode_frame(**verification_inputs)[0]}
    dynamic_axes = {"pixels": {0: "cells"}, "heights": {0: "cells"}}
    return OnnxExportSpec("encoder", encode_frame, example_inputs, verification_inputs, expected_outputs, dynamic_axes)


def _get_memory_spec(mapper: Mapper) -> OnnxExportSpec:
    def create_inputs(cell_count: int) -> dict[str, Tensor]:
        return {
            "features": torch.randn(cell_count, mapper.in_channels),
            "state": torch.rand(cell_count, mapper.state_size),
        }

    def update_memory(**inputs: Tensor) -> list[Tensor]:
        return [mapper.update_memory(**inputs)]

    example_inputs = create_inputs(_EXAMPLE_CELL_COUNT)
    verification_inputs = create_inputs(_VERIFICATION_CELL_COUNT)
    expected_outputs = {"next_state": mapper.update_memory(**verification_inputs)}
    dynamic_axes = {"features": {0: "cells"}, "state": {0: "cells"}}
    return OnnxExportSpec("memory", update_memory, example_inputs, verification_inputs, expected_outputs, dynamic_axes)


def _get_decoder_spec(mapper: Mapper) -> OnnxExportSpec:
    """The graph decodes a dense map. It is verified against the sparse decoding that the predictor runs."""
    example_states = torch.rand(20, 31, mapper.state_size)
    region = Box(0, 0, 45, 26)  # fits in one tile
    verification_states = torch.rand(*region.shape, mapper.state_size)
    slot_states = torch.cat([torch.zeros(1, mapper.state_size), verification_states.flatten(0, 1)])
    slots = torch.arange(1, len(slot_states)).view(region.shape)
    ((_, expected_logits),) = mapper.decode_region(slot_states, slots, region)
    return OnnxExportSpec(
        name="decoder",
        function=lambda states: [mapper.decode_states(states)],
        example_inputs={"states": example_states},
        verification_inputs={"states": verification_states},
        expected_outputs={"logits": expected_logits},
        dynamic_axes={"states": {0: "rows", 1: "columns"}},
    )
