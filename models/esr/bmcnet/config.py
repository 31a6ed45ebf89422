"""Settings of BMCNet-plain."""

from typing import Annotated, Literal

from pydantic import Field

from segwright.common.step_layout import StepLayout
from segwright.models.esr.base import EventModelConfig


class BMCNetConfig(EventModelConfig):
    """The `model.*` settings of the architecture "bmcnet". The scale is `data.scale`."""

    architecture: Literal["bmcnet"] = "bmcnet"
    """BMCNet-plain."""
    channels: Annotated[int, Field(ge=2, le=1024)] = 128
    """Channels of the features and of the hidden state."""
    rounds: Annotated[int, Field(ge=1, le=64)] = 5
    """Applications of the exchange block in one step. They share their weights."""
    flip_rows: bool = False
    """Run the network on vertically flipped images, as the authors' loader does. True for their weights."""

    @property
    def step_layout(self) -> StepLayout:
        return StepLayout(past_count=1, future_count=0, has_coarse_input=True, scores_first_window=True)
