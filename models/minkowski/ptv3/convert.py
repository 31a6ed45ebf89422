"""Conversion of the checkpoints of Pointcept, Sonata, Concerto and Utonia. Their state-dict keys need no renaming."""

import re
from collections.abc import Mapping
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from torch import Tensor

from segwright.common.checkpoint import Checkpoint, ModelMetadata, read_checkpoint_file
from segwright.common.errors import UserError, format_list, wrap_read_errors
from segwright.common.logging import log
from segwright.models.minkowski.ptv3.attention import compute_bias_radius
from segwright.models.minkowski.ptv3.config import ROTARY_GROUP_CHANNELS, VARIANTS, Family, PointTransformerConfig
from segwright.models.spec import ModelIO

HEAD_FILE_INFIX = "_linear_prob_head"  # between the encoder's name and the dataset's
_FIRST_BLOCK = "enc.enc0.block0."
_FIRST_CONV_KEY = _FIRST_BLOCK + "cpe.0.weight"
_CONV_STEM_KEY = "backbone.embedding.stem.conv.weight"
_LINEAR_STEM_KEY = "backbone.embedding.stem.linear.weight"
_FREQUENCIES_KEY = f"backbone.{_FIRST_BLOCK}attn.rope.inv_freq"
_BIAS_TABLE_KEY = f"backbone.{_FIRST_BLOCK}attn.rpe.rpe_table"
_HEAD_KEYS = ("seg_head.weight", "seg_head.bias")
_COMMON_PATCH_SIZES = (16, 32, 48, 64, 128, 256, 512, 1024, 2048, 4096)
# The values of an encoder's `config` that leave no trace in its tensors, and that the network does not implement
_FIXED_SETTINGS = {"pre_norm": True, "qk_scale": None}


def convert_pointcept_checkpoint(contents: Mapping[str, Any], path: Path) -> Checkpoint | None:
    """Return the checkpoint for the `contents` of an upstream file, or None if they are not a Point Transformer V3.

    The file may hold a whole model, an encoder, a pre-training run, or a linear head, whose encoder is read too.
    """
    tensors = _get_tensors(contents)
    if tensors.keys() == set(_HEAD_KEYS):
        return _join_head_with_encoder(tensors, path)
    return _convert_network(contents, path)


def read_model_io(state_dict: Mapping[str, Tensor], path: Path) -> ModelIO:
    """Return the stem's input channel count and the class count, which is 0 without a head. Errors name `path`."""
    with wrap_read_errors(path, "a Point Transformer V3", KeyError, IndexError):
        stem_weight = state_dict[_CONV_STEM_KEY if _CONV_STEM_KEY in state_dict else _LINEAR_STEM_KEY]
        class_count = state_dict["seg_head.weight"].shape[0] if "seg_head.weight" in state_dict else 0
        return ModelIO(stem_weight.shape[-1], class_count, state_dict)


