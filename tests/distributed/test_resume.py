"""Resuming a run, changing its settings, and starting another from its checkpoint."""

import json
import shutil
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from segwright.train.engine.config import RunConfig, TrainConfig
from segwright.train.engine.optim import compute_one_cycle_rate
from segwright.train.engine.sampler import get_sample_keys
from segwright.train.engine.tracking import MetricLogger
from support.commands import (
    TOY_SCRIPT,
    ForkedRanks,
    assert_same_run,
    build_launch_command,
    read_metrics,
    run_expecting_error,
    run_process,
)

TOY_COMMAND = sys.executable, TOY_SCRIPT


def read_column(run_directory, name):
    return {row["step"]: row[name] for row in read_metrics(run_directory) if name in row}


@pytest.mark.parametrize("rank_count", [1, 3])
def test_killed_run_resumes_exactly(rank_count, get_reference_run, tmp_path):
    command = ForkedRanks(rank_count), TOY_SCRIPT, "--out", tmp_path
    assert run_process(*command, status=None, TOY_FAULTS=json.dumps({"kill": [12]})).returncode != 0
    assert max(read_column(tmp_path, "train/loss")) == 10  # a row later than the checkpoint
    assert "Resuming at step 9" in run_process(*command, "train.workers=2", "--data", tmp_path / "moved data").stderr
    assert_same_run(tmp_path, get_reference_run(rank_count))
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == [2, 4, 6, 8, 10, 12]


def test_restart_within_a_second_keeps_the_tensorboard_events(tmp_path, monkeypatch):
    monkeypatch.setattr("time.time", lambda: 1.8e9)
    for step in range(3):
        logger = MetricLogger(tmp_path, RunConfig(), step, 1000)
        logger.write_row(step + 1, {"loss": 1})
        logger.close()
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == [1, 2, 3]


def test_another_process_count_continues_with_the_same_samples(get_reference_run, tmp_path):
    run_process(*TOY_COMMAND, "--out", tmp_path, status=-9, TOY_FAULTS=json.dumps({"kill": [5]}))
    assert "process count was 1 and is now 2" in run_process(ForkedRanks(2), TOY_SCRIPT, "--out", tmp_path).stderr
    assert read_column(tmp_path, "train/labeled") == read_column(get_reference_run(1), "train/labeled")
    assert read_column(tmp_path, "val/points") == {4: 80, 8: 80, 12: 80}
    for name in ("train/input_sum", "train/loss"):
        assert read_column(tmp_path, name) == pytest.approx(read_column(get_reference_run(1), name), rel=1e-4)


def test_gradient_accumulation_equals_more_ranks(tmp_path):
    overrides = "train.steps=1", "train.batch_size=4", "train.freeze_batch_norm=true"
    moments = []
    for rank_count in (1, 2):
        run_directory = tmp_path / str(rank_count)
        # The recipe determines the accumulation steps, and this variable must not override them.
        run_process(
            ForkedRanks(rank_count),
            TOY_SCRIPT,
            "--out",
            run_directory,
            *overrides,
            ACCELERATE_GRADIENT_ACCUMULATION_STEPS=5,
        )
        tensors = load_file(run_directory / "checkpoints/step-000000001.safetensors")
        # After one step, AdamW's first moment is a tenth of the gradient.
        moments.append({name: tensor for name, tensor in tensors.items() if name.endswith("/exp_avg")})
        assert not tensors["0.1.running_mean"].any()
    assert all(moment.any() for moment in moments[0].values())
    torch.testing.assert_close(*moments, atol=1e-8, rtol=1e-5)


