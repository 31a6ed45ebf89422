"""Read and write Prophesee's RAW (EVT 2.0 and 3.0) and DAT files: https://docs.prophesee.ai/stable/data/.

faery is not used here: it stops at an event outside the sensor, and it hides a clock that jumps back.
"""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from segwright.common.errors import UserError
from segwright.data.esr.streams.binary import WrappingCounter, read_header, read_words
from segwright.data.esr.streams.events import Block, Events, EventSource, Size, StreamConfig

# Word types of EVT 3.0. _TIME_HIGH and _IGNORED_TYPES are the same in EVT 2.0.
_ROW = 0
_SINGLE_EVENT = 2
_VECTOR_BASE = 3
_VECTOR_8 = 5  # the last type that has events; type 4 is a vector of 12 pixels
_TIME_LOW = 6
_TIME_HIGH = 8
_IGNORED_TYPES = 10, 14, 15  # triggers and status reports
_VECTOR_WIDTHS = np.array([0, 0, 0, 0, 12, 8])  # pixels, indexed by word type

# The event type and event size that follow a DAT header
_DAT_CD_EVENTS = b"\x0c\x08"
_DAT_2D_EVENTS = b"\x00\x08"


def open_raw(path: Path, _: StreamConfig) -> EventSource:
    """Open a RAW file in the encoding EVT 2.0 or EVT 3.0."""
    header, size, time_offset = _parse_header(path)
    match = re.search(rb"^% (?:evt |format evt)([\d.]{1,9})", header, re.MULTILINE)
    if not match:
        raise ValueError("its header names no encoding, such as `% evt 3.0`")
    version = match[1].decode().removesuffix(".0")
    if version not in ("2", "3"):
        raise UserError(f"{path}: is in EVT {version}, and only EVT 2.0 and 3.0 can be read. Convert it to DAT.")

    def read_blocks() -> Iterator[Block]:
        if version == "2":
            return _decode_evt2(_skip_untimed_words(read_words(path, len(header), "<u4")))
        return _decode_evt3(_skip_untimed_words(read_words(path, len(header), "<u2")))

    return EventSource(read_blocks, size, "us", time_offset=time_offset)


def open_dat(path: Path, _: StreamConfig) -> EventSource:
    """Open a DAT file of version 2."""
    header, size, time_offset = _parse_header(path)
    if not re.search(rb"^% version 2\b", header, re.MULTILINE):
        raise ValueError("its header lacks the line `% Version 2`")
    with path.open("rb") as file:
        file.seek(len(header))
        if file.read(2) not in (_DAT_CD_EVENTS, _DAT_2D_EVENTS):
            raise ValueError("it does not contain brightness changes (CD events)")

    def read_blocks() -> Iterator[Block]:
        clock = WrappingCounter(32)
        for words in read_words(path, len(header) + 2, "2<u4"):
            times, addresses = words.T
            yield addresses & 0x3FFF, addresses >> 14 & 0x3FFF, clock.unwrap(times), addresses >> 28

    return EventSource(read_blocks, size, "us", time_offset=time_offset)


def write_raw(path: Path, size: Size, chunks: Iterator[Events]) -> None:
    """Write EVT 2.0. Its clock runs for hours, whereas that of EVT 3.0 overflows after 17 seconds."""
    time_offset, chunks = _peek_time_offset(chunks)
    height, width = size
    header = (
        f"% evt 2.0\n% format EVT2;height={height};width={width}\n% geometry {width}x{height}\n"
        f"% t0 {time_offset}\n% end\n"
    )
    with path.open("wb") as file:
        file.write(header.encode())
        for events in chunks:
            x, y, t, p = (column.astype(np.int64) for column in events._replace(t=events.t - time_offset))
            event_words = p << 28 | (t & 63) << 22 | x << 11 | y
            tick_indices = np.flatnonzero(np.diff(t >> 6, prepend=-1))
            words = np.insert(event_words, tick_indices, _TIME_HIGH << 28 | t[tick_indices] >> 6)
            file.write(words.astype("<u4").tobytes())


def write_dat(path: Path, size: Size, chunks: Iterator[Events]) -> None:
    """Write a DAT file of version 2."""
    time_offset, chunks = _peek_time_offset(chunks)
    height, width = size
    header = f"% Data file containing CD events\n% Version 2\n% Width {width}\n% Height {height}\n% T0 {time_offset}\n"
    with path.open("wb") as file:
        file.write(header.encode() + _DAT_CD_EVENTS)
        for events in chunks:
            x, y, t, p = (column.astype("<u4") for column in events._replace(t=events.t - time_offset))
            file.write(np.column_stack([t, p << 28 | y << 14 | x]).tobytes())


def _parse_header(path: Path) -> tuple[bytes, Size | None, int]:
    """Return the header in lower case, the sensor size, and the time offset in microseconds."""
    header = read_header(path, rb"% .*\n", b"% end").lower()

    def find_integer(pattern: bytes) -> int | None:
        match = re.search(pattern, header, re.MULTILINE)
        return int(match[1]) if match else None

    width = find_integer(rb"(?:^% width |;width=|^% geometry )(\d{1,18})")
    height = find_integer(rb"(?:^% height |;height=|^% geometry \d+x)(\d{1,18})")
    size = None if width is None or height is None else (height, width)
    return header, size, find_integer(rb"^% t0 (\d{1,18})\b") or 0


