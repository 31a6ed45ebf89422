"""Write generated ROS bags, and convert a rig directory to bags with jittered timestamps and box labels.

PYTHONPATH=tests python -m support.bags RIG OUTPUT_DIRECTORY [JITTER_SECONDS]
"""

import dataclasses
import sys
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image
from rosbags import rosbag1, rosbag2
from rosbags.interfaces import Nodetype
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from scipy.spatial.transform import Rotation

from segwright.data.bevcar.poses import transform_points
from segwright.data.bevcar.preprocess import RADAR_COLUMNS
from segwright.data.bevcar.rig.layout import find_scenes
from segwright.data.bevcar.rig.tables import read_ego_poses, read_radar_table
from segwright.data.bevcar.ros.definitions import create_default_typestore
from segwright.data.bevcar.ros.transforms import PoseTrack

START_TIME = 1_700_000_000 * 10**9
FRAME_INTERVAL = 0.5
RECEIVE_DELAY = 0.004
POINT_FIELD_TYPES = {"i1": 1, "u1": 2, "i2": 3, "u2": 4, "i4": 5, "u4": 6, "f4": 7, "f8": 8}
ROS1_DEFINITIONS = {
    "tf2_msgs/msg/TFMessage": "geometry_msgs/TransformStamped[] transforms",
    "vision_msgs/msg/ObjectHypothesisWithPose": "int64 id\nfloat64 score",
    "vision_msgs/msg/BoundingBox3D": "geometry_msgs/Pose center\ngeometry_msgs/Vector3 size",
    "vision_msgs/msg/Detection3D": "Header header\nObjectHypothesisWithPose[] results\nBoundingBox3D bbox",
    "vision_msgs/msg/Detection3DArray": "Header header\nDetection3D[] detections",
}


@cache
def get_test_typestore(is_ros1):
    if not is_ros1:
        return create_default_typestore()
    typestore = get_typestore(Stores.ROS1_NOETIC)
    for name, definition in ROS1_DEFINITIONS.items():
        typestore.register(get_types_from_msg(definition, name))
    return typestore


def create_message(typestore, message_type, values):
    """Build a message from nested dicts with lower-case keys. Omitted fields are zero or empty."""

    def create_value(description, value):
        node_type, details = description
        if node_type == Nodetype.NAME:
            return create_message(typestore, details, value or {})
        if node_type == Nodetype.BASE:
            return value if value is not None else "" if details[0] == "string" else 0
        element, length = details
        if element[0] == Nodetype.NAME:
            return [create_value(element, item) for item in value or []]
        return np.asarray(np.zeros(length) if value is None else value, element[1][0]).ravel()

    fields = typestore.fielddefs[message_type][1]
    return typestore.types[message_type](*(create_value(field, values.get(name.lower())) for name, field in fields))


def to_nanoseconds(seconds):
    return START_TIME + round(seconds * 10**9)


def create_header(seconds, frame):
    sec, nanosec = divmod(to_nanoseconds(seconds), 10**9)
    return {"stamp": {"sec": sec, "nanosec": nanosec}, "frame_id": frame}


def create_vector(values):
    return dict(zip("xyzw", map(float, values), strict=False))


def create_pose(matrix):
    """Return the fields of both a Pose and a Transform."""
    position = create_vector(matrix[:3, 3])
    quaternion = create_vector(Rotation.from_matrix(matrix[:3, :3]).as_quat())
    return {"position": position, "orientation": quaternion, "translation": position, "rotation": quaternion}


@dataclasses.dataclass
class Entry:
    seconds: float  # the receive time
    topic: str
    message_type: str
    values: dict


