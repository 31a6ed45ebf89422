"""Spatiotemporal fusion: align a step's frames to its center frame, merge them, and decode to full resolution."""

import torch
from torch import Tensor, nn

from segwright.models.esr.config import LEVEL_COUNT, ESRModelConfig
from segwright.models.esr.layers import ConvNormAct, DeformableConv, create_double_conv, upsample_2x


class SpatiotemporalFusion(nn.Module):
    """Deformable alignment with attention (`has_dcnatten`), and a decoder with gated skips (`has_scaleaggre`)."""

    def __init__(self, config: ESRModelConfig) -> None:
        super().__init__()
        self.config = config
        channels = config.feature_channels
        if config.has_dcnatten:
            self.offset = create_double_conv(config, 2 * channels, channels)
            self.dcn = DeformableConv(channels)
            self.convblock = create_double_conv(config, 2 * channels, channels)
            self.kernel = ConvNormAct(config, channels, 2, "sigmoid", kernel_size=1)
            layers = nn.ModuleList([nn.Linear(channels, channels // 2), nn.Linear(channels // 2, 2 * channels)])
            self.fc = nn.ModuleList([nn.ModuleDict({"layers": layers})])
            self.dcn_fusion = create_double_conv(config, 2 * channels, channels)
        self.dense_fusion = create_double_conv(config, config.num_frame * channels, channels)
        level_channels = [channels // 2**level for level in range(LEVEL_COUNT)]
        if config.has_scaleaggre:
            self.attens = nn.ModuleList(ConvNormAct(config, count, 1, "sigmoid") for count in level_channels)
        self.recons = nn.ModuleList(ConvNormAct(config, count, count // 2, "relu") for count in level_channels)

    def forward(self, features: Tensor, skip_features: list[Tensor]) -> Tensor:
        """Fuse and decode the frames of each step.

        Args:
            features: Tensor of shape (num_frame, step_count, B, H, W, C).
            skip_features: The encoder's maps (L, B, h, w, c) of all frames, from the lowest resolution to the highest.

        Returns:
            Tensor of shape (step_count, B, 8H, 8W, C / 8).
        """
        frame_count, step_count = features.shape[:2]
        frames = list(features.unbind())
        if self.config.has_dcnatten:
            center = frames.pop(frame_count // 2)
            aligned = self._align_frames(torch.cat(frames), torch.cat([center] * len(frames)))
            frames = [*aligned.split(step_count), center]
        x: Tensor = self.dense_fusion(torch.cat(frames, -1))
        for level, skip in enumerate(skip_features):
            if self.config.has_scaleaggre:
                weighted = skip * (self.attens[level](skip, joint_statistics=True) / frame_count)
                for index in range(frame_count):
                    x = x + weighted[index : index + step_count]
            x = self.recons[level](upsample_2x(x))
        return x

    def _align_frames(self, neighbors: Tensor, centers: Tensor) -> Tensor:
        aligned = self.dcn(neighbors, self.offset(torch.cat([neighbors, centers], -1))).relu()
        pairs = torch.cat([aligned, centers], -1)
        attention_features = self.convblock(pairs)
        squeeze, excite = self.get_submodule("fc.0.layers").children()
        pooled = attention_features.flatten(2, 3).max(2).values
        channel_attention = excite(squeeze(pooled).relu()).sigmoid()[:, :, None, None]
        spatial_attention = self.kernel(attention_features)[..., None]
        weighted = (torch.unflatten(pairs, -1, (2, -1)) * spatial_attention).flatten(-2) * channel_attention
        fused: Tensor = self.dcn_fusion(weighted)
        return fused
