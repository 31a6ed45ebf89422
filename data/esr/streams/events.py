"""Types and settings that the readers and writers of all event formats use."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib import import_module
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import Field, field_validator

from segwright.common.config import Config
from segwright.common.errors import UserError

MAX_SENSOR_LENGTH = 8192  # pixels along one axis
CHUNK_SIZE = 1 << 16  # events

type Size = tuple[int, int]  # height, width
type Block = Sequence[np.ndarray]  # columns of equal length, in the file's order and types


class Events(NamedTuple):
    """Events as four columns of equal length."""

    x: np.ndarray  # int16
    y: np.ndarray  # int16, from the top row
    t: np.ndarray  # int64 microseconds on the recording's clock
    p: np.ndarray  # bool; True for an increase of brightness

    def select(self, indices: slice | np.ndarray) -> "Events":
        """Return the events at `indices`: a slice, an index array or a boolean mask."""
        return Events(self.x[indices], self.y[indices], self.t[indices], self.p[indices])


def concatenate_events(chunks: Iterable[Events]) -> Events:
    """Return one or more chunks as a single chunk."""
    return Events(*map(np.concatenate, zip(*chunks, strict=True)))


def create_empty_events() -> Events:
    """Return zero events with the column types of `Events`."""
    return Events(np.zeros(0, np.int16), np.zeros(0, np.int16), np.zeros(0, np.int64), np.zeros(0, bool))


class StreamConfig(Config):
    """Properties that a recording may not store. A value in the file takes precedence over the setting."""

    width: int | None = Field(default=None, ge=1, le=MAX_SENSOR_LENGTH)
    """The sensor's width, for a file that does not store it."""
    height: int | None = Field(default=None, ge=1, le=MAX_SENSOR_LENGTH)
    """The sensor's height, for a file that does not store it."""
    time_unit: Literal["s", "ms", "us", "ns"] | None = None
    """The unit of the times, if the file neither stores it nor makes it evident."""
    columns: tuple[str, ...] = ()
    """The columns of a table without a header, such as `t,x,y,p`. Other names, such as `_`, skip a column."""
    polarities: tuple[int, ...] = ()
    """The values for darker and brighter. Default: 0 or -1, and 1."""
    level: str | None = None
    """The level to read from a file in the authors' HDF5 layout. Default: the finest that has events."""
    dataset: str | None = None
    """The path of the events in an HDF5 file with several streams, such as `davis/right/events`."""
    max_time_step_ms: float = Field(default=1, gt=0)
    """Times that are rounded to coarser steps than this are an error."""
    reorder_ms: float = Field(default=10, ge=0, le=60_000)
    """The maximum delay of an event that is sorted into order. A clock that jumps back further is an error."""

    resume_mutable_fields = ("max_time_step_ms",)

    @field_validator("columns")
    @classmethod
    def _check_column_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        names = tuple(name.lower() for name in names)
        if names and any(names.count(name) != 1 for name in Events._fields):
            raise ValueError("name t, x, y and p once each, and use _ for any other column")
        return names

    @field_validator("polarities")
    @classmethod
    def _check_polarities(cls, values: tuple[int, ...]) -> tuple[int, ...]:
        if values and (len(values) != 2 or values[0] == values[1]):
            raise ValueError("expected two different values, for darker and for brighter, such as 0,255")
        return values


class EventSource(NamedTuple):
    """The raw event table of a file, and the metadata that the file stores."""

    read_blocks: Callable[[], Iterator[Block]]
    size: Size | None = None
    time_unit: str | None = None
    column_names: Sequence[str] = ()  # "" for an unnamed column; empty for a camera format, which has x, y, t and p
    time_offset: int = 0  # microseconds, added to every timestamp
    notes: Sequence[str] = ()


def import_optional(module_name: str, purpose: str) -> Any:
    """Return a module of the `events` extra, or raise a UserError that starts with `purpose`."""
    try:
        return import_module(module_name)
    except ImportError:
        raise UserError(f'{purpose} needs {module_name}. Run `pip install "segwright[events]"`.') from None
