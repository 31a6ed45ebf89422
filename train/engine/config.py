"""The settings that every training run has."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from segwright.common.checkpoint import ModelMetadata
from segwright.common.config import Config
from segwright.common.hub import WeightsPath
from segwright.common.loader import EvalConfig

LENGTH_SETTINGS = ("train.steps", "train.epochs")  # exactly one of them is set


class TrainConfig(Config):
    """The `train.*` settings."""

    steps: PositiveInt | None = 1000
    """The length of the run in optimizer steps. It may grow, but not shrink, when the run resumes."""
    epochs: PositiveInt | None = None
    """The length of the run in passes over the data, instead of `train.steps`."""
    batch_size: PositiveInt = 1
    """The samples in one step, over all devices."""
    micro_batch: PositiveInt = 1
    """The samples in one forward pass on one device. Gradients accumulate up to `train.batch_size`."""
    seed: NonNegativeInt = 0
    """The seed of the initial weights, the sample order and the augmentation."""
    freeze: tuple[str, ...] = ()
    """The modules or parameters that keep their weights and batch-norm statistics. `*` is a wildcard."""
    class_weights: dict[str, NonNegativeFloat] | tuple[NonNegativeFloat, ...] | Literal["frequency"] = {}  # noqa: RUF012
    """The weight of each class in the loss: by name as in `{cone: 5}`, as a list, or from the class frequencies."""
    freeze_batch_norm: bool = False
    """Whether batch norm uses its stored statistics in training too."""
    sync_batch_norm: bool = True
    """Whether GPUs share their batch statistics."""
    deterministic: bool = False
    """Whether to use only repeatable GPU kernels."""

    init: WeightsPath | None = None
    """The weights to start from."""
    init_skip: tuple[str, ...] = ()
    """The modules that `train.init` does not load."""
    restore: tuple[Literal["optimizer", "schedule", "step"], ...] = ()
    """The training state to load from `train.init` too."""

    workers: NonNegativeInt = 4
    """The data loader processes of each rank."""
    log_every: PositiveInt = 100
    """The steps between rows of the training log."""
    eval_every: NonNegativeInt = 0
    """The steps between validations. The last step always validates; with 0, no other does."""
    eval_first: bool = False
    """Whether to validate before the first step too, so that the initial weights stay the best if no step improves
    them."""
    eval_epochs: tuple[PositiveInt, ...] = ()
    """The epochs after which to validate too."""
    eval_every_epochs: NonNegativeInt = 0
    """The epochs between validations; 0 disables this interval."""
    monitor: str | None = None
    """The logged value that selects the best weights, such as `min val/loss`. `off` keeps the latest weights, and
    `null` means the task's primary score."""
    early_stop: NonNegativeInt | None = None
    """The number of consecutive validations that may be worse than the best before the run finishes."""
    save_every: NonNegativeInt = 0
    """The steps between checkpoints; 0 disables this interval."""
    save_every_epochs: NonNegativeInt = 0
    """The epochs between checkpoints; 0 disables this interval."""
    save_minutes: PositiveFloat = 15
    """The minutes between checkpoints. One is also written after a new best score, and when stopping."""
    keep: PositiveInt = 2
    """The number of newest checkpoints to keep, besides the best."""
    keep_steps: tuple[PositiveInt, ...] = ()
    """The steps whose weights are kept as `step-N.safetensors`."""
    max_minutes: PositiveFloat | None = None
    """The minutes after which this start saves and stops."""
    accept_changed_data: bool = False
    """Whether this start may resume although data files were edited."""
    max_skips: PositiveInt = 10
    """The number of consecutive steps with a non-finite loss or gradient that ends the run."""
    trackers: dict[str, dict[str, Any] | None] = {}  # noqa: RUF012
    """Accelerate's trackers besides TensorBoard, each with the arguments of its `init`."""

    # `TrainingProgress.adopt_plan` checks that the length does not decrease.
    resume_mutable_fields = (
        *("steps", "epochs", "deterministic", "workers", "log_every", "eval_every", "eval_epochs", "save_every"),
        *("monitor", "early_stop", "eval_every_epochs", "save_every_epochs"),
        *("save_minutes", "keep", "keep_steps", "max_minutes", "accept_changed_data", "max_skips", "trackers"),
    )

    @field_validator("trackers", mode="before")
    @classmethod
    def _parse_tracker_names(cls, value: Any) -> Any:
        names = value.split(",") if isinstance(value, str) else value
        return dict.fromkeys(map(str, names)) if isinstance(names, list) else names

    @field_validator("class_weights", mode="before")
    @classmethod
    def _parse_class_weights(cls, value: Any) -> Any:
        if not isinstance(value, str) or value == "frequency":
            return value or {}
        if "," not in value:
            raise ValueError("give `frequency`, a weight for each class, or some by name, as in {car: 2}")
        return value.split(",")

    @field_validator("monitor", mode="before")
    @classmethod
    def _parse_monitor(cls, value: Any) -> Any:
        if value is None:
            return None
        tokens = str(value).split()
        if value is False or tokens == ["off"]:  # YAML reads an unquoted `off` as false
            return "off"
        if len(tokens) < 2 or tokens[0] not in ("min", "max") or not tokens[1].startswith(("val/", "train/")):
            raise ValueError("give `off`, or min or max and a logged name, such as 'min val/loss'")
        return " ".join(tokens)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("give either train.steps or train.epochs")
        if self.batch_size % self.micro_batch:
            raise ValueError(f"micro_batch {self.micro_batch} must divide batch_size {self.batch_size}")
        if self.init is None and (self.init_skip or self.restore):
            raise ValueError("train.init_skip and train.restore need train.init")
        return self

    def get_total_steps(self, sample_count: int) -> int:
        """Return the length of the run in steps, for `sample_count` training samples."""
        return self.steps or self.get_last_step_of_epoch(self.epochs or 0, sample_count)

    def should_save(self, step: int, sample_count: int) -> bool:
        """Return whether `step` is due for a checkpoint, apart from those that `save_minutes` or a best score cause."""
        is_periodic = self.save_every > 0 and step % self.save_every == 0
        ends_interval = self._ends_epoch_interval(step, self.save_every_epochs, sample_count)
        return is_periodic or ends_interval or step in self.keep_steps

    def should_validate(self, step: int, sample_count: int) -> bool:
        """Return whether `step` is due for a validation. The last step always is, whatever this returns."""
        if step == 0:
            return self.eval_first
        is_periodic = self.eval_every > 0 and step % self.eval_every == 0
        is_listed = any(step == self.get_last_step_of_epoch(epoch, sample_count) for epoch in self.eval_epochs)
        return is_periodic or is_listed or self._ends_epoch_interval(step, self.eval_every_epochs, sample_count)

    def get_last_step_of_epoch(self, epoch: int, sample_count: int) -> int:
        """Return the number of the step that completes `epoch` passes over `sample_count` samples."""
        return (epoch * sample_count + self.batch_size - 1) // self.batch_size

    def _ends_epoch_interval(self, step: int, epoch_interval: int, sample_count: int) -> bool:
        """Return whether `step` completes a multiple of `epoch_interval` epochs. An interval of 0 never ends."""
        if epoch_interval == 0:
            return False
        interval_samples = epoch_interval * sample_count
        return (step - 1) * self.batch_size // interval_samples < step * self.batch_size // interval_samples


