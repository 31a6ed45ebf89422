"""Checks that refuse an impossible calibration or trajectory, and name the convention that explains it.

An unusual mount, such as an upside-down camera, is refused only if another convention gives a more usual rig.
"""

import re
from typing import NamedTuple, Self

import numpy as np

from segwright.common.errors import UserError, format_list
from segwright.common.pose_conventions import (
    METERS_PER_UNIT,
    describe_coarse_positions,
    describe_implausible_focal_length,
)
from segwright.data.bevcar.conventions import Conventions, SensorPoses, SettingStyle

# In meters
MAX_SENSOR_OFFSET = 30  # horizontally, from the vehicle's origin
MAX_MAST_HEIGHT = 15  # a higher camera must look at the ground within MAX_VIEW_DISTANCE
MAX_VIEW_DISTANCE = 150
MAX_CAMERA_HEIGHT = 500
GROUND_TOLERANCE = 0.1
MAX_EGO_STEP = 200  # between consecutive frames
MIN_EGO_DISTANCE = 2  # a shorter trajectory says nothing about its convention
EGO_POSITION_TOLERANCE = 0.1
MAX_RADAR_RANGE = 600  # of the median return

STEEP_PITCH = 0.8  # sine of the angle beyond which a camera looks up or down
MAX_PRINCIPAL_POINT_OFFSET = 0.3  # from the image center along either axis, as a fraction of the image size
MAX_DIAGONAL_OFFSET = 0.12  # along both axes in the same direction, as resizing causes


class _Anomalies(NamedTuple):
    """What is unusual about a rig. Only the comparison between two conventions gives the penalties a meaning."""

    descriptions: list[str]
    is_impossible: bool
    mount_penalty: float  # for what is described
    layout_penalty: float  # for weak evidence: cameras that face inward or are pitched up
    downward_count: int
    rolled_count: int


def check_sensor_poses(
    sensors: SensorPoses, conventions: Conventions, source: object, style: SettingStyle, *, is_origin_on_ground: bool
) -> None:
    """Raise `UserError` if the poses are impossible under `conventions`, or much more usual under others.

    Args:
        sensors: The stored poses.
        conventions: What the user stated.
        source: The start of the message.
        style: How the message spells settings.
        is_origin_on_ground: Whether the grid depends on that, so that a camera below z = 0 is an error.
    """
    if not conventions.check_plausibility:
        return
    _check_length_unit(sensors, conventions, source, style)
    actual = _find_anomalies(sensors, conventions, is_origin_on_ground)
    if not actual.descriptions:
        return
    candidates = []
    for overrides, alternative in conventions.iterate_alternatives("pose_direction", "quaternion_order", "camera_axes"):
        anomalies = _find_anomalies(sensors, alternative, is_origin_on_ground)
        # Each changed setting must explain something, and a camera that looks down is no explanation for a rolled one.
        mount_penalty = anomalies.mount_penalty + max(anomalies.downward_count - actual.downward_count, 0)
        penalty = mount_penalty + anomalies.layout_penalty + 0.4 * len(overrides)
        is_more_usual = mount_penalty < actual.mount_penalty and penalty < actual.mount_penalty + actual.layout_penalty
        # Rolled cameras are valid, so an alternative must explain all of them or something else too.
        is_convincing = mount_penalty == 0 or actual.rolled_count < len(actual.descriptions)
        if is_more_usual and is_convincing and not anomalies.is_impossible:
            candidates.append((penalty, overrides))
    if candidates:
        _, overrides = min(candidates, key=lambda candidate: candidate[0])
        remedy = f"The poses fit another convention: {style.format_remedy(overrides)}."
    elif actual.is_impossible:
        remedy = (
            "Expected poses from the sensor to the vehicle (x forward, y left, z up from the ground), with camera axes "
            "x right, y down and z forward. For others, "
            f"{style.format_remedy(dict.fromkeys(('pose_direction', 'quaternion_order', 'camera_axes'), '...'))}."
        )
    else:
        return
    raise UserError(f"{source}: as read, {format_list(actual.descriptions, 4)}. {remedy} {style.format_override()}")


def _check_length_unit(sensors: SensorPoses, conventions: Conventions, source: object, style: SettingStyle) -> None:
    def find_distant_sensors(candidate: Conventions) -> np.ndarray:
        poses = candidate.convert_sensor_poses(sensors)
        heights = np.abs(poses[:, 2, 3])
        downward_slopes = -poses[:, 2, 2] / np.linalg.norm(poses[:, :2, 2], axis=1).clip(1e-6)
        is_aerial = sensors.is_camera & (heights < np.minimum(MAX_VIEW_DISTANCE * downward_slopes, MAX_CAMERA_HEIGHT))
        max_height = MAX_MAST_HEIGHT + heights[is_aerial].max(initial=0)
        return np.flatnonzero((np.linalg.norm(poses[:, :2, 3], axis=1) > MAX_SENSOR_OFFSET) | (heights > max_height))

    distant_indices = find_distant_sensors(conventions)
    if not len(distant_indices):
        return
    index = distant_indices[0]
    position = conventions.convert_sensor_poses(sensors)[index, :3, 3]
    # Typical sensors are about 1 m from the origin, so the stored distance tells centimeters from millimeters.
    stored_distance = np.linalg.norm(sensors.matrices[:, :3, 3], axis=1).max()
    remedy = style.format_remedy({"length_unit": "mm" if stored_distance > 700 else "cm"})
    raise UserError(
        f"{source}: {sensors.names[index]} is {np.linalg.norm(position):,.0f} m from the vehicle's origin. If the "
        f"translations are not in meters, {remedy} (m, cm or mm). {style.format_override()}"
    )


