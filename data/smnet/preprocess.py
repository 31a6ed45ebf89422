"""Convert the arrays of one RGB-D frame to model inputs. The file readers and the predictor both call this module."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from segwright.common.errors import UserError
from segwright.common.pose_conventions import PoseConversion, describe_implausible_focal_length
from segwright.data.smnet.transforms import align_color_to_depth

INVALID_DEPTH = 65535  # like 0, this stored value means that the sensor has no measurement
MILLIMETER = 0.001
OVERRIDE_HINT = "If the data is right as it is, set data.check_plausibility=false."
# Maximum distance of the principal point from the image center, as a fraction of the image size
_MAX_PRINCIPAL_POINT_OFFSET = 0.15
_MAX_DIAGONAL_OFFSET = 0.09  # along both axes in the same direction, as resizing causes


class Frame(NamedTuple):
    """A posed RGB-D frame in the model's units and coordinate frames."""

    color: np.ndarray  # (H, W, 3) uint8 RGB
    depth: np.ndarray  # (H, W) float32 meters along the optical axis; 0 without a measurement
    pose: np.ndarray  # (4, 4) from the camera (x right, y down, z forward) to a world frame with y up
    intrinsics: np.ndarray  # (3, 3); the center of the first pixel is (0, 0)


@dataclass(frozen=True)
class FrameFormat:
    """The units and the world frame of a source of frames, resolved from the settings and the source's files."""

    world_to_upright: np.ndarray  # (4, 4) from the poses' world frame to one with y up
    max_depth: float  # meters
    depth_unit: float | None = None  # meters per unit; if None, floats are meters
    default_integer_depth_unit: float = MILLIMETER  # meters per unit of integer depth if `depth_unit` is None
    pose_conversion: PoseConversion = field(default_factory=PoseConversion)
    check_plausibility: bool = True

    def get_depth_unit(self, depth: np.ndarray) -> float:
        """Return the meters per unit of the stored values `depth`."""
        return self.depth_unit or (1 if depth.dtype.kind == "f" else self.default_integer_depth_unit)

    def convert_poses(self, stored_poses: np.ndarray) -> np.ndarray:
        """Convert finite poses (N, 4, 4) to those of `Frame.pose`."""
        return np.asarray(self.world_to_upright @ self.pose_conversion.convert_poses(stored_poses))


def preprocess_frame(
    color: np.ndarray,
    depth: np.ndarray,
    pose: np.ndarray,
    intrinsics: np.ndarray,
    frame_format: FrameFormat,
    color_intrinsics: np.ndarray | None = None,
    *,
    color_name: str = "color",
    depth_name: str = "depth",
) -> Frame:
    """Convert depth to meters, align the color to it, and rotate the pose upright. The inputs are not modified.

    Args:
        color: uint8 RGB image of shape (H, W, 3). With `color_intrinsics`, it may have any size.
        depth: Depth along the optical axis, of shape (H, W), in the unit of `frame_format`.
        pose: (4, 4) matrix in the convention of `frame_format`.
        intrinsics: (3, 3) matrix of the depth camera.
        frame_format: The units, the pose convention, the maximum depth and the up direction.
        color_intrinsics: (3, 3) matrix of the color camera, if it differs from the depth camera's.
        color_name: Name of `color` in error messages.
        depth_name: Name of `depth` in error messages.

    Raises:
        UserError: The image sizes contradict each other or the intrinsics.
    """
    if frame_format.check_plausibility:
        check_intrinsics(intrinsics, depth, depth_name)
    if color_intrinsics is not None:
        if frame_format.check_plausibility:
            check_intrinsics(color_intrinsics, color, color_name)
        color = align_color_to_depth(color, color_intrinsics, intrinsics, depth.shape)
    elif color.shape[:2] != depth.shape:
        raise UserError(
            f"{color_name}: is {_format_size(color)}, and its depth is {_format_size(depth)}. To align them, give "
            "the color camera's matrix in color-intrinsics.txt, or from Python as color_intrinsics."
        )
    meters = convert_depth(depth, frame_format, frame_format.max_depth)
    return Frame(color, meters, frame_format.convert_poses(pose[None])[0], intrinsics)


def convert_depth(depth: np.ndarray, frame_format: FrameFormat, max_depth: float = 1e30) -> np.ndarray:
    """Return float32 meters, with 0 for missing and non-finite measurements and for those beyond `max_depth`."""
    meters = np.asarray(depth * frame_format.get_depth_unit(depth), np.float32)
    is_valid = (meters > 0) & (meters <= max_depth)
    is_valid &= depth.astype(np.float32, copy=False) != INVALID_DEPTH
    meters[~is_valid] = 0
    return meters


def check_intrinsics(intrinsics: np.ndarray, image: np.ndarray, image_name: str) -> None:
    """Detect an image that was resized without its intrinsics, and a focal length that is not in pixels."""
    cx, cy = intrinsics[:2, 2]
    height, width = image.shape[:2]
    offsets = np.array([cx / width, cy / height]) - 0.5
    is_resized = offsets.min() > _MAX_DIAGONAL_OFFSET or offsets.max() < -_MAX_DIAGONAL_OFFSET
    cause = describe_implausible_focal_length(intrinsics, (width, height))
    if is_resized or np.abs(offsets).max() > _MAX_PRINCIPAL_POINT_OFFSET:
        cause = f"its intrinsics have the principal point ({cx:g}, {cy:g})"
    if cause:
        raise UserError(
            f"{image_name}: is {_format_size(image)}, but {cause}. Give intrinsics in pixels of this image size, "
            f"for depth also as data.intrinsics=fx,fy,cx,cy. {OVERRIDE_HINT}"
        )


def _format_size(image: np.ndarray) -> str:
    return f"{image.shape[1]}×{image.shape[0]}"
