"""What `segwright prepare` shares between the tasks: converting files over several calls, and recording settings."""

import json
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from segwright.common.config import flatten_dict, format_config_diff
from segwright.common.errors import UserError, group_messages, wrap_read_errors, wrap_write_errors
from segwright.common.fingerprint import compute_modification_stamp
from segwright.common.output_directory import Origin, OutputDirectory, hide_staging_directory
from segwright.common.progress import ProgressBar
from segwright.data.listing import PREPARATION_RECORD

# A commit costs more than copying a small file, so the jobs of this duration share one. A kill loses their files.
BATCH_SECONDS = 1


class PreparationJob(NamedTuple):
    """One output file of `prepare`."""

    output_path: Path
    source_paths: Sequence[Path]  # the file is written again once one of them changes
    write_file: Callable[[Path], None]
    settings: Sequence[str] = ()  # likewise


def run_preparation_jobs(jobs: Sequence[PreparationJob], outputs: OutputDirectory, origin: Origin) -> None:
    """Write the files that are not up to date. A job that fails stops no other, and `UserError` then names them all.

    An unrecorded file, such as one of format version 1, is accepted if it equals what its job writes.
    """
    error_messages = []
    remaining_jobs = deque(jobs)
    with ProgressBar("preparing", len(jobs)) as progress_bar:
        while remaining_jobs:
            error_messages += _run_job_batch(remaining_jobs, outputs, origin, progress_bar)
    if error_messages:
        raise UserError("\n  ".join(group_messages(error_messages)))


def is_job_up_to_date(job: PreparationJob, outputs: OutputDirectory, origin: Origin) -> bool:
    """Return whether `run_preparation_jobs` would skip `job`."""
    return outputs.is_up_to_date([job.output_path], _get_job_origin(job, origin))


def read_unrecorded_settings(outputs: OutputDirectory) -> dict[str, Any]:
    """Return the contents of `PREPARATION_RECORD` in a directory of format version 1, and otherwise an empty dict."""
    return {} if outputs.get_entry(outputs.path / PREPARATION_RECORD) else _read_settings(outputs)


def initialize_prepared_directory(
    outputs: OutputDirectory, settings: Mapping[str, Any], origin: Origin, last_file_name: str
) -> None:
    """Start or resume `prepare`, by writing `settings` to `PREPARATION_RECORD`.

    `UserError` is raised if the directory has other files or another source's, or HDF5 files of other settings.
    `outputs.force` does not permit other settings, since an interrupted call would leave a mixture.
    A directory without HDF5 files and without `last_file_name` is from a call that failed, and binds nothing.
    """
    has_prepared_files = any(outputs.path.rglob("[!.]*.h5"))
    stored_settings = _read_settings(outputs)
    path = outputs.path / PREPARATION_RECORD
    if outputs.get_entry(path) and not (has_prepared_files or (outputs.path / last_file_name).exists()):
        any_source = origin._replace(input=None)
        outputs.remove(outputs.list_outputs(any_source), any_source)
    outputs.check_dedicated(origin)
    stored_settings.pop("source", None)  # the manifest compares it, and allows for moved directories
    differences = format_config_diff(flatten_dict(stored_settings), flatten_dict(dict(settings)))
    if differences and has_prepared_files:
        raise UserError(
            f"{outputs.path}: was prepared with other settings: {differences}. "
            "Restore those settings, or name a new directory."
        )
    outputs.write_text(path, json.dumps(settings, indent=1), origin)


def _run_job_batch(
    jobs: deque[PreparationJob], outputs: OutputDirectory, origin: Origin, progress_bar: ProgressBar
) -> list[str]:
    """Take and run `jobs` for `BATCH_SECONDS`, and commit their files, also on an exception. Return the errors."""
    error_messages = []
    fingerprints = {}
    deadline = time.monotonic() + BATCH_SECONDS
    with outputs.stage() as staging:
        try:
            while jobs and time.monotonic() < deadline:
                job = jobs.popleft()
                job_origin = _get_job_origin(job, origin)
                try:
                    if not outputs.is_up_to_date([job.output_path], job_origin):
                        if outputs.get_entry(job.output_path):
                            outputs.check_no_conflicts([job.output_path], job_origin)
                        with wrap_write_errors(outputs.path):
                            job.write_file(staging.get_path(job.output_path))
                        fingerprints[job.output_path] = job_origin.job
                except UserError as error:
                    error_messages.append(hide_staging_directory(str(error)))
                progress_bar.advance()
        finally:
            error_messages += outputs.commit_independent_files(staging, origin, fingerprints)
    return error_messages


def _get_job_origin(job: PreparationJob, origin: Origin) -> Origin:
    return origin._replace(job=compute_modification_stamp(job.source_paths, *job.settings))


def _read_settings(outputs: OutputDirectory) -> dict[str, Any]:
    path = outputs.path / PREPARATION_RECORD
    if not path.exists():
        return {}
    with wrap_read_errors(path, "a record of `prepare`", TypeError):
        return dict(json.loads(path.read_bytes()))
