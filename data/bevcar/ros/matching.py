"""Group the messages of unsynchronized sensors into frames. Times are sorted int64 nanoseconds."""

from collections.abc import Sequence

import numpy as np

from segwright.data.bevcar.ros.transforms import NANOSECONDS


def find_nearest_times(times: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Return the element of the non-empty `times` that is nearest to each query."""
    indices = np.searchsorted(times, queries)
    earlier = times[(indices - 1).clip(0)]
    later = times[indices.clip(max=len(times) - 1)]
    is_earlier_nearer: np.ndarray = abs(queries - earlier) <= abs(later - queries)
    return np.asarray(np.where(is_earlier_nearer, earlier, later))


def select_frame_times(topic_times: Sequence[np.ndarray], tolerance: int, rate: float | None) -> np.ndarray:
    """Return the times of the slowest topic, with its gaps filled from the others, at most `rate` per second."""
    # The lower quartile, since each lost message lengthens an interval
    periods = [
        float(np.quantile(np.diff(times), 0.25, method="lower")) if len(times) > 1 else 0 for times in topic_times
    ]
    slow_topics = [times for times, period in zip(topic_times, periods, strict=True) if period >= 0.8 * max(periods)]
    frame_times = max(slow_topics, key=len)
    min_interval = max(0.75 * max(periods), tolerance)
    for times in topic_times:
        uncovered_times = times[np.abs(times - find_nearest_times(frame_times, times)) > min_interval]
        frame_times = np.union1d(frame_times, _thin_times(uncovered_times, min_interval))
    # Half a period of slack, so that jitter does not skip a further message.
    return _thin_times(frame_times, NANOSECONDS / rate - max(periods) / 2) if rate else frame_times


def _thin_times(times: np.ndarray, min_interval: float) -> np.ndarray:
    selected_times: list[int] = []
    for time in times.tolist():
        if not selected_times or time - selected_times[-1] >= min_interval:
            selected_times.append(time)
    return np.array(selected_times, np.int64)
