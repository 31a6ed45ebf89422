"""Networks and losses. `load` turns any supported weights file into a model."""

import os
from collections.abc import Collection, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from segwright.common.checkpoint import Checkpoint, format_assumed_settings, read_checkpoint_file
from segwright.common.config import flatten_dict
from segwright.common.errors import UserError
from segwright.common.hub import download_weights, is_hub_path
from segwright.common.logging import log
from segwright.common.state_dict import load_state_dict_checked
from segwright.models.meta_device import use_meta_device
from segwright.models.ops.optimize import optimize_for_device
from segwright.models.spec import ModelConfig, ModelTable, TaskModel, get_model_spec

# Each task's `MODELS` table is in models/<task>/registry.py, which is imported only when it is needed.
TASK_NAMES = tuple(sorted(path.parent.name for path in Path(__file__).parent.glob("*/registry.py")))


def load(weights: str | os.PathLike[str], **settings: Any) -> TaskModel:
    """Return the `nn.Module` in a weights file, on the CPU and in evaluation mode.

    It does no preprocessing: applications use `segwright.load_predictor`.

    Args:
        weights: A run directory, a safetensors file of segwright, a checkpoint of the authors' code, or
            `hf://NAMESPACE/NAME[@REVISION][/FILE]` on the Hugging Face hub.
        settings: Model settings that the file does not reveal, such as `transposed_attention=False`.
    """
    overrides = {name.removeprefix("model."): value for name, value in flatten_dict(settings).items()}
    checkpoint = read_checkpoint(Path(weights))
    metadata = checkpoint.metadata.remove_assumed_settings({f"model.{name}" for name in overrides})
    if metadata.assumed_settings:
        log.warning(f"{checkpoint.path}: {format_assumed_settings(metadata.assumed_settings)}")
    model = restore_model(checkpoint, get_model_config(checkpoint, overrides))
    return optimize_for_device(model, torch.device("cpu"))


def get_model_table(task: str) -> ModelTable:
    """Return the `MODELS` table of `task`."""
    table: ModelTable = import_module(f"segwright.models.{task}.registry").MODELS
    return table


def read_checkpoint(path: Path, task: str | None = None, other_tasks: Collection[str] = ()) -> Checkpoint:
    """Read a weights file, converting it if it comes from the authors' code.

    Args:
        path: See `load`.
        task: If given, the task that the file must belong to.
        other_tasks: The tasks that are accepted besides `task`.
    """
    if is_hub_path(path):
        path = download_weights(path).source
    contents = read_checkpoint_file(path)
    checkpoint = contents if isinstance(contents, Checkpoint) else _convert_checkpoint(contents, path, task)
    if checkpoint is None:
        raise UserError(f"{path}: holds no weights of {task or 'a known task'}. Check that it is the right file.")
    if checkpoint.metadata.task not in ([task, *other_tasks] if task else TASK_NAMES):
        expected = task or "a task in this release"
        raise UserError(f"{path}: holds weights of {checkpoint.metadata.task}, not of {expected}.")
    return checkpoint


def get_model_config(checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> ModelConfig:
    """Return the model settings of `checkpoint` with `overrides`, whose names have no "model." prefix."""
    stored = checkpoint.metadata.model_config
    architecture = overrides.get("architecture", stored.get("architecture"))
    spec = get_model_spec(get_model_table(checkpoint.metadata.task), architecture, checkpoint.path)
    config: ModelConfig = spec.config_class().apply_overrides(stored, checkpoint.path).apply_overrides(overrides)
    return config


def restore_model(checkpoint: Checkpoint, config: ModelConfig) -> TaskModel:
    """Build the model for `config` and load `checkpoint` into it. Return it on the CPU, in evaluation mode."""
    spec = get_model_spec(get_model_table(checkpoint.metadata.task), config.architecture, checkpoint.path)
    model_io = spec.infer_model_io(config, checkpoint)
    with use_meta_device():  # no time or memory goes into values that the file replaces
        model = spec.build_model(config, model_io)
    load_state_dict_checked(model, model_io.state_dict, checkpoint.path)
    return model.eval()


def _convert_checkpoint(contents: Mapping[str, Any], path: Path, expected_task: str | None) -> Checkpoint | None:
    for task in sorted(TASK_NAMES, key=lambda name: name != expected_task):
        for spec in get_model_table(task).values():
            checkpoint = spec.convert_checkpoint(contents, path) if spec.convert_checkpoint else None
            if checkpoint is not None:
                return checkpoint
    return None