def _find_anomalies(sensors: SensorPoses, conventions: Conventions, is_origin_on_ground: bool) -> _Anomalies:
    poses = conventions.convert_sensor_poses(sensors)
    rig_center = poses[sensors.is_camera, :2, 3].mean(0)
    penalties: list[tuple[str, float]] = []
    is_impossible = False
    layout_penalty = 0.0
    downward_count = 0
    rolled_count = 0
    for name, pose, is_camera in zip(sensors.names, poses, sensors.is_camera, strict=True):
        direction = pose[:3, 2 if is_camera else 0]
        position = pose[:3, 3]
        if _contradicts_name(name, direction):
            penalties.append((f"{name} faces {_describe_direction(direction)}", 3))
        if position[2] < -GROUND_TOLERANCE:
            penalties.append((f"{name} is {-position[2]:.2g} m below the ground", 1))
            is_impossible |= is_origin_on_ground and is_camera
        if not is_camera:
            if pose[2, 2] < 0.7:
                penalties.append((f"{name} is tilted by {np.degrees(np.arccos(pose[2, 2].clip(-1))):.0f}°", 1))
            elif _compute_cosine(direction[:2], position[:2]) < -0.9:
                penalties.append((f"{name} faces the vehicle's origin", 1))
            continue

        if direction[2] > STEEP_PITCH:
            penalties.append((f"the optical axis of {name} points upward", 3))
            is_impossible = True
        elif direction[2] < -STEEP_PITCH:
            downward_count += 1
        else:
            roll = abs(np.degrees(np.arctan2(pose[2, 0], -pose[2, 1])))
            if roll > 25:
                rolled_count += 1
                penalties.append((f"{name} is upside down" if roll > 155 else f"{name} is rolled by {roll:.0f}°", 1))
            outwardness = _compute_cosine(direction[:2], position[:2] - rig_center)
            if abs(outwardness) < 0.5:  # as for a single camera or a stereo pair
                outwardness = _compute_cosine(direction[:2], position[:2])
            if outwardness < -0.5:
                layout_penalty += 1.5
            if direction[2] > 0.05:
                layout_penalty += 1.5
    descriptions = [description for description, _ in penalties]
    mount_penalty = sum(penalty for _, penalty in penalties)
    return _Anomalies(descriptions, bool(is_impossible), mount_penalty, layout_penalty, downward_count, rolled_count)


def _compute_cosine(direction: np.ndarray, offset: np.ndarray) -> float:
    """Return the cosine of the angle between two vectors, or 0 if either is too short to have a direction."""
    lengths = np.linalg.norm([direction, offset], axis=1)
    return float(direction @ offset / lengths.prod()) if lengths.min() > 0.02 else 0


def _contradicts_name(name: str, direction: np.ndarray) -> bool:
    """A side in a name may be only a position, as in a stereo pair, so only the opposite direction contradicts it."""
    words = set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
    if words & {"left", "right"}:
        return bool(direction[1] < -0.5 if "left" in words else direction[1] > 0.5)
    if abs(direction[2]) > STEEP_PITCH:
        return False
    if words & {"front", "forward"}:
        return bool(direction[0] < 0.3)
    return bool(words & {"back", "rear"} and direction[0] > -0.3)


def _describe_direction(direction: np.ndarray) -> str:
    if abs(direction[0]) > abs(direction[1]):
        return "forward" if direction[0] > 0 else "backward"
    return "left" if direction[1] > 0 else "right"


def check_intrinsics(
    intrinsics: np.ndarray,
    calibrated_size: tuple[int, int] | None,
    image_size: tuple[int, int],
    source: object,
    style: SettingStyle,
) -> None:
    """Raise `UserError` if a (3, 3) matrix is not in pixels of `calibrated_size`, by default `image_size` (W, H)."""
    width, height = calibrated_size or image_size
    cx, cy = intrinsics[:2, 2]
    offsets = np.array([cx / width, cy / height]) - 0.5
    max_offset = 0.5 if calibrated_size else MAX_PRINCIPAL_POINT_OFFSET
    is_resized = offsets.min() > MAX_DIAGONAL_OFFSET or offsets.max() < -MAX_DIAGONAL_OFFSET
    aspect_ratio = image_size[0] / image_size[1]
    size_remedy = "Give the width and height that the intrinsics refer to (in a rig, as the camera's `size`)"
    if cause := describe_implausible_focal_length(intrinsics, (width, height)):
        remedy = "Give fx, fy, cx and cy in pixels"
    elif abs(aspect_ratio - 1) > 0.1 and abs(aspect_ratio * width / height - 1) < 0.01:
        cause = f"its camera is calibrated for {width}×{height}"
        remedy = f"{size_remedy}, and do not rotate the images"
    elif is_resized or np.abs(offsets).max() >= max_offset:
        cause = f"its camera's principal point is at {cx:g}, {cy:g}"
        if calibrated_size:
            cause += f" of {width}×{height}"
        remedy = size_remedy
    else:
        return
    raise UserError(
        f"{source}: the image is {image_size[0]}×{image_size[1]}, but {cause}. {remedy}. {style.format_override()}"
    )


