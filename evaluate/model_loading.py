"""From a weights file and the user's settings to a model on its device, and to its predictor."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import DynamoBackend

from segwright import models
from segwright.common.checkpoint import Checkpoint, format_assumed_settings
from segwright.common.config import Config, flatten_dict
from segwright.common.errors import UserError
from segwright.common.logging import log
from segwright.evaluate.precision import get_autocast_dtype, resolve_dtype
from segwright.evaluate.predictor import LoadedModel, Predictor
from segwright.evaluate.tasks import IMAGE_SETTINGS_PREFIX, TASKS, Overrides, get_task
from segwright.models.ops.optimize import optimize_for_device
from segwright.models.ops.weight_cache import WeightCache
from segwright.models.spec import apply_overrides_with_architecture


@torch.inference_mode(False)  # inference tensors do not count their changes, which `WeightCache` reads
def load_predictor(
    weights: str | os.PathLike[str],
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    compile: bool = False,
    *,
    task: str | None = None,
    **settings: Any,
) -> Predictor[Any, Any]:
    """Load weights of any task, with the preprocessing and the class names that they were trained with.

    Args:
        weights: A run directory, a safetensors file of segwright, a checkpoint of the authors' code, or
            `hf://NAMESPACE/NAME[@REVISION][/FILE]` on the Hugging Face hub.
        device: A PyTorch device. "auto" is the current GPU if there is one, and otherwise the CPU.
        dtype: "float32", or "bfloat16" or "float16" for autocast. "auto", as in the commands, is half precision on a
            GPU with tensor cores and float32 elsewhere.
        compile: Whether to run the model through `torch.compile`, and on a GPU through CUDA graphs where they help.
        task: The task to run; default: that of the weights. "smnet" also takes an image model, and maps its labels.
        settings: Sections of the commands' settings, such as `data={"short_side": 512}`.

    Returns:
        The task's predictor. Its `predict` method takes NumPy arrays, as the task's page describes.
    """
    torch_device = _resolve_device(device)
    torch_dtype = resolve_dtype(dtype, torch_device)
    checkpoint = _read_runnable_checkpoint(Path(weights), task)
    task_name = task or checkpoint.metadata.task
    config_class = get_task(task_name).config_class
    overrides = _convert_arrays(settings)
    compile_options: dict[str, Any] | None = {} if compile else None
    predictor = _build_predictor(
        task_name, checkpoint, config_class, overrides, torch_device, torch_dtype, compile_options
    )
    warn_about_assumed_settings(predictor.loaded)
    return predictor


def load_command_predictor(
    task_name: str, weights: Path, config_class: type[Config], overrides: Overrides, accelerator: Accelerator
) -> Predictor[Any, Any]:
    """Return the predictor for a command, on the device that `accelerate launch` selects.

    The settings `dtype` and `compile` in `overrides` take precedence over its `--mixed_precision` and
    `--dynamo_backend`.
    """
    task = get_task(task_name)
    overrides = dict(overrides)
    dtype = overrides.pop("dtype", "auto")
    if dtype == "auto" and accelerator.mixed_precision != "no":  # "no" is also Accelerate's default
        dtype = get_autocast_dtype(accelerator)
    dtype = resolve_dtype(dtype, accelerator.device)
    dynamo_plugin = accelerator.state.dynamo_plugin
    has_backend = dynamo_plugin.backend != DynamoBackend.NO
    should_compile = overrides.pop("compile", has_backend)
    compile_options = dynamo_plugin.to_kwargs() if has_backend else {}
    if task.read_checkpoint:
        checkpoint, overrides = task.read_checkpoint(weights, overrides)
    else:
        checkpoint = _read_runnable_checkpoint(weights, task_name)
    options = compile_options if should_compile is True else None
    predictor = _build_predictor(task_name, checkpoint, config_class, overrides, accelerator.device, dtype, options)
    if not isinstance(should_compile, bool):
        raise UserError(f"compile={should_compile} is not valid. Choose true or false.")
    return predictor


def read_task_checkpoint(path: Path, task_name: str | None = None, other_tasks: Collection[str] = ()) -> Checkpoint:
    """Like `models.read_checkpoint`, but an authors' file gets the classes and preprocessing that its shapes imply."""
    checkpoint = models.read_checkpoint(path, task_name, other_tasks)
    if checkpoint.metadata.class_names or checkpoint.metadata.task not in TASKS:
        return checkpoint
    complete_metadata = get_task(checkpoint.metadata.task).complete_metadata
    return complete_metadata(checkpoint) if complete_metadata else checkpoint


