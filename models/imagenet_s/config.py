"""The `model.*` settings of image segmentation."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from segwright.models.spec import ModelConfig

RFMode = Literal["search", "single", "multiple", "merge"]


class SegmenterConfig(ModelConfig):
    """A timm backbone with a head."""

    architecture: Literal["linear"] = "linear"
    """`backbone` with `head`: the only architecture of this task."""
    head: Literal["linear", "decoder"] = "linear"
    """A linear classifier on the last features, or the multi-level decoder."""
    backbone: str = "vit_small_patch16_224"
    """The name of a ViT (also DINOv2, DINOv3, DeiT, EVA), ResNet or ConvNeXt in timm, with or without a pretrained tag.
    `resnetaa`, ResNet-v2 and relative-position ViTs are not supported."""
    pretrained: bool | str = True
    """`true` for timm's weights of `backbone`; `false`; or a file, a URL or a repository on the hub. A missing key is
    an error."""
    keep_final_norm: bool = True
    """Whether to load the final norm of a pretrained ViT. The published recipes drop it, as the authors do."""
    output_stride: Annotated[int, Field(ge=8, le=32)] = 32
    """The stride of a ResNet: 8, 16 or 32."""
    sub_pixels: Annotated[int, Field(ge=1, le=32)] = 4
    """The last upscale factor of a decoder, or of a ConvNeXt's linear head."""
    decoder_width: Annotated[int, Field(ge=8, le=2048)] = 128
    """The channel count to which a decoder projects the backbone's features."""
    global_features: bool = False
    """Whether a decoder also gets features of the whole image: a plain ViT's class token, or else the mean of the last
    level."""
    global_class_token: bool = False
    """Whether `global_features` also uses a class token without a position embedding, as in DeiT III or DINOv2 with
    registers."""
    drop_path: Annotated[float, Field(ge=0, lt=1)] = 0
    """The stochastic depth rate of the backbone."""
    mean: tuple[float, float, float] | None = None
    """The channel means of images in [0, 1]. `null` means timm's for its weights or a tagged name, and otherwise
    ImageNet's."""
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    """The corresponding standard deviations."""

    rf_mode: RFMode | None = None
    """The stage of an RF-ConvNeXt. `null` means a plain backbone."""
    rf_source: Path | None = None
    """The run directory or weights file of the previous RF stage."""

    @model_validator(mode="after")
    def _check_output_stride(self) -> Self:
        if self.output_stride not in (8, 16, 32):
            raise ValueError(f"model.output_stride must be 8, 16 or 32, got {self.output_stride}")
        return self
