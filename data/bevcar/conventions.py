"""The conventions of a calibration and of ego poses. A rig states them in its calibration, and tables in settings."""

from collections.abc import Iterator
from itertools import product
from typing import Any, Literal, NamedTuple, Self, get_args

import numpy as np

from segwright.common.config import Config
from segwright.common.pose_conventions import (
    METERS_PER_UNIT,
    CameraAxes,
    LengthUnit,
    PoseConversion,
    QuaternionOrder,
)
from segwright.data.bevcar.lenses import DistortionModel


class SensorPoses(NamedTuple):
    """The stored poses of the N sensors of a vehicle."""

    names: list[str]
    matrices: np.ndarray  # (N, 4, 4), with quaternions parsed as w, x, y, z
    is_camera: np.ndarray  # (N,); the others are radars
    is_quaternion: np.ndarray  # (N,); the others were stored as matrices


class Conventions(Config):
    pose_direction: Literal["sensor_to_vehicle", "vehicle_to_sensor"] = "sensor_to_vehicle"
    """The direction of the sensors' poses. OpenCV's and KITTI's extrinsics are `vehicle_to_sensor`."""
    quaternion_order: QuaternionOrder = "wxyz"
    """The order in the sensors' quaternions. ROS and SciPy use `xyzw`."""
    camera_axes: CameraAxes = "opencv"
    """The cameras' axes. `opengl` is x right, y up, z backward; `flu` is x forward, y left, z up."""
    length_unit: LengthUnit = "m"
    """The unit of the sensors' translations."""
    ego_pose_direction: Literal["vehicle_to_world", "world_to_vehicle"] = "vehicle_to_world"
    """The direction of the vehicle's poses."""
    ego_quaternion_order: QuaternionOrder = "wxyz"
    """The order in the quaternions of the vehicle's poses, and in tables of the boxes."""
    ego_length_unit: LengthUnit = "m"
    """The unit of the vehicle's poses, and in tables of the boxes."""

    distortion_model: DistortionModel = None
    """The lens model of the cameras that state none. `null` means pinhole."""
    check_plausibility: bool = True
    """Whether to refuse poses and intrinsics that suggest another convention."""

    resume_mutable_fields = ("check_plausibility",)

    def convert_sensor_poses(self, sensors: SensorPoses) -> np.ndarray:
        """Return `ego_from_sensor` (N, 4, 4), in meters and with OpenCV's camera axes."""
        poses = np.empty_like(sensors.matrices)
        for is_camera, is_quaternion in product((False, True), repeat=2):
            conversion = PoseConversion(
                invert=self.pose_direction == "vehicle_to_sensor",
                quaternion_shift=1 if is_quaternion and self.quaternion_order == "xyzw" else 0,
                camera_axes=self.camera_axes if is_camera else "opencv",
                meters_per_unit=METERS_PER_UNIT[self.length_unit],
            )
            mask = (sensors.is_camera == is_camera) & (sensors.is_quaternion == is_quaternion)
            poses[mask] = conversion.convert_poses(sensors.matrices[mask])
        return poses

    def convert_ego_poses(self, poses: np.ndarray, *, is_quaternion: bool = True) -> np.ndarray:
        """Return `world_from_ego` (N, 4, 4) in meters, for stored poses whose quaternions were parsed as w, x, y, z."""
        conversion = PoseConversion(
            invert=self.ego_pose_direction == "world_to_vehicle",
            quaternion_shift=1 if is_quaternion and self.ego_quaternion_order == "xyzw" else 0,
            meters_per_unit=METERS_PER_UNIT[self.ego_length_unit],
        )
        return conversion.convert_poses(poses)

    def iterate_alternatives(self, *names: str) -> Iterator[tuple[dict[str, Any], Self]]:
        """Yield each other combination of values for the fields `names`, as the changed values and as a copy."""
        choices = [get_args(Conventions.model_fields[name].annotation) for name in names]
        current_values = self.model_dump(include=set(names))
        for values in product(*choices):
            overrides = {
                name: value for name, value in zip(names, values, strict=True) if value != current_values[name]
            }
            if overrides:
                yield overrides, self.model_copy(update=overrides)


class SettingStyle(NamedTuple):
    """How an error message spells the fields of `Conventions`."""

    template: str
    location: str

    def format_remedy(self, overrides: dict[str, Any]) -> str:
        """Return an imperative clause such as "set `camera_axes: opengl` in the calibration"."""
        assignments = [self.template.format(name=name, value=value) for name, value in overrides.items()]
        return f"set {' and '.join(assignments)}{self.location}"

    def format_override(self) -> str:
        """Return the sentence that ends the message of each plausibility check."""
        return f"If the data is right as it is, {self.format_remedy({'check_plausibility': 'false'})}."


CALIBRATION_STYLE = SettingStyle("`{name}: {value}`", " in the calibration")
TABLE_STYLE = SettingStyle("data.calibration.{name}={value}", "")
