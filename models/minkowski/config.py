"""The `model.*` settings of the sparse U-Net."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from segwright.common.errors import format_suggestion
from segwright.models.minkowski.variants import VARIANTS, UNetVariant
from segwright.models.ops.sparse.offsets import Offsets, cross, cube, hybrid
from segwright.models.spec import ModelConfig


class MinkowskiUNetConfig(ModelConfig):
    architecture: Literal["minkowski_unet"] = "minkowski_unet"
    """The network: a residual U-Net over sparse voxels."""
    name: str = "Res16UNet34C"
    """The published network, such as `Res16UNet14A`, `Res16UNet34C` or, in 4D, `STRes16UNet14A`."""
    stem: Annotated[int, Field(ge=1, le=7)] = 3
    """The kernel size of the first convolution."""
    width: Annotated[float, Field(ge=0.0625, le=4)] = 1
    """Multiplies all channel counts."""
    block_order: Literal["hybrid", "cube"] = "hybrid"
    """The order of the kernel offsets in the blocks, which a file does not reveal. Files of forks that moved to
    MinkowskiEngine 0.5 need `cube`."""
    stride_order: Literal["current", "legacy"] = "current"
    """The order of the offsets in the strided kernels. Files of MinkowskiEngine before 0.3.2 need `legacy`."""

    crf: bool = False
    """Whether a conditional random field refines the logits: bilateral in 3D, trilateral in 4D."""
    crf_iterations: Annotated[int, Field(ge=1, le=100)] = 10
    """The CRF's number of mean-field iterations."""
    crf_spatial_sigma: PositiveInt = 1
    """The CRF's cell size in space, in voxels."""
    crf_colour_sigma: PositiveFloat = 12
    """The CRF's cell size in color, on the scale of 0 to 255."""

    @model_validator(mode="after")
    def _check_variant(self) -> Self:
        if self.name not in VARIANTS:
            suggestion = format_suggestion(self.name, VARIANTS).rstrip(".")
            raise ValueError(f"model.name={self.name} is not a known network. {suggestion}")
        if self.block_order == "cube" and self.is_4d and not self.variant.tesseract:
            raise ValueError(f"model.block_order=cube needs 81 kernel offsets, but model.name={self.name} has 29")
        return self

    @property
    def variant(self) -> UNetVariant:
        return VARIANTS[self.name]

    @property
    def is_4d(self) -> bool:
        return self.variant.dimensions == 4

    @property
    def downsample_stride(self) -> tuple[int, ...]:
        """The stride between two levels. The time axis is never strided."""
        return (2, 2, 2, 1) if self.is_4d else (2, 2, 2)

    @property
    def kernel_offsets(self) -> dict[str, Offsets]:
        """The offsets of each type of convolution. Only the blocks and the CRF span the time axis."""
        dimensions = self.variant.dimensions
        stem_sizes = (self.stem, self.stem, self.stem, 1)[:dimensions]
        has_cube_blocks = self.variant.tesseract or self.block_order == "cube"
        return {
            "stem": cube(*stem_sizes),
            "downsample": cube(*self.downsample_stride, last_axis_fastest=self.stride_order == "legacy"),
            "block": cube(*[3] * dimensions) if has_cube_blocks else hybrid(dimensions),
            "lattice": cross(*[3] * (dimensions + 3)),
        }
