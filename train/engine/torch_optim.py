"""Settings that name a class of `torch.optim` or of its schedulers, with its keyword arguments."""

from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, NonNegativeFloat, PositiveInt, field_validator

from segwright.common.config import Config
from segwright.train.engine.optim import (
    BaseOptimizerConfig,
    Fraction,
    OptimizerConfig,
    Schedule,
    create_schedule,
    wrap_torch_scheduler,
)


def _parse_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """A null removes an argument of the recipe."""
    return {name: _parse_numbers(value) for name, value in arguments.items() if value is not None}


def _parse_numbers(value: Any) -> Any:
    """Convert the numbers that YAML reads as a string: `1e-4`, also within a list, and the list `2,4`."""
    if isinstance(value, list):
        return [_parse_numbers(item) for item in value]
    if isinstance(value, str):
        with suppress(ValueError):
            return [float(item) for item in value.split(",")] if "," in value else float(value)
    return value


KeywordArguments = Annotated[dict[str, Any], AfterValidator(_parse_arguments)]


class TorchOptimizerConfig(BaseOptimizerConfig):
    """The `optimizer.*` settings: a class of `torch.optim` and its keyword arguments, as in the upstream files."""

    name: Literal[
        "Adam", "AdamW", "SGD", "RMSprop", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam", "ASGD", "Rprop"
    ] = "Adam"
    """A class of `torch.optim`."""
    args: KeywordArguments = {}  # noqa: RUF012
    """Its keyword arguments, such as `optimizer.args.weight_decay=0.01`. `null` removes one of the recipe's."""

    @field_validator("name", mode="before")
    @classmethod
    def _convert_lowercase_name(cls, name: object) -> object:
        """Accept the names that the other tasks use."""
        return {"adam": "Adam", "adamw": "AdamW", "sgd": "SGD"}.get(str(name), name)

    def get_optimizer_arguments(self) -> dict[str, Any]:
        return dict(self.args)


class ScheduleConfig(Config):
    """The `schedule.*` settings: a schedule that all tasks have, or a class of `torch.optim.lr_scheduler`."""

    name: Literal[
        "cosine",
        "one_cycle",
        "constant",
        "ExponentialLR",
        "StepLR",
        "MultiStepLR",
        "ConstantLR",
        "LinearLR",
        "PolynomialLR",
        "CosineAnnealingLR",
        "CosineAnnealingWarmRestarts",
        "CyclicLR",
        "OneCycleLR",
    ] = "cosine"
    """`cosine`, `one_cycle`, `constant`, or a class of `torch.optim.lr_scheduler`."""
    warmup: Fraction | None = None
    """The fraction of the run over which the learning rate rises linearly. Default: 0.05 for `cosine` and `one_cycle`,
    otherwise 0."""
    args: KeywordArguments = {}  # noqa: RUF012
    """The keyword arguments of a PyTorch scheduler."""
    every: PositiveInt | None = None
    """Training steps per step of a PyTorch scheduler. Default: one epoch."""
    floor: NonNegativeFloat = 0
    """A PyTorch scheduler stops once the learning rate is below this."""

    def create_schedule(self, lr: float, batch_size: int, sample_count: int) -> Schedule:
        """Return the schedule from the rate `lr`, for `batch_size` samples a step and `sample_count` an epoch."""
        if self.name in ("cosine", "one_cycle"):
            config = OptimizerConfig(lr=lr, schedule=self.name, warmup=self.warmup)
            return create_schedule(config, batch_size, sample_count)

        def count_scheduler_steps(step: int) -> int:
            """As upstream, a scheduler step that is due at iteration i follows that iteration's update."""
            return max(step - 1, 0) // self.every if self.every else step * batch_size // sample_count

        if self.name == "constant":
            schedule = create_schedule(OptimizerConfig(lr=lr, schedule="constant"), batch_size, sample_count)
        else:
            schedule = wrap_torch_scheduler(self.name, self.args, lr, self.floor, count_scheduler_steps)

        def get_learning_rate(step: int, total_steps: int) -> float:
            rate = schedule(step, total_steps)
            return rate * min((step + 1) / (self.warmup * total_steps), 1) if self.warmup else rate

        return get_learning_rate
