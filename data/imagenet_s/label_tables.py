"""Create a dataset's `LabelTable` from its class file, and match its labels with classes by name."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from segwright.common.errors import UserError
from segwright.data.imagenet_s.config import MASK_VALUE_COUNT, DataConfig
from segwright.data.imagenet_s.samples import ImageMaskPair, LabelTable
from segwright.data.io.class_list import find_class_file, read_class_list
from segwright.data.io.color_table import read_color_table
from segwright.data.io.masks import GRAY_STEP, find_distinct_values, format_color, read_stored_mask

BACKGROUND = "background"
VOID = "void"
IGNORE_TARGET = "ignore"
OTHER_LABELS = "*"  # the key of `data.label_map` for every label that is no class
IGNORED_VALUE = MASK_VALUE_COUNT - 1  # in the mask of a pair with a `LabelTable`
COLOR_TABLE_NAMES = ("labelmap.txt", "label_colors.txt", "class_dict.csv")
CLASS_LIST_NAMES = ("class_names.txt", "labels.txt", "codes.txt")
_IGNORED_NAMES = {VOID, "ignore", "ignored"}
_SAMPLED_MASK_COUNT = 16


def normalize_label(name: str) -> str:
    """Return the form in which names are compared: `_background_` equals `Background`."""
    return re.sub(r"[\W_]", "", name.casefold()) or name


def is_background_or_void(label: str) -> bool:
    """Return whether `label` names no object."""
    return normalize_label(label) in (BACKGROUND, *_IGNORED_NAMES)


def create_label_table(source: object, labels: Mapping[int, str]) -> LabelTable:
    """Return a table whose classes are in the order of the mask values."""
    return LabelTable(str(source), labels, tuple(labels[value] for value in sorted(labels)))


def locate_class_file(config: DataConfig, root: Path, other_names: Iterable[str] = ()) -> Path | None:
    """Return `data.class_file`, or classes.txt in `root`, or the first of `other_names` there."""
    if config.class_file is not None:
        path = config.class_file.expanduser()
        return root / path if (root / path).exists() or not path.exists() else path
    return find_class_file(root) or next((root / name for name in other_names if (root / name).is_file()), None)


def read_label_table(path: Path, pairs: Sequence[ImageMaskPair]) -> LabelTable:
    """Return the table in a class file. It has colors only if the masks of `pairs` use them instead of ids."""
    entries = read_color_table(path)
    labels = {entry.value: entry.name for entry in entries}
    labels = labels or {entry.class_id: entry.name for entry in read_class_list(path)}
    if normalize_label(labels.get(255, "")) in ("unlabeled", "unlabelled"):
        labels[255] = VOID
    table = create_label_table(path, {value: name for value, name in labels.items() if 0 <= value < MASK_VALUE_COUNT})
    if not (entries and _has_color_masks(pairs, {entry.color for entry in entries})):
        return table
    colors: dict[int, int] = {}
    for entry in entries:
        first_name = labels[colors.setdefault(entry.color, entry.value)]
        if first_name != labels[entry.value]:
            raise UserError(
                f"{path}: {first_name} and {entry.name} have the same color {format_color(entry.color)}. "
                "Give each class its own color, and export the masks again."
            )
    # The rows may be in alphabetical order, but the scores and overlays treat class 0 as the background.
    class_names = sorted(table.class_names, key=lambda name: normalize_label(name) != BACKGROUND)
    return replace(table, class_names=tuple(class_names), colors=colors)


def find_label_table(config: DataConfig, root: Path, pairs: Sequence[ImageMaskPair]) -> LabelTable | None:
    """Return the table of a general layout, or None if its mask values are class ids."""
    path = locate_class_file(config, root)
    if path is not None:
        table = read_label_table(path, pairs)
        has_other_ids = sorted(table.labels) != list(range(len(table.labels)))
        if table.colors:
            return table
        if has_other_ids or config.label_map:
            shift = 0 if has_other_ids else -config.label_offset
            labels = {value + shift: label for value, label in table.labels.items()}
            return replace(table, labels=labels | dict.fromkeys(range(-config.label_offset), VOID))
    for name in COLOR_TABLE_NAMES:
        if config.class_file is None and (root / name).is_file() and (path is None or _has_color_masks(pairs, set())):
            table = read_label_table(root / name, pairs)
            if table.colors:
                return table
    return None


def create_shape_table(config: DataConfig, source: Path, class_file: Path | None, names: Sequence[str]) -> LabelTable:
    """Return the table of vector annotations, in which `names[index]` has the mask value `index + 1`."""
    class_names = read_label_table(class_file, ()).class_names if class_file else tuple(names)
    labels = dict(enumerate((BACKGROUND, *names)))
    return LabelTable(str(source), labels, add_background(config, class_names), is_vector=True)


def add_background(config: DataConfig, class_names: tuple[str, ...]) -> tuple[str, ...]:
    """Return `class_names` with a class for the pixels outside all shapes, unless it has or needs none."""
    if BACKGROUND in map(normalize_label, (*class_names, *config.label_map)):
        return class_names
    return (BACKGROUND, *class_names)


def list_default_classes(config: DataConfig, tables: Iterable[LabelTable]) -> tuple[str, ...]:
    """Return the classes of all `tables` after `data.label_map`, in the order of their first occurrence."""
    label_map = _normalize_keys(config.label_map)
    class_names: dict[str, None] = {}
    for table in tables:
        for label in table.class_names:
            target = _get_target(config, label_map, label)
            is_mapped = normalize_label(label) in (*label_map, BACKGROUND)
            if target is not None and (is_mapped or OTHER_LABELS not in label_map):
                class_names.setdefault(target)
    return tuple(class_names)


def match_labels(config: DataConfig, table: LabelTable, class_names: Sequence[str]) -> dict[int, int | None]:
    """Return the class id of each mask value, or None if it is ignored. Labels that match no class are left out."""
    label_map = _normalize_keys(config.label_map)
    class_ids = {normalize_label(name): class_id for class_id, name in enumerate(class_names)}
    exact_class_ids = {name: class_id for class_id, name in enumerate(class_names)}
    matches: dict[int, int | None] = {}
    for value, label in table.labels.items():
        target = _get_target(config, label_map, label)
        if target is not None and normalize_label(target) not in class_ids and OTHER_LABELS in label_map:
            target = _get_target(config, label_map, OTHER_LABELS)
        if target is None:
            matches[value] = None
        elif normalize_label(target) in class_ids:
            matches[value] = exact_class_ids.get(target, class_ids[normalize_label(target)])
    return matches


def infer_renamed_labels(config: DataConfig, table: LabelTable, class_names: Sequence[str]) -> dict[str, str]:
    """Return the `data.label_map` by which `class_names` rename the classes of `table` by id, or {} if they do not."""
    labels = list_default_classes(config, [table])
    if table.is_vector or config.label_map or config.values or len(class_names) < len(labels):
        return {}
    normalized_names = set(map(normalize_label, class_names))
    renamed_labels = {}
    for label, class_name in zip(labels, class_names, strict=False):
        if normalize_label(label) != normalize_label(class_name):
            if normalize_label(label) in normalized_names:
                return {}  # the classes are reordered
            renamed_labels[label] = class_name
    return renamed_labels


def _normalize_keys(label_map: Mapping[str, str]) -> dict[str, str]:
    return {normalize_label(label): target for label, target in label_map.items()}


def _get_target(config: DataConfig, label_map: Mapping[str, str], label: str) -> str | None:
    """Return the class name for `label`, or None if it is ignored."""
    key = normalize_label(label)
    if key in label_map:
        return None if label_map[key] == IGNORE_TARGET else label_map[key]
    return None if key in _IGNORED_NAMES and config.ignore is not None else label


def _has_color_masks(pairs: Sequence[ImageMaskPair], table_colors: set[int]) -> bool:
    """Return whether evenly spaced masks of `pairs` hold `table_colors`, or colors that cannot be ids."""
    used_colors: set[int] = set()
    for pair in pairs[:: max(len(pairs) // _SAMPLED_MASK_COUNT, 1)]:
        try:
            mask = read_stored_mask(pair.mask_path, exif=False)
            used_colors.update(find_distinct_values(mask.decode_colors()).tolist())
            if any(color % GRAY_STEP for color in used_colors & table_colors) or mask.decode_ids() is None:
                return True
        except UserError:
            continue  # reported when every mask is read
    return bool(used_colors) and used_colors <= table_colors
