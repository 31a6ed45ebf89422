"""Test and time every task on a GPU at its published size, and print Markdown tables.

    python benchmarks/gpu.py [CASE ...] [--tests] [--peer COMMAND] [--dry-run]

Each row has its own process. They compile in parallel, beside the tests, and then time one after the other.
A peer, such as the authors' code, is run as `COMMAND CASE REPEATS DIRECTORY` with weights.pth and batch.pt in
DIRECTORY, and responds as `side_by_side.py` describes.
"""

import argparse
import fcntl
import gc
import json
import os
import platform
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

import torch
from side_by_side import measure_command  # also puts tests/ on the path, for the next module

# isort: split
from gpu_cases import INFERENCE_CASES, TRAINING_CASES, create_inference_pass, create_training_step, write_task_files

from segwright import __version__
from segwright.evaluate.precision import resolve_dtype

ROOT = Path(__file__).parents[1]
SPARSE_CASE = "sparse"  # gpu_sparse.py: deformable attention and Minkowski networks
CASES = [*INFERENCE_CASES, *TRAINING_CASES, SPARSE_CASE]
MODES = ("compiled", "eager", "float32")  # the first two in half precision
GPU_TEST_NAMES = ("gpu_compilation", "gpu", "kernels", "kernel_selection", "sparse_unet", "point_transformer")
TEST_OPTIONS = ["-m", "not slow and not exhaustive", "-q", "-n", "8", "--dist", "worksteal"]
WARMUP_COUNT = 4
REPEAT_COUNT = 12
MEMORY_PER_JOB = 5e9  # bytes of host memory


@contextmanager
def lock_device(directory, operation):
    """Timing takes the lock exclusively, so that nothing else uses the GPU or the cores. All other work shares it."""
    with (directory / "lock").open("w") as file:
        fcntl.flock(file, operation)
        yield


def time_calls(function, device, count):
    """Return the seconds of each of `count` calls."""
    durations = []
    for _ in range(count):
        start_time = time.perf_counter()
        function()
        torch.get_device_module(device).synchronize()
        durations.append(time.perf_counter() - start_time)
    return durations


def measure_row(case, mode, directory, device, compile_timeout):
    """Time one case in this process, and print the result as JSON. SIGALRM ends it after `compile_timeout` seconds."""
    dtype = torch.float32 if mode == "float32" else resolve_dtype("auto", device)
    create_function = create_training_step if case in TRAINING_CASES else create_inference_pass
    repeat_count = REPEAT_COUNT if device.type == "cuda" else 1
    result = {"dtype": str(dtype).removeprefix("torch.")}
    task_directory = directory / case.partition("-")[0]
    function = None
    # Other processes use the GPU's memory at this time. If it does not suffice, the next block does this work.
    with lock_device(directory, fcntl.LOCK_SH), suppress(torch.OutOfMemoryError):
        signal.alarm(compile_timeout if mode == "compiled" else 0)
        function = create_function(case, task_directory, device, dtype, should_compile=mode == "compiled")
        result["first_seconds"] = time_calls(function, device, min(WARMUP_COUNT, repeat_count))[0]
    signal.alarm(0)
    gc.collect()
    torch.cuda.empty_cache()
    with lock_device(directory, fcntl.LOCK_EX):
        function = function or create_function(case, task_directory, device, dtype, should_compile=mode == "compiled")
        time_calls(function, device, 1)
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        result["seconds"] = statistics.median(time_calls(function, device, repeat_count))
        result["peak_gb"] = torch.cuda.max_memory_reserved() / 1e9
        torch.cuda.empty_cache()
    print(json.dumps(result))


def run_row(case, mode, directory, device, compile_deadline):
    """Return a row of the table, and an error message or None. A failure stops no other row."""
    command = [sys.executable, __file__, case, "--mode", mode, "--directory", directory]
    command += ["--compile-timeout", str(max(round(compile_deadline - time.monotonic()), 1))]
    command += ["--dry-run"] if device.type == "cpu" else []
    process = subprocess.run(command, capture_output=True, text=True)
    execution = "compiled" if mode == "compiled" else "eager"
    if process.returncode == -signal.SIGALRM:
        return [case, "", execution, "exceeded --compile-timeout", "", ""], None
    if process.returncode and "OutOfMemoryError" in process.stderr:
        return [case, mode, execution, "out of memory", "", ""], None
    if process.returncode:
        return [case, "", execution, "failed", "", ""], f"{case}, {mode}:\n```\n{process.stderr[-3000:]}```"
    result = json.loads(process.stdout.splitlines()[-1])
    first_call = f"{result['first_seconds']:.1f} s" if "first_seconds" in result else ""
    median = f"{1e3 * result['seconds']:.1f} ms"
    return [case, result["dtype"], execution, median, f"{result['peak_gb']:.1f} GB", first_call], None


