"""Point cloud data settings, and the facts inferred from a dataset. Lengths are in the unit `data.unit`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from segwright.common.config import Config, flatten_dict
from segwright.common.errors import UserError
from segwright.data.minkowski.coordinates import LinearUnit
from segwright.data.minkowski.fields import AUTO, FieldScaling
from segwright.data.minkowski.geometry import count_geometry_channels
from segwright.data.splits import UNSTORED_SPLIT_SETTINGS, SplitConfig

MAX_CLASSES = 255
DEFAULT_FIELD_LIMIT = 100
Probability = Annotated[float, Field(ge=0, le=1)]
PerAxis = tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat]
FeatureName = Literal["colour", "ones", "position", "xyz", "normal"]
_FEATURE_CHANNELS = {"colour": 3, "ones": 1, "position": 3, "xyz": 3, "normal": 3}

_POINT_AUGMENTATIONS = ("rotation_probability", "jitter", "sphere_voxels", "sphere_fraction", "mix")


class AugmentationConfig(Config):
    """The `data.augment.*` settings."""

    elastic: tuple[tuple[PositiveFloat, NonNegativeFloat], ...] = ()
    """The cell size and the magnitude of each pass of elastic distortion."""
    crop: PositiveFloat | None = None
    """The half extent of a cube to which a sample is cropped."""
    crop_shift: PerAxis = (0, 0, 0)
    """The maximum offset of that cube's center, as fractions of the cloud's extent."""
    most_points: PositiveInt | None = None
    """Crop a larger cloud to a square of this many points around a random labeled point."""
    least_share: Annotated[float, Field(gt=0, le=1)] = 1
    """The smallest fraction of that count, or of a smaller cloud's, that a crop has. Random sizes reduce
    overfitting."""
    turn: NonNegativeFloat = 180
    """The maximum rotation about the up axis, in degrees."""
    tilt: NonNegativeFloat = 0
    """The maximum rotation about each other axis, in degrees."""
    scale: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """The maximum change of size, as a fraction."""
    dropout: Probability = 0.2
    """The probability of dropping 20 % of the voxels, or with `data.sampling=point` of the points."""
    flip: Probability = 0.95
    """The probability of mirroring. Each axis except the up axis is then mirrored with probability 0.5."""
    contrast: Probability = 0.2
    """The probability of stretching the colors toward their full range."""
    colour_shift: NonNegativeFloat = 0.1
    """The maximum offset of each color channel, as a fraction of 255."""
    colour_noise: NonNegativeFloat = 0.05
    """The standard deviation of the noise on each color value, as a fraction of 255."""
    no_colour: Probability = 0
    """The probability that a sample has no colors, so that the model also works without them."""
    shift: NonNegativeInt = 100
    """The maximum translation of a batch in voxels, which varies its alignment with the strided grids."""
    random_frames: bool = False
    """In 4D, whether the frame count is random."""
    random_gaps: bool = False
    """In 4D, whether the gaps between frames are random."""
    voxel_limit: PositiveInt | None = None
    """The maximum voxel count of a micro-batch. The samples beyond it are dropped, but never the first."""

    feature_noise: NonNegativeFloat = 0.7
    """For `point_mlp`, the noise on each field and geometric feature, in its standard deviations. The finest scales get
    less."""

    rotation_probability: Probability = 1
    """With `data.sampling=point`, the probability of each of the three rotations."""
    jitter: NonNegativeFloat = 0
    """With `data.sampling=point`, the standard deviation of the noise on each coordinate."""
    sphere_voxels: PositiveInt | None = None
    """With `data.sampling=point`, crop a sample to this many voxels, the nearest to a random one."""
    sphere_fraction: Annotated[float, Field(gt=0, le=1)] = 1
    """With `data.sampling=point`, first crop it likewise to this fraction of its voxels."""
    mix: Probability = 0
    """With `data.sampling=point`, the probability that the samples of a micro-batch are merged in pairs (Mix3D)."""


class DataConfig(SplitConfig):
    """The `data.*` settings. `DatasetInfo` holds the effective `classes`, `features`, `voxel` and `unit`."""

    root: Path | None = None
    """A labeled point cloud, or a directory of them. `--data` sets it."""
    generated_rooms: NonNegativeInt = 0
    """Without `data.root`, the number of rooms to generate in the run directory."""
    train_split: str = "train"
    """The split to train on."""
    val_split: str | None = None
    """The split to validate on. The default is `val` if it exists, and otherwise a part of the training split."""
    held_out: tuple[str, ...] = ()
    """The validation files of weights from release 0.1.0. New runs do not set it."""
    held_out_strip: bool = False
    """Whether weights from release 0.1.0 were validated on a strip of one file. New runs do not set it."""

    label_field: str | None = None
    """The field with the labels. The default is `label`, `class` or `classification`, whichever a file has."""
    columns: tuple[str, ...] = ()
    """The column names of a table without a header, or the float32 fields of a `.bin` file."""
    classes: dict[int, str] = {}  # noqa: RUF012
    """The name of each label. Labels with one name form one class, and other labels are ignored. The default is all
    labels that occur."""
    class_file: Literal["auto"] | Path | None = None
    """A class list that gives the default of `data.classes`. `auto` is `classes.txt` in the data directory, if it
    exists."""
    class_order: tuple[str, ...] = ()
    """The class names in the order of the model's outputs. By default they are ordered by label."""
    ignore: tuple[int, ...] = (255,)
    """The labels that are not inferred as classes. Negative labels never are."""
    colour_bits: Annotated[int, Field(ge=9, le=16)] | None = None
    """The bit depth of color values that exceed 8 bits. It is not stored in the weights."""

    unit: Literal["auto"] | LinearUnit | None = None
    """The unit to which inputs are converted: `m`, `cm`, `mm`, `ft`, `us-ft`, or a length in meters. In training,
    `auto` selects one of the files' units, and `null` requires that they have the same."""
    input_unit: LinearUnit | None = None
    """The unit of inputs that state none. The default is `data.unit`."""
    check_coordinates: bool = True
    """Refuse longitude and latitude, an evidently different unit, and too coarse a storage type."""

    voxel: PositiveFloat | None = None
    """The voxel size, which also sets the scales of `data.geometry`. The default is twice the median distance between
    neighboring points."""
    up: Literal["x", "y", "z"] = "z"
    """The vertical axis."""
    features: tuple[FeatureName, ...] = ()
    """The basic inputs. The default is `ones`, and `colour` if every file has colors."""
    fields: tuple[str, ...] = ()
    """Numeric fields that are inputs too. The entry `auto` selects intensity, returns and near infrared where every
    file has them."""
    field_scaling: dict[str, tuple[float, PositiveFloat]] = {}  # noqa: RUF012
    """For each of `data.fields`, an offset and a scale: the input is (value - offset) / scale. The default is the
    field's mean and standard deviation, without its outliers."""
    field_limit: PositiveFloat = DEFAULT_FIELD_LIMIT
    """The magnitude to which each scaled field is clipped. A run that infers `data.field_scaling` sets it to 8."""
    check_fields: bool = True
    """Refuse a cloud whose intensity, returns or near infrared are all 0, or have another range than in training."""
    geometry: bool = False
    """Add inputs that describe each point's neighborhood and its height above the local ground, at several scales."""
    train_points: Annotated[int, Field(ge=1000, le=100_000_000)] = 600_000
    """For `point_mlp`, the number of training points whose features are computed and kept, at about 250 bytes each."""
    normalise_colour: bool = True
    """Whether colors are scaled to `data.colour_range`, instead of 0 to 255."""
    colour_range: tuple[float, float] = (-0.5, 0.5)
    """The values of the feature `colour` for black and for white."""
    thin: PositiveFloat | None = None
    """Before voxelization, keep one point in each cell of this size."""
    eval_crop: PositiveFloat | None = None
    """Score only a cube of this half extent."""
    frames: Annotated[int, Field(ge=1, le=64)] = 3
    """The number of frames in a 4D sample."""
    gap: PositiveInt = 30
    """The distance between the frames of a 4D sample, in files."""

    sampling: Literal["voxel", "point"] = "voxel"
    """`point` represents each voxel by one of its points, with that point's position, normal and label, as Point
    Transformer V3 expects. `voxel` is the Minkowski networks' preprocessing."""
    centre: bool = True
    """With `data.sampling=point`, whether a cloud is centered in the ground plane, with its lowest point at 0.
    Otherwise it must be in the sensor's frame."""
    xyz_per_voxel: PositiveFloat = 0.02
    """The length of one voxel in the feature `xyz`. Coordinates are scaled by this value over `data.voxel`."""
    normals: Literal["auto", "read", "estimate", "zero"] = "auto"
    """The source of the feature `normal`. `auto` and `read` use a file's normals or its mesh; without either, `auto`
    estimates them and `read` gives zeros. `estimate` and `zero` ignore the file's."""
    tile: Annotated[int, Field(ge=1000)] | None = None
    """With `data.sampling=point`, a lower limit than `eval.tile` on the voxels of one pass, which the weights store."""

    augment: AugmentationConfig = AugmentationConfig()

    resume_mutable_fields = ("root", "check_coordinates", "check_fields", "colour_bits")

    @field_validator("classes", mode="before")
    @classmethod
    def _enumerate_class_names(cls, classes: Any) -> Any:
        if isinstance(classes, str):
            classes = [name.strip() for name in classes.split(",")]
        return dict(enumerate(classes)) if isinstance(classes, list) else classes

    @field_validator("classes")
    @classmethod
    def _check_classes(cls, classes: dict[int, str]) -> dict[int, str]:
        if len(set(classes.values())) > MAX_CLASSES or any(abs(label) >= 2**31 for label in classes):
            raise ValueError(f"expected at most {MAX_CLASSES} classes, with labels in the int32 range")
        return dict(sorted(classes.items()))

    @field_validator("fields")
    @classmethod
    def _lowercase_fields(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name.lower() for name in names))

    @field_validator("field_scaling", mode="before")
    @classmethod
    def _restore_field_names(cls, scaling: Any) -> Any:
        if not isinstance(scaling, Mapping):
            return scaling or {}
        return {name.lower(): pair for name, pair in flatten_dict(scaling).items()}  # overrides split names at dots

    @model_validator(mode="after")
    def _check_class_order(self) -> Self:
        if self.class_order and sorted(self.class_order) != sorted(set(self.classes.values())):
            raise ValueError("data.class_order must list each name of data.classes once, or be null")
        return self

    def check_sampling(self) -> None:
        """Raise `UserError` if a setting needs another `sampling`. Training may infer that after validation."""
        if self.sampling == "point":
            if "position" in self.features or self.augment.crop:
                raise UserError("The feature position and data.augment.crop need data.sampling=voxel.")
            return
        settings = [f"the feature {name}" for name in self.features if name in ("xyz", "normal")]
        changed_augmentations = self.augment.model_dump(exclude_defaults=True)
        settings += [f"data.augment.{name}" for name in _POINT_AUGMENTATIONS if name in changed_augmentations]
        settings += ["data.tile"] if self.tile else []
        if settings:
            raise UserError(f"data.sampling=voxel: {settings[0]} needs data.sampling=point.")

    @property
    def explicit_unit(self) -> LinearUnit | None:
        return None if self.unit == "auto" else self.unit

    @property
    def named_fields(self) -> tuple[str, ...]:
        return tuple(name for name in self.fields if name != AUTO)

    @property
    def has_resolved_fields(self) -> bool:
        """Whether `fields` and `field_scaling` leave nothing to infer."""
        return AUTO not in self.fields and all(name in self.field_scaling for name in self.fields)

    @property
    def up_axis(self) -> int:
        return "xyz".index(self.up)


