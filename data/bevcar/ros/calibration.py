"""A rig's calibration from a bag's CameraInfo and transforms, and from the file `bag.calibration`."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from segwright.common.config import read_yaml
from segwright.common.errors import UserError, format_list
from segwright.common.pose_conventions import PoseConversion
from segwright.data.bevcar.calibration import Calibration, parse_calibration
from segwright.data.bevcar.conventions import Conventions
from segwright.data.bevcar.plausibility import STEEP_PITCH
from segwright.data.bevcar.ros.config import BagConfig
from segwright.data.bevcar.ros.images import convert_camera_info, get_camera_matrices, is_rectified_topic
from segwright.data.bevcar.ros.timeline import Timeline, is_vehicle_frame
from segwright.data.bevcar.ros.topics import TopicSelection

MAX_SENSOR_TRAVEL = 2  # meters relative to the vehicle
# Sines of angles to the ground, for a camera frame with x forward
MIN_Z_AXIS_ELEVATION = 0.25  # allows a downward pitch of 75°
MAX_Y_AXIS_ELEVATION = 0.5
_EGO_CONVENTIONS = ("ego_pose_direction", "ego_quaternion_order", "ego_length_unit")
_SENSOR_CONVENTIONS = ("pose_direction", "length_unit")


class BagCalibration(NamedTuple):
    values: dict[str, Any]  # the contents of a calibration file
    parsed: Calibration
    mounts: dict[str, tuple[str, np.ndarray]]  # by sensor with a pose from the bag: its frame, and that frame's pose
    descriptions: list[str]


def create_calibration(path: Path, selection: TopicSelection, timeline: Timeline, config: BagConfig) -> BagCalibration:
    """Return the calibration of the selected sensors of the bag `path`. The file's keys take precedence."""
    values = read_yaml(config.calibration.expanduser()) if config.calibration else {}
    mounts = {}
    descriptions = []
    for section, topics in (("cameras", selection.cameras), ("radars", selection.radars)):
        entries = _get_file_entries(values, section, list(topics), config)
        for name, topic in topics.items():
            entry = entries[name]
            info_topic = selection.camera_infos.get(name, "")
            info = timeline.camera_infos.get(info_topic)
            is_rectified = is_rectified_topic(topic)
            if info is not None and "intrinsics" not in entry:
                entry = convert_camera_info(info, is_rectified=is_rectified) | entry
            if section == "cameras" and "intrinsics" not in entry:
                raise UserError(
                    f"{path}: has no calibrated CameraInfo for {topic}. Name its topic in bag.camera_infos, or give "
                    f"cameras.{name}.intrinsics in a file bag.calibration=FILE."
                )
            if "pose" not in entry:
                frames = [timeline.frames[topic], timeline.frames[info_topic]]
                if section == "cameras":
                    frames = _select_camera_frames(path, name, frames)
                mounts[name] = _find_mount(timeline, topic, frames, f"{section}.{name}.pose")
                pose = mounts[name][1].copy()
                if section == "cameras" and "camera_axes" not in values and _has_x_forward(mounts[name][0], pose):
                    pose = PoseConversion(camera_axes="flu").convert_poses(pose[None])[0]
                    descriptions.append(f"camera {name}: {mounts[name][0]} has z up, so x is taken as the optical axis")
                if info is not None:
                    pose[:3, 3] += _get_stereo_baseline(timeline, info_topic) * pose[:3, 0]
                entry = {"pose": pose.round(9).tolist()} | entry
            entries[name] = entry
        values[section] = entries

    fixed_keys = (*_EGO_CONVENTIONS, *(_SENSOR_CONVENTIONS if mounts else ()))
    defaults = Conventions().model_dump()
    if changed_keys := [key for key in fixed_keys if values.get(key, defaults[key]) != defaults[key]]:
        raise UserError(
            f"{config.calibration}: {format_list(changed_keys)} would also apply to the poses from {path}, which "
            "follow ROS's conventions. Remove it, and convert the file's poses."
        )
    source = f"{path} (its calibration, which a file bag.calibration=FILE can change)"
    return BagCalibration(values, parse_calibration(values, source), mounts, descriptions)


def _get_file_entries(values: dict[str, Any], section: str, names: list[str], config: BagConfig) -> dict[str, Any]:
    """Return the file's keys for each of `names`. Other sensors are an error, unless a setting has left them out."""
    entries = values.get(section) or {}
    if not isinstance(entries, dict) or not all(isinstance(entry, dict) for entry in entries.values()):
        raise UserError(f"{config.calibration}: {section}: expected each sensor's name, and its keys below it.")
    entries = {str(name): entry for name, entry in entries.items()}
    is_explicit = config.cameras if section == "cameras" else config.radars
    unknown_names = [name for name in entries if name not in names]
    if unknown_names and not (is_explicit and entries.keys() >= set(names)):
        raise UserError(
            f"{config.calibration}: has the {section} {format_list(unknown_names)}, but the bag's are "
            f"{format_list(names, 64) or 'none'}. Rename them, or set bag.{section}=NAME:TOPIC,NAME:TOPIC."
        )
    return {name: entries.get(name, {}) for name in names}


def _select_camera_frames(path: Path, camera_name: str, frames: list[str]) -> list[str]:
    """Return `frames` without the vehicle's, which some drivers stamp by default and which locates no camera."""
    camera_frames = [frame for frame in frames if frame and not is_vehicle_frame(frame)]
    if any(frames) and not camera_frames:
        raise UserError(
            f"{path}: the camera {camera_name} has the vehicle's frame_id {frames[0] or frames[1]}, so its pose is "
            f"unknown. Give cameras.{camera_name}.pose in a file bag.calibration=FILE."
        )
    return camera_frames or frames


def _has_x_forward(frame: str, pose: np.ndarray) -> bool:
    """Return whether a camera's frame has ROS's body axes: as an optical frame, it would look at the sky."""
    x_elevation, y_elevation, z_elevation = pose[2, :3]
    is_pitched_down = x_elevation < 0 and abs(y_elevation) < MAX_Y_AXIS_ELEVATION and z_elevation > MIN_Z_AXIS_ELEVATION
    return bool(z_elevation > STEEP_PITCH or (is_pitched_down and "optical" not in frame.lower()))


def _find_mount(timeline: Timeline, topic: str, frames: list[str], key: str) -> tuple[str, np.ndarray]:
    """Return the first of `frames` that has a transform to the ego frame, and its first known one."""
    for frame in frames:
        poses = timeline.compute_ego_from_frame(frame, timeline.timestamps[topic])
        if poses is None or not len(poses := poses[np.isfinite(poses).all((1, 2))]):
            continue
        if np.ptp(poses[:, :3, 3], axis=0).max() > MAX_SENSOR_TRAVEL:
            raise UserError(f"{topic}: its frame {frame} does not move with the vehicle. Use the sensor's own topic.")
        return frame, poses[0]
    message = timeline.describe_missing_transform(topic, frames[0])
    raise UserError(f"{message}, or give {key} in a file bag.calibration=FILE.")


def _get_stereo_baseline(timeline: Timeline, info_topic: str) -> float:
    """Return the offset along x in meters that P encodes, if the camera is stamped with its partner's frame."""
    partners = [topic for topic in timeline.camera_infos if timeline.frames[topic] == timeline.frames[info_topic]]
    projection = get_camera_matrices(timeline.camera_infos[info_topic])[2]
    return float(-projection[0, 3] / projection[0, 0]) if len(partners) > 1 and projection[0, 0] else 0
