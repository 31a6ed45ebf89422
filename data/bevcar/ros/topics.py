"""Select a bag's cameras, radars and boxes."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from segwright.common.errors import UserError, format_list
from segwright.data.bevcar.calibration import ALL_CAMERAS, ALL_RADARS, LABELS_DIRECTORY
from segwright.data.bevcar.rig.scene import BOXES_DIRECTORY
from segwright.data.bevcar.ros.bag import Bag, normalize_topic
from segwright.data.bevcar.ros.boxes import DETECTION_ARRAY
from segwright.data.bevcar.ros.config import NO_TOPIC, BagConfig
from segwright.data.bevcar.ros.images import CAMERA_INFO, COMPRESSED_IMAGE, RAW_IMAGE, get_encoding, is_rectified_topic
from segwright.data.bevcar.ros.radar import (
    POINT_CLOUD,
    RADAR_TRACKS,
    RADAR_TYPES,
    describe_radar_fields,
    is_radar_message,
)
from segwright.data.bevcar.ros.transforms import normalize_frame

_IMAGE_TYPES = (RAW_IMAGE, COMPRESSED_IMAGE)
_NOT_A_CAMERA = re.compile(r"depth|disparity|16uc1|32fc|16sc|32sc")  # in an encoding or a topic
_DERIVED_IMAGE = re.compile(r"debug|overlay|mask|segment|semantic|annotat|detect|visuali")
_GENERIC_NAME = re.compile(r"sensors?|sensing|cameras?|radars?|compressed|image(_.*)?|points|pointcloud2?|scan|tracks")
_RESERVED_NAMES = (ALL_CAMERAS, ALL_RADARS, LABELS_DIRECTORY, BOXES_DIRECTORY)


class TopicSelection(NamedTuple):
    cameras: dict[str, str]  # topic by sensor name
    camera_infos: dict[str, str]  # topic by camera name, for those that have one
    radars: dict[str, str]
    boxes: str | None
    descriptions: list[str]  # a line for each selected and each unused sensor topic


def select_topics(bag: Bag, config: BagConfig) -> TopicSelection:
    """Return the topics that `config` names, and discover the others."""
    sensor_topics = bag.list_topics(*_IMAGE_TYPES, *RADAR_TYPES, DETECTION_ARRAY)
    messages = {
        topic: bag.find_message(topic, _has_layout)
        for topic in bag.list_topics(*_IMAGE_TYPES, CAMERA_INFO, *RADAR_TYPES)
    }
    infos = {topic: _find_camera_info(topic, bag, messages) for topic in bag.list_topics(*_IMAGE_TYPES)}
    camera_entries = config.cameras or _discover_cameras(bag, infos, messages)
    if not camera_entries:
        raise UserError(f"{bag.path}: has no camera images. Its topics are: {format_list(sorted(bag.topics), 30)}.")
    cameras = _name_sensors(bag, "cameras", camera_entries, _IMAGE_TYPES, ())
    camera_infos = {name: info for name, topic in cameras.items() if (info := infos[topic])}
    if config.camera_infos:
        if len(config.camera_infos) != len(cameras):
            raise UserError(f"bag.camera_infos: expected a topic for each of {format_list([*cameras.values()], 64)}.")
        info_topics = [require_topic(bag, "camera_infos", topic, [CAMERA_INFO]) for topic in config.camera_infos]
        camera_infos = dict(zip(cameras, info_topics, strict=True))
    radar_entries = () if config.radars == (NO_TOPIC,) else config.radars or _discover_radars(bag, messages)
    radars = _name_sensors(bag, "radars", radar_entries, RADAR_TYPES, cameras)
    boxes = _select_boxes(bag, config.boxes)

    descriptions = [
        f"camera {name}: {topic}, {camera_infos.get(name, 'no CameraInfo')}" for name, topic in cameras.items()
    ]
    descriptions += [
        f"radar {name}: {topic} ({describe_radar_fields(messages[topic])})" for name, topic in radars.items()
    ]
    if boxes:
        descriptions.append(f"boxes: {boxes}")
    if unused_topics := [topic for topic in sensor_topics if topic not in (*cameras.values(), *radars.values(), boxes)]:
        descriptions.append(f"not used: {format_list(unused_topics, 30)}")
    return TopicSelection(cameras, camera_infos, radars, boxes, descriptions)


def require_topic(bag: Bag, setting: str, topic: str, message_types: Sequence[str]) -> str:
    """Return the normalized `topic`, or raise `UserError` unless it has messages of one of the types."""
    choices = bag.list_topics(*message_types)
    if normalize_topic(topic) not in choices:
        raise UserError(
            f"{bag.path}: bag.{setting} names {topic}, which has no messages of type {' or '.join(message_types)}. "
            f"The topics that do are: {format_list(choices, 30) or 'none'}."
        )
    return normalize_topic(topic)


def _has_layout(message: Any) -> bool:
    """A radar's driver may publish a cloud without fields while it has no returns."""
    return message.__msgtype__ != POINT_CLOUD or bool(message.fields)


