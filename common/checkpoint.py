"""Read and write safetensors checkpoints with metadata. Pickle files go through a restricted unpickler."""

import json
import os
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from segwright.common.errors import UserError, wrap_read_errors
from segwright.common.hub import WEIGHTS_FILE_NAMES, download_weights, is_hub_path
from segwright.common.io import atomic_write
from segwright.common.legacy_checkpoint import read_legacy_checkpoint
from segwright.common.pickle_limits import check_expanded_size
from segwright.common.training_record import TrainingRecord
from segwright.common.zip_checkpoint import ZIP_SIGNATURE, read_zip_checkpoint

FORMAT_VERSION = 1
OPTIMIZER_PREFIX = "optimizer/"


@dataclass(frozen=True)
class ModelMetadata:
    """What is needed to rebuild a model and to feed it."""

    task: str
    model_config: Mapping[str, Any]  # the `model.*` settings
    preprocessing: Mapping[str, Any] = field(default_factory=dict)  # the `data.*` settings that inference must repeat
    class_names: tuple[str, ...] = ()
    step: int | None = None  # the number of steps trained
    # Not stored: by dotted name, the settings that an upstream file does not reveal, and their assumed values
    assumed_settings: Mapping[str, Any] = field(default_factory=dict)
    training_record: TrainingRecord | None = field(default=None, repr=False)  # None in the files of release 0.1.0

    def remove_assumed_settings(self, names: Container[str]) -> Self:
        """Return a copy in which the settings `names`, which the user has given, no longer count as assumed."""
        remaining = {name: value for name, value in self.assumed_settings.items() if name not in names}
        return replace(self, assumed_settings=remaining)


@dataclass(frozen=True)
class TrainingState:
    """What a run needs besides the weights in order to continue."""

    optimizer_state: Mapping[str, Tensor]  # under keys of the form "<parameter>/<slot>"
    progress: Mapping[str, Any]  # JSON values


@dataclass(frozen=True)
class Checkpoint:
    """The contents of a weights file. It is never mutated: converters return a new one."""

    metadata: ModelMetadata
    state_dict: Mapping[str, Tensor]
    training_state: TrainingState | None = None
    path: Path = Path()  # the file that it was read from, for messages

    def replace_metadata(self, **fields: Any) -> Self:
        """Return a copy with other values for some fields of `metadata`."""
        return replace(self, metadata=replace(self.metadata, **fields))


class NewerFormatError(UserError):
    """The file is valid, but this release is too old to read it."""


def format_assumed_settings(assumed_settings: Mapping[str, Any]) -> str:
    """Return a sentence that lists the settings as command-line assignments, or "" if there is none."""
    if not assumed_settings:
        return ""
    assignments = [f"{name}={json.dumps(value, separators=(',', ':'))}" for name, value in assumed_settings.items()]
    return f"Assumed, since the file does not say: {' '.join(assignments)}"


def get_stored_fields(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the JSON values that a file stores for `checkpoint`. Their keys and their order are part of the format."""
    metadata = checkpoint.metadata
    fields = {
        "model": dict(metadata.model_config),
        "preprocessing": dict(metadata.preprocessing),
        "classes": list(metadata.class_names),
        "step": metadata.step,
        "progress": dict(checkpoint.training_state.progress) if checkpoint.training_state else {},
    }
    if metadata.training_record:
        fields["training_record"] = metadata.training_record.to_json()
    return fields


def write_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """Write `checkpoint` to the safetensors file `path`, atomically."""
    tensors = dict(checkpoint.state_dict)
    if checkpoint.training_state:
        for name, tensor in checkpoint.training_state.optimizer_state.items():
            tensors[OPTIMIZER_PREFIX + name] = tensor
    header = {name: json.dumps(value) for name, value in get_stored_fields(checkpoint).items()}
    header |= {"format_version": str(FORMAT_VERSION), "task": checkpoint.metadata.task}
    with atomic_write(path) as temporary_path:
        temporary_path.touch()
        default_mode = temporary_path.stat().st_mode
        save_file({name: t.detach().cpu().contiguous() for name, t in tensors.items()}, temporary_path, header)
        temporary_path.chmod(default_mode)  # safetensors makes its files private


def read_checkpoint_file(path: Path) -> Checkpoint | dict[str, Any]:
    """Read a weights file of any origin, without running code from it.

    Args:
        path: A safetensors file, a PyTorch pickle, a directory with one of `WEIGHTS_FILE_NAMES`, or an `hf://` path.

    Returns:
        A `Checkpoint` if segwright wrote the file, and otherwise the file's raw contents.
    """
    if is_hub_path(path):
        download = download_weights(path)
        contents = read_checkpoint_file(download.local_path)
        return replace(contents, path=download.source) if isinstance(contents, Checkpoint) else contents
    path = path.expanduser()
    if not path.suffix and not os.path.lexists(path):
        raise UserError(f"{path}: no such file or directory. Expected a run directory or a weights file there.")
    if path.is_dir():
        file_names = [name for name in WEIGHTS_FILE_NAMES if (path / name).exists()]
        if not file_names:
            raise UserError(
                f"{path}: this directory has no {' or '.join(WEIGHTS_FILE_NAMES)}. Name a weights file instead."
            )
        path /= file_names[0]
    return _read_safetensors(path) if path.suffix.lower() == ".safetensors" else _read_pickle(path)


def _read_safetensors(path: Path) -> Checkpoint | dict[str, Any]:
    with wrap_read_errors(path, "weights", SafetensorError, KeyError, TypeError), safe_open(path, "pt") as file:
        header = file.metadata() or {}
        if int(header.get("format_version", 0)) > FORMAT_VERSION:
            raise NewerFormatError(
                f"{path}: has format version {header['format_version']}, newer than the "
                f"{FORMAT_VERSION} that this release reads. Upgrade segwright."
            )
        # Copies, since a memory-mapped tensor would change or crash if the file did.
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
        if "format_version" not in header:
            return tensors
        record_text = header.get("training_record")
        metadata = ModelMetadata(
            task=header["task"],
            model_config=json.loads(header["model"]),
            preprocessing=json.loads(header["preprocessing"]),
            class_names=tuple(json.loads(header["classes"])),
            step=json.loads(header["step"]),
            training_record=TrainingRecord.from_json(json.loads(record_text)) if record_text else None,
        )
        optimizer_keys = [name for name in tensors if name.startswith(OPTIMIZER_PREFIX)]
        optimizer_state = {name.removeprefix(OPTIMIZER_PREFIX): tensors.pop(name) for name in optimizer_keys}
        progress = json.loads(header["progress"])
        training_state = TrainingState(optimizer_state, progress) if progress else None
        return Checkpoint(metadata, tensors, training_state, path)


def _read_pickle(path: Path) -> dict[str, Any]:
    with wrap_read_errors(path, "a PyTorch checkpoint"), path.open("rb") as file:
        file_size = path.stat().st_size
        is_zip = file.peek().startswith(ZIP_SIGNATURE)
        contents = read_zip_checkpoint(file, file_size) if is_zip else read_legacy_checkpoint(file, file_size)
        check_expanded_size(contents, file_size)
        if not isinstance(contents, dict):
            raise ValueError("it holds no named tensors")
    return contents
