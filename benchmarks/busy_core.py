"""Measure the demos' training rate on an idle machine, and beside one busy process.

    python benchmarks/busy_core.py [TASK ...] [--variant NAME=VALUE ...]

Each task runs with the default settings, on one thread, and with OpenMP's default spin count.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import contextmanager, nullcontext
from pathlib import Path

ROOT = Path(__file__).parents[1]
VARIANTS = ["", "OMP_NUM_THREADS=1", "GOMP_SPINCOUNT=300000"]
# For each task: the size of its generated data, and the steps that take about 3 s
WORKLOADS = {
    "bevcar": ("scenes=3", 12),
    "esr": ("scenes=6", 20),
    "imagenet_s": ("images=60", 40),
    "minkowski": ("rooms=7", 12),
    "smnet": ("rooms=7", 20),
}
TIMEOUT_MINUTES = 0.25  # a starved run stops early


@contextmanager
def occupy_one_core():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def measure_training_rate(task, data_directory, variant):
    """Return the median of the samples per second that a short run logs. `variant` is NAME=VALUE, or empty."""
    environment = dict(os.environ)
    environment.pop("OMP_NUM_THREADS", None)
    if variant:
        name, value = variant.split("=")
        environment[name] = value
    settings = [f"train.steps={WORKLOADS[task][1]}", "train.log_every=2", f"train.max_minutes={TIMEOUT_MINUTES}"]
    with tempfile.TemporaryDirectory() as run_directory:
        command = [sys.executable, ROOT / "train" / f"{task}.py", "--data", data_directory, "--out", run_directory]
        subprocess.run([*command, *settings], env=environment, check=True, capture_output=True)
        rows = [json.loads(line) for line in Path(run_directory, "metrics.jsonl").read_text().splitlines()]
    rates = [row["speed/samples_per_second"] for row in rows if "speed/samples_per_second" in row]
    return statistics.median(rates or [0])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=list(WORKLOADS), metavar="TASK")
    parser.add_argument("--variant", action="append", help="an environment variable to try instead")
    options = parser.parse_args()
    for task in options.tasks:
        with tempfile.TemporaryDirectory() as data_directory:
            command = [sys.executable, "-m", "segwright", "demo-data", task, data_directory, WORKLOADS[task][0]]
            subprocess.run(command, check=True, capture_output=True)
            for variant in options.variant or VARIANTS:
                rates = []
                for context in (nullcontext(), occupy_one_core()):
                    with context:
                        rates.append(measure_training_rate(task, data_directory, variant))
                print(f"{task}, {variant or 'default'}: {rates[0]:.1f} samples/s idle, {rates[1]:.1f} busy", flush=True)


if __name__ == "__main__":
    main()
