"""The first pass over a bag: timestamps, frames and transforms, without any sensor data."""

import math
from array import array
from collections import defaultdict
from typing import Any

import numpy as np

from segwright.common.errors import UserError, format_list
from segwright.common.logging import log
from segwright.common.progress import ProgressBar
from segwright.data.bevcar.ros.bag import Bag
from segwright.data.bevcar.ros.config import NO_TOPIC, BagConfig
from segwright.data.bevcar.ros.images import get_camera_matrices
from segwright.data.bevcar.ros.topics import TopicSelection, require_topic
from segwright.data.bevcar.ros.transforms import (
    NANOSECONDS,
    PoseTrack,
    TransformTree,
    get_pose_values,
    invert_poses,
    normalize_frame,
)

ODOMETRY = "nav_msgs/msg/Odometry"
TRANSFORM_TYPES = ("tf2_msgs/msg/TFMessage", "tf/msg/tfMessage")
VEHICLE_FRAMES = ("base_footprint", "base_link", "ego_vehicle", "vehicle")  # in order of preference
MAX_STATIONARY_SPEED = 0.5  # m/s


def is_vehicle_frame(frame: str) -> bool:
    """Return whether the name, without a robot's prefix, is one of `VEHICLE_FRAMES`."""
    return frame.rpartition("/")[2] in VEHICLE_FRAMES


def get_timestamp(message: Any, receive_time: int, config: BagConfig) -> int:
    """Return a stamped message's time in nanoseconds. A driver that does not stamp leaves zero."""
    stamp = message.header.stamp
    header_time: int = stamp.sec * NANOSECONDS + stamp.nanosec
    return header_time if header_time and config.timestamps == "header" else receive_time


