"""A run's checkpoints: weights files that also hold the optimizer, the progress and a checksum."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from segwright.common.checkpoint import (
    Checkpoint,
    NewerFormatError,
    get_stored_fields,
    read_checkpoint_file,
    write_checkpoint,
)
from segwright.common.errors import UserError
from segwright.common.logging import log


def get_checkpoint_path(directory: Path, step: int) -> Path:
    """Return the path of the checkpoint of `step` in a run's checkpoints/ directory."""
    return directory / f"step-{step:09d}.safetensors"


def list_checkpoints(directory: Path) -> list[Path]:
    """Return the checkpoints in a run's checkpoints/ directory, oldest first."""
    return sorted(directory.glob(f"step-{'[0-9]' * 9}.safetensors"))


def write_training_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """Write a checkpoint that has a training state, with a checksum of its contents."""
    state = checkpoint.training_state
    assert state
    progress = {**state.progress, "checksum": _compute_checksum(checkpoint)}
    write_checkpoint(replace(checkpoint, training_state=replace(state, progress=progress)), path)


def read_training_checkpoint(path: Path) -> Checkpoint:
    """Read what `write_training_checkpoint` wrote. Raise `UserError` if any byte has changed."""
    stored = read_checkpoint_file(path)
    if isinstance(stored, Checkpoint) and stored.training_state:
        progress = dict(stored.training_state.progress)
        expected_checksum = progress.pop("checksum", None)
        checkpoint = replace(stored, training_state=replace(stored.training_state, progress=progress))
        if _compute_checksum(checkpoint) == expected_checksum:
            return checkpoint
    raise UserError(f"{path}: its contents do not match its checksum.")


def load_latest_valid_checkpoint(directory: Path) -> Checkpoint | None:
    """Return the newest checkpoint that matches its checksum, or None if `directory` has no checkpoint.

    Each newer one is logged and gets the suffix ".damaged". If all are damaged, `UserError` is raised.
    """
    errors: dict[Path, UserError] = {}
    for path in reversed(list_checkpoints(directory)):
        try:
            checkpoint = read_training_checkpoint(path)
        except NewerFormatError:
            raise
        except UserError as error:
            errors[path] = error
            continue
        for damaged_path, cause in errors.items():
            log.warning(f"{damaged_path.name} is damaged, so {path.name} is used instead. {cause}")
            damaged_path.replace(damaged_path.with_suffix(".damaged"))
        return checkpoint
    if errors:
        causes = " ".join(map(str, errors.values()))
        raise UserError(f"Every checkpoint is damaged. {causes} To start again, choose another --out.")
    return None


def prune_checkpoints(directory: Path, keep_count: int, best_step: int | None) -> None:
    """Delete all checkpoints except the newest `keep_count` and that of `best_step`."""
    for path in list_checkpoints(directory)[:-keep_count]:
        if best_step is None or path != get_checkpoint_path(directory, best_step):
            path.unlink()


def get_optimizer_state(optimizer: Optimizer, model: nn.Module) -> dict[str, Tensor]:
    """Return the optimizer's tensors under keys "<parameter>/<slot>". Unlike indices, names survive a new head."""
    tensors = {}
    for name, parameter in model.named_parameters():
        for slot, tensor in optimizer.state.get(parameter, {}).items():
            tensors[f"{name}/{slot}"] = tensor
    return tensors


def load_optimizer_state(optimizer: Optimizer, model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Load the result of `get_optimizer_state`. The slots of parameters that `optimizer` lacks are ignored."""
    parameters = dict(model.named_parameters())
    optimized_parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    parameter_indices = {parameter: index for index, parameter in enumerate(optimized_parameters)}
    state: dict[int, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        name, slot = key.split("/")
        parameter = parameters[name]
        if parameter in parameter_indices:
            # Fused optimizers need each slot in the memory layout of its parameter.
            target = torch.empty_like(parameter if tensor.shape == parameter.shape else tensor)
            state.setdefault(parameter_indices[parameter], {})[slot] = target.copy_(tensor)
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def _compute_checksum(checkpoint: Checkpoint) -> int:
    assert checkpoint.training_state
    checksum = zlib.crc32(json.dumps([checkpoint.metadata.task, *get_stored_fields(checkpoint).values()]).encode())
    for name, tensor in sorted({**checkpoint.state_dict, **checkpoint.training_state.optimizer_state}.items()):
        checksum = zlib.crc32(f"{name}{tensor.shape}{tensor.dtype}".encode(), checksum)
        checksum = zlib.crc32(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum
