"""Run generated inputs in a child process with a memory limit and a timeout, and collect the distinct failures."""

import multiprocessing
import re
import resource
import signal
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import NamedTuple

import psutil

from segwright.common.errors import UserError

MEMORY_LIMIT = 2**28  # bytes of address space, beyond what the imports take
TIMEOUT = 3  # CPU seconds for one input. The largest inputs have about 1 MB.
MAX_MESSAGE_LENGTH = 3000


class FuzzInput(NamedTuple):
    name: str  # of the file
    contents: bytes
    read_file: Callable[[Path], object]  # may assert properties of its result


class Outcome(NamedTuple):
    kind: str  # "read", "rejected" or "failed"
    signature: str = ""  # equal for inputs with the same cause
    details: str = ""


class Failure(NamedTuple):
    index: int
    details: str


@dataclass
class Report:
    counts: Counter[str] = field(default_factory=Counter)  # by `Outcome.kind`
    failures: dict[str, Failure] = field(default_factory=dict)  # the first of each signature
    cpu_seconds: float = 0


def generate_input(generate, seed, index):
    """Return the `FuzzInput` number `index`, which depends on no other input."""
    with warnings.catch_warnings(action="ignore"):
        return generate(Random(f"{seed}/{index}"))


def run_campaign(generate, seed, indices, seconds=float("inf"), timeout=TIMEOUT):
    """Run the inputs `indices` until they or `seconds` of wall time are used up, and return a `Report`.

    Args:
        generate: Takes a `random.Random`, and returns a `FuzzInput`.
        seed: Selects the sequence of inputs.
        indices: A range or a list.
        seconds: The duration after which no further input is started.
        timeout: The CPU seconds after which one input counts as a hang.
    """
    report = Report()
    deadline = time.monotonic() + seconds
    start_cpu_seconds = _get_child_cpu_seconds()
    context = multiprocessing.get_context("fork")
    with TemporaryDirectory() as directory:
        while (remaining_indices := indices[report.counts.total() :]) and time.monotonic() < deadline:
            receiver, sender = context.Pipe(duplex=False)
            arguments = generate, seed, remaining_indices, Path(directory), deadline, timeout, sender
            process = context.Process(target=_run_inputs, args=arguments, daemon=True)
            process.start()
            sender.close()
            for index, outcome in zip(remaining_indices, _receive_outcomes(receiver, process), strict=False):
                report.counts[outcome.kind] += 1
                if outcome.kind == "failed":
                    report.failures.setdefault(outcome.signature, Failure(index, outcome.details))
            process.join()
    report.cpu_seconds = _get_child_cpu_seconds() - start_cpu_seconds
    return report


def _get_child_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _receive_outcomes(receiver, process):
    """Yield each input's `Outcome`. If the process dies, the last one is the failure of the input that it was on."""
    file_name = "the generator"
    while True:
        try:
            message = receiver.recv()
        except EOFError:
            break
        if isinstance(message, Outcome):
            yield message
            file_name = "the generator"
        else:
            file_name = message
    process.join()
    if process.exitcode:
        cause = "timeout" if process.exitcode == -signal.SIGPROF else f"exit status {process.exitcode}"
        yield Outcome("failed", f"{cause} in {file_name}")


def _run_inputs(generate, seed, indices, directory, deadline, timeout, sender):
    """Send each input's file name, and then its `Outcome`."""
    address_space = psutil.Process().memory_info().vms + MEMORY_LIMIT
    resource.setrlimit(resource.RLIMIT_AS, (address_space, address_space))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for category in (RuntimeWarning, UserWarning):  # an overflow or an invalid cast may be a wrong result
        warnings.simplefilter("error", category)
    # These two describe the file correctly, and reading continues safely.
    warnings.filterwarnings("ignore", "ComplexHalf support is experimental|Overlapped entries")
    for index in indices:
        if time.monotonic() >= deadline:
            return
        name, contents, read_file = generate_input(generate, seed, index)
        path = directory / name
        path.write_bytes(contents)
        sender.send(name)
        # The default action of SIGPROF ends the process, which also stops a loop in native code.
        signal.setitimer(signal.ITIMER_PROF, timeout)
        outcome = _classify_input(path, read_file)
        signal.setitimer(signal.ITIMER_PROF, 0)
        sender.send(outcome)
        path.unlink()


def _classify_input(path, read_file):
    try:
        read_file(path)
    except UserError as error:
        # Readers convert a failed allocation to UserError too. Without the limit, it would have succeeded.
        cause = error
        while cause := cause.__context__:
            if isinstance(cause, MemoryError) or re.search(r"can't allocate|allocation failed", str(cause)):
                return _describe_failure("allocation", cause)
        if str(path) not in str(error):
            return _describe_failure("message without the path", error)
        if len(str(error)) > MAX_MESSAGE_LENGTH:
            return _describe_failure("long message", error.__context__ or error)
        return Outcome("rejected")
    except BaseException as error:
        return _describe_failure(type(error).__name__, error)
    return Outcome("read")


def _describe_failure(cause, error):
    """Return an `Outcome` whose signature has the innermost line of segwright in the traceback."""
    frames = traceback.extract_tb(error.__traceback__)
    own_frames = [frame for frame in frames if "site-packages" not in frame.filename and "/lib/" not in frame.filename]
    frame = (own_frames or frames)[-1]
    details = "".join(traceback.format_list(frames[-4:])) + str(error)[:300]
    return Outcome("failed", f"{cause} at {Path(frame.filename).name}:{frame.lineno}", details)
