"""Time each case in a separate process, and then another implementation (the peer) on the same files.

The peer is run as `COMMAND CASE REPEAT_COUNT DIRECTORY`. Its last line must be {"seconds": [...], "peak_gb": ...}.
"""

import argparse
import json
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))  # for the recordings' weights and inputs


def run_benchmark_cases(description, repeat_counts, write_case_files, create_workload):
    """Parse a benchmark's command line, and print one line for each case.

    Args:
        description: The benchmark's help text.
        repeat_counts: By case name, how many calls to time.
        write_case_files: Takes a case name, a directory and the value of `--data`, and writes the case's files.
        create_workload: Takes the same arguments, and returns the function to time.
    """
    parser = argparse.ArgumentParser(
        description=description, epilog=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", default=list(repeat_counts), metavar="CASE", help=", ".join(repeat_counts))
    parser.add_argument("--peer")
    parser.add_argument("--data", default="")
    parser.add_argument("--directory", type=Path, help=argparse.SUPPRESS)  # given only to the measuring process
    options = parser.parse_args()
    if options.directory:
        (case,) = options.cases
        workload = create_workload(case, options.directory, options.data)
        seconds = timeit.repeat(workload, "import gc; gc.enable()", number=1, repeat=repeat_counts[case])
        print(json.dumps({"seconds": seconds, "peak_gb": get_peak_memory_gb()}))
        return

    gigaflops = measure_matmul_flops() / 1e9
    print(f"{torch.get_num_threads()} threads, best matrix product {gigaflops:.0f} GFLOP/s", flush=True)
    for case in options.cases:
        with tempfile.TemporaryDirectory() as directory:
            write_case_files(case, Path(directory), options.data)
            command = [sys.executable, sys.argv[0], case, "--directory", directory, "--data", options.data]
            seconds, summary = measure_command(command)
            if options.peer:
                peer_seconds, peer_summary = measure_command(
                    [*shlex.split(options.peer), case, repeat_counts[case], directory]
                )
                summary += f"; peer {peer_summary}"
                if seconds and peer_seconds:
                    summary += f"; {peer_seconds / seconds:.2f}×"
        print(f"{case}: {summary}", flush=True)


def get_peak_memory_gb():
    """Return this process's peak resident memory in GB. `getrusage` would include the parent's peak."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9


def measure_matmul_flops():
    """Return the FLOP/s of the faster of the CPU's two matrix libraries: that of `@`, and that of convolutions."""
    matrix = torch.randn(8192, 1024)
    weight = torch.randn(768, 1024)
    image = matrix.view(1, 8192, 1, 1024).permute(0, 3, 1, 2)
    products = (lambda: matrix @ weight.T), (lambda: F.conv2d(image, weight[:, :, None, None]))
    seconds = min(min(timeit.repeat(product, number=1, repeat=10)) for product in products)
    return 2 * matrix.numel() * len(weight) / seconds


def measure_command(command):
    """Run `command`. Return its median seconds without the first repeat (None if it fails), and a summary."""
    process = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True)
    if process.returncode:
        return None, f"failed with status {process.returncode}"
    result = json.loads(process.stdout.splitlines()[-1])
    seconds = statistics.median(result["seconds"][1:] or result["seconds"])
    return seconds, f"{seconds:.3g} s (first {result['seconds'][0]:.3g} s), {result['peak_gb']:.2f} GB"
