"""The calibration of a custom rig. The ego frame has x forward, y left and z up, with the ground at z = 0."""

from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from segwright.common.config import Config, read_yaml
from segwright.common.errors import UserError, format_suggestion
from segwright.common.geometry import is_rigid_transform
from segwright.data.bevcar.conventions import CALIBRATION_STYLE, Conventions, SensorPoses
from segwright.data.bevcar.lenses import DistortionModel, FisheyeLens, describe_fisheye_evidence
from segwright.data.bevcar.plausibility import check_sensor_poses
from segwright.data.bevcar.poses import pose_to_matrix
from segwright.data.io.value_range import ValueRange

CALIBRATION_FILE_NAMES = ("calibration.yaml", "calibration.yml", "calibration.json")
LABELS_DIRECTORY = "labels"
ALL_RADARS = "radar"  # the sensor name that selects every radar
ALL_CAMERAS = "cameras"
Matrix = list[list[float]]


def _flatten_matrix(value: Any) -> Any:
    """Return the values of a matrix that OpenCV or ROS stores with `rows`, `cols` and `data`, or else `value`."""
    return value["data"] if isinstance(value, dict) and "data" in value else value


def _parse_matrix(value: Any, size: int) -> Any:
    """Convert `size`² values in row-major order to rows. Return any other value unchanged."""
    value = _flatten_matrix(value)
    if isinstance(value, list) and len(value) == size**2 and not isinstance(value[0], list):
        return [value[start : start + size] for start in range(0, len(value), size)]
    return value


def _parse_pose(value: Any) -> Any:
    """Convert a dict with `translation` and `rotation` to matrix rows. Return any other value unchanged."""
    value = _parse_matrix(value, 4)
    if not isinstance(value, dict):
        return value
    shapes = [np.shape(value.get(key, ())) for key in ("translation", "rotation")]
    if shapes != [(3,), (4,)] or len(value) > 2:
        raise ValueError("expected a 4×4 matrix, or translation: [x, y, z] and rotation: [w, x, y, z]")
    pose = np.array([*value["translation"], *value["rotation"]], np.float64)
    norm = np.linalg.norm(pose[3:])
    if not abs(norm - 1) < 0.02:
        raise ValueError(f"expected a unit quaternion as rotation, got one of norm {norm:g}")
    return pose_to_matrix(pose).tolist()


def _check_rigid_transform(rows: Matrix) -> Matrix:
    if [len(row) for row in rows] != [4] * 4 or not is_rigid_transform(np.array(rows)):
        raise ValueError("expected a 4×4 matrix of a rotation and a translation, with 0 0 0 1 as its last row")
    return rows


def _parse_intrinsics(value: Any) -> Any:
    if isinstance(value, list) and len(value) == 4 and not isinstance(value[0], list):
        fx, fy, cx, cy = value
        return [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]
    return _parse_matrix(value, 3)


Pose = Annotated[Matrix, BeforeValidator(_parse_pose), AfterValidator(_check_rigid_transform)]


class RadarCalibration(Config):
    pose: Pose  # from the sensor to the ego frame


class CameraCalibration(Config):
    pose: Pose  # from the sensor to the ego frame
    intrinsics: Annotated[Matrix, BeforeValidator(_parse_intrinsics)]
    size: tuple[PositiveInt, PositiveInt] | None = None  # the width and height that the intrinsics refer to
    distortion: Annotated[tuple[float, ...], BeforeValidator(_flatten_matrix)] = ()  # OpenCV's coefficients
    distortion_model: DistortionModel = None  # default: the calibration's
    field_of_view: Annotated[float, Field(ge=10, lt=360)] | None = None  # of a fisheye's image circle, in degrees
    value_range: ValueRange | None = None  # black and white in image files of more than 8 bits

    @model_validator(mode="after")
    def _check_camera(self) -> Self:
        rows = self.intrinsics
        if [len(row) for row in rows] != [3] * 3 or rows[2] != [0, 0, 1] or min(rows[0][0], rows[1][1]) <= 0:
            raise ValueError("intrinsics must be [fx, fy, cx, cy], or the rows fx 0 cx, 0 fy cy and 0 0 1")
        if len(self.distortion) not in (0, 4, 5, 8, 12, 14):
            raise ValueError(f"expected 4, 5, 8, 12 or 14 OpenCV distortion coefficients, got {len(self.distortion)}")
        return self


