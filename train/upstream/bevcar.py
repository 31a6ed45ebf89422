"""Conversion of the upstream YAML files for training BEVCar."""

from pathlib import Path
from typing import Any

from segwright.common.checkpoint import Checkpoint, read_checkpoint_file
from segwright.common.errors import UserError, wrap_read_errors
from segwright.common.logging import log
from segwright.evaluate.bevcar.upstream_config import (
    KeyTable,
    convert_keys,
    convert_shared_keys,
    find_upstream_checkpoint,
    report_remaining_keys,
)
from segwright.models.bevcar.convert import convert_state_dict_key
from segwright.models.bevcar.pretrained import PRETRAINED_BACKBONES

_IDENTIFYING_KEYS = {"exp_name", "model_type", "encoder_type", "max_iters", "dset", "init_dir", "use_radar"}
_TRAINING_KEYS: KeyTable = {
    "data_dir": ("data.root", "../nuscenes/"),
    "max_iters": ("train.steps", 75_000),
    "log_freq": ("train.log_every", 1000),
    "save_freq": ("train.save_every", 1000),
    "keep_latest": ("train.keep", 75),
    "nworkers": ("train.workers", 12),
    "lr": ("optimizer.lr", 3e-4),
    "weight_decay": ("optimizer.weight_decay", 1e-7),
    "rand_flip": ("model.flips", True),
    "rand_crop_and_resize": ("data.random_crop", True),
    "do_shuffle_cams": ("data.random_reference", True),
}
_RESTORE_KEYS = {"load_step": "step", "load_optimizer": "optimizer", "load_scheduler": "schedule"}


def convert_training_config(values: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return the settings for the contents of the YAML file `path`. Contents in segwright's form stay unchanged."""
    if _IDENTIFYING_KEYS.isdisjoint(values):
        return values
    if "do_drn_val_split" in values:
        raise UserError(f"{path}: is for evaluation. Pass it to `segwright evaluate bevcar` instead of the weights.")
    values = dict(values)
    with wrap_read_errors(path, "the authors' settings", TypeError):
        settings = convert_shared_keys(values, path) | convert_keys(values, _TRAINING_KEYS) | {"recipe": "bevcar"}
        settings |= _convert_batch_keys(values, path)
        if not values.pop("shuffle", True):
            raise UserError(f"{path}: training samples are always shuffled. Set shuffle to true.")
        if not values.pop("use_scheduler", True):
            settings |= {"optimizer.name": "adam", "optimizer.schedule": "constant"}
        settings["model.pretrained"] = PRETRAINED_BACKBONES[settings["model.encoder"]]
        settings |= _convert_initialization_keys(values, path)
    report_remaining_keys(values, path, tuple(_TRAINING_KEYS))
    return settings


def _convert_batch_keys(values: dict[str, Any], path: Path) -> dict[str, Any]:
    micro_batch_size = values.pop("batch_size", 8)
    accumulation_steps = values.pop("grad_acc", 5)
    device_count = len(values.get("device_ids") or [0])
    batch_size = int(micro_batch_size) * int(accumulation_steps) * device_count
    log.info(
        f"{path}: a step has {batch_size} samples: {micro_batch_size} × {accumulation_steps} passes × "
        f"{device_count} device_ids."
    )
    return {"train.micro_batch": micro_batch_size, "train.batch_size": batch_size}


def _convert_initialization_keys(values: dict[str, Any], path: Path) -> dict[str, Any]:
    restore_flags = {name: values.pop(key, False) for key, name in _RESTORE_KEYS.items()}
    directory = values.pop("init_dir", "")
    skip_patterns = values.pop("ignore_load", None)
    if not directory:
        return {}
    restored_names = []
    for name, is_enabled in restore_flags.items():
        if not is_enabled:
            break  # upstream reads each flag only if the previous one is set
        restored_names.append(name)
    checkpoint_path = find_upstream_checkpoint(Path(directory), None, path)
    skipped_keys = _find_matching_keys(checkpoint_path, skip_patterns)
    return {"train.init": checkpoint_path, "train.restore": restored_names, "train.init_skip": skipped_keys}


def _find_matching_keys(checkpoint_path: Path, substrings: str | list[str] | None) -> list[str]:
    """Return the converted state-dict keys whose upstream key contains one of `substrings`."""
    if not substrings:
        return []
    contents = read_checkpoint_file(checkpoint_path)
    if isinstance(contents, Checkpoint):
        return []
    if isinstance(substrings, str):
        substrings = [substrings]
    keys = set()
    for upstream_key in contents.get("model_state_dict", {}):
        if any(substring in upstream_key for substring in substrings):
            keys.add(convert_state_dict_key(upstream_key))
    return sorted(keys)
