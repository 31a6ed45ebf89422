"""Read camera formats that consist of a text header and fixed-size binary words."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from segwright.data.esr.streams.events import CHUNK_SIZE


def read_header(path: Path, line_pattern: bytes, end_marker: bytes) -> bytes:
    """Return the leading lines that match `line_pattern`, up to and including `end_marker`.

    The first binary word can match the pattern too, which is why newer files have an end marker.
    """
    lines = []
    with path.open("rb") as file:
        while re.fullmatch(line_pattern, line := file.readline(1 << 16)):
            lines.append(line)
            if line.strip() == end_marker:
                break
    return b"".join(lines)


def read_words(path: Path, offset: int, dtype: str) -> Iterator[np.ndarray]:
    """Yield the words after byte `offset` in arrays of at most `CHUNK_SIZE`."""
    if (path.stat().st_size - offset) % np.dtype(dtype).itemsize:
        raise ValueError("it ends in the middle of an event")
    with path.open("rb") as file:
        file.seek(offset)
        while len(words := np.fromfile(file, dtype, CHUNK_SIZE)):
            yield words


class WrappingCounter:
    """Unwrap a hardware counter of `bit_count` bits.

    A decrease is an overflow if it corresponds to a forward step of at most `max_gap` ticks.
    """

    def __init__(self, bit_count: int, max_gap: int | None = None) -> None:
        self.period = 1 << bit_count
        self.max_gap = max_gap or self.period // 64
        self.last_value: int | None = None

    def unwrap(self, ticks: np.ndarray) -> np.ndarray:
        """Return `ticks` as int64 values that continue from the previous call."""
        if not len(ticks):
            return ticks.astype(np.int64)
        previous = int(ticks[0]) if self.last_value is None else self.last_value
        steps = np.diff(ticks.astype(np.int64), prepend=previous % self.period)
        steps[steps <= self.max_gap - self.period] += self.period
        steps[steps > self.period - self.period // 1000] -= self.period  # a late event from just before the overflow
        values = previous + np.cumsum(steps)
        self.last_value = int(values[-1])
        return values
