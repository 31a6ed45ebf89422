"""Kill a two-process run at a random time, resume it, and compare it with an uninterrupted run.

    python benchmarks/kills.py [TRIAL_COUNT]

The toy task saves after every step, so that many kills interrupt a write.
"""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from segwright.common.io import TEMPORARY_PREFIX

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.commands import (
    TOY_SCRIPT,
    assert_same_run,
    build_launch_command,
    get_child_processes,
    kill_process_tree,
    read_metrics,
    run_process,
    start_process,
    wait_for_exit,
    wait_until,
)

STEP_COUNT = 40
MAX_ROWS_BEFORE_KILL = 26


def build_command(run_directory):
    return (
        *build_launch_command(2),
        TOY_SCRIPT,
        "--out",
        run_directory,
        f"train.steps={STEP_COUNT}",
        "train.save_every=1",
    )


def run_trial(reference_directory, seed):
    """Kill and resume one run, and return the labels of its outcome."""
    rng = random.Random(seed)
    target = rng.choice(["all", "launcher", "rank 0", "rank 1"])
    row_count = rng.randint(0, MAX_ROWS_BEFORE_KILL)
    run_directory = reference_directory.with_name(str(seed))
    process = start_process(*build_command(run_directory))
    wait_until((run_directory / "config.yaml").exists, process)
    processes = {f"rank {child.environ()['RANK']}": child for child in get_child_processes(process)}
    processes["launcher"] = psutil.Process(process.pid)
    wait_until(lambda: len(read_metrics(run_directory)) >= row_count, process)
    time.sleep(rng.uniform(0, 0.03))
    with suppress(psutil.NoSuchProcess):
        if target == "all":
            kill_process_tree(process)
        else:
            processes[target].kill()
    wait_for_exit(process, status=None)

    labels = []
    if not (run_directory / "outcome.json").exists():
        labels.append("killed before the end")
    if any(run_directory.rglob(f"{TEMPORARY_PREFIX}*")):
        labels.append("killed inside a write")
    try:
        run_process(*build_command(run_directory))
        assert_same_run(run_directory, reference_directory)
    except AssertionError as error:
        print(f"trial {seed}, {target}: {error}", flush=True)
        return [*labels, "different"]
    return [*labels, "identical"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trial_count", nargs="?", type=int, default=100, metavar="TRIAL_COUNT")
    trial_count = parser.parse_args().trial_count
    label_counts = Counter()
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(2) as executor:
        reference_directory = Path(directory, "reference")
        run_process(*build_command(reference_directory))
        for labels in executor.map(partial(run_trial, reference_directory), range(trial_count)):
            label_counts.update(labels)
    print(f"{trial_count} trials:", dict(label_counts))


if __name__ == "__main__":
    main()