@given(
    sample_count=st.integers(1, 30),
    micro_batch=st.integers(1, 4),
    micro_batch_count=st.integers(1, 4),
    seed=st.integers(0, 9),
)
def test_each_epoch_has_every_sample_once(sample_count, micro_batch, micro_batch_count, seed):
    config = TrainConfig(batch_size=micro_batch * micro_batch_count, micro_batch=micro_batch, seed=seed)
    keys = []
    for step in range(2 * sample_count):
        for micro_batch_index in range(micro_batch_count):
            keys += get_sample_keys(config, sample_count, step, micro_batch_index)
    indices, augmentation_seeds = zip(*keys, strict=True)
    first_epoch = indices[:sample_count]
    second_epoch = indices[sample_count : 2 * sample_count]
    assert sorted(first_epoch) == sorted(second_epoch) == list(range(sample_count))
    assert first_epoch != second_epoch or sample_count < 8
    assert len(set(augmentation_seeds)) == len(keys)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("lr=0.5", "lr was 0.02 and is now 0.5"),
        ("data.samples=23", "the training data was 22 samples"),
        ("train.steps=11", "can only grow"),
    ],
)
def test_incompatible_override_is_an_error_and_changes_no_file(override, message, get_reference_run):
    def read_files():
        return {path: path.read_bytes() for path in get_reference_run(1).rglob("*") if path.is_file()}

    before = read_files()
    assert message in run_expecting_error(*TOY_COMMAND, "--out", get_reference_run(1), override)
    assert read_files() == before


def test_extended_run_reports_its_new_learning_rate(get_reference_run, tmp_path):
    run_directory = shutil.copytree(get_reference_run(1), tmp_path / "run")
    result = run_process(*TOY_COMMAND, "--out", run_directory, "train.epochs=11")
    assert "grows from 12 to 21 steps" in result.stderr
    assert f"next learning rate is {compute_one_cycle_rate(12, 21, 0.02, 0.3):.3g}" in result.stderr
    assert read_metrics(run_directory)[: len(read_metrics(get_reference_run(1)))] == read_metrics(get_reference_run(1))
    assert read_column(run_directory, "train/lr")[14] == compute_one_cycle_rate(13, 21, 0.02, 0.3)


@pytest.fixture
def init_override(get_reference_run):
    """Sets `train.init` to the reference run's checkpoint at step 9 of 12."""
    return f"train.init={get_reference_run(1) / 'checkpoints/step-000000009.safetensors'}"


def test_restoring_everything_continues_the_run(init_override, get_reference_run, tmp_path):
    run_process(*TOY_COMMAND, "--out", tmp_path, init_override, "train.restore=optimizer,schedule,step")
    expected = load_file(get_reference_run(1) / "last.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "last.safetensors"), expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("restore", "first_step", "schedule_position", "optimizer_steps"),
    [("optimizer", 1, (0, 12), 21), ("schedule", 1, (9, 21), 12), ("step", 10, (0, 3), 3)],
)
def test_restoring_one_component(restore, first_step, schedule_position, optimizer_steps, init_override, tmp_path):
    run_process(*TOY_COMMAND, "--out", tmp_path, init_override, f"train.restore={restore}", "train.log_every=1")
    assert min(read_column(tmp_path, "train/lr").items()) == (
        first_step,
        compute_one_cycle_rate(*schedule_position, 0.02, 0.3),
    )
    assert load_file(tmp_path / "checkpoints/step-000000012.safetensors")["optimizer/2.bias/step"] == optimizer_steps


@pytest.mark.exhaustive
def test_compiled_run_continues_uncompiled(get_reference_run, tmp_path):
    command = TOY_SCRIPT, "--out", tmp_path
    run_process(
        *build_launch_command(1, "--dynamo_backend", "inductor"),
        *command,
        status=None,
        TOY_FAULTS=json.dumps({"kill": [5]}),
    )
    assert "Resuming at step 4" in run_process(sys.executable, *command).stderr
    assert (
        load_file(tmp_path / "last.safetensors").keys() == load_file(get_reference_run(1) / "last.safetensors").keys()
    )


@pytest.mark.slow
def test_wandb_keeps_one_run_id_across_restarts(tmp_path):
    command = *TOY_COMMAND, "--out", tmp_path, "train.trackers={wandb: {mode: offline, project: toys}}"
    wandb_directories = {f"WANDB_{name}_DIR": tmp_path / name for name in ("CACHE", "CONFIG", "DATA")}
    for steps in (4, 8):
        run_process(*command, f"train.steps={steps}", WANDB_ERROR_REPORTING="false", **wandb_directories)
    files = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert [path.name for path in files] == [f"run-{(tmp_path / 'run_id').read_text()}.wandb"] * 2
    assert all(b"train/loss" in path.read_bytes() and b"toys" in path.read_bytes() for path in files)


def test_tracker_that_is_not_installed_is_an_error(tmp_path):
    assert "pip install swanlab" in run_expecting_error(*TOY_COMMAND, "--out", tmp_path, "train.trackers=swanlab")