def load_model_for_inference(
    checkpoint: Checkpoint,
    config_class: type[Config],
    overrides: Overrides,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
) -> LoadedModel[Any, Any]:
    """Build the model of `checkpoint`, load it and move it to `device`.

    Args:
        checkpoint: Its stored settings replace the defaults of `config_class`.
        config_class: The task's settings, with the sections `model` and `data`.
        overrides: The user's settings, which replace the stored ones.
        device: Where the model will run.
        dtype: The precision of autocast.
    """
    metadata = checkpoint.metadata
    table = models.get_model_table(metadata.task)
    stored = {"model": metadata.model_config, "data": metadata.preprocessing}
    config: Any = apply_overrides_with_architecture(config_class(), stored, table, checkpoint.path)
    config = apply_overrides_with_architecture(config, overrides, table)
    model = optimize_for_device(models.restore_model(checkpoint, config.model).to(device), device)
    flat_overrides = flatten_dict(overrides)
    metadata = metadata.remove_assumed_settings(flat_overrides)
    return LoadedModel(model, config, metadata, device, dtype, checkpoint.path, flat_overrides)


def warn_about_assumed_settings(loaded: LoadedModel[Any, Any]) -> None:
    """Log the settings that the weights file does not reveal and the user did not give."""
    if loaded.metadata.assumed_settings:
        log.warning(format_assumed_settings(loaded.metadata.assumed_settings))


def _read_runnable_checkpoint(path: Path, task_name: str | None) -> Checkpoint:
    """Read weights of the task `task_name`, or of the image task that it has an adapter for."""
    adapter = get_task(task_name).image_model_adapter if task_name else None
    return read_task_checkpoint(path, task_name, [adapter.image_task] if adapter else [])


def _build_predictor(
    task_name: str,
    checkpoint: Checkpoint,
    config_class: type[Config],
    overrides: Overrides,
    device: torch.device,
    dtype: torch.dtype,
    compile_options: dict[str, Any] | None,
) -> Predictor[Any, Any]:
    adapter = get_task(task_name).image_model_adapter
    if adapter is None or checkpoint.metadata.task == task_name:
        loaded = load_model_for_inference(checkpoint, config_class, overrides, device, dtype)
        return _create_predictor(loaded, compile_options)
    overrides = flatten_dict(overrides)
    image_overrides = {
        name.removeprefix(IMAGE_SETTINGS_PREFIX): value
        for name, value in overrides.items()
        if name.startswith(IMAGE_SETTINGS_PREFIX)
    }
    image_config_class = get_task(adapter.image_task).config_class
    loaded = load_model_for_inference(checkpoint, image_config_class, image_overrides, device, dtype)
    predictor: Predictor[Any, Any] = adapter.create_predictor(_create_predictor(loaded, compile_options), overrides)
    return predictor


def _create_predictor(loaded: LoadedModel[Any, Any], compile_options: dict[str, Any] | None) -> Predictor[Any, Any]:
    loaded.model.weight_cache = WeightCache(loaded.model)
    if compile_options is not None:
        loaded.model.compile_static(**compile_options)
    predictor: Predictor[Any, Any] = get_task(loaded.metadata.task).create_predictor(loaded)
    return predictor


def _resolve_device(device: str | torch.device) -> torch.device:
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=torch.device(device)).device
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:  # each backend fails in its own way
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"device={device}: cannot be used ({cause}). Choose auto, cpu or an available GPU.") from None


def _convert_arrays(settings: Overrides) -> Overrides:
    """Return flat settings in which NumPy values are Python's, as a YAML file would give them."""
    return {
        name: value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        for name, value in flatten_dict(settings).items()
    }
