"""A background thread that ends a rank with its launcher or a failed rank, and shares stop requests."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import psutil
from accelerate import Accelerator
from torch.distributed import DistError

from segwright.common.launcher import has_ended
from segwright.common.logging import log
from segwright.common.torch_internals import clone_default_store

POLL_SECONDS = 0.2


class StopRequested(Exception):
    """Raised on every rank at the same point, after any of them was asked to stop."""


@dataclass
class StopRequest:
    """Whether the job should stop. The watchdog copies a reason to all ranks."""

    reason: str = ""  # empty until a signal, `poll` or another rank sets it
    poll: Callable[[], str] | None = None  # called by the watchdog; returns a reason or ""
    on_user_error: Callable[[], None] | None = None  # called before this rank exits for a `UserError` of any rank


class Watchdog:
    """Polls in a daemon thread, and so works wherever the main thread is blocked."""

    def __init__(self, accelerator: Accelerator, launcher: psutil.Process | None, stop_request: StopRequest) -> None:
        self._launcher = launcher
        self._stop_request = stop_request
        self._first_local_rank = accelerator.process_index - accelerator.local_process_index
        self._store = clone_default_store() if accelerator.num_processes > 1 else None
        self._finished = threading.Event()
        self._failure_lock = threading.Lock()
        self._thread = threading.Thread(target=self._watch_job, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """End the thread, and wait for it."""
        self._finished.set()
        self._thread.join()

    def report_failure(self, message: str, exit_status: int) -> int:
        """Show the job's first error, once on each machine.

        Args:
            message: This rank's error message.
            exit_status: This rank's exit status, of one digit.

        Returns:
            The exit status of the rank that failed first.
        """
        self._failure_lock.acquire()  # never released: a process fails once
        self._finished.set()
        is_first_on_machine = True
        if self._store is not None:
            with suppress(DistError):
                first_error = self._store.compare_set("error", "", f"{exit_status}{message}").decode()
                exit_status = int(first_error[0])
                message = first_error[1:]
                is_first_on_machine = self._store.add(f"shown/{self._first_local_rank}", 1) == 1
        if exit_status == 2 and self._stop_request.on_user_error:
            self._stop_request.on_user_error()
        if is_first_on_machine:
            log.error(message)
        if self._store is not None:
            time.sleep(5 * POLL_SECONDS)  # the store may end with this process, so let the other ranks read it
        return exit_status

    def _watch_job(self) -> None:
        request = self._stop_request
        while not self._finished.wait(POLL_SECONDS):
            if self._launcher and has_ended(self._launcher):
                os._exit(1)
            # A signal handler may set the reason at any moment, so it is never overwritten with "".
            if request.poll and not request.reason and (reason := request.poll()):
                request.reason = reason
            if self._store is None:
                continue
            try:
                if self._store.check(["error"]):
                    os._exit(self.report_failure("", 1))
                if request.reason:
                    self._store.set("stop", request.reason)
                elif self._store.check(["stop"]):
                    request.reason = self._store.get("stop").decode()
            except DistError:
                os._exit(self.report_failure("error: lost the connection to the first machine of this job.", 1))
