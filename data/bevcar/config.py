"""The `data.*` settings of BEVCar. The defaults are the published values."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeInt

from segwright.data.bevcar.boxes import VEHICLE_CLASS
from segwright.data.bevcar.conventions import Conventions
from segwright.data.splits import SplitConfig

ImageDimension = Annotated[int, Field(gt=0, le=8192)]
DropProbability = Annotated[float, Field(ge=0, lt=1)]


def _split_patterns(value: Any) -> Any:
    return [pattern.strip() for pattern in value.split(",")] if isinstance(value, str) else value


CategoryPatterns = Annotated[tuple[str, ...], BeforeValidator(_split_patterns)]


class DataConfig(SplitConfig):
    root: Path | None = None
    """The data set's directory, which `--data` sets."""
    version: str | None = None
    """`trainval`, `mini`, `test`, or the name of a table directory. `null` means the first version that has the
    split."""
    train_split: str = "train"
    """The split to train on."""
    val_split: str = "val"
    """The split to validate on."""
    held_out: tuple[str, ...] = ()
    """The scenes that a run of release 0.1.0 held out. Only such weights set it."""
    only_complete: bool = False
    """Whether to skip samples with a missing file, as after a partial download."""
    generated_scenes: NonNegativeInt = 0
    """Without `--data`, the number of scenes to generate in the run directory."""
    categories: dict[str, CategoryPatterns] = {}  # noqa: RUF012
    """For each class, the categories of its boxes. `*` is a wildcard."""
    cameras: tuple[str, ...] = ()
    """For tables, the cameras to use. An empty list means all."""
    calibration: Conventions = Conventions()

    image_size: tuple[ImageDimension, ImageDimension] = (448, 896)
    """The height and width of the network's images: multiples of 224 for DINOv2 and of 16 for a ResNet, up to 8,192."""
    sweeps: int = Field(default=5, ge=1, le=100)
    """The files of each radar that are merged."""
    radar_filter: bool = False
    """Whether to keep only the returns that the radar flags as valid and unambiguous."""

    random_crop: bool = True
    """Whether training zooms and crops each image."""
    random_reference: bool = True
    """Whether training rotates the grid to face a random camera."""
    drop_camera: DropProbability = 0
    """The probability that a camera fails in a training sample."""
    drop_radar: DropProbability = 0
    """The probability that the radar fails in a training sample."""

    resume_mutable_fields = ("root", "version", "only_complete")  # the resume check compares the sample list instead

    def get_preprocessing(self, box_classes: Sequence[str] = ()) -> dict[str, object]:
        """Return the settings that are stored in a checkpoint because inference must repeat them.

        `box_classes` are added to `categories`, so that data without a box of one is not expected to have its masks.
        """
        values = self.model_dump(mode="json", include={"image_size", "sweeps", "radar_filter", "categories"})
        for name in box_classes:
            if name != VEHICLE_CLASS and "." not in name:  # a dot would split the setting's name
                values["categories"].setdefault(name, [name])
        if not values["categories"]:
            del values["categories"]
        return values
