"""The `model.*` settings of BEVCar. The defaults are those of the published model."""

import math
from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from segwright.common.errors import UserError
from segwright.common.geometry import Grid
from segwright.models.spec import ModelConfig

MAP_CLASSES = (
    *("drivable_area", "carpark_area", "ped_crossing", "walkway"),
    *("stop_line", "road_divider", "lane_divider"),
)
VEHICLE_CLASS = "vehicle"
TASK_CLASSES = {"both": (*MAP_CLASSES, VEHICLE_CLASS), "map": MAP_CLASSES, "object": (VEHICLE_CLASS,)}
MIN_IMAGE_SIZE = 32


class BevModelConfig(ModelConfig):
    """The three architectures accept the same settings, since each of their checkpoints stores all of them."""

    architecture: str = "transformer"
    task: Literal["both", "object", "map"] = "both"
    """The classes: `object` is vehicles, and `map` the seven map classes."""
    class_names: tuple[str, ...] = ()
    """Custom classes, which replace those of `model.task`. On a rig they are inferred from its masks and boxes."""
    grid: Grid = Grid()

    encoder: Literal["dinov2_base", "dinov2_small", "resnet18", "resnet50", "resnet101"] = "dinov2_base"
    """The image backbone."""
    pretrained: str | None = None
    """The backbone's initial weights: a name on the Hugging Face hub, or a path."""
    freeze_vit: bool = True
    """Whether the ViT keeps its weights."""
    resnet_width: PositiveInt = 64
    """The channels of a ResNet's stem."""
    multi_scale: bool = True
    """Whether to use four image levels. A ResNet can also use one."""

    radar: Literal["voxelnet", "grid", "occupancy", "none"] = "voxelnet"
    """The radar encoder: VoxelNet, or a dense `grid` of the fields or of `occupancy`. `simple_bev` has no VoxelNet."""
    radar_fields: Literal["shallow", "all"] = "shallow"
    """The radar's input fields: `shallow` is rcs, vx and vy, and `all` is nuScenes' 16."""
    radar_occupancy: bool = False
    """Whether the model is also told which columns have a radar return."""
    voxel_rows: PositiveInt = 3500
    """The count to which training pads the radar voxels. Batch norm includes the padding, and further voxels are
    kept."""

    width: PositiveInt = 128
    """The channels of the grid's features."""
    heads: PositiveInt = 8
    """The attention heads."""
    layers: PositiveInt = 6
    """The layers for lifting, and again for fusion."""
    feed_forward_width: PositiveInt = 1028
    """The hidden channels of the feed-forward layers."""
    transposed_attention: bool = True
    """Whether cell (i, j) attends around cell (j, i). The published weights need it."""
    image_queries: bool = True
    """Whether the lifting queries start from lifted image features."""
    learned_queries: bool = True
    """Whether a learned embedding is added to those image features."""
    learned_fusion_queries: bool = True
    """Whether the fusion queries have a learned embedding. `model.learned_queries` implies it."""
    bev_unet: bool = True
    """Whether a small U-Net precedes the decoder."""
    compress_heights: bool = True
    """If false, `simple_bev` without radar sums over the heights instead of learning their combination."""

    dropout: float = Field(default=0.1, ge=0, lt=1)
    """The dropout probability."""
    flips: bool = True
    """Whether training mirrors the images and the grid at random."""
    learn_loss_weights: bool = False
    """Whether the weights of the losses are learned, as in the published recipes."""
    recompute: bool = False
    """Whether to recompute activations in the backward pass, which saves memory."""

    resume_mutable_fields = ("pretrained", "recompute")

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.width % self.heads or self.width % 8:
            raise ValueError(f"width {self.width} must be a multiple of 8 and of heads ({self.heads})")
        if self.is_dinov2 and not self.multi_scale:
            raise ValueError("DINOv2 needs multi_scale")
        if self.radar_occupancy and self.radar != "voxelnet":
            raise ValueError(f"radar_occupancy needs radar=voxelnet, got radar={self.radar}")
        if self.radar == "voxelnet" and (self.voxelnet_heights < 1 or self.width % self.voxelnet_heights):
            raise ValueError(
                f"with radar=voxelnet, ⌈grid.heights / 2⌉ - 2 must be positive and divide width {self.width}, "
                f"but it is {self.voxelnet_heights}"
            )
        if self.architecture == "simple_bev":
            if self.radar == "voxelnet":
                raise ValueError("simple_bev has no VoxelNet. Set model.radar to grid, occupancy or none")
        elif self.radar in ("grid", "occupancy") and self.radar_grid_channels * self.grid.heights > self.width:
            raise ValueError(
                f"with radar={self.radar}, width must be at least {self.radar_grid_channels} × grid.heights, "
                f"got {self.width}"
            )
        if VEHICLE_CLASS in self.class_names[:-1] or len(set(self.class_names)) < len(self.class_names):
            raise ValueError(f"class_names must be unique, and {VEHICLE_CLASS} must be the last")
        return self

    @property
    def is_dinov2(self) -> bool:
        return self.encoder.startswith("dinov2")

    @property
    def voxelnet_heights(self) -> int:
        """The number of height slices after VoxelNet's convolutions."""
        return (self.grid.heights + 1) // 2 - 2

    @property
    def radar_grid_channels(self) -> int:
        """The channels of the input `radar_grid`. The shallow fields are followed by a constant 1."""
        if self.radar == "occupancy":
            return 1
        return 16 if self.radar_fields == "all" else 4

    @property
    def point_feature_count(self) -> int:
        """The last dimension of the input `voxel_features`: three coordinates, the fields and a constant 1."""
        return 20 if self.radar_fields == "all" else 7

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the output channels."""
        return self.class_names or TASK_CLASSES[self.task]

    def check_image_size(self, height: int, width: int) -> None:
        """Raise a `UserError` that suggests valid sizes if the encoder cannot take this one."""
        multiple = 224 if self.is_dinov2 else 16  # 224 is divisible by the patch size 14 and the largest stride 32
        if height % multiple == 0 and width % multiple == 0 and min(height, width) >= MIN_IMAGE_SIZE:
            return
        suggestions = []
        for round_function in (round, math.floor, math.ceil):
            sizes = [max(MIN_IMAGE_SIZE, multiple, round_function(n / multiple) * multiple) for n in (height, width)]
            suggestions.append(f"{sizes[0]},{sizes[1]}")
        raise UserError(
            f"{self.encoder} cannot take images of {height}×{width}: height and width must be multiples of {multiple}, "
            f"and at least {MIN_IMAGE_SIZE}. The nearest is data.image_size={' or '.join(dict.fromkeys(suggestions))}."
        )
