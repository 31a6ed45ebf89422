"""The base class of the BEV models: their inputs, sensor encoders and output layers."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segwright.models.bevcar.config import BevModelConfig
from segwright.models.bevcar.decoder import create_segmentation_head
from segwright.models.bevcar.example_inputs import create_random_inputs
from segwright.models.bevcar.geometry import (
    CameraGeometry,
    find_camera_views,
    mark_pair_axis,
    pad_camera_views,
    project_voxels,
)
from segwright.models.bevcar.layers import FlipMasks, apply_flips, map_to_tokens, tokens_to_map
from segwright.models.bevcar.losses import LossWeights
from segwright.models.bevcar.resnet import ResNetEncoder
from segwright.models.bevcar.vit_adapter import DinoEncoder
from segwright.models.bevcar.voxelnet import VoxelNet
from segwright.models.ops.images import normalize_images
from segwright.models.ops.memory import split_for_cpu_inference
from segwright.models.spec import TaskModel

IMAGE_MEAN = (0.485, 0.456, 0.406)
IMAGE_STD = (0.229, 0.224, 0.225)
CPU_CHUNK_PIXELS = 400_000


class RadarInputs(NamedTuple):
    """The radar arguments of `BevModel.forward`."""

    voxel_features: Tensor | None
    voxel_coords: Tensor | None
    voxel_count: Tensor | None
    radar_grid: Tensor | None


class BevModel(TaskModel, ABC):
    """A subclass adds its view transformation, then calls `_add_output_layers`, and defines `_compute_bev_features`.

    Args:
        config: The model settings.
        lifts_one_level: Whether the model uses a single image feature map of stride 8.

    Attributes:
        classes: The names of the output channels.
        attends_to_images: Whether `_compute_bev_features` needs the camera views.
    """

    attends_to_images = False
    captures_inference = True

    def __init__(self, config: BevModelConfig, *, lifts_one_level: bool) -> None:
        super().__init__()
        self.config = config
        self.classes = config.classes
        if config.is_dinov2:
            self.encoder: DinoEncoder | ResNetEncoder = DinoEncoder(config)
        else:
            self.encoder = ResNetEncoder(config, merged_level_only=lifts_one_level)
        self.radar_encoder = VoxelNet(config) if config.radar == "voxelnet" else None

    def forward(
        self,
        images: Tensor,
        intrinsics: Tensor,
        ref_from_cam: Tensor,
        voxel_features: Tensor | None = None,
        voxel_coords: Tensor | None = None,
        voxel_count: Tensor | None = None,
        radar_grid: Tensor | None = None,
        geometry: CameraGeometry | None = None,
    ) -> Tensor:
        """Segment the grid around B samples of S cameras each.

        Args:
            images: RGB of shape (B, S, 3, H, W), as uint8 or as floats in [0, 1].
            intrinsics: Shape (B, S, 4, 4), in pixels of these images.
            ref_from_cam: Transforms (B, S, 4, 4) from each camera to the grid's frame: x right, y down, z forward.
            voxel_features: For `radar=voxelnet`: shape (B, rows, 10, 7), or (B, rows, 10, 20) with all radar fields.
            voxel_coords: Each row's voxel (z, y, x), of shape (B, rows, 3).
            voxel_count: The number of rows that are not padding, of shape (B,).
            radar_grid: For `radar=grid`: shape (B, 4, Z, Y, X), with 16 channels for all fields and 1 for `occupancy`.
            geometry: The result of `compute_camera_geometry` for these cameras, if an earlier frame has computed it.

        Returns:
            Logits of shape (B, class_count, Z, X). Rows run forward and columns to the right.
        """
        indices = self.precompute_indices(images, intrinsics, ref_from_cam, voxel_features, voxel_coords, geometry)
        logits: Tensor = self.forward_static(images, voxel_count=voxel_count, radar_grid=radar_grid, **indices)
        return logits

    def compute_camera_geometry(
        self, image_size: tuple[int, int], intrinsics: Tensor, ref_from_cam: Tensor
    ) -> CameraGeometry:
        """Project the grid into cameras with images of `image_size` (height, width). It may synchronize."""
        self.config.check_image_size(*image_size)
        projection = project_voxels(self.config.grid, intrinsics, ref_from_cam, *image_size)
        if not self.attends_to_images:
            return CameraGeometry(projection, None)
        views = find_camera_views(projection)
        return CameraGeometry(projection, mark_pair_axis(pad_camera_views(views) if self.is_compiled else views))

    def precompute_indices(
        self,
        images: Tensor,
        intrinsics: Tensor,
        ref_from_cam: Tensor,
        voxel_features: Tensor | None = None,
        voxel_coords: Tensor | None = None,
        geometry: CameraGeometry | None = None,
        **_other_inputs: Any,
    ) -> dict[str, Any]:
        """Return the camera geometry, and the radar rows with their padding."""
        if geometry is None:
            geometry = self.compute_camera_geometry((images.shape[3], images.shape[4]), intrinsics, ref_from_cam)
        if self.radar_encoder is None or voxel_features is None or voxel_coords is None:
            return {"geometry": geometry}
        features, coordinates = self.radar_encoder.pad_rows(voxel_features, voxel_coords, to_bucket=self.is_compiled)
        return {"geometry": geometry, "voxel_features": features, "voxel_coords": coordinates}

    def forward_static(
        self,
        images: Tensor,
        *,
        geometry: CameraGeometry,
        voxel_features: Tensor | None = None,
        voxel_coords: Tensor | None = None,
        voxel_count: Tensor | None = None,
        radar_grid: Tensor | None = None,
        **_calibration: Tensor,
    ) -> Tensor:
        radar_inputs = RadarInputs(voxel_features, voxel_coords, voxel_count, radar_grid)
        bev, flip_masks = self._compute_bev_features(images, geometry, radar_inputs)
        logits: Tensor = self.head(apply_flips(self.decoder(self.unet(bev)), flip_masks))
        return logits.contiguous()

    def create_example_inputs(self, seed: int) -> dict[str, Tensor]:
        image_size = (224, 224) if self.config.is_dinov2 else (32, 64)
        return create_random_inputs(self.config, camera_count=2, image_size=image_size, seed=seed)

    def get_class_axes(self) -> dict[str, int | None]:
        return {"head.6.weight": 0, "head.6.bias": 0}

    @abstractmethod
    def _compute_bev_features(
        self, images: Tensor, geometry: CameraGeometry, radar_inputs: RadarInputs
    ) -> tuple[Tensor, FlipMasks]:
        """Return the fused BEV map (B, C, Z, X), and the random flips that were applied to it."""

    def _add_output_layers(self, unet: nn.Module, decoder: nn.Module) -> None:
        self.unet = unet
        self.decoder = decoder
        self.head = create_segmentation_head(self.config.width, len(self.classes))
        self.loss_weights = LossWeights(self.config)

    def _encode_images(self, images: Tensor, merge_levels: nn.Module | None = None) -> list[Tensor]:
        """Return the feature levels (B·S, C, H, W) of images (B, S, 3, H, W); with `merge_levels`, only its output."""
        images = images.flatten(0, 1)
        flip_masks = self._sample_flips(images, dims=(3,))
        if self.training:
            chunks: tuple[Tensor, ...] = (images,)  # batch statistics need all images at once
        else:
            chunks = split_for_cpu_inference(images, max(1, CPU_CHUNK_PIXELS // images[0, 0].numel()))
        chunk_levels = []
        for chunk in chunks:
            levels = self.encoder(apply_flips(normalize_images(chunk, IMAGE_MEAN, IMAGE_STD), flip_masks))
            chunk_levels.append(levels if merge_levels is None else [merge_levels(levels)])
        if len(chunk_levels) > 1:
            chunk_levels = [[torch.cat(level_chunks) for level_chunks in zip(*chunk_levels, strict=True)]]
        return [apply_flips(level, flip_masks) for level in chunk_levels[0]]

    def _encode_radar(self, inputs: RadarInputs, channels: int) -> Tensor | None:
        """Return radar tokens (B, Z·X, channels), or None for a model without radar."""
        if self.config.radar == "none":
            return None
        if self.radar_encoder is not None:
            if inputs.voxel_features is None or inputs.voxel_coords is None or inputs.voxel_count is None:
                raise ValueError("This model fuses radar: pass voxel_features, voxel_coords and voxel_count.")
            return map_to_tokens(self.radar_encoder(inputs.voxel_features, inputs.voxel_coords, inputs.voxel_count))
        if inputs.radar_grid is None:
            raise ValueError("This model fuses radar: pass radar_grid.")
        if inputs.radar_grid.shape[1] != self.config.radar_grid_channels:
            raise ValueError(
                f"radar_grid: expected {self.config.radar_grid_channels} channels, got {inputs.radar_grid.shape[1]}."
            )
        tokens = inputs.radar_grid.permute(0, 2, 4, 1, 3).flatten(3).flatten(1, 2)  # channel index c·height_count + y
        if channels == 1:
            return tokens.amax(2, keepdim=True)
        return F.pad(tokens, (0, channels - tokens.shape[2]))

    def _tokens_to_bev_map(self, tokens: Tensor) -> Tensor:
        return tokens_to_map(tokens, (self.config.grid.cells, self.config.grid.cells))

    def _sample_flips(self, maps: Tensor, dims: tuple[int, ...]) -> FlipMasks:
        """Select which of `maps` to flip along each of `dims`. Only training flips."""
        if not (self.training and self.config.flips):
            return {}
        return {dim: torch.rand(len(maps), 1, 1, 1, device=maps.device) < 0.5 for dim in dims}
