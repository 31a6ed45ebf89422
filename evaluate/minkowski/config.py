"""The settings of the point cloud predictor and of the `segwright` commands."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from segwright.common.config import Config
from segwright.common.loader import EvalConfig
from segwright.data.minkowski.config import DataConfig
from segwright.data.minkowski.synthetic import DEFAULT_ROOM_COUNT
from segwright.models.minkowski.config import MinkowskiUNetConfig


class SceneEvalConfig(EvalConfig):
    """The `eval.*` settings."""

    votes: Annotated[int, Field(ge=1, le=64)] = 1
    """The number of rotations about the up axis whose probabilities are averaged. `point_mlp` takes two for each."""
    tile: Annotated[int, Field(ge=1000)] = 600_000
    """The maximum voxel count of one forward pass. A larger scene is split into tiles. `point_mlp` needs no such
    limit."""
    overlap: NonNegativeInt = 48
    """The width of the context around a tile, in voxels."""
    protocol: Literal["single", "points", "scannet", "s3dis", "nuscenes"] = "single"
    """For `data.sampling=point`. `single` takes one pass. `points` takes as many as give each point its own
    prediction. The others are Point Transformer V3's published test protocols, which do that in 10 or 13 views."""


class InferenceConfig(Config):
    """The settings of `load_predictor`, `evaluate`, `check` and `export`."""

    model: MinkowskiUNetConfig = MinkowskiUNetConfig()
    data: DataConfig = DataConfig()
    eval: SceneEvalConfig = SceneEvalConfig()


class PredictionConfig(InferenceConfig):
    """The settings of `predict`."""

    coloured: bool = False
    """Also write PLY files of the points and of the voxels in the classes' colors."""
    confidence: bool = False
    """Also write the probability of each point's label, as the field `confidence`."""


class SyntheticDataConfig(Config):
    """The settings of `demo-data`."""

    rooms: int = DEFAULT_ROOM_COUNT
    """The number of rooms."""
    sequences: bool = False
    """Write sequences in Synthia's layout, for 4D models."""
