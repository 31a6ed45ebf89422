"""The head `decoder`: it fuses four levels of a backbone, and recovers fine detail from the image itself."""

import torch.nn.functional as F
from torch import Tensor, nn

from segwright.models.imagenet_s.backbones import create_backbone
from segwright.models.imagenet_s.config import SegmenterConfig
from segwright.models.imagenet_s.linear import DepthToSpace
from segwright.models.imagenet_s.segmenter import PIXELS_PER_CELL, Segmenter, resize_bilinear

DROPOUT = 0.1


class Decoder(nn.Module):
    """Upsamples a grid of features by 4, in two stages that each add the features of a small convolutional stem.

    Attribute names give the stride in the image, in which a cell of the grid has `PIXELS_PER_CELL` pixels.

    Args:
        in_channels: The channel count of the features.
        num_classes: The channel count of the result.
        sub_pixels: The number of logits along each axis of a cell at stride 4.
        width: The channel count on the grid of the features.
    """

    def __init__(self, in_channels: int, num_classes: int, sub_pixels: int, width: int) -> None:
        super().__init__()
        self.input_norm = nn.BatchNorm2d(in_channels, affine=False)  # a few channels of a ViT have outlying scales
        self.projection = _create_block(in_channels, width, kernel_size=1)
        self.dropout = nn.Dropout2d(DROPOUT)
        self.context = _create_block(width, width)
        self.stem4 = nn.Sequential(_create_block(3, 16, 4, stride=2), _create_block(16, 32, 4, stride=2))
        self.stem8 = _create_block(32, 64, stride=2)
        self.expand8 = nn.Conv2d(width, 4 * 64, 1)
        self.fuse8 = _create_block(64, 64)
        self.reduce4 = nn.Conv2d(64, 32, 1)
        self.fuse4 = _create_block(32, 32)
        self.coarse_classifier = nn.Linear(width, num_classes)
        self.classifier = nn.Linear(32, sub_pixels**2 * num_classes)
        self.upsample = DepthToSpace(sub_pixels)
        for layer in (self.coarse_classifier, self.classifier):
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.zeros_(layer.bias)

    def forward(self, features: Tensor, images: Tensor) -> Tensor:
        """Return logits (B, num_classes, 4 × sub_pixels × h, 4 × sub_pixels × w).

        Args:
            features: Shape (B, h, w, in_channels).
            images: Normalized, of shape (B, 3, 16 × h, 16 × w).
        """
        context = self.dropout(self.projection(self.input_norm(features.permute(0, 3, 1, 2))))
        context = context + self.context(context)
        detail = self.stem4(images)
        hidden = self.fuse8(F.pixel_shuffle(self.expand8(context), 2) + self.stem8(detail))
        hidden = self.fuse4(F.interpolate(self.reduce4(hidden), scale_factor=2, mode="bilinear") + detail)
        logits: Tensor = self.upsample(self.classifier(hidden.permute(0, 2, 3, 1))).permute(0, 3, 1, 2)
        coarse_logits = self.coarse_classifier(context.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return logits + resize_bilinear(coarse_logits, logits.shape[2], logits.shape[3])


class DecoderSegmenter(Segmenter):
    """A backbone with a `Decoder`. Images are resampled to whole cells, so the logits cover them exactly."""

    def __init__(self, config: SegmenterConfig, num_classes: int) -> None:
        backbone = create_backbone(config)
        channels = sum(backbone.get_level_channels())
        decoder = Decoder(channels, num_classes, config.sub_pixels, config.decoder_width)
        super().__init__(backbone, decoder, config=config, num_classes=num_classes)
        self.feature_stride = backbone.level_stride
        self._feature_channels = channels

    def get_class_axes(self) -> dict[str, int | None]:
        return {
            f"head.{layer}.{name}": 0 for layer in ("classifier", "coarse_classifier") for name in ("weight", "bias")
        }

    def get_optimized_modules(self) -> list[nn.Module]:
        return [*super().get_optimized_modules(), self.head]

    def _compute_positions(self, height: int, width: int) -> Tensor | None:
        return super()._compute_positions(self._round_length(height), self._round_length(width))

    def _extract_features(self, images: Tensor, positions: Tensor | None) -> Tensor:
        return self._backbone_adapter.extract_levels(self._resize_to_whole_cells(images), positions)

    def _compute_logits(self, features: Tensor, images: Tensor) -> Tensor:
        rows, columns = features.shape[1:3]
        logits: Tensor = self.head(features, resize_bilinear(images, PIXELS_PER_CELL * rows, PIXELS_PER_CELL * columns))
        return logits


def _create_block(in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, (kernel_size - 1) // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))
