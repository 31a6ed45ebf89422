"""Read a recording of any supported format as validated events in time order."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

from segwright.common.errors import UserError, format_list, wrap_read_errors
from segwright.data.esr.streams import aedat, arrays, columns, hdf5, precision, prophesee, text
from segwright.data.esr.streams.events import (
    CHUNK_SIZE,
    MAX_SENSOR_LENGTH,
    Block,
    Events,
    EventSource,
    Size,
    StreamConfig,
)
from segwright.data.esr.streams.reorder import ClockJumpError, ReorderBuffer

_INPUT_FORMATS: dict[str, tuple[str, Callable[[Path, StreamConfig], EventSource]]] = {
    ".raw": ("a Prophesee RAW file", prophesee.open_raw),
    ".dat": ("a Prophesee DAT file", prophesee.open_dat),
    **dict.fromkeys((".aedat4", ".aedat", ".aedat2"), ("an AEDAT file", aedat.open_aedat)),
    ".es": ("an Event Stream file", aedat.open_with_faery),
    **dict.fromkeys((".h5", ".hdf5"), ("HDF5 events", hdf5.open_hdf5)),
    ".npy": ("NumPy events", arrays.open_npy),
    ".npz": ("NumPy events", arrays.open_npz),
    **dict.fromkeys((".txt", ".csv", ".tsv"), ("text events", text.open_text)),
}
READABLE_SUFFIXES = tuple(_INPUT_FORMATS)


class Recording:
    """An event file. The constructor reads only the header and the first block.

    Attributes:
        size: The sensor's height and width.
        dropped_count: The number of events outside the sensor in the latest iteration.
    """

    @np.errstate(over="ignore", invalid="ignore")  # it only infers settings; extreme values are rejected when read
    def __init__(self, path: Path, config: StreamConfig) -> None:
        self.path = path
        self.dropped_count = 0
        self._config = config
        self._reorder_buffer = ReorderBuffer(config.reorder_ms)
        self._format_name, open_source = _INPUT_FORMATS[path.suffix.lower()]
        with self._wrap_errors():
            if not path.stat().st_size:
                raise ValueError("it is empty")
            self._source = open_source(path, config)
            first_block = next(self._read_blocks(), None)
        self._notes = list(self._source.notes)
        self._errors: list[str] = []  # reported together, so that one run names every missing setting
        self.size = self._resolve_size()
        self._column_indices = self._resolve_column_indices(first_block)
        self._time_unit = "us"
        if self._column_indices and first_block:
            self._time_unit = self._resolve_time_unit(first_block, self._column_indices[2])
            if self._time_unit:
                self._check_time_resolution(first_block[self._column_indices[2]])
        if self._errors:
            raise UserError(f"{path}: {' Also, '.join(self._errors)}")

    def iterate_chunks(self) -> Iterator[Events]:
        """Yield the events in time order, in chunks of 1 to `CHUNK_SIZE`."""
        self.dropped_count = 0
        with self._wrap_errors():
            for events in self._sort_blocks():
                for start in range(0, len(events.t), CHUNK_SIZE):
                    yield events.select(slice(start, start + CHUNK_SIZE))

    def get_notes(self) -> list[str]:
        """Return messages about inferred properties, and about dropped and late events of the latest iteration."""
        notes = list(self._notes)
        height, width = self.size
        if self.dropped_count:
            notes.append(f"events outside the {width}×{height} sensor were dropped: {self.dropped_count:,}.")
        if self._reorder_buffer.late_count:
            notes.append(f"late events were sorted into time order: {self._reorder_buffer.late_count:,}.")
        return [f"{self.path}: {note}" for note in notes]

    def _wrap_errors(self) -> AbstractContextManager[None]:
        return wrap_read_errors(self.path, self._format_name, RuntimeError, KeyError, TypeError)

    def _read_blocks(self) -> Iterator[Block]:
        return (block for block in self._source.read_blocks() if len(block[0]))

    def _resolve_size(self) -> Size:
        height, width = self._source.size or (self._config.height, self._config.width)
        if height is None or width is None:
            self._errors.append("it does not store its sensor size. Set stream.width and stream.height.")
            return 0, 0
        if not (0 < height <= MAX_SENSOR_LENGTH and 0 < width <= MAX_SENSOR_LENGTH):
            raise UserError(
                f"{self.path}: its sensor is {width}×{height}; each axis must be 1 to {MAX_SENSOR_LENGTH} pixels."
            )
        if self._config.height not in (None, height) or self._config.width not in (None, width):
            self._notes.append(f"it stores the size {width}×{height}, so stream.width and stream.height are not used.")
        return height, width

    def _resolve_column_indices(self, block: Block | None) -> list[int] | None:
        """Return the indices of x, y, t and p from the header, from `stream.columns`, or from the values."""
        names = self._source.column_names
        configured_names = self._config.columns
        if not names:
            return [0, 1, 2, 3]
        if indices := columns.find_column_indices(names):
            if configured_names and columns.find_column_indices(configured_names) != indices:
                self._notes.append(f"it names its columns {format_list(names)}, so stream.columns is not used.")
            return indices
        if len(configured_names) == len(names):
            return columns.find_column_indices(configured_names)
        if not block:
            return None
        if not configured_names and (indices := columns.infer_column_indices(names, block)):
            fields = ",".join(Events._fields[indices.index(index)] for index in range(4))
            self._notes.append(f"its columns are read as {fields}. If that is wrong, set stream.columns.")
            return indices
        for column in block:
            # Rounded times may all be equal, and are then the reason why no column is recognized as the time.
            if column.dtype.kind == "f" and np.spacing(column[0]) > 1 and np.ptp(column) <= 8 * np.spacing(column[0]):
                self._errors.append(
                    f"it is stored as {column.dtype.name}, which has steps of {np.spacing(column[0]):g} at"
                    f" {column[0]:.6g}. Export the times again as int64 or float64."
                )
        self._errors.append(
            f"it does not specify which of its {len(names)} columns are t, x, y and p."
            " Name each in stream.columns, such as t,x,y,p, with _ for any other."
        )
        return None

    def _resolve_time_unit(self, block: Block, time_index: int) -> str:
        """Return the unit from the file, from `stream.time_unit`, or from the values; "" if it is unknown."""
        times = block[time_index]
        configured_unit = self._config.time_unit
        unit = self._source.time_unit or columns.parse_time_unit(self._source.column_names[time_index])
        if unit and configured_unit not in (None, unit):
            self._notes.append(f"its times are {columns.TIME_UNITS[unit]}, so stream.time_unit is not used.")
        if unit := unit or configured_unit:
            if unit in ("us", "ns") and (times != np.floor(times)).any():
                is_implausible = np.ptp(times) < len(times) / 100 or (np.diff(times) < -100).any()
                messages = self._errors if is_implausible else self._notes
                messages.append(
                    f"its times in {unit} have fractions. Check the header's unit or stream.time_unit, and check the"
                    " file for thousands separators."
                )
            return unit
        if unit := columns.infer_time_unit(times):
            unit_name = columns.TIME_UNITS[unit]
            self._notes.append(f"its times are read as {unit_name}. If that is wrong, set stream.time_unit.")
            return unit
        self._errors.append(
            f"it does not store its time unit (the first {len(times):,} times range from {times[0]:.16g}"
            f" to {times[-1]:.16g}). Set stream.time_unit to s, ms, us or ns."
        )
        if times.dtype.kind == "f" and np.spacing(times[-1]) > 1:
            self._errors.append(
                f"its times are {times.dtype.name}, which has steps of {np.spacing(times[-1]):g} there."
            )
        return ""

    def _check_time_resolution(self, times: np.ndarray) -> None:
        try:
            precision.check_time_resolution(times, self._time_unit, self._config.max_time_step_ms)
        except ValueError as error:
            raise UserError(f"{self.path}: {error}.") from None

    def _sort_blocks(self) -> Iterator[Events]:
        buffer = ReorderBuffer(self._config.reorder_ms)
        self._reorder_buffer = buffer
        try:
            yield from map(buffer.push, self._decode_blocks())
        except ClockJumpError as error:
            raise UserError(f"{self.path}: {error}") from None
        yield buffer.flush()

    def _decode_blocks(self) -> Iterator[Events]:
        """Yield each block's events that lie inside the sensor."""
        # A camera format defines its polarities, and a setting meant for another file must not invert them.
        polarity_decoder = columns.PolarityDecoder(self._config.polarities if self._source.column_names else ())
        for block in self._read_blocks():
            x, y, t, p = (block[index] for index in self._column_indices or ())
            columns.check_integer_coordinates(x, y)
            self._check_time_resolution(t)
            t = columns.convert_to_microseconds(t, self._time_unit) + self._source.time_offset
            events = columns.drop_outside_events(Events(x, y, t, polarity_decoder.decode(p)), self.size)
            self.dropped_count += len(t) - len(events.t)
            yield events


def open_recording(path: Path, config: StreamConfig) -> Recording:
    """Open `path` in the format of its suffix. `config` supplies the properties that the file does not store."""
    if path.suffix.lower() not in _INPUT_FORMATS:
        raise UserError(f"{path}: unsupported recording format. Expected one of {', '.join(READABLE_SUFFIXES)}.")
    return Recording(path, config)
