"""Conversion of upstream checkpoints: their state-dict keys, and the model settings that those imply."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from segwright.common.checkpoint import Checkpoint, ModelMetadata, TrainingState
from segwright.common.errors import wrap_read_errors
from segwright.models.bevcar.config import BevModelConfig

_DECODER = r"(?:shared|map|object)_decoder"
_UNET = rf"(?:feat_enc_dec|{_DECODER})"  # Simple-BEV's decoder is a U-Net
_VOLUME_CHANNELS = 1024  # width 128 × 8 heights, which upstream does not vary

# Settings that upstream checkpoints do not record. They are assumed to have the published values.
_ASSUMED_TRANSFORMER_SETTINGS = ("transposed_attention", "learned_queries", "learned_fusion_queries", "heads")
_ASSUMED_PREPROCESSING = {"image_size": [448, 896], "sweeps": 5, "radar_filter": False}


def _create_layer_key_patterns(upstream_name: str, name: str) -> dict[str, str]:
    return {
        rf"self_attn_layers_{upstream_name}\.(\d+)\.deformable_attention": rf"{name}.\1.self_attention",
        rf"(?:cross|fusing)_attn_layers_{upstream_name}\.(\d+)(?:\.\w*deformable_attention)?": (
            rf"{name}.\1.cross_attention"
        ),
        rf"(norm\d)_layers_{upstream_name}\.(\d+)": rf"{name}.\2.\1",
        rf"ffn_layers_{upstream_name}\.(\d+)\.0": rf"{name}.\1.fc1",
        rf"ffn_layers_{upstream_name}\.(\d+)\.2": rf"{name}.\1.fc2",
    }


# Maps a pattern for the prefix of an upstream key to its replacement. The first match applies.
_KEY_PATTERNS = {
    "bev_queries$": "queries",
    "bev_queries_enc_pos": "query_positions",
    "bev_fuse_queries": "fusion_queries",
    "bev_queries_fuse_pos": "fusion_positions",
    "ce_weight": "loss_weights.exponents.vehicle",
    "fc_map_weight": "loss_weights.exponents.map",
    # DINOv2 and its adapter
    r"encoder\.(cls_token|pos_embed|patch_embed|blocks|norm\.|layer\d)": r"encoder.backbone.\1",
    **{rf"encoder\.spm\.stem\.{3 * i}\.": f"encoder.stem.0.{i}.conv." for i in range(3)},
    **{rf"encoder\.spm\.stem\.{3 * i + 1}\.": f"encoder.stem.0.{i}.norm." for i in range(3)},
    **{rf"encoder\.spm\.conv{i + 1}\.0": f"encoder.stem.{i}.conv" for i in (1, 2, 3)},
    **{rf"encoder\.spm\.conv{i + 1}\.1": f"encoder.stem.{i}.norm" for i in (1, 2, 3)},
    **{rf"encoder\.spm\.fc{i + 1}": f"encoder.widen.{i}" for i in range(4)},
    r"encoder\.interactions\.(\d)\.(injector|extractor)\.(?:ffn\.(?:dwconv\.)?)?": r"encoder.\2s.\1.",
    r"encoder\.interactions\.3\.extra_extractors\.(\d)\.(?:ffn\.(?:dwconv\.)?)?": r"encoder.last_extractors.\1.",
    **{rf"encoder\.norm{i + 1}": f"encoder.norms.{i}" for i in range(4)},
    **{rf"img_feats_compr_{4 << i}\.0": f"encoder.compress.{i}" for i in range(4)},
    # ResNets
    **{
        rf"encoder\.backbone\.{i}": f"encoder.backbone.{name}"
        for i, name in [(0, "conv1"), (1, "bn1"), (4, "layer1"), (5, "layer2")]
    },
    **{rf"encoder\.h{4 << i}_2_channels": f"encoder.compress.{i}" for i in range(3)},
    r"encoder\.upsampling_layer\.conv": "encoder.merge",
    r"encoder\.depth_layer": "encoder.merge.6",
    # Radar
    **{
        rf"radar_encoder\.svfe\.{name}fcn": f"radar_encoder.points.{i}"
        for i, name in enumerate(["vfe_1.", "vfe_2.", ""])
    },
    r"radar_encoder\.cml\.conv3d_(\d)\.(conv|bn)": r"radar_encoder.\2\1",
    r"radar_encoder\.occ_voxel_fuse\.occ_embedding\.0": "radar_encoder.occupancy.embed",
    r"radar_encoder\.occ_voxel_fuse\.occ_voxel_fuser": "radar_encoder.occupancy.mix",
    # The transformer
    r"(?:imgs_)?bev_compressor\.0": "compress_volume",
    r"dino_ms_fuse\.single_scale_compress": "merge_levels",
    r"image_based_query_attention\.\w+": "query_attention",
    **_create_layer_key_patterns("encoder", "lifting_layers"),
    **_create_layer_key_patterns("fuser", "fusion_layers"),
    # U-Net and decoder. Upstream stores the two input convolutions of the first block under two keys each.
    rf"{_UNET}\.first_conv\.": "unet.down.conv1.",
    rf"{_UNET}\.(up\d)_skip\.upsample_layer\.1": r"unet.\1",
    r"feat_enc_dec\.skip_conv1\.0": "unet.up1",
    rf"{_UNET}\.(bn1|layer\d)": r"unet.down.\1",
    rf"{_DECODER}\.(?:upsample_conv_layer|first_conv_block\.0)\.0": "decoder.0.main.0",
    rf"{_DECODER}\.(?:upsample_skip_layer|skip_conv1_1)\.0": "decoder.0.skip",
    **{
        rf"{_DECODER}\.{name}_conv_block": f"decoder.{2 * i}.main"
        for i, name in enumerate(["first", "second", "third"])
    },
    **{rf"{_DECODER}\.skip_conv{i + 1}_1": f"decoder.{2 * i}.skip" for i in (1, 2)},
    rf"{_DECODER}\.segmentation_head": "head",
}


def convert_state_dict_key(upstream_key: str) -> str:
    """Return the key in segwright's model for a key of an upstream state dict."""
    key = upstream_key.removeprefix("module.")
    for pattern, replacement in _KEY_PATTERNS.items():
        if match := re.match(pattern, key):
            return match.expand(replacement) + key[match.end() :]
    return key