def _peek_time_offset(chunks: Iterator[Events]) -> tuple[int, Iterator[Events]]:
    """Return the header's time offset, and an iterator over all `chunks`.

    As in faery, a start after the first minute goes into the header. Other readers then count from zero.
    """
    first_chunk = next(chunks, None)
    if first_chunk is None:
        return 0, chunks
    start_time = int(first_chunk.t[0])
    return start_time if start_time >= 60e6 else 0, chain([first_chunk], chunks)


def _skip_untimed_words(blocks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """Skip the words before the first TIME_HIGH word: a recording can start anywhere in the camera's stream."""
    words = None
    for words in blocks:
        is_time_high = words >> (8 * words.itemsize - 4) == _TIME_HIGH
        if is_time_high.any():
            yield words[is_time_high.argmax() :]
            yield from blocks
            return
    if words is not None:
        raise ValueError("it has no timestamp word")


def _check_word_types(word_types: np.ndarray, valid_types: tuple[int, ...]) -> None:
    """RAW has no checksum, so an unknown word type is the best indication of damage."""
    valid_mask = sum(1 << word_type for word_type in (*valid_types, *_IGNORED_TYPES))
    if int(np.bitwise_or.reduce(1 << word_types)) & ~valid_mask:
        raise ValueError("it has words of an unknown type")


class _Register:
    """A decoder value that some words set and later words read. It persists between blocks."""

    def __init__(self, value: int = 0) -> None:
        self.value = value

    def fill_forward(
        self, is_setter: np.ndarray, values: np.ndarray, reader_indices: np.ndarray | slice = slice(None)
    ) -> np.ndarray:
        """Return the register's value at `reader_indices`, when the words in `is_setter` assign `values`."""
        history = np.concatenate([[self.value], values])
        self.value = int(history[-1])
        return np.asarray(history.take(np.cumsum(is_setter, dtype=np.int32)[reader_indices]))


def _decode_evt2(blocks: Iterator[np.ndarray]) -> Iterator[Block]:
    clock = WrappingCounter(28)
    time_high = _Register()
    for words in blocks:
        word_types = words >> 28
        _check_word_types(word_types, (0, 1, _TIME_HIGH))
        is_time_high = word_types == _TIME_HIGH
        event_indices = np.flatnonzero(word_types <= 1)
        events = words[event_indices]
        high_bits = time_high.fill_forward(is_time_high, clock.unwrap(words[is_time_high] & 0xFFFFFFF), event_indices)
        yield events >> 11 & 0x7FF, events & 0x7FF, high_bits << 6 | events >> 22 & 63, events >> 28


def _decode_evt3(blocks: Iterator[np.ndarray]) -> Iterator[Block]:
    clock = WrappingCounter(12, max_gap=1024)
    time_high = _Register(-1)
    time = _Register()
    polarity = _Register()
    # These two are outside the sensor until a word sets them.
    row = _Register(-1)
    base_column = _Register(-(2**40))
    for words in blocks:
        word_types = words >> 12
        _check_word_types(word_types, (_ROW, *range(_SINGLE_EVENT, _TIME_HIGH + 1)))
        payloads = words & 0xFFF
        event_indices = np.flatnonzero((word_types >= _SINGLE_EVENT) & (word_types <= _VECTOR_8))

        # The camera repeats TIME_HIGH, which clears the low bits only when its value changes.
        sets_time = (word_types == _TIME_HIGH) | (word_types == _TIME_LOW)
        time_payloads = payloads[sets_time]
        is_high = word_types[sets_time] == _TIME_HIGH
        previous_high = time_high.value
        high_bits = time_high.fill_forward(is_high, clock.unwrap(time_payloads[is_high]))
        changes_time = ~is_high | (np.diff(high_bits, prepend=previous_high) != 0)
        sets_time[sets_time] = changes_time
        timestamps = high_bits << 12 | np.where(is_high, 0, time_payloads)
        t = time.fill_forward(sets_time, timestamps[changes_time], event_indices)
        is_row = word_types == _ROW
        y = row.fill_forward(is_row, payloads[is_row] & 0x7FF, event_indices)

        # A vector is a bit mask of the 12 or 8 pixels from the base column, which then advances by that width.
        word_types = word_types[event_indices]
        payloads = payloads[event_indices]
        is_base = word_types == _VECTOR_BASE
        is_single = word_types == _SINGLE_EVENT
        widths = _VECTOR_WIDTHS.take(word_types)
        offsets = np.cumsum(widths) - widths
        vector_x = base_column.fill_forward(is_base, (payloads[is_base] & 0x7FF) - offsets[is_base]) + offsets
        base_column.value += int(widths.sum())
        x = np.where(is_single, payloads & 0x7FF, vector_x)
        p = np.where(is_single, payloads >> 11, polarity.fill_forward(is_base, payloads[is_base] >> 11))
        masks = (payloads & (1 << widths) - 1).astype("<u2")
        masks[is_single] = 1
        set_bits = np.flatnonzero(np.unpackbits(masks.view(np.uint8), bitorder="little").view(bool))
        word_indices = set_bits >> 4
        yield x[word_indices] + (set_bits & 15), y[word_indices], t[word_indices], p[word_indices]
