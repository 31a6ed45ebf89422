"""The conventions in which people store poses, and plausibility tests of intrinsics and coordinates."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import scipy

CameraAxes = Literal["opencv", "opengl", "flu"]
QuaternionOrder = Literal["wxyz", "xyzw"]
LengthUnit = Literal["m", "cm", "mm"]

METERS_PER_UNIT: dict[LengthUnit, float] = {"m": 1, "cm": 0.01, "mm": 0.001}
# The columns are OpenCV's axes (right, down, forward) in the coordinates of each convention.
CAMERA_AXES: dict[CameraAxes, tuple[tuple[int, int, int], ...]] = {
    "opencv": ((1, 0, 0), (0, 1, 0), (0, 0, 1)),
    "opengl": ((1, 0, 0), (0, -1, 0), (0, 0, -1)),  # x right, y up, z backward
    "flu": ((0, 0, 1), (-1, 0, 0), (0, -1, 0)),  # x forward, y left, z up
}
# In image sizes. They are fields of view of 162° and 1°.
MIN_FOCAL_LENGTH = 0.08
MAX_FOCAL_LENGTH = 60


@dataclass(frozen=True)
class PoseConversion:
    """Converts stored poses to sensor-to-parent transforms in meters, with OpenCV's camera axes."""

    invert: bool = False
    quaternion_shift: int = 0  # 1 if x, y, z, w was parsed as w, x, y, z, and -1 for the opposite
    camera_axes: CameraAxes = "opencv"
    meters_per_unit: float = 1

    def convert_poses(self, poses: np.ndarray) -> np.ndarray:
        """Return a converted copy of finite poses (N, 4, 4). The default conversion changes no bit."""
        poses = np.array(poses, np.float64)
        if self.quaternion_shift and len(poses):
            quaternions = scipy.spatial.transform.Rotation.from_matrix(poses[:, :3, :3]).as_quat()
            poses[:, :3, :3] = scipy.spatial.transform.Rotation.from_quat(
                np.roll(quaternions, self.quaternion_shift, 1)
            ).as_matrix()
        if self.invert:
            poses = np.linalg.inv(poses)
        if self.camera_axes != "opencv":
            poses[:, :3, :3] = poses[:, :3, :3] @ CAMERA_AXES[self.camera_axes]
        poses[:, :3, 3] *= self.meters_per_unit
        return poses


def describe_implausible_focal_length(intrinsics: np.ndarray, image_size: tuple[int, int]) -> str | None:
    """Return why the focal lengths of a (3, 3) matrix cannot be in pixels of a (width, height) image, or None."""
    fx, fy = intrinsics.diagonal()[:2]
    relative_lengths = np.divide((fx, fy), image_size)
    if relative_lengths.min() >= MIN_FOCAL_LENGTH and relative_lengths.min() <= MAX_FOCAL_LENGTH:
        return None
    field_of_view = np.degrees(2 * np.arctan2(0.5, relative_lengths.min()))
    return f"the focal lengths ({fx:g}, {fy:g}) give a field of view of {field_of_view:.3g}°"


def describe_coarse_positions(positions: np.ndarray, tolerance: float) -> str | None:
    """Return why the storage type of a trajectory cannot resolve `tolerance`, or None.

    Args:
        positions: Finite coordinates (N, 3), in the type in which they were stored. Float64 values, as from a text
            file, are tested for having been rounded to float32 earlier.
        tolerance: The largest acceptable spacing of the representable values, in the unit of `positions`.
    """
    if positions.dtype.kind != "f" or not len(positions):
        return None
    for coordinates in positions.T:
        if coordinates.itemsize > 4:
            with np.errstate(over="ignore"):
                rounded = coordinates.astype(np.float32)
            # Round numbers at a constant speed are representable too, but rounding makes the steps irregular.
            if len(coordinates) < 5 or (rounded != coordinates).any() or not np.diff(coordinates, 2).any():
                continue
            coordinates = rounded
        magnitude = np.abs(coordinates).max()
        spacing = np.spacing(magnitude)
        if spacing > tolerance:
            return f"coordinates near {magnitude:,.0f} have {coordinates.dtype} precision, in steps of {spacing:g}"
    return None
