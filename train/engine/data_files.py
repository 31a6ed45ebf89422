"""Checksums of the files that a run reads, by which a resumed run recognizes its data wherever that has moved."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from accelerate import Accelerator

from segwright.common.errors import format_list, wrap_read_errors
from segwright.common.fingerprint import compute_file_fingerprint, compute_names_fingerprint, hash_text
from segwright.common.logging import log
from segwright.data.splits import SplitSource
from segwright.data.value_cache import ValueCache
from segwright.train.engine.resume import refuse_resuming

CHECKSUM_DTYPE = "<u8"
MAX_LOGGED_FILES = 1000


@dataclass(frozen=True)
class DataFiles:
    """The files of the training and validation samples, including their labels."""

    paths: Sequence[Path]
    checksums: np.ndarray  # (file_count,) uint64, of each file's base name and contents

    @classmethod
    def read[T](cls, source: SplitSource[T], samples: Sequence[T], accelerator: Accelerator) -> Self:
        """Return the checksums of the files of `samples`. An unchanged file is read once. All ranks must call it."""
        is_large = dict.fromkeys(source.list_large_files(samples), True)
        is_large |= dict.fromkeys(source.list_checked_files(samples), False)
        paths = [path for path in is_large if path.is_file()]
        checksums = ValueCache(source.root, "files", accelerator).load_values(
            "checksums of the data",
            [str(path) for path in paths],
            lambda index: [paths[index]],
            lambda index: _compute_checksum(paths[index], is_large=is_large[paths[index]]),
        )
        return cls(paths, np.array(checksums, CHECKSUM_DTYPE))

    def to_json(self) -> dict[str, str]:
        """Return what a checkpoint stores."""
        return {
            "names": compute_names_fingerprint([path.name for path in self.paths]),
            "checksums": base64.b64encode(self.checksums.tobytes()).decode(),
        }

    def check_unchanged(self, stored: Mapping[str, Any], run_directory: Path, *, accept_changes: bool) -> None:
        """Compare with an earlier result of `to_json`. A change is logged if it is accepted, and otherwise refused."""
        stored_checksums = np.frombuffer(base64.b64decode(stored["checksums"]), CHECKSUM_DTYPE)
        if np.array_equal(stored_checksums, self.checksums):
            return
        if stored["names"] == self.to_json()["names"]:
            is_changed = self.checksums != stored_checksums
        else:
            is_changed = ~np.isin(self.checksums, stored_checksums)
        changed_paths = [str(self.paths[index]) for index in np.flatnonzero(is_changed).tolist()]
        cause = f"the data had {len(stored_checksums):,} files and now has {len(self.paths):,}"
        if changed_paths:
            listing = format_list(changed_paths, MAX_LOGGED_FILES if accept_changes else 5)
            cause = f"{len(changed_paths):,} of its {len(self.paths):,} files are changed or new: {listing}"
        if not accept_changes:
            remedy = "Give the data that it started with, or set train.accept_changed_data=true after a repair"
            refuse_resuming(run_directory, cause, remedy)
        log.warning(f"the run continues although {cause}.")


def _compute_checksum(path: Path, *, is_large: bool) -> int:
    if is_large:
        return hash_text(path.name + compute_file_fingerprint(path))
    with wrap_read_errors(path, "a data file"), path.open("rb") as file:
        return hash_text(path.name + hashlib.file_digest(file, "sha256").hexdigest())
