"""The sensor poses that move the frames of a sequence into one coordinate system, for 4D models."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from segwright.common.errors import UserError, wrap_read_errors
from segwright.data.listing import read_lines
from segwright.data.minkowski.benchmarks import get_synthia_pose_path, is_synthia_frame
from segwright.data.minkowski.layouts import is_kitti_scan
from segwright.data.minkowski.nuscenes import is_nuscenes_scan


class SensorPose(NamedTuple):
    """The transform world = rotation @ point + position, in the unit of the frame's file."""

    rotation: np.ndarray  # (3, 3)
    position: np.ndarray  # (3,)


def get_pose_paths(frame_path: Path) -> list[Path]:
    """Return the files that `read_pose` may read for `frame_path`."""
    if is_kitti_scan(frame_path):
        return [frame_path.parent.with_name(name) for name in ("poses.txt", "calib.txt")]
    return [get_synthia_pose_path(frame_path)]


def read_pose(frame_path: Path) -> SensorPose | None:
    """Return the pose of a frame of Synthia or SemanticKITTI, or None for a file in world coordinates."""
    if is_nuscenes_scan(frame_path):
        raise UserError(f"{frame_path}: nuScenes scans are not supported as 4D sequences. Choose a 3D model.name.")
    if is_kitti_scan(frame_path):
        return _read_kitti_pose(frame_path)
    return _read_synthia_pose(frame_path) if is_synthia_frame(frame_path) else None


def _read_kitti_pose(frame_path: Path) -> SensorPose:
    """poses.txt has a line for each frame with the left camera's pose, and `Tr` maps the lidar to that camera."""
    pose_path, calibration_path = get_pose_paths(frame_path)
    with wrap_read_errors(calibration_path, "KITTI's calibration", KeyError):
        entries = dict(line.split(":", 1) for line in read_lines(calibration_path, "KITTI's calibration"))
        camera_from_lidar = _parse_transform(entries["Tr"])
        lidar_from_camera = np.linalg.inv(camera_from_lidar)
    with wrap_read_errors(pose_path, "KITTI's poses"):
        lines = read_lines(pose_path, "KITTI's poses")
        if int(frame_path.stem) >= len(lines):
            raise ValueError(f"it has {len(lines):,} poses, and none for frame {frame_path.stem}")
        pose = lidar_from_camera @ _parse_transform(lines[int(frame_path.stem)]) @ camera_from_lidar
    return SensorPose(pose[:3, :3], pose[:3, 3])


def _parse_transform(text: str) -> np.ndarray:
    return np.vstack([np.array(text.split(), float).reshape(3, 4), [0, 0, 0, 1]])


def _read_synthia_pose(frame_path: Path) -> SensorPose:
    """Return the camera pose in centimeters."""
    pose_path = get_synthia_pose_path(frame_path)
    with wrap_read_errors(pose_path, "the frame's pose, from the SYNTHIA download"):
        extrinsics = np.array(pose_path.read_text(encoding="utf-8-sig").split(), float).reshape(4, 4)
    rotation = extrinsics[:3, :3] * [[-1], [1], [1]]
    axis_flip = np.diag([1, -1, -1])
    return SensorPose(axis_flip @ rotation.T @ axis_flip, axis_flip @ (-100 * extrinsics[3, :3]))
