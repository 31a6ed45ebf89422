"""The manifest of an output directory: a JSON line for each file, with its checksum and its origin."""

import fcntl
import hashlib
import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from segwright.common.errors import wrap_read_errors, wrap_write_errors
from segwright.common.io import atomic_write

MANIFEST_FILE = ".segwright-manifest.jsonl"


class ManifestEntry(NamedTuple):
    """One line of the manifest. The field names are stored keys, and the last line of a `path` is the valid one."""

    path: str  # relative to the directory
    sha256: str | None = None  # None: the file was removed
    command: str | None = None
    input: str | None = None  # absolute; None if the output belongs to no particular input
    relative_input: str | None = None  # identifies the input after it moved together with the directory
    weights: str | None = None
    weights_checksum: str | None = None
    job: str | None = None  # a fingerprint of everything that determines the contents
    stamp: str | None = None  # the size and the modification time, of a large file only
    # The line is written before the file is replaced, so after a kill the file may still have this checksum.
    previous_sha256: str | None = None

    def encode_line(self) -> bytes:
        """Return the entry as a line of JSON, without the fields that are None."""
        fields = {name: value for name, value in self._asdict().items() if value is not None}
        return json.dumps(fields).encode() + b"\n"


def read_manifest(directory: Path) -> dict[str, ManifestEntry]:
    """Return the entry of each recorded file, by its relative path. A directory without a manifest has none."""
    path = directory / MANIFEST_FILE
    if not path.is_file():
        return {}
    entries = {}
    with wrap_read_errors(path, "a manifest"), path.open("rb") as file:
        for line in file:
            # A kill can truncate a line. Its file is then unrecorded, and so is never replaced.
            with suppress(ValueError, TypeError, AttributeError):
                fields = json.loads(line)
                known_names = fields.keys() & ManifestEntry._fields
                entry = ManifestEntry(**{name: sys.intern(fields[name]) for name in known_names})
                entries[entry.path] = entry
    return {name: entry for name, entry in entries.items() if entry.sha256 and _is_inside_directory(name)}


@contextmanager
def append_entries(directory: Path, entries: Iterable[ManifestEntry]) -> Iterator[None]:
    """Append `entries` durably, and keep the manifest locked while the block moves their files into place."""
    with _lock_manifest(directory) as file:
        with wrap_write_errors(directory / MANIFEST_FILE):
            size = file.seek(0, os.SEEK_END)
            if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
                file.write(b"\n")
            file.writelines(entry.encode_line() for entry in entries)
            file.flush()
            os.fsync(file.fileno())
        yield


def compact_manifest(directory: Path) -> dict[str, ManifestEntry]:
    """Rewrite the manifest with one line for each file, sorted by path, and return its entries."""
    if not (directory / MANIFEST_FILE).is_file():
        return {}
    with _lock_manifest(directory):
        entries = read_manifest(directory)
        with atomic_write(directory / MANIFEST_FILE) as temporary_path, temporary_path.open("wb") as file:
            file.writelines(entries[name].encode_line() for name in sorted(entries))
    return entries


def compute_sha256(path: Path) -> str:
    """Return the checksum of a file's contents, or of a symbolic link's target path. It is "" for anything else."""
    with wrap_read_errors(path, "an output file"):
        if path.is_symlink():
            return hashlib.sha256(b"link to " + os.fsencode(path.readlink())).hexdigest()
        if not path.is_file():
            return ""
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def _is_inside_directory(name: str) -> bool:
    """A directory may come from someone else, and its manifest must not direct a removal to a path outside it."""
    return not name.startswith("/") and ".." not in name.split("/")


@contextmanager
def _lock_manifest(directory: Path) -> Iterator[BinaryIO]:
    """Yield the manifest, open for appending. The lock orders the ranks, and also commands that run concurrently."""
    path = directory / MANIFEST_FILE
    while True:
        with wrap_write_errors(path), path.open("a+b") as file:
            with suppress(OSError):  # some cluster file systems have no locks
                fcntl.flock(file, fcntl.LOCK_EX)
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # compaction may have replaced the file
                yield file
                return