def _get_frame(message: Any) -> str:
    return normalize_frame(message.header.frame_id)


def _get_namespace(topic: str) -> str:
    return topic.removesuffix("/compressed").rpartition("/")[0]


def _find_camera_info(image_topic: str, bag: Bag, messages: dict[str, Any]) -> str | None:
    """Prefer image_transport's convention, a sibling topic, since a stereo pair may share one frame."""
    frame = _get_frame(messages[image_topic])
    candidates = []
    for topic in bag.list_topics(CAMERA_INFO):
        is_sibling = topic == f"{_get_namespace(image_topic)}/camera_info"
        has_same_frame = bool(frame) and frame == _get_frame(messages[topic])
        if is_sibling or has_same_frame:
            candidates.append((is_sibling, SequenceMatcher(None, topic, image_topic).ratio(), topic))
    return max(candidates)[-1] if candidates else None


def _discover_cameras(bag: Bag, infos: dict[str, str | None], messages: dict[str, Any]) -> list[str]:
    """Return one image topic for each CameraInfo or, if there is none, for each frame."""
    topics = [topic for topic in infos if not _NOT_A_CAMERA.search(f"{topic.lower()} {get_encoding(messages[topic])}")]
    topics = [topic for topic in topics if not _DERIVED_IMAGE.search(topic.lower())] or topics
    groups = defaultdict(list)
    for topic in [topic for topic in topics if infos[topic]] or topics:
        groups[infos[topic] or _get_frame(messages[topic]) or _get_namespace(topic)].append(topic)

    def rank_topic(topic: str) -> tuple[object, ...]:
        info = infos[topic]
        has_other_frame = info is not None and _get_frame(messages[topic]) != _get_frame(messages[info])
        is_gray = get_encoding(messages[topic]).startswith(("mono", "8uc1"))
        is_raw = bag.topics[topic].message_type == RAW_IMAGE
        return has_other_frame, is_gray, is_raw, is_rectified_topic(topic), len(topic)

    return sorted(min(group, key=rank_topic) for group in groups.values())


def _discover_radars(bag: Bag, messages: dict[str, Any]) -> list[str]:
    """Return one topic for each radar's frame, and detections rather than tracks."""
    groups = defaultdict(list)
    for topic in bag.list_topics(*RADAR_TYPES):
        if is_radar_message(topic, messages[topic]):
            frame = _get_frame(messages[topic])
            is_shared_frame = not frame or "base_" in frame
            groups[topic if is_shared_frame else frame].append(topic)

    def rank_topic(topic: str) -> tuple[object, ...]:
        lacks_velocity = "no velocity" in describe_radar_fields(messages[topic])
        return lacks_velocity, bag.topics[topic].message_type == RADAR_TRACKS, len(topic)

    return sorted(min(group, key=rank_topic) for group in groups.values())


def _select_boxes(bag: Bag, setting: str | None) -> str | None:
    if setting:
        return None if setting == NO_TOPIC else require_topic(bag, "boxes", setting, [DETECTION_ARRAY])
    topics = bag.list_topics(DETECTION_ARRAY)
    if len(topics) > 1:
        raise UserError(f"{bag.path}: has boxes on {format_list(topics)}. Set bag.boxes to the labels, or to none.")
    return topics[0] if topics else None


def _name_sensors(
    bag: Bag, setting: str, entries: Sequence[str], message_types: Sequence[str], existing_names: Collection[str]
) -> dict[str, str]:
    """Return the topics of `entries`, TOPIC or NAME:TOPIC, by name. /camera/front/image_raw is named `front`."""
    pairs = [entry.rpartition(":")[::2] for entry in entries]
    topics = [require_topic(bag, setting, topic, message_types) for _, topic in pairs]
    topic_words = [[re.sub(r"\W", "_", word) for word in topic.split("/") if word] for topic in topics]
    short_names = ["_".join(word for word in words if not _GENERIC_NAME.fullmatch(word)) for words in topic_words]
    name_counts = Counter([*short_names, *existing_names, *_RESERVED_NAMES])
    sensors: dict[str, str] = {}
    for (explicit_name, _), topic, words, short_name in zip(pairs, topics, topic_words, short_names, strict=True):
        name = explicit_name or short_name
        if not explicit_name and (not name or name_counts[name] > 1):
            name = setting.removesuffix("s") if len(topics) == 1 else "_".join(words)
        if name in sensors or name in existing_names or topic in sensors.values():
            raise UserError(f"{bag.path}: bag.{setting} repeats {name} or {topic}. List each once, as NAME:TOPIC.")
        sensors[name] = topic
    return sensors
