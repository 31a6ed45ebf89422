"""Compute a value from the files of each sample once, and keep it in the cache directory."""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.utils import broadcast_object_list

from segwright.common.errors import UserError
from segwright.common.fingerprint import hash_text
from segwright.common.io import get_cache_directory, write_text
from segwright.data.parallel import map_across_processes


class ValueCache:
    """A JSON object about one data set. Only the main rank uses its file, since machines have separate caches.

    Args:
        root: The data set's path.
        namespace: What the values are. It is part of the file name.
        accelerator: All of its ranks must make the same calls. None is a single process.
    """

    def __init__(self, root: Path, namespace: str, accelerator: Accelerator | None) -> None:
        key = hash_text(str(root.expanduser().resolve()))
        self.path = get_cache_directory() / "samples" / f"{key:016x}-{namespace}.json"
        self._accelerator = accelerator
        self._is_main_process = accelerator is None or accelerator.is_main_process

    def load_values[V](
        self,
        description: str,
        names: Sequence[str],
        get_files: Callable[[int], Iterable[Path]],
        compute_value: Callable[[int], V | None],
        settings: str = "",
    ) -> list[V | None]:
        """Return the value of each item. It is computed again if one of its files or `settings` has changed.

        Args:
            description: The label of the progress bar.
            names: A unique name for each item.
            get_files: Takes an item's index, and returns the files that its value depends on.
            compute_value: Takes an item's index, and returns a JSON value; None is not cached. Must be thread-safe.
            settings: Whatever else the values depend on.
        """
        entries = self._read_file()
        stamps = []
        values: list[V | None] = []
        for index, name in enumerate(names if self._is_main_process else ()):
            stamps.append(_compute_stamp(get_files(index), settings))
            cached_stamp, value = entries.get(name, (None, None))
            values.append(value if cached_stamp == stamps[index] else None)
        values = self._broadcast_value(values)
        missing_indices = [index for index, value in enumerate(values) if value is None]
        if not missing_indices:
            return values

        def compute_entry(index: int) -> tuple[int, V | None]:
            return index, compute_value(index)

        if self._accelerator is None:
            new_entries = list(map(compute_entry, missing_indices))
        else:
            new_entries = map_across_processes(description, compute_entry, missing_indices, self._accelerator)
        for index, value in new_entries:
            values[index] = value
            if self._is_main_process:
                entries[names[index]] = (stamps[index], value)
        self.write_entries(entries)
        return values

    def read_entries(self) -> dict[str, Any]:
        """Return the object on every rank. It is empty if the file is missing or damaged."""
        return self._broadcast_value(self._read_file())

    def write_entries(self, entries: dict[str, Any]) -> None:
        """Replace the object. A read-only cache directory is not an error."""
        if self._is_main_process:
            with suppress(UserError):
                write_text(self.path, json.dumps(entries))

    def _read_file(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads(self.path.read_bytes())) if self._is_main_process else {}
        return {}

    def _broadcast_value[V](self, value: V) -> V:
        has_peers = self._accelerator is not None and self._accelerator.num_processes > 1
        shared_value: V = broadcast_object_list([value])[0] if has_peers else value
        return shared_value


def _compute_stamp(paths: Iterable[Path], settings: str) -> int:
    """The inode and its change time reveal a replaced file, even if its size and modification time were preserved."""
    fields: list[object] = [settings]
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            fields += [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return hash_text(str(fields))
