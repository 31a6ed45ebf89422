"""Optimizers and schedules, against PyTorch's classes and closed forms."""

from copy import deepcopy
from importlib import import_module
from typing import Literal

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from segwright.common.config import parse_assignments
from segwright.common.errors import UserError
from segwright.evaluate.tasks import TASKS
from segwright.models.spec import TaskModel
from segwright.train.engine.optim import (
    BaseOptimizerConfig,
    OptimizerConfig,
    create_optimizer,
    create_schedule,
    wrap_torch_scheduler,
)
from segwright.train.engine.torch_optim import ScheduleConfig

PEAK_RATE = 0.1
STEP_COUNT = 40


class LinearModel(TaskModel):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 2)


class TorchOptimizerConfig(BaseOptimizerConfig):
    args: dict

    def get_optimizer_arguments(self):
        return self.args


class HalvingConfig(OptimizerConfig):
    schedule: Literal["halve_each_epoch"] = "halve_each_epoch"

    def compute_decay(self, step, total_steps, epoch):
        return 0.5**epoch


class ZeroStartConfig(OptimizerConfig):
    cosine_step_offset = 0


def list_rates(schedule):
    return [schedule(step, STEP_COUNT) for step in range(STEP_COUNT)]


def list_configured_rates(config_class=OptimizerConfig, **settings):
    """With 4 samples a step and 10 an epoch."""
    return list_rates(create_schedule(config_class(lr=PEAK_RATE, **settings), 4, 10))


def list_torch_rates(scheduler_class, step_count=STEP_COUNT, **arguments):
    optimizer = torch.optim.SGD([torch.zeros(1)], PEAK_RATE)
    scheduler = scheduler_class(optimizer, **arguments)
    rates = []
    for _ in range(step_count):
        rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    return rates


@pytest.mark.parametrize(
    ("config", "optimizer_class", "arguments"),
    [
        (OptimizerConfig(), torch.optim.AdamW, {"weight_decay": 0}),
        (OptimizerConfig(name="adamw", weight_decay=0.3), torch.optim.AdamW, {"weight_decay": 0.3}),
        (OptimizerConfig(name="adam", weight_decay=0.3), torch.optim.Adam, {"weight_decay": 0.3}),
        (
            OptimizerConfig(name="sgd", weight_decay=0.3, momentum=0.8, dampening=0.1),
            torch.optim.SGD,
            {"weight_decay": 0.3, "momentum": 0.8, "dampening": 0.1},
        ),
        (TorchOptimizerConfig(name="Adam", args={"foreach": True}), torch.optim.Adam, {}),
        (TorchOptimizerConfig(name="RMSprop", args={"alpha": 0.5}), torch.optim.RMSprop, {"alpha": 0.5}),
    ],
)
def test_optimizer_updates_equal_pytorch(config, optimizer_class, arguments):
    torch.manual_seed(0)
    actual = LinearModel()
    expected = deepcopy(actual)
    optimizers = [
        create_optimizer(actual, config.apply_overrides({"lr": PEAK_RATE})),
        optimizer_class(expected.parameters(), lr=PEAK_RATE, **arguments),
    ]
    for inputs in torch.randn(4, 5, 3):
        for model, optimizer in zip([actual, expected], optimizers, strict=True):
            optimizer.zero_grad()
            model.linear(inputs).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())


def test_unknown_optimizer_argument_is_named():
    with pytest.raises(UserError, match=r"optimizer\.args do not fit Adam: .*gamma"):
        create_optimizer(LinearModel(), TorchOptimizerConfig(name="Adam", args={"gamma": 1}))


@pytest.mark.parametrize(("warmup", "expected_fraction"), [(None, 0.05), (0.3, 0.3)])
@pytest.mark.parametrize("extra_steps", [0, 100])
def test_one_cycle_equals_pytorch(warmup, expected_fraction, extra_steps):
    expected = list_torch_rates(
        lr_scheduler.OneCycleLR,
        max_lr=PEAK_RATE,
        total_steps=STEP_COUNT + extra_steps,
        pct_start=expected_fraction,
        anneal_strategy="linear",
        cycle_momentum=False,
    )
    actual = list_configured_rates(schedule="one_cycle", warmup=warmup, extra_steps=extra_steps)
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize("warmup_steps", [0, 10])
def test_cosine_equals_pytorch_after_a_linear_warmup(warmup_steps):
    cosine_steps = STEP_COUNT - warmup_steps
    expected = [PEAK_RATE * step / warmup_steps for step in range(warmup_steps)]
    expected += list_torch_rates(lr_scheduler.CosineAnnealingLR, cosine_steps, T_max=cosine_steps, eta_min=0.01)
    actual = list_configured_rates(ZeroStartConfig, schedule="cosine", warmup=warmup_steps / STEP_COUNT, min_lr=0.01)
    assert actual == pytest.approx(expected)


def test_default_cosine_has_no_step_at_a_rate_of_zero():
    rates = list_configured_rates(schedule="cosine", warmup=0.25)
    assert rates[0] == pytest.approx(PEAK_RATE / (0.25 * (STEP_COUNT + 1)))
    assert min(rates) > 0


