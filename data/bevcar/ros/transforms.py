"""A bag's tree of static and dynamic transforms, and poses at any time."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy

from segwright.data.bevcar.poses import pose_to_matrix

NANOSECONDS = 10**9  # per second
MAX_POSE_GAP = 11 * NANOSECONDS // 10  # between two samples that are interpolated; allows a rate of 1 Hz


def get_pose_values(translation: Any, quaternion: Any) -> tuple[float, ...]:
    """Return x, y, z, qw, qx, qy, qz of two geometry messages."""
    return translation.x, translation.y, translation.z, quaternion.w, quaternion.x, quaternion.y, quaternion.z


def normalize_frame(frame_id: str) -> str:
    """Return `frame_id` without the leading slash of tf 1."""
    return frame_id.lstrip("/")


class PoseTrack:
    """The samples of one transform. Of a run of equal ones, only the first and the last are stored."""

    def __init__(self) -> None:
        self._times = array("q")
        self._values = array("d")

    @property
    def is_constant(self) -> bool:
        return len(self._times) <= 2 and self._values[:7] == self._values[-7:]

    def append(self, time: int, pose: Sequence[float]) -> None:
        """Add a sample x, y, z, qw, qx, qy, qz, unless it is no valid pose, as before a localizer has converged."""
        values = array("d", pose)
        if not (abs(sum(pose[:3])) < np.inf and abs(sum(value * value for value in pose[3:]) - 1) < 0.1):
            return
        if values == self._values[-7:] == self._values[-14:-7]:
            self._times[-1] = time
        else:
            self._times.append(time)
            self._values.extend(values)

    def interpolate_poses(self, times: np.ndarray, max_extrapolation: int) -> np.ndarray:
        """Return matrices (N, 4, 4) for int64 `times`. They are NaN in a gap, and too far outside the samples."""
        sample_times, order = np.unique(np.array(self._times, np.int64), return_index=True)
        samples = np.array(self._values).reshape(-1, 7)[order]
        if not len(samples) or not len(times):
            return np.full((len(times), 4, 4), np.nan)
        if self.is_constant or len(samples) == 1:
            return np.repeat(pose_to_matrix(samples[:1]), len(times), 0)
        # Without these annotations, mypy takes minutes to resolve NumPy's overloads.
        after: np.ndarray = np.searchsorted(sample_times, times).clip(1, len(samples) - 1)
        before: np.ndarray = after - 1
        elapsed: np.ndarray = times - sample_times[before]
        remaining: np.ndarray = sample_times[after] - times
        intervals: np.ndarray = elapsed + remaining
        fractions = (elapsed / intervals)[:, None]
        start = pose_to_matrix(samples[before])
        end = pose_to_matrix(samples[after])
        turns = scipy.spatial.transform.Rotation.from_matrix(
            start[:, :3, :3].swapaxes(1, 2) @ end[:, :3, :3]
        ).as_rotvec()
        poses = start.copy()
        poses[:, :3, :3] = (
            start[:, :3, :3] @ scipy.spatial.transform.Rotation.from_rotvec(fractions * turns).as_matrix()
        )
        poses[:, :3, 3] += fractions * (end[:, :3, 3] - start[:, :3, 3])

        is_stationary = (samples[before] == samples[after]).all(1)
        is_inside = (sample_times[0] <= times) & (times <= sample_times[-1])
        distances = np.minimum(abs(elapsed), abs(remaining))
        is_known = (is_inside & ((intervals <= MAX_POSE_GAP) | is_stationary)) | (distances <= max_extrapolation)
        poses[~is_known] = np.nan
        return poses


class TransformTree:
    """Frames and their parents, as in tf2."""

    def __init__(self, max_extrapolation: int) -> None:
        self._max_extrapolation = max_extrapolation
        self._parents: dict[str, str] = {}
        self._tracks: dict[tuple[str, str], PoseTrack] = {}

    @property
    def frames(self) -> list[str]:
        return sorted({*self._parents, *self._parents.values()})

    def add_transform(self, transform: Any, time: int, *, is_static: bool) -> None:
        """Add a TransformStamped. A static one replaces its predecessor."""
        child = normalize_frame(transform.child_frame_id)
        self._parents[child] = normalize_frame(transform.header.frame_id)
        edge = (self._parents[child], child)
        if is_static or edge not in self._tracks:
            self._tracks[edge] = PoseTrack()
        self._tracks[edge].append(time, get_pose_values(transform.transform.translation, transform.transform.rotation))

    def list_ancestors(self, frame: str) -> list[str]:
        """Return `frame` and its ancestors, up to the root or until a cycle closes."""
        frames = [frame]
        while frames[-1] in self._parents and self._parents[frames[-1]] not in frames:
            frames.append(self._parents[frames[-1]])
        return frames

    def is_connected(self, first_frame: str, second_frame: str) -> bool:
        """Return whether `compute_transforms` can relate the two frames."""
        return not set(self.list_ancestors(first_frame)).isdisjoint(self.list_ancestors(second_frame))

    def is_moving(self, frame: str, ancestor: str) -> bool:
        """Return whether any transform from `frame` up to `ancestor` changes."""
        return not all(track.is_constant for track in self._list_tracks(frame, ancestor))

    def compute_transforms(self, target: str, source: str, times: np.ndarray) -> np.ndarray:
        """Return `target_from_source` (N, 4, 4) of two connected frames, with NaN where it is unknown."""
        target_ancestors = self.list_ancestors(target)
        ancestor = next(frame for frame in self.list_ancestors(source) if frame in target_ancestors)

        def compute_ancestor_poses(frame: str) -> np.ndarray:
            poses = np.tile(np.eye(4), (len(times), 1, 1))
            for track in self._list_tracks(frame, ancestor):
                poses = track.interpolate_poses(times, self._max_extrapolation) @ poses
            return poses

        return np.asarray(invert_poses(compute_ancestor_poses(target)) @ compute_ancestor_poses(source))

    def _list_tracks(self, frame: str, ancestor: str) -> list[PoseTrack]:
        frames = self.list_ancestors(frame)
        return [self._tracks[self._parents[child], child] for child in frames[: frames.index(ancestor)]]


def invert_poses(poses: np.ndarray) -> np.ndarray:
    """Return the inverses of rigid transforms (N, 4, 4). Unlike `np.linalg.inv`, it passes NaN on."""
    inverses = poses.copy()
    inverses[:, :3, :3] = poses[:, :3, :3].swapaxes(1, 2)
    inverses[:, :3, 3:] = -inverses[:, :3, :3] @ poses[:, :3, 3:]
    return inverses
