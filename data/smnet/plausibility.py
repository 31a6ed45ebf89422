"""Checks that refuse RGB-D frames whose poses, depth unit or up axis are misread, and name the setting that fits.

Poses are judged by reprojecting one frame's depth into another, which holds for any camera mount and world frame.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import NamedTuple, Self

import numpy as np

from segwright.common.errors import UserError
from segwright.common.pose_conventions import CAMERA_AXES, PoseConversion, describe_coarse_positions
from segwright.data.smnet.preprocess import OVERRIDE_HINT, FrameFormat, convert_depth

PAIR_COUNT = 8  # pairs of frames that are compared
MIN_STREAMED_PAIR_COUNT = 3
# Two frames form a pair once the camera has moved this much. Closer ones agree under any convention.
PAIR_ROTATION = np.radians(14)
PAIR_TRANSLATION = 0.6  # meters
POINTS_PER_AXIS = 24  # reprojected pixels along each image axis
DEPTH_TOLERANCE = 0.04  # relative
MAX_MISMATCH = 0.15  # fraction of the reprojected pixels that noise and occlusion explain
MIN_OVERLAP = 0.1  # fraction of the pixels that must be reprojected into the other frame
POSITION_TOLERANCE = 0.005  # meters
MIN_MEDIAN_DEPTH = 0.05  # meters
MAX_MEDIAN_DEPTH = 50
# Ratios between the units in use: m, cm, mm, and the depth units of 0.1, 0.2 and 0.25 mm
SCALE_FACTORS = (0.001, 0.01, 0.1, 0.2, 4, 5, 10, 100, 1000)


class DepthView(NamedTuple):
    """The geometry of one frame."""

    depth: np.ndarray  # (H, W) in meters, without the limit `data.max_depth`; 0 without a measurement
    stored_pose: np.ndarray  # (4, 4), before `FrameFormat.pose_conversion`
    intrinsics: np.ndarray
    depth_unit: float  # the meters per stored unit that were applied

    @classmethod
    def create(
        cls, stored_depth: np.ndarray, stored_pose: np.ndarray, intrinsics: np.ndarray, frame_format: FrameFormat
    ) -> Self:
        """Return the view of a frame's stored values."""
        depth = convert_depth(stored_depth, frame_format)
        return cls(depth, stored_pose, intrinsics, frame_format.get_depth_unit(stored_depth))


type ViewPair = tuple[DepthView, DepthView]


