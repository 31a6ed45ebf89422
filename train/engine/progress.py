"""The state of a run that a checkpoint stores as JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from segwright.common.config import format_config_diff
from segwright.common.errors import UserError
from segwright.common.fingerprint import compute_names_fingerprint
from segwright.common.logging import log
from segwright.train.engine.config import LENGTH_SETTINGS
from segwright.train.engine.optim import Schedule
from segwright.train.engine.resume import refuse_resuming
from segwright.train.engine.setup import RunSetup

# Any other field is stored under its name.
_STORED_KEYS = {"consecutive_skip_count": "skip_streak", "monitored_totals": "watched"}


@dataclass
class TrainingProgress:
    """A run's plan, position and logging state. The fields and their order are a file format."""

    # The plan
    total_steps: int
    settings: dict[str, Any]  # those that must not change on resuming
    data: dict[str, str]  # a fingerprint of each sample list
    hardware: dict[str, Any]
    # The position
    step: int = 0  # the number of finished steps
    validated_step: int = 0  # the step of the last completed validation
    schedule_shift: int = 0  # the schedule's position minus `step`; see `train.restore`
    best_step: int | None = None
    best_score: float | None = None  # higher is better, so a `min` monitor's value is negated
    monitor: str | None = None  # the `train.monitor` of `best_score`
    inherited_score: float | None = None  # the `best_score` of the run that `train.init` continues
    stale_validations: int = 0  # consecutive ones without an improvement
    monitored_totals: list[float] = field(default_factory=lambda: [0, 0])  # a `train/` value's sum and step count
    consecutive_skip_count: int = 0
    loss_scaler: dict[str, Any] = field(default_factory=dict)
    # The size of metrics.jsonl, and the totals for its next row
    logged_bytes: int = 0
    sums: dict[str, list[float]] = field(default_factory=dict)
    summed_steps: int = 0
    skipped_steps: int = 0
    # More of the plan. Release 0.1.0 did not store these.
    recipe: str | None = None
    mutable_settings: dict[str, Any] = field(default_factory=dict)  # those that may change on resuming
    class_weights: list[float] | None = None
    files: dict[str, str] = field(default_factory=dict)  # see `DataFiles.to_json`

    @classmethod
    def create(
        cls, setup: RunSetup, train_names: Sequence[str], val_names: Sequence[str], class_weights: Tensor | None
    ) -> Self:
        """Return the progress of a run that has not started. The keys below are stored, and must not be reworded."""
        config = setup.config
        accelerator = setup.accelerator
        data = {
            "the training data": compute_names_fingerprint(train_names),
            "the validation data": compute_names_fingerprint(val_names),
        }
        hardware = {
            "the process count": accelerator.num_processes,
            "the thread count": torch.get_num_threads() if accelerator.device.type == "cpu" else "unused",
            "mixed precision": accelerator.mixed_precision,
        }
        return cls(
            total_steps=config.train.get_total_steps(len(train_names)),
            settings=config.flatten(exclude_resume_mutable=True),
            data=data,
            hardware=hardware,
            validated_step=-1 if config.train.eval_first else 0,
            recipe=setup.recipe_name,
            mutable_settings=config.get_resume_mutable_settings(),
            class_weights=None if class_weights is None else class_weights.tolist(),
            files=setup.data_files.to_json() if setup.data_files else {},
        )

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        """Return the progress that `to_json` stored."""
        field_names = {key: name for name, key in _STORED_KEYS.items()}
        return cls(**{field_names.get(key, key): value for key, value in values.items()})

    def to_json(self) -> dict[str, Any]:
        """Return all fields under their stored keys."""
        return {_STORED_KEYS.get(name, name): value for name, value in asdict(self).items()}

    def reset_metric_sums(self) -> None:
        """Start the sums for the next logged row."""
        self.sums = {}
        self.summed_steps = 0
        self.skipped_steps = 0

    def get_learning_rate(self, schedule: Schedule, step: int) -> float:
        """Return the learning rate of the step that follows `step` finished ones."""
        return schedule(step + self.schedule_shift, self.total_steps + self.schedule_shift)

    def add_metric_sums(self, sums: dict[str, list[float]]) -> None:
        """Add the sums of one applied step to those for the next logged row."""
        self.sums = {name: np.add(self.sums.get(name, 0), values).tolist() for name, values in sums.items()}
        self.summed_steps += 1

    def adopt_plan(self, planned: Self, schedule: Schedule, run_directory: Path) -> None:
        """Take the plan of `planned`. Raise `UserError` if it has other data or fewer steps."""
        if diff := format_config_diff(self.data, planned.data):
            # An accepted repair can change how many samples a file gives, as in a recording.
            is_repair = self.files != planned.files and self.files.get("names") == planned.files.get("names")
            if not is_repair:
                refuse_resuming(run_directory, diff)
        if all(self.mutable_settings.get(name) == planned.mutable_settings[name] for name in LENGTH_SETTINGS):
            planned = replace(planned, total_steps=self.total_steps)  # even if a repair has resized an epoch
        if planned.total_steps < self.total_steps:
            raise UserError(
                f"{run_directory}: this run has {self.total_steps} steps, and train.steps or train.epochs now give "
                f"{planned.total_steps}. A run can only grow. To stop early, use train.max_minutes."
            )
        if planned.total_steps > self.total_steps:
            previous_total = self.total_steps
            previous_rate = self.get_learning_rate(schedule, self.step)
            self.total_steps = planned.total_steps
            log.warning(
                f"the run grows from {previous_total} to {self.total_steps} steps, and its schedule is stretched to "
                f"the new length: the next learning rate is {self.get_learning_rate(schedule, self.step):.3g} "
                f"instead of {previous_rate:.3g}."
            )
        if diff := format_config_diff(self.hardware, planned.hardware):
            log.warning(f"{diff}. The samples and batches stay the same, but the results will not be bit-identical.")
        self.hardware = planned.hardware
        self.data = planned.data
        self.files = planned.files
        self.settings = planned.settings
        self.mutable_settings = planned.mutable_settings
        self.class_weights = planned.class_weights
