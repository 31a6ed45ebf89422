"""Inference of the classes, the features, the unit and the voxel size from a dataset's files."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from accelerate import Accelerator

from segwright.common.errors import UserError, format_list, report_data_error, skip_on_data_error
from segwright.common.logging import log
from segwright.data.io.class_list import find_class_file, read_class_list
from segwright.data.minkowski.benchmarks import (
    NUSCENES_CLASSES,
    NUSCENES_IGNORED_LABELS,
    SEMANTIC3D_CLASSES,
    SEMANTIC_KITTI_CLASSES,
    SEMANTIC_KITTI_IGNORED_LABELS,
    get_official_splits,
)
from segwright.data.minkowski.config import MAX_CLASSES, DataConfig, DatasetInfo, FeatureName
from segwright.data.minkowski.coordinates import (
    CoordinateStorage,
    LinearUnit,
    Resolution,
    check_resolutions,
    compute_unit_factors,
    get_unit_name,
    measure_resolutions,
)
from segwright.data.minkowski.field_selection import (
    FieldStatistics,
    detect_label_copy,
    is_label_copy,
    measure_fields,
    select_fields,
)
from segwright.data.minkowski.layouts import find_label_file
from segwright.data.minkowski.nuscenes import find_nuscenes_scan, is_nuscenes_scan
from segwright.data.minkowski.readers import read_table
from segwright.data.minkowski.readers.chunks import read_chunked_cloud
from segwright.data.minkowski.readers.las import LAS_SUFFIXES
from segwright.data.minkowski.readers.semantic3d import SEMANTIC3D_COLUMNS, is_semantic3d_scan
from segwright.data.minkowski.spacing import estimate_voxel_size
from segwright.data.minkowski.splits import Split
from segwright.data.parallel import map_across_processes

_ASPRS_CLASS_NAMES = {
    1: "unclassified",
    2: "ground",
    3: "low vegetation",
    4: "medium vegetation",
    5: "high vegetation",
    6: "building",
    7: "noise",
    9: "water",
}


class _CloudStatistics(NamedTuple):
    path: Path
    label_counts: dict[int, int]  # empty for a cloud without points
    has_colors: bool
    voxel_size: float | None  # suited to the point spacing, in the file's horizontal unit
    storage: CoordinateStorage
    resolutions: list[Resolution]
    fields: dict[str, FieldStatistics]
    has_class_colors: bool | None  # see `detect_label_copy`


def infer_dataset_info(
    config: DataConfig, train_split: Split, val_split: Split, accelerator: Accelerator
) -> DatasetInfo:
    """Return the configured `classes`, `features`, `voxel`, `unit` and `fields`, and infer those that are unset.

    Every file is read and validated, sharded across the processes, unless all files are a benchmark's PLY files
    and the first three settings are set.
    """
    config.check_sampling()
    splits = (train_split, val_split)
    paths = sorted({split.root / file for split in splits for file in split.files})
    is_complete = config.classes and config.features and config.voxel and config.has_resolved_fields
    if is_complete and all(map(_is_prepared_benchmark_file, paths)):
        return replace(DatasetInfo.from_config(config), unit=_infer_unit(config, []))
    statistics = map_across_processes(
        "checking clouds", partial(_compute_statistics, config=config), paths, accelerator
    )
    empty_paths = [cloud.path for cloud in statistics if not cloud.label_counts]
    if len(empty_paths) == len(statistics) < len(paths):
        # `check` has collected the read errors. Raise one of them, rather than report that no class occurs.
        _compute_statistics(min(set(paths) - set(empty_paths)), config)
    if empty_paths:
        log.warning(f"{format_list(empty_paths, 3)}: no points; not used in this run.")
    classes = _infer_classes(config, splits, paths, statistics)
    unit = _infer_unit(config, [cloud for cloud in statistics if cloud.label_counts])
    unit_factors = [compute_unit_factors(cloud.storage, unit, config.input_unit) for cloud in statistics]
    voxel_size = config.voxel or _infer_voxel_size(paths, statistics, unit_factors)
    if config.check_coordinates:
        for cloud, factors in zip(statistics, unit_factors, strict=True):
            with skip_on_data_error():
                check_resolutions(cloud.resolutions, voxel_size / factors, cloud.path)
    has_class_colors = is_label_copy(cloud.has_class_colors for cloud in statistics)
    if config.check_fields and _has_pretrained_features(config) and has_class_colors:
        raise UserError(
            f"{paths[0]}: each class has one colour, so the model's input would be a copy of the labels. Export the "
            "clouds with their real colours or with none, or set data.check_fields=false."
        )
    if has_class_colors and "colour" in config.features:
        log.warning("each class has one colour, and colour is an input (data.features), so the scores mean nothing.")
    return DatasetInfo(
        classes=classes,
        features=config.features or _infer_features(statistics),
        fields=select_fields(config, [cloud.fields for cloud in statistics if cloud.label_counts]),
        field_limit=config.field_limit,
        geometry=config.geometry,
        voxel_size=voxel_size,
        unit=unit,
        columns=SEMANTIC3D_COLUMNS if all(map(is_semantic3d_scan, paths)) else (),
        class_order=config.class_order,
    )


def _is_prepared_benchmark_file(path: Path) -> bool:
    return path.suffix.lower() == ".ply" and bool(get_official_splits(path))


def _infer_unit(config: DataConfig, statistics: Sequence[_CloudStatistics]) -> LinearUnit | None:
    """Return the horizontal unit of the files. Of several, it is the meter if that is one, and else the most common."""
    if config.explicit_unit:
        return config.explicit_unit
    units = {
        cloud.path: get_unit_name(cloud.storage.units[0]) if cloud.storage.units else config.input_unit
        for cloud in statistics
    }
    unit_counts = Counter(unit for unit in units.values() if unit)
    if not unit_counts:
        return config.input_unit
    axis_units = {get_unit_name(length) for cloud in statistics for length in cloud.storage.units} | set(unit_counts)
    if config.unit is None and len(axis_units) > 1:
        if not config.check_coordinates:
            return None
        raise UserError(
            f"{statistics[0].path.parent}: the coordinates are in {format_list(sorted(map(str, axis_units)))}. Set "
            "data.unit=auto to convert them to one unit, or data.check_coordinates=false to use them as they are."
        )
    unit = "m" if "m" in unit_counts else unit_counts.most_common(1)[0][0]
    unitless_paths = format_list([path for path, file_unit in units.items() if file_unit is None], 3)
    if len(unit_counts) > 1:
        if unitless_paths:
            raise UserError(
                f"{unitless_paths}: the unit is unknown, and the other files are in {format_list(list(unit_counts))}. "
                "Set data.input_unit to the unit of the files that state none."
            )
        log.warning(f"the files are in {format_list(list(unit_counts))}, and are converted to data.unit={unit}.")
    elif unitless_paths:
        log.warning(f"{unitless_paths}: assumed to be in {unit}, like the other files. If not, set data.input_unit.")
    return unit


def _infer_classes(
    config: DataConfig, splits: Sequence[Split], paths: Sequence[Path], statistics: Sequence[_CloudStatistics]
) -> Mapping[int, str]:
    label_counts: Counter[int] = Counter()
    first_file_names: dict[int, str] = {}
    for cloud in statistics:
        label_counts.update(cloud.label_counts)
        for label in cloud.label_counts:
            first_file_names.setdefault(label, cloud.path.name)

    is_asprs = (
        all(path.suffix.lower() in LAS_SUFFIXES and not find_label_file(path) for path in paths)
        and not config.label_field
    )
    min_label = 1 if is_asprs else 0  # ASPRS class 0 is "never classified"
    standard_names = _ASPRS_CLASS_NAMES if is_asprs else {}
    labels = [label for label in sorted(label_counts) if label >= min_label and label not in config.ignore]
    named_classes = config.classes or _read_class_file(config, labels)
    benchmark_classes = (
        None if named_classes or config.label_field else _find_benchmark_classes(config, paths, label_counts)
    )
    if benchmark_classes:
        labels = [label for label in labels if label in benchmark_classes]
    inferred_classes = {label: standard_names.get(label, f"class_{label}") for label in labels}
    classes = named_classes or benchmark_classes or inferred_classes
    if config.classes and labels and config.classes.keys().isdisjoint(label_counts):
        raise UserError(
            f"{paths[0]}: no label of the dataset maps to a class: its labels are {format_list(labels, 20)}, and "
            f"data.classes has {format_list(list(classes), 20)}. Correct data.classes or data.label_field."
        )

    class_count = len({classes[label] for label in label_counts if label in classes})
    if not 2 <= class_count <= MAX_CLASSES:
        raise UserError(
            f"{paths[0]}: expected 2 to {MAX_CLASSES} classes in the dataset, got {class_count} (labels: "
            f"{format_list(sorted(label_counts)) or 'none'}). Check data.label_field and data.classes."
        )
    labeled_paths = {cloud.path for cloud in statistics if not classes.keys().isdisjoint(cloud.label_counts)}
    read_paths = {cloud.path for cloud in statistics}
    for split in splits:
        split_paths = {split.root / file for file in split.files}
        if split_paths <= read_paths and labeled_paths.isdisjoint(split_paths):
            report_data_error(
                f"{split.root / split.files[0]}: no cloud of {split.description} has a labelled point. "
                f"Remove the unlabelled files, or change data.split_seed={config.split_seed}."
            )
    unmapped_paths = [
        cloud.path for cloud in statistics if cloud.path not in labeled_paths and cloud.label_counts.keys() & labels
    ]
    if unmapped_paths:
        log.warning(f"{format_list(unmapped_paths, 3)}: no label maps to a class of data.classes.")
    ignored_labels = [
        f"{label} ({label_counts[label]:,} points, first in {first_file_names[label]})"
        for label in labels
        if label not in classes
    ]
    if ignored_labels:
        log.warning(f"these labels are not in data.classes, and are ignored: {format_list(ignored_labels, 10)}.")
    return classes


def _read_class_file(config: DataConfig, labels: Collection[int]) -> dict[int, str]:
    """Return the classes of `data.class_file`, or {} without one. It must name all of `labels`."""
    root = config.root.expanduser() if config.root else Path()
    if isinstance(config.class_file, Path):
        path: Path | None = config.class_file.expanduser()
        if (root / config.class_file).is_file():
            path = root / config.class_file
    else:
        path = find_class_file(root) if config.class_file and root.is_dir() else None
    if path is None:
        return {}
    entries = [entry for entry in read_class_list(path) if entry.class_id >= 0 and entry.class_id not in config.ignore]
    classes = {entry.class_id: entry.name for entry in entries}
    if unnamed_labels := [label for label in labels if label not in classes]:
        raise UserError(
            f"{path}: has no name for the label {format_list(unnamed_labels)}, which the clouds have. Lines without an "
            "id are numbered from 0. Write each label before its name, as in `2 ground`, or add it to data.ignore."
        )
    if len(set(classes.values())) > MAX_CLASSES or max(classes, default=0) >= 2**31:
        raise UserError(f"{path}: expected at most {MAX_CLASSES} classes, with labels in the int32 range.")
    return classes


def _find_benchmark_classes(
    config: DataConfig, paths: Sequence[Path], labels: Collection[int]
) -> Mapping[int, str] | None:
    """Return the official classes if both the layout and the labels are a benchmark's: other datasets reuse layouts."""
    if all(map(is_nuscenes_scan, paths)):
        is_match = set(labels) <= {*NUSCENES_CLASSES, *NUSCENES_IGNORED_LABELS}
        return NUSCENES_CLASSES if is_match and all(map(find_nuscenes_scan, paths)) else None
    if all(path.suffix.lower() == ".bin" for path in paths):
        is_match = set(labels) <= {*SEMANTIC_KITTI_CLASSES, *SEMANTIC_KITTI_IGNORED_LABELS}
        has_two_classes = len(SEMANTIC_KITTI_CLASSES.keys() & labels) > 1  # labels 0 and 1 alone are a binary task
        return SEMANTIC_KITTI_CLASSES if is_match and has_two_classes else None
    has_semantic3d_columns = config.columns in ((), SEMANTIC3D_COLUMNS) and all(map(is_semantic3d_scan, paths))
    if has_semantic3d_columns and set(labels) <= {0, *SEMANTIC3D_CLASSES}:
        return SEMANTIC3D_CLASSES
    return None


