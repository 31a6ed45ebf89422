"""Create the model that a training run starts from: pretrained backbones, and the stages of an RF-ConvNeXt."""

from collections.abc import Mapping
from pathlib import Path

import timm
from timm.layers.pos_embed import resample_abs_pos_embed
from torch import Tensor

from segwright import models
from segwright.common.checkpoint import Checkpoint
from segwright.common.errors import UserError, wrap_read_errors
from segwright.common.state_dict import has_module_prefix, load_state_dict_checked
from segwright.models.imagenet_s.config import SegmenterConfig
from segwright.models.imagenet_s.receptive_field import get_rf_layers
from segwright.models.imagenet_s.registry import IMAGE_CHANNELS, MODELS
from segwright.models.imagenet_s.segmenter import Segmenter
from segwright.models.pretrained import get_batch_counters, read_backbone, rename_keys, wrap_download_errors
from segwright.models.spec import ModelIO, get_model_spec


def create_pretrained_model(
    config: SegmenterConfig, num_classes: int, backbone_checkpoint: Checkpoint | None = None
) -> Segmenter:
    """Return a model with the backbone that `config.pretrained` and `config.rf_source` specify, and a random head.

    Args:
        config: The model settings.
        num_classes: The number of output channels.
        backbone_checkpoint: A checkpoint that the caller will load into the backbone. If it is given, nothing is
            downloaded or loaded, and the model takes the checkpoint's normalization and RF layer shapes.
    """
    if backbone_checkpoint is not None:
        model = _build_model(config, ModelIO(IMAGE_CHANNELS, num_classes, backbone_checkpoint.state_dict))
        stored_config = backbone_checkpoint.metadata.model_config
        model.mean = config.mean or stored_config.get("mean") or model.mean
        model.std = config.std or stored_config.get("std") or model.std
        return model
    model = _build_model(config, ModelIO(IMAGE_CHANNELS, num_classes))
    rf_source = _read_rf_source(config)
    if config.pretrained and config.rf_mode != "merge":
        _load_pretrained_backbone(model)
    if rf_source is not None:
        _load_rf_source(model, rf_source)
    for layer in get_rf_layers(model):
        if config.rf_mode == "single":
            layer.collapse_branches()
        elif config.rf_mode == "merge":
            layer.merge_branches()
        else:
            layer.expand_branches()
    return model


def _build_model(config: SegmenterConfig, model_io: ModelIO) -> Segmenter:
    model = get_model_spec(MODELS, config.architecture).build_model(config, model_io)
    assert isinstance(model, Segmenter)
    return model


def _read_rf_source(config: SegmenterConfig) -> Checkpoint | None:
    """Return the checkpoint of the previous RF stage, or None if `config.rf_mode` has no previous stage."""
    if config.rf_mode in (None, "search"):
        if config.rf_source:
            raise UserError(
                f"model.rf_source={config.rf_source} requires model.rf_mode single, multiple or merge. "
                "Set one of these, or remove model.rf_source."
            )
        return None
    previous_mode = "multiple" if config.rf_mode == "merge" else "search"
    if config.rf_source is None:
        raise UserError(
            f"model.rf_mode={config.rf_mode} requires model.rf_source. Set it to the directory or the last weights of "
            f"a run with model.rf_mode={previous_mode}."
        )
    path = config.rf_source.expanduser()
    checkpoint = models.read_checkpoint(path / "last.safetensors" if path.is_dir() else path, "imagenet_s")
    if checkpoint.metadata.model_config.get("rf_mode") not in ("search", "multiple"):
        raise UserError(
            f"{checkpoint.path}: has no RF branches to start from. Set model.rf_source to weights that were trained "
            f"with model.rf_mode={previous_mode}."
        )
    return checkpoint


def _load_rf_source(model: Segmenter, source: Checkpoint) -> None:
    """The mode `merge` loads the entire backbone. The other modes load only the dilations and branch weights."""
    skipped_names = {"norm", "head"}
    if model.config.rf_mode != "merge":
        model_names = model.state_dict().keys()
        search_names = {name for name in model_names if _is_search_state(name)}
        skipped_names = (model_names | source.state_dict.keys()) - search_names
    load_state_dict_checked(model, source.state_dict, source.path, skip=skipped_names)


def _is_search_state(name: str) -> bool:
    return name.endswith(("sample_weights", "_extra_state"))


def _load_pretrained_backbone(model: Segmenter) -> None:
    """Load every backbone tensor. The file may have additional keys, and may lack a ViT's final norm."""
    config = model.config
    initial_state = model.backbone.state_dict()
    path, pretrained_state = _read_pretrained_state(config)
    if "reg_token" in pretrained_state and "reg_token" not in initial_state:
        raise UserError(
            f"{path}: has register tokens, and model.backbone={config.backbone} has none. Set model.backbone to the "
            "architecture of that file, such as vit_small_patch14_reg4_dinov2.lvd142m."
        )
    if not config.keep_final_norm:
        pretrained_state = {name: tensor for name, tensor in pretrained_state.items() if not _is_final_norm(name)}
    pretrained_state = rename_keys(pretrained_state, {r"^fc_norm\.": "norm."})
    state_dict = {
        name: tensor
        for name, tensor in pretrained_state.items()
        if name in initial_state and not _is_search_state(name)
    }
    if "pos_embed" in state_dict and state_dict["pos_embed"].shape != initial_state["pos_embed"].shape:
        rows, columns = model.backbone.patch_embed.grid_size
        prefix_token_count = initial_state["pos_embed"].shape[1] - rows * columns
        with wrap_read_errors(path, "a backbone with a square grid of positions", RuntimeError, IndexError):
            state_dict["pos_embed"] = resample_abs_pos_embed(
                state_dict["pos_embed"], [rows, columns], num_prefix_tokens=prefix_token_count, antialias=False
            )
    defaults = {
        name: tensor for name, tensor in initial_state.items() if _is_final_norm(name) or _is_search_state(name)
    }
    load_state_dict_checked(model.backbone, get_batch_counters(initial_state) | defaults | state_dict, path)


def _read_pretrained_state(config: SegmenterConfig) -> tuple[Path, Mapping[str, Tensor]]:
    """Return the source's name for error messages, and its tensors under timm's keys."""
    if isinstance(config.pretrained, str):
        return read_backbone(config.pretrained)
    with wrap_download_errors(f"timm's {config.backbone}"):
        return Path(config.backbone), timm.create_model(config.backbone, pretrained=True).state_dict()


def _is_final_norm(name: str) -> bool:
    return has_module_prefix(name, ["norm"])
