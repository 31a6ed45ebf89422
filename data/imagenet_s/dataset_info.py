"""Infer a dataset's class names and mask encoding from its files, and validate every mask."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import Accelerator

from segwright.common.errors import UserError, format_list, report_data_error, skip_on_data_error
from segwright.data.imagenet_s.benchmark import BENCHMARK_IGNORE_VALUE, detect_subset, get_subset_class_names
from segwright.data.imagenet_s.config import MAX_CLASSES, DataConfig
from segwright.data.imagenet_s.label_tables import (
    BACKGROUND,
    add_background,
    infer_renamed_labels,
    is_background_or_void,
    list_default_classes,
    locate_class_file,
    normalize_label,
    read_label_table,
)
from segwright.data.imagenet_s.labels import (
    COLOR_TABLE_HINT,
    IGNORE_INDEX,
    LabelConverter,
    build_label_lookup,
    parse_class_name,
)
from segwright.data.imagenet_s.layouts import resolve_data_root
from segwright.data.imagenet_s.mask_summary import (
    WHITE_VALUES,
    MaskSummary,
    check_encodings,
    check_stored_white_class,
    infer_white_values,
    summarize_mask,
)
from segwright.data.imagenet_s.palette import ClassColors, read_dataset_colors, resolve_class_colors
from segwright.data.imagenet_s.samples import LabelTable, Split
from segwright.data.parallel import map_across_processes
from segwright.data.splits import UNSTORED_SPLIT_SETTINGS

_TRAINING_ONLY_SETTINGS = {
    "root",
    "generated_images",
    "subset",
    "classes",
    "auto_size",
    "cache_gb",
    "max_windows",
    "palette",
    *UNSTORED_SPLIT_SETTINGS,
}
_AUGMENTATION_SETTINGS = {"crop_size", "scale_range", "class_crops", "min_area", "flip", "jitter", "grey", "blur"}


@dataclass(frozen=True)
class DatasetInfo:
    """The properties of a dataset that are inferred from its files."""

    class_names: tuple[str, ...]
    inferred_values: Mapping[int, int] = field(default_factory=dict)  # mask value → class id, beside `data.values`
    renamed_labels: Mapping[str, str] = field(default_factory=dict)  # by `data.classes`, beside `data.label_map`
    class_colors: ClassColors = ()

    def create_label_converter(self, config: DataConfig, is_benchmark: bool) -> LabelConverter:
        """Return the converter from this dataset's mask values to class ids."""
        lookup = build_label_lookup(config, self.inferred_values, len(self.class_names), is_benchmark)
        config = config.model_copy(update={"label_map": {**self.renamed_labels, **config.label_map}})
        return LabelConverter(config, self.class_names, lookup)

    def get_preprocessing_metadata(self, config: DataConfig) -> dict[str, Any]:
        """Return the `data.*` settings that a checkpoint stores, so that evaluation reads the data as training did."""
        metadata = config.model_dump(mode="json", exclude=_TRAINING_ONLY_SETTINGS | _AUGMENTATION_SETTINGS)
        inferred_values = {str(value): class_id for value, class_id in self.inferred_values.items()}
        metadata["values"] = inferred_values | metadata["values"]
        if config.class_file is not None:
            metadata["class_file"] = _get_portable_class_file(config).as_posix()
        metadata["label_map"] = {**self.renamed_labels, **config.label_map}
        metadata["class_colors"] = list(self.class_colors) if any(self.class_colors) else []
        return metadata


