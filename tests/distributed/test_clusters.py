"""Several machines, Slurm, and misconfigured launches."""

import json
import os
import signal
import sys

import psutil
import pytest
from accelerate.commands.config.config_args import load_config_from_file

from segwright.train.recipes.bevcar import RECIPES
from support.commands import (
    ACCELERATE_CONFIG_DIRECTORY,
    BIN_DIRECTORY,
    TOY_SCRIPT,
    assert_same_run,
    get_child_processes,
    read_metrics,
    read_outcome,
    run_expecting_error,
    run_process,
    start_process,
    wait_for_exit,
    wait_until,
)
from support.forked import find_free_port


def start_two_nodes(run_directory, **variables):
    command = [
        BIN_DIRECTORY / "accelerate",
        "launch",
        "--config_file",
        ACCELERATE_CONFIG_DIRECTORY / "several_nodes.yaml",
        "--num_processes",
        2,
    ]
    command += ["--mixed_precision", "no"]
    command += ["--main_process_ip", "127.0.0.1", "--main_process_port", find_free_port()]
    return [
        start_process(*command, "--machine_rank", rank, TOY_SCRIPT, "--out", run_directory, **variables)
        for rank in range(2)
    ]


@pytest.mark.exhaustive
def test_two_nodes_fail_together_and_then_equal_one_node(get_reference_run, tmp_path):
    for node in start_two_nodes(tmp_path, TOY_FAULTS=json.dumps({"raise": [5], "hang": [5]})):
        assert "injected into the last rank" in wait_for_exit(node, status=1, timeout=90).stderr
    for node in start_two_nodes(tmp_path):
        wait_for_exit(node)
    assert_same_run(tmp_path, get_reference_run(2))


@pytest.mark.parametrize("variables", [{"SLURM_STEP_NUM_TASKS": 4}, {"WORLD_SIZE": 2, "RANK": 0}], ids=str)
def test_uncoordinated_processes_exit_with_an_error(variables, tmp_path):
    assert "several copies were started" in run_expecting_error(
        sys.executable, TOY_SCRIPT, "--out", tmp_path, **variables
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("path", sorted(ACCELERATE_CONFIG_DIRECTORY.glob("*.yaml")), ids=lambda path: path.stem)
def test_accelerate_reads_each_configuration(path):
    config = load_config_from_file(str(path))
    assert (config.num_processes > 1) == (config.distributed_type.value == "MULTI_GPU")
    assert RECIPES["bevcar"].train.batch_size % config.num_processes == 0


@pytest.mark.parametrize(
    ("options", "thread_count", "uses_all_cores"),
    [
        pytest.param([], None, True, marks=pytest.mark.slow),
        pytest.param([], 1, False, marks=pytest.mark.exhaustive),
        pytest.param(["--num_cpu_threads_per_process", 1], None, False, marks=pytest.mark.exhaustive),
    ],
)
def test_launch_uses_all_cores_unless_a_thread_count_is_given(options, thread_count, uses_all_cores, tmp_path):
    result = run_process(
        BIN_DIRECTORY / "accelerate",
        "launch",
        *options,
        TOY_SCRIPT,
        "--out",
        tmp_path,
        "train.steps=1",
        OMP_NUM_THREADS=thread_count,
    )
    core_count = min(len(psutil.Process().cpu_affinity()), psutil.cpu_count(logical=False))
    assert f" {core_count if uses_all_cores else 1} threads a process" in result.stderr


@pytest.fixture
def submit_job(tmp_path):
    """A function that starts slurm.sh, with stubs for `srun` (one task a node, all on this machine) and `scontrol`."""
    stubs = {
        "srun": "shift; export SLURM_STEP_NUM_TASKS=$SLURM_JOB_NUM_NODES\n"
        'for ((n = 1; n < SLURM_JOB_NUM_NODES; n++)); do SLURM_NODEID=$n SLURM_PROCID=$n "$@" & done\n'
        'SLURM_NODEID=0 "$@"; status=$?; wait; exit $status',
        "scontrol": f'if [[ $1 == show ]]; then echo 127.0.0.1; else echo "$@" >> "{tmp_path}/requeued"; fi',
    }
    for name, source in stubs.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{source}\n")
        (tmp_path / name).chmod(0o755)

    def start_job(node_count=1, **faults):
        slurm_variables = {"SLURM_JOB_ID": 4217, "SLURM_JOB_NUM_NODES": node_count, "SLURM_JOB_NODELIST": "here"}
        path = os.pathsep.join([str(tmp_path), str(BIN_DIRECTORY), os.environ["PATH"]])
        return start_process(
            "bash",
            ACCELERATE_CONFIG_DIRECTORY / "slurm.sh",
            tmp_path / "a run",
            TOY_SCRIPT,
            PATH=path,
            TOY_FAULTS=json.dumps(faults),
            **slurm_variables,
        )

    return start_job


@pytest.mark.parametrize(
    "node_count", [pytest.param(1, marks=pytest.mark.exhaustive), pytest.param(2, marks=pytest.mark.exhaustive)]
)
def test_slurm_requeues_after_a_time_limit_and_not_after_success(node_count, submit_job, get_reference_run, tmp_path):
    run_directory = tmp_path / "a run"
    job = submit_job(node_count, step_seconds=0.4)
    wait_until(lambda: read_metrics(run_directory), job)
    job.send_signal(signal.SIGUSR1)
    wait_for_exit(job)
    assert read_outcome(run_directory)["outcome"] == "stopped"
    assert (tmp_path / "requeued").read_text() == "requeue 4217\n"
    wait_for_exit(submit_job(node_count))
    assert (tmp_path / "requeued").read_text() == "requeue 4217\n"
    assert_same_run(run_directory, get_reference_run(node_count))


@pytest.mark.exhaustive
def test_slurm_does_not_requeue_a_failure_even_near_the_limit(submit_job, tmp_path):
    outcome_path = tmp_path / "a run/outcome.json"
    outcome_path.parent.mkdir()
    outcome_path.write_text('{"outcome": "stopped", "step": 3, "reason": "the stop file"}')
    job = submit_job(**{"raise": [1]})
    wait_until(lambda: not outcome_path.exists() and len(get_child_processes(job)) > 1, job)
    job.send_signal(signal.SIGUSR1)
    wait_for_exit(job, status=1)
    assert not (tmp_path / "requeued").exists()
