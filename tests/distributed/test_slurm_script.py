"""The resources that slurm.sh requests and the ranks that it starts. Shell stubs replace Slurm and Accelerate."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from segwright.train.engine.config import TrainConfig

SCRIPT = Path(__file__).parents[2] / "accelerate_configs/slurm.sh"
STUBS = {
    # STEP_GPU_COUNTS has the number of GPUs that a job step gets on each node.
    "srun": """
        while [[ $1 == --* ]]; do shift; done
        index=0
        for count in $STEP_GPU_COUNTS; do
            SLURM_NODEID=$((index++)) SLURM_GPUS_ON_NODE=$count "$@" || exit
        done""",
    "scontrol": "echo 127.0.0.1",
    "accelerate": 'echo "$@"',
}


def run_job(directory, step_gpu_counts, variables):
    for name, source in STUBS.items():
        (directory / name).write_text(f"#!/usr/bin/env bash\n{source}\n")
        (directory / name).chmod(0o755)
    environment = {
        "PATH": f"{directory}{os.pathsep}{os.environ['PATH']}",
        "STEP_GPU_COUNTS": " ".join(map(str, step_gpu_counts)),
        "SLURM_JOB_ID": "4217",
        "SLURM_JOB_NODELIST": "nodes",
        "SLURM_JOB_NUM_NODES": str(len(step_gpu_counts)),
    } | {f"SLURM_{name}": str(value) for name, value in variables.items()}
    command = ["bash", SCRIPT, directory / "run", "train.py"]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    ("step_gpu_counts", "variables", "expected_rank_count"),
    [
        pytest.param([4, 4], {"GPUS_PER_NODE": 4, "GPUS_ON_NODE": 4}, 8, id="per-node"),
        pytest.param([4, 4], {"GPUS_PER_NODE": 4, "GPUS_ON_NODE": 8}, 8, id="per-node-exclusive"),
        pytest.param([4, 4], {"GPUS_PER_NODE": "a100:4", "GPUS_ON_NODE": 8}, 8, id="typed"),
        pytest.param([4], {"GPUS_PER_NODE": "a100:3,v100:1", "GPUS_ON_NODE": 8}, 4, id="two-types"),
        pytest.param([1], {"GPUS_PER_NODE": 1, "GPUS_ON_NODE": 8}, 1, id="one-gpu"),
        pytest.param([2, 2, 2], {"GPUS_ON_NODE": 2}, 6, id="gres"),
        pytest.param([2, 2], {"GPUS_ON_NODE": 8}, 4, id="gres-exclusive"),
        pytest.param([3, 3], {"GPUS": "a100:6", "GPUS_ON_NODE": 3}, 6, id="total"),
        pytest.param([8, 8], {"GPUS": 6, "GPUS_ON_NODE": 8}, 6, id="total-exclusive"),
        pytest.param([0], {}, 1, id="no-gpu"),
    ],
)
def test_rank_count_equals_the_requested_gpu_count(step_gpu_counts, variables, expected_rank_count, tmp_path):
    result = run_job(tmp_path, step_gpu_counts, variables)
    assert (result.returncode, result.stderr) == (0, "")
    node_count = len(step_gpu_counts)
    launches = re.findall(r"--machine_rank (\d+) --num_machines (\d+) --num_processes (\d+) ", result.stdout)
    assert launches == [(str(index), str(node_count), str(expected_rank_count)) for index in range(node_count)]
    assert ("several_nodes.yaml" in result.stdout) == (expected_rank_count > 1)


@pytest.mark.parametrize(("step_gpu_counts", "total"), [([6, 2], 8), ([8, 8], 7)])
def test_unevenly_distributed_gpus_are_rejected(step_gpu_counts, total, tmp_path):
    result = run_job(tmp_path, step_gpu_counts, {"GPUS": total, "GPUS_ON_NODE": step_gpu_counts[0]})
    assert (result.returncode, result.stdout) == (2, "")
    assert f"for {total} ranks. Submit the job with --gpus-per-node" in result.stderr


def test_job_requests_cpus_and_memory_for_each_gpu():
    directives = dict(re.findall(r"^#SBATCH --([\w-]+)=?(.*)", SCRIPT.read_text(), re.MULTILINE))
    assert "exclusive" not in directives
    assert int(directives["cpus-per-gpu"]) > TrainConfig.model_fields["workers"].default
    assert int(directives["mem-per-gpu"].removesuffix("G")) >= 16
