"""Camera geometry on arrays: intrinsics, poses, up axes, and the alignment of color to depth."""

import cv2
import numpy as np
import scipy

# For each up axis, the signed world axes that become x, y and z.
_UPRIGHT_AXES = {"y": "x y z", "-y": "x -y -z", "z": "x z -y", "-z": "x -z y", "x": "-y x z", "-x": "y -x z"}


def create_intrinsics(fx: float, fy: float, cx: float, cy: float) -> np.ndarray:
    """Return the (3, 3) float64 matrix of a pinhole camera."""
    return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]], np.float64)


def is_camera_matrix(matrix: np.ndarray) -> bool:
    """Return whether a (3, 3) matrix is finite, with positive focal lengths and 0 0 1 as its last row."""
    return bool(np.isfinite(matrix).all() and (matrix.diagonal()[:2] > 0).all() and np.allclose(matrix[2], [0, 0, 1]))


def create_poses(positions: np.ndarray, quaternions: np.ndarray) -> np.ndarray:
    """Combine translations and rotations into homogeneous matrices.

    Args:
        positions: Translations of shape (N, 3).
        quaternions: Rotations of shape (N, 4), in the order x, y, z, w.

    Returns:
        Poses of shape (N, 4, 4). A zero or non-finite quaternion gives a pose of NaN.
    """
    poses = np.full((len(positions), 4, 4), np.nan)
    is_valid = np.isfinite(quaternions).all(1) & (np.abs(quaternions).sum(1) > 0)
    if is_valid.any():
        poses[is_valid] = np.eye(4)
        poses[is_valid, :3, :3] = scipy.spatial.transform.Rotation.from_quat(quaternions[is_valid]).as_matrix()
        poses[is_valid, :3, 3] = positions[is_valid]
    return poses


def create_upright_rotation(up_axis: str) -> np.ndarray:
    """Return the (4, 4) rotation that maps `up_axis`, such as "z" or "-y", to +y."""
    identity = np.eye(4)
    rotation = np.eye(4)
    for row, axis in enumerate(_UPRIGHT_AXES[up_axis].split()):
        sign = -1 if axis.startswith("-") else 1
        rotation[row] = identity["xyz".index(axis[-1])] * sign
    return rotation


def align_color_to_depth(
    color: np.ndarray, color_intrinsics: np.ndarray, depth_intrinsics: np.ndarray, depth_shape: tuple[int, ...]
) -> np.ndarray:
    """Resample a color image into the depth camera, assuming that both cameras have the same pose.

    Args:
        color: RGB image of shape (H, W, 3).
        color_intrinsics: (3, 3) matrix of the color camera.
        depth_intrinsics: (3, 3) matrix of the depth camera.
        depth_shape: Height and width of the depth image.

    Returns:
        RGB image of shape (*depth_shape, 3).
    """
    depth_to_color = color_intrinsics @ np.linalg.inv(depth_intrinsics)
    downscale_factor = depth_to_color[0, 0]
    if downscale_factor > 1.5:  # low-pass filter against aliasing
        color = cv2.GaussianBlur(color, (0, 0), 0.4 * downscale_factor)
    return cv2.warpAffine(
        color,
        depth_to_color[:2],
        (depth_shape[1], depth_shape[0]),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
