"""Recognize unchanged outputs in a directory of format version 1, which has no checksums, by their timestamps."""

from collections.abc import Iterable, Sequence
from pathlib import Path

# The files of one job or one result were written within this time of each other, so a later one was edited.
MAX_WRITE_SPAN_SECONDS = 60


def select_unchanged_files(paths: Iterable[Path], last_written_path: Path) -> list[Path]:
    """Return the files that have not changed since a command wrote its final file, `last_written_path`.

    A directory among `paths` stands for its files at any depth.
    """
    if not last_written_path.is_file():
        return []
    limit = last_written_path.stat()
    # The change time reveals an old file that was moved in later. Copying the whole directory makes it meaningless.
    is_original_directory = limit.st_ctime_ns == limit.st_mtime_ns
    unchanged_paths = []
    for path in paths:
        for file in path.rglob("[!.]*") if path.is_dir() else [path]:
            if file.is_file():
                status = file.lstat()
                is_moved_in = is_original_directory and status.st_ctime_ns > limit.st_ctime_ns
                if status.st_mtime_ns <= limit.st_mtime_ns and not is_moved_in:
                    unchanged_paths.append(file)
    return unchanged_paths


def select_unchanged_job_outputs(paths: Sequence[Path], last_written_path: Path) -> list[Path]:
    """Like `select_unchanged_files`, for one job's files in the order in which it writes them.

    Comparing them with each other reveals an edit that was made before a later command wrote `last_written_path`.
    """
    unchanged_paths = select_unchanged_files(paths, last_written_path)
    if not unchanged_paths or select_files_written_together(unchanged_paths) != unchanged_paths:
        return []
    last_time = unchanged_paths[-1].stat().st_mtime_ns
    return [path for path in unchanged_paths if path.stat().st_mtime_ns <= last_time]


def select_files_written_together(paths: Iterable[Path]) -> list[Path]:
    """Return the existing files that are at most `MAX_WRITE_SPAN_SECONDS` younger than the oldest one."""
    times = {path: path.stat().st_mtime for path in paths if path.is_file()}
    oldest_time = min(times.values(), default=0)
    return [path for path, time in times.items() if time <= oldest_time + MAX_WRITE_SPAN_SECONDS]