class Calibration(Conventions):
    """`parse_calibration` converts the sensors' poses from the stated conventions."""

    cameras: Annotated[dict[str, CameraCalibration], Field(min_length=1, max_length=64)]
    radars: dict[str, RadarCalibration] = {}  # noqa: RUF012 (pydantic copies defaults)
    reference: str | None = None  # the camera whose frame, including its tilt, the grid uses; default: a level frame
    reference_height: float = 1.5  # of the level frame above the ground, in meters; close to nuScenes' front camera
    label_reach: PositiveFloat | None = None  # distance from a mask's center to its edges, in meters

    model_config = Config.model_config | {"coerce_numbers_to_str": True}

    @field_validator("radars", mode="before")
    @classmethod
    def _accept_empty_radars(cls, radars: Any) -> Any:
        return {} if radars in (None, []) else radars

    @model_validator(mode="after")
    def _check_sensor_names(self) -> Self:
        if self.reference is not None and self.reference not in self.cameras:
            message = f"there is no camera {self.reference}. {format_suggestion(self.reference, self.cameras)}"
            raise ValueError(message.rstrip("."))
        for name in (*self.cameras, *self.radars):
            is_ambiguous = name in self.cameras and name in (ALL_RADARS, ALL_CAMERAS, *self.radars)
            is_directory_name = Path(name).name == name and name != ".."
            if name == LABELS_DIRECTORY or is_ambiguous or not is_directory_name:
                raise ValueError(f"{name} cannot be a sensor's name, which is also the name of its directory")
        return self

    @model_validator(mode="after")
    def _check_lenses(self) -> Self:
        for name, camera in self.cameras.items():
            try:
                is_pinhole = self.get_fisheye_lens(name) is None
            except ValueError as error:
                raise ValueError(f"cameras.{name}.distortion: {error}") from None
            if is_pinhole and camera.field_of_view:
                raise ValueError(f"cameras.{name}.field_of_view: applies only with `distortion_model: fisheye`")
            is_ambiguous = len(camera.distortion) == 4 and not (camera.distortion_model or self.distortion_model)
            if is_ambiguous and (cause := describe_fisheye_evidence(np.array(camera.intrinsics), camera.distortion)):
                raise ValueError(
                    f"cameras.{name}: {cause}. Set the camera's `distortion_model: fisheye`, or "
                    "`distortion_model: pinhole` if they are k1, k2, p1, p2"
                )
        return self

    def get_fisheye_lens(self, camera_name: str) -> FisheyeLens | None:
        """Return a camera's lens, or None for a pinhole camera."""
        camera = self.cameras[camera_name]
        if (camera.distortion_model or self.distortion_model) != "fisheye":
            return None
        return FisheyeLens.create(camera.distortion, camera.field_of_view)

    @property
    def ego_from_ref(self) -> np.ndarray:
        """The transform (4, 4) from the grid's frame to the ego frame."""
        if self.reference:
            return np.array(self.cameras[self.reference].pose)
        return np.array([[0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, self.reference_height], [0, 0, 0, 1]], np.float64)

    @property
    def ego_from_cam(self) -> np.ndarray:
        """The camera poses, of shape (camera_count, 4, 4)."""
        return np.array([camera.pose for camera in self.cameras.values()])


def find_calibration_file(directory: Path) -> Path | None:
    """Return the calibration file directly inside `directory`, or None."""
    paths = (directory / name for name in CALIBRATION_FILE_NAMES)
    return next((path for path in paths if path.is_file()), None)


def parse_calibration(values: Any, source: str) -> Calibration:
    """Validate a calibration file's contents, and convert its poses. `source` prefixes a `UserError`'s message."""
    try:
        calibration = Calibration.model_validate(values)
    except ValidationError as validation_error:
        error = validation_error.errors()[-1]  # a misspelled key is reported after the key that it leaves missing
        cause = "no such key" if error["type"] == "extra_forbidden" else error["msg"].removeprefix("Value error, ")
        key = ".".join(map(str, error["loc"]))
        raise UserError(f"{source}: {key}: {cause}." if key else f"{source}: {cause}.") from None

    sensors: dict[str, CameraCalibration | RadarCalibration] = {**calibration.cameras, **calibration.radars}
    entries = [*values["cameras"].values(), *(values.get("radars") or {}).values()]
    stored_poses = SensorPoses(
        names=list(sensors),
        matrices=np.array([sensor.pose for sensor in sensors.values()]),
        is_camera=np.arange(len(sensors)) < len(calibration.cameras),
        is_quaternion=np.array([isinstance(_flatten_matrix(entry["pose"]), dict) for entry in entries]),
    )
    check_sensor_poses(
        stored_poses, calibration, source, CALIBRATION_STYLE, is_origin_on_ground=calibration.reference is None
    )
    for name, pose in zip(stored_poses.names, calibration.convert_sensor_poses(stored_poses), strict=True):
        sensors[name] = sensors[name].model_copy(update={"pose": pose.tolist()})
    cameras = {name: sensors[name] for name in calibration.cameras}
    radars = {name: sensors[name] for name in calibration.radars}
    return calibration.model_copy(update={"cameras": cameras, "radars": radars})


def read_calibration(path: Path) -> Calibration:
    """Read and validate a YAML or JSON calibration file."""
    return parse_calibration(read_yaml(path), str(path))
