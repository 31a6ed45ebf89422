"""The settings of BEVCar's predictor and commands."""

from typing import Literal

from pydantic import PositiveFloat

from segwright.common.config import Config
from segwright.common.loader import EvalConfig
from segwright.data.bevcar.config import DataConfig
from segwright.data.bevcar.ros.config import BagConfig
from segwright.data.bevcar.synthetic.scenes import DEFAULT_SCENE_COUNT
from segwright.models.bevcar.config import BevModelConfig


class BevEvalConfig(EvalConfig):
    drop: tuple[str, ...] = ()
    """The sensor failures to score in addition: `radar`, `cameras`, a camera's name, or several joined by `+`."""

    resume_mutable_fields = (*EvalConfig.resume_mutable_fields, "drop")


class InferenceConfig(Config):
    model: BevModelConfig = BevModelConfig()
    data: DataConfig = DataConfig()


class EvaluationConfig(InferenceConfig):
    eval: BevEvalConfig = BevEvalConfig()


class PredictionConfig(InferenceConfig):
    bag: BagConfig = BagConfig()
    eval: EvalConfig = EvalConfig()
    split: str = "all"
    """The split to predict."""
    rate: PositiveFloat = 2
    """The frames per second of the videos. The default is the keyframe rate of nuScenes."""


class PrepareConfig(InferenceConfig):
    bag: BagConfig = BagConfig()
    splits: tuple[str, ...] = ("train", "val")
    """The splits to write."""


class SyntheticDataConfig(Config):
    scenes: int = DEFAULT_SCENE_COUNT
    """The number of scenes."""
    rig: Literal["nuscenes", "fisheye"] = "nuscenes"
    """The sensors. `fisheye` is written as a rig directory, and `nuscenes` as tables."""
