"""Non-finite values, unreadable samples and failing ranks."""

import json
import sys

import pytest
import torch
from safetensors.torch import load_file

from support.commands import (
    TOY_SCRIPT,
    ForkedRanks,
    read_metrics,
    read_outcome,
    run_expecting_error,
    run_process,
    start_process,
    wait_for_exit,
)

EVERY_STEP_OVERRIDES = "train.save_every=1", "train.keep=99", "train.log_every=1"


def load_step_tensors(run_directory, step):
    return load_file(run_directory / f"checkpoints/step-{step:09d}.safetensors")


def list_skipped_steps(run_directory):
    return [row["step"] for row in read_metrics(run_directory) if row.get("train/skipped_steps")]


def test_non_finite_step_changes_nothing_on_any_rank(tmp_path):
    faults = {"nan": ["train-7"], "infinite_gradient": [2], "unlabeled": ["train-1", "train-2", "train-3"]}
    overrides = "train.batch_size=2", "train.micro_batch=1", "train.steps=22", *EVERY_STEP_OVERRIDES
    result = run_process(ForkedRanks(2), TOY_SCRIPT, "--out", tmp_path, *overrides, TOY_FAULTS=json.dumps(faults))
    assert "step 2 is skipped: the gradient is not finite" in result.stderr
    assert result.stderr.count("the loss is not finite on samples train-7.") == 2
    assert len(list_skipped_steps(tmp_path)) == 3
    for step in range(2, 23):
        before = load_step_tensors(tmp_path, step - 1)
        after = load_step_tensors(tmp_path, step)
        assert all(torch.equal(before[name], after[name]) for name in after) == (step in list_skipped_steps(tmp_path))
        assert all(tensor.isfinite().all() for tensor in after.values())


def test_non_finite_validation_on_one_rank_saves_the_run(tmp_path):
    arguments = ForkedRanks(2), TOY_SCRIPT, "--out", tmp_path, "train.save_every=0"
    result = run_process(*arguments, status=1, TOY_FAULTS=json.dumps({"nan": ["val-1"]}))
    assert result.stderr.count("error: val-1: The model's outputs are not finite") == 1
    assert "Resuming at step 4" in run_process(*arguments).stderr


def test_consecutive_skips_end_the_run_with_the_sample_names(tmp_path):
    overrides = "data.samples=12", "train.micro_batch=1", "train.max_skips=3"
    message = run_expecting_error(
        sys.executable, TOY_SCRIPT, "--out", tmp_path, *overrides, TOY_FAULTS=json.dumps({"nan": ["train-5"]})
    )
    assert "3 consecutive steps" in message
    assert "not finite on samples train-5." in message


def test_loss_scale_search_ignores_max_skips_and_resumes(tmp_path):
    faults = {"loss_scale": 2.0**28}
    command = sys.executable, TOY_SCRIPT, "train.max_skips=2", *EVERY_STEP_OVERRIDES, "--out"
    run_process(*command, tmp_path / "reference", TOY_FAULTS=json.dumps(faults))
    assert list_skipped_steps(tmp_path / "reference")[:4] == [1, 2, 3, 4]
    assert 12 not in list_skipped_steps(tmp_path / "reference")
    run_process(*command, tmp_path / "resumed", status=-9, TOY_FAULTS=json.dumps(faults | {"kill": [3]}))
    run_process(*command, tmp_path / "resumed", TOY_FAULTS=json.dumps(faults))
    assert read_metrics(tmp_path / "resumed") == read_metrics(tmp_path / "reference")


def test_error_on_one_rank_ends_all_with_that_error(tmp_path):
    process = start_process(
        ForkedRanks(2), TOY_SCRIPT, "--out", tmp_path, TOY_FAULTS=json.dumps({"raise": [3], "hang": [3]})
    )
    result = wait_for_exit(process, status=1, timeout=60)
    assert result.stderr.count("ZeroDivisionError: injected into the last rank") == 1
    assert not (tmp_path / "outcome.json").exists()


@pytest.mark.parametrize("sample_name", ["train-4", "val-3"])
def test_unreadable_sample_in_a_worker_gives_one_message(sample_name, tmp_path):
    faults = json.dumps({"unreadable": [sample_name]})
    message = run_expecting_error(sys.executable, TOY_SCRIPT, "--out", tmp_path, "train.workers=2", TOY_FAULTS=faults)
    assert message == f"error: {sample_name}: cannot be read."


def test_user_error_on_all_ranks_gives_one_message(tmp_path):
    result = run_process(ForkedRanks(2), TOY_SCRIPT, "--out", tmp_path, "train.batch_size=6", status=1)
    assert result.stderr.count("2 processes cannot share evenly") == 1


@pytest.mark.exhaustive
def test_ranks_may_finish_validation_far_apart(tmp_path):
    """The process group's timeout is too long to wait for, so the test reads it and delays one rank briefly."""
    faults = json.dumps({"slow": ["val-1"], "seconds": 8, "report_timeout": True})
    result = run_process(
        ForkedRanks(3), TOY_SCRIPT, "--out", tmp_path, "train.steps=2", "data.val_samples=2", TOY_FAULTS=faults
    )
    assert "timeout 12:00:00" in result.stdout
    assert read_metrics(tmp_path)[-1]["val/points"] == 32
    assert read_outcome(tmp_path)["outcome"] == "finished"


def test_fp16_on_a_cpu_is_an_error(tmp_path):
    assert "fp16 needs a GPU" in run_expecting_error(
        sys.executable, TOY_SCRIPT, "--out", tmp_path, ACCELERATE_MIXED_PRECISION="fp16"
    )
