"""The choice of a model's input fields and of their scaling, from statistics of each file."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from segwright.common.errors import UserError, format_list
from segwright.common.logging import log
from segwright.data.minkowski.config import DataConfig
from segwright.data.minkowski.fields import (
    AUTO,
    MIN_CHECKED_POINTS,
    SENSOR_FIELDS,
    FieldScaling,
    compute_moments,
    find_field,
    is_expected_range,
    is_numeric_column,
    stack_fields,
)
from segwright.data.minkowski.readers import select_label_field

_COPY_SAMPLE_SIZE = 100_000  # points
_MIN_CLASS_SIZE = 10  # points
_MIN_COPY_FRACTION = 0.95  # labels may have been corrected after they were copied


class FieldStatistics(NamedTuple):
    """Of the finite values of one field in one file. The moments are those of `compute_moments`."""

    path: Path
    value_count: int
    mean: float
    variance: float
    copies_labels: bool | None  # None if the file has fewer than two classes

    @property
    def magnitude(self) -> float:
        return math.sqrt(self.mean**2 + self.variance)


def detect_label_copy(values: np.ndarray, labels: np.ndarray, ignored_labels: Sequence[int]) -> bool | None:
    """Return whether `values` (N,) or (N, C) are a function of `labels` (N,) that is not constant.

    That covers a renumbered copy and class colors. The result is None with fewer than two classes.
    """
    indices = np.flatnonzero((labels >= 0) & ~np.isin(labels, ignored_labels))
    indices = indices[:: 1 + len(indices) // _COPY_SAMPLE_SIZE]
    sampled_labels = labels[indices]
    classes, class_sizes = np.unique(sampled_labels, return_counts=True)
    classes = classes[class_sizes >= _MIN_CLASS_SIZE]
    if len(classes) < 2:
        return None
    class_values = set()
    for label in classes:
        rows = values[indices[sampled_labels == label]]
        median = np.median(rows, 0)
        if (rows == median).reshape(len(rows), -1).all(1).mean() < _MIN_COPY_FRACTION:
            return False
        class_values.add(median.tobytes())
    return len(class_values) > 1


def is_label_copy(detections: Iterable[bool | None]) -> bool:
    """Return whether `detect_label_copy` was true in at least half of the files in which it had a result."""
    results = [detection for detection in detections if detection is not None]
    return bool(results) and 2 * results.count(True) >= len(results)


def measure_fields(
    columns: Mapping[str, Any], labels: np.ndarray, config: DataConfig, path: Path
) -> dict[str, FieldStatistics]:
    """Return the statistics of the fields that `data.fields` names, and for "auto" of the file's sensor fields."""
    label_field = select_label_field(columns, config)
    names = list(config.named_fields)
    if label_field in names:
        raise UserError(f"{path}: its field {label_field} holds the labels. Remove it from data.fields.")
    for name in SENSOR_FIELDS if AUTO in config.fields else ():
        column = find_field(columns, name)
        if column is not None and is_numeric_column(column, len(labels)) and name not in (*names, label_field):
            names.append(name)
    statistics = {}
    for name in names:
        values = stack_fields(columns, [name], len(labels), path)[:, 0]
        is_finite = np.isfinite(values)
        copies_labels = detect_label_copy(values, labels, config.ignore)
        moments = compute_moments(name, values[is_finite]) if is_finite.any() else (0.0, 0.0)
        statistics[name] = FieldStatistics(path, int(is_finite.sum()), *moments, copies_labels)
    return statistics


def select_fields(config: DataConfig, file_statistics: Sequence[Mapping[str, FieldStatistics]]) -> FieldScaling:
    """Return the input fields and their scaling, given the result of `measure_fields` for each file with points."""
    names = [name for entry in config.fields for name in (SENSOR_FIELDS if entry == AUTO else [entry])]
    scaling = {}
    for name in dict.fromkeys(names):
        statistics = [fields[name] for fields in file_statistics if name in fields]
        mean, deviation = _pool_moments(statistics)
        # The offset is rounded relative to the deviation, since it may be much larger.
        digits = 3 - math.floor(math.log10(deviation or 1))
        inferred_scaling = round(mean, digits), round(deviation or 1, digits)
        if name in config.named_fields:
            if is_label_copy(file.copies_labels for file in statistics):
                log.warning(f"the field {name} of data.fields is a copy of the labels, so the scores mean nothing.")
        elif not deviation:
            continue
        elif reason := _describe_exclusion(statistics, len(file_statistics), *inferred_scaling):
            log.warning(f"the field {name} is not an input, because {reason}.")
            continue
        scaling[name] = config.field_scaling.get(name, inferred_scaling)
    return scaling


def _pool_moments(statistics: Sequence[FieldStatistics]) -> tuple[float, float]:
    """Return the mean and the standard deviation over all files."""
    value_count = max(sum(file.value_count for file in statistics), 1)
    mean = sum(file.value_count / value_count * file.mean for file in statistics)
    variance = sum(file.value_count / value_count * (file.variance + (file.mean - mean) ** 2) for file in statistics)
    is_constant = variance <= (1e-12 * mean) ** 2  # apart from rounding errors
    return mean, 0 if is_constant else math.sqrt(variance)


def _describe_exclusion(statistics: Sequence[FieldStatistics], file_count: int, offset: float, scale: float) -> str:
    """Return why a sensor field with this scaling must not be selected automatically, or ""."""
    if len(statistics) < file_count:
        return f"only {len(statistics)} of {file_count} files have it"
    if is_label_copy(file.copies_labels for file in statistics):
        return "it is a copy of the labels"
    checked_files = [file for file in statistics if not 0 < file.value_count < MIN_CHECKED_POINTS]
    if empty_paths := [file.path for file in checked_files if not file.magnitude]:
        return f"it is empty in {format_list(empty_paths, 3)}"
    checked_files.sort(key=lambda file: file.magnitude)
    if not all(is_expected_range(file.mean, file.magnitude, offset, scale) for file in checked_files):
        return f"its range differs between {checked_files[0].path} and {checked_files[-1].path}"
    return ""