class BagBuilder:
    """Collects messages as dicts, which a test may edit in `entries` before `write`."""

    def __init__(self):
        self.entries = []

    def add(self, topic, message_type, seconds, frame, **values):
        package, name = message_type.split("/")
        values["header"] = create_header(seconds, frame)
        self.entries.append(Entry(seconds + RECEIVE_DELAY, topic, f"{package}/msg/{name}", values))

    def remove(self, topic, start=-np.inf, end=np.inf):
        self.entries = [entry for entry in self.entries if entry.topic != topic or not start <= entry.seconds <= end]

    def add_transform(self, topic, seconds, parent, child, matrix):
        transform = {
            "header": create_header(seconds, parent),
            "child_frame_id": child,
            "transform": create_pose(matrix),
        }
        self.add(topic, "tf2_msgs/TFMessage", seconds, "", transforms=[transform])

    def add_odometry(self, seconds, matrix):
        pose = {"pose": create_pose(matrix)}
        self.add("/odom", "nav_msgs/Odometry", seconds, "odom", child_frame_id="base_link", pose=pose)

    def add_camera_info(self, topic, frame, size, intrinsics, **values):
        self.add(topic, "sensor_msgs/CameraInfo", 0, frame, width=size[0], height=size[1], k=intrinsics, **values)

    def add_compressed_image(self, topic, seconds, frame, contents, image_format="jpeg"):
        data = np.frombuffer(contents, np.uint8)
        self.add(topic, "sensor_msgs/CompressedImage", seconds, frame, format=image_format, data=data)

    def add_raw_image(self, topic, seconds, frame, pixels, encoding, padding=0):
        height, width = pixels.shape[:2]
        rows = np.pad(np.ascontiguousarray(pixels).reshape(height, -1).view(np.uint8), ((0, 0), (0, padding)))
        layout = {"height": height, "width": width, "step": rows.shape[1], "is_bigendian": pixels.dtype.str[0] == ">"}
        self.add(topic, "sensor_msgs/Image", seconds, frame, encoding=encoding, data=rows, **layout)

    def add_cloud(self, topic, seconds, frame, records):
        fields = [
            {"name": name, "offset": offset, "datatype": POINT_FIELD_TYPES[dtype.str[1:]], "count": 1}
            for name, (dtype, offset) in records.dtype.fields.items()
        ]
        layout = {"height": 1, "width": len(records), "point_step": records.itemsize, "row_step": records.nbytes}
        layout["is_bigendian"] = records.dtype[0].str[0] == ">"
        data = np.frombuffer(records.tobytes(), np.uint8)
        self.add(topic, "sensor_msgs/PointCloud2", seconds, frame, fields=fields, data=data, **layout)

    def add_boxes(self, seconds, frame, categories, poses, sizes, topic="/labels"):
        detections = [
            {
                "results": [{"hypothesis": {"class_id": category, "score": 1.0}, "id": 7, "score": 1.0}],
                "bbox": {"center": create_pose(pose), "size": create_vector(size)},
            }
            for category, pose, size in zip(categories, poses, sizes, strict=True)
        ]
        self.add(topic, "vision_msgs/Detection3DArray", seconds, frame, detections=detections)

    def write(self, path, storage="MCAP", compression="NONE"):
        """Write a ROS 1 file if `path` ends in .bag, and otherwise a ROS 2 directory. Return `path`."""
        is_ros1 = path.suffix == ".bag"
        typestore = get_test_typestore(is_ros1)
        path.parent.mkdir(parents=True, exist_ok=True)
        if is_ros1:
            writer = rosbag1.Writer(path)
            if compression != "NONE":
                writer.set_compression(rosbag1.Writer.CompressionFormat[compression])
        else:
            writer = rosbag2.Writer(path, version=8, storage_plugin=rosbag2.StoragePlugin[storage])
            writer.set_compression(rosbag2.CompressionMode[compression], rosbag2.CompressionFormat.ZSTD)
        serialize = typestore.serialize_ros1 if is_ros1 else typestore.serialize_cdr
        connections = {}
        with writer:
            for entry in sorted(self.entries, key=lambda entry: entry.seconds):
                if entry.topic not in connections:
                    connections[entry.topic] = writer.add_connection(
                        entry.topic, entry.message_type, typestore=typestore
                    )
                message = create_message(typestore, entry.message_type, entry.values)
                writer.write(
                    connections[entry.topic], to_nanoseconds(entry.seconds), serialize(message, entry.message_type)
                )
        return path


def convert_scene(scene, rng, jitter):
    """Return a `BagBuilder` with a rig's scene at 2 Hz. Masks are left out, since bags have no type for them.

    Images cannot be rendered again, so their jitter is an error of the timestamp. A radar's is three times as large,
    and its points are moved to where it would have measured them at that time.
    """
    builder = BagBuilder()
    calibration = scene.calibration
    for name, sensor in (calibration.cameras | calibration.radars).items():
        builder.add_transform("/tf_static", 0, "base_link", name, np.array(sensor.pose))
    for name, camera in calibration.cameras.items():
        size = camera.size or scene.read_camera_image(name, scene.frames[0]).size
        is_fisheye = (camera.distortion_model or calibration.distortion_model) == "fisheye"
        lens = {"d": camera.distortion, "distortion_model": "equidistant" if is_fisheye else "plumb_bob"}
        builder.add_camera_info(f"/camera/{name}/camera_info", name, size, camera.intrinsics, **lens)
    poses = np.tile(np.eye(4), (len(scene.frames), 1, 1))
    has_poses = scene.pose_paths[0].exists()
    if has_poses:
        poses = calibration.convert_ego_poses(np.array([*read_ego_poses(scene.pose_paths[0], scene.frames).values()]))
    trajectory = PoseTrack()
    for index, pose in enumerate(poses):
        x, y, z, w = Rotation.from_matrix(pose[:3, :3]).as_quat()
        trajectory.append(to_nanoseconds(index * FRAME_INTERVAL), [*pose[:3, 3], w, x, y, z])

    for index, (frame, pose) in enumerate(zip(scene.frames, poses, strict=True)):
        seconds = index * FRAME_INTERVAL
        if has_poses:
            builder.add_odometry(seconds, pose)
        for name in calibration.cameras:
            path = scene.files[name][frame]
            with Image.open(path) as image:
                image_format = image.format.lower()
            time = seconds + rng.uniform(-jitter, jitter)
            builder.add_compressed_image(
                f"/camera/{name}/image/compressed", time, name, path.read_bytes(), image_format
            )
        for name, radar in calibration.radars.items():
            time = seconds + 3 * rng.uniform(-jitter, jitter)
            (sweep_pose,) = trajectory.interpolate_poses(np.array([to_nanoseconds(time)]), 10**9)
            transform = np.linalg.inv(sweep_pose @ radar.pose) @ pose @ radar.pose
            points = read_radar_table(scene.files[name][frame])
            points[:, :3] = transform_points(points[:, :3], transform)
            points[:, 4:] = points[:, 4:] @ transform[:2, :2].T
            records = np.rec.fromarrays(points.T.astype(np.float32), names=RADAR_COLUMNS)
            builder.add_cloud(f"/radar/{name}/points", time, name, records)
        if scene.has_boxes(frame):
            builder.add_boxes(seconds, "base_link", *scene.load_boxes(frame))
    return builder


def convert_rig(root, directory, jitter=0.01):
    """Write an MCAP bag for each scene of the rig `root`, at the same relative path below `directory`."""
    rng = np.random.default_rng(0)
    for scene in find_scenes(root):
        convert_scene(scene, rng, jitter).write(directory / scene.name)


if __name__ == "__main__":
    convert_rig(Path(sys.argv[1]), Path(sys.argv[2]), *map(float, sys.argv[3:]))
