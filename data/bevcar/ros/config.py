"""The `bag.*` settings. Each default means that the bag decides."""

from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveFloat

from segwright.common.config import Config

NO_TOPIC = "none"


class BagConfig(Config):
    cameras: tuple[str, ...] = ()
    """The image topics, each as `TOPIC` or `NAME:TOPIC`. By default they are discovered."""
    camera_infos: tuple[str, ...] = ()
    """The `CameraInfo` topic of each of `bag.cameras`, in their order."""
    radars: tuple[str, ...] = ()
    """The radar topics, each as `TOPIC` or `NAME:TOPIC`, or `none`. By default they are discovered."""
    odometry: str | None = None
    """The odometry topic, or `none`. By default it is discovered."""
    boxes: str | None = None
    """The topic of the box labels, or `none`. By default it is discovered."""

    vehicle_frame: str | None = None
    """A frame with x forward, y left and z up. `null` means `base_footprint`, `base_link` or the odometry's child
    frame."""
    vehicle_height: float = 0
    """The height of that frame above the ground, in meters. Set it if `base_link` is at the axle or the IMU."""
    calibration: Path | None = None
    """A rig's calibration file, whose keys replace or complete the bag's."""

    tolerance: float = Field(default=0.05, ge=0, le=10)
    """The maximum seconds between a frame and each of its messages."""
    rate: PositiveFloat | None = None
    """The maximum frames per second. `null` keeps all frames."""
    timestamps: Literal["header", "receive"] = "header"
    """The clock of the messages. `receive` is the recorder's, for sensors whose clocks differ."""
