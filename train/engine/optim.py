"""Optimizers and learning-rate schedules for all tasks. A schedule is a pure function of the step."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch.optim import Optimizer, lr_scheduler

from segwright.common.config import Config
from segwright.common.errors import UserError
from segwright.models.spec import TaskModel
from segwright.train.engine.muon import MuonAdamW

type Schedule = Callable[[int, int], float]  # (finished steps, total steps) → the next step's learning rate
Fraction = Annotated[float, Field(ge=0, lt=1)]

DEFAULT_WARMUP = 0.05  # of the schedules "cosine", "one_cycle" and "cosine_cycle"
_CYCLE_MOMENTA = (0.95, 0.85, 0.95)  # of "cosine_cycle": at its start, peak and end
_TORCH_NAMES = {"adamw": "AdamW", "adam": "Adam", "sgd": "SGD"}


class BaseOptimizerConfig(Config):
    """What `create_optimizer` reads."""

    name: str = "adamw"
    """`adamw`, `adam`, `sgd`, or the name of a class in `torch.optim`."""
    lr: PositiveFloat = 1e-3
    """The peak learning rate."""
    clip: PositiveFloat | None = None
    """The maximum norm of the gradient."""

    def get_optimizer_arguments(self) -> dict[str, Any]:
        """Return the optimizer's keyword arguments besides `lr`."""
        return {}


class OptimizerConfig(BaseOptimizerConfig):
    """The `optimizer.*` settings. A task's subclass changes defaults, and may add its published schedules."""

    name: Literal["adamw", "adam", "sgd", "muon"] = "adamw"
    """The optimizer."""
    weight_decay: NonNegativeFloat = 0
    """The weight decay."""
    momentum: Fraction = 0.9
    """The momentum of SGD."""
    dampening: Fraction = 0
    """The dampening of SGD."""
    schedule: str = Field(default="cosine", pattern="^(cosine|one_cycle|constant)$")
    """The learning rate schedule."""
    warmup: Fraction | None = None
    """The fraction of the run over which the learning rate rises. `null` means 0.05 for `cosine` and `one_cycle`, and
    otherwise 0."""
    min_lr: NonNegativeFloat = 0
    """The learning rate at which `cosine` ends."""
    extra_steps: NonNegativeInt = 0
    """The steps by which `one_cycle` is longer than the run."""
    lr_batch: PositiveInt | None = None
    """The batch size that `optimizer.lr` is for. If it is set, the rate scales with `train.batch_size`."""

    cosine_step_offset: ClassVar[int] = 1  # with 0, the cosine's warm-up starts at a learning rate of 0

    def get_optimizer_arguments(self) -> dict[str, Any]:
        if self.name == "sgd":
            return {"weight_decay": self.weight_decay, "momentum": self.momentum, "dampening": self.dampening}
        return {"weight_decay": self.weight_decay}

    def compute_decay(self, step: int, total_steps: int, epoch: int) -> float:
        """Return the factor on `lr` after `step` steps and `epoch` epochs, for a schedule that a subclass adds."""
        raise NotImplementedError(self.schedule)


def create_optimizer(model: TaskModel, config: BaseOptimizerConfig) -> Optimizer:
    """Return the optimizer that `config` names, for the parameter groups of `model`."""
    class_name = _TORCH_NAMES.get(config.name, config.name)
    arguments = config.get_optimizer_arguments()
    if class_name in _TORCH_NAMES.values() and "foreach" not in arguments:
        arguments = {"fused": True} | arguments
    groups = model.get_parameter_groups(config)
    if config.name == "muon":
        if not any(group.get("is_hidden_matrix") for group in groups):
            raise UserError("optimizer.name=muon trains only an image model's decoder. Set optimizer.name=adamw.")
        return MuonAdamW(groups, lr=config.lr, fused=True, **arguments)
    with _wrap_argument_errors(f"optimizer.args do not fit {class_name}"):
        optimizer: Optimizer = vars(torch.optim)[class_name](groups, lr=config.lr, **arguments)
    return optimizer


