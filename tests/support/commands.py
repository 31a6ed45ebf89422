"""Run the commands as real processes, and read their output files."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from segwright.evaluate.app import app
from support.forked import ForkedProcess

ROOT = Path(__file__).parents[2]
BIN_DIRECTORY = Path(sys.executable).parent
TOY_SCRIPT = ROOT / "tests" / "support" / "toy_task.py"
ACCELERATE_CONFIG_DIRECTORY = ROOT / "accelerate_configs"
# Environment variables that no library reads on import, so that a forked process can be given them
RUNTIME_VARIABLES = ("TOY_FAULTS", "ACCELERATE_", "SLURM_", "WORLD_SIZE", "RANK", "SEGWRIGHT_", "XDG_CACHE_HOME")


class ForkedRanks(NamedTuple):
    """Replaces `python` in a command line: the ranks are real processes, but no launcher starts them."""

    count: int


def build_environment(**variables):
    """Return an environment with one thread and no GPU, so that results are bit-identical. None removes a variable."""
    defaults = {
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "PATH": f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}",
    }
    return {name: str(value) for name, value in (os.environ | defaults | variables).items() if value is not None}


def build_launch_command(process_count, *options):
    """Return the start of an `accelerate launch` command line; for 0, plain Python, which starts faster."""
    if process_count == 0:
        return [sys.executable]
    config_path = ACCELERATE_CONFIG_DIRECTORY / ("cpu.yaml" if process_count == 1 else "two_cpu_processes.yaml")
    return [
        BIN_DIRECTORY / "accelerate",
        "launch",
        "--config_file",
        config_path,
        "--num_processes",
        process_count,
        *options,
    ]


def start_process(program, *arguments, cwd=ROOT, **variables):
    """Start a command. Python commands are forked, unless they depend on how their imports are done."""
    rank_count = program.count if isinstance(program, ForkedRanks) else 1
    if isinstance(program, ForkedRanks):
        program = sys.executable
    if program == BIN_DIRECTORY / "segwright":
        program = sys.executable
        arguments = "-m", "segwright", *arguments
    command = [str(argument) for argument in (program, *arguments)]
    if program == sys.executable and _can_fork(command, cwd, variables):
        return ForkedProcess(command, cwd, build_environment(**variables), rank_count)
    assert rank_count == 1, f"{command} cannot be forked"
    return start_unforked_process(*command, cwd=cwd, **variables)


def _can_fork(command, cwd, variables):
    is_script_or_module = command[1].endswith(".py") or (command[1] == "-m" and command[2].startswith("segwright"))
    has_other_package = Path(cwd, "segwright").exists()
    has_only_runtime_variables = all(name.startswith(RUNTIME_VARIABLES) for name in variables)
    return is_script_or_module and has_only_runtime_variables and not has_other_package


def start_unforked_process(*arguments, cwd=ROOT, **variables):
    """Start a command in a new session, and return its `Popen`."""
    return subprocess.Popen(
        list(map(str, arguments)),
        cwd=cwd,
        env=build_environment(**variables),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def wait_for_exit(process, status=0, timeout=600):
    """Wait for `process`, check its exit status unless `status` is None, and return a `CompletedProcess`."""
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        kill_process_tree(process)
        raise
    assert status in (None, process.returncode), f"status {process.returncode}\n{stdout}\n{stderr}"
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run_process(*arguments, status=0, cwd=ROOT, **variables):
    """Run a command with the environment `variables`, check its exit status, and return a `CompletedProcess`."""
    return wait_for_exit(start_process(*arguments, cwd=cwd, **variables), status)


def run_expecting_error(*arguments, **variables):
    """Run a command that must exit with status 2, and return its only error message."""
    result = run_process(*arguments, status=2, **variables)
    assert "Traceback" not in result.stderr
    (message,) = [line for line in result.stderr.splitlines() if line.startswith("error: ")]
    return message


def invoke_cli(*arguments, status=0):
    """Run the `segwright` command in this process, which saves the imports, and return all that it printed."""
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == status, result.output
    assert "Traceback" not in result.output
    return result.output


def run_evaluate_command(task_name, weights, data_root, *options):
    """Run `segwright evaluate --json`, and return the contents of that file."""
    result_path = Path(weights).parent / "result.json"
    invoke_cli("evaluate", task_name, weights, data_root, "--json", result_path, *options)
    return json.loads(result_path.read_text())


def get_child_processes(process):
    """Return all descendants of `process`."""
    return psutil.Process(process.pid).children(recursive=True)


def kill_process_tree(process):
    """Kill `process` and all its descendants."""
    with suppress(psutil.NoSuchProcess):
        for child in [*get_child_processes(process), psutil.Process(process.pid)]:
            with suppress(psutil.NoSuchProcess):
                child.kill()


def wait_until(condition, process=None, timeout=120):
    """Poll `condition`. Fail after `timeout` seconds, or as soon as `process` exits."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} s"
        assert process is None or process.poll() is None, process.communicate()[1]
        time.sleep(0.01)


def read_metrics(run_directory):
    """Return the complete rows of metrics.jsonl, without the `speed/*` values."""
    path = Path(run_directory, "metrics.jsonl")
    if not path.exists():
        return []
    records = []
    for line in path.read_text().split("\n")[:-1]:
        records.append({name: value for name, value in json.loads(line).items() if not name.startswith("speed/")})
    return records


def read_outcome(run_directory):
    """Return the contents of outcome.json."""
    return json.loads(Path(run_directory, "outcome.json").read_text())


def assert_same_run(actual_directory, expected_directory):
    """Assert that two runs have bit-identical metrics and weights."""
    assert read_metrics(actual_directory) == read_metrics(expected_directory)
    for name in ("last.safetensors", "best.safetensors"):
        actual = load_file(Path(actual_directory, name))
        torch.testing.assert_close(actual, load_file(Path(expected_directory, name)), rtol=0, atol=0)