@dataclass(frozen=True)
class PlausibilityChecker:
    """The checks for one source of frames. Each raises `UserError`."""

    source: str  # the start of each message
    frame_format: FrameFormat
    has_quaternions: bool = False  # whether the poses were stored so, rather than as matrices

    def check_precision(self, stored_positions: np.ndarray) -> None:
        """Check finite positions (N, 3), in the type in which they were stored."""
        tolerance = POSITION_TOLERANCE / self.frame_format.pose_conversion.meters_per_unit
        if cause := describe_coarse_positions(stored_positions, tolerance):
            self._raise_error(f"the poses' {cause}. Export them as float64, or relative to a nearby origin.")

    def check_depth_range(self, views: Sequence[DepthView]) -> None:
        """Check that some view has plausible distances."""
        medians = []
        for view in views:
            depths = _sample_pixels(view.depth)[2]
            if len(depths) and np.ptp(depths) > 0:  # a constant is a simulator's far plane
                if np.median(depths) >= MIN_MEDIAN_DEPTH and (depths <= self.frame_format.max_depth).any():
                    return
                medians.append(np.median(depths))
        if medians and not MIN_MEDIAN_DEPTH <= np.median(medians) <= MAX_MEDIAN_DEPTH:
            self._raise_error(
                f"the median depth is {np.median(medians):.3g} m, at {views[0].depth_unit:g} m per stored unit. Set "
                "data.depth_unit to the meters per unit, such as 0.001 for millimeters, or raise data.max_depth."
            )

    def check_consistency(self, pairs: Sequence[ViewPair]) -> None:
        """Check that no other convention or unit makes the depth images of each pair agree much better."""
        if not pairs:
            return
        conversion = self.frame_format.pose_conversion
        mismatch = _compute_mismatch(pairs, conversion)
        if mismatch <= MAX_MISMATCH:
            return
        candidates = []
        for settings, scale, alternative in self._iterate_alternatives():
            alternative_mismatch = _compute_mismatch(pairs, alternative, unknown_value=1)
            if alternative_mismatch < min(mismatch / 2.5, 2 * MAX_MISMATCH):
                change_count = len(settings) if scale == 1 else len(settings) + 1
                candidates.append((alternative_mismatch + 0.02 * change_count, alternative_mismatch, settings, scale))
        if not candidates:
            return
        _, best_mismatch, settings, scale = min(candidates, key=lambda candidate: candidate[0])
        if scale != 1:
            settings = [*settings, self._format_unit_setting(pairs, scale)]
        self._raise_error(
            f"the poses do not fit the depth images: {mismatch:.0%} of the pixels disagree between frames, but only "
            f"{best_mismatch:.0%} under another pose convention or unit. Set {' and '.join(settings)}."
        )

    def check_up_axis(self, stored_poses: np.ndarray) -> None:
        """Check that the cameras (N, 4, 4) do not contradict the up axis. Portrait and upside-down mounts pass."""
        rotations = self.frame_format.pose_conversion.convert_poses(stored_poses)[:, :3, :3]
        mean_rotation = rotations.mean(0)
        # The up axis in the camera's frame, averaged. Its length is near 1 if the camera turns about that axis only.
        camera_up = self.frame_format.world_to_upright[1, :3] @ mean_rotation
        image_up = -mean_rotation[:, 1]
        axis_index = np.abs(image_up).argmax()
        is_upside_down = camera_up[1] > 0.3
        if (is_upside_down and camera_up[2] > 0.15) or (len(rotations) >= 3 and camera_up[2] > 0.8):
            cause = "the cameras are upside down and look upward" if is_upside_down else "the cameras look upward"
        elif (
            camera_up[1] > -0.5
            and abs(image_up[axis_index]) > 0.7
            and np.linalg.norm(mean_rotation[axis_index]) > np.linalg.norm(camera_up) + 0.1
        ):
            cause = "the cameras turn about another axis than the up axis"
        else:
            return
        axis = ("-" if image_up[axis_index] < 0 else "") + "xyz"[axis_index]
        self._raise_error(
            f"as read, {cause}. The top of the images points along {axis}. Check data.up, and the pose convention: "
            "data.camera_axes (opencv, opengl or flu) and data.pose_direction (camera_to_world or world_to_camera)."
        )

    def _iterate_alternatives(self) -> Iterator[tuple[list[str], float, PoseConversion]]:
        """Yield the changed settings, the factor on the translations, and the resulting conversion."""
        current = self.frame_format.pose_conversion
        shifts = [current.quaternion_shift]
        if self.has_quaternions:
            shifts = [0, -1]
        for invert, camera_axes, shift in product((False, True), CAMERA_AXES, shifts):
            settings = []
            if invert != current.invert:
                settings.append(f"data.pose_direction={'world_to_camera' if invert else 'camera_to_world'}")
            if camera_axes != current.camera_axes:
                settings.append(f"data.camera_axes={camera_axes}")
            if shift != current.quaternion_shift:
                settings.append(f"data.quaternion_order={'wxyz' if shift else 'xyzw'}")
            for scale in (1, *SCALE_FACTORS):
                yield settings, scale, PoseConversion(invert, shift, camera_axes, scale * current.meters_per_unit)

    def _format_unit_setting(self, pairs: Sequence[ViewPair], scale: float) -> str:
        """Only the ratio of the two units is observable, so the depth of a typical room decides between them."""
        median_depth = np.median(np.concatenate([_sample_pixels(view.depth)[2] for view, _ in pairs]))
        if abs(np.log(median_depth / scale / 2)) < abs(np.log(median_depth / 2)) or scale in (0.2, 4, 5):
            return f"data.depth_unit={pairs[0][0].depth_unit / scale:g}"
        return f"data.pose_unit={scale * self.frame_format.pose_conversion.meters_per_unit:g}"

    def _raise_error(self, message: str) -> None:
        raise UserError(f"{self.source}: {message} {OVERRIDE_HINT}")


