"""The rule of `data.local_density`: windows get shorter where the events are concentrated in a part of the sensor.

Files and streams apply it in the same way. They look ahead by one full-length hop, take the hops that `plan_hops`
returns, and continue after those.
"""

from typing import NamedTuple

import numpy as np

TILE_LENGTH = 8  # input pixels
# A step's cost depends on the sensor's size and not on its events, so this also bounds the cost per event.
MAX_SHORTENING = 16


class HopPlan(NamedTuple):
    """Consecutive hops of equal length."""

    hop_length: int  # events
    hop_count: int


def measure_local_density(x: np.ndarray, y: np.ndarray) -> float:
    """Return the median, over the events, of the events per pixel on the other pixels of each event's tile.

    An event's own pixel is left out, so that a hot pixel does not count as a dense region.
    """
    tile_columns, pixel_columns = np.divmod(x.astype(np.uint16).astype(np.int64), TILE_LENGTH)
    tile_rows, pixel_rows = np.divmod(y.astype(np.uint16).astype(np.int64), TILE_LENGTH)
    tile_area = TILE_LENGTH**2
    pixel_keys = np.sort((tile_rows << 16 | tile_columns) * tile_area + pixel_rows * TILE_LENGTH + pixel_columns)
    neighbor_counts = _count_equal_keys(pixel_keys // tile_area) - _count_equal_keys(pixel_keys)
    return float(np.median(neighbor_counts)) / (tile_area - 1)


def plan_hops(x: np.ndarray, y: np.ndarray, max_hop_length: int, max_hop_density: float) -> HopPlan:
    """Divide the next events of a stream into hops.

    Args:
        x: The columns of the next `max_hop_length` events, or of all remaining ones. There is at least one.
        y: Their rows.
        max_hop_length: The hop of `data.density`, in events.
        max_hop_density: The local density of one hop at which it ends.

    Returns:
        The hops that fit into these events. Only at the end of a stream can there be none.
    """
    density = measure_local_density(x, y)
    hop_length = min(round(len(x) * max_hop_density / density), max_hop_length) if density else max_hop_length
    hop_length = max(hop_length, max_hop_length // MAX_SHORTENING, 1)
    return HopPlan(hop_length, len(x) // hop_length)


def _count_equal_keys(sorted_keys: np.ndarray) -> np.ndarray:
    """Return how often each element of `sorted_keys` occurs in it."""
    run_lengths = np.diff(np.flatnonzero(np.diff(sorted_keys)), prepend=-1, append=len(sorted_keys) - 1)
    return run_lengths.repeat(run_lengths)
