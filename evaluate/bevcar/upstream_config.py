"""Conversion of upstream YAML files for evaluation, and of the keys that they share with those for training.

Each function removes the keys that it converts from `values`, so that any remaining key is reported.
"""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from segwright import models
from segwright.common.checkpoint import Checkpoint
from segwright.common.config import read_yaml
from segwright.common.errors import UserError, format_list, format_suggestion, wrap_read_errors
from segwright.common.logging import log
from segwright.evaluate.bevcar.config import EvaluationConfig
from segwright.evaluate.tasks import Overrides
from segwright.models.bevcar.registry import MODELS
from segwright.models.spec import apply_overrides_with_architecture

type KeyTable = dict[str, tuple[str, Any]]  # by upstream key: the setting's name, and the upstream default

_ARCHITECTURES = {"transformer": "transformer", "simple_lift_fuse": "simple_lift_fuse", "SimpleBEV_map": "simple_bev"}
_ENCODERS = {"dino_v2": "dinov2_base", "vit_s": "dinov2_small", "res101": "resnet101", "res50": "resnet50"}
_SHARED_KEYS: KeyTable = {
    "dset": ("data.version", "trainval"),
    "final_dim": ("data.image_size", [448, 896]),
    "nsweeps": ("data.sweeps", 5),
    "use_radar_filters": ("data.radar_filter", False),
    "train_task": ("model.task", "both"),
    "init_query_with_image_feats": ("model.image_queries", False),
    "combine_feat_init_w_learned_q": ("model.learned_queries", True),
    "learnable_fuse_query": ("model.learned_fusion_queries", True),
    "do_rgbcompress": ("model.compress_heights", True),
    "do_feat_enc_dec": ("model.bev_unet", True),
    "num_layers": ("model.layers", 6),
    "freeze_dino": ("model.freeze_vit", True),
}
# By reason: the keys that have no effect
_UNUSED_KEYS = {
    "directories are given on the command line": ("exp_name", "log_dir", "ckpt_dir", "img_dir", "data_dir"),
    "`accelerate launch` selects the devices": ("device_ids",),
    "images are always read at their stored size": ("use_pre_scaled_imgs", "custom_dataroot"),
    "for trackers, see train.trackers": ("group", "notes", "name"),
    "every sample is scored, under its scene's condition": (
        "do_drn_val_split",
        "shuffle",
        "timesteps",
        "vis_full_scenes",
    ),
    "no result depends on them": ("use_obj_layer_only_on_map", "log_freq"),
}


def read_checkpoint_with_config(path: Path, overrides: Overrides) -> tuple[Checkpoint, Overrides]:
    """Read WEIGHTS of `evaluate` or `predict`. An upstream YAML file may replace it, or be given as `config=FILE`.

    Returns:
        The checkpoint with the YAML file's model and data settings, and the overrides that remain to be applied.
    """
    overrides = dict(overrides)
    is_yaml = path.suffix.lower() in (".yaml", ".yml")
    config_source = overrides.pop("config", path if is_yaml else None)
    if not config_source:
        return models.read_checkpoint(path, "bevcar"), overrides
    config_path = Path(config_source)
    weights_path, settings = convert_evaluation_config(read_yaml(config_path), config_path, None if is_yaml else path)
    checkpoint = models.read_checkpoint(weights_path, "bevcar")
    stored = {"model": checkpoint.metadata.model_config, "data": checkpoint.metadata.preprocessing}
    config = apply_overrides_with_architecture(EvaluationConfig(), stored, MODELS, checkpoint.path)
    config = apply_overrides_with_architecture(config, settings, MODELS, config_path)
    metadata = replace(
        checkpoint.metadata.remove_assumed_settings(settings),
        model_config=config.model.model_dump(),
        preprocessing=config.data.model_dump(),
    )
    loader_settings = {name: value for name, value in settings.items() if name.startswith("eval.")}
    return replace(checkpoint, metadata=metadata), loader_settings | overrides


def convert_evaluation_config(
    values: dict[str, Any], path: Path, weights_path: Path | None
) -> tuple[Path, dict[str, Any]]:
    """Convert the contents of an upstream file for evaluation or visualization.

    Returns:
        `weights_path` if it is given and otherwise the checkpoint that the file names, and the settings.
    """
    with wrap_read_errors(path, "the authors' settings", TypeError):
        values.setdefault("combine_feat_init_w_learned_q", False)  # the upstream evaluation script's default
        settings = convert_shared_keys(values, path)
        settings["eval.workers"] = values.pop("nworkers", 0)
        settings["eval.batch_size"] = values.pop("batch_size", 1)
        if values.pop("ignore_load", None):
            raise UserError(f"{path}: ignore_load would score random weights. Set it to null.")
        directory = values.pop("init_dir", "")
        step = values.pop("load_step", None)
        if weights_path is None:
            weights_path = find_upstream_checkpoint(Path(directory), None if isinstance(step, bool) else step, path)
    report_remaining_keys(values, path)
    return weights_path, settings


