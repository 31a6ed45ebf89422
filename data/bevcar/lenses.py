"""Lens models: their names, and the equidistant fisheye model of OpenCV and ROS.

A fisheye lens maps a ray at the angle θ from the optical axis to the radius θ (1 + k1 θ² + k2 θ⁴ + k3 θ⁶ + k4 θ⁸), in
focal lengths from the principal point. `models/bevcar/geometry.py` has that projection.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import BeforeValidator

# The names in ROS, Kalibr, COLMAP, librealsense and ORB-SLAM3, in lower case and without separators
_MODEL_ALIASES = {
    "pinhole": ("pinhole", "plumbbob", "rationalpolynomial", "radtan", "brownconrady", "opencv"),
    "fisheye": ("fisheye", "equidistant", "equi", "opencvfisheye", "kannalabrandt", "kannalabrandt4", "kannalabrandt8"),
}
DEFAULT_FIELD_OF_VIEW = 270  # degrees; more than any lens on a vehicle has, so that the image's edges are the limit
# Of the tangential terms p1 and p2. Calibrations of real lenses give a few thousandths at most.
MAX_TANGENTIAL_NORM = 0.01
MAX_WIDE_ANGLE_TANGENTIAL_NORM = 0.001
WIDE_ANGLE_RADIUS = 1.5  # of the image's corners, in focal lengths
MAX_BARREL_K1 = -0.1


def _parse_distortion_model(name: Any) -> Any:
    if not isinstance(name, str):
        return name
    key = "".join(filter(str.isalnum, name.lower()))
    for model, aliases in _MODEL_ALIASES.items():
        if key in aliases:
            return model
    if key:
        raise ValueError(
            f"expected pinhole (plumb_bob, rational_polynomial) or fisheye (equidistant), got {name}. "
            "Fit another lens model to one of these"
        )
    return None  # an uncalibrated camera's CameraInfo has an empty name


DistortionModel = Annotated[Literal["pinhole", "fisheye"] | None, BeforeValidator(_parse_distortion_model)]


class FisheyeLens(NamedTuple):
    coefficients: tuple[float, ...]  # k1 to k4
    max_angle: float  # from the optical axis, in radians; the camera sees nothing beyond it

    @classmethod
    def create(cls, distortion: Sequence[float], field_of_view: float | None = None) -> Self:
        """Return a lens that ends at half of `field_of_view` (degrees), or where its radius stops increasing.

        Raises:
            ValueError: `distortion` is not empty, nor four coefficients with optional zeros after them.
        """
        if 0 < len(distortion) < 4 or any(distortion[4:]):
            raise ValueError(f"expected the 4 coefficients k1, k2, k3, k4 of a fisheye lens, got {len(distortion)}")
        coefficients = tuple(map(float, distortion[:4])) or (0.0,) * 4
        # Beyond the calibrated angles the polynomial can turn back, and would map hidden points into the image.
        angles = np.linspace(0, np.radians(field_of_view or DEFAULT_FIELD_OF_VIEW) / 2, 512)
        is_increasing = np.logical_and.accumulate(np.diff(_compute_radii(angles, coefficients)) > 0)
        return cls(coefficients, float(angles[max(is_increasing.sum(), 1)]))


def compute_fisheye_rays(pixels: np.ndarray, intrinsics: np.ndarray, distortion: Sequence[float] = ()) -> np.ndarray:
    """Return the unit rays (..., 3) in the camera's frame for pixel positions (..., 2), or NaN beyond the lens's range.

    Args:
        pixels: Their x and y.
        intrinsics: The camera matrix (3, 3).
        distortion: The coefficients k1 to k4.
    """
    lens = FisheyeLens.create(distortion)
    offsets = (pixels - intrinsics[:2, 2]) / intrinsics.diagonal()[:2]
    radii = np.linalg.norm(offsets, axis=-1, keepdims=True)
    table_angles = np.linspace(0, lens.max_angle, 4096)
    angles = np.interp(radii, _compute_radii(table_angles, lens.coefficients), table_angles, right=np.nan)
    return np.concatenate([offsets * np.sin(angles) / radii.clip(1e-12), np.cos(angles)], -1)


def describe_fisheye_evidence(intrinsics: np.ndarray, distortion: Sequence[float]) -> str | None:
    """Return why four coefficients are implausible as a pinhole camera's k1, k2, p1 and p2, or None."""
    k1, _, p1, p2 = distortion
    corner_radius = np.linalg.norm(intrinsics[:2, 2] / intrinsics.diagonal()[:2])
    # A pinhole model needs strong barrel distortion to fit a wide-angle lens, and a fisheye model needs almost none.
    is_wide_without_barrel = corner_radius > WIDE_ANGLE_RADIUS and k1 > MAX_BARREL_K1
    if np.hypot(p1, p2) <= (MAX_WIDE_ANGLE_TANGENTIAL_NORM if is_wide_without_barrel else MAX_TANGENTIAL_NORM):
        return None
    return (
        f"the last two of the 4 distortion coefficients ({p1:g}, {p2:g}) are implausible as the tangential terms of a "
        "pinhole camera, and look like k3 and k4 of a fisheye lens"
    )


def _compute_radii(angles: np.ndarray, coefficients: Sequence[float]) -> np.ndarray:
    return np.asarray(angles * np.polynomial.polynomial.polyval(angles**2, [1, *coefficients]))
