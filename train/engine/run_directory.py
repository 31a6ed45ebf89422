"""A run's directory: its lock, its files, and whether a checkpoint in it can be resumed."""

import fcntl
import json
import logging
import shutil
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from os.path import lexists
from pathlib import Path
from typing import Any

import yaml

from segwright.common.checkpoint import Checkpoint, write_checkpoint
from segwright.common.config import flatten_dict, read_yaml
from segwright.common.errors import UserError, wrap_write_errors
from segwright.common.io import remove_temporary_files, write_text
from segwright.common.logging import log
from segwright.common.manifest import MANIFEST_FILE
from segwright.common.output_directory import Origin, OutputDirectory
from segwright.data.directories import RUN_CONFIG_HEADER
from segwright.evaluate.report.result_directory import adopt_legacy_run_overview
from segwright.train.engine.checkpointing import (
    get_checkpoint_path,
    load_latest_valid_checkpoint,
    prune_checkpoints,
    write_training_checkpoint,
)
from segwright.train.engine.config import RunConfig, TrainConfig

# What a start creates before its first step has finished
START_ENTRY_NAMES = (
    *("data", "twins", "prepared", "feature_cache"),
    *("config.yaml", "train.log", "metrics.jsonl", "tensorboard", "run_id", MANIFEST_FILE),
)
_CONFIG_ORIGIN = Origin("train")


class RunDirectory:
    """Creates and locks the directory. Only the main rank has an instance, since only it writes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._checkpoint_directory = path / "checkpoints"
        with wrap_write_errors(path):
            self._new_directories = [directory for directory in (path, *path.parents) if not directory.exists()]
            self._new_entries = [path / name for name in (*START_ENTRY_NAMES, ".lock") if not lexists(path / name)]
            path.mkdir(parents=True, exist_ok=True)
            self._lock_file = (path / ".lock").open("a+")
        try:
            # Unlike `flock`, this lock is not inherited by forked loader workers: it ends with this process.
            fcntl.lockf(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            self._lock_file.seek(0)
            hostname = self._lock_file.read() or "another machine"
            raise UserError(f"{path}: in use by a run on {hostname}. Stop it or change --out.") from None
        except OSError as error:
            raise UserError(f"{path}: cannot be locked ({error}). Choose an --out on another disk.") from None
        with wrap_write_errors(path):
            self._lock_file.truncate(0)
            print(socket.gethostname(), end="", file=self._lock_file, flush=True)
        remove_temporary_files(path)
        remove_temporary_files(self._checkpoint_directory)

    def load_resume_checkpoint(self, task: str) -> Checkpoint | None:
        """Return the checkpoint to resume from, or None for a new run.

        It raises `UserError` if the checkpoint has another task, or a new run would overwrite files.
        """
        checkpoint = load_latest_valid_checkpoint(self._checkpoint_directory)
        if checkpoint is None:
            self._check_no_protected_files()
        elif checkpoint.metadata.task != task:
            raise UserError(
                f"{self.path}: holds a run of {checkpoint.metadata.task}, not {task}. Choose another --out."
            )
        return checkpoint

    def undo_start(self) -> None:
        """Delete what this start has created, including the directory unless something else is in it."""
        for path in self._new_entries:
            with suppress(OSError):
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
        for directory in self._new_directories:
            with suppress(OSError):
                directory.rmdir()

    def start_writing(self, config: RunConfig, early_log_records: list[logging.LogRecord]) -> None:
        """Write config.yaml and open train.log. Call it after all checks, so that a failed start changes no file."""
        outputs = OutputDirectory(self.path)
        adopt_legacy_run_overview(outputs)
        (self.path / "outcome.json").unlink(missing_ok=True)
        with wrap_write_errors(self.path / "train.log"):
            handler = logging.FileHandler(self.path / "train.log", encoding="utf-8")
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        for record in early_log_records:
            handler.handle(record)
        log.addHandler(handler)
        self._write_config(config, outputs)

    def save_checkpoint(self, checkpoint: Checkpoint, config: TrainConfig) -> None:
        """Write a checkpoint with its training state, and the weights files that follow from it."""
        assert checkpoint.metadata.step is not None
        write_training_checkpoint(checkpoint, get_checkpoint_path(self._checkpoint_directory, checkpoint.metadata.step))
        self.write_weights(checkpoint, config)

    def write_weights(self, checkpoint: Checkpoint, config: TrainConfig) -> None:
        """Write the weights files that follow from a checkpoint, then prune old checkpoints. It is safe to repeat."""
        assert checkpoint.training_state
        step = checkpoint.metadata.step
        best_step = checkpoint.training_state.progress["best_step"]
        names = ["last"]
        if step == best_step:
            names.append("best")
        if step in config.keep_steps:
            names.append(f"step-{step}")
        for name in names:
            write_checkpoint(replace(checkpoint, training_state=None), self.path / f"{name}.safetensors")
        prune_checkpoints(self._checkpoint_directory, config.keep, best_step)

    def write_outcome(self, outcome: str, step: int, reason: str) -> None:
        """Write outcome.json for job scripts, since launchers do not preserve exit statuses. Delete the stop file."""
        record = {"outcome": outcome, "step": step, "reason": reason}
        write_text(self.path / "outcome.json", json.dumps(record) + "\n")
        (self.path / "stop").unlink(missing_ok=True)

    def _write_config(self, config: RunConfig, outputs: OutputDirectory) -> None:
        """Write config.yaml, unless the user has edited it."""
        path = self.path / "config.yaml"
        if not outputs.get_entry(path) and _is_generated_config(path, config):
            outputs.adopt([path], _CONFIG_ORIGIN)
        if outputs.find_conflicts([path], _CONFIG_ORIGIN):
            log.warning(
                f"{path}: was edited and is kept, so it may differ from this run's settings, which are in train.log. "
                "Name it in the command to apply it, or remove it to get a new one."
            )
        else:
            outputs.write_text(path, _format_config(config.model_dump(mode="json")), _CONFIG_ORIGIN)

    def _check_no_protected_files(self) -> None:
        protected_file_names = ["best.safetensors", "last.safetensors"]
        protected_file_names += sorted(path.name for path in self.path.glob("step-*.safetensors"))
        config_path = self.path / "config.yaml"
        if not (config_path.exists() and config_path.read_bytes().startswith(RUN_CONFIG_HEADER.encode())):
            protected_file_names += ["config.yaml", "metrics.jsonl", "outcome.json"]  # segwright did not write these
        for name in protected_file_names:
            if (self.path / name).exists():
                raise UserError(
                    f"{self.path}: has no checkpoint to continue, and a new run would overwrite "
                    f"its {name}. Choose another --out."
                )


def _format_config(values: Mapping[str, Any]) -> str:
    return RUN_CONFIG_HEADER + yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def _is_generated_config(path: Path, config: RunConfig) -> bool:
    """Return whether a config.yaml without a manifest entry, as in release 0.1.0, has no comment and no other value.

    Such a run inherits its resume-mutable settings from this file, so edits of those are not lost.
    """
    with suppress(UserError, OSError):
        values = read_yaml(path)
        settings = flatten_dict(config.flatten(exclude_resume_mutable=True))
        has_same_values = all(settings.get(name, value) == value for name, value in flatten_dict(values).items())
        return has_same_values and path.read_bytes() == _format_config(values).encode()
    return False