def _has_pretrained_features(config: DataConfig) -> bool:
    """Return whether the features are a Point Transformer's, which come from its file or recipe and not the data."""
    return not {"xyz", "normal"}.isdisjoint(config.features)


def _infer_features(statistics: Sequence[_CloudStatistics]) -> tuple[FeatureName, ...]:
    if all(cloud.has_colors for cloud in statistics if cloud.label_counts):
        if not is_label_copy(cloud.has_class_colors for cloud in statistics):
            return ("colour", "ones")
        log.warning("colour is not an input, because each class has one colour. data.features=colour,ones uses it.")
    return ("ones",)


def _infer_voxel_size(
    paths: Sequence[Path], statistics: Sequence[_CloudStatistics], unit_factors: Sequence[np.ndarray]
) -> float:
    voxel_sizes = [
        cloud.voxel_size * factors[0]
        for cloud, factors in zip(statistics, unit_factors, strict=True)
        if cloud.voxel_size
    ]
    if not voxel_sizes:
        raise UserError(f"{paths[0]}: cannot infer the voxel size from fewer than 2 distinct points. Set data.voxel.")
    return float(f"{np.median(voxel_sizes):.2g}")


def _compute_statistics(path: Path, config: DataConfig) -> _CloudStatistics:
    may_use_color = "colour" in config.features or not config.features
    chunked_cloud = read_chunked_cloud(path, config, with_labels=True, with_colors=may_use_color)
    cloud = chunked_cloud.sample
    units = cloud.storage.units
    axis_factors = np.divide(units, units[0]) if config.unit and units and units[2] != units[0] else 1
    fields = {}
    if config.fields:
        columns = chunked_cloud.sample_columns or read_table(path, config).columns
        fields = measure_fields(columns, cloud.labels, config, path)
    has_class_colors = None
    # Without these settings, a resumed run infers its features again, and must get those of release 0.1.0.
    if cloud.colors is not None and (config.fields or config.geometry or config.features):
        has_class_colors = detect_label_copy(cloud.colors, cloud.labels, config.ignore)
    return _CloudStatistics(
        path=path,
        label_counts=chunked_cloud.count_labels(),
        has_colors=cloud.colors is not None,
        voxel_size=estimate_voxel_size(chunked_cloud, config.up_axis, axis_factors) if config.voxel is None else None,
        storage=cloud.storage,
        resolutions=measure_resolutions(cloud.points, cloud.storage),
        fields=fields,
        has_class_colors=has_class_colors,
    )