def test_constant_rate_grows_with_the_batch_size():
    assert list_configured_rates(schedule="constant") == [PEAK_RATE] * STEP_COUNT
    assert list_configured_rates(schedule="constant", lr_batch=2) == [2 * PEAK_RATE] * STEP_COUNT


def test_constant_schedule_has_no_warmup():
    assert list_configured_rates(schedule="constant", warmup=0.1) == [PEAK_RATE] * STEP_COUNT


@pytest.mark.parametrize(
    ("warmup", "expected_factors"),
    [(None, [1, 1, 1, 0.5, 0.5, 0.25]), (0.1, [0.25, 0.5, 0.75, 0.5, 0.5, 0.25])],
)
def test_schedule_of_a_subclass_gets_the_epoch_and_the_warmup(warmup, expected_factors):
    actual = list_configured_rates(HalvingConfig, warmup=warmup)[:6]
    assert actual == pytest.approx([PEAK_RATE * factor for factor in expected_factors])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("ExponentialLR", {"gamma": 0.9}),
        ("MultiStepLR", {"milestones": [3, 7]}),
        ("CosineAnnealingWarmRestarts", {"T_0": 6}),
    ],
)
def test_wrapped_scheduler_equals_pytorch_in_any_order_of_calls(name, arguments):
    torch_rates = list_torch_rates(vars(lr_scheduler)[name], **arguments)
    expected = [torch_rates[step // 2] for step in range(STEP_COUNT)]
    schedule = wrap_torch_scheduler(name, arguments, PEAK_RATE, 0, lambda step: step // 2)
    assert schedule(STEP_COUNT - 1, STEP_COUNT) == expected[-1]  # the first call of a resumed run
    assert list_rates(schedule) == expected


@pytest.mark.parametrize("milestones", ["2,4", "[2,4]", "[2e0,4e0]"])
def test_scheduler_lists_are_accepted_in_every_notation(milestones):
    overrides = parse_assignments(["name=MultiStepLR", f"args.milestones={milestones}", "args.gamma=5e-1"])
    schedule = ScheduleConfig().apply_overrides(overrides).create_schedule(1, batch_size=1, sample_count=1)
    assert list_rates(schedule)[:5] == [1, 1, 0.5, 0.5, 0.25]


def test_rising_scheduler_below_the_floor_is_rejected():
    with pytest.raises(UserError, match=r"LinearLR starts at the rate 0\.333333, below schedule\.floor=0\.5"):
        wrap_torch_scheduler("LinearLR", {}, 1, 0.5, lambda step: step)


def test_wrapped_scheduler_stops_below_the_floor():
    schedule = wrap_torch_scheduler("ExponentialLR", {"gamma": 0.5}, 1, 0.3, lambda step: step)
    assert list_rates(schedule) == [1, 0.5] + [0.25] * (STEP_COUNT - 2)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("StepLR", {"gamma": 0.5}, r"schedule\.args do not fit StepLR: .*step_size"),
        ("OneCycleLR", {"max_lr": 1, "total_steps": 99}, r"schedule\.args\.cycle_momentum=false"),
        ("OneCycleLR", {"max_lr": 1, "total_steps": 5, "cycle_momentum": False}, "do not fit OneCycleLR"),
    ],
)
def test_invalid_scheduler_arguments_are_named(name, arguments, message):
    with pytest.raises(UserError, match=message):
        list_rates(wrap_torch_scheduler(name, arguments, PEAK_RATE, 0, lambda step: step))


@pytest.mark.parametrize("schedule_name", ["cosine", "one_cycle"])
@pytest.mark.parametrize("task_name", TASKS)
def test_every_task_accepts_adamw_with_a_warmup(task_name, schedule_name):
    recipe = import_module(f"segwright.train.recipes.{task_name}").RECIPES["demo"]
    config = recipe.apply_overrides({"optimizer.name": "adamw", "optimizer.lr": PEAK_RATE})
    if task_name == "esr":
        config = config.apply_overrides({"schedule.name": schedule_name, "schedule.warmup": 0.25})
        schedule = config.schedule.create_schedule(config.optimizer.lr, 4, 10)
    else:
        overrides = {"schedule": schedule_name, "warmup": 0.25, "extra_steps": 0, "lr_batch": None}
        schedule = create_schedule(config.optimizer.apply_overrides(overrides), 4, 10)
    assert type(create_optimizer(LinearModel(), config.optimizer)) is torch.optim.AdamW

    rates = list_rates(schedule)
    peak_step = rates.index(max(rates))
    assert peak_step in (9, 10)
    assert rates[peak_step] == pytest.approx(PEAK_RATE, rel=0.01)
    assert rates[:peak_step] == sorted(rates[:peak_step])
    assert rates[peak_step:] == sorted(rates[peak_step:], reverse=True)
    assert rates[0] < 0.1 * PEAK_RATE
    assert rates[-1] < 0.01 * PEAK_RATE
