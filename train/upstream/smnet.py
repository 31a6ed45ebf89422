"""Convert the YAML files of the upstream Semantic MapNet code to segwright's settings."""

from pathlib import Path
from typing import Any

from segwright.common.errors import UserError, format_suggestion, wrap_read_errors
from segwright.common.logging import log

UPSTREAM_GPU_COUNT = 8

_SETTING_NAMES = {
    "seed": "train.seed",
    "model.n_obj_classes": "expected_classes",
    "model.ego_feature_dim": "expected_features",
    "model.mem_feature_dim": "model.memory_size",
    "model.mem_update": "model.memory",
    "model.ego_downsample": "model.ego_downsample",
    "data.ego_downsample": "model.ego_downsample",
    "data.feature_type": "model.encoder.features",
    "data.root": "data.root",
    "data.train_split": "data.train_split",
    "data.val_split": "data.val_split",
    "training.train_epoch": "train.epochs",
    "training.batch_size": "train.batch_size",
    "training.n_workers": "train.workers",
    "training.print_interval": "train.log_every",
    "training.optimizer.lr": "optimizer.lr",
    "training.optimizer.momentum": "optimizer.momentum",
    "training.optimizer.weight_decay": "optimizer.weight_decay",
    "training.scheduler.lr_decay_rate": "optimizer.decay",
    "training.scheduler.lr_epoch_per_decay": "optimizer.decay_epochs",
    "training.load_model": "train.init",
}
_IGNORED_KEYS = ("name_experiment", "model.arch", "model.finetune", "training.optimizer.name")
# Keys that a file omits have the defaults of the upstream script and of PyTorch's SGD.
_DEFAULT_SETTINGS = {"recipe": "smnet", "train.seed": 1337, "optimizer.momentum": 0, "optimizer.weight_decay": 0}


def convert_upstream_config(values: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return the settings for the flattened `values` of the file `path`; or `values`, if it is not an upstream file."""
    if not any(key.startswith("training.") for key in values):
        return values
    for key in values:
        if key not in (*_SETTING_NAMES, *_IGNORED_KEYS, "training.resume"):
            suggestion = format_suggestion(key, _SETTING_NAMES)
            raise UserError(f"{path}: {key} is not a key of the authors' files. {suggestion}")
    if len({values[key] for key in ("model.ego_downsample", "data.ego_downsample") if key in values}) > 1:
        raise UserError(f"{path}: model.ego_downsample and data.ego_downsample differ. Give both the same value.")
    ignored_keys = [key for key in _IGNORED_KEYS if key in values]
    if ignored_keys:
        log.info(f"{path}: {', '.join(ignored_keys)} change no result. Name the run directory with --out.")

    settings: dict[str, Any] = dict(_DEFAULT_SETTINGS)
    settings |= {_SETTING_NAMES[key]: value for key, value in values.items() if key in _SETTING_NAMES}
    with wrap_read_errors(path, "the authors' settings", TypeError):
        batch_size = int(values.get("training.batch_size", UPSTREAM_GPU_COUNT))
    # Each upstream GPU has separate batch-norm statistics. A batch that 8 GPUs cannot divide ran in one process.
    is_divisible = batch_size % UPSTREAM_GPU_COUNT == 0
    settings["train.micro_batch"] = batch_size // UPSTREAM_GPU_COUNT if is_divisible else batch_size
    if values.get("training.resume"):
        settings["train.init"] = values["training.resume"]
        settings["train.restore"] = ["optimizer", "schedule", "step"]
    return settings
