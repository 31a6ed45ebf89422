"""The `data.*` settings: how RGB-D sequences are read, split, and cropped into training samples."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from segwright.common.pose_conventions import CameraAxes, PoseConversion, QuaternionOrder
from segwright.data.io.value_range import ValueRange
from segwright.data.splits import SplitConfig

# How frames are read. A dataset's `prepare.yaml` gives these to every command.
FRAME_FORMAT_FIELDS = (
    *("up", "depth_unit", "intrinsics", "max_depth", "value_range"),
    *("pose_direction", "camera_axes", "quaternion_order", "pose_unit", "check_plausibility"),
)
_PREPARATION_FIELDS = {*FRAME_FORMAT_FIELDS, "stride", "frames", "crop", "samples", "seed"} - {"check_plausibility"}


class DataConfig(SplitConfig):
    root: Path | None = None
    """The dataset directory, which `--data` sets."""
    train_split: str = "train"
    """The split to train on."""
    val_split: str = "val"
    """The split to validate on."""
    held_out: tuple[str, ...] = ()
    """Only weights of release 0.1.0 set it: the floors that they held out."""
    trained_on: tuple[str, ...] = ()
    """Only weights of release 0.1.0 set it: their training floors."""
    generated_rooms: NonNegativeInt = 0
    """Without `data.root`, the number of synthetic rooms to generate."""

    up: Literal["x", "y", "z", "-x", "-y", "-z"] | None = None
    """The up axis of the poses' world frame, for directories. Default: the layout's."""
    depth_unit: PositiveFloat | None = None
    """Meters per stored depth unit. Default: the layout's."""
    intrinsics: tuple[PositiveFloat, ...] = ()
    """fx, fy, cx, cy of the depth images. Default: `camera-intrinsics.txt`."""
    max_depth: PositiveFloat = 20
    """In directories, depth beyond this many meters is discarded."""
    value_range: ValueRange | None = None
    """Black and white in color images of more than 8 bits, such as `[0, 4095]`. Default: all 16 bits."""
    stride: PositiveInt = 1
    """Use every n-th frame."""
    pose_direction: Literal["camera_to_world", "world_to_camera"] = "camera_to_world"
    """COLMAP's and Open3D's extrinsics are `world_to_camera`."""
    camera_axes: CameraAxes | None = None
    """The camera frame of the poses. Default: `opengl` in a Habitat file, and otherwise `opencv`."""
    quaternion_order: QuaternionOrder = "xyzw"
    """The order of a quaternion's components, in TUM's layout and in a Habitat file."""
    pose_unit: PositiveFloat = 1
    """Meters per unit of the poses' translations."""
    check_plausibility: bool = True
    """Refuse poses, depth and intrinsics that seem to be in another convention or unit."""

    frames: Annotated[int, Field(ge=1, le=1000)] = 20
    """The number of frames in a training sample."""
    crop: Annotated[int, Field(ge=8, le=4000)] = 250
    """The edge length of a training sample, in cells."""
    samples: PositiveInt = 50
    """The maximum number of training samples per floor."""
    seed: NonNegativeInt = 0
    """The seed that selects the samples' first frames."""

    resume_mutable_fields = (
        "root",
        "check_plausibility",
    )

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if len(self.intrinsics) not in (0, 4):
            raise ValueError(f"data.intrinsics takes four numbers (fx,fy,cx,cy), got {len(self.intrinsics)}")
        if self.train_split == self.val_split:
            raise ValueError(f"data.train_split and data.val_split must differ, but both are {self.val_split}")
        return self

    def create_pose_conversion(self, default_axes: CameraAxes = "opencv", *, has_quaternions: bool) -> PoseConversion:
        """Return the conversion of stored poses. If they were quaternions, those were parsed as x, y, z, w."""
        return PoseConversion(
            invert=self.pose_direction == "world_to_camera",
            quaternion_shift=-1 if has_quaternions and self.quaternion_order == "wxyz" else 0,
            camera_axes=self.camera_axes or default_axes,
            meters_per_unit=self.pose_unit,
        )

    def get_preparation_settings(self) -> dict[str, Any]:
        """Return the settings that a prepared dataset fixes, as JSON values."""
        return self.model_dump(mode="json", include=_PREPARATION_FIELDS)
