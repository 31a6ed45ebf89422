"""Message types for bags that store no definitions, as SQLite bags up to ROS 2 Humble."""

from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from rosbags.typesys.store import Typestore

_COVARIANCES = [f"float32[6] {name}_covariance" for name in ("position", "velocity", "acceleration", "size")]
# The wire layouts of radar_msgs 0.2 and vision_msgs 4, which rosbags lacks
_FIELDS = {
    "radar_msgs/msg/RadarReturn": [
        f"float32 {name}" for name in ("range", "azimuth", "elevation", "doppler_velocity", "amplitude")
    ],
    "radar_msgs/msg/RadarScan": ["std_msgs/Header header", "RadarReturn[] returns"],
    "radar_msgs/msg/RadarTrack": [
        "unique_identifier_msgs/UUID uuid",
        "geometry_msgs/Point position",
        *(f"geometry_msgs/Vector3 {name}" for name in ("velocity", "acceleration", "size")),
        "uint16 classification",
        *_COVARIANCES,
    ],
    "radar_msgs/msg/RadarTracks": ["std_msgs/Header header", "RadarTrack[] tracks"],
    "vision_msgs/msg/ObjectHypothesis": ["string class_id", "float64 score"],
    "vision_msgs/msg/ObjectHypothesisWithPose": [
        "ObjectHypothesis hypothesis",
        "geometry_msgs/PoseWithCovariance pose",
    ],
    "vision_msgs/msg/BoundingBox3D": ["geometry_msgs/Pose center", "geometry_msgs/Vector3 size"],
    "vision_msgs/msg/Detection3D": [
        "std_msgs/Header header",
        "ObjectHypothesisWithPose[] results",
        "BoundingBox3D bbox",
        "string id",
    ],
    "vision_msgs/msg/Detection3DArray": ["std_msgs/Header header", "Detection3D[] detections"],
}


def create_default_typestore() -> Typestore:
    """Return the standard types of ROS 2 Humble, with those of radars and 3D boxes."""
    typestore = get_typestore(Stores.ROS2_HUMBLE)
    for message_type, fields in _FIELDS.items():
        typestore.register(get_types_from_msg("\n".join(fields), message_type))
    return typestore
