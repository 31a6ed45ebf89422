"""Convert the YAML files of the upstream ESR and BMCNet code.

The functions remove each key from `values` when they use it, so that no key is ignored without a message.
"""

from pathlib import Path
from typing import Any

from segwright.common.errors import UserError, format_list, format_suggestion, wrap_read_errors
from segwright.common.logging import log
from segwright.models.esr.convert import UPSTREAM_METRIC_NAMES, UPSTREAM_MODEL_NAME, convert_monitor

_BMCNET_NAME_PREFIX = "BMCNet"
# Upstream key → setting, within the sections `data` and `train`
_DATASET_KEYS = {
    "scale": "scale",
    "ori_scale": "level",
    "mode": "mode",
    "window": "window",
    "sliding_window": "overlap",
    "dataset_length": "most_windows",
    "sequence.sequence_length": "length",
    "sequence.step_size": "step",
}
_EPOCH_KEYS = {
    "epochs": "epochs",
    "valid_step": "eval_every_epochs",
    "save_period": "save_every_epochs",
    "train_log_step": "log_every",
}
_ITERATION_KEYS = {
    "iterations": "steps",
    "valid_step": "eval_every",
    "save_period": "save_every",
    "train_log_step": "log_every",
}
_IGNORED_KEYS = (
    *("experiment", "output_path", "tensorboard", "vis", "valid_log_step", "use_ddp", "pin_memory", "drop_last"),
    *("time_resolution", "time_bins", "hot_filter", "custom_resolution", "need_gt_frame"),
)


