"""Simple-BEV (Harley et al., 2023) with a map head: bilinear lifting, a dense radar grid and a strided U-Net."""

from typing import Literal

from torch import Tensor, nn

from segwright.models.bevcar.base import BevModel, RadarInputs
from segwright.models.bevcar.config import BevModelConfig
from segwright.models.bevcar.decoder import GridUNet
from segwright.models.bevcar.geometry import CameraGeometry, VolumeCompressor, lift_features
from segwright.models.bevcar.layers import FlipMasks, LevelMerger, apply_flips


class SimpleBevConfig(BevModelConfig):
    architecture: str = "simple_bev"
    radar: Literal["voxelnet", "grid", "occupancy", "none"] = "grid"  # validation rejects "voxelnet"


class SimpleBev(BevModel):
    def __init__(self, config: BevModelConfig) -> None:
        super().__init__(config, lifts_one_level=True)
        # Occupancy is reduced over the heights, whereas each height of a grid keeps its own channels.
        channels_by_radar = {"none": 0, "occupancy": 1, "grid": config.radar_grid_channels * config.grid.heights}
        self.radar_channels = channels_by_radar[config.radar]
        self.merge_levels = LevelMerger(config.width) if config.is_dinov2 else None
        self.compress_volume = None
        if config.compress_heights or config.radar != "none":
            self.compress_volume = VolumeCompressor(config.width, config.grid.heights, self.radar_channels)
        self._add_output_layers(GridUNet(config.width, config.recompute, strided_stem=True), decoder=nn.Identity())

    def _compute_bev_features(
        self, images: Tensor, geometry: CameraGeometry, radar_inputs: RadarInputs
    ) -> tuple[Tensor, FlipMasks]:
        radar = self._encode_radar(radar_inputs, self.radar_channels)
        (features,) = self._encode_images(images, self.merge_levels)
        flip_masks = self._sample_flips(images, dims=(2, 3))
        volume = lift_features(features, geometry.projection)
        if self.compress_volume is None:
            return apply_flips(self._tokens_to_bev_map(volume.sum(2)), flip_masks), flip_masks
        volume = apply_flips(self._tokens_to_bev_map(volume.flatten(2)), flip_masks)
        if radar is not None:
            radar = apply_flips(self._tokens_to_bev_map(radar), flip_masks)
        return self.compress_volume(volume, radar), flip_masks