class RunConfig(Config):
    """A task's configuration adds `model`, `data` and `optimizer`."""

    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()

    # The recipes that take settings from `train.init`, those settings, and the exceptions among them
    inheriting_recipes: ClassVar[tuple[str, ...]] = ("finetune",)
    inherited_settings: ClassVar[tuple[str, ...]] = ("model",)
    non_inherited_settings: ClassVar[tuple[str, ...]] = ()
    # Whether a new run may adapt `train.batch_size` and `train.micro_batch` to the number of processes
    infers_batch_size: ClassVar[bool] = False
    # For a name from `list_guard_settings`, the remedy if its inferred value differs from the stored one
    guard_remedies: ClassVar[Mapping[str, str]] = {}

    def list_guard_settings(
        self, metadata: ModelMetadata, stored: Mapping[str, Any], current: Mapping[str, Any]
    ) -> list[str]:
        """Return the settings that may change on resuming, because a check that is newer than the run requires them.

        Args:
            metadata: That of the resumed checkpoint.
            stored: The run's values, by dotted name.
            current: The values of this start.
        """
        return []


def clear_other_length(overrides: dict[str, Any]) -> dict[str, Any]:
    """Return dotted `overrides` in which a length in steps also replaces one in epochs, and the reverse."""
    has_length = any(overrides.get(name) for name in LENGTH_SETTINGS)
    return dict.fromkeys(LENGTH_SETTINGS) | overrides if has_length else overrides