def convert_upstream_checkpoint(contents: Mapping[str, Any], path: Path) -> Checkpoint | None:
    """Convert the `contents` of the file `path`, or return None if it is not an upstream BEVCar checkpoint."""
    upstream_state_dict = contents.get("model_state_dict", contents)
    if not isinstance(upstream_state_dict, Mapping):
        return None
    if not all(isinstance(value, Tensor) for value in upstream_state_dict.values()):
        return None
    state_dict = {convert_state_dict_key(str(key)): tensor for key, tensor in upstream_state_dict.items()}
    if not any(key.startswith(("lifting_layers.", "compress_volume.", "unet.")) for key in state_dict):
        return None

    config = BevModelConfig().apply_overrides(_infer_model_settings(state_dict), path)
    step_match = re.search(r"model-(\d+)", path.name)
    step = int(step_match[1]) if step_match else None
    training_state = None
    if (contents.get("optimizer_state_dict") or {}).get("state"):
        with wrap_read_errors(path, "a checkpoint of BEVCar", KeyError, TypeError, AttributeError):
            training_state, step = _convert_training_state(contents, state_dict, step)
    metadata = ModelMetadata(
        task="bevcar",
        model_config=config.model_dump(mode="json"),
        preprocessing=dict(_ASSUMED_PREPROCESSING),
        class_names=config.classes,
        step=step,
        assumed_settings=_get_assumed_settings(config),
    )
    return Checkpoint(metadata, state_dict, training_state, path)


def _get_assumed_settings(config: BevModelConfig) -> dict[str, Any]:
    names = ["grid.reach"]
    if config.architecture == "transformer":
        names = [*_ASSUMED_TRANSFORMER_SETTINGS, *names]
    if config.radar == "grid" and config.architecture != "simple_bev":
        names.append("radar_fields")
    values = config.flatten()
    assumed_settings = {f"model.{name}": values[name] for name in names}
    return assumed_settings | {f"data.{name}": value for name, value in _ASSUMED_PREPROCESSING.items()}


