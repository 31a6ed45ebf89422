"""A bag as frames of a rig: which messages form each frame, and where the vehicle was for each."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image

from segwright.common.errors import UserError
from segwright.data.bevcar.poses import transform_points
from segwright.data.bevcar.ros.bag import Bag
from segwright.data.bevcar.ros.calibration import create_calibration
from segwright.data.bevcar.ros.config import BagConfig
from segwright.data.bevcar.ros.matching import find_nearest_times, select_frame_times
from segwright.data.bevcar.ros.radar import decode_radar_points
from segwright.data.bevcar.ros.timeline import Timeline, get_timestamp
from segwright.data.bevcar.ros.topics import select_topics
from segwright.data.bevcar.ros.transforms import NANOSECONDS, invert_poses

MIN_CAMERA_MOTION = 1e-3  # in meters or radians; less is not compensated, so that the camera geometry is reused


class SensorMatches(NamedTuple):
    """One topic's message for each of the N frames."""

    times: np.ndarray  # (N,) of the nearest message
    is_matched: np.ndarray  # (N,) whether that is within the tolerance and has its transforms
    # (N, 4, 4). For a sensor, it moves the calibrated pose to the sensor's pose at that time, in the frame's ego frame.
    # For boxes, it maps the message's frame to the ego frame.
    transforms: np.ndarray