def infer_dataset_info(
    config: DataConfig,
    splits: Sequence[Split],
    accelerator: Accelerator,
    class_names: tuple[str, ...] = (),
    *,
    has_stored_values: bool = False,
) -> DatasetInfo:
    """Read and validate every mask, and infer what `config` leaves open.

    Args:
        config: The user's settings.
        splits: The training and validation splits, or the one split to evaluate.
        accelerator: Its processes divide the masks among themselves. All of them must call this function.
        class_names: The class names of a trained model. They take precedence over the dataset's.
        has_stored_values: Whether `config.values` comes from a checkpoint, and so may describe another dataset.

    Returns:
        The same value on every process.
    """
    is_benchmark = splits[0].is_benchmark
    is_training = not class_names
    pairs = [pair for split in splits for pair in split.pairs]
    if class_names:
        _check_class_names(class_names, "data.classes")
    else:
        class_names = read_class_names(config, splits[0])
    summarize = partial(summarize_mask, config=config, apply_exif=config.should_apply_exif(is_benchmark))
    summaries = map_across_processes("checking masks", summarize, pairs, accelerator)
    check_encodings(summaries, config)

    inferred_values = {}
    renamed_labels = {}
    tables = list(dict.fromkeys(pair.label_table for pair in pairs if pair.label_table is not None))
    if tables:
        # Trained classes are matched by name, because equal counts do not imply equal meanings.
        if (is_training and class_names) or _have_numbered_names(config, tables[0], class_names):
            renamed_labels = infer_renamed_labels(config, tables[0], class_names)
        if not class_names:
            class_names = list_default_classes(config, tables)
            _check_class_names(class_names, tables[0].source)
    else:
        if is_training and config.label_map:
            raise UserError("data.label_map: the masks have no class file that names their values. Use data.values.")
        white_values = {value for summary in summaries for value in summary.values if value in WHITE_VALUES}
        has_white_setting = config.label_offset != 0 or not white_values.isdisjoint(config.values)
        if has_stored_values:
            check_stored_white_class(summaries, config)
        if config.ignore in ("auto", None) and not has_white_setting and len(class_names) <= 255:
            inferred_values = infer_white_values(summaries, len(class_names))
        class_names = class_names or _infer_class_names(config, inferred_values, summaries, is_benchmark)
    dataset_colors = read_dataset_colors(config, resolve_data_root(config), renamed_labels | config.label_map)
    class_colors = resolve_class_colors(config, class_names, dataset_colors)
    info = DatasetInfo(class_names, inferred_values, renamed_labels, class_colors)
    _check_labels(info.create_label_converter(config, is_benchmark), class_names, summaries, is_training)
    return info


def read_class_names(config: DataConfig, split: Split) -> tuple[str, ...]:
    """Return the class names from `data.classes`, the ImageNet-S subset or the class file, in that order of precedence.

    The result is empty if none of them names the classes, or if the dataset's labels are matched with classes by name.
    """
    table = split.pairs[0].label_table
    if config.classes:
        class_names = add_background(config, config.classes) if table and table.is_vector else config.classes
        _check_class_names(class_names, "data.classes")
        return class_names
    subset = config.subset or detect_subset(pair.image_path for pair in split.pairs)
    if subset:
        return get_subset_class_names(subset)
    path = locate_class_file(config, resolve_data_root(config)) if table is None else None
    class_names = read_label_table(path, ()).class_names if path else ()
    if class_names:
        _check_class_names(class_names, str(path))
    return class_names


def create_numbered_class_names(num_classes: int) -> tuple[str, ...]:
    """Return the names `class_0`, `class_1`, … for classes that have no others."""
    return tuple(f"class_{class_id}" for class_id in range(num_classes))


def _check_class_names(class_names: Sequence[str], source: str) -> None:
    if not 2 <= len(class_names) <= MAX_CLASSES:
        raise UserError(
            f"{source}: expected 2 to {MAX_CLASSES:,} class names, got {len(class_names)}. List every class, "
            "starting with id 0."
        )
    duplicates = [name for name, count in Counter(class_names).items() if count > 1]
    if duplicates:
        raise UserError(f"{source}: lists {format_list(duplicates)} more than once. Give each class a unique name.")


def _get_portable_class_file(config: DataConfig) -> Path:
    """Return `data.class_file` relative to the data directory, or as an absolute path if it is elsewhere."""
    root = resolve_data_root(config).absolute()
    path = locate_class_file(config, root)
    assert path is not None
    path = path.absolute()
    return path.relative_to(root) if path.is_relative_to(root) else path