def _convert_training_state(
    contents: Mapping[str, Any], state_dict: Mapping[str, Tensor], step: int | None
) -> tuple[TrainingState | None, int | None]:
    """Return the training state, or None if it does not match the parameters, and the step that it implies.

    Upstream indexes the optimizer state by parameter order, including the frozen parameters.
    """
    parameter_names = [key for key in state_dict if "running_" not in key and "num_batches" not in key]
    state_by_index = contents["optimizer_state_dict"]["state"]
    indices = contents["optimizer_state_dict"]["param_groups"][0]["params"]
    if len(indices) != len(parameter_names):
        return None, step
    optimizer_state = {}
    parameter_steps = []
    for name, index in zip(parameter_names, indices, strict=True):
        if index not in state_by_index:
            continue
        if state_by_index[index]["exp_avg"].shape != state_dict[name].shape:
            return None, step
        for slot, value in state_by_index[index].items():
            optimizer_state[f"{name}/{slot}"] = torch.as_tensor(value).float()
        parameter_steps.append(int(state_by_index[index].get("step", 0)))
    scheduler_step = (contents.get("scheduler_state_dict") or {}).get("last_epoch")
    step = step or scheduler_step or max(parameter_steps)
    schedule_shift = 0 if scheduler_step is None else scheduler_step - step
    return TrainingState(optimizer_state, {"schedule_shift": schedule_shift}), step


def _infer_model_settings(state_dict: Mapping[str, Tensor]) -> dict[str, Any]:
    """A setting whose keys are absent keeps its default, so that loading reports those keys as missing."""

    def has_prefix(prefix: str) -> bool:
        return any(key.startswith(prefix) for key in state_dict)

    def get_size(key: str, dim: int) -> int | None:
        return state_dict[key].shape[dim] if key in state_dict and state_dict[key].ndim > dim else None

    if has_prefix("encoder.backbone.blocks"):
        encoder = "dinov2_small" if get_size("encoder.level_embed", 1) == 384 else "dinov2_base"
    else:
        encoder = "resnet101" if has_prefix("encoder.backbone.layer3.6.") else "resnet50"

    radar_channels = (get_size("compress_volume.weight", 1) or _VOLUME_CHANNELS) - _VOLUME_CHANNELS
    has_radar = radar_channels > 0
    has_all_fields = get_size("radar_encoder.points.0.linear.weight", 1) == 20
    if has_prefix("lifting_layers"):
        architecture = "transformer"
        has_radar = has_prefix("fusion_layers")
    elif has_prefix("decoder"):
        architecture = "simple_lift_fuse"
    else:
        architecture = "simple_bev"
        has_all_fields = has_all_fields or radar_channels == 128  # 16 fields × 8 heights

    if has_prefix("radar_encoder"):
        radar = "voxelnet"
    elif radar_channels == 1:
        radar = "occupancy"
    else:
        radar = "grid" if has_radar else "none"

    layer_indices = {key.split(".")[1] for key in state_dict if key.startswith("lifting_layers.")}
    settings = {
        "architecture": architecture,
        "compress_heights": has_prefix("compress_volume") or architecture != "simple_bev",
        "radar_fields": "all" if has_all_fields else "shallow",
        "task": {1: "object", 7: "map"}.get(get_size("head.6.weight", 0) or 0, "both"),
        "encoder": encoder,
        "multi_scale": has_prefix("encoder.compress"),
        "radar": radar,
        "radar_occupancy": has_prefix("radar_encoder.occupancy"),
        "width": get_size("queries", 0),
        "grid.cells": get_size("queries", 1),
        "layers": len(layer_indices) or None,
        "feed_forward_width": get_size("lifting_layers.0.fc1.weight", 0),
        "image_queries": has_prefix("compress_volume") or has_prefix("query_attention"),
        "bev_unet": has_prefix("unet"),
        "learn_loss_weights": True,
    }
    return {name: value for name, value in settings.items() if value is not None}
