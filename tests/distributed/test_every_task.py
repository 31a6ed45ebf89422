"""For each task: resuming is exact, and scores depend neither on the rank count nor on the batch size."""

import json
import os
import shutil
import signal
import tempfile
from pathlib import Path

import numpy as np
import pytest

from support.commands import (
    ForkedRanks,
    assert_same_run,
    build_launch_command,
    get_child_processes,
    invoke_cli,
    read_metrics,
    run_process,
    start_process,
    wait_for_exit,
    wait_until,
)
from support.tasks import TASK_CASES, get_train_arguments


@pytest.mark.parametrize(
    ("rank_count", "batch_size"),  # each rank accumulates gradients
    [(1, 3), pytest.param(2, 4, marks=pytest.mark.exhaustive), pytest.param(3, 6, marks=pytest.mark.exhaustive)],
)
@pytest.mark.slow
def test_killed_run_resumes_exactly(task, rank_count, batch_size, tmp_path):
    def build_command(run_directory, worker_count):
        overrides = f"train.batch_size={batch_size}", f"train.workers={worker_count}"
        return ForkedRanks(rank_count), *get_train_arguments(task, run_directory, *overrides)

    reference = tmp_path / "reference"
    resumed = tmp_path / "resumed"
    run_process(*build_command(reference, worker_count=0))
    process = start_process(*build_command(resumed, worker_count=0))
    wait_until(lambda: read_metrics(resumed), process)  # step 3: after a checkpoint, and inside an epoch
    os.kill(get_child_processes(process)[-1].pid if rank_count > 1 else process.pid, signal.SIGKILL)
    assert wait_for_exit(process, status=None).returncode != 0
    assert "Resuming at step" in run_process(*build_command(resumed, worker_count=2)).stderr
    assert_same_run(resumed, reference)


def evaluate_task(task_name, weights, data_root, *options, launch_command=None):
    """Return all that `evaluate --out` writes. Without `launch_command`, it runs in this process."""
    with tempfile.TemporaryDirectory() as directory:
        overrides = TASK_CASES[task_name].evaluate_settings
        arguments = "evaluate", task_name, weights, data_root, "--out", directory, *options, *overrides
        if launch_command:
            run_process(*launch_command, "-m", "segwright", *arguments)
        else:
            invoke_cli(*arguments)
        result = json.loads(Path(directory, "result.json").read_text())
        with np.load(Path(directory, "samples.npz")) as arrays:
            result["sample_counts"] = {name: array.tolist() for name, array in arrays.items()}
        result["report_hash"] = hash(Path(directory, "report.html").read_text())
    return result


@pytest.mark.slow
def test_counts_depend_neither_on_the_rank_count_nor_on_the_batch_size(task, trained_run_directory):
    task_name, data_root = task
    expected = evaluate_task(task_name, trained_run_directory, data_root)
    assert evaluate_task(task_name, trained_run_directory, data_root, launch_command=[ForkedRanks(2)]) == expected

    batched = evaluate_task(task_name, trained_run_directory, data_root, "eval.batch_size=4")
    if task_name == "esr":  # its scores are means of floats, and its counts are only the numbers of windows
        assert batched["counts"] == expected["counts"]
        assert {"l1", "psnr", "ssim", "chamfer"} <= expected["scores"].keys()
        assert batched["scores"] == pytest.approx(expected["scores"], rel=1e-5)
    else:
        keys = [key for key, counts in expected["counts"].items() if isinstance(counts, list) and key != "classes"]
        assert keys
        tolerance = 1e-4 * expected["samples"] * TASK_CASES[task_name].labels_per_sample
        for key in keys:
            assert np.abs(np.subtract(batched["counts"][key], expected["counts"][key])).max() <= tolerance, key


@pytest.mark.slow
@pytest.mark.parametrize("task", ["imagenet_s"], indirect=True)
def test_evaluate_under_accelerate_launch_equals_one_process(task, trained_run_directory):
    task_name, data_root = task
    actual = evaluate_task(task_name, trained_run_directory, data_root, launch_command=build_launch_command(2))
    assert actual == evaluate_task(task_name, trained_run_directory, data_root)


@pytest.mark.exhaustive
def test_rank_without_samples_does_not_change_the_counts(task, trained_run_directory, tmp_path):
    task_name, data_root = task
    small_root = shutil.copytree(data_root, tmp_path / "data")
    TASK_CASES[task_name].reduce_to_two_samples(small_root)
    arguments = task_name, trained_run_directory, small_root, *TASK_CASES[task_name].two_sample_arguments
    expected = evaluate_task(*arguments)
    assert expected["samples"] == 2
    assert evaluate_task(*arguments, launch_command=[ForkedRanks(3)]) == expected
