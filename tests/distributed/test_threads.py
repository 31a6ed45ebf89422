"""Training beside other processes that need the CPU cores."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import psutil
import pytest
import torch

from segwright.common.openmp import limit_spinning_under_load
from support.commands import TOY_SCRIPT, assert_same_run, run_process, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs libgomp")


@contextmanager
def occupy_all_cores():
    with ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(process.kill)
        yield


def test_sleeping_team_exists_under_load_and_ends_with_the_block(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: len(os.sched_getaffinity(0)) + 1)

    def get_thread_ids():
        return {thread.id for thread in psutil.Process().threads()}

    existing_ids = get_thread_ids()
    with occupy_all_cores(), limit_spinning_under_load():
        wait_until(lambda: len(get_thread_ids() - existing_ids) == 3, timeout=30)  # the monitor, and a team of two
    wait_until(lambda: not get_thread_ids() - existing_ids, timeout=30)


@pytest.mark.exhaustive
def test_load_does_not_change_a_resumed_run(tmp_path):
    arguments = sys.executable, TOY_SCRIPT, "train.batch_size=128", "train.micro_batch=128", "--out"
    faults = {"step_seconds": 0.1}
    assert "2 threads a process" in run_process(*arguments, tmp_path / "reference", OMP_NUM_THREADS=2).stderr
    resume_command = *arguments, tmp_path / "resumed"
    run_process(*resume_command, status=-9, OMP_NUM_THREADS=2, TOY_FAULTS=json.dumps({"kill": [4]}))
    with occupy_all_cores():
        run_process(*resume_command, OMP_NUM_THREADS=2, TOY_FAULTS=json.dumps(faults))
    assert_same_run(tmp_path / "resumed", tmp_path / "reference")
