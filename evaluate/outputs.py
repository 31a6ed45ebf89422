"""Find the input files of `predict`, and keep the record that tells predictions from data."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from segwright.common.errors import UserError, collect_errors, format_list, report_data_error
from segwright.common.output_directory import Origin, OutputDirectory
from segwright.data.listing import PREDICTION_RECORD, read_prediction_record

_RECORD_ORIGIN = Origin("predict")  # `check` and `evaluate` add their entries to the same file


def find_inputs(
    inputs: Sequence[Path], list_files: Callable[[Path], list[Path]], output_paths: Sequence[Path]
) -> dict[Path, Path]:
    """Expand the command's inputs into files. A missing or empty input goes to `report_data_error`.

    Args:
        inputs: Files and directories.
        list_files: Takes a directory, and returns its input files, relative to it.
        output_paths: The directories that the command will write. Files inside them are excluded.

    Returns:
        For each file's absolute path, its path relative to the deepest directory that contains all `inputs`.
    """
    inputs = [Path(os.path.abspath(path.expanduser())) for path in inputs]  # noqa: PTH100 (`resolve` follows links)
    excluded_directories = [path.resolve() for path in output_paths]
    all_files = []
    for input_path in inputs:
        if not input_path.exists():
            report_data_error(f"{input_path}: no such file or directory. Check the path.")
            continue
        listing_errors: list[str] = []
        with collect_errors(listing_errors):
            files = [input_path / path for path in list_files(input_path)] if input_path.is_dir() else [input_path]
        files = [path for path in files if not any(map(path.resolve().is_relative_to, excluded_directories))]
        if listing_errors:
            report_data_error(listing_errors[0], listing_errors)
        elif not files:
            report_data_error(
                f"{input_path}: has nothing to predict outside the subdirectories of --out. Check the path and --out."
            )
        all_files += files
    common_directory = os.path.commonpath([path if path.is_dir() else path.parent for path in inputs])
    return {path: path.relative_to(common_directory) for path in all_files}


def check_entries_available(outputs: OutputDirectory, names: Sequence[str]) -> None:
    """Raise `UserError` unless `write_prediction_record` may list the entries `names` of the output directory.

    A subdirectory that no command created is refused, since predictions in a data set's `masks/` would pass for labels.
    """
    record_path = outputs.path / PREDICTION_RECORD
    record = _read_current_record(outputs)
    if record and record_path.read_text(encoding="utf-8") == _format_record(record):  # format version 1
        outputs.adopt([record_path], _RECORD_ORIGIN)
    outputs.check_no_conflicts([record_path], _RECORD_ORIGIN)
    for name in names:
        path = outputs.path / name
        if path.is_dir() and name not in record.get("folders", ()) and not outputs.force:
            files = sorted(file for file in path.rglob("[!.]*") if not file.is_dir())
            contents = f", but {format_list(files, 20)}" if files else ""
            raise UserError(
                f"{path}: exists and holds no earlier prediction{contents}. "
                "Choose another --out, or add --force to write into it and replace the files that are in the way."
            )


def write_prediction_record(
    outputs: OutputDirectory, names: Sequence[str], details: Mapping[str, object] | None = None
) -> None:
    """List the entries `names` in `PREDICTION_RECORD`, so that they are never read as data.

    Args:
        outputs: The directory.
        names: Files and subdirectories, in addition to those that the record lists already.
        details: JSON values that describe the predictions. None keeps those that the record has.
    """
    earlier_record = _read_current_record(outputs)
    all_names = sorted({*earlier_record.get("folders", ()), *names})
    # `read_prediction_record` recognizes the record by its first bytes, so the key order and the indent are fixed.
    header = {"predicted_by": "segwright", "folders": all_names}
    record = header | dict(earlier_record if details is None else details) | header
    outputs.write_text(outputs.path / PREDICTION_RECORD, _format_record(record), _RECORD_ORIGIN)


def _read_current_record(outputs: OutputDirectory) -> dict[str, Any]:
    """Commands that run concurrently on other inputs share the record, and their changes are not a user's edits."""
    if not outputs.is_up_to_date([outputs.path / PREDICTION_RECORD], _RECORD_ORIGIN):
        outputs.reload()
    return read_prediction_record(outputs.path)


def _format_record(record: Mapping[str, object]) -> str:
    return json.dumps(record, indent=1) + "\n"
