"""The exception for bad input, and helpers that build its messages."""

import difflib
import re
import struct
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from tokenize import TokenError
from zipfile import BadZipFile

MIN_GROUP_SIZE = 4  # fewer messages of one cause are shown separately
MAX_GROUP_NAMES = 50
# In characters. A message may quote a line or a name from a damaged file.
MAX_CAUSE_LENGTH = 1000
MAX_ITEM_LENGTH = 300
# What the standard library and NumPy raise on corrupt bytes
_PARSE_EXCEPTIONS = (
    *(OSError, ValueError, EOFError, MemoryError, OverflowError, RecursionError, NotImplementedError, SyntaxError),
    *(struct.error, zlib.error, BadZipFile, TokenError),
)
# Local to the calling context, so that a command's collection never affects other threads of an application
_error_collector: ContextVar[list[str] | None] = ContextVar("error_collector", default=None)


class UserError(Exception):
    """An error that the user can fix. Commands print it without a traceback and exit with status 2."""


@contextmanager
def collect_errors(messages: list[str] | None) -> Iterator[None]:
    """Within the block, `report_data_error` and `skip_on_data_error` append to `messages` instead of raising.

    Args:
        messages: The list to append to. None restores raising within the block.
    """
    token = _error_collector.set(messages)
    try:
        yield
    finally:
        _error_collector.reset(token)


def report_data_error(message: str, each: Iterable[str] = ()) -> None:
    """Raise `UserError` for an error that the caller could skip, or record it if errors are being collected.

    Args:
        message: The error message.
        each: If `message` summarizes several errors, their separate messages, which are recorded in its place.
    """
    messages = _error_collector.get()
    if messages is None:
        raise UserError(message) from None
    messages.extend(list(each) or [message])


@contextmanager
def skip_on_data_error() -> Iterator[None]:
    """If errors are being collected, record a `UserError` of the block and continue after it."""
    try:
        yield
    except UserError as error:
        if _error_collector.get() is None:
            raise
        report_data_error(str(error))


@contextmanager
def wrap_read_errors(path: Path, file_type: str, *exception_types: type[Exception]) -> Iterator[None]:
    """Convert a failure to open or parse a file into a `UserError` that names it.

    Args:
        path: The file that the block reads.
        file_type: What the file should be, with its article, such as "an image".
        exception_types: What the parser raises on corrupt input, besides the standard library's exceptions.
    """
    caught_types: tuple[type[Exception], ...] = *_PARSE_EXCEPTIONS, *exception_types
    try:
        yield
    except FileNotFoundError:
        raise UserError(f"{path}: no such file. Expected {file_type} there.") from None
    except caught_types as error:
        cause = _shorten_text(_describe_parse_error(error).rstrip("."), MAX_CAUSE_LENGTH)
        remedy = "Save it with the encoding UTF-8" if cause.endswith("not UTF-8 text") else "Repair or replace the file"
        raise UserError(f"{path}: cannot be read as {file_type}: {cause}. {remedy}.") from None


def _describe_parse_error(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return "it is not UTF-8 text"
    if isinstance(error, KeyError):
        key = re.sub(r'"Unable to .*\(object (.*) doesn.t exist\)"', r"\1", str(error))  # h5py's wording
        return f"it has no {key}"
    return str(error) or "it ends early"


def _shorten_text(text: str, max_length: int) -> str:
    """Return `text`, or only its start and its end if it has more than `max_length` characters."""
    return text if len(text) <= max_length else f"{text[: max_length // 2]} ... {text[-max_length // 2 :]}"


def check_size(size: int, limit: int, unit: str) -> None:
    """Raise `ValueError` if `size` exceeds `limit`. Call it within `wrap_read_errors`, before allocating."""
    if size > limit:
        raise ValueError(f"it has {size:,} {unit}, and the limit is {limit:,}")


@contextmanager
def wrap_write_errors(path: Path, *exception_types: type[Exception]) -> Iterator[None]:
    """Convert an `OSError`, or one of `exception_types`, into a `UserError` that names `path`."""
    caught_types: tuple[type[Exception], ...] = OSError, *exception_types
    try:
        yield
    except caught_types as error:
        raise UserError(f"{path}: cannot be written: {error}. Check free space and permissions.") from None


def group_messages(messages: Iterable[str]) -> list[str]:
    """Return `messages` with each cause that repeats over many files once, followed by their count and their names.

    A message has the form "<file>: <cause>". Causes are the same if they differ only in numbers and paths.
    """
    groups = defaultdict(list)
    for message in messages:
        subject, _, cause = message.partition(": ")
        cause = cause.replace(subject, "/")  # it may contain spaces
        words = ["" if re.search(r"[/\d]", word) else word for word in (cause or message).split()]
        groups[" ".join(words)].append(message)
    lines = []
    for group in groups.values():
        if len(group) < MIN_GROUP_SIZE:
            lines += group
            continue
        other_names = format_list([message.partition(": ")[0] for message in group[1:]], MAX_GROUP_NAMES)
        lines.append(f"{group[0]} This applies to {len(group):,} files. The others: {other_names}.")
    return lines


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that offers the valid name closest to `name`, or all of them if none is close."""
    names = list(valid_names)
    matches = difflib.get_close_matches(name, names, n=1)
    return f"Did you mean {matches[0]}?" if matches else f"Choose from {format_list(names, max_count=30)}."


def format_list(items: Sequence[object], max_count: int = 5) -> str:
    """Return the first `max_count` items, separated by commas, and the number of the remaining ones."""
    text = ", ".join(_shorten_text(str(item), MAX_ITEM_LENGTH) for item in items[:max_count])
    return text if len(items) <= max_count else f"{text} and {len(items) - max_count:,} more"