def _have_numbered_names(config: DataConfig, table: LabelTable, class_names: tuple[str, ...]) -> bool:
    """Return whether a model and a table have equally many classes, and one of them has no names to compare."""
    labels = list_default_classes(config, [table])
    return len(labels) == len(class_names) and create_numbered_class_names(len(labels)) in (labels, class_names)


def _check_labels(
    converter: LabelConverter, class_names: Sequence[str], summaries: Sequence[MaskSummary], is_training: bool
) -> None:
    """Report mask values without a class, and annotations of which none maps to a class."""
    class_ids: set[int] = set()
    paths_by_error: dict[str, list[Path]] = {}
    used_labels: dict[str, None] = {}
    for summary in summaries:
        table = summary.pair.label_table
        values = np.array(summary.values)
        unmatched_values = converter.find_unmatched_values(values, summary.pair)
        if unmatched_values:
            message = converter.describe_unmatched_values(unmatched_values, table)
            paths_by_error.setdefault(message, []).append(summary.pair.mask_path)
        if table is not None:
            used_labels |= dict.fromkeys(table.labels[value] for value in summary.values if value in table.labels)
        matched_values = np.setdiff1d(values, unmatched_values)
        if matched_values.size:
            with skip_on_data_error():
                class_ids.update(converter.convert_values(matched_values, summary.pair).tolist())

    class_ids.discard(IGNORE_INDEX)
    labels = [label for label in used_labels if not is_background_or_void(label)]
    if labels and all(normalize_label(class_names[class_id]) == BACKGROUND for class_id in class_ids):
        raise UserError(
            f"{summaries[0].pair.mask_path.parent}: none of the annotated labels ({format_list(labels, 8)}) maps to a "
            f"class ({format_list(class_names, 8)}). Check the classes, or name the class of each label: "
            f"'data.label_map={{{labels[0]}: {class_names[-1]}}}'."
        )
    for message, paths in paths_by_error.items():
        # `check` also reads each sample, and lists equal messages once.
        summary_message = f"{format_list(list(dict.fromkeys(paths)), 1)}: {message}"
        report_data_error(summary_message, [f"{path}: {message}" for path in paths])
    if not summaries or paths_by_error:
        return
    directory = summaries[0].pair.mask_path.parent
    if not class_ids:
        report_data_error(
            f"{directory}: every pixel of the {len(summaries):,} masks is ignored. Select a split with labels, or "
            "map the values with data.values and data.ignore."
        )
    elif is_training and len(class_ids) < 2:
        report_data_error(
            f"{directory}: the masks contain fewer than two classes. Map their values with data.values and data.ignore."
        )


def _infer_class_names(
    config: DataConfig, inferred_values: Mapping[int, int], summaries: Sequence[MaskSummary], is_benchmark: bool
) -> tuple[str, ...]:
    """Return class names from the file names or the mask ids.

    A gap in the ids is reported: without class names, it cannot be distinguished from an invalid value.
    """
    if "from_name" in config.values.values():
        return ("background", *sorted({parse_class_name(summary.pair) for summary in summaries}))
    lookup = build_label_lookup(config, inferred_values, num_classes=0, is_benchmark=is_benchmark)
    first_mask_paths: dict[int, Path] = {}
    for summary in summaries:
        for class_id in lookup[summary.values].tolist():
            first_mask_paths.setdefault(class_id, summary.pair.mask_path)
    num_classes = 1
    while num_classes < MAX_CLASSES:
        # A value that is ignored by default is a class if the ids continue after it.
        is_enclosed = num_classes in (255, BENCHMARK_IGNORE_VALUE) and num_classes + 1 in first_mask_paths
        if num_classes not in first_mask_paths and not is_enclosed:
            break
        num_classes += 1
    invalid_id = min((class_id for class_id in first_mask_paths if class_id >= num_classes), default=None)
    if invalid_id is not None:
        report_data_error(
            f"{first_mask_paths[invalid_id]}: has the id {invalid_id}, but no mask has the id {num_classes}. If it is "
            "a class, name all classes (classes.txt, data.classes or data.subset). Otherwise repair the mask, or set "
            f"data.values or data.ignore. {COLOR_TABLE_HINT}"
        )
    return create_numbered_class_names(num_classes)
