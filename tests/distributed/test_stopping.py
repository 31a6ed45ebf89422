"""Stop requests, and the end of a launcher."""

import json
import os
import shlex
import signal
import sys
from contextlib import suppress

import psutil
import pytest

from segwright.common.launcher import has_ended
from support.commands import (
    TOY_SCRIPT,
    ForkedRanks,
    assert_same_run,
    build_launch_command,
    get_child_processes,
    read_metrics,
    read_outcome,
    run_process,
    start_process,
    wait_for_exit,
    wait_until,
)

SLOW_STEP_FAULTS = json.dumps({"step_seconds": 0.3})


@pytest.mark.parametrize(
    ("rank_count", "signal_number", "receivers"),
    [
        pytest.param(2, signal.SIGTERM, "all", marks=pytest.mark.slow),
        pytest.param(1, signal.SIGINT, "all", marks=pytest.mark.exhaustive),
        pytest.param(2, signal.SIGTERM, "launcher", marks=pytest.mark.exhaustive),
        pytest.param(1, signal.SIGTERM, "launcher", marks=pytest.mark.exhaustive),
        pytest.param(2, signal.SIGINT, "launcher", marks=pytest.mark.exhaustive),
        pytest.param(3, signal.SIGTERM, "one rank", marks=pytest.mark.exhaustive),
    ],
)
def test_signal_saves_and_prints_the_command_that_continues(
    rank_count, signal_number, receivers, get_reference_run, tmp_path
):
    run_directory = tmp_path / "a run"
    process = start_process(
        *build_launch_command(rank_count),
        TOY_SCRIPT,
        "--out",
        run_directory,
        "train.workers=1",
        "train.save_every=0",
        TOY_FAULTS=SLOW_STEP_FAULTS,
    )
    wait_until(lambda: read_metrics(run_directory), process)
    rank_pids = [child.pid for child in get_child_processes(process) if child.ppid() == process.pid]
    all_pids = [process.pid, *(child.pid for child in get_child_processes(process))]
    for pid in {"launcher": [process.pid], "one rank": rank_pids[-1:], "all": all_pids}[receivers]:
        os.kill(pid, signal_number)
    lines = wait_for_exit(process, status=None, timeout=25).stderr.splitlines()
    assert read_outcome(run_directory)["outcome"] == "stopped"
    (line_index,) = [index for index, line in enumerate(lines) if line.endswith("To continue, run:")]
    assert (
        f"Resuming at step {read_outcome(run_directory)['step']}"
        in run_process(*shlex.split(lines[line_index + 1])).stderr
    )
    assert_same_run(run_directory, get_reference_run(rank_count))


@pytest.mark.parametrize("rank_count", [1, 2])
def test_loader_workers_survive_a_signal_to_every_process(rank_count, get_reference_run, tmp_path):
    """The forked processes have Python's "forkserver" as their default start method, as Python 3.14 does."""
    arguments = ForkedRanks(rank_count), TOY_SCRIPT, "--out", tmp_path, "train.workers=1", "train.save_every=0"
    process = start_process(*arguments, TOY_FAULTS=SLOW_STEP_FAULTS)
    wait_until(lambda: read_metrics(tmp_path), process)
    descendants = get_child_processes(process)
    assert len(descendants) == {1: 1, 2: 4}[rank_count]  # ranks and workers, and no server between them
    for child in [process, *descendants] if rank_count == 1 else descendants:
        child.send_signal(signal.SIGTERM)
    wait_for_exit(process)
    assert read_outcome(tmp_path)["outcome"] == "stopped"
    run_process(*arguments)
    assert_same_run(tmp_path, get_reference_run(rank_count))


@pytest.mark.parametrize("step", [4, 12])
def test_stop_during_validation_repeats_it_later(step, get_reference_run, tmp_path):
    command = ForkedRanks(2), TOY_SCRIPT, "--out", tmp_path
    run_process(*command, TOY_FAULTS=json.dumps({"signal_in_validation": [step]}))
    assert read_outcome(tmp_path) == {"outcome": "stopped", "step": step, "reason": "SIGTERM"}
    assert "val/correct" not in read_metrics(tmp_path)[-1]
    run_process(*command)
    assert_same_run(tmp_path, get_reference_run(2))


def test_run_advances_with_a_time_limit_shorter_than_validation(get_reference_run, tmp_path):
    command = sys.executable, TOY_SCRIPT, "--out", tmp_path, "train.max_minutes=1e-6"
    run_process(*command, TOY_FAULTS=json.dumps({"slow": ["val-0"], "seconds": 0.6}))
    assert read_outcome(tmp_path)["reason"] == "train.max_minutes"
    first_stop_step = read_outcome(tmp_path)["step"]
    run_process(*command, TOY_FAULTS=json.dumps({"slow": ["val-0"], "seconds": 0.6}))
    assert read_outcome(tmp_path)["step"] > first_stop_step
    run_process(*command[:-1])
    assert_same_run(tmp_path, get_reference_run(1))


@pytest.mark.parametrize(
    "rank_count", [pytest.param(1, marks=pytest.mark.exhaustive), pytest.param(2, marks=pytest.mark.exhaustive)]
)
def test_no_rank_outlives_its_launcher(rank_count, tmp_path):
    process = start_process(
        *build_launch_command(rank_count),
        TOY_SCRIPT,
        "--out",
        tmp_path,
        "train.workers=1",
        TOY_FAULTS=json.dumps({"hang": [3]}),
    )
    wait_until(lambda: read_metrics(tmp_path), process)
    descendants = get_child_processes(process)
    assert len(descendants) == 2 * rank_count
    process.kill()
    wait_until(lambda: all(map(has_ended, descendants)), timeout=20)
    wait_for_exit(process, status=-9)


@pytest.mark.slow
def test_rank_whose_launcher_died_while_it_started_does_not_train(tmp_path):
    def has_started_rank():
        with suppress(psutil.NoSuchProcess):  # the launcher's imports start short-lived processes too
            return any(str(TOY_SCRIPT) in child.cmdline()[:2] for child in get_child_processes(process))

    process = start_process(*build_launch_command(1), TOY_SCRIPT, "--out", tmp_path)
    wait_until(has_started_rank, process)
    process.kill()
    wait_for_exit(process, status=-9, timeout=60)
    assert not read_metrics(tmp_path)


@pytest.mark.exhaustive
def test_last_checkpoint_resumes_after_the_grace_period_expires(get_reference_run, tmp_path):
    process = start_process(
        *build_launch_command(1), TOY_SCRIPT, "--out", tmp_path, TOY_FAULTS=json.dumps({"hang": [5]})
    )
    wait_until(lambda: len(read_metrics(tmp_path)) == 3, process)
    process.terminate()
    wait_for_exit(process, status=143, timeout=60)
    run_process(sys.executable, TOY_SCRIPT, "--out", tmp_path)
    assert_same_run(tmp_path, get_reference_run(1))
