"""Headerless `.bin` scans with one row of float32 values for each point, as in KITTI and nuScenes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from segwright.common.errors import UserError, check_size, wrap_read_errors
from segwright.data.minkowski.coordinates import CoordinateStorage
from segwright.data.minkowski.layouts import get_binary_fields
from segwright.data.minkowski.nuscenes import is_nuscenes_scan
from segwright.data.minkowski.readers.table import MAX_BYTES, PointTable

_MAX_INTENSITY = 2**16
_MAX_COORDINATE = 1e9  # bytes of another type give larger float32 values
_REMEDY = "If it holds float32 rows, name their fields, as in data.columns=x,y,z,intensity. Otherwise convert it."


def read_binary(path: Path, column_names: Sequence[str]) -> PointTable:
    """Return the fields that the file's name or location implies if its values agree, or else `column_names`.

    A row has no room for a label, so the labeled copy holds only the labels, in the format of the file's dataset.
    """
    with wrap_read_errors(path, "a binary scan"):
        check_size(path.stat().st_size, MAX_BYTES, "bytes")
        contents = np.fromfile(path, np.uint8)
        standard_fields = get_binary_fields(path.absolute())
    configured_fields = [name.lower() for name in column_names]
    columns = _split_rows(contents, standard_fields)
    storage = CoordinateStorage(units=(1, 1, 1))
    if columns is None or not _has_valid_lidar_values(columns):
        columns = _split_rows(contents, configured_fields)
        storage = CoordinateStorage()
    elif len(configured_fields) == len(standard_fields):
        columns = _split_rows(contents, configured_fields) or columns
    if columns is None:
        expected_fields = configured_fields or standard_fields
        if expected_fields:
            cause = f"its {len(contents):,} bytes are not rows of the float32 fields {' '.join(expected_fields)}"
        else:
            cause = "a .bin file has no header, and this one is not named like a scan of SemanticKITTI or nuScenes"
        raise UserError(f"{path}: its layout is unknown: {cause}. {_REMEDY}")

    def write_labels(
        output_path: Path, _field_name: str, values: np.ndarray, _confidence: np.ndarray | None = None
    ) -> None:
        max_label = 2**8 - 1 if is_nuscenes_scan(path) else 2**16 - 1
        if values.min() < 0 or values.max() > max_label:
            raise UserError(
                f"{path}: its label format holds 0 to {max_label}, but the model predicts {values.min()} to "
                f"{values.max()}. Convert the scan to PLY, or renumber the labels in data.classes."
            )
        values.astype("u1" if is_nuscenes_scan(path) else "<u4").tofile(output_path)

    return PointTable(columns, write_labels, storage)


def _split_rows(contents: np.ndarray, fields: Sequence[str]) -> dict[str, np.ndarray] | None:
    """Return the float32 columns, or None if the bytes `contents` cannot be rows of `fields`."""
    if not {"x", "y", "z"} <= set(fields) or len(contents) % (4 * len(fields)):
        return None
    columns = dict(zip(fields, contents.view("<f4").reshape(-1, len(fields)).T, strict=True))
    for axis in "xyz":
        coordinates = columns[axis][np.isfinite(columns[axis])]
        if np.count_nonzero(np.abs(coordinates) > _MAX_COORDINATE) > len(coordinates) / 100:
            return None
    return columns


def _has_valid_lidar_values(columns: dict[str, np.ndarray]) -> bool:
    """With a wrong field count, coordinates shift into the intensity and the ring index."""
    intensities = np.nan_to_num(columns["intensity"])
    rings = np.nan_to_num(columns.get("ring", np.zeros(1)))
    return bool(((intensities >= 0) & (intensities < _MAX_INTENSITY)).all() and (rings == np.abs(rings.round())).all())
