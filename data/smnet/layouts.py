"""Match the color, depth and pose files of each frame in the directory layouts of 7-Scenes, ScanNet and TUM RGB-D."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from segwright.common.errors import UserError, report_data_error, skip_on_data_error, wrap_read_errors
from segwright.data.io.images import IMAGE_SUFFIXES
from segwright.data.io.text_table import TextTable, get_unit_factor, read_table_rows
from segwright.data.io.units import LENGTH_UNITS, NO_UNITS, TIME_UNITS
from segwright.data.listing import get_natural_sort_key
from segwright.data.smnet.frame_files import DEPTH_SUFFIXES, read_pose
from segwright.data.smnet.preprocess import MILLIMETER
from segwright.data.smnet.transforms import create_poses

MAX_TIME_DIFFERENCE = 0.02  # seconds between a depth image and its color or pose, as in TUM's tools
TUM_DEPTH_UNIT = 1 / 5000  # meters
MAX_TUM_POSE_COUNT = 10_000_000
# TUM's pose columns in their default order: a pattern of the name, and the units that a header may state
_TUM_POSE_COLUMNS = {
    "t|time|timestamp": TIME_UNITS,
    **{f"[tp]?_?{axis}": LENGTH_UNITS for axis in "xyz"},
    **{f"q_?{axis}": NO_UNITS for axis in "xyzw"},
}


class FrameLayout(NamedTuple):
    """The files and poses of a directory's frames, and the conventions of its layout."""

    color_paths: list[Path | None]  # None if no color image is close enough in time
    depth_paths: list[Path | None]
    poses: np.ndarray  # (N, 4, 4), non-finite where unknown
    integer_depth_unit: float  # meters
    default_up_axis: str | None


def contains_frames(directory: Path) -> bool:
    """Return whether `directory` itself has depth images in one of the supported layouts."""
    return (directory / "depth.txt").is_file() or (directory / "depth").is_dir() or any(directory.glob("[!.]*.depth.*"))


def read_layout(directory: Path, stride: int) -> FrameLayout:
    """Return the files and poses of every `stride`-th frame in `directory`."""
    if (directory / "depth.txt").is_file():
        return _read_tum_layout(directory, stride)
    depth_files = _find_frame_files(directory, ("depth",), DEPTH_SUFFIXES)
    color_files = _find_frame_files(directory, ("color", "colour", "rgb"), IMAGE_SUFFIXES)
    pose_files = _find_frame_files(directory, ("pose", "poses"), {".txt"})
    frame_names = sorted(depth_files.keys() | (color_files.keys() & pose_files.keys()), key=get_natural_sort_key)[
        ::stride
    ]

    for modality, files in (("color", color_files), ("pose", pose_files)):
        errors = [f"{depth_files[name]}: has no {modality} file" for name in frame_names if name not in files]
        if errors:
            summary = f"{errors[0]}, like {len(errors)} of {len(frame_names)} frames. Add the missing files."
            report_data_error(summary, (f"{error}." for error in errors))

    poses = np.full((len(frame_names), 4, 4), np.nan)
    for index, name in enumerate(frame_names):
        if name in pose_files:
            with skip_on_data_error():
                poses[index] = read_pose(pose_files[name])
    is_scannet = (directory / "intrinsic").is_dir()
    return FrameLayout(
        color_paths=[color_files.get(name) for name in frame_names],
        depth_paths=[depth_files.get(name) for name in frame_names],
        poses=poses,
        integer_depth_unit=MILLIMETER,
        default_up_axis="z" if is_scannet else None,
    )


def _find_frame_files(directory: Path, tags: tuple[str, ...], suffixes: Collection[str]) -> dict[str, Path]:
    """Return the files `TAG/NAME.suffix` and `NAME.TAG.suffix`, keyed by the frame's NAME."""
    candidates = []
    for tag in tags:
        candidates += [(path.stem, path) for path in directory.glob(f"{tag}/[!.]*")]
    for path in directory.glob("[!.]*"):
        tagged_name = Path(path.stem)
        if tagged_name.suffix[1:].lower() in tags:
            candidates.append((tagged_name.stem, path))

    files: dict[str, Path] = {}
    for frame_name, path in sorted(candidates):
        if path.suffix.lower() in suffixes and files.setdefault(frame_name, path) != path:
            raise UserError(f"{path}: belongs to the same frame as {files[frame_name].name}. Remove one of them.")
    return files


