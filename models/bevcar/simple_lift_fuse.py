"""BEVCar's baseline without attention: bilinear lifting, and one convolution that fuses the volume with radar."""

from torch import Tensor, nn

from segwright.models.bevcar.base import BevModel, RadarInputs
from segwright.models.bevcar.config import BevModelConfig
from segwright.models.bevcar.decoder import GridUNet, create_decoder
from segwright.models.bevcar.geometry import CameraGeometry, VolumeCompressor, lift_features
from segwright.models.bevcar.layers import FlipMasks, LevelMerger, apply_flips


class SimpleLiftFuseConfig(BevModelConfig):
    architecture: str = "simple_lift_fuse"


class SimpleLiftFuse(BevModel):
    def __init__(self, config: BevModelConfig) -> None:
        super().__init__(config, lifts_one_level=True)
        self.radar_channels = 0 if config.radar == "none" else config.width
        self.merge_levels = LevelMerger(config.width) if config.is_dinov2 else None
        self.compress_volume = VolumeCompressor(config.width, config.grid.heights, self.radar_channels)
        unet = GridUNet(config.width, config.recompute) if config.bev_unet else nn.Identity()
        self._add_output_layers(unet, create_decoder(config.width))

    def _compute_bev_features(
        self, images: Tensor, geometry: CameraGeometry, radar_inputs: RadarInputs
    ) -> tuple[Tensor, FlipMasks]:
        radar = self._encode_radar(radar_inputs, self.radar_channels)
        (features,) = self._encode_images(images, self.merge_levels)
        flip_masks = self._sample_flips(images, dims=(2, 3))
        volume = lift_features(features, geometry.projection)
        volume = apply_flips(self._tokens_to_bev_map(volume.flatten(2)), flip_masks)
        if radar is not None:
            radar = apply_flips(self._tokens_to_bev_map(radar), flip_masks)
        return self.compress_volume(volume, radar), flip_masks
