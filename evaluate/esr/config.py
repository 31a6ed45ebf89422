"""Settings of ESR's predictor and commands."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import NonNegativeInt, PositiveInt

from segwright.common.config import Config, flatten_dict
from segwright.common.loader import EvalConfig
from segwright.data.esr.config import DataConfig
from segwright.data.esr.streams import StreamConfig
from segwright.models.esr.config import ESRModelConfig

ScoreName = Literal["l1", "mse", "psnr", "ssim", "lpips", "chamfer"]
ColorStyle = Literal["green", "blue", "green_on_white", "blue_on_white"]


class OutputConfig(Config):
    """The `output.*` settings: how predicted counts become events."""

    format: Literal["h5", "aedat4", "raw", "dat"] = "h5"
    """File format of the output events. `h5` has the layout of event_utils. `raw` allows 2,048 pixels per axis and 280
    minutes, and `dat` 70 minutes."""
    rounding: Literal["random", "nearest"] = "random"
    """`random` subtracts the constant that limits each polarity to scale² times its input events, and rounds
    stochastically. `nearest` drops every pixel with a count below 0.5."""
    times: Literal["random", "linear"] = "random"
    """Times of the output events between a window's first and last input event. `linear` is the authors' rule, which
    puts a pixel's single event at the start."""
    seed: NonNegativeInt = 0
    """Seed of the random rounding and times."""


class ESREvalConfig(EvalConfig):
    """The `eval.*` settings."""

    protocol: Literal["files", "sequences"] = "files"
    """`files` resets the model once per file, and averages over files. `sequences` is the authors' validation: a reset
    for each sequence, and their loss."""
    scores: tuple[ScoreName, ...] = ("l1", "mse", "psnr", "ssim", "lpips", "chamfer")
    """The scores of the protocol `files`. MSE is always computed."""
    length: PositiveInt | None = None
    """Score a step only if this many windows start with it, like the authors' `--seql`. By default every step is
    scored."""
    step: PositiveInt = 1
    """Windows between two scored steps."""
    lpips_weights: tuple[Path, ...] = ()
    """The files of AlexNet and of LPIPS's linear layers, in place of their download."""
    pictures: bool = True
    """With `--out`, write the images of every window."""
    style: ColorStyle = "green"
    """The color of positive events in those images, and the background."""

    resume_mutable_fields = (*EvalConfig.resume_mutable_fields, "lpips_weights", "pictures", "style")


class InferenceConfig(Config):
    """The sections that all commands take."""

    model: ESRModelConfig = ESRModelConfig()
    data: DataConfig = DataConfig()
    stream: StreamConfig = StreamConfig()

    def apply_overrides(self, overrides: Mapping[str, Any], source: object = "settings") -> Self:
        """Return a copy with `overrides`.

        A new window or density discards the previous window, and its overlap. A fixed window also discards
        `data.fallback_density`, so that the authors' windows give the authors' outputs.
        """
        overrides = flatten_dict(overrides)
        if overrides.get("data.window"):
            overrides = {"data.fallback_density": None} | overrides
        if overrides.keys() & {"data.window", "data.density"} or overrides.get("data.local_density"):
            overlap = None if self.data.window else self.data.overlap  # without a window, it is None or 0
            overrides = {"data.window": None, "data.overlap": overlap} | overrides
        return super().apply_overrides(overrides, source)


class EvaluationConfig(InferenceConfig):
    """The settings of `segwright evaluate esr`."""

    eval: ESREvalConfig = ESREvalConfig()


class PredictionConfig(InferenceConfig):
    """The settings of `load_predictor` and `segwright predict esr`."""

    output: OutputConfig = OutputConfig()
