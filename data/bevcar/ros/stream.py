"""`read_bag`: the frames of a bag as arguments of the predictor."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from segwright.common.errors import UserError, format_list
from segwright.common.logging import log
from segwright.data.bevcar.ros.bag import Bag, find_recordings
from segwright.data.bevcar.ros.config import NO_TOPIC, BagConfig
from segwright.data.bevcar.ros.images import decode_image
from segwright.data.bevcar.ros.recording import Recording
from segwright.data.io.value_range import UnknownRangeError


def read_bag(path: str | os.PathLike[str], **settings: Any) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each frame's time in nanoseconds and the keyword arguments of BEVCar's `predict`, in chronological order.

    A sensor without a message within the tolerance is omitted from that frame.

    Args:
        path: One recording: a file, a ROS 2 bag's directory, or a directory with the files of a split bag.
        settings: The `bag.*` settings, such as `rate=2`.
    """
    config = BagConfig(boxes=NO_TOPIC).apply_overrides(settings, "read_bag")
    if config.boxes != NO_TOPIC:
        raise UserError("read_bag: yields no boxes. Use `segwright prepare` for labels.")
    recordings = find_recordings(Path(path).expanduser())
    if len(recordings) > 1:
        raise UserError(f"{path}: has the separate recordings {format_list(list(recordings))}. Read one at a time.")
    with Bag(*recordings.values()) as bag:
        recording = Recording(bag, config)
        log.info("\n  ".join([f"{bag.path}:", *recording.describe_sources()]))
        for cause, mask in recording.find_incomplete_frames().items():
            log.warning(f"{bag.path}: {mask.sum():,} of {len(mask):,} frames have {cause}.")
        exposure_poses = {name: recording.compute_exposure_poses(name) for name in recording.selection.cameras}
        for index, messages in _iterate_frame_messages(recording):
            arguments = _decode_frame(recording, index, messages)
            if recording.world_from_ego is not None and np.isfinite(recording.world_from_ego[index]).all():
                arguments["ego_pose"] = recording.world_from_ego[index]
                arguments["exposure_poses"] = {
                    name: poses[index]
                    for name, poses in exposure_poses.items()
                    if poses is not None and name in arguments["images"]
                }
            yield int(recording.frame_times[index]), arguments


def _iterate_frame_messages(recording: Recording) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each frame that has an image, with its messages by topic, as soon as the last of them has been read."""
    message_counts = np.sum([matches.is_matched for matches in recording.matches.values()], 0)
    has_image = np.any([recording.matches[topic].is_matched for topic in recording.selection.cameras.values()], 0)
    remaining_indices = np.flatnonzero(has_image).tolist()[::-1]
    pending: dict[int, dict[str, Any]] = defaultdict(dict)
    for index, topic, message in recording.iterate_messages(has_image):
        pending[index][topic] = message
        while remaining_indices and len(pending[remaining_indices[-1]]) == message_counts[remaining_indices[-1]]:
            next_index = remaining_indices.pop()
            yield next_index, pending.pop(next_index)


def _decode_frame(recording: Recording, index: int, messages: dict[str, Any]) -> dict[str, Any]:
    images = {}
    radar = {}
    for name, topic in (recording.selection.cameras | recording.selection.radars).items():
        if topic not in messages:
            continue
        with recording.wrap_decoding_errors(topic, index):
            if name in recording.selection.radars:
                radar[name] = recording.decode_radar(name, index, messages[topic])
                continue
            try:
                images[name] = decode_image(messages[topic], recording.calibration.parsed.cameras[name].value_range)
            except UnknownRangeError as error:
                raise UserError(
                    f"{recording.bag.path}: {topic}: {error}, so its brightness scale is unknown. Give "
                    f"cameras.{name}.value_range in a file bag.calibration=FILE."
                ) from None
    return {"images": images, "calibration": recording.calibration.values, "radar": radar}
