"""Progress with the remaining time: a bar on a terminal, and a line every minute elsewhere."""

import logging
import time
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from segwright.common.logging import log

LINE_INTERVAL_SECONDS = 60


class OneTimeCost(NamedTuple):
    """Work that only some units have, such as filling a cache. It is not extrapolated to the other units."""

    spent_seconds: float = 0
    remaining_seconds: float = 0


class ProgressBar:
    """A context manager that counts from `completed` to `total`. It is silent unless `log` shows INFO records."""

    def __init__(
        self, label: str, total: int, completed: int = 0, estimate_cost: Callable[[], OneTimeCost] = OneTimeCost
    ) -> None:
        self.label = label
        self.total = total
        self.completed = completed
        self._estimate_cost = estimate_cost
        self._completed_at_start = completed
        self._start_time = self._get_unit_time()
        self._last_report_time = time.monotonic()
        console = Console(stderr=True)
        self._display = Progress(
            TextColumn(label, markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[remaining]}"),
            console=console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=2,
            disable=not (console.is_terminal and log.isEnabledFor(logging.INFO)),
        )
        self._task_id = self._display.add_task(label, total=total, completed=completed, remaining="")

    def __enter__(self) -> Self:
        self._display.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._display.disable:
            self._display.stop()

    def advance(self) -> None:
        """Count one completed unit."""
        self.completed += 1
        if not self._display.disable:
            self._display.update(self._task_id, completed=self.completed, remaining=self.format_remaining_time())
        elif time.monotonic() - self._last_report_time > LINE_INTERVAL_SECONDS:
            log.info(f"{self.label} {self.completed}/{self.total}, {self.format_remaining_time()}".rstrip(", "))

    def format_remaining_time(self) -> str:
        """Return "H:MM:SS left", or "" before a unit is timed. A call postpones the next periodic line."""
        self._last_report_time = time.monotonic()
        if self.completed == self._completed_at_start and self.completed < self.total:
            return ""
        elapsed_seconds = self._get_unit_time() - self._start_time
        seconds_per_unit = elapsed_seconds / max(self.completed - self._completed_at_start, 1)
        seconds = seconds_per_unit * (self.total - self.completed) + self._estimate_cost().remaining_seconds
        return f"{timedelta(seconds=round(seconds))} left"

    def restart_estimate(self) -> None:
        """Leave the current unit out of the estimate, because it included a warm-up. Call it before `advance`."""
        self._completed_at_start = self.completed + 1
        self._start_time = self._get_unit_time()

    def _get_unit_time(self) -> float:
        """Return the seconds of a monotonic clock that stops during one-time work."""
        return time.monotonic() - self._estimate_cost().spent_seconds
