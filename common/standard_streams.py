"""Standard output and standard error at the level of file descriptors: closed pipes, and output of native libraries."""

import io
import os
import sys
import threading
from collections.abc import Buffer, Iterator
from contextlib import contextmanager

STDERR_DESCRIPTOR = 2
_REDIRECTION_LOCK = threading.RLock()


def replace_standard_streams() -> None:
    """Replace `sys.stdout` and `sys.stderr` by streams that discard output once their pipe is closed.

    Each writes to a duplicate of its descriptor, so Python's messages still appear while descriptor 2 is redirected.
    A stream that the caller has already replaced is left as it is.
    """
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout is sys.__stdout__:
        sys.stdout = _duplicate_stream(sys.stdout)
    if isinstance(sys.stderr, io.TextIOWrapper) and sys.stderr is sys.__stderr__:
        sys.stderr = _duplicate_stream(sys.stderr)


def redirect_to_null(descriptor: int) -> None:
    """Discard everything that is written to a file descriptor from now on.

    Args:
        descriptor: The descriptor to point at the null device.
    """
    null_descriptor = os.open(os.devnull, os.O_WRONLY)
    if null_descriptor != descriptor:  # equal if `descriptor` was closed
        os.dup2(null_descriptor, descriptor)
        os.close(null_descriptor)


@contextmanager
def suppress_native_stderr() -> Iterator[None]:
    """Discard what is written to descriptor 2 within the block. It affects all threads, so keep the block short."""
    if sys.__stderr__ is None:  # started with descriptor 2 closed, which may now belong to any file
        yield
        return
    with _REDIRECTION_LOCK:
        saved_descriptor = os.dup(STDERR_DESCRIPTOR)
        try:
            redirect_to_null(STDERR_DESCRIPTOR)
            yield
        finally:
            os.dup2(saved_descriptor, STDERR_DESCRIPTOR)
            os.close(saved_descriptor)


class _PipeWriter(io.FileIO):
    """Writes to a duplicate of a descriptor, and discards output once the reader has closed the pipe."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(os.dup(descriptor), "w", closefd=False)
        self._original_descriptor = descriptor

    def write(self, data: Buffer, /) -> int:
        try:
            return super().write(data)
        except (BrokenPipeError, ConnectionResetError):
            redirect_to_null(self.fileno())
            redirect_to_null(self._original_descriptor)  # Python flushes the original stream at exit
            return super().write(data)


def _duplicate_stream(stream: io.TextIOWrapper) -> io.TextIOWrapper:
    try:
        stream.flush()
    except BrokenPipeError:
        redirect_to_null(stream.fileno())
    writer = io.BufferedWriter(_PipeWriter(stream.fileno()))
    return io.TextIOWrapper(writer, stream.encoding, stream.errors, line_buffering=True)
