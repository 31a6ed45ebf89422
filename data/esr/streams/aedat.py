"""Read AEDAT 4 and Event Stream files with faery, and AEDAT 2.0 of DAVIS cameras and v2e. Write AEDAT 4."""

import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from segwright.common.errors import UserError
from segwright.common.standard_streams import suppress_native_stderr
from segwright.data.esr.streams.binary import WrappingCounter, read_header, read_words
from segwright.data.esr.streams.events import Block, Events, EventSource, Size, StreamConfig, import_optional

_DAVIS_SIZES = {b"240": (180, 240), b"346": (260, 346), b"640": (480, 640)}
_DVS640_SIZE = 480, 640
_DAVIS_UNUSED_BITS = 0x3F8  # zero in an event and in a trigger, whose type is in the lowest bits
_AEDAT2_REMEDY = "Supported are DAVIS240, 346 and 640, and files of v2e. Convert it to AEDAT 4 or text."
_MIN_BLOCK_EVENTS = 2**16  # a packet has a few thousand, and consumers have a fixed cost for each block
_AEDAT4_HEADER_START = 18  # after the version line and the header's length


def open_aedat(path: Path, config: StreamConfig) -> EventSource:
    """Open an AEDAT 4 file, or an AEDAT 2.0 file of a DAVIS camera or of v2e."""
    with path.open("rb") as file:
        prefix = file.read(1 << 20)
    version_match = re.match(rb"#!AER-DAT(\d\.\d)", prefix)
    if not version_match:
        raise ValueError("it does not start with #!AER-DAT and a version")
    if version_match[1] == b"4.0":
        # faery trusts this text, and bytes that are not UTF-8 can end the process.
        description = re.search(rb"<dv\b.*?</dv>", prefix, re.DOTALL)
        if not description or "\ufffd" in description[0].decode(errors="replace"):
            raise ValueError("its header is damaged")
        _check_aedat4_lengths(path)
        return open_with_faery(path, config, "aedat")
    if version_match[1] != b"2.0":
        raise UserError(
            f"{path}: AEDAT {version_match[1].decode()} is not supported, only 2.0 and 4. Convert it to AEDAT 4."
        )
    return _open_aedat2(path, config)


def _open_aedat2(path: Path, config: StreamConfig) -> EventSource:
    """The bit layout depends on the chip. If the header names none, the addresses must fit the configured size."""
    header = read_header(path, rb"#[^\x00-\x08\x0e-\x1f]*\n", b"#End Of ASCII Header")
    chip = re.search(rb"AEChip:[ \t]*(\S{1,200})", header, re.IGNORECASE)
    davis = re.search(rb"AEChip:.*davis(240|346|640)", header, re.IGNORECASE)
    if chip and not davis:
        chip_name = chip[1].decode(errors="replace").rpartition(".")[2]
        raise UserError(f"{path}: AEDAT 2.0 of the chip {chip_name} is not supported. {_AEDAT2_REMEDY}")
    if davis:
        height, width = _DAVIS_SIZES[davis[1]]
    elif config.height and config.width:
        height = config.height
        width = config.width
    else:
        raise UserError(f"{path}: its header names no chip, and so no sensor size. Set stream.width and stream.height.")
    first_addresses = next(read_words(path, len(header), "2>u4"), np.zeros((0, 2), np.uint32))[:, 0]
    # v2e writes 640×480 in the layout of jAER's DVS640, which has 21 bits.
    is_dvs640 = not davis and (height, width) == _DVS640_SIZE and not (first_addresses >> 21).any()

    def read_blocks() -> Iterator[Block]:
        clock = WrappingCounter(32)
        for words in read_words(path, len(header), "2>u4"):
            if is_dvs640:
                addresses, times = words.astype(np.int64).T
                columns = [addresses >> 1 & 0x3FF, addresses >> 11, addresses & 1]
            else:
                if not davis and (words[words[:, 0] >> 31 == 0, 0] & _DAVIS_UNUSED_BITS).any():
                    raise UserError(f"{path}: names no chip, and its address layout is not supported. {_AEDAT2_REMEDY}")
                # Bit 31 marks frame and IMU samples, and bit 10 marks triggers.
                addresses, times = words[words[:, 0] & 0x80000400 == 0].astype(np.int64).T
                columns = [addresses >> 12 & 0x3FF, addresses >> 22, addresses >> 11 & 1]
            x, y, polarities = columns
            # Both axes are mirrored, so a wrong size would shift every event.
            if not davis and len(x) and (x.max() >= width or y.max() >= height):
                raise UserError(
                    f"{path}: its addresses need a sensor of at least {x.max() + 1}×{y.max() + 1}, got"
                    f" {width}×{height}. Correct stream.width and stream.height."
                )
            yield width - 1 - x, height - 1 - y, clock.unwrap(times), polarities

    return EventSource(read_blocks, (height, width), "us")


