"""Stop OpenMP's threads from spinning while other processes need their cores.

A thread that waits at a barrier spins for some milliseconds. If the thread that it waits for has lost its core to
another process, each operator takes that long. Waiting passively at all times is no remedy: it costs up to 30 % on an
idle machine, and `OMP_WAIT_POLICY` is read only once, when PyTorch is imported. Fewer threads would change results.

libgomp spins 100 times instead of 300,000 while it has more threads than there are CPUs (see `GOMP_SPINCOUNT` in its
manual). So a team of sleeping threads is kept for as long as the machine is loaded. No result depends on it.
"""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

POLL_SECONDS = 0.25
MAX_CORE_SHORTAGE = 0.25  # in cores; below it, spinning is still faster


@contextmanager
def limit_spinning_under_load() -> Iterator[None]:
    """Within the block, a background thread selects short or long spinning from the load of other processes."""
    is_configured = "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ
    uses_libgomp = sys.platform == "linux" and hasattr(ctypes.CDLL(None), "GOMP_parallel")
    if is_configured or not uses_libgomp or torch.get_num_threads() == 1:
        yield
        return
    monitor = _LoadMonitor(torch.get_num_threads())
    threading.Thread(target=monitor.run, daemon=True).start()
    try:
        yield
    finally:
        monitor.stop_event.set()


class _LoadMonitor:
    def __init__(self, thread_count: int) -> None:
        self.stop_event = threading.Event()
        self._cpus = os.sched_getaffinity(0)
        self._spare_cpu_count = max(len(self._cpus) - thread_count, 0)

    def run(self) -> None:
        while not self.stop_event.is_set():
            if self._detect_core_shortage():
                # libgomp frees a team when the thread that created it ends.
                owner = threading.Thread(target=self._hold_sleeping_team, daemon=True)
                owner.start()
                owner.join()

    def _hold_sleeping_team(self) -> None:
        symbols = ctypes.CDLL(None)
        # With the owner left out, the team fills the spare CPUs and one more. `getpid` serves as an empty function.
        symbols.GOMP_parallel(symbols.getpid, None, self._spare_cpu_count + 2, 0)
        while self._detect_core_shortage():
            pass

    def _detect_core_shortage(self) -> bool:
        """Wait for `POLL_SECONDS`, and return whether other processes took more than the spare CPUs in that time."""
        start_time = time.monotonic()
        start_usage = self._get_other_cpu_seconds()
        if self.stop_event.wait(POLL_SECONDS):
            return False
        load = (self._get_other_cpu_seconds() - start_usage) / (time.monotonic() - start_time)
        return load > self._spare_cpu_count + MAX_CORE_SHORTAGE

    def _get_other_cpu_seconds(self) -> float:
        cpu_times = [times for cpu, times in enumerate(psutil.cpu_times(percpu=True)) if cpu in self._cpus]
        return sum(times.user + times.nice + times.system for times in cpu_times) - time.process_time()
