"""Throughput and peak memory of the training steps since the last logged row."""

import resource
import sys
import time
from collections.abc import Iterator

import torch


class ThroughputMeter:
    """Accumulates the durations behind the `speed/*` values."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._reset_totals()

    def fetch_batch[Batch](self, batches: Iterator[Batch]) -> Batch:
        """Return the next batch, and record how long it blocked."""
        start_time = time.perf_counter()
        batch = next(batches)
        self._data_wait_seconds += time.perf_counter() - start_time
        return batch

    def add_step(self, sample_count: int, seconds: float) -> None:
        """Record a finished step. `seconds` includes the time in `fetch_batch`."""
        self._sample_count += sample_count
        self._step_seconds += seconds

    def collect_values(self) -> dict[str, float]:
        """Return the `speed/*` values since the previous call. The peak memory is that of the whole process."""
        values = {
            "speed/samples_per_second": self._sample_count / self._step_seconds,
            "speed/data_wait_share": self._data_wait_seconds / self._step_seconds,
            "speed/peak_memory_gb": self._get_peak_memory_bytes() / 1e9,
        }
        self._reset_totals()
        return values

    def _reset_totals(self) -> None:
        self._sample_count = 0
        self._step_seconds = 0.0
        self._data_wait_seconds = 0.0

    def _get_peak_memory_bytes(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        unit_bytes = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes
