"""Convert mask values to class ids."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from segwright.common.errors import UserError, format_list, format_suggestion
from segwright.data.imagenet_s.benchmark import BENCHMARK_IGNORE_VALUE, SUBSETS
from segwright.data.imagenet_s.config import MASK_VALUE_COUNT, DataConfig, MaskValueTarget
from segwright.data.imagenet_s.label_tables import IGNORED_VALUE, match_labels
from segwright.data.imagenet_s.samples import ImageMaskPair, LabelTable

IGNORE_INDEX = -1
# Further sentinels in a lookup table. They never occur in converted labels.
_OUT_OF_RANGE = -2
_FROM_FILE_NAME = -3
COLOR_TABLE_HINT = "If the masks hold colors, name them in a table (data.class_file)."


class LabelConverter:
    """Converts the values of a mask to class ids, and its ignored values to `IGNORE_INDEX`.

    Args:
        config: Supplies `ignore`, `values`, `label_offset` and `label_map`.
        class_names: The class names by id.
        lookup: The result of `build_label_lookup`, for samples without a `LabelTable`.
    """

    def __init__(self, config: DataConfig, class_names: Sequence[str], lookup: np.ndarray) -> None:
        self._config = config
        self._class_names = class_names
        self._class_ids = {name: class_id for class_id, name in enumerate(class_names)}
        self._lookups: dict[LabelTable | None, np.ndarray] = {None: self._mark_invalid_ids(lookup)}

    def find_unmatched_values(self, mask_values: np.ndarray, pair: ImageMaskPair) -> list[int]:
        """Return those of `mask_values` that are neither a class nor ignored."""
        labels = self._get_lookup(pair.label_table).take(mask_values)
        return list(np.unique(mask_values[labels == _OUT_OF_RANGE]).tolist())

    def convert_values(self, mask_values: np.ndarray, pair: ImageMaskPair) -> np.ndarray:
        """Return int16 labels with the shape of `mask_values`, which were read from `pair.mask_path`."""
        labels: np.ndarray = self._get_lookup(pair.label_table).take(mask_values)
        if labels.min() >= IGNORE_INDEX:
            return labels
        invalid_values = self.find_unmatched_values(mask_values, pair)
        if invalid_values:
            raise UserError(f"{pair.mask_path}: {self.describe_unmatched_values(invalid_values, pair.label_table)}")
        class_name = parse_class_name(pair)
        if class_name not in self._class_ids:
            raise UserError(
                f"{pair.image_path}: the file name specifies the unknown class {class_name}. "
                f"{format_suggestion(class_name, self._class_ids)}"
            )
        labels[labels == _FROM_FILE_NAME] = self._class_ids[class_name]
        return labels

    def describe_unmatched_values(self, values: Sequence[int], table: LabelTable | None) -> str:
        """Return the cause and the remedy for a result of `find_unmatched_values`."""
        num_classes = len(self._class_names)
        if table is None:
            return (
                f"has the value {format_list(values)}, but the ids of the {num_classes} classes range from 0 to "
                f"{num_classes - 1}. Repair the mask, or map the value with data.values, data.ignore or "
                f"data.label_offset. {COLOR_TABLE_HINT}"
            )
        labels = list(dict.fromkeys(table.labels[value] for value in values if value in table.labels))
        if labels:
            return (
                f"has the label {format_list(labels)}, but the classes are {format_list(self._class_names, 8)}. Add a "
                f"label to the classes, or map it to a class or to ignore: 'data.label_map={{{labels[0]}: ignore}}'. "
                'The key "*" stands for all other labels.'
            )
        return (
            f"has the value {format_list(values)}, which {table.source} does not define. Repair the mask or the class "
            "file, or map the value with data.values or data.ignore."
        )

    def _get_lookup(self, table: LabelTable | None) -> np.ndarray:
        if table is not None and table not in self._lookups:
            self._lookups[table] = self._mark_invalid_ids(_build_table_lookup(self._config, table, self._class_names))
        return self._lookups[table]

    def _mark_invalid_ids(self, lookup: np.ndarray) -> np.ndarray:
        return np.where(lookup < len(self._class_names), lookup, _OUT_OF_RANGE).astype(np.int16)


def build_label_lookup(
    config: DataConfig, inferred_values: Mapping[int, int], num_classes: int, is_benchmark: bool
) -> np.ndarray:
    """Build the table from mask values to class ids.

    Args:
        config: Supplies `ignore`, `values` and `label_offset`.
        inferred_values: Class ids of mask values that `config.values` does not map.
        num_classes: The number of classes, or 0 if it is not known yet.
        is_benchmark: Whether the masks are in the ImageNet-S layout, in which 255 is an ordinary value.

    Returns:
        Integer array of shape (65536,). An entry is a negative sentinel or a class id, which may be out of range.
    """
    lookup = np.maximum(np.arange(MASK_VALUE_COUNT) + config.label_offset, IGNORE_INDEX)
    if config.ignore == "auto":
        ignored_values = [BENCHMARK_IGNORE_VALUE]
        if not (is_benchmark and num_classes - 1 in SUBSETS):
            ignored_values += [255, MASK_VALUE_COUNT - 1]
        lookup[[value for value in ignored_values if lookup[value] >= num_classes]] = IGNORE_INDEX
    return _apply_value_settings(lookup, config, inferred_values)


def _build_table_lookup(config: DataConfig, table: LabelTable, class_names: Sequence[str]) -> np.ndarray:
    """Like `build_label_lookup`, for mask values that `table` names."""
    lookup = np.full(MASK_VALUE_COUNT, _OUT_OF_RANGE)
    lookup[IGNORED_VALUE] = IGNORE_INDEX
    if (config.ignore == "auto" or table.colors) and 255 not in table.labels:
        lookup[255] = IGNORE_INDEX
    for value, class_id in match_labels(config, table, class_names).items():
        lookup[value] = IGNORE_INDEX if class_id is None else class_id
    if not table.is_vector:
        return _apply_value_settings(lookup, config, {})
    # Shapes have no values that the user knows, so the settings refer to their class ids.
    class_lookup = _apply_value_settings(np.arange(MASK_VALUE_COUNT), config, {})
    return np.where(lookup >= 0, class_lookup[lookup], lookup)


def _apply_value_settings(lookup: np.ndarray, config: DataConfig, inferred_values: Mapping[int, int]) -> np.ndarray:
    """Write `data.ignore` and `data.values` into `lookup`, and return it."""
    if isinstance(config.ignore, int):
        lookup[config.ignore] = IGNORE_INDEX
    targets: dict[int, MaskValueTarget] = {**inferred_values, **config.values}
    for value, target in targets.items():
        if target == "ignore":
            lookup[value] = IGNORE_INDEX
        elif target == "from_name":
            lookup[value] = _FROM_FILE_NAME
        else:
            lookup[value] = target
    return lookup


def parse_class_name(pair: ImageMaskPair) -> str:
    """Return the image's stem without its trailing number, or the directory name if the stem is only a number."""
    return re.sub(r"[\W_]*\d+$", "", pair.image_path.stem) or pair.image_path.parent.name