def check_ego_poses(
    poses: np.ndarray,
    conventions: Conventions,
    source: object,
    style: SettingStyle,
    *,
    is_quaternion: bool = True,
    may_reverse: bool = False,
) -> None:
    """Raise `UserError` if stored poses are no trajectory of a vehicle, and another convention or unit explains that.

    Args:
        poses: The matrices (N, 4, 4) of consecutive frames, in the type in which they were stored.
        conventions: What the user stated.
        source: The start of the message.
        style: How the message spells settings.
        is_quaternion: Whether the rotations were stored as quaternions.
        may_reverse: Accept a vehicle that only reverses, which another quaternion order can also cause.
    """
    if not conventions.check_plausibility or not len(poses):
        return
    tolerance = EGO_POSITION_TOLERANCE / METERS_PER_UNIT[conventions.ego_length_unit]
    if cause := describe_coarse_positions(poses[:, :3, 3], tolerance):
        raise UserError(
            f"{source}: {cause}. Export the poses as float64, or relative to a nearby origin. {style.format_override()}"
        )
    actual = _Trajectory.create(conventions.convert_ego_poses(poses, is_quaternion=is_quaternion))
    is_tilted = actual.min_levelness < 0.5
    is_reversing = actual.forward_fraction < -0.9 and not may_reverse
    if is_tilted or is_reversing or actual.lateral_fraction > 0.3:
        for overrides, alternative in conventions.iterate_alternatives("ego_pose_direction", "ego_quaternion_order"):
            other = _Trajectory.create(alternative.convert_ego_poses(poses, is_quaternion=is_quaternion))
            drives_forward = other.forward_fraction > 0.99 and other.min_levelness > actual.min_levelness - 0.01
            changes_only_order = list(overrides) == ["ego_quaternion_order"]
            if changes_only_order and is_tilted and other.min_levelness > 0.9:
                cause = "lies on its side or roof"
            elif drives_forward and actual.lateral_fraction > 0.3:
                cause = "moves sideways or vertically"
            elif drives_forward and changes_only_order and is_reversing:
                cause = "drives only backward"
            else:
                continue
            raise UserError(
                f"{source}: as read, the vehicle {cause}. The poses fit another convention: "
                f"{style.format_remedy(overrides)}. {style.format_override()}"
            )
    if actual.median_step > MAX_EGO_STEP:
        raise UserError(
            f"{source}: the vehicle moves {actual.median_step:,.0f} m between frames. If the positions are not in "
            f"meters, {style.format_remedy({'ego_length_unit': 'mm'})} (m, cm or mm). {style.format_override()}"
        )


class _Trajectory(NamedTuple):
    """Statistics of a vehicle's poses. The fractions are of the distance, and 0 for too short a trajectory."""

    min_levelness: float  # cosine of the largest tilt
    median_step: float
    forward_fraction: float = 0  # negative in reverse
    lateral_fraction: float = 0

    @classmethod
    def create(cls, world_from_ego: np.ndarray) -> Self:
        # In the mean of the vehicle's frames at both ends of a step, a turn is straight.
        rotations = (world_from_ego[1:, :3, :3] + world_from_ego[:-1, :3, :3]) / 2
        world_steps = np.diff(world_from_ego[:, :3, 3], axis=0)
        steps = np.einsum("nij,ni->nj", rotations, world_steps)
        distance = np.linalg.norm(steps, axis=1).sum()
        min_levelness = world_from_ego[:, 2, 2].min()
        median_step = float(np.median(np.linalg.norm(world_steps, axis=1))) if len(steps) else 0
        if len(steps) < 3 or distance < MIN_EGO_DISTANCE:
            return cls(min_levelness, median_step)
        lateral_distance = np.linalg.norm(steps[:, 1:], axis=1).sum()
        return cls(min_levelness, median_step, steps[:, 0].sum() / distance, lateral_distance / distance)


def check_radar_range(points: np.ndarray, conventions: Conventions, source: object, style: SettingStyle) -> None:
    """Raise `UserError` if most of a sweep's points (N, 3 or more) are beyond the range of any vehicle's radar."""
    median_range = np.median(np.linalg.norm(points[:, :3], axis=1)) if len(points) else 0
    if conventions.check_plausibility and median_range > MAX_RADAR_RANGE:
        raise UserError(
            f"{source}: the median return is {median_range:,.0f} m away. Give x, y and z in meters, in the radar's "
            f"frame. {style.format_override()}"
        )
