"""Read and write event-camera recordings in chunks."""

from segwright.data.esr.streams.events import Events, StreamConfig
from segwright.data.esr.streams.reader import READABLE_SUFFIXES, Recording, open_recording
from segwright.data.esr.streams.writer import WRITABLE_SUFFIXES, check_writable, write_recording

__all__ = [
    "READABLE_SUFFIXES",
    "WRITABLE_SUFFIXES",
    "Events",
    "Recording",
    "StreamConfig",
    "check_writable",
    "open_recording",
    "write_recording",
]
