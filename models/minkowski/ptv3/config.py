"""The `model.*` settings of Point Transformer V3, and its published sizes."""

from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, PositiveInt, model_validator

from segwright.common.errors import format_suggestion
from segwright.models.spec import ModelConfig

type Family = Literal["ptv3", "sonata", "utonia"]
Curve = Literal["z", "z-trans", "hilbert", "hilbert-trans"]  # pydantic 2.9 on Python 3.12 rejects a `type` alias

CURVES: tuple[Curve, ...] = ("z", "z-trans", "hilbert", "hilbert-trans")
ROTARY_GROUP_CHANNELS = 6  # each frequency rotates one pair of channels for each of the three axes


class NetworkShape(NamedTuple):
    """The block and channel counts of each level, from fine to coarse. The decoder has no coarsest level."""

    family: Family
    head_channels: int
    encoder_depths: tuple[int, ...]
    encoder_channels: tuple[int, ...]
    decoder_channels: tuple[int, ...]
    decoder_depths: tuple[int, ...] = (2, 2, 2, 2)


_SHALLOW = (2, 2, 2, 6, 2)
_DEEP = (3, 3, 3, 12, 3)
_SONATA_SMALL = NetworkShape("sonata", 16, _SHALLOW, (32, 64, 128, 256, 512), (64, 64, 128, 256))
_SONATA = NetworkShape("sonata", 16, _DEEP, (48, 96, 192, 384, 512), (64, 96, 192, 384))
VARIANTS = {
    "ptv3": _SONATA_SMALL._replace(family="ptv3"),
    "sonata": _SONATA,
    "sonata_small": _SONATA_SMALL,
    "concerto_small": _SONATA_SMALL,
    "concerto_base": _SONATA,
    "concerto_large": _SONATA._replace(encoder_channels=(64, 128, 256, 512, 768)),
    "utonia": NetworkShape("utonia", 18, _DEEP, (54, 108, 216, 432, 576), (54, 108, 216, 432)),
    "utonia_small": NetworkShape("utonia", 18, _SHALLOW, (36, 72, 144, 288, 432), (36, 72, 144, 288)),
    "utonia_tiny": NetworkShape("utonia", 18, _SHALLOW, (18, 36, 72, 144, 216), (18, 36, 72, 144)),
}


class PointTransformerConfig(ModelConfig):
    architecture: Literal["ptv3"] = "ptv3"
    """The network: Point Transformer V3."""
    variant: str = "ptv3"
    """The published network that gives the layer types and the default sizes: `ptv3`, `sonata`, `sonata_small`,
    `concerto_small`, `concerto_base`, `concerto_large`, `utonia`, `utonia_small` or `utonia_tiny`."""
    release: Literal["v1.5.1", "v1.5.2", "v1.6.0"] = "v1.6.0"
    """For `variant=ptv3`, the Pointcept release whose computation to follow. The published files need `v1.5.1`;
    `v1.6.0` also stands for all later releases."""
    decoder: bool = True
    """Whether there is a decoder. Without one, a linear layer classifies the features of all encoder levels."""
    width: Annotated[float, Field(ge=0.0625, le=4)] = 1
    """Multiplies all channel counts, which are then rounded to whole attention heads."""
    encoder_depths: tuple[PositiveInt, ...] = ()
    """The number of blocks on each level, from fine to coarse. By default the variant's."""
    encoder_channels: tuple[PositiveInt, ...] = ()
    """The channel count of each level, from fine to coarse. By default the variant's."""
    decoder_depths: tuple[PositiveInt, ...] = ()
    """Like `encoder_depths`, without the coarsest level."""
    decoder_channels: tuple[PositiveInt, ...] = ()
    """Like `encoder_channels`, without the coarsest level."""
    head_channels: PositiveInt | None = None
    """The channel count of one attention head. By default 16, and 18 for Utonia."""
    patch_size: Annotated[int, Field(ge=2, le=16_384)] = 1024
    """How many consecutive voxels of a curve attend to one another."""
    position_bias: bool = False
    """Whether attention adds a learned bias for relative positions. It is meant for `patch_size=128`."""
    curves: tuple[Curve, ...] = Field(default=CURVES, min_length=1)
    """The space-filling curves, which the blocks of a level use in turn."""
    shuffle_curves: bool = True
    """Whether training permutes `curves` at random, for each level and pass. Inference never does."""
    drop_path: Annotated[float, Field(ge=0, lt=1)] = 0.3
    """The rate at which training drops a voxel's residual branches in the coarsest blocks. It is 0 in the finest."""
    recompute: bool = False
    """Whether training recomputes each block in the backward pass, to save memory."""

    resume_mutable_fields = ("recompute",)

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.variant not in VARIANTS:
            suggestion = format_suggestion(self.variant, VARIANTS).rstrip(".")
            raise ValueError(f"model.variant={self.variant} is not a known network. {suggestion}")
        shape = self._get_unscaled_shape()
        level_count = len(shape.encoder_channels)
        expected_lengths = {"encoder_depths": level_count}
        if self.decoder:
            expected_lengths |= {"decoder_depths": level_count - 1, "decoder_channels": level_count - 1}
        for name, length in expected_lengths.items():
            if len(shape._asdict()[name]) != length:
                raise ValueError(f"model.{name} must have {length} values for {level_count} model.encoder_channels")
        channel_counts = shape.encoder_channels + (shape.decoder_channels if self.decoder else ())
        if any(channels % shape.head_channels for channels in channel_counts):
            raise ValueError(
                f"the channel counts {list(channel_counts)} must be multiples of "
                f"model.head_channels={shape.head_channels}"
            )
        if shape.family == "utonia" and shape.head_channels % ROTARY_GROUP_CHANNELS:
            raise ValueError(f"model.head_channels must be a multiple of {ROTARY_GROUP_CHANNELS} for Utonia")
        return self

    @property
    def is_4d(self) -> bool:
        return False

    @property
    def family(self) -> Family:
        return VARIANTS[self.variant].family

    @property
    def shape(self) -> NetworkShape:
        """The variant's shape, with the settings that replace and scale it."""
        shape = self._get_unscaled_shape()

        def scale_channels(channel_counts: tuple[int, ...]) -> tuple[int, ...]:
            head_counts = (max(round(channels * self.width / shape.head_channels), 1) for channels in channel_counts)
            return tuple(head_count * shape.head_channels for head_count in head_counts)

        return shape._replace(
            encoder_channels=scale_channels(shape.encoder_channels),
            decoder_channels=scale_channels(shape.decoder_channels),
        )

    def compute_curve_depth(self, max_cell: int, level: int) -> int:
        """Return the bits per axis of the curves on `level`, for a cloud whose finest cells reach `max_cell`."""
        if self.family != "ptv3":
            return ((max_cell >> level) + 1).bit_length()
        extent = max_cell + 1 if self.release == "v1.6.0" else max_cell
        return max(extent.bit_length() - level, 0)

    def _get_unscaled_shape(self) -> NetworkShape:
        shape = VARIANTS[self.variant]
        return NetworkShape(
            family=shape.family,
            head_channels=self.head_channels or shape.head_channels,
            encoder_depths=self.encoder_depths or shape.encoder_depths,
            encoder_channels=self.encoder_channels or shape.encoder_channels,
            decoder_channels=self.decoder_channels or shape.decoder_channels,
            decoder_depths=self.decoder_depths or shape.decoder_depths,
        )
