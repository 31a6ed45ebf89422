"""The settings of Semantic MapNet's predictor and commands."""

from pathlib import Path
from typing import Any, Literal

from segwright.common.config import Config
from segwright.common.loader import EvalConfig
from segwright.data.smnet.config import DataConfig
from segwright.models.smnet.config import LabelProjectorConfig, SemanticMapNetConfig


class MapEvalConfig(EvalConfig):
    maps: Literal["floors", "crops"] | None = None
    """What is scored. Default: whole floors if the split has them, and otherwise crops."""
    convention: Literal["matterport", "replica"] = "matterport"
    """`replica` ignores fireplaces and the scene `room_2`, as published."""
    masks: Path | None = None
    """A directory of `observed_map` files to use in place of the predictions' own masks."""
    allow_missing: bool = False
    """Score the floors that exist, and list the others."""
    label_map: dict[str, str] = {}  # noqa: RUF012
    """For an image model or stored maps: the dataset's class that a predicted class counts as, such as `{desk:
    table}`."""


class MappingConfig(Config):
    """For `load_predictor`, `export`, `prepare` and `check`."""

    model: SemanticMapNetConfig = SemanticMapNetConfig()
    data: DataConfig = DataConfig()


class EvaluationConfig(MappingConfig):
    """For `evaluate` and `predict`."""

    eval: MapEvalConfig = MapEvalConfig()


class LabelProjectionConfig(Config):
    """For `load_predictor`, `evaluate` and `predict`, when the weights are an image model's."""

    model: LabelProjectorConfig = LabelProjectorConfig()
    data: DataConfig = DataConfig()
    eval: MapEvalConfig = MapEvalConfig()
    image: dict[str, Any] = {}  # noqa: RUF012
    """The settings of the image model, such as `image.data.short_side=512`."""
