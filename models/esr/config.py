"""Settings of the network, with the names of the upstream code."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from segwright.common.step_layout import StepLayout
from segwright.models.esr.base import CenteredWindowCount, EventModelConfig

LEVEL_COUNT = 3  # encoder stages; each halves the resolution and doubles the channels
TOTAL_STRIDE = 8

Activation = Literal["relu", "sigmoid", "tanh", "selu", "celu", "sin", "cos", "abs", "atan", "erf"]


class ESRModelConfig(EventModelConfig):
    """The `model.*` settings of the architecture "esr"."""

    architecture: Literal["esr"] = "esr"
    """The authors' `DeepRecurrNet`."""
    inch: Annotated[int, Field(ge=1, le=64)] = 2
    """The input and output channels. Count images have 2."""
    basech: Annotated[int, Field(ge=1, le=128)] = 16
    """The channels at full resolution."""
    num_frame: CenteredWindowCount = 3
    """The windows that one step reads. It must be odd."""
    activation: Activation | None = "relu"
    """The activation function, by its name in `torch`."""
    norm: Literal["BN", "IN"] | None = None
    """Batch norm (`BN`), instance norm (`IN`) or none."""
    has_ltc: bool = True
    """Use the local temporal correlation between neighboring windows."""
    has_gtc: bool = True
    """Use the global temporal correlation, which is the GRU."""
    gtc_frozen: bool = False
    """Keep the GRU's state at zero."""
    has_dcnatten: bool = True
    """Align the windows by deformable convolution, with attention."""
    has_scaleaggre: bool = True
    """Add the encoder's skip connections in the decoder."""

    @model_validator(mode="after")
    def _check_modules(self) -> Self:
        if not (self.has_ltc or self.has_gtc) or not (self.has_dcnatten or self.has_scaleaggre):
            raise ValueError("one of has_ltc and has_gtc must be true, and one of has_dcnatten and has_scaleaggre")
        return self

    @property
    def step_layout(self) -> StepLayout:
        return StepLayout(past_count=self.num_frame // 2, future_count=self.num_frame // 2)

    @property
    def channel_count(self) -> int:
        return self.inch

    @property
    def feature_channels(self) -> int:
        """The number of channels at the lowest resolution."""
        return TOTAL_STRIDE * self.basech
