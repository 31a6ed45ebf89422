"""Write event streams in formats that store the sensor size."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from segwright.common.errors import UserError
from segwright.common.io import atomic_write
from segwright.data.esr.streams import aedat, hdf5, prophesee
from segwright.data.esr.streams.events import MAX_SENSOR_LENGTH, Events, Size, import_optional


class _OutputFormat(NamedTuple):
    write_events: Callable[[Path, Size, Iterator[Events]], None]
    max_sensor_length: int = MAX_SENSOR_LENGTH
    time_range: range = range(2**62)  # microseconds
    max_minutes: int | None = None  # the duration before the format's clock overflows


_OUTPUT_FORMATS = {
    # float64 seconds represent every microsecond of this range.
    ".h5": _OutputFormat(hdf5.write_hdf5, time_range=range(-(2**32) * 10**6, 2**32 * 10**6)),
    ".aedat4": _OutputFormat(aedat.write_aedat4),
    ".raw": _OutputFormat(prophesee.write_raw, max_sensor_length=2048, time_range=range(10**18), max_minutes=280),
    ".dat": _OutputFormat(prophesee.write_dat, time_range=range(10**18), max_minutes=70),
}
WRITABLE_SUFFIXES = tuple(_OUTPUT_FORMATS)


def check_writable(suffix: str, size: Size) -> None:
    """Raise UserError unless the format of `suffix` is available and supports a sensor of `size`."""
    suffix = suffix.lower()
    if suffix not in _OUTPUT_FORMATS:
        description = suffix or "a file without a suffix"
        raise UserError(f"Events cannot be written as {description}. Use {', '.join(WRITABLE_SUFFIXES)}.")
    max_length = _OUTPUT_FORMATS[suffix].max_sensor_length
    if max(size) > max_length:
        alternatives = [name for name, candidate in _OUTPUT_FORMATS.items() if max(size) <= candidate.max_sensor_length]
        remedy = f" Use {', '.join(alternatives)}." if alternatives else ""
        raise UserError(
            f"A {size[1]}×{size[0]} sensor exceeds the limit of {suffix}, {max_length} pixels per axis.{remedy}"
        )
    if suffix == ".aedat4":
        import_optional("faery", "Writing .aedat4")


def write_recording(path: Path, size: Size, chunks: Iterable[Events]) -> int:
    """Write a recording atomically, in the format of `path.suffix`.

    Args:
        path: The output file.
        size: The sensor's height and width.
        chunks: Events in time order, with coordinates inside `size`.

    Returns:
        The number of events written.
    """
    check_writable(path.suffix, size)
    output_format = _OUTPUT_FORMATS[path.suffix.lower()]
    event_count = 0

    def validate_chunks() -> Iterator[Events]:
        nonlocal event_count
        start_time = 0
        end_time = 0
        for events in chunks:
            x, y, t, _ = events
            if not len(t):
                continue
            if not event_count:
                start_time = int(t[0])
                end_time = start_time
            if t[0] < end_time or (t[1:] < t[:-1]).any():
                raise ValueError("the events to write are not in time order")
            if min(x.min(), y.min()) < 0 or y.max() >= size[0] or x.max() >= size[1]:
                raise ValueError(f"the events to write have coordinates outside the {size[1]}×{size[0]} sensor")
            event_count += len(t)
            end_time = int(t[-1])
            _check_time_range(path, output_format, start_time, end_time)
            yield events

    with atomic_write(path) as temporary_path:
        output_format.write_events(temporary_path, size, validate_chunks())
    return event_count


def _check_time_range(path: Path, output_format: _OutputFormat, start_time: int, end_time: int) -> None:
    for time in (start_time, end_time):
        if time not in output_format.time_range:
            alternative = ".h5" if time < 0 else ".aedat4"
            raise UserError(f"{path}: this format cannot store a time of {time / 1e6:,} s. Use {alternative}.")
    if output_format.max_minutes and end_time - start_time > output_format.max_minutes * 60e6:
        raise UserError(f"{path}: this format stores at most {output_format.max_minutes} minutes. Use .h5 or .aedat4.")