class Timeline:
    """When each sensor measured, and where the sensors and the vehicle were. The ego frame has z = 0 on the ground.

    Attributes:
        timestamps: Sorted distinct nanoseconds, by sensor or box topic.
        frames: The `frame_id` of each of those topics and of each CameraInfo, or "" if it has none.
        camera_infos: The first calibrated message of each CameraInfo topic.
        vehicle_frame: The frame of the vehicle, or "" if the bag has none.
        pose_source: Describes where the vehicle's poses come from, or is None if it has none.
    """

    def __init__(self, bag: Bag, selection: TopicSelection, config: BagConfig) -> None:
        self._path = bag.path
        self._config = config
        self._tolerance = round(config.tolerance * NANOSECONDS)
        self.tree = TransformTree(self._tolerance)
        self.timestamps: dict[str, np.ndarray] = {}
        self.frames: dict[str, str] = defaultdict(str)
        self.camera_infos: dict[str, Any] = {}
        self._odometry_tracks: dict[str, PoseTrack] = defaultdict(PoseTrack)
        self._odometry_children: dict[str, str] = {}
        self._odometry_speeds: dict[str, float] = defaultdict(float)  # the maximum, by topic
        odometry_topics = sorted(bag.list_topics(ODOMETRY), key=lambda topic: -bag.topics[topic].message_count)
        if config.odometry:
            is_disabled = config.odometry == NO_TOPIC
            odometry_topics = [] if is_disabled else [require_topic(bag, "odometry", config.odometry, [ODOMETRY])]
        self._scan_messages(bag, selection, odometry_topics)

        self.vehicle_frame = self._select_vehicle_frame()
        self._vehicle_from_ego = np.eye(4)
        self._vehicle_from_ego[2, 3] = -config.vehicle_height
        self._world_frame = None if config.odometry else self._find_world_frame()
        self._odometry_topic = None if self._world_frame else self._select_odometry(odometry_topics)
        self.pose_source = self._odometry_topic
        if self._world_frame:
            self.pose_source = f"transforms from {self.vehicle_frame} to {self._world_frame}"

    def compute_world_from_ego(self, times: np.ndarray) -> np.ndarray:
        """Return the vehicle's poses (N, 4, 4): NaN where they are unknown, and the identity without a source."""
        if self._world_frame:
            poses = self.tree.compute_transforms(self._world_frame, self.vehicle_frame, times)
        elif self._odometry_topic:
            child = self._odometry_children[self._odometry_topic] or self.vehicle_frame
            poses = self._odometry_tracks[self._odometry_topic].interpolate_poses(times, self._tolerance)
            poses = poses @ self.tree.compute_transforms(child, self.vehicle_frame, times)
        else:
            return np.tile(np.eye(4), (len(times), 1, 1))
        return np.asarray(poses @ self._vehicle_from_ego)

    def compute_ego_from_frame(self, frame: str, times: np.ndarray) -> np.ndarray | None:
        """Return transforms (N, 4, 4), with NaN where they are unknown, or None if nothing relates the frames."""
        if frame and self.tree.is_connected(self.vehicle_frame, frame):
            poses = self.tree.compute_transforms(self.vehicle_frame, frame, times)
            return np.asarray(np.linalg.inv(self._vehicle_from_ego) @ poses)
        if frame and self._odometry_topic and self.tree.is_connected(self.frames[self._odometry_topic], frame):
            world_from_frame = self.tree.compute_transforms(self.frames[self._odometry_topic], frame, times)
            return np.asarray(invert_poses(self.compute_world_from_ego(times)) @ world_from_frame)
        return None

    def describe_missing_transform(self, topic: str, frame: str) -> str:
        """Return the start of an error message for a frame for which `compute_ego_from_frame` fails."""
        return (
            f"{self._path}: no transform relates the frame {frame!r} of {topic} to the vehicle's frame "
            f"({self.vehicle_frame or 'none found'}). The bag's transforms have the frames: "
            f"{format_list(self.tree.frames, 30) or 'none'}. Set bag.vehicle_frame"
        )

    def _scan_messages(self, bag: Bag, selection: TopicSelection, odometry_topics: list[str]) -> None:
        data_topics = [*selection.cameras.values(), *selection.radars.values(), *filter(None, [selection.boxes])]
        times = {topic: array("q") for topic in data_topics}
        transform_topics = bag.list_topics(*TRANSFORM_TYPES)
        topics = {*data_topics, *selection.camera_infos.values(), *odometry_topics, *transform_topics}
        with ProgressBar("indexing", sum(bag.topics[topic].message_count for topic in topics)) as progress_bar:
            for topic, receive_time, message in bag.iterate_messages(topics):
                progress_bar.advance()
                if topic in transform_topics:
                    for transform in message.transforms:
                        time = get_timestamp(transform, receive_time, self._config)
                        self.tree.add_transform(transform, time, is_static=topic.endswith("tf_static"))
                    continue
                time = get_timestamp(message, receive_time, self._config)
                self._record_frame(topic, message.header.frame_id)
                if topic == selection.boxes:
                    for detection in [] if message.header.frame_id else message.detections:
                        self._record_frame(topic, detection.header.frame_id)
                if topic in times:
                    times[topic].append(time)
                elif topic in odometry_topics:
                    self._record_odometry(topic, time, message)
                else:
                    self._record_camera_info(topic, message)
        self.timestamps = {topic: np.unique(np.array(values, np.int64)) for topic, values in times.items()}
        for topic, values in times.items():
            if repeated_count := len(values) - len(self.timestamps[topic]):
                log.warning(
                    f"{self._path}: {repeated_count:,} of {len(values):,} messages of {topic} repeat an earlier "
                    "timestamp, and are dropped. If they are separate measurements, set bag.timestamps=receive."
                )

    def _record_odometry(self, topic: str, time: int, message: Any) -> None:
        pose = message.pose.pose
        velocity = message.twist.twist.linear
        self._odometry_tracks[topic].append(time, get_pose_values(pose.position, pose.orientation))
        self._odometry_children[topic] = normalize_frame(message.child_frame_id)
        self._odometry_speeds[topic] = max(self._odometry_speeds[topic], math.hypot(velocity.x, velocity.y))

    def _record_frame(self, topic: str, frame_id: str) -> None:
        frame = normalize_frame(frame_id)
        if frame and self.frames[topic] not in ("", frame):
            raise UserError(
                f"{self._path}: {topic} has messages in the frames {self.frames[topic]} and {frame}. Record each "
                "source on its own topic, or leave this one out with the bag.* settings."
            )
        self.frames[topic] = frame or self.frames[topic]

    def _record_camera_info(self, topic: str, message: Any) -> None:
        intrinsics = get_camera_matrices(message)[0]
        if not intrinsics[0, 0]:
            return
        first_intrinsics = get_camera_matrices(self.camera_infos.setdefault(topic, message))[0]
        if np.abs(intrinsics - first_intrinsics).max() > 0.02 * first_intrinsics[0, 0]:
            raise UserError(
                f"{self._path}: the intrinsics on {topic} change during the recording. Split the bag there."
            )

    def _select_vehicle_frame(self) -> str:
        odometry_frames = list(filter(None, self._odometry_children.values()))
        frames = list(dict.fromkeys([*self.tree.frames, *odometry_frames]))
        if self._config.vehicle_frame:
            return normalize_frame(self._config.vehicle_frame)
        # Among the frames of several robots, only one is connected to the sensors.
        sensor_frames = [self.frames[topic] for topic in self.timestamps]
        frames = [
            frame for frame in frames if any(self.tree.is_connected(frame, other) for other in sensor_frames)
        ] or frames
        for name in VEHICLE_FRAMES:
            matches = [frame for frame in frames if frame.rpartition("/")[2] == name]
            if len(matches) > 1:
                raise UserError(f"{self._path}: has the frames {format_list(matches)}. Set bag.vehicle_frame to one.")
            if matches:
                return matches[0]
        return next((frame for frame in odometry_frames if frame in frames), "")

    def _find_world_frame(self) -> str | None:
        """Prefer `odom` to the root: by REP 105 it is continuous, whereas `map` jumps with each correction."""
        ancestors = self.tree.list_ancestors(self.vehicle_frame)
        frame = next((name for name in ancestors if name.rpartition("/")[2].startswith("odom")), ancestors[-1])
        # A root such as base_link moves relative to base_footprint, with the suspension, but is no world frame.
        candidates = [name for name in (frame, ancestors[-1]) if not is_vehicle_frame(name)]
        return next((name for name in candidates if self.tree.is_moving(self.vehicle_frame, name)), None)

    def _select_odometry(self, topics: list[str]) -> str | None:
        """Prefer a pose that changes: a wheel encoder's driver may fill only the twist."""
        for topic in sorted(topics, key=lambda topic: self._odometry_tracks[topic].is_constant):
            if self._odometry_tracks[topic].is_constant and self._odometry_speeds[topic] > MAX_STATIONARY_SPEED:
                if self._config.odometry:
                    raise UserError(f"{self._path}: {topic} has a speed but a constant pose. Set another bag.odometry.")
                continue
            child = self._odometry_children[topic]
            if not child or self.tree.is_connected(child, self.vehicle_frame):
                return topic
            if self._config.odometry:
                raise UserError(f"{self.describe_missing_transform(topic, child)}, or another bag.odometry.")
        return None