def _read_tum_layout(directory: Path, stride: int) -> FrameLayout:
    depth_times, depth_names = _read_file_list(directory / "depth.txt")
    color_times, color_names = _read_file_list(directory / "rgb.txt")
    with wrap_read_errors(directory / "groundtruth.txt", "lines of `time tx ty tz qx qy qz qw`"):
        pose_times, pose_values = _read_tum_poses(directory / "groundtruth.txt")
        quaternions = pose_values[:, 3:]
        norm_errors = np.abs(np.linalg.norm(quaternions, axis=1) - 1)
        if (norm_errors[quaternions.any(1)] > 0.05).any():
            raise ValueError("the last four numbers of a line are not a unit quaternion")
    poses = create_poses(pose_values[:, :3], quaternions)

    for name, times in {"depth.txt": depth_times, "rgb.txt": color_times, "groundtruth.txt": pose_times}.items():
        _check_timestamp_precision(times, directory / name)
    frame_times = depth_times[::stride]
    color_indices = _match_timestamps(frame_times, color_times)
    pose_indices = _match_timestamps(frame_times, pose_times)
    return FrameLayout(
        color_paths=[directory / color_names[index] if index >= 0 else None for index in color_indices],
        depth_paths=[directory / name for name in depth_names[::stride]],
        poses=np.where(pose_indices[:, None, None] >= 0, poses[pose_indices], np.nan),
        integer_depth_unit=TUM_DEPTH_UNIT,
        default_up_axis="z",
    )


def _read_file_list(path: Path) -> tuple[np.ndarray, list[str]]:
    """Return the sorted timestamps and the file name after each, which may contain spaces."""
    rows = read_table_rows(path, "a list with timestamps")
    with wrap_read_errors(path, "a list with timestamps"):
        if not rows or any(len(row) < 2 for row in rows):
            raise ValueError("each line needs a timestamp and a file name")
        rows = sorted(rows, key=lambda row: float(row[0]))
        return np.array([float(row[0]) for row in rows]), [" ".join(row[1:]).replace("\\", "/") for row in rows]


def _read_tum_poses(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted times in seconds, and rows (N, 7) of tx ty tz qx qy qz qw. A header may give another order."""
    table = TextTable(path, re.compile("|".join(_TUM_POSE_COLUMNS)))
    matches = [[name for name in table.names if re.fullmatch(pattern, name)] for pattern in _TUM_POSE_COLUMNS]
    if all(matches):
        columns = table.get_columns([names[0] for names in matches])
    else:
        columns = table.columns
        if len(columns) != len(_TUM_POSE_COLUMNS):
            raise ValueError(f"each line needs a timestamp and 7 more values, got {len(columns)} values")
        if any(names and table.names[index] not in names for index, names in enumerate(matches[4:], 4)):
            raise ValueError("its header has another order, and does not name each of these columns")
    factors = [get_unit_factor(*pair) for pair in zip(columns, _TUM_POSE_COLUMNS.values(), strict=True)]
    rows = np.column_stack(table.read_numbers(columns, max_row_count=MAX_TUM_POSE_COUNT)) * factors
    rows = rows[rows[:, 0].argsort(kind="stable")]
    return rows[:, 0], rows[:, 1:]


def _check_timestamp_precision(sorted_times: np.ndarray, path: Path) -> None:
    """Raise `UserError` if rounding merged the timestamps of frames, which could then not be matched."""
    distinct_times = np.unique(sorted_times)
    if (
        len(distinct_times) < 0.75 * len(sorted_times)
        and np.diff(distinct_times).min(initial=1) > 5 * MAX_TIME_DIFFERENCE
    ):
        raise UserError(
            f"{path}: its {len(sorted_times):,} lines have only {len(distinct_times):,} different timestamps, so "
            "frames cannot be matched. Export the times with microseconds, and never through float32."
        )


def _match_timestamps(query_times: np.ndarray, sorted_times: np.ndarray) -> np.ndarray:
    """Return the index of the nearest of `sorted_times` for each query, or -1 beyond MAX_TIME_DIFFERENCE."""
    midpoints = (sorted_times[1:] + sorted_times[:-1]) / 2
    nearest = np.searchsorted(midpoints, query_times)
    return np.where(np.abs(sorted_times[nearest] - query_times) <= MAX_TIME_DIFFERENCE, nearest, -1)
