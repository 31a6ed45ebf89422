"""Convert checkpoints of the upstream ESR code."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from segwright.common.checkpoint import Checkpoint, ModelMetadata, TrainingState
from segwright.common.errors import UserError, wrap_read_errors
from segwright.models.esr.config import TOTAL_STRIDE, ESRModelConfig

UPSTREAM_MODEL_NAME = "DeepRecurrNet"
PUBLISHED_WINDOW = 2048  # events
PUBLISHED_INPUT_PIXELS = 45 * 80
UPSTREAM_METRIC_NAMES = {
    "valid_loss": "val/loss",
    "valid_mse_loss": "val/last_mse",
    "train_loss": "train/loss",
    "train_mse_loss": "train/last_mse",
}
# A model setting → a substring of the state-dict keys that exist only if it is true
_KEY_PATTERNS = {"has_ltc": "pred_map", "has_gtc": "lstm", "has_dcnatten": ".dcn.", "has_scaleaggre": "attens"}


def convert_upstream_checkpoint(contents: Mapping[str, Any], path: Path) -> Checkpoint | None:
    """Return the checkpoint in `contents`: an upstream training checkpoint or a bare state dict. Otherwise None."""
    if "tail.conv2d.weight" in contents:
        return _convert_state_dict(contents, path)
    model = contents.get("model")
    if not (isinstance(model, Mapping) and isinstance(model.get("states"), Mapping)):
        return None
    with wrap_read_errors(path, "a checkpoint of ESR", KeyError, TypeError, AttributeError, IndexError):
        if model["name"] != UPSTREAM_MODEL_NAME:
            raise UserError(f"{path}: contains the model {model['name']}; expected {UPSTREAM_MODEL_NAME}.")
        state_dict = {key.removeprefix("module."): tensor for key, tensor in model["states"].items()}
        upstream_config = contents.get("config")
        if not upstream_config:
            return _convert_state_dict(state_dict, path)
        config = ESRModelConfig().apply_overrides(upstream_config["model"].get("args") or {}, path)
        loader = upstream_config.get("valid_dataloader") or upstream_config.get("train_dataloader") or {}
        preprocessing = _convert_dataset_config(loader["dataset"]) if loader.get("dataset") else {}
        step = None
        training_state = None
        if "trainer" in contents and "optimizer" in contents:
            step, training_state = _convert_training_state(contents, state_dict)
    metadata = ModelMetadata("esr", config.model_dump(), preprocessing, step=step)
    return Checkpoint(metadata, state_dict, training_state, path)


def convert_monitor(upstream_monitor: object) -> str:
    """Return `train.monitor` for the upstream `trainer.monitor`. YAML reads an unquoted `off` as false."""
    direction, _, name = " ".join(str(upstream_monitor or "off").split()).partition(" ")
    return f"{direction} {UPSTREAM_METRIC_NAMES.get(name, name)}".strip()


def _convert_dataset_config(dataset: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `data.*` settings that evaluation needs from an upstream `dataset` section."""
    level_suffix = "_real" if dataset.get("real_world_test") else ""
    preprocessing = {
        "scale": dataset["scale"],
        "level": dataset["ori_scale"] + level_suffix,
        "mode": dataset["mode"],
        "window": dataset["window"],
        "overlap": dataset["sliding_window"],
        "length": dataset["sequence"]["sequence_length"],
        "step": dataset["sequence"].get("step_size"),
    }
    if dataset["mode"] == "events":
        preprocessing["density"] = dataset["window"] / PUBLISHED_INPUT_PIXELS
    return preprocessing


def _convert_state_dict(state_dict: Mapping[str, Any], path: Path) -> Checkpoint:
    """Infer the model settings from the keys and shapes, which determine all but `activation` and `gtc_frozen`."""
    with wrap_read_errors(path, "ESR's weights", KeyError, AttributeError, ValueError):
        base_channels, in_channels = state_dict["head.conv2d.weight"].shape[:2]
        fused_channels = state_dict["spacetime_fuse.dense_fusion.0.conv2d.weight"].shape[1]
    settings = {
        "basech": base_channels,
        "inch": in_channels,
        "num_frame": fused_channels // (TOTAL_STRIDE * base_channels),
    }
    for name, pattern in _KEY_PATTERNS.items():
        settings[name] = any(pattern in key for key in state_dict)
    if "head.norm_layer.weight" in state_dict:
        settings["norm"] = "BN"
    elif "head.norm_layer.running_var" in state_dict:
        settings["norm"] = "IN"
    metadata = ModelMetadata(
        task="esr",
        model_config=ESRModelConfig().apply_overrides(settings, path).model_dump(),
        preprocessing={"window": PUBLISHED_WINDOW, "density": PUBLISHED_WINDOW / PUBLISHED_INPUT_PIXELS},
        assumed_settings={
            "model.activation": "relu",
            "model.gtc_frozen": False,
            "data.scale": 2,
            "data.window": PUBLISHED_WINDOW,
        },
    )
    return Checkpoint(metadata, dict(state_dict), path=path)


def _convert_training_state(contents: Mapping[str, Any], state_dict: Mapping[str, Tensor]) -> tuple[int, TrainingState]:
    """Return the number of finished steps, and the state of the optimizer, the schedule and the monitor."""
    trainer = contents["trainer"]
    trainer_config = contents["config"]["trainer"]
    optimizer = contents["optimizer"]["states"]
    parameter_names = [key for key in state_dict if "running_" not in key and "num_batches" not in key]
    optimizer_state = {}
    for name, parameter_id in zip(parameter_names, optimizer["param_groups"][0]["params"], strict=True):
        for slot, value in optimizer["state"].get(parameter_id, {}).items():
            if value is not None:
                optimizer_state[f"{name}/{slot}"] = torch.as_tensor(value).float()

    progress = {"optimizer": contents["optimizer"]["name"], "schedule": contents["lr_scheduler"]["name"]}
    scheduler_steps = contents["lr_scheduler"]["states"]["last_epoch"]
    if "iteration" in trainer:
        iteration = int(trainer["iteration"])
        interval = int(trainer_config["iteration_based_train"]["lr_change_rate"])
        step = iteration + 1
        # After the upstream option --reset, the scheduler is ahead of the iteration count.
        progress["schedule_shift"] = (scheduler_steps - max(iteration - 1, 0) // interval) * interval
    else:
        step = 0
        progress["finished_epochs"] = int(trainer["epoch"])
    monitor = convert_monitor(trainer_config.get("monitor"))
    best_score = trainer.get("monitor_best")
    if isinstance(best_score, float):
        progress["upstream_best"] = monitor, -best_score if monitor.startswith("min") else best_score
    return step, TrainingState(optimizer_state, progress)
