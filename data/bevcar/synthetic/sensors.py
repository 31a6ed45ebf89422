"""The sensors of the synthetic ego vehicle in the nuScenes format, and the simulation of radar returns."""

import numpy as np

from segwright.data.bevcar.nuscenes.layout import CAMERAS, LIDAR, RADARS
from segwright.data.bevcar.nuscenes.radar import RADAR_DTYPE
from segwright.data.bevcar.poses import pose_to_matrix, transform_points
from segwright.data.bevcar.synthetic.street import Street

IMAGE_WIDTH = 256
IMAGE_HEIGHT = 144
INTRINSICS = np.array([[190.0, 0, IMAGE_WIDTH / 2], [0, 190.0, IMAGE_HEIGHT / 6], [0, 0, 1]])
BOX_POINT_COUNT = 4
CLUTTER_POINT_COUNT = 40


def create_level_pose(x: float, y: float, z: float, heading: float) -> np.ndarray:
    """Return a translation and a quaternion (7,) for a rotation by `heading` radians about z."""
    return np.array([x, y, z, np.cos(heading / 2), 0, 0, np.sin(heading / 2)])


def create_camera_pose(x: float, y: float, z: float, heading: float, pitch: float = 0) -> np.ndarray:
    """Return the pose (7,) of a camera (x right, y down, z forward) that looks `pitch` radians below the horizon."""
    # The product of a rotation about x, which tilts the optical axis from straight up, and one about z
    half_tilt = -(np.pi / 2 + pitch) / 2
    half_yaw = (heading - np.pi / 2) / 2
    tilt = np.array([np.cos(half_tilt), np.sin(half_tilt)])
    return np.array([x, y, z, *np.cos(half_yaw) * tilt, *np.sin(half_yaw) * tilt[::-1]])


def format_pose(pose: np.ndarray) -> dict[str, list[float]]:
    """Return a pose (7,) as nuScenes' tables and a rig's calibration store it."""
    return {"translation": pose[:3].tolist(), "rotation": pose[3:].tolist()}


# In the ego frame, by channel. The cameras are 3 m high, since their images resolve little of the ground from a roof.
SENSOR_POSES = {
    **{
        name: create_camera_pose(0.5 * np.cos(heading), 0.5 * np.sin(heading), 3.0, heading)
        for name, heading in zip(CAMERAS, np.radians([60, 0, -60, 120, 180, -120]), strict=True)
    },
    **{
        name: create_level_pose(np.cos(heading), np.sin(heading), 0.6, heading)
        for name, heading in zip(RADARS, np.radians([-144, 144, 0, 72, -72]), strict=True)
    },
    LIDAR: create_level_pose(0, 0, 1.8, 0),
}


def compute_pixel_centers() -> np.ndarray:
    """Return x and y (H, W, 2) of an image's pixels."""
    return np.stack(np.meshgrid(np.arange(IMAGE_WIDTH), np.arange(IMAGE_HEIGHT)), -1) + 0.5


def compute_pinhole_rays() -> np.ndarray:
    """Return the unit ray (H, W, 3) of each pixel under `INTRINSICS`, in the camera's frame."""
    offsets = (compute_pixel_centers() - INTRINSICS[:2, 2]) / INTRINSICS.diagonal()[:2]
    rays = np.dstack([offsets, np.ones((IMAGE_HEIGHT, IMAGE_WIDTH))])
    return np.asarray(rays / np.linalg.norm(rays, axis=-1, keepdims=True))


def simulate_radar(
    street: Street, street_from_radar: np.ndarray, rng: np.random.Generator, field_of_view: float = 84
) -> np.ndarray:
    """Return `RADAR_DTYPE` records within `field_of_view` degrees: noisy points on boxes, and weak uniform clutter."""
    boxes = [box for box in (*street.vehicles, *street.barriers) if box.has_radar_returns]
    poses = np.reshape([create_level_pose(box.position[0], box.position[1], 0, box.heading) for box in boxes], (-1, 7))
    footprints = np.reshape([(*box.size[:2], 0) for box in boxes], (-1, 1, 3))
    local_points = rng.uniform(-0.5, 0.5, (len(boxes), BOX_POINT_COUNT, 3)) * footprints
    radar_from_box = np.linalg.inv(street_from_radar) @ pose_to_matrix(poses)
    targets = transform_points(local_points, radar_from_box).reshape(-1, 3)
    noisy_targets = targets + rng.normal(0, 0.15, targets.shape)
    points = np.vstack([noisy_targets, rng.uniform(-40, 40, (CLUTTER_POINT_COUNT, 3))])
    cross_sections = np.concatenate([rng.normal(12, 4, len(targets)), rng.normal(0, 4, CLUTTER_POINT_COUNT)])
    in_view = np.abs(np.arctan2(points[:, 1], points[:, 0])) < np.radians(field_of_view / 2)
    records = np.zeros(in_view.sum(), RADAR_DTYPE)
    records["x"] = points[in_view, 0]
    records["y"] = points[in_view, 1]
    records["rcs"] = cross_sections[in_view]
    records["id"] = np.arange(len(records))
    records["ambig_state"] = 3
    records["is_quality_valid"] = 1
    return records
