"""The `data.*` settings of a directory of images and masks."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator

from segwright.common.config import flatten_dict
from segwright.data.io.value_range import ValueRange
from segwright.data.splits.config import SplitConfig, ValidationFraction

MAX_CLASSES = 10_000
MAX_IMAGE_LENGTH = 4096
MASK_VALUE_COUNT = 2**16
VALUE_RANGE_SETTING = "data.value_range"
_HEX_COLOR_PATTERN = "^#[0-9a-fA-F]{6}$"

MaskValue = Annotated[int, Field(ge=0, lt=MASK_VALUE_COUNT)]
ClassId = Annotated[int, Field(ge=0, lt=MAX_CLASSES)]
MaskValueTarget = ClassId | Literal["ignore", "from_name"]
UnitInterval = Annotated[float, Field(ge=0, le=1)]
ImageLength = Annotated[int, Field(ge=32, le=MAX_IMAGE_LENGTH)]
ScaleFactor = Annotated[float, Field(ge=0.1, le=10)]
HexColor = Annotated[str, Field(pattern=_HEX_COLOR_PATTERN)]


class DataConfig(SplitConfig):
    """What the user configured. `DatasetInfo` holds what is inferred from the files."""

    root: Path | None = None
    """The dataset's directory, which `--data` sets."""
    generated_images: NonNegativeInt = 0
    """Without `--data`, the number of images to generate in the run directory."""
    images: str = "images"
    """The directory of the images, which may contain `{split}`. The layouts of public datasets do not use it."""
    masks: str = "masks"
    """The directory of the masks, which may contain `{split}`, or a COCO file."""
    image_suffix: str = ""
    """The end of the images' file names, with or without the extension."""
    mask_suffix: str = ""
    """The end of the masks' file names, with or without the extension."""
    train_split: str = "train"
    """The split to train on: a directory name, or the path of a list file."""
    val_split: str | None = None
    """The split to validate on. `null` means `validation` or `val` if it exists, or else a part of the training
    split."""
    val_share: ValidationFraction = 0.1
    """Without a validation split, the fraction of the training images that is held out."""
    held_out: tuple[str, ...] = ()
    """The images that a run of release 0.1.0 held out. Only such weights set it."""

    subset: Literal[50, 300, 919] | None = None
    """The subset of ImageNet-S. `null` detects it from the directory names."""
    classes: tuple[str, ...] = ()
    """The class names by id. An empty list means those of the subset or the class file, or else the mask ids."""
    class_file: Path | None = None
    """A class list or a color table, relative to the dataset's directory. `null` finds it by its name."""
    label_map: dict[str, str] = {}  # noqa: RUF012
    """For a label of the dataset, or `*` for all others, a class name or `ignore`."""
    label_offset: Annotated[int, Field(gt=-MASK_VALUE_COUNT, le=0)] = 0
    """A negative number that is added to mask values. Results below 0 are ignored."""
    max_unknown_colors: UnitInterval = 0
    """The fraction of a color mask that may be outside its table, and is ignored. CamVid allows 0.001."""
    values: dict[MaskValue, MaskValueTarget] = {}  # noqa: RUF012
    """For a mask value, a class id, `ignore`, or `from_name`: the class that is the file's name without its number."""
    check_palettes: bool = True
    """Whether a palette index must have the same color in every mask."""
    ignore: MaskValue | Literal["auto"] | None = "auto"
    """A mask value to ignore. `auto` ignores 255, 1000 and 65,535 unless they are classes."""
    exif: bool | None = None
    """Whether to apply the EXIF orientation. `null` means true, except in the layout of ImageNet-S."""
    value_range: ValueRange | None = None
    """The values of black and white in images of more than 8 bits. `null` means all 16 bits."""

    short_side: ImageLength | None = 256
    """The short side to which an image is resized for the model. `null` keeps the image's own resolution."""
    min_scale: Annotated[float, Field(ge=0, le=2)] = 0
    """The lowest factor of that resize. For a large image, it overrides `short_side`."""
    window: ImageLength | None = None
    """The maximum length of a window in input pixels. A longer input is split. `null` means 448 with `short_side=null`,
    and otherwise no limit."""
    window_overlap: Annotated[float, Field(ge=0, le=0.9)] = 0.25
    """The minimum overlap of windows, as a fraction of their length."""
    vote_flip: bool = False
    """Whether the mirror image is predicted too, and the probabilities are averaged."""
    vote_scales: Annotated[tuple[ScaleFactor, ...], Field(min_length=1)] = (1.0,)
    """The factors on the input size whose probabilities are averaged."""
    max_res: NonNegativeInt = 1000
    """Above this number squared of pixels, labels are computed at this long side and then enlarged. It has no effect if
    it is 0, with `short_side=null` or with a `min_scale`."""

    palette: dict[str, str] | Path = {}  # noqa: RUF012
    """The colors of masks, overlays and the report: `"#rrggbb"` or `[r, g, b]` by class name or id, or the path of a
    color table."""
    class_colors: tuple[HexColor | None, ...] = ()
    """The colors of the training data, by class id. Only weights set it."""

    auto_size: bool = False
    """Whether a new run infers its resolution and its length from the data."""
    cache_gb: NonNegativeFloat = 0
    """The disk space for the features of a frozen backbone. 0 disables the cache."""
    max_windows: PositiveInt | None = None
    """With the feature cache, the size of a random subset of the images or windows to train on. `null` means all."""

    crop_size: ImageLength = 224
    """The height and width of a training crop."""
    scale_range: tuple[ScaleFactor, ScaleFactor] | None = None
    """Instead of `min_area`, crop the model input after a resize by a random factor from this range."""
    class_crops: UnitInterval = 0
    """The probability that a crop is placed on a random class of its image. Crops by `min_area` ignore it."""
    min_area: Annotated[float, Field(gt=0, le=1)] = 0.14
    """The minimum area of a crop, as a fraction of the image's."""
    flip: UnitInterval = 0.5
    """The probability of a horizontal flip."""
    jitter: UnitInterval = 0.8
    """The amplitude of the jitter of brightness, contrast and saturation. Hue gets a quarter of it."""
    grey: UnitInterval = 0.2
    """The probability of a conversion to grayscale."""
    blur: UnitInterval = 0.5
    """The probability of a Gaussian blur."""

    resume_mutable_fields = ("root", "class_file", "max_unknown_colors", "check_palettes", "palette", "class_colors")

    @field_validator("classes", mode="before")
    @classmethod
    def _convert_integer_names(cls, names: Any) -> Any:
        """YAML parses a class name such as `7` as an integer."""
        if not isinstance(names, list):
            return names
        return [str(name) if type(name) is int else name for name in names]

    @field_validator("label_map", mode="before")
    @classmethod
    def _join_dotted_labels(cls, label_map: Any) -> Any:
        """Overrides split a label such as `vehicle.car` into nested keys."""
        if not isinstance(label_map, dict):
            return label_map
        return {label: str(target) for label, target in flatten_dict(label_map).items()}

    @field_validator("vote_scales", mode="before")
    @classmethod
    def _wrap_single_scale(cls, scales: Any) -> Any:
        return [scales] if isinstance(scales, float) else scales

    @field_validator("palette", mode="before")
    @classmethod
    def _convert_colors(cls, palette: Any) -> Any:
        """Return a mapping with "#rrggbb" values. A list gives the colors by class id."""
        if isinstance(palette, list | tuple):
            palette = dict(enumerate(palette))
        if not isinstance(palette, dict):
            return palette or {}
        return {name: _format_hex_color(name, color) for name, color in flatten_dict(palette).items()}

    def should_apply_exif(self, is_benchmark: bool) -> bool:
        """Return whether images and masks are rotated by their EXIF orientation.

        ImageNet-S masks are aligned with the stored pixels. Other masks are aligned with what an image viewer shows.
        """
        return not is_benchmark if self.exif is None else self.exif


def _format_hex_color(class_name: str, color: object) -> str:
    if isinstance(color, str) and re.match(_HEX_COLOR_PATTERN, color):
        return color.lower()
    channels = color if isinstance(color, list | tuple) else ()
    if len(channels) == 3 and all(isinstance(channel, int) and 0 <= channel <= 255 for channel in channels):
        return f"#{bytes(channels).hex()}"
    raise ValueError(f'expected [red, green, blue] from 0 to 255 or a quoted "#rrggbb" for {class_name}, got {color!r}')