def convert_upstream_config(values: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return overrides for the flattened YAML `values` if they are in the upstream format, and otherwise `values`."""
    if not any(key.startswith("trainer.") for key in values):
        return values
    with wrap_read_errors(path, "the authors' settings", KeyError, TypeError):
        overrides, frame_count = _convert_model(values, path)
        overrides["eval.protocol"] = "sequences"
        overrides["optimizer.name"] = values.pop("optimizer.name")
        overrides["optimizer.lr"] = values.pop("optimizer.args.lr", 1e-3)
        overrides |= _pop_section(values, "optimizer.args.", "optimizer.args.")
        overrides |= _pop_section(values, "lr_scheduler.", "schedule.")
        overrides |= _convert_trainer(values, overrides.pop("schedule.floor"), path)
        overrides |= _convert_loaders(values, frame_count, path)
    _report_unused_keys(values, path)
    return overrides


def _convert_model(values: dict[str, Any], path: Path) -> tuple[dict[str, Any], int]:
    """Return the settings of the model and those that its code base hard-codes, and the windows of one step."""
    name = str(values.pop("model.name"))
    arguments = _pop_section(values, "model.args.", "model.")
    if name == UPSTREAM_MODEL_NAME:
        return {"train.seed": 123, "schedule.floor": 1e-4} | arguments, arguments.get("model.num_frame", 3)
    if not name.startswith(_BMCNET_NAME_PREFIX):
        raise UserError(
            f"{path}: model.name={name} is not supported; expected {UPSTREAM_MODEL_NAME} or {_BMCNET_NAME_PREFIX}."
        )
    log.info(f"{path}: training BMCNet-plain. As in the authors' code, model.args has no effect.")
    return {"model.architecture": "bmcnet", "model.flip_rows": True, "train.seed": 3407, "schedule.floor": 1e-5}, 2


def _report_unused_keys(values: dict[str, Any], path: Path) -> None:
    ignored_names = set()
    for key in values:
        components = key.split(".")
        if components[0].isupper():  # such sections only define YAML anchors
            continue
        if set(components).isdisjoint(_IGNORED_KEYS):
            raise UserError(f"{path}: {key} is not a key of the authors' files.")
        ignored_names.update(components)
    names = [name for name in _IGNORED_KEYS if name in ignored_names]
    log.info(f"{path}: not used: {format_list(names, 20)}. The run directory is --out, and batches span epochs.")


def _pop_section(values: dict[str, Any], prefix: str, new_prefix: str) -> dict[str, Any]:
    values.pop(prefix.rstrip("."), None)  # an empty section
    keys = [key for key in values if key.startswith(prefix)]
    return {new_prefix + key.removeprefix(prefix): values.pop(key) for key in keys}


def _convert_trainer(values: dict[str, Any], min_lr: float, path: Path) -> dict[str, Any]:
    iteration_values = _pop_section(values, "trainer.iteration_based_train.", "")
    epoch_values = _pop_section(values, "trainer.epoch_based_train.", "")
    if bool(iteration_values.get("enabled")) == bool(epoch_values.get("enabled")):
        raise UserError(f"{path}: enable exactly one of iteration_based_train and epoch_based_train.")
    monitor = convert_monitor(values.pop("trainer.monitor", "off"))
    metric_name = monitor.partition(" ")[2]
    if monitor != "off" and metric_name not in UPSTREAM_METRIC_NAMES.values():
        raise UserError(f"{path}: cannot monitor `{monitor}`. {format_suggestion(metric_name, UPSTREAM_METRIC_NAMES)}")
    overrides = {"train.monitor": monitor, "train.early_stop": values.pop("trainer.early_stop", None)}
    if epoch_values.get("enabled"):
        return overrides | {f"train.{name}": epoch_values[key] for key, name in _EPOCH_KEYS.items()}
    overrides |= {"schedule.every": iteration_values["lr_change_rate"], "schedule.floor": min_lr}
    return overrides | {f"train.{name}": int(float(iteration_values[key])) for key, name in _ITERATION_KEYS.items()}


def _convert_loaders(values: dict[str, Any], frame_count: int, path: Path) -> dict[str, Any]:
    train_data, train_augment = _convert_dataset(values, "train_dataloader.dataset.", frame_count, path)
    val_data, val_augment = _convert_dataset(values, "valid_dataloader.dataset.", frame_count, path)
    if any(value for name, value in val_augment.items() if name != "stay_paused"):
        raise UserError(f"{path}: validation is never augmented. Disable augmentation in valid_dataloader.")
    if not values.pop("train_dataloader.shuffle", True):
        raise UserError(f"{path}: training samples are always shuffled. Set train_dataloader.shuffle to true.")
    for name in ("shuffle", "batch_size"):  # no score depends on them
        values.pop(f"valid_dataloader.{name}", None)
    batch_size = values.pop("train_dataloader.batch_size")
    return {
        **{f"data.{name}": value for name, value in train_data.items()},
        **{f"data.augment.{name}": value for name, value in train_augment.items()},
        **{f"val_data.{name}": value for name, value in val_data.items() if value != train_data[name]},
        "data.root": values.pop("train_dataloader.path_to_datalist_txt"),
        "data.val_root": values.pop("valid_dataloader.path_to_datalist_txt"),
        "train.batch_size": batch_size,
        "train.micro_batch": batch_size,
        "train.workers": values.pop("train_dataloader.num_workers", 0),
        "eval.workers": values.pop("valid_dataloader.num_workers", 0),
    }


def _convert_dataset(
    values: dict[str, Any], prefix: str, frame_count: int, path: Path
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the `data.*` and the `data.augment.*` settings of the upstream section `prefix`."""

    def pop_value(key: str, default: Any = None) -> Any:
        return values.pop(prefix + key, default)

    data = {name: pop_value(key) for key, name in _DATASET_KEYS.items()}
    data["truth"] = pop_value("need_gt_events", True)
    if pop_value("real_world_test"):
        data["truth"] = False
    if pop_value("sequence.seqn", frame_count) != frame_count:
        raise UserError(f"{path}: {prefix}sequence.seqn must equal the model's windows per step, {frame_count}.")

    augment: dict[str, Any] = {"horizontal": 0, "vertical": 0, "polarity": 0}
    flips_enabled = pop_value("data_augment.enabled", False)
    flip_names = pop_value("data_augment.augment", [])
    for name, probability in zip(flip_names, pop_value("data_augment.augment_prob", []), strict=True):
        augment[name.lower()] = probability if flips_enabled else 0
    pause_probability = float(pop_value("sequence.pause.proba_pause_when_running", 0))
    augment["pause"] = pause_probability if pop_value("sequence.pause.enabled", False) else 0
    augment["stay_paused"] = pop_value("sequence.pause.proba_pause_when_paused", 0.9)
    noise_level = float(pop_value("add_noise.noise_level", 0))
    augment["noise"] = noise_level if pop_value("add_noise.enabled", False) else 0
    return data, augment