class StreamChecker:
    """Applies a `PlausibilityChecker` to frames that arrive one at a time, until it has seen PAIR_COUNT pairs."""

    def __init__(self, checker: PlausibilityChecker) -> None:
        self._checker = checker
        self._views: list[DepthView] = []  # consecutive ones form the pairs

    @property
    def is_finished(self) -> bool:
        return len(self._views) > PAIR_COUNT

    def add_view(self, view: DepthView) -> None:
        """Raise `UserError`, without keeping `view`, if the frames so far are implausible."""
        if not self._views:
            self._checker.check_depth_range([view])
        elif not has_moved(self._views[-1].stored_pose, view.stored_pose[None], self._checker.frame_format)[0]:
            return
        if not view.depth.any():
            return
        views = [*self._views, view]
        if len(views) > MIN_STREAMED_PAIR_COUNT:
            self._checker.check_consistency(list(pairwise(views)))
        self._checker.check_up_axis(np.array([view.stored_pose for view in views]))
        self._views = views


def select_frame_pairs(stored_poses: np.ndarray, frame_format: FrameFormat) -> list[tuple[int, int]]:
    """Return up to PAIR_COUNT pairs of indices into poses (N, 4, 4), spread over the sequence."""
    last_index = len(stored_poses) - 1
    pairs = []
    for first in np.unique(np.linspace(0, last_index, PAIR_COUNT, endpoint=False).astype(int)).tolist():
        moved_indices = np.flatnonzero(has_moved(stored_poses[first], stored_poses[first + 1 :], frame_format))
        pairs.append((first, first + 1 + int(moved_indices[0]) if len(moved_indices) else last_index))
    return pairs


def has_moved(stored_pose: np.ndarray, later_poses: np.ndarray, frame_format: FrameFormat) -> np.ndarray:
    """Return whether each of `later_poses` (N, 4, 4) is far enough from `stored_pose` to form a pair with it."""
    cosines = ((later_poses[:, :3, :3] * stored_pose[:3, :3]).sum((1, 2)) - 1) / 2
    distances = np.linalg.norm(later_poses[:, :3, 3] - stored_pose[:3, 3], axis=1)
    conversion = frame_format.pose_conversion
    return np.asarray((cosines < np.cos(PAIR_ROTATION)) | (distances * conversion.meters_per_unit > PAIR_TRANSLATION))


def _sample_pixels(depth: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the columns, rows and depths of the measured pixels on a coarse grid."""
    row_step, column_step = (max(length // POINTS_PER_AXIS, 1) for length in depth.shape)
    samples = depth[::row_step, ::column_step]
    rows, columns = samples.nonzero()
    return columns * column_step, rows * row_step, samples[rows, columns]


def _compute_mismatch(pairs: Sequence[ViewPair], conversion: PoseConversion, unknown_value: float = 0) -> float:
    """Return the fraction of the pixels whose depth, reprojected into the second view of their pair, differs from its.

    If the views hardly overlap, return `unknown_value`, or 1 if they are further apart than they can see.
    """
    poses = conversion.convert_poses(np.array([view.stored_pose for pair in pairs for view in pair]))
    transforms = np.linalg.inv(poses[1::2]) @ poses[::2]
    pixel_count = 0
    relative_errors = []
    relative_distances = []
    for (first, second), transform in zip(pairs, transforms, strict=True):
        columns, rows, depths = _sample_pixels(first.depth)
        pixel_count += len(depths)
        relative_distances.append(np.linalg.norm(transform[:3, 3]) / depths)
        points = np.linalg.inv(first.intrinsics) @ np.stack([columns * depths, rows * depths, depths])
        x, y, z = second.intrinsics @ (transform[:3, :3] @ points + transform[:3, 3:])
        columns, rows = np.round(np.stack([x, y]) / z.clip(1e-9))
        height, width = second.depth.shape
        is_visible: np.ndarray = (z > 0) & (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)
        measured: np.ndarray = second.depth[rows[is_visible].astype(int), columns[is_visible].astype(int)]
        has_depth: np.ndarray = measured > 0
        predicted: np.ndarray = z[is_visible]
        relative_errors.append(abs(predicted[has_depth] / measured[has_depth] - 1))
    errors = np.concatenate(relative_errors)
    if len(errors) > MIN_OVERLAP * pixel_count:
        return float(np.mean(errors > DEPTH_TOLERANCE))
    return 1 if pixel_count and np.median(np.concatenate(relative_distances)) > 1 else unknown_value
