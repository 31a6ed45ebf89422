"""Read a data set as release 0.1.0 did: without its files of unsupported formats, and only the first page of an image.

Elsewhere both are errors. They are not for a resumed run or for weights of that release, whose samples must not change.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from segwright.common.errors import format_list
from segwright.common.logging import log

# Forked loader workers inherit it. None means that partial inputs are errors.
_partial_paths: ContextVar[set[Path] | None] = ContextVar("partial_paths", default=None)


@contextmanager
def allow_partial_inputs(*, is_enabled: bool) -> Iterator[set[Path]]:
    """Yield a set to which `accept_partial_inputs` adds the files that it accepts within the block."""
    paths: set[Path] = set()
    token = _partial_paths.set(paths if is_enabled else None)
    try:
        yield paths
    finally:
        _partial_paths.reset(token)


def accept_partial_inputs(paths: Sequence[Path], consequence: str) -> bool:
    """Return whether `paths` may be skipped or read in part. If so, warn once about each, with the `consequence`."""
    accepted_paths = _partial_paths.get()
    if accepted_paths is None:
        return False
    if new_paths := [path for path in paths if path not in accepted_paths]:
        accepted_paths.update(new_paths)
        log.warning(f"{format_list(new_paths, 20)}: {consequence}, so that the run's samples stay the same.")
    return True
