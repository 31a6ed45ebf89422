"""The table index: built once in the user's cache, and memory-mapped by every rank and loader worker."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from segwright.common.errors import UserError, wrap_read_errors
from segwright.common.io import atomic_write, get_cache_directory, write_text
from segwright.common.logging import log
from segwright.data.bevcar.nuscenes.layout import TableLocation, get_file_prefixes
from segwright.data.bevcar.nuscenes.tables import TABLE_NAMES, build_index_arrays

INDEX_VERSION = 2  # increment it when the output of `build_index_arrays` changes
KEY_LENGTH = 32


class TableIndex:
    """The memory-mapped arrays of `build_index_arrays`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.scenes = self._map_array("scenes")
        self.samples = self._map_array("samples")
        self.readings = self._map_array("readings")
        self.calibrations = self._map_array("calibrations")
        self.boxes = self._map_array("boxes")
        self.channels = self._map_array("channels")
        self.categories = self._map_array("categories")

    def __reduce__(self) -> tuple[Any, ...]:
        return TableIndex, (self.directory,)  # a spawned worker maps the files instead of receiving a copy

    def _map_array(self, name: str) -> np.ndarray:
        return np.asarray(np.load(self.directory / f"{name}.npy", mmap_mode="r"))


def open_table_index(location: TableLocation) -> TableIndex:
    """Return the cached index, and build it if necessary. Nothing is written to the dataset, which may be read-only."""
    cache_directory = get_cache_directory() / f"nuscenes-{INDEX_VERSION}"
    sources = {directory: get_file_prefixes(location, directory) for directory in location.directories}
    try:
        cache_directory.mkdir(parents=True, exist_ok=True)
        keys = [(_compute_content_key(directory, cache_directory), prefixes) for directory, prefixes in sources.items()]
        index_directory = cache_directory / hashlib.sha256(repr(keys).encode()).hexdigest()[:KEY_LENGTH]
        with suppress(OSError, ValueError, EOFError):
            return TableIndex(index_directory)
        with FileLock(f"{index_directory}.lock"):
            with suppress(OSError, ValueError, EOFError):
                return TableIndex(index_directory)  # another rank built it while this one waited for the lock
            log.info(f"Indexing {location.table_path}, once, into {index_directory}")
            for name, array in build_index_arrays(sources).items():
                with atomic_write(index_directory / f"{name}.npy") as temporary_path:
                    np.save(temporary_path, array)
        return TableIndex(index_directory)
    except OSError as error:
        raise UserError(
            f"{cache_directory}: cannot store the table index ({error}). Set XDG_CACHE_HOME to a writable directory."
        ) from None


def _compute_content_key(table_directory: Path, cache_directory: Path) -> str:
    """Return a hash of the tables' contents, so that a copy of the dataset uses the same index.

    The hash is cached by path, size and timestamps, so unchanged files are not read again.
    """
    paths = [table_directory.resolve() / f"{name}.json" for name in TABLE_NAMES]
    paths.extend(table_directory.resolve().glob("visibility.json"))  # optional
    metadata_hash = hashlib.sha256()
    for path in paths:
        with wrap_read_errors(path, "a nuScenes table"):
            status = path.stat()
        metadata_hash.update(repr((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    key_path = cache_directory / f"{metadata_hash.hexdigest()[:KEY_LENGTH]}.txt"
    if key_path.exists():
        cached_key = key_path.read_text(encoding="utf-8")
        if len(cached_key) == KEY_LENGTH:
            return cached_key

    content_hash = hashlib.sha256()
    for path in paths:
        with wrap_read_errors(path, "a nuScenes table"), path.open("rb") as file:
            content_hash.update(hashlib.file_digest(file, "sha256").digest())
    key = content_hash.hexdigest()[:KEY_LENGTH]
    write_text(key_path, key)
    return key