def run_tests(directory):
    """Return pytest's summary, and its output if a test failed."""
    with lock_device(directory, fcntl.LOCK_SH):
        paths = [f"tests/devices/test_{name}.py" for name in GPU_TEST_NAMES]
        command = [sys.executable, "-m", "pytest", *paths, *TEST_OPTIONS, "--tb=short", "--show-capture=no"]
        process = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    error = f"tests:\n```\n{process.stdout[-20_000:]}```" if process.returncode else None
    return process.stdout.splitlines()[-1], error


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def run_all(options, directory):
    """Print the report, and return its error messages."""
    device = options.device
    compile_deadline = time.monotonic() + options.compile_timeout
    name = f"{torch.cuda.get_device_name()}, Triton {version('triton')}" if device.type == "cuda" else "Dry run"
    print(f"{name}, PyTorch {torch.__version__}, Python {platform.python_version()}, segwright {__version__}\n")
    cases = [case for case in options.cases if case != SPARSE_CASE]
    # Recomputing saves memory, and is not worth another compilation here.
    jobs = [(case, mode) for mode in options.modes for case in cases if mode == "eager" or "recompute" not in case]
    host_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with ThreadPoolExecutor(max(min(os.cpu_count(), int(host_memory / MEMORY_PER_JOB)), 1)) as pool:
        tests = pool.submit(run_tests, directory) if options.tests else None
        for task in {case.partition("-")[0] for case in cases if device.type == "cuda" or case in INFERENCE_CASES}:
            write_task_files(task, directory / task)
        rows = []
        for case, mode in jobs:
            if tests and mode != "compiled":  # they would take the tests' GPU memory at once
                tests.result()
            rows.append(pool.submit(run_row, case, mode, directory, device, compile_deadline))
    results = [row.result() for row in rows]
    errors = [error for _, error in results if error]
    if tests:
        summary, error = tests.result()
        print(f"Tests: {summary}\n")
        errors += [error] if error else []
    print_row("Case", "Precision", "Execution", "Median", "Peak memory", "First call")
    print_row(*["---"] * 6)
    for row, _ in sorted(results, key=lambda result: CASES.index(result[0][0])):
        print_row(*row)
    print(flush=True)
    if SPARSE_CASE in options.cases:
        arguments = ["--dry-run"] if options.dry_run else []
        if subprocess.run([sys.executable, ROOT / "benchmarks/gpu_sparse.py", *arguments]).returncode:
            errors.append("gpu_sparse.py failed.")
    for case in cases if options.peer else []:
        arguments = [case, WARMUP_COUNT + REPEAT_COUNT, directory / case.partition("-")[0]]
        print(f"- {case}, peer: {measure_command([*shlex.split(options.peer), *arguments])[1]}", flush=True)
    return errors


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=CASES, metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--tests", action="store_true", help="also run the tests that need a GPU")
    parser.add_argument("--peer", metavar="COMMAND", help="another implementation to time")
    parser.add_argument("--modes", nargs="+", default=MODES, choices=MODES)
    parser.add_argument("--compile-timeout", type=int, default=300, metavar="SECONDS", help="for all rows together")
    parser.add_argument("--dry-run", action="store_true", help="run on the CPU, to test this script")
    parser.add_argument("--directory", type=Path, help="where to keep the weights and the batches")
    parser.add_argument("--mode", help=argparse.SUPPRESS)  # given only to a measuring process
    options = parser.parse_args()
    options.device = torch.device("cpu" if options.dry_run else "cuda")
    if unknown_cases := set(options.cases) - set(CASES):
        parser.error(f"unknown cases {sorted(unknown_cases)}")
    if options.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("no CUDA device is available")
    if options.mode:
        measure_row(*options.cases, options.mode, options.directory, options.device, options.compile_timeout)
        return
    start_time = time.monotonic()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = options.directory or Path(temporary_directory)
        directory.mkdir(parents=True, exist_ok=True)
        errors = run_all(options, directory)
    print("", *errors, f"Finished in {time.monotonic() - start_time:.0f} s.", sep="\n")
    raise SystemExit(bool(errors))


if __name__ == "__main__":
    main()
