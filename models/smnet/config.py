"""The `model.*` settings of Semantic MapNet."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from segwright.common.config import Config
from segwright.models.spec import ModelConfig


class EncoderConfig(Config):
    name: str = "rednet"
    """The frozen frame encoder: `rednet`, a timm model, or `colour`. The last two add each point's color and its height
    below the camera."""
    weights: Path | None = None
    """RedNet's file; or a timm model's, in place of the hub's."""
    features: Literal["lastlayer", "encoder", "scores", "softmax", "onehot"] = "lastlayer"
    """The output of RedNet that the memory takes."""
    stages: Annotated[tuple[int, ...], Field(min_length=1)] = (-2,)
    """The indices of a timm model's feature maps."""
    longest_side: Annotated[int, Field(ge=32, le=4096)] = 640
    """Larger frames are downscaled to this length for the encoder."""

    resume_mutable_fields = ("weights",)


class MapperConfig(ModelConfig):
    """The settings that every architecture has: how frames are encoded and projected."""

    encoder: EncoderConfig = EncoderConfig()
    cell: Annotated[float, Field(ge=0.001, le=10)] = 0.02
    """The edge length of a cell, in meters."""
    clearance: float = 0.5
    """Points more than this many meters above the camera, such as ceilings, are dropped."""
    ego_downsample: bool = False
    """Use only every fourth row and column of a frame."""

    def get_feature_settings(self) -> dict[str, Any]:
        """Return, by dotted name, the settings that determine the memory's inputs. Prepared data fixes them."""
        feature_fields = MapperConfig.model_fields.keys() - {"architecture"}
        settings = self.flatten(exclude_resume_mutable=True)
        return {name: value for name, value in settings.items() if name.partition(".")[0] in feature_fields}

    def get_stored_settings(self) -> dict[str, Any]:
        """Return the settings for a checkpoint, which contains the encoder's weights and so needs no path to them."""
        return self.apply_overrides({"encoder.weights": None}).model_dump(mode="json")


class SemanticMapNetConfig(MapperConfig):
    architecture: Literal["smnet"] = "smnet"
    """The only trainable architecture of this task."""
    memory: Literal["gru", "lstm", "replace"] = "gru"
    """The update of a cell's state. With `replace`, the last view wins."""
    memory_size: Annotated[int, Field(ge=1, le=4096)] = 256
    """The length of a cell's state."""


class LabelProjectorConfig(MapperConfig):
    """The `model.*` settings when the weights are an image model's. Such a model is never trained or stored."""

    architecture: Literal["label_projection"] = "label_projection"
    """The only architecture for the weights of an image model."""
    surface_tolerance: Annotated[float, Field(ge=0, le=10)] = 0.05
    """Points within this many meters of a cell's top surface vote for its class. Raise it for noisy depth or poses."""

    @model_validator(mode="after")
    def _check_no_encoder(self) -> Self:
        if self.encoder != EncoderConfig():
            raise ValueError("model.encoder.* does not apply to an image model, whose settings are image.*")
        return self
