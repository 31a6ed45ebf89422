"""Rigid transforms. A variable `a_from_b` is a 4×4 matrix that maps points from frame b to frame a."""

from collections.abc import Sequence

import numpy as np


def pose_to_matrix(poses: np.ndarray) -> np.ndarray:
    """Convert poses (..., 7), a translation followed by a quaternion (w, x, y, z), to matrices (..., 4, 4)."""
    quaternions = poses[..., 3:] / np.linalg.norm(poses[..., 3:], axis=-1, keepdims=True)
    w, x, y, z = np.moveaxis(quaternions, -1, 0)
    rotation = [
        [1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)],
        [2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)],
        [2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)],
    ]
    matrix = np.zeros((*poses.shape[:-1], 4, 4))
    matrix[..., :3, :3] = np.moveaxis(np.array(rotation), (0, 1), (-2, -1))
    matrix[..., :3, 3] = poses[..., :3]
    matrix[..., 3, 3] = 1
    return matrix


def transform_points(points: np.ndarray, transform: np.ndarray) -> np.ndarray:
    """Apply transforms (..., 4, 4) to points (..., N, 3) and return points of the same shape."""
    transformed: np.ndarray = points @ transform[..., :3, :3].swapaxes(-1, -2) + transform[..., None, :3, 3]
    return transformed


def compensate_camera_poses(
    ego_from_cam: np.ndarray, world_from_ego: np.ndarray | None, exposure_poses: Sequence[np.ndarray | None]
) -> np.ndarray:
    """Return the transforms (S, 4, 4) from each camera at its exposure to the ego frame at the frame's time.

    Args:
        ego_from_cam: The calibrated poses (S, 4, 4).
        world_from_ego: The vehicle's pose at the frame's time. It is required if a camera has an exposure pose.
        exposure_poses: For each camera, the vehicle's pose at its exposure, or None if that is at the frame's time.
    """
    compensated_poses = ego_from_cam.copy()
    for index, exposure_pose in enumerate(exposure_poses):
        if exposure_pose is not None:
            assert world_from_ego is not None
            compensated_poses[index] = np.linalg.inv(world_from_ego) @ exposure_pose @ ego_from_cam[index]
    return compensated_poses
