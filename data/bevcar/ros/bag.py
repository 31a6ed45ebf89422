"""One recording, in one file or several, as a stream of deserialized messages."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

from segwright.common.errors import UserError
from segwright.data.bevcar.ros.files import list_bag_paths

MAX_SPLIT_GAP = 10**9  # nanoseconds between consecutive files of one recording
_SPLIT_SUFFIX = re.compile(r"(_?\d{4}(?:-\d\d){5})?_(\d+)$")  # recorders append an index, in ROS 1 after the date


class Topic(NamedTuple):
    message_type: str  # in ROS 2's spelling: sensor_msgs/msg/Image
    message_count: int


class Bag:
    """An open recording. Use it as a context manager.

    Attributes:
        path: The first file, which names the recording in messages.
        topics: Those with messages, by name with a leading slash.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self.path = paths[0]
        self.topics: dict[str, Topic] = {}
        self._paths = paths
        self._readers: list[Any] = []
        self._typestores: dict[object, Any] = {}
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        try:
            from rosbags import rosbag1, rosbag2
        except ImportError:
            raise UserError(f"{self.path}: ROS bags need an extra. Run `pip install 'segwright[ros]'`.") from None
        with ExitStack() as stack:
            for path in self._paths:
                with _wrap_bag_errors(path):
                    reader = rosbag1.Reader(path) if _is_ros1(path) else rosbag2.Reader(path)
                    stack.enter_context(reader)
                self._readers.append(reader)
                for connection in reader.connections:
                    name = normalize_topic(connection.topic)
                    earlier_count = self.topics[name].message_count if name in self.topics else 0
                    if connection.msgcount:
                        self.topics[name] = Topic(connection.msgtype, earlier_count + connection.msgcount)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def get_time_range(self) -> tuple[int, int]:
        """Return the first and the last receive time, in nanoseconds."""
        return self._readers[0].start_time, self._readers[-1].end_time

    def list_topics(self, *message_types: str) -> list[str]:
        """Return the sorted names of the topics of these types."""
        return sorted(name for name, topic in self.topics.items() if topic.message_type in message_types)

    def iterate_messages(self, topics: Collection[str]) -> Iterator[tuple[str, int, Any]]:
        """Yield each message's topic, receive time in nanoseconds and contents, in the order of recording."""
        for path, reader in zip(self._paths, self._readers, strict=True):
            connections = [entry for entry in reader.connections if normalize_topic(entry.topic) in topics]
            if not connections:  # rosbags would yield all topics
                continue
            with _wrap_bag_errors(path):
                for connection, receive_time, data in reader.messages(connections):
                    typestore = self._get_typestore(connection)
                    deserialize = typestore.deserialize_ros1 if _is_ros1(path) else typestore.deserialize_cdr
                    yield normalize_topic(connection.topic), receive_time, deserialize(data, connection.msgtype)

    def find_message(self, topic: str, predicate: Callable[[Any], bool]) -> Any:
        """Return the contents of a topic's first message that satisfies `predicate`, or else of its last one."""
        message: Any = None
        for _, _, message in self.iterate_messages([topic]):
            if predicate(message):
                break
        if message is None:
            raise UserError(f"{self.path}: its index lists {topic}, but no message of it is stored. Reindex the bag.")
        return message

    def _get_typestore(self, connection: Any) -> Any:
        """Only the definitions in use are parsed, so that a custom type on another topic cannot fail the bag."""
        from rosbags.interfaces import MessageDefinitionFormat
        from rosbags.typesys import Stores, get_types_from_msg, get_typestore

        from segwright.data.bevcar.ros.definitions import create_default_typestore

        has_definition = connection.msgdef.format == MessageDefinitionFormat.MSG and connection.msgdef.data
        key = (connection.msgtype, connection.msgdef.data) if has_definition else None
        if key not in self._typestores:
            typestore = get_typestore(Stores.EMPTY) if has_definition else create_default_typestore()
            if has_definition:
                types = get_types_from_msg(connection.msgdef.data, connection.msgtype)
                # rosbags generates Python source from these names.
                if not all(re.fullmatch(r"[\w/]+", name) for name in types):
                    raise ValueError(f"the definition of {connection.msgtype} has an invalid type name")
                typestore.register(types)
            self._typestores[key] = typestore
        return self._typestores[key]


def find_recordings(root: Path) -> dict[str, list[Path]]:
    """Return the paths of each recording at or below `root`, by its relative name without a suffix.

    Files are one recording if they are numbered consecutively, and each starts when its predecessor ends.
    """
    groups: list[list[Path]] = []
    for path in list_bag_paths(root):
        if groups and _is_continuation(groups[-1][-1], path):
            groups[-1].append(path)
        else:
            groups.append([path])
    if not groups:
        cause = "is no .bag, .mcap or .db3 file, and contains none" if root.exists() else "no such file or directory"
        raise UserError(f"{root}: {cause}.")
    recordings: dict[str, list[Path]] = {}
    for paths in groups:
        path = Path(root.resolve().name) if paths[0] == root else paths[0].relative_to(root)
        name = (path if paths[0].is_dir() else path.with_suffix("")).as_posix()
        if name in recordings:
            raise UserError(f"{paths[0]}: and {recordings[name][0].name} would be the same scene. Rename or move one.")
        recordings[name] = paths
    return recordings


def normalize_topic(name: str) -> str:
    """Return `name` with one leading slash, which ROS 1 bags may omit."""
    return f"/{name.lstrip('/')}"


def _is_continuation(previous_path: Path, path: Path) -> bool:
    previous_match = _SPLIT_SUFFIX.search(previous_path.stem)
    match = _SPLIT_SUFFIX.search(path.stem)
    if not (previous_match and match and path.is_file() and int(match[2]) == int(previous_match[2]) + 1):
        return False
    previous_series = (previous_path.parent, previous_path.stem[: previous_match.start()], previous_path.suffix)
    if previous_series != (path.parent, path.stem[: match.start()], path.suffix):
        return False
    with Bag([previous_path]) as previous_bag, Bag([path]) as bag:
        previous_start, previous_end = previous_bag.get_time_range()
        start, _ = bag.get_time_range()
    return start > previous_start and abs(start - previous_end) < MAX_SPLIT_GAP


def _is_ros1(path: Path) -> bool:
    return path.suffix == ".bag" and not path.is_dir()


@contextmanager
def _wrap_bag_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # rosbags passes on the exceptions of SQLite, zstd, lz4 and its own assertions
        remedy = (
            "Expected ROS 1 or ROS 2 messages, and in MCAP the profile ros2. If the recording was interrupted, run "
            "`rosbag reindex`, `ros2 bag reindex` or `mcap recover`"
        )
        cause = str(error).rstrip(".") or type(error).__name__
        raise UserError(f"{path}: cannot be read as a bag: {cause}. {remedy}.") from None
