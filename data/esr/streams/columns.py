"""Interpret the columns of an event table: their order, the time unit and the polarity values."""

import re
from collections.abc import Sequence

import numpy as np

from segwright.data.esr.streams.events import Block, Events, Size
from segwright.data.esr.streams.precision import MICROSECONDS_PER_UNIT, check_coordinate_resolution

TIME_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
FIELD_PATTERNS = {
    "x": r"(xs?|col|column)(_px|_pixels?|@\d+)?",
    "y": r"(ys?|row)(_px|_pixels?|@\d+)?",
    "t": r"(t|time|time_?stamp)s?(_\w+)?",
    "p": r"(ps?|pols?|polarity|polarities|on|sign)",
}


def match_field(column_name: str) -> str:
    """Return the field that `column_name` denotes: "x", "y", "t", "p", or "" for none."""
    return next((field for field, pattern in FIELD_PATTERNS.items() if re.fullmatch(pattern, column_name.lower())), "")


def find_column_indices(column_names: Sequence[str]) -> list[int] | None:
    """Return the indices of x, y, t and p, or None unless `column_names` has each exactly once."""
    fields = [match_field(name) for name in column_names]
    if any(fields.count(field) != 1 for field in Events._fields):
        return None
    return [fields.index(field) for field in Events._fields]


def infer_column_indices(column_names: Sequence[str], block: Block) -> list[int] | None:
    """Return the indices of x, y, t and p from the values in `block`, or None if they are ambiguous.

    Only t increases, and only p is a sign. The values do not distinguish x from y, but all common layouts put x first.
    """
    if len(block) != 4:
        return None
    sign_indices = [index for index, column in enumerate(block) if np.isin(column, (-1, 0, 1)).all()]
    steps = {index: np.diff(column.astype(float)) for index, column in enumerate(block) if index not in sign_indices}
    time_indices = [index for index, step in steps.items() if 0 < np.abs(step).sum() <= 2 * step.sum()]
    if len(sign_indices) != 1 or len(time_indices) != 1:
        return None
    indices = [index for index in steps if index not in time_indices] + time_indices + sign_indices
    for index, field in zip(indices, Events._fields, strict=True):
        if match_field(column_names[index]) not in ("", field):
            return None
    return indices


def parse_time_unit(column_name: str) -> str | None:
    """Return the unit in the suffix of a name such as `time_us`, or None."""
    suffix = re.sub("[µμ]", "u", column_name.lower().rpartition("_")[2])
    return next((unit for unit, full_name in TIME_UNITS.items() if suffix in (unit, f"{unit}ec", full_name)), None)


def infer_time_unit(times: np.ndarray) -> str | None:
    """Return the unit of Unix times from 2001 to 2096, "s" for times with more than three decimals, or None."""
    first_time = float(times[0])
    for unit, ticks_per_second in (("us", 1e6), ("ns", 1e9)):
        if 1e9 <= first_time / ticks_per_second < 4e9:
            return unit
    thousandths = np.modf(times.astype(float))[0] * 1000
    return "s" if first_time < 4e9 and (np.abs(thousandths - np.rint(thousandths)) > 5e-4).any() else None


def convert_to_microseconds(times: np.ndarray, unit: str) -> np.ndarray:
    """Return non-empty `times` as int64 microseconds, rounded to the nearest."""
    factor = MICROSECONDS_PER_UNIT[unit]
    for extreme in (float(times.min()), float(times.max())):
        if not abs(extreme) * factor < 2**62:
            raise ValueError(f"{extreme:g} is not a valid time in {TIME_UNITS[unit]} (see stream.time_unit)")
    if times.dtype.kind != "f":
        integers = times.astype(np.int64, copy=False)
        return np.asarray((integers + 500) // 1000 if unit == "ns" else integers * int(factor))
    if unit == "ns":
        return np.asarray(np.rint(times.astype(float) / 1000), np.int64)
    fractions, integers = np.modf(times.astype(float))  # scaled separately, so that a Unix time is rounded only once
    return np.asarray(integers.astype(np.int64) * int(factor) + np.rint(fractions * factor).astype(np.int64))


class PolarityDecoder:
    """Convert polarity values to booleans, and require one convention for the entire stream."""

    def __init__(self, configured_values: Sequence[int]) -> None:
        self.negative_value = configured_values[0] if configured_values else None
        self.positive_value = configured_values[1] if configured_values else 1

    def decode(self, values: np.ndarray) -> np.ndarray:
        """Return True where `values` denote an increase of brightness."""
        is_positive: np.ndarray = values == self.positive_value
        if self.negative_value is None and not is_positive.all():
            self.negative_value = -1 if values[is_positive.argmin()] == -1 else 0
        is_valid = is_positive | (values == self.negative_value)
        if not is_valid.all():
            raise ValueError(
                f"it has a polarity of {float(values[is_valid.argmin()]):g}; expected {self.negative_value} for darker"
                f" or {self.positive_value} for brighter (see stream.polarities and stream.columns)"
            )
        return is_positive


@np.errstate(invalid="ignore")  # a signaling NaN
def check_integer_coordinates(x: np.ndarray, y: np.ndarray) -> None:
    """Raise ValueError if a floating-point coordinate has a fraction, or has been rounded."""
    for coordinates in (x, y):
        if coordinates.dtype.kind == "f":
            check_coordinate_resolution(coordinates)
            fractional = coordinates[coordinates != np.floor(coordinates)]
            if len(fractional):
                raise ValueError(f"it has an x or y of {fractional[0]:g}; expected an integer (see stream.columns)")


def drop_outside_events(events: Events, size: Size) -> Events:
    """Return the events inside a sensor of `size`, with their coordinates converted to int16."""
    is_inside = (events.x >= 0) & (events.x < size[1]) & (events.y >= 0) & (events.y < size[0])
    if not is_inside.all():
        events = events.select(is_inside)
    return Events(events.x.astype(np.int16), events.y.astype(np.int16), events.t, events.p)
