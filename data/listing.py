"""List the files of a data directory, and read and write the records that commands leave in directories."""

import json
import os
import re
from collections.abc import Collection, Set
from pathlib import Path
from typing import Any

from segwright.common.errors import check_size, report_data_error, wrap_read_errors
from segwright.common.io import get_cache_directory
from segwright.data.directories import RUN_SUBDIRECTORIES, has_generated_data, is_run_directory

MAX_TEXT_BYTES = 2**27  # the size limit of a list or a small table
PREDICTION_RECORD = "prediction.json"  # written by `predict` and `check`
PREPARATION_RECORD = "prepared.json"  # written by a `prepare` that can be resumed
REPORT_FILE = "report.html"  # written by `evaluate --out`
REPORT_SIGNATURE = b"segwright report"  # within its first 1,024 bytes
OVERVIEW_FILE = "overview.png"  # written by `evaluate --out`, and by a finished run
RESULT_FILES = ("result.json", "samples.npz", OVERVIEW_FILE, REPORT_FILE)
_PREDICTION_RECORD_SIGNATURE = b'{\n "predicted_by": "segwright"'


def list_files(directory: Path, suffixes: Collection[str]) -> list[Path]:
    """Return the files at any depth below `directory`, sorted and relative to it, without hidden or generated ones.

    Args:
        directory: The directory to search. Symbolic links to directories are followed.
        suffixes: The accepted suffixes, in lower case and with their dot. A file's suffix may have any case.
    """
    paths = []
    for parent, directory_names, file_names in os.walk(
        directory, onerror=_report_unreadable_directory, followlinks=True
    ):
        relative_parent = Path(parent).relative_to(directory)
        excluded_names = list_generated_entries(Path(parent), {*directory_names, *file_names})
        directory_names[:] = [name for name in directory_names if name[0] != "." and name not in excluded_names]
        files = (relative_parent / name for name in file_names if name[0] != "." and name not in excluded_names)
        paths += [path for path in files if path.suffix.lower() in suffixes]
    return sorted(paths)


def _report_unreadable_directory(error: OSError) -> None:
    """`os.walk` would skip it silently. Only root can read the `lost+found` of a mounted disk."""
    if isinstance(error, PermissionError) and Path(error.filename).name != "lost+found":
        report_data_error(f"{error.filename}: cannot be listed: {error.strerror}. Check its permissions.")


def list_data_directories(directory: Path) -> list[Path]:
    """Return the subdirectories of `directory`, sorted, without hidden ones and those that are not data."""
    paths = sorted(directory.glob("[!.]*"))
    excluded_names = list_generated_entries(directory, {path.name for path in paths})
    return [path for path in paths if path.name not in excluded_names and path.is_dir()]


def list_generated_entries(directory: Path, names: Set[str]) -> set[str]:
    """Return which of `names`, the entries of `directory`, are never data: a run's files, outputs, and the cache.

    Other entries of a run or output directory can be data, since `--out` may be the data directory itself.
    """
    generated_names = set()
    if PREDICTION_RECORD in names or REPORT_FILE in names:
        generated_names.update(list_prediction_directories(directory))
    if not names.isdisjoint(RUN_SUBDIRECTORIES) and is_run_directory(directory):
        generated_names.update(RUN_SUBDIRECTORIES, [OVERVIEW_FILE])
    if "data" in names and has_generated_data(directory):
        generated_names.add("data")
    cache_directory = get_cache_directory()
    if cache_directory.name in names and (directory / cache_directory.name).resolve() == cache_directory.resolve():
        generated_names.add(cache_directory.name)
    return generated_names


def list_prediction_directories(output_directory: Path) -> list[str]:
    """Return the names of the entries that `predict`, `check` or `evaluate` wrote into `output_directory`."""
    names = list(read_prediction_record(output_directory).get("folders", ()))
    if REPORT_SIGNATURE in read_file_header(output_directory / REPORT_FILE):
        names += RESULT_FILES
    return names


def read_prediction_record(output_directory: Path) -> dict[str, Any]:
    """Return the contents of `PREDICTION_RECORD`. They are empty if the file is absent, or of another program."""
    path = output_directory / PREDICTION_RECORD
    if not read_file_header(path).startswith(_PREDICTION_RECORD_SIGNATURE):
        return {}
    with wrap_read_errors(path, "a record of `predict`"):
        return dict(json.loads(path.read_bytes()))


def read_file_header(path: Path, byte_count: int = 1024) -> bytes:
    """Return the first `byte_count` bytes of `path`, or none if it is not a file."""
    if not path.is_file():
        return b""
    with wrap_read_errors(path, "a file"), path.open("rb") as file:
        return file.read(byte_count)


def has_signature(path: Path, signature: re.Pattern[bytes], file_type: str) -> bool:
    """Return whether the first 16 KiB of `path` contain `signature`. A broken link raises `UserError`."""
    with wrap_read_errors(path, file_type), path.open("rb") as file:
        return signature.search(file.read(2**14)) is not None


def get_natural_sort_key(name: str) -> str:
    """Return a key that sorts the numbers in `name` by value: frame9 before frame10."""
    return re.sub(r"\d+", lambda match: match[0].zfill(20), name)


def read_lines(path: Path, file_type: str) -> list[str]:
    """Return the stripped, non-empty lines of a UTF-8 file. For `file_type`, see `wrap_read_errors`."""
    with wrap_read_errors(path, file_type):
        check_size(path.stat().st_size, MAX_TEXT_BYTES, "bytes")
        return [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
