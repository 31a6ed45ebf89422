"""The `linear` architecture of Gao et al., Large-scale Unsupervised Semantic Segmentation (2022).

One linear layer classifies each feature vector. Its initialization and upsampling depend on the backbone family.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segwright.models.imagenet_s.backbones import ConvNeXtBackbone, ResNetBackbone, create_backbone
from segwright.models.imagenet_s.config import SegmenterConfig
from segwright.models.imagenet_s.segmenter import Segmenter

BENCHMARK_CLASS_COUNT = 920


class BilinearUpsample(nn.Module):
    """Doubles the resolution: (B, h, w, C) → (B, 2h, 2w, C)."""

    def forward(self, logits: Tensor) -> Tensor:
        upsampled: Tensor = F.interpolate(logits.permute(0, 3, 1, 2), scale_factor=2, mode="bilinear")
        return upsampled.permute(0, 2, 3, 1)


class DepthToSpace(nn.Module):
    """Moves channels into square blocks: (B, h, w, factor² × C) → (B, factor × h, factor × w, C).

    Unlike in `nn.PixelShuffle`, the class is the fastest-varying part of the input channel.
    """

    def __init__(self, factor: int) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, logits: Tensor) -> Tensor:
        blocks = torch.unflatten(logits, 3, (self.factor, self.factor, -1))
        blocks = blocks.transpose(2, 3)  # (B, h, factor, w, factor, C)
        return blocks.flatten(3, 4).flatten(1, 2)


def create_linear_segmenter(config: SegmenterConfig, num_classes: int) -> Segmenter:
    """Return the model with random weights, and without the layers of an RF-ConvNeXt."""
    backbone = create_backbone(config)
    norm = None
    upsample: nn.Module | None = None
    if isinstance(backbone, ConvNeXtBackbone):
        norm = nn.LayerNorm(backbone.num_features, eps=1e-6)
        head = _create_head(backbone.num_features, config.sub_pixels**2 * num_classes, std=0.02)
        nn.init.zeros_(head.bias)
        upsample = DepthToSpace(config.sub_pixels)
    elif isinstance(backbone, ResNetBackbone):
        # The authors' √(2 / num_classes) is far too large for a few classes.
        std = (2 / max(num_classes, BENCHMARK_CLASS_COUNT)) ** 0.5
        head = _create_head(backbone.num_features, num_classes, std)
        upsample = BilinearUpsample()
    else:
        head = _create_head(backbone.num_features, num_classes, std=2e-5)
    return Segmenter(backbone, head, config=config, num_classes=num_classes, norm=norm, upsample=upsample)


def _create_head(in_features: int, out_features: int, std: float) -> nn.Linear:
    head = nn.Linear(in_features, out_features)
    nn.init.normal_(head.weight, std=std)
    return head
