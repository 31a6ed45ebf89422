"""Conversion of JSON tables in nuScenes' schema to the flat arrays that BEVCar needs."""

import json
from collections.abc import Callable, Iterable, Mapping
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from segwright.common.errors import UserError, wrap_read_errors
from segwright.data.bevcar.nuscenes.splits import parse_condition

TABLE_NAMES = (
    *("scene", "log", "sample", "sample_data", "sensor", "calibrated_sensor", "ego_pose"),
    *("sample_annotation", "instance", "category"),
)
POSE_SHAPE = (7,)  # a translation followed by a quaternion (w, x, y, z)
MAX_DISTORTION_COUNT = 14  # of OpenCV's coefficients
OCCLUDED_LEVELS = ("v0-40", "none")  # nuScenes' name, and T4's for the same level
type Row = dict[str, Any]


def build_index_arrays(sources: Mapping[Path, tuple[str, str]]) -> dict[str, np.ndarray]:
    """Return the structured arrays of `TableIndex`, which are linked by row index.

    Args:
        sources: The table directories, each with a prefix of its sensor files' names and the replacement for it.
    """
    rows = _IndexRows()
    for directory, file_prefixes in sources.items():
        try:
            rows.add_tables(directory, file_prefixes)
        except KeyError as error:
            raise UserError(
                f"{directory}: the tables refer to the undefined token {error}. Extract the metadata again."
            ) from None
    return rows.create_arrays()


def _read_table(directory: Path, name: str, convert_row: Callable[[Row], Any]) -> list[Any]:
    """Convert each row during parsing, since a table has up to 2.6 million. Rows converted to None are dropped."""
    path = directory / f"{name}.json"
    with wrap_read_errors(path, "a nuScenes table", KeyError, TypeError):
        rows = json.loads(path.read_bytes(), object_hook=convert_row)
        return [row for row in rows if row is not None]


def _get_string_dtype(strings: Iterable[str]) -> str:
    return f"U{max(map(len, strings), default=1) or 1}"


def _parse_pose(row: Row) -> tuple[float, ...]:
    x, y, z = row["translation"]
    qw, qx, qy, qz = row["rotation"]
    return float(x), float(y), float(z), float(qw), float(qx), float(qy), float(qz)


def _get_modality(sensor: Row) -> str:
    """Without a `modality`, the channel's prefix tells it."""
    prefix = sensor["channel"].partition("_")[0].lower()
    return str(sensor.get("modality") or {"cam": "camera"}.get(prefix, prefix)).lower()