def convert_keys(values: dict[str, Any], table: KeyTable) -> dict[str, Any]:
    """Return the settings for the keys of `table`, with the upstream defaults for absent ones."""
    return {name: values.pop(key, default) for key, (name, default) in table.items()}


def convert_shared_keys(values: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return the model and data settings of the upstream file `path`."""

    def convert_choice(key: str, default: str, choices: dict[str, str]) -> str:
        value = values.pop(key, default)
        if value not in choices:
            raise UserError(f"{path}: there is no {key} {value}. {format_suggestion(str(value), choices)}")
        return choices[value]

    architecture = convert_choice("model_type", "transformer", _ARCHITECTURES)
    encoder = convert_choice("encoder_type", "dino_v2", _ENCODERS)
    if values.pop("use_rpn_radar", False):
        raise UserError(f"{path}: use_rpn_radar is not implemented, and fails in the authors' code. Set it to false.")
    if values.pop("ncams", 6) != 6:
        raise UserError(f"{path}: ncams must be 6. To leave cameras out, use data.drop_camera or eval.drop.")
    radar_settings = _convert_radar_keys(values, architecture, path)
    multi_scale = values.pop("use_multi_scale_img_feats", False)
    is_dinov2 = encoder.startswith("dino")
    if architecture == "simple_bev" or (architecture != "transformer" and is_dinov2):
        multi_scale = is_dinov2  # these upstream models ignore the key
    model_settings = {"model.architecture": architecture, "model.encoder": encoder, "model.multi_scale": multi_scale}
    return convert_keys(values, _SHARED_KEYS) | model_settings | radar_settings


def find_upstream_checkpoint(directory: Path, step: int | None, config_path: Path) -> Path:
    """Return the checkpoint of `step` in `directory`, or the latest if `step` is None."""
    paths_by_step = {}
    for path in directory.glob("*.pth"):
        if match := re.search(r"model-(\d+)", path.name):
            paths_by_step[int(match[1])] = path
    if not paths_by_step or (step and step not in paths_by_step):
        expected_name = f"model-{step:09d}.pth" if step else "model-*.pth"
        raise UserError(f"{config_path}: its init_dir {directory.absolute()} has no {expected_name}.")
    return paths_by_step[step or max(paths_by_step)]


def report_remaining_keys(values: dict[str, Any], path: Path, other_valid_keys: tuple[str, ...] = ()) -> None:
    """Log the keys that have no effect, and raise `UserError` for an unknown one."""
    ignored_keys: list[str] = []
    explanations = []
    for reason, keys in _UNUSED_KEYS.items():
        ignored_keys.extend(keys)
        present_keys = [key for key in keys if key in values]
        if present_keys:
            explanations.append(f"{format_list(present_keys, 10)} ({reason})")
    for key in values:
        if key not in ignored_keys:
            suggestion = format_suggestion(key, [*ignored_keys, *_SHARED_KEYS, *other_valid_keys])
            raise UserError(f"{path}: {key} is not a key of such a file. {suggestion}")
    if explanations:
        log.info(f"{path}: not used: {'; '.join(explanations)}.")


def _convert_radar_keys(values: dict[str, Any], architecture: str, path: Path) -> dict[str, Any]:
    use_radar = values.pop("use_radar", False)
    use_encoder = values.pop("use_radar_encoder", False)
    use_shallow_fields = values.pop("use_shallow_metadata", False)
    use_all_fields = values.pop("use_metaradar", False)
    use_occupancy_map = values.pop("use_radar_occupancy_map", False)
    encoder_type = values.pop("radar_encoder_type", "voxel_net")
    if not use_radar:
        radar = "none"
    elif use_encoder and architecture != "simple_bev":
        radar = "voxelnet"
    elif use_shallow_fields or use_all_fields:
        radar = "grid"
    else:
        radar = "occupancy"
    if radar == "voxelnet" and encoder_type != "voxel_net":
        raise UserError(f"{path}: use_radar_encoder needs radar_encoder_type voxel_net, got {encoder_type}.")
    return {
        "model.radar": radar,
        "model.radar_fields": "all" if radar in ("voxelnet", "grid") and not use_shallow_fields else "shallow",
        "model.radar_occupancy": radar == "voxelnet" and use_occupancy_map,
    }
