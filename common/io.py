"""Atomic writes of files and directories."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import mkdtemp

from safetensors import SafetensorError

from segwright.common.errors import UserError, wrap_write_errors

TEMPORARY_PREFIX = ".segwright-draft-"  # stored: directories of earlier releases have leftovers with this prefix


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path next to `path`. Rename it to `path` on success, and delete it on an exception."""
    with wrap_write_errors(path, SafetensorError):
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_directory = Path(mkdtemp(prefix=TEMPORARY_PREFIX, dir=path.parent))
        try:
            temporary_path = temporary_directory / path.name
            yield temporary_path
            sync_to_disk(temporary_path)
            temporary_path.replace(path)
            sync_to_disk(path.parent)
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)


@contextmanager
def create_empty_directory(path: Path) -> Iterator[Path]:
    """Yield a directory to fill, which becomes `path`. Raise `UserError` unless `path` is absent or empty."""
    check_absent_or_empty(path)
    # An existing directory may be a mount point or the working directory, and so cannot be replaced.
    context = nullcontext(path) if path.exists() else atomic_write(path)
    with wrap_write_errors(path), context as directory:
        directory.mkdir(exist_ok=True)
        yield directory


def check_absent_or_empty(path: Path) -> None:
    """Raise `UserError` if `path` exists and is not an empty directory."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path}: already exists and is not empty. Name a new directory.")


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def remove_temporary_files(directory: Path) -> None:
    """Delete what a killed `atomic_write` left in `directory`. No other process may be writing to it."""
    for path in directory.glob(f"{TEMPORARY_PREFIX}*"):
        shutil.rmtree(path, ignore_errors=True)


def get_cache_directory() -> Path:
    """Return the directory for downloads and indices. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "segwright"


def sync_to_disk(path: Path) -> None:
    """Return once the file or directory `path` would survive a power failure."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