def _get_tensors(contents: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the file's state dict, without the prefixes of `DistributedDataParallel` and `torch.compile`."""
    state = contents.get("state_dict", contents)
    items = state.items() if isinstance(state, Mapping) else ()
    return {
        re.sub(r"^(module\.|_orig_mod\.)+", "", str(key)): value for key, value in items if isinstance(value, Tensor)
    }


def _convert_network(contents: Mapping[str, Any], path: Path) -> Checkpoint | None:
    tensors = _get_tensors(contents)
    prefixes = [key.removesuffix(_FIRST_CONV_KEY) for key in tensors if key.endswith(_FIRST_CONV_KEY)]
    if not prefixes:
        return None
    prefix = "student.backbone." if "student.backbone." in prefixes else prefixes[0]
    if any(key.startswith(f"{prefix}embedding.stem.norm.norm.") for key in tensors):
        raise UserError(f"{path}: has the per-dataset norms of Point Prompt Training, which are not supported.")
    state_dict = {}
    unused_names = []
    for key, tensor in tensors.items():
        if key in _HEAD_KEYS:
            state_dict[key] = tensor
        elif not key.startswith(prefix):
            unused_names.append(".".join(key.split(".")[:2]))
        elif not key.endswith("embedding.mask_token"):  # only pre-training masks voxels
            state_dict["backbone." + key.removeprefix(prefix)] = tensor
    if unused_names:
        log.info(f"{path}: not loaded, since the network has no use for them: {format_list(sorted({*unused_names}))}.")
    with wrap_read_errors(path, "a Point Transformer V3", KeyError, IndexError, TypeError, ZeroDivisionError):
        settings, assumed_names = _infer_settings(state_dict, contents.get("config"), path)
    model_config = PointTransformerConfig().apply_overrides(settings, path).model_dump(mode="json")
    assumed_settings = {f"model.{name}": model_config[name] for name in assumed_names}
    return Checkpoint(
        ModelMetadata("minkowski", model_config, assumed_settings=assumed_settings), state_dict, path=path
    )


def _join_head_with_encoder(head_tensors: Mapping[str, Tensor], path: Path) -> Checkpoint:
    """The published names pair the files: sonata_linear_prob_head_sc.pth belongs to sonata.pth."""
    encoder_name, infix, _ = path.name.partition(HEAD_FILE_INFIX)
    if not infix:
        raise UserError(
            f"{path}: holds only a linear head. Name it ENCODER{HEAD_FILE_INFIX}.pth, and put ENCODER.pth beside it."
        )
    encoder_path = path.with_name(encoder_name + path.suffix)
    if not encoder_path.is_file():
        raise UserError(f"{path}: holds only a linear head. Put its encoder, {encoder_path.name}, beside it.")
    contents = read_checkpoint_file(encoder_path)
    encoder = None if isinstance(contents, Checkpoint) else _convert_network(contents, encoder_path)
    if encoder is None:
        raise UserError(f"{encoder_path}: is not the authors' encoder that {path.name} needs. Check the file.")
    return Checkpoint(encoder.metadata, {**encoder.state_dict, **head_tensors}, path=path)


def _infer_settings(
    state_dict: Mapping[str, Tensor], upstream_config: object, path: Path
) -> tuple[dict[str, Any], list[str]]:
    """Return the model settings, and the names of those that neither the tensors nor `upstream_config` reveal."""
    settings = _infer_sizes(state_dict)
    assumed_names = []
    if settings["variant"] == "ptv3":
        settings["release"] = "v1.5.1"  # that of all published files
        assumed_names.append("release")
    if _FREQUENCIES_KEY in state_dict:
        settings["head_channels"] = ROTARY_GROUP_CHANNELS * len(state_dict[_FREQUENCIES_KEY])
    if _BIAS_TABLE_KEY in state_dict:
        entry_count, head_count = state_dict[_BIAS_TABLE_KEY].shape
        radius = entry_count // 6
        settings["position_bias"] = True
        settings["head_channels"] = len(state_dict[f"backbone.{_FIRST_CONV_KEY}"]) // head_count
        settings["patch_size"] = min(_COMMON_PATCH_SIZES, key=lambda size: abs(compute_bias_radius(size) - radius))
    if isinstance(upstream_config, Mapping):
        settings |= _convert_upstream_config(upstream_config, path)
    if not (isinstance(upstream_config, Mapping) and "enc_patch_size" in upstream_config):
        assumed_names.append("patch_size")
    if settings.get("head_channels") == VARIANTS[settings["variant"]].head_channels:
        del settings["head_channels"]
    return settings, assumed_names


def _infer_sizes(state_dict: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return the closest `variant`, `decoder`, and the block and channel counts that differ from that variant's."""
    family: Family = "ptv3" if _CONV_STEM_KEY in state_dict else "sonata"
    if _FREQUENCIES_KEY in state_dict:
        family = "utonia"
    sizes = {}
    for name, short_name in (("encoder", "enc"), ("decoder", "dec")):
        levels = list(takewhile(bool, (_list_block_channels(state_dict, short_name, level) for level in count())))
        if levels:
            sizes[f"{name}_depths"] = tuple(len(block_channels) for block_channels in levels)
            sizes[f"{name}_channels"] = tuple(block_channels[0] for block_channels in levels)
    differences = {
        variant: {name: values for name, values in sizes.items() if values != shape._asdict()[name]}
        for variant, shape in VARIANTS.items()
        if shape.family == family
    }
    variant = min(differences, key=lambda name: len(differences[name]))
    return {"variant": variant, "decoder": "decoder_depths" in sizes, **differences[variant]}


def _list_block_channels(state_dict: Mapping[str, Tensor], stage_name: str, level: int) -> list[int]:
    keys = (f"backbone.{stage_name}.{stage_name}{level}.block{index}.cpe.0.weight" for index in count())
    return [len(state_dict[key]) for key in takewhile(state_dict.__contains__, keys)]


def _convert_upstream_config(config: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Return the settings for the constructor arguments that an encoder file stores."""
    unsupported_names = [name for name, value in _FIXED_SETTINGS.items() if config.get(name, value) != value]
    if set(config.get("stride", ())) - {2}:
        unsupported_names.append("stride")
    settings: dict[str, Any] = {}
    if "order" in config:
        settings["curves"] = config["order"]
    if "enc_patch_size" in config:
        settings["patch_size"], *other_sizes = set(config["enc_patch_size"])
        if other_sizes:
            unsupported_names.append("enc_patch_size")
    if "enc_num_head" in config:
        level_sizes = zip(config["enc_channels"], config["enc_num_head"], strict=True)
        settings["head_channels"], *other_sizes = {channels // head_count for channels, head_count in level_sizes}
        if other_sizes:
            unsupported_names.append("enc_num_head")
    if unsupported_names:
        assignments = ", ".join(f"{name}={config[name]}" for name in unsupported_names)
        raise UserError(
            f"{path}: has {assignments}. Supported networks have stride 2, pre-norm blocks, the default attention "
            "scale, and the same patch size and head width on all levels."
        )
    return settings