class _IndexRows:
    """The rows of the index. Tokens are resolved within each table directory, so they need not be unique among them."""

    def __init__(self) -> None:
        self._scene_directories: dict[str, Path] = {}
        self._scenes: list[tuple[str, str, int]] = []
        self._samples: list[tuple[str, int]] = []
        self._sample_tokens: set[str] = set()
        self._calibrations: list[tuple[Any, ...]] = []
        self._readings: list[tuple[Any, ...]] = []
        self._boxes: list[tuple[Any, ...]] = []
        self._keyframes: dict[tuple[str, str], dict[int, int]] = {}  # by channel and modality: sample to reading index
        self._category_indices: dict[str, int] = {}

    def add_tables(self, directory: Path, file_prefixes: tuple[str, str]) -> None:
        sample_indices = self._add_scenes_and_samples(directory)
        sensors = self._add_calibrations(directory)
        self._add_readings(directory, sample_indices, sensors, file_prefixes)
        self._add_boxes(directory, sample_indices)

    def create_arrays(self) -> dict[str, np.ndarray]:
        scene_fields = [
            ("name", _get_string_dtype(self._scene_directories)),
            ("location", _get_string_dtype(scene[1] for scene in self._scenes)),
            ("condition", "i1"),
        ]
        calibration_fields = [
            ("pose", "f8", POSE_SHAPE),
            ("intrinsics", "f8", (3, 3)),
            ("distortion", "f8", MAX_DISTORTION_COUNT),
            ("is_camera", "?"),
        ]
        reading_fields = [
            ("file", f"S{max((len(reading[0]) for reading in self._readings), default=1)}"),
            ("time", "i8"),
            ("calibration", "i4"),
            ("size", "i4", 2),
            ("previous", "i4"),
            ("pose", "f8", POSE_SHAPE),
        ]
        box_fields = [
            ("sample", "i4"),
            ("pose", "f8", POSE_SHAPE),
            ("size", "f8", 3),
            ("hidden", "?"),
            ("category", "i4"),
        ]
        boxes = np.array(self._boxes, box_fields)
        channels = sorted(self._keyframes)
        channel_dtype = _get_string_dtype(text for channel in channels for text in channel)
        return {
            "scenes": np.array(self._scenes, scene_fields),
            "readings": np.array(self._readings, reading_fields),
            "calibrations": np.array(self._calibrations, calibration_fields),
            "boxes": boxes,
            "channels": np.array(channels, [("name", channel_dtype), ("modality", channel_dtype)]),
            "categories": np.array(list(self._category_indices), str),
            "samples": self._create_samples(channels, boxes["sample"]),
        }

    def _create_samples(self, channels: list[tuple[str, str]], box_samples: np.ndarray) -> np.ndarray:
        """A sample's `keyframes` has a reading index, or -1, for each channel."""
        keyframes = np.full((len(self._samples), len(channels)), -1, np.int32)
        for channel_index, channel in enumerate(channels):
            keyframes[list(self._keyframes[channel]), channel_index] = list(self._keyframes[channel].values())
        box_offsets = np.searchsorted(box_samples, np.arange(len(self._samples) + 1))
        rows = [
            (*sample, keyframes[index], box_offsets[index : index + 2]) for index, sample in enumerate(self._samples)
        ]
        fields = [
            ("token", _get_string_dtype(token for token, _ in self._samples)),
            ("scene", "i4"),
            ("keyframes", "i4", (len(channels),)),
            ("boxes", "i8", 2),
        ]
        return np.array(rows, fields)

    def _add_scenes_and_samples(self, directory: Path) -> dict[str, int]:
        """Add the scenes by name and the samples by scene and time. Return the index of each sample token."""
        locations = dict(_read_table(directory, "log", lambda row: (row["token"], row.get("location") or "")))
        scenes = _read_table(
            directory, "scene", lambda row: (row["name"], row["token"], row["log_token"], row.get("description") or "")
        )
        scene_indices = {}
        for name, token, log_token, description in sorted(scenes):
            if self._scene_directories.setdefault(name, directory) != directory:
                raise UserError(
                    f"{directory}: has the scene {name}, as {self._scene_directories[name]} does. Remove one."
                )
            scene_indices[token] = len(self._scenes)
            self._scenes.append((name, locations[log_token], parse_condition(description)))
        samples = _read_table(directory, "sample", itemgetter("scene_token", "timestamp", "token"))
        sample_indices = {}
        for scene_index, _, token in sorted((scene_indices[scene], time, token) for scene, time, token in samples):
            sample_indices[token] = len(self._samples)
            unique_token = token if token not in self._sample_tokens else f"{token}-{self._scenes[scene_index][0]}"
            self._sample_tokens.add(token)
            self._samples.append((unique_token, scene_index))
        return sample_indices

    def _add_calibrations(self, directory: Path) -> dict[str, tuple[int, str, str]]:
        """Return the row index, channel and modality of each calibration token."""
        channels = dict(
            _read_table(directory, "sensor", lambda row: (row["token"], (row["channel"], _get_modality(row))))
        )

        def convert_calibration(row: Row) -> tuple[Any, ...]:
            intrinsics = np.reshape(row.get("camera_intrinsic") or np.zeros(9), (3, 3))
            coefficients = np.ravel(row.get("camera_distortion") or [])
            if len(coefficients) not in (0, 4, 5, 8, 12, MAX_DISTORTION_COUNT):
                raise ValueError(f"expected 4, 5, 8, 12 or 14 values in camera_distortion, got {len(coefficients)}")
            distortion = np.pad(coefficients, (0, MAX_DISTORTION_COUNT - len(coefficients)))
            pose = _parse_pose(row)
            if not abs(np.linalg.norm(pose[3:]) - 1) < 0.02:
                raise ValueError(f"the rotation of {row['token']} is not a unit quaternion")
            return row["token"], row["sensor_token"], (pose, intrinsics, distortion)

        sensors = {}
        for token, sensor_token, values in _read_table(directory, "calibrated_sensor", convert_calibration):
            channel, modality = channels[sensor_token]
            sensors[token] = (len(self._calibrations), channel, modality)
            self._calibrations.append((*values, modality == "camera"))
        return sensors

    def _add_readings(
        self,
        directory: Path,
        sample_indices: dict[str, int],
        sensors: dict[str, tuple[int, str, str]],
        file_prefixes: tuple[str, str],
    ) -> None:
        """Add all keyframes and radar sweeps."""
        old_prefix, new_prefix = file_prefixes

        def convert_reading(row: Row) -> tuple[Any, ...] | None:
            if "token" not in row:
                return None  # an object inside a row, such as T4's `autolabel_metadata`
            calibration_index, channel, modality = sensors[row["calibrated_sensor_token"]]
            if not (modality == "radar" or row["is_key_frame"]) or not row.get("is_valid", True):
                return None
            keyframe = ((channel, modality), sample_indices[row["sample_token"]]) if row["is_key_frame"] else None
            file_name = row["filename"]
            if file_name.startswith(old_prefix):
                file_name = new_prefix + file_name.removeprefix(old_prefix)
            image_size = (row.get("width") or 0, row.get("height") or 0)
            values = (file_name.encode(), int(row["timestamp"]), calibration_index, image_size)
            return row["token"], row["prev"], row["ego_pose_token"], keyframe, values

        rows = _read_table(directory, "sample_data", convert_reading)
        reading_indices = {row[0]: index for index, row in enumerate(rows, len(self._readings))}
        used_pose_tokens = {pose_token for _, _, pose_token, _, _ in rows}

        def convert_ego_pose(row: Row) -> tuple[Any, ...] | None:
            return (row["token"], _parse_pose(row)) if row["token"] in used_pose_tokens else None

        poses = dict(_read_table(directory, "ego_pose", convert_ego_pose))
        for _, previous_token, pose_token, keyframe, values in rows:
            if keyframe:
                channel, sample_index = keyframe
                self._keyframes.setdefault(channel, {})[sample_index] = len(self._readings)
            self._readings.append((*values, reading_indices.get(previous_token, -1), poses[pose_token]))

    def _add_boxes(self, directory: Path, sample_indices: dict[str, int]) -> None:
        """Add the annotations, sorted by sample."""
        categories = {}
        for token, name in _read_table(directory, "category", itemgetter("token", "name")):
            categories[token] = self._category_indices.setdefault(name, len(self._category_indices))
        instances = _read_table(directory, "instance", itemgetter("token", "category_token"))
        instance_categories = {token: categories[category_token] for token, category_token in instances}
        levels = {"1": OCCLUDED_LEVELS[0]}
        if (directory / "visibility.json").exists():
            levels |= dict(_read_table(directory, "visibility", lambda row: (str(row["token"]), row["level"])))

        def convert_annotation(row: Row) -> tuple[Any, ...] | None:
            if "instance_token" not in row and "token" not in row:
                return None  # an object inside a row
            width, length, height = map(float, row["size"])
            is_occluded = levels.get(str(row.get("visibility_token"))) in OCCLUDED_LEVELS
            category = instance_categories[row["instance_token"]]
            return sample_indices[row["sample_token"]], _parse_pose(row), (length, width, height), is_occluded, category

        self._boxes += sorted(_read_table(directory, "sample_annotation", convert_annotation), key=itemgetter(0))
