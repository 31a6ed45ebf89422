"""Sort slightly late events into time order."""

import numpy as np

from segwright.data.esr.streams.events import Events, concatenate_events, create_empty_events

MAX_BUFFERED_EVENTS = 1 << 22


class ClockJumpError(ValueError):
    """An event is later than the reorder buffer can correct."""


class ReorderBuffer:
    """Buffer the events of the last `reorder_ms` milliseconds, because an earlier event can still arrive."""

    def __init__(self, reorder_ms: float) -> None:
        self.max_delay = round(reorder_ms * 1000)
        self.late_count = 0
        self._buffer = create_empty_events()
        self._last_released_time = -(2**63)

    def push(self, events: Events) -> Events:
        """Add a chunk, and return the sorted events that no later chunk can precede.

        Raises:
            ClockJumpError: If an event is too late. The buffer is then unchanged.
        """
        if not len(events.t):
            return events
        if len(self._buffer.t):
            events = concatenate_events([self._buffer, events])
        if (events.t[1:] < events.t[:-1]).any():
            events = self._sort_events(events)
        release_count = int(np.searchsorted(events.t, events.t[-1] - self.max_delay))
        release_count = max(release_count, len(events.t) - MAX_BUFFERED_EVENTS)
        if release_count:
            self._last_released_time = int(events.t[release_count - 1])
        self._buffer = events.select(slice(release_count, None))
        return events.select(slice(release_count))

    def flush(self) -> Events:
        """Return the buffered events at the end of the stream."""
        events = self._buffer
        self._buffer = create_empty_events()
        return events

    def _sort_events(self, events: Events) -> Events:
        delays = np.maximum.accumulate(events.t) - events.t
        is_too_late = (delays > self.max_delay) | (events.t < self._last_released_time)
        if is_too_late.any():
            time = int(events.t[is_too_late][0])
            delay = int(delays[is_too_late][0])
            raise ClockJumpError(
                f"the clock jumps back by {delay / 1000:,} ms, to {time / 1e6:.6f} s. If the stream is damaged or"
                " concatenates recordings, split it there. If it is only unsorted, sort it by time, or raise"
                f" stream.reorder_ms={self.max_delay / 1000:g} (at most {MAX_BUFFERED_EVENTS:,} events are buffered)."
            )
        self.late_count += int(np.count_nonzero(delays))
        return events.select(np.argsort(events.t, kind="stable"))
