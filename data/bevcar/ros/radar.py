"""Radar messages: PointCloud2 with any layout, and the scans and tracks of radar_msgs."""

import re
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from segwright.common.errors import check_size
from segwright.data.bevcar.preprocess import DOPPLER_COLUMNS, RADAR_COLUMNS, select_radar_columns
from segwright.data.bevcar.rig.tables import MAX_ROW_COUNT

POINT_CLOUD = "sensor_msgs/msg/PointCloud2"
RADAR_SCAN = "radar_msgs/msg/RadarScan"
RADAR_TRACKS = "radar_msgs/msg/RadarTracks"
RADAR_TYPES = (POINT_CLOUD, RADAR_SCAN, RADAR_TRACKS)
MAX_UNNAMED_RADAR_POINTS = 20_000  # a denser cloud with velocities comes from an FMCW lidar
MAX_AZIMUTH = 2 * np.pi + 0.1

_FIELD_TYPES = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"), 1))  # PointField's constants
_RCS_FIELDS = ("rcs", "rcs_dbsm", "radar_cross_section")
_SPEED_FIELDS = (*DOPPLER_COLUMNS, "v_doppler_mps", "speed_radial", "radial_vel", "velocity", "speed")
# For each quantity, the names that drivers give it, in order of preference
_FIELD_NAMES = {
    **{name: (name,) for name in ("x", "y", "z", "range")},
    "azimuth": ("azimuth", "azimuth_angle"),
    "elevation": ("elevation", "elevation_angle"),
    "rcs": (*_RCS_FIELDS, "amplitude", "intensity", "power", "snr", "snr_db"),
    "vx": ("vx", "velocity_x"),
    "vy": ("vy", "velocity_y"),
    "doppler": _SPEED_FIELDS,
}
_LIDAR_FIELDS = {"ring", "reflectivity", "ambient", "line", "laser_id", "return_type", "rgb", "rgba"}
_LIDAR_NAME = re.compile(r"lidar|laser|velodyne|ouster|livox|hesai|pandar|aeva|depth")


def is_radar_message(topic: str, message: Any) -> bool:
    """Return whether a message of `RADAR_TYPES` comes from a radar, rather than a lidar or a depth camera."""
    if message.__msgtype__ != POINT_CLOUD:
        return True
    field_names = {field.name.lower() for field in message.fields}
    name = f"{topic} {message.header.frame_id}".lower()
    if field_names.intersection(_RCS_FIELDS):
        return True
    if field_names & _LIDAR_FIELDS or _LIDAR_NAME.search(topic.lower()):
        return False
    is_sparse = message.width * message.height <= MAX_UNNAMED_RADAR_POINTS
    has_speed = bool(field_names.intersection([*_SPEED_FIELDS, "vx", "velocity_x"]))
    return "radar" in name or (has_speed and is_sparse and not _LIDAR_NAME.search(name))


def describe_radar_fields(message: Any) -> str:
    """Return which of the message's fields give the cross section and the velocity."""
    if message.__msgtype__ != POINT_CLOUD:
        return "amplitude, doppler_velocity" if message.__msgtype__ == RADAR_SCAN else "no rcs, velocity"
    fields = _select_fields(message.fields)
    velocity_names = [fields[name].name for name in _select_velocity_columns(fields)]
    return ", ".join([fields["rcs"].name if "rcs" in fields else "no rcs", *(velocity_names or ["no velocity"])])


def decode_radar_points(message: Any) -> np.ndarray:
    """Return the finite returns (N, 6) of `RADAR_COLUMNS`, in the message's frame. A missing quantity is zero."""
    if message.__msgtype__ == RADAR_TRACKS:
        rows = [
            (track.position.x, track.position.y, track.position.z, 0, track.velocity.x, track.velocity.y)
            for track in message.tracks
        ]
        return select_radar_columns(np.array(rows, np.float64))
    if message.__msgtype__ == RADAR_SCAN:
        rows_of_scan = [
            (entry.range, entry.azimuth, entry.elevation, entry.amplitude, entry.doppler_velocity)
            for entry in message.returns
        ]
        values = np.reshape(rows_of_scan, (-1, 5)).T
        columns = dict(zip(("range", "azimuth", "elevation", "rcs", "doppler"), values, strict=True))
    elif message.width * message.height:
        columns = _read_cloud_columns(message)
    else:
        return np.zeros((0, len(RADAR_COLUMNS)))

    if not columns.keys() >= {"x", "y"}:
        if not columns.keys() >= {"range", "azimuth"}:
            raise ValueError("it has neither the fields x and y nor range and azimuth")
        if (np.abs(columns["azimuth"]) > MAX_AZIMUTH).any():
            raise ValueError(f"expected an azimuth in radians, got {np.nanmax(np.abs(columns['azimuth'])):g}")
        elevations = np.nan_to_num(columns.get("elevation", 0))
        ground_ranges = columns["range"] * np.cos(elevations)
        columns["x"] = ground_ranges * np.cos(columns["azimuth"])
        columns["y"] = ground_ranges * np.sin(columns["azimuth"])
        columns["z"] = columns["range"] * np.sin(elevations)
    zeros = np.zeros_like(columns["x"])
    names = ["x", "y", "z", "rcs", *(_select_velocity_columns(columns) or ["doppler"])]
    # Drivers fill a quantity that they do not measure with NaN, which must not discard the return.
    table = [
        columns["x"],
        columns["y"],
        *(np.nan_to_num(columns.get(name, zeros), posinf=0, neginf=0) for name in names[2:]),
    ]
    return select_radar_columns(np.column_stack(table), names)


def _select_velocity_columns(names: Collection[str]) -> list[str]:
    if "vx" in names and "vy" in names:
        return ["vx", "vy"]
    return ["doppler"] if "doppler" in names else []


def _select_fields(fields: Iterable[Any]) -> dict[str, Any]:
    """Return the PointField of each quantity that the cloud has."""
    fields_by_name = {field.name.lower(): field for field in fields}
    matches = {
        quantity: [fields_by_name[name] for name in names if name in fields_by_name]
        for quantity, names in _FIELD_NAMES.items()
    }
    return {quantity: candidates[0] for quantity, candidates in matches.items() if candidates}


def _read_cloud_columns(cloud: Any) -> dict[str, np.ndarray]:
    check_size(cloud.width * cloud.height, MAX_ROW_COUNT, "points")
    columns = {}
    for quantity, field in _select_fields(cloud.fields).items():
        if field.datatype not in _FIELD_TYPES:
            raise ValueError(f"its field {field.name} has the unknown datatype {field.datatype}")
        dtype = (">" if cloud.is_bigendian else "<") + _FIELD_TYPES[field.datatype]
        strides = (cloud.row_step, cloud.point_step)
        values: np.ndarray = np.ndarray((cloud.height, cloud.width), dtype, cloud.data, field.offset, strides)
        columns[quantity] = values.astype(np.float64).ravel()
    return columns
