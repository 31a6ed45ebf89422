"""The file name and the field under which `predict` stores the labels of each input format."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from segwright.common.errors import UserError, format_list
from segwright.common.logging import log
from segwright.data.minkowski.config import DataConfig
from segwright.data.minkowski.layouts import is_kitti_scan, is_pointcept_scene
from segwright.data.minkowski.nuscenes import is_nuscenes_scan
from segwright.data.minkowski.readers import select_label_field
from segwright.data.minkowski.readers.las import LAS_SUFFIXES, read_las_field_limits

_EXTRA_FIELD = "label"


def get_output_path(root: Path, file: Path) -> Path:
    """Return the relative path of the result for `root / file`. It is `file` if that format can hold labels."""
    if is_pointcept_scene(file):
        return file.with_name("segment.npy")
    if is_nuscenes_scan(file):
        return file.with_name(f"{Path(file.stem).stem}_lidarseg.bin")
    if is_kitti_scan(root / file) and file.parent.name:
        return file.parent.with_name("predictions") / f"{file.stem}.label"  # as SemanticKITTI's evaluation expects
    if file.suffix.lower() == ".bin":
        return file.with_suffix(".label")
    if file.suffix.lower() == ".e57":
        return file.with_name(f"{file.name}.ply")
    return file


def select_las_field(paths: Sequence[Path], config: DataConfig, class_labels: Sequence[int]) -> str:
    """Return the field that gets the predictions in all LAS files among `paths`, or "" if there are none.

    It is their label field if they share one that can hold all `class_labels`, and otherwise the extra field `label`.
    """
    label_fields = set()
    overflowing_paths = []
    for path in paths:
        if path.suffix.lower() in LAS_SUFFIXES:
            with suppress(UserError):  # an unreadable file is reported when it is predicted
                limits = read_las_field_limits(path)
                field_name = select_label_field(limits, config)
                label_fields.add(field_name)
                is_limited = limits.get(field_name, float("inf")) < float("inf")
                if is_limited and not 0 <= min(class_labels) <= max(class_labels) <= limits[field_name]:
                    overflowing_paths.append(path)
    if overflowing_paths:
        cause = (
            f"{format_list(overflowing_paths, 3)}: the model's labels {min(class_labels)} to {max(class_labels)} "
            f"do not fit the field {format_list(sorted(label_fields))} of this point format"
        )
    elif len(label_fields) > 1:
        cause = f"the LAS files have different label fields: {format_list(sorted(label_fields))}"
    else:
        return next(iter(label_fields), "")
    log.warning(
        f"{cause}. In all LAS files the prediction is in the extra field `{_EXTRA_FIELD}`, and `classification` keeps "
        "the input's values."
    )
    return _EXTRA_FIELD
