"""The radar point cloud files (PCD) of nuScenes."""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from segwright.common.errors import format_list, wrap_read_errors
from segwright.data.bevcar.preprocess import SHALLOW_COLUMNS

RADAR_DTYPE = np.dtype(
    [(name, "<f4") for name in ("x", "y", "z")]
    + [("dyn_prop", "i1"), ("id", "<i2")]
    + [(name, "<f4") for name in ("rcs", "vx", "vy", "vx_comp", "vy_comp")]
    + [(name, "i1") for name in ("is_quality_valid", "ambig_state", "x_rms", "y_rms")]
    + [(name, "i1") for name in ("invalid_state", "pdh0", "vx_rms", "vy_rms")]
)
FIELD_NAMES = RADAR_DTYPE.names or ()
MIN_DISTANCE = 2.2  # meters along x or y; closer returns are reflections from the ego vehicle


def read_radar_pcd(path: Path) -> np.ndarray:
    """Return the points of a radar file as a structured array of `RADAR_DTYPE`, whatever layout its header declares."""
    with wrap_read_errors(path, "a nuScenes radar file"):
        data = path.read_bytes()
        data_line = re.search(rb"\nDATA +(\w+) *\r?\n", data)
        if not data_line:
            raise ValueError("it does not start with a PCD header")
        dtype, point_count = _parse_header(data[: data_line.start()])
        records = _decode_points(data[data_line.end() :], data_line[1].decode(), dtype, point_count)
    if point_count and np.isnan(records["x"][0]):  # nuScenes encodes an empty cloud as one NaN point
        records = records[~np.isnan(records["x"])]
    if dtype == RADAR_DTYPE:
        return records
    with np.errstate(invalid="ignore"):  # NaN in the state fields of a point without coordinates
        return records[list(FIELD_NAMES)].astype(RADAR_DTYPE)


@lru_cache(maxsize=1024)  # a data set's headers differ only in the point count
def _parse_header(text: bytes) -> tuple[np.dtype, int]:
    """Return the record type and the point count of the lines before DATA."""
    lines = (line.split() for line in text.decode("latin-1").splitlines())
    header = {words[0]: tuple(words[1:]) for words in lines if words}
    for keyword in ("FIELDS", "SIZE", "TYPE", "WIDTH"):
        if not header.get(keyword):
            raise ValueError(f"its header has no {keyword} line")
    point_count = int(header["WIDTH"][0]) * int((header.get("HEIGHT") or "1")[0])
    if point_count < 0 or point_count != int((header.get("POINTS") or [point_count])[0]):
        raise ValueError("its header's POINTS is not WIDTH × HEIGHT")
    return _create_point_dtype(header["FIELDS"], header["SIZE"], header["TYPE"], header.get("COUNT")), point_count


def _create_point_dtype(
    names: tuple[str, ...], sizes: tuple[str, ...], types: tuple[str, ...], counts: tuple[str, ...] | None
) -> np.dtype:
    """Return the record type that the header's lines FIELDS, SIZE, TYPE and COUNT declare."""
    counts = counts or ("1",) * len(names)
    if not len(names) == len(sizes) == len(types) == len(counts):
        raise ValueError("its header's FIELDS, SIZE, TYPE and COUNT differ in length")
    missing_names = [name for name in FIELD_NAMES if name not in names]
    if missing_names:
        raise ValueError(f"it has no field {format_list(missing_names)}")
    fields: list[Any] = []
    for index, (name, size, type_code, count) in enumerate(zip(names, sizes, types, counts, strict=True)):
        if type_code not in ("F", "I", "U") or size not in ("1", "2", "4", "8") or (type_code, size) == ("F", "1"):
            raise ValueError(f"its field {name} has the unknown type {type_code} of size {size}")
        scalar_type = f"<{type_code.lower()}{size}"
        if name not in FIELD_NAMES:
            fields.append((f"unused {index}", scalar_type, (int(count),)))  # PCL names all padding "_"
        elif count == "1":
            fields.append((name, scalar_type))
        else:
            raise ValueError(f"its field {name} has COUNT {count}, and a radar field has one value")
    return np.dtype(fields)