class Recording:
    """The frames of an open bag. Frames are at the boxes' timestamps, or else at those of the slowest camera.

    Attributes:
        frame_times: Nanoseconds (N,), including those of incomplete frames.
        world_from_ego: The vehicle's poses (N, 4, 4), NaN where they are unknown; None if the bag has none.
        matches: By topic.
    """

    def __init__(self, bag: Bag, config: BagConfig) -> None:
        self.bag = bag
        self.config = config
        self.selection = selection = select_topics(bag, config)
        self._timeline = timeline = Timeline(bag, selection, config)
        self.calibration = create_calibration(bag.path, selection, timeline, config)
        self._tolerance = round(config.tolerance * NANOSECONDS)
        reference_topics = [selection.boxes] if selection.boxes else selection.cameras.values()
        reference_times = [timeline.timestamps[topic] for topic in reference_topics]
        self.frame_times = select_frame_times(reference_times, self._tolerance, config.rate)
        self.world_from_ego = timeline.compute_world_from_ego(self.frame_times) if timeline.pose_source else None
        sensors = selection.cameras | selection.radars
        self.matches = {topic: self._match_sensor(name, topic) for name, topic in sensors.items()}
        if selection.boxes:
            self.matches[selection.boxes] = self._match_boxes(selection.boxes)

    def describe_sources(self) -> list[str]:
        """Return a line for each choice that a setting can override."""
        poses = self._timeline.pose_source or "none, so ego motion is not compensated and radar sweeps are not merged"
        return [
            *self.selection.descriptions,
            *self.calibration.descriptions,
            f"vehicle frame: {self._timeline.vehicle_frame or 'none'}",
            f"poses: {poses}",
        ]

    def find_incomplete_frames(self) -> dict[str, np.ndarray]:
        """Return a mask (N,) of the frames for each cause that occurs."""
        masks = {}
        for topic, matches in self.matches.items():
            offsets = np.abs(matches.times - self.frame_times)
            is_late = offsets > self._tolerance
            if is_late.any():
                median_offset = np.median(offsets[is_late]) / NANOSECONDS
                cause = f"no message of {topic} within {self.config.tolerance:g} s (median {median_offset:.3g} s)"
                masks[cause] = is_late
            masks["no pose or transform"] = masks.get("no pose or transform", False) | ~(matches.is_matched | is_late)
        if self.world_from_ego is not None:
            masks["no pose or transform"] |= ~_is_known(self.world_from_ego)
        return {cause: mask for cause, mask in masks.items() if mask.any()}

    def iterate_messages(self, frame_mask: np.ndarray) -> Iterator[tuple[int, str, Any]]:
        """Yield the frame index, topic and message of each match in the frames of `frame_mask`, in the bag's order."""
        frame_indices = defaultdict(list)
        for topic, matches in self.matches.items():
            for index in np.flatnonzero(frame_mask & matches.is_matched).tolist():
                frame_indices[topic, int(matches.times[index])].append(index)
        for topic, receive_time, message in self.bag.iterate_messages(self.matches):
            for index in frame_indices.pop((topic, get_timestamp(message, receive_time, self.config)), []):
                yield index, topic, message

    def compute_exposure_poses(self, camera_name: str) -> np.ndarray | None:
        """Return the vehicle's poses (N, 4, 4) at a camera's exposures, or None if they equal the frames' poses."""
        matches = self.matches[self.selection.cameras[camera_name]]
        if np.abs(matches.transforms[matches.is_matched] - np.eye(4)).max(initial=0) < MIN_CAMERA_MOTION:
            return None
        if self.world_from_ego is None:
            raise UserError(
                f"{self.bag.path}: the camera {camera_name} moves on the vehicle, which needs the vehicle's poses. Set "
                f"bag.odometry, or give a fixed cameras.{camera_name}.pose in a file bag.calibration=FILE."
            )
        return np.asarray(self.world_from_ego @ matches.transforms)

    def decode_radar(self, radar_name: str, index: int, message: Any) -> np.ndarray:
        """Return points (N, 6) in the radar's frame at the time of frame `index`."""
        ego_from_radar = np.array(self.calibration.parsed.radars[radar_name].pose)
        motion = self.matches[self.selection.radars[radar_name]].transforms[index]
        transform = np.linalg.inv(ego_from_radar) @ motion @ ego_from_radar
        points = decode_radar_points(message)
        points[:, :3] = transform_points(points[:, :3], transform)
        points[:, 4:] = points[:, 4:] @ transform[:2, :2].T
        return points

    @contextmanager
    def wrap_decoding_errors(self, topic: str, index: int) -> Iterator[None]:
        """Convert a failure to decode the message of frame `index` into a `UserError` that names it."""
        try:
            yield
        except (ValueError, TypeError, OSError, cv2.error, Image.DecompressionBombError) as error:
            raise UserError(
                f"{self.bag.path}: the message of {topic} at {self.matches[topic].times[index]} ns cannot be decoded: "
                f"{error}. Select another topic with the bag.* settings, or convert this one."
            ) from None

    def _match_sensor(self, name: str, topic: str) -> SensorMatches:
        timeline = self._timeline
        times = find_nearest_times(timeline.timestamps[topic], self.frame_times)
        motions = np.tile(np.eye(4), (len(times), 1, 1))
        if self.world_from_ego is not None:
            motions = invert_poses(self.world_from_ego) @ timeline.compute_world_from_ego(times)
            motions[~_is_known(self.world_from_ego)] = np.eye(4)  # such a frame can only be used as it is
        if name in self.calibration.mounts:
            frame, first_pose = self.calibration.mounts[name]
            poses = timeline.compute_ego_from_frame(frame, times)
            assert poses is not None
            motions = motions @ poses @ np.linalg.inv(first_pose)
        is_matched = (np.abs(times - self.frame_times) <= self._tolerance) & _is_known(motions)
        return SensorMatches(times, is_matched, motions)

    def _match_boxes(self, topic: str) -> SensorMatches:
        frame = self._timeline.frames[topic]
        transforms = self._timeline.compute_ego_from_frame(frame, self.frame_times)
        if transforms is None:
            raise UserError(f"{self._timeline.describe_missing_transform(topic, frame)}, or bag.boxes=none.")
        return SensorMatches(self.frame_times, _is_known(transforms), transforms)


def _is_known(poses: np.ndarray) -> np.ndarray:
    return np.asarray(np.isfinite(poses).all((1, 2)))
