"""Convert the checkpoints of the upstream Semantic MapNet code."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from segwright.common.checkpoint import Checkpoint, ModelMetadata, TrainingState
from segwright.common.errors import UserError, wrap_read_errors
from segwright.models.smnet.config import SemanticMapNetConfig
from segwright.models.smnet.rednet import FEATURE_CHANNELS, is_rednet_state_dict

_FEATURE_TYPES_BY_CHANNELS = {channels: feature_type for feature_type, channels in FEATURE_CHANNELS.items()}
_MEMORY_TYPES_BY_GATE_COUNT = {3: "gru", 4: "lstm"}


def convert_upstream_checkpoint(contents: Mapping[str, Any], path: Path) -> Checkpoint | None:
    """Return the checkpoint in the `contents` of the file `path`, or None if it is not an upstream Semantic MapNet."""
    upstream = contents.get("model_state", contents)
    if not isinstance(upstream, Mapping) or not all(isinstance(value, Tensor) for value in upstream.values()):
        return None
    if is_rednet_state_dict(upstream):
        raise UserError(f"{path}: holds only RedNet. Name SMNet's file, and this one as model.encoder.weights.")
    state_dict = {str(key).removeprefix("module."): tensor for key, tensor in upstream.items()}
    if "decoder.obj_layer.3.weight" not in state_dict:
        return None

    with wrap_read_errors(path, "a Semantic MapNet", KeyError, IndexError, TypeError, AttributeError):
        memory_size = state_dict["decoder.layer.0.weight"].shape[1]
        gate_count = len(state_dict.get("rnn.weight_ih", ())) // memory_size
        feature_type = _FEATURE_TYPES_BY_CHANNELS.get(get_in_channels(state_dict), "scores")
        settings = {
            "memory": _MEMORY_TYPES_BY_GATE_COUNT.get(gate_count, "replace"),
            "memory_size": memory_size,
            "encoder.features": feature_type,
        }
        config = SemanticMapNetConfig().apply_overrides(settings, path)
        assumed_settings: dict[str, Any] = {"model.ego_downsample": False}
        if feature_type == "scores":  # "softmax" and "onehot" have the same width
            assumed_settings["model.encoder.features"] = feature_type
        step = None
        training_state = None
        if "optimizer_state" in contents:
            momentum_buffers = _convert_momentum_buffers(contents["optimizer_state"], state_dict)
            step = int(contents["iter"])
            training_state = TrainingState(momentum_buffers, {"finished_epochs": int(contents["epoch"]) + 1})
    metadata = ModelMetadata("smnet", config.get_stored_settings(), step=step, assumed_settings=assumed_settings)
    return Checkpoint(metadata, state_dict, training_state, path)


def get_in_channels(state_dict: Mapping[str, Tensor]) -> int:
    """Return the length of the feature vectors that the memory in `state_dict` takes."""
    return state_dict["linlayer.weight" if "linlayer.weight" in state_dict else "rnn.weight_ih"].shape[1]


def _convert_momentum_buffers(
    optimizer_state: Mapping[str, Any], state_dict: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The optimizer lists parameters in the order of `state_dict`, by index or, in old files, by address."""
    parameter_names = [key for key in state_dict if "running_" not in key and "num_batches" not in key]
    buffers = {}
    for name, parameter_id in zip(parameter_names, optimizer_state["param_groups"][0]["params"], strict=True):
        buffer = optimizer_state["state"].get(parameter_id, {}).get("momentum_buffer")
        if buffer is not None:
            buffers[f"{name}/momentum_buffer"] = buffer
    return buffers
