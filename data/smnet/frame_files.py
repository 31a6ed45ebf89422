"""Read the files of one RGB-D frame: its depth image, its pose and its camera's intrinsics."""

from pathlib import Path

import cv2
import numpy as np

from segwright.common.errors import UserError, check_size, wrap_read_errors
from segwright.common.geometry import is_rigid_transform
from segwright.data.io.images import MAX_PIXELS, open_image
from segwright.data.io.text_table import read_table_rows
from segwright.data.smnet.transforms import is_camera_matrix

DEPTH_SUFFIXES = {".png", ".pgm", ".tif", ".tiff", ".npy"}


def read_depth(path: Path) -> np.ndarray:
    """Return the (H, W) values of a depth image or a .npy file, in the stored type and unit."""
    depth: np.ndarray
    if path.suffix.lower() == ".npy":
        with wrap_read_errors(path, "a depth image"):
            memory_map = np.lib.format.open_memmap(path, "r").squeeze()
            check_size(memory_map.size, MAX_PIXELS, "pixels")
            depth = np.array(memory_map)
    else:
        with open_image(path, "a depth image") as image:
            depth = np.asarray(image)
            if image.format == "PPM":  # Pillow stretches the values from the header's maximum to 65535
                depth = np.asarray(cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED))
    if depth.ndim != 2 or depth.dtype.kind not in "uif" or depth.itemsize < 2:
        raise UserError(
            f"{path}: expected depth as one channel of 16 bits or more, got {depth.dtype} {depth.shape}. "
            "Export the depth image again."
        )
    return depth


def read_pose(path: Path) -> np.ndarray:
    """Return the (4, 4) pose in a text file. Non-finite values are kept: trackers write them when tracking fails."""
    matrix = _read_matrix(path, "a pose", ((4, 4), (3, 4)))
    pose = np.eye(4)
    pose[: len(matrix)] = matrix
    if np.isfinite(pose).all() and not is_rigid_transform(pose):
        raise UserError(f"{path}: is not a rotation and a translation with 0 0 0 1 as the last row. Repair the file.")
    return pose


def read_intrinsics(path: Path) -> np.ndarray:
    """Return the (3, 3) camera matrix in a text file that holds a 3×3 or a 4×4 matrix."""
    matrix = _read_matrix(path, "intrinsics", ((3, 3), (4, 4)))[:3, :3]
    if not is_camera_matrix(matrix):
        raise UserError(f"{path}: is not a camera matrix with rows fx 0 cx, 0 fy cy and 0 0 1. Repair the file.")
    return matrix


def _read_matrix(path: Path, description: str, allowed_shapes: tuple[tuple[int, int], ...]) -> np.ndarray:
    """Return a matrix that is written row by row or on a single line."""
    rows = read_table_rows(path, description)
    with wrap_read_errors(path, description):
        # The Windows C runtime prints non-finite numbers as -1.#INF or 1.#QNAN.
        values = [np.nan if ".#" in token else float(token) for row in rows for token in row]
        for height, width in allowed_shapes:
            has_matching_rows = len(rows) == 1 or all(len(row) == width for row in rows)
            if len(values) == height * width and has_matching_rows:
                return np.reshape(values, (height, width))
        expected = " or ".join(f"{height}×{width}" for height, width in allowed_shapes)
        raise ValueError(f"expected a {expected} matrix, got {len(values)} numbers on {len(rows)} lines")
