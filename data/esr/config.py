"""Settings of windows, sequences and augmentation, and the properties that a run infers from its data."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from segwright.common.config import Config
from segwright.data.splits import UNSTORED_SPLIT_SETTINGS, SplitConfig

Probability = Annotated[float, Field(ge=0, le=1)]


class AugmentConfig(Config):
    """Augmentation of training sequences."""

    horizontal: Probability = 0.5
    """The probability of a horizontal flip."""
    vertical: Probability = 0.5
    """The probability of a vertical flip."""
    polarity: Probability = 0.5
    """The probability of swapping the polarities."""
    pause: Probability = 0
    """The probability that a window without events follows a normal one."""
    stay_paused: Probability = 0.9
    """The probability that a pause continues for another window."""
    noise: Annotated[float, Field(ge=0, le=100)] = 0
    """Uniform events that are added to the input only, as a fraction of a window."""
    mix: Annotated[int, Field(ge=0, le=16)] = 0
    """The maximum number of other sequences that are added to each."""
    crop: Annotated[int, Field(ge=8)] | None = None
    """The size of a random crop, in output pixels per axis."""
    on_events: Probability = 0
    """The probability that a crop is placed around a random event, instead of uniformly."""
    stretch: Annotated[float, Field(ge=1, le=100)] = 1
    """The maximum factor by which a sequence's windows are randomly lengthened or shortened."""
    synthetic: Probability = 0
    """The probability of generated noise, hot pixels or moving edges, in the input and in the target."""


class DataConfig(SplitConfig):
    """The `data` settings. Names follow the upstream code where it has the same setting."""

    root: Path | None = None
    """A recording, a list of files or a directory. `--data` sets it."""
    val_root: Path | None = None
    """The validation data. Default: a subset of `data.root`."""
    generated_scenes: NonNegativeInt = 0
    """The number of scenes to simulate if `data.root` is not set."""

    scale: Literal[1, 2, 4, 8, 16] = 2
    """The ratio of the output size to the input size. A model's counts are right only at the scale that it was trained
    for."""
    level: str | None = None
    """The input level of a prepared file, such as `down16`. Default: the finest that has a target level."""
    truth: bool = True
    """False if there is no target level, and therefore no score."""
    mode: Literal["events", "time", "frame"] = "events"
    """Windows by a number of events, by time (in the file's unit; seconds for a plain recording), or between frames."""
    window: PositiveFloat | None = None
    """A fixed window length, in events or in time. Default: from `data.density` and `data.local_density`."""
    overlap: NonNegativeFloat | None = None
    """The overlap of two windows, in the unit of `data.window`. Default: half a window."""
    density: PositiveFloat = 0.1
    """Without `data.window`, the events of a window per pixel of the input sensor."""
    local_density: PositiveFloat | None = None
    """Shortens the windows of `data.density` up to 16 times, until they have this many events per pixel in the 8×8 tile
    of their median event. `null` keeps their length constant."""
    fallback_density: PositiveFloat | None = None
    """For BMCNet: the output fades to bicubic interpolation as the events per input pixel in a 3×3 region approach this
    value, and is the interpolation far from any event. In `evaluate` and `predict`, `data.window` resets it to `null`,
    which gives the network's own output."""
    most_windows: PositiveInt | None = None
    """The maximum number of windows per file."""
    length: PositiveInt = 9
    """The windows in a training sequence."""
    step: PositiveInt | None = None
    """The windows between the starts of two sequences. Default: `data.length`."""
    augment: AugmentConfig = AugmentConfig()

    bicubic_gain: float | None = None
    """The factor of `scaled_bicubic_mse`. Training fits it, and the weights store it."""
    held_out: tuple[str, ...] = ()
    """The validation files that weights of release 0.1.0 store."""
    held_out_end: str | None = None
    """The divided recording that weights of release 0.1.0 store."""

    resume_mutable_fields = ("root", "val_root")

    @model_validator(mode="after")
    def _check_window(self) -> Self:
        if self.window is None and (self.mode == "time" or self.overlap):
            raise ValueError("data.mode=time and data.overlap need data.window")
        if self.window and (self.overlap or 0) >= self.window and self.mode != "frame":
            raise ValueError(f"data.overlap={self.overlap:g} must be less than data.window={self.window:g}")
        if self.mode == "events" and any(value % 1 for value in (self.window or 0, self.overlap or 0)):
            raise ValueError("data.window and data.overlap must be integer event counts, unless data.mode=time")
        return self

    def compute_window_and_hop(self, sensor_size: tuple[int, int]) -> tuple[float, float]:
        """Return the length of a window and the distance between two starts, in the unit of `window`.

        With `get_max_hop_density`, these are upper limits.
        """
        window = self.window or 2 * max(round(self.density * sensor_size[0] * sensor_size[1] / 2), 1)
        default_overlap = window / 2 if self.mode == "time" else window // 2
        return window, window - (default_overlap if self.overlap is None else self.overlap)

    def get_max_hop_density(self) -> float | None:
        """Return the local density at which a hop ends early, or None if all hops have the same length."""
        if self.local_density is None or self.window or self.mode != "events":
            return None
        return self.local_density if self.overlap == 0 else self.local_density / 2


@dataclass(frozen=True)
class InferredProperties:
    """What a training run infers from its data.

    Attributes:
        bicubic_gain: The factor that minimizes the MSE of the bicubic baseline on the training data.
        density: Events per input pixel in the training windows, if `data.window` determined them.
    """

    bicubic_gain: float | None = None
    density: float | None = None

    @classmethod
    def from_config(cls, config: DataConfig) -> Self:
        """Return the properties in a `config` that was restored from a weights file."""
        return cls(config.bicubic_gain)


def serialize_preprocessing(config: DataConfig, properties: InferredProperties) -> dict[str, Any]:
    """Return the `data` values that a weights file stores, so that evaluation and prediction can repeat them."""
    values = config.model_dump(
        mode="json",
        exclude={"root", "val_root", "generated_scenes", "most_windows", "augment", *UNSTORED_SPLIT_SETTINGS},
    )
    return values | {
        "density": float(properties.density or config.density),
        "bicubic_gain": properties.bicubic_gain,
    }
