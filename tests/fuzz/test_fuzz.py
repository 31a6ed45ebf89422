"""The first inputs of each target with a fixed seed, and the driver's detection of each kind of failure."""

import os
import sys

import pytest

from fuzz.driver import MEMORY_LIMIT, FuzzInput, run_campaign
from fuzz.targets import TARGETS
from segwright.common.errors import UserError, wrap_read_errors

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning"),
]
INPUT_COUNTS = {"events": 200, "pcd": 300, "checkpoints": 400, "tables": 300}


@pytest.mark.parametrize("name", TARGETS)
def test_each_input_is_read_or_rejected_by_name(name):
    report = run_campaign(TARGETS[name], 0, range(INPUT_COUNTS[name]))
    assert report.failures == {}, f"make fuzz FUZZ='--targets {name} --seed 0 --replay INDEX' saves an input"
    assert report.counts.total() == INPUT_COUNTS[name]
    assert min(report.counts["read"], report.counts["rejected"]) > INPUT_COUNTS[name] / 20


def raise_index_error(path):
    raise IndexError


def omit_path(path):
    raise UserError("it is damaged")


def allocate_beyond_limit(path):
    with wrap_read_errors(path, "a table"):
        bytes(64 * MEMORY_LIMIT)


def loop_forever(path):
    while True:
        pass


def exit_process(path):
    os._exit(7)


@pytest.mark.parametrize(
    ("read_file", "signature"),
    [
        (raise_index_error, "IndexError"),
        (omit_path, "message without the path"),
        (allocate_beyond_limit, "allocation"),
        (loop_forever, "timeout"),
        (exit_process, "exit status 7"),
    ],
)
def test_driver_continues_after_failure_and_reports_it_once(read_file, signature):
    report = run_campaign(lambda _: FuzzInput("a.txt", b"", read_file), 0, range(2), timeout=0.1)
    assert report.counts == {"failed": 2}
    (actual_signature,) = report.failures
    assert actual_signature.startswith(signature)