def _decode_points(body: bytes, encoding: str, dtype: np.dtype, point_count: int) -> np.ndarray:
    if encoding not in ("binary", "ascii"):
        raise ValueError(f"DATA {encoding} is not supported for radar files, only binary and ascii")
    if encoding == "ascii" and body.strip():
        records = np.loadtxt(body.splitlines(), dtype, ndmin=1)
    else:
        records = np.frombuffer(body, dtype, min(point_count, len(body) // dtype.itemsize))  # padding may follow
    if len(records) != point_count:
        raise ValueError(f"it has {len(records)} of the {point_count} points that its header declares")
    return records


def encode_radar_pcd(records: np.ndarray) -> bytes:
    """Return the contents of a radar file for a structured array of `RADAR_DTYPE`."""
    if not len(records):
        records = np.zeros(1, RADAR_DTYPE)
        records["x"] = np.nan
    field_dtypes = [RADAR_DTYPE[name] for name in FIELD_NAMES]
    lines = [
        "# .PCD v0.7 - Point Cloud Data file format",
        "VERSION 0.7",
        "FIELDS " + " ".join(FIELD_NAMES),
        "SIZE " + " ".join(str(dtype.itemsize) for dtype in field_dtypes),
        "TYPE " + " ".join(dtype.kind.upper() for dtype in field_dtypes),
        "COUNT" + " 1" * len(field_dtypes),
        f"WIDTH {len(records)}\nHEIGHT 1\nVIEWPOINT 0 0 0 1 0 0 0\nPOINTS {len(records)}\nDATA binary\n",
    ]
    header = "\n".join(lines).encode()
    return header + records.tobytes() + bytes(4096 - len(header))


def load_merged_sweeps(
    paths: list[Path], ego_from_radar: np.ndarray, ages: np.ndarray, use_state_filter: bool
) -> np.ndarray:
    """Read radar files and merge their points into the ego frame.

    Args:
        paths: One file per sweep.
        ego_from_radar: Transforms of shape (sweep_count, 4, 4).
        ages: The age of each sweep in seconds.
        use_state_filter: Keep only the returns that the radar flags as valid and unambiguous.

    Returns:
        Float32 array of shape (N, 19): the 18 fields, with x, y and z in the ego frame, and the age.
    """
    sweeps = [read_radar_pcd(path) for path in paths]
    records = np.frombuffer(b"".join(sweep.tobytes() for sweep in sweeps), RADAR_DTYPE)
    invalid_state = records["invalid_state"]
    motion_state = records["dyn_prop"]
    ambiguity_state = records["ambig_state"]
    if use_state_filter:
        keep_mask = (invalid_state == 0) & (motion_state <= 6) & (ambiguity_state == 3)
    else:
        keep_mask = (invalid_state <= 17) & (motion_state <= 7) & (ambiguity_state <= 4)
    keep_mask &= (invalid_state >= 0) & (motion_state >= 0) & (ambiguity_state >= 0)
    keep_mask &= (np.abs(records["x"]) >= MIN_DISTANCE) | (np.abs(records["y"]) >= MIN_DISTANCE)
    fields = structured_to_unstructured(records, np.float64)
    keep_mask &= np.isfinite(fields[:, : SHALLOW_COLUMNS.stop]).all(1)

    fields = fields[keep_mask]
    sweep_indices = np.repeat(np.arange(len(sweeps)), [len(sweep) for sweep in sweeps])[keep_mask]
    transforms = ego_from_radar[sweep_indices]
    fields[:, :3] = np.einsum("nij,nj->ni", transforms[:, :3, :3], fields[:, :3]) + transforms[:, :3, 3]
    return np.column_stack([fields, ages[sweep_indices]]).astype(np.float32)
