"""What a training script gets before it has a model: the accelerator, the run directory and the initial weights."""

import json
import logging.handlers
import math
import os
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list

from segwright.common.checkpoint import Checkpoint
from segwright.common.errors import UserError
from segwright.common.logging import log
from segwright.common.state_dict import has_module_prefix
from segwright.common.watchdog import StopRequest
from segwright.data.splits import SplitConfig, SplitContext, Splits, SplitSource, resolve_splits
from segwright.train.engine.checkpointing import read_training_checkpoint
from segwright.train.engine.config import LENGTH_SETTINGS, RunConfig, TrainConfig, clear_other_length
from segwright.train.engine.data_files import DataFiles
from segwright.train.engine.run_directory import RunDirectory
from segwright.train.engine.tracking import check_trackers


class RunStart(NamedTuple):
    """What is known about a run before its settings are."""

    output_directory: Path
    run_directory: RunDirectory | None  # None except on the main rank
    checkpoint: Checkpoint | None  # to resume from
    stop_request: StopRequest
    early_log_records: logging.handlers.BufferingHandler  # until train.log is opened


def open_run(task: str, output_directory: Path, accelerator: Accelerator, stop_request: StopRequest) -> RunStart:
    """Lock the run directory, and read its latest checkpoint on every rank. A refusal from here on undoes the start."""
    early_log_records = logging.handlers.BufferingHandler(capacity=10_000)
    log.addHandler(early_log_records)
    run_directory = None
    checkpoint = None
    if accelerator.is_main_process:
        run_directory = RunDirectory(output_directory)
        stop_request.on_user_error = run_directory.undo_start
        checkpoint = run_directory.load_resume_checkpoint(task)
    (checkpoint_path,) = broadcast_object_list([checkpoint.path if checkpoint else None])
    if checkpoint_path and not accelerator.is_main_process:
        checkpoint = read_training_checkpoint(checkpoint_path)
    return RunStart(output_directory, run_directory, checkpoint, stop_request, early_log_records)


class RunSetup:
    """Holds the locked run directory and the weights to start from, and seeds PyTorch. `launch` creates it.

    Attributes:
        initial_checkpoint: The run's latest checkpoint, or else `train.init`, or None. A script may assign a converted
            one. `Run` loads it, and then sets this to None to free its memory.
        is_resuming: Whether `initial_checkpoint` comes from this run's directory.
        run_directory: None except on the main rank.
        recipe_name: The recipe that the command names or builds on, if any.
        explicit_settings: The names of the settings that the command, its YAML file or `train.init` gave.
        data_files: The files of the splits, once `resolve_splits` was called.
    """

    def __init__(
        self,
        config: RunConfig,
        recipe_name: str | None,
        start: RunStart,
        accelerator: Accelerator,
        read_initial_weights: Callable[[Path], Checkpoint],
        explicit_settings: Collection[str],
    ) -> None:
        self.config = config
        self.explicit_settings = explicit_settings
        self.recipe_name = recipe_name
        self.output_directory = start.output_directory
        self.run_directory = start.run_directory
        self.stop_request = start.stop_request
        self.early_log_records = start.early_log_records
        self.accelerator = accelerator
        self.data_files: DataFiles | None = None
        self.start_time = time.monotonic()
        if not config.infers_batch_size:  # `Run` checks this too, but only after the data was read
            get_accumulation_steps(config.train, accelerator.num_processes)
        check_trackers(config)
        if config.train.deterministic:
            _use_deterministic_kernels()

        self.is_resuming = start.checkpoint is not None
        self.initial_checkpoint = start.checkpoint
        if not self.is_resuming and config.train.init:
            self.initial_checkpoint = read_initial_weights(config.train.init)
        torch.manual_seed(config.train.seed)

    def apply_inferred_settings[C: RunConfig](self, config: C, inferred: Mapping[str, Any]) -> C:
        """Return `config` with those of the dotted `inferred` values that are not explicit, and make it the run's.

        Call it only for a new run. Checkpoints store the result, so a resumed run has the same values.
        """
        explicit_names = set(self.explicit_settings)
        if explicit_names.intersection(LENGTH_SETTINGS):
            explicit_names.update(LENGTH_SETTINGS)
        overrides = {name: value for name, value in inferred.items() if name not in explicit_names}
        if overrides:
            log.info("Inferred: " + " ".join(f"{name}={json.dumps(value)}" for name, value in overrides.items()))
        config = config.apply_overrides(clear_other_length(overrides))
        self.config = config
        return config

    def get_checkpoint_for_module(self, module_name: str) -> Checkpoint | None:
        """Return `initial_checkpoint` if it will fill all of this module, so that nothing needs a download."""
        skipped_names = self.config.train.init_skip
        is_skipped = has_module_prefix(module_name, skipped_names)
        has_skipped_child = any(has_module_prefix(name, [module_name]) for name in skipped_names)
        return self.initial_checkpoint if self.is_resuming or not (is_skipped or has_skipped_child) else None

    def get_stored_progress(self) -> Mapping[str, Any]:
        """Return the JSON values of `TrainingProgress` in the checkpoint that is resumed; none for a new run."""
        checkpoint = self.initial_checkpoint
        if self.is_resuming and checkpoint and checkpoint.training_state:
            return checkpoint.training_state.progress
        return {}

    def get_split_context(self) -> SplitContext:
        """Return what `resolve_splits` needs to know about this run."""
        metadata = self.initial_checkpoint.metadata if self.initial_checkpoint else None
        return SplitContext(self.accelerator, metadata, self.is_resuming, bool(self.config.train.init))

    def resolve_splits[T](self, source: SplitSource[T], config: SplitConfig) -> Splits[T]:
        """Return the run's splits. If it resumes, raise `UserError` unless their files are those that it had before."""
        splits = resolve_splits(source, config, self.get_split_context())
        self.data_files = DataFiles.read(source, [*splits.train.samples, *splits.val.samples], self.accelerator)
        if stored_files := self.get_stored_progress().get("files"):
            accept_changes = self.config.train.accept_changed_data
            self.data_files.check_unchanged(stored_files, self.output_directory, accept_changes=accept_changes)
        return splits

    def generate_data(self, write_data: Callable[[Path], None]) -> Path:
        """Return the directory `data` inside the run directory. On the first start, `write_data` creates it."""
        directory = self.output_directory / "data"
        with self.accelerator.main_process_first():
            if not directory.exists():
                write_data(directory)
        return directory


def get_accumulation_steps(config: TrainConfig, process_count: int) -> int:
    """Return the number of micro-batches that each rank runs for one step."""
    micro_batch_count = config.batch_size // config.micro_batch
    if micro_batch_count % process_count:
        raise UserError(
            f"train.batch_size {config.batch_size} is {micro_batch_count} micro-batches of {config.micro_batch}, "
            f"which {process_count} processes cannot share evenly. Change train.batch_size or "
            f"train.micro_batch, or give `accelerate launch` a number that divides {micro_batch_count}, such as "
            f"--num_processes {math.gcd(micro_batch_count, process_count)}."
        )
    return micro_batch_count // process_count


def _use_deterministic_kernels() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    # With `warn_only`, fused attention would warn and keep its nondeterministic backward pass.
    if torch.cuda.is_available():
        torch.backends.cuda.enable_flash_sdp(False)
        torch.backends.cuda.enable_mem_efficient_sdp(False)
        torch.backends.cuda.enable_cudnn_sdp(False)