def create_schedule(config: OptimizerConfig, batch_size: int, sample_count: int) -> Schedule:
    """Return the schedule of `config`, for `batch_size` samples a step and `sample_count` samples an epoch."""
    peak = config.lr if config.lr_batch is None else config.lr * batch_size / config.lr_batch
    warmup = DEFAULT_WARMUP if config.warmup is None else config.warmup

    def get_learning_rate(step: int, total_steps: int) -> float:
        if config.schedule == "constant":  # without a warm-up: stored runs combine it with a default `warmup` of 0.05
            return peak
        if config.schedule == "one_cycle":
            return compute_one_cycle_rate(step, total_steps + config.extra_steps, peak, warmup)
        if config.schedule == "cosine_cycle":
            return interpolate_cosine_cycle(step, total_steps, warmup, (peak / 10, peak, min(config.min_lr, peak)))
        if config.schedule == "cosine":
            offset = config.cosine_step_offset
            return compute_cosine_rate(step + offset, total_steps + offset, peak, min(config.min_lr, peak), warmup)
        rate = peak * config.compute_decay(step, total_steps, step * batch_size // sample_count)
        return rate * min((step + 1) / (config.warmup * total_steps), 1) if config.warmup else rate

    return get_learning_rate


def create_momentum_schedule(config: OptimizerConfig) -> Schedule | None:
    """Return SGD's momentum or Adam's first beta as a function of the step, or None if it is constant."""
    if config.schedule != "cosine_cycle":
        return None
    warmup = DEFAULT_WARMUP if config.warmup is None else config.warmup
    return lambda step, total_steps: interpolate_cosine_cycle(step, total_steps, warmup, _CYCLE_MOMENTA)


def set_momentum(optimizer: Optimizer, momentum: float) -> None:
    """Set SGD's momentum, or Adam's first beta, in every parameter group."""
    for group in optimizer.param_groups:
        group.update({"betas": (momentum, group["betas"][1])} if "betas" in group else {"momentum": momentum})


def interpolate_cosine_cycle(step: int, total_steps: int, warmup: float, values: tuple[float, float, float]) -> float:
    """Return the value of a cosine `OneCycleLR`, with `values` at its start, after `warmup` and at its end."""
    peak_step = max(warmup * total_steps - 1, 0)
    if step < peak_step:
        start, end = values[:2]
        progress = step / peak_step
    else:
        start, end = values[1:]
        progress = (step - peak_step) / max(total_steps - 1 - peak_step, 1)
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def compute_cosine_rate(step: int, total_steps: int, peak: float, floor: float, warmup: float) -> float:
    """Return a rate that rises linearly from 0 over the fraction `warmup`, then falls to `floor` along a cosine."""
    progress = step / total_steps
    if progress < warmup:
        return peak * progress / warmup
    return floor + (peak - floor) * (1 + math.cos(math.pi * (progress - warmup) / (1 - warmup))) / 2


def compute_one_cycle_rate(step: int, total_steps: int, peak: float, warmup: float) -> float:
    """Return the rate of a linear `OneCycleLR`: up from peak / 25 over the fraction `warmup`, then down to near 0."""
    peak_step = max(warmup * total_steps - 1, 0)
    if step < peak_step:
        return float(np.interp(step, [0, peak_step], [peak / 25, peak]))
    return float(np.interp(step, [peak_step, max(total_steps - 1, peak_step + 1)], [peak, peak / 25 / 1e4]))


def wrap_torch_scheduler(
    name: str, arguments: Mapping[str, Any], lr: float, floor: float, count_scheduler_steps: Callable[[int], int]
) -> Schedule:
    """Return a class of `torch.optim.lr_scheduler` as a schedule.

    Args:
        name: The class's name.
        arguments: Its keyword arguments, from the setting `schedule.args`.
        lr: The initial rate.
        floor: The scheduler takes no further step once the rate is below this.
        count_scheduler_steps: Returns how often the scheduler has stepped after that many training steps.
    """
    scheduler_class = vars(lr_scheduler)[name]
    if "cycle_momentum" in inspect.signature(scheduler_class).parameters and arguments.get("cycle_momentum", True):
        raise UserError(f"{name} may only change the rate. Set schedule.args.cycle_momentum=false.")
    placeholder_optimizer = torch.optim.SGD([torch.zeros(0)], lr)
    with _wrap_argument_errors(f"schedule.args do not fit {name}"):
        scheduler = scheduler_class(placeholder_optimizer, **arguments)
    placeholder_optimizer.step()  # or PyTorch would warn about the order of calls
    rates: list[float] = list(scheduler.get_last_lr())
    if rates[0] < floor and name in ("ConstantLR", "LinearLR", "CyclicLR", "OneCycleLR"):
        raise UserError(
            f"{name} starts at the rate {rates[0]:g}, below schedule.floor={floor:g}, so it would never rise. "
            "Set schedule.floor=0."
        )

    def get_learning_rate(step: int, _total_steps: int) -> float:
        index = count_scheduler_steps(step)
        while len(rates) <= index and rates[-1] >= floor:
            with _wrap_argument_errors(f"schedule.args do not fit {name}"):
                scheduler.step()
            rates.extend(scheduler.get_last_lr())
        return rates[min(index, len(rates) - 1)]

    return get_learning_rate


@contextmanager
def _wrap_argument_errors(message: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, RuntimeError, ZeroDivisionError) as error:
        raise UserError(f"{message}: {error}. To drop an argument, set it to null.") from None