@dataclass(frozen=True)
class DatasetInfo:
    """The properties of a dataset that a model depends on. Each is either configured or inferred from the files."""

    classes: Mapping[int, str]  # label → class name, sorted by label
    features: tuple[FeatureName, ...]
    voxel_size: float
    unit: LinearUnit | None = None  # of `voxel_size`; None if it is unknown
    columns: tuple[str, ...] = ()  # if not empty, the columns that the training files' layout implied
    class_order: tuple[str, ...] = ()  # see `DataConfig`
    fields: FieldScaling = field(default_factory=dict)
    geometry: bool = False
    field_limit: float = DEFAULT_FIELD_LIMIT

    @classmethod
    def from_config(cls, config: DataConfig) -> Self:
        """Return the values of a `config` that leaves nothing to infer, such as a checkpoint's or a benchmark's."""
        assert config.voxel, "config.voxel must be set"
        return cls(
            classes=config.classes,
            features=config.features,
            voxel_size=config.voxel,
            unit=config.explicit_unit,
            class_order=config.class_order,
            fields={name: config.field_scaling.get(name, (0, 1)) for name in config.named_fields},
            geometry=config.geometry,
            field_limit=config.field_limit,
        )

    @property
    def class_names(self) -> list[str]:
        return get_class_names(self.classes, self.class_order)

    @property
    def class_labels(self) -> list[int]:
        """The label that predictions use for each model output: the lowest label of that class."""
        lowest_labels: dict[str, int] = {}
        for label, class_name in self.classes.items():
            lowest_labels.setdefault(class_name, label)
        return [lowest_labels[class_name] for class_name in self.class_names]

    @property
    def in_channels(self) -> int:
        return sum(_FEATURE_CHANNELS[feature] for feature in self.features) + self.point_channels

    @property
    def point_channels(self) -> int:
        """The number of channels from `PointFeatures`, which follow those of `features`."""
        if not self.geometry:
            return len(self.fields)
        return self.attribute_count + count_geometry_channels(self.attribute_count)

    @property
    def attribute_count(self) -> int:
        """The values that `geometry` averages over neighborhoods: the fields, and whether a later return follows."""
        return len(self.fields) + (1 if self.has_returns else 0)

    @property
    def has_returns(self) -> bool:
        return {"return_number", "number_of_returns"} <= self.fields.keys()

    def describe_inputs(self) -> str:
        """Return the names of all inputs as text."""
        names: list[str] = [*self.features, *self.fields, *(["local geometry"] if self.geometry else [])]
        return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else "".join(names)

    def describe_voxel_size(self) -> str:
        """Return the voxel size as text, with its unit if that is known."""
        if self.unit is None:
            return f"{self.voxel_size:g}"
        return (
            f"{self.voxel_size:g} {self.unit}"
            if isinstance(self.unit, str)
            else f"{self.voxel_size:g} × {self.unit:g} m"
        )

    @property
    def uses_color(self) -> bool:
        return "colour" in self.features


def get_class_names(classes: Mapping[int, str], class_order: Sequence[str] = ()) -> list[str]:
    """Return the class names in the order of the model's outputs. Labels with the same name form one class."""
    return list(class_order or dict.fromkeys(classes.values()))


def serialize_preprocessing(config: DataConfig, info: DatasetInfo) -> dict[str, Any]:
    """Return the `data.*` values that a checkpoint stores, so that inference repeats the preprocessing of training."""
    # The overrides of guards are not stored, so that the guards apply to every later input.
    excluded_fields = {"generated_rooms", "class_file", "train_points", "augment"}
    excluded_fields |= {*config.resume_mutable_fields, *UNSTORED_SPLIT_SETTINGS}
    return config.model_dump(mode="json", exclude=excluded_fields) | {
        "classes": {str(label): class_name for label, class_name in info.classes.items()},
        "voxel": info.voxel_size,
        "unit": info.unit,
        "columns": list(config.columns or info.columns),
        "features": list(info.features),
        "fields": list(info.fields),
        "field_scaling": {name: list(pair) for name, pair in info.fields.items()},
    }