def _check_aedat4_lengths(path: Path) -> None:
    """Reject a length that exceeds the file. faery allocates up to 4 GB for one before it reads."""
    file_size = path.stat().st_size
    with path.open("rb", buffering=0) as file:

        def read_integer(format_code: str, position: int) -> int:
            length = struct.calcsize(format_code)
            if not 0 <= position <= file_size - length:
                raise ValueError("it ends early, or its header is damaged")
            file.seek(position)
            return int(struct.unpack(format_code, file.read(length))[0])

        # The header is a FlatBuffers table with the compression, the position of the index and the description.
        header_end = _AEDAT4_HEADER_START + read_integer("<I", _AEDAT4_HEADER_START - 4)
        table = _AEDAT4_HEADER_START + read_integer("<I", _AEDAT4_HEADER_START)
        field_offsets = table - read_integer("<i", table)
        index_field = read_integer("<H", field_offsets + 6)
        index_position = read_integer("<q", table + index_field) if index_field else -1
        description_field = table + read_integer("<H", field_offsets + 8)
        description = description_field + read_integer("<I", description_field)
        if not description + 4 + read_integer("<I", description) <= header_end <= file_size:
            raise ValueError("it ends early, or its header is damaged")
        # A packet is a track ID, a length and the data. Packets end at the index, or at the end of a file without one.
        position = header_end
        while position != index_position and position + 8 <= file_size:
            position += 8 + read_integer("<I", position + 4)
            if position > file_size:
                raise ValueError("it ends early")


def open_with_faery(path: Path, _: StreamConfig, file_type: str = "es") -> EventSource:
    """Open a file of faery's `file_type`: "es" or "aedat"."""
    faery = import_optional("faery", f"{path}: reading it")
    notes = []
    with _wrap_faery_errors():
        stream = faery.events_stream_from_file(path, file_type=file_type)
        if file_type == "aedat":
            with faery.aedat.Decoder(path) as decoder:
                event_tracks = [track for track in decoder.tracks() if track.data_type == "events"]
                if len(event_tracks) > 1:
                    notes.append(f"it has events of {len(event_tracks)} cameras, and only the first is read.")

    def read_blocks() -> Iterator[Block]:
        with _wrap_faery_errors():
            packets = iter(stream)
        while True:
            # The yield is outside this context, or the consumer's standard error would be discarded too.
            with _wrap_faery_errors():
                block = _take_packets(packets)
            if not block:
                return
            yield [np.concatenate([packet[name] for packet in block]) for name in ("x", "y", "t", "on")]

    width, height = stream.dimensions()
    return EventSource(read_blocks, (height, width), "us", notes=notes)


def _take_packets(packets: Iterator[np.ndarray]) -> list[np.ndarray]:
    """Return the next packets, until they have `_MIN_BLOCK_EVENTS` events."""
    block = []
    event_count = 0
    for packet in packets:
        block.append(packet)
        event_count += len(packet)
        if event_count >= _MIN_BLOCK_EVENTS:
            break
    return block


def write_aedat4(path: Path, size: Size, chunks: Iterator[Events]) -> None:
    """Write an AEDAT 4 file with one packet for each chunk."""
    faery = import_optional("faery", "Writing .aedat4")
    packets = (np.rec.fromarrays([t, x, y, p], faery.EVENTS_DTYPE) for x, y, t, p in chunks)
    try:
        faery.file_encoder.events_to_file(packets, path, size[::-1], file_type="aedat", use_write_suffix=False)
    except RuntimeError as error:  # faery reports a full disk as RuntimeError
        raise OSError(error) from error


@contextmanager
def _wrap_faery_errors() -> Iterator[None]:
    """Convert faery's bare exceptions and Rust panics to ValueError, and discard what a panic prints."""
    try:
        with suppress_native_stderr():
            yield
    except BaseException as error:
        if type(error).__name__ == "PanicException":
            raise ValueError("it is damaged") from None
        if not isinstance(error, Exception):
            raise
        raise ValueError("it ends early" if "fill whole buffer" in str(error) else error) from None
