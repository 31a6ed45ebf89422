"""The model of every image architecture: a backbone and a head."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.layers.patch_embed import PatchEmbed
from torch import Tensor, nn

from segwright.common.torch_internals import mark_dynamic_axes
from segwright.models.imagenet_s.backbones import Backbone
from segwright.models.imagenet_s.config import SegmenterConfig
from segwright.models.imagenet_s.parameter_groups import ParameterGroupConfig, create_parameter_groups
from segwright.models.ops.images import normalize_images
from segwright.models.spec import TaskModel

PIXELS_PER_CELL = 16  # the resolution at which a head sees the image, along one cell of the features


class Segmenter(TaskModel):
    """Computes `upsample(head(norm(features)))`. These modules take and return tensors of shape (B, h, w, C).

    Args:
        backbone: Extracts the features.
        head: Maps the features to logits.
        config: The settings that the model was built from.
        num_classes: The channel count of the result.
        norm: Normalizes the features; default: none.
        upsample: Increases the resolution of the head's output; default: none.

    Attributes:
        feature_stride: The input pixels along one cell of `compute_features`.
    """

    captures_training = True

    def __init__(
        self,
        backbone: Backbone,
        head: nn.Module,
        *,
        config: SegmenterConfig,
        num_classes: int,
        norm: nn.Module | None = None,
        upsample: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.config = config
        self.num_classes = num_classes
        self.mean = backbone.mean
        self.std = backbone.std
        self.feature_stride = backbone.stride
        self._feature_channels = backbone.num_features
        self._backbone_adapter = backbone
        self.backbone: Any = backbone.module
        self.norm = nn.Identity() if norm is None else norm
        self.head = head
        self.upsample = nn.Identity() if upsample is None else upsample

    def forward(self, images: Tensor, features: Tensor | None = None) -> Tensor:
        """Return logits (B, num_classes, h, w) for images (B, 3, H, W), given as uint8 or as normalized floats.

        With `features`, which are the images' `compute_features` or a crop of both, the backbone does not run.
        """
        logits: Tensor
        if features is None:
            logits = self.forward_static(**self.precompute_indices(images))
        else:
            logits = self.forward_static(images, None, features)
        return logits

    def precompute_indices(self, images: Tensor) -> dict[str, Any]:
        """Return `images` and a ViT's resized positions. Outside training, one graph takes every size."""
        positions = self._compute_positions(images.shape[2], images.shape[3])
        if self.is_compiled and not self.training:
            images = mark_dynamic_axes(images, 0, 2, 3)
            positions = None if positions is None else mark_dynamic_axes(positions.clone(), 1)
        return {"images": images, "positions": positions}

    def forward_static(self, images: Tensor, positions: Tensor | None, features: Tensor | None = None) -> Tensor:
        images = self._normalize_images(images)
        if features is None:
            return self._compute_logits(self._extract_features(images, positions), images)
        return self._compute_logits(features.to(images.dtype), images)

    def compute_features(self, images: Tensor) -> Tensor:
        """Return the backbone's output (B, *`get_feature_shape`), for images that are resampled to whole cells."""
        images = self._resize_to_whole_cells(self._normalize_images(images))
        return self._extract_features(images, self._compute_positions(images.shape[2], images.shape[3]))

    def get_feature_shape(self, height: int, width: int) -> tuple[int, int, int]:
        """Return the rows, columns and channels of `compute_features` for an image of this size."""
        rows = self._round_length(height) // self.feature_stride
        return rows, self._round_length(width) // self.feature_stride, self._feature_channels

    def get_backbone_layers(self) -> list[nn.Module]:
        """Return the layers that `optimizer.layer_decay` and `optimizer.trained_layers` count."""
        return self._backbone_adapter.get_layers()

    def create_example_inputs(self, seed: int) -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(seed)
        return {"images": torch.randint(256, (1, 3, 64, 96), dtype=torch.uint8, generator=generator)}

    def get_parameter_groups(self, config: ParameterGroupConfig) -> list[dict[str, Any]]:
        return create_parameter_groups(self, self.get_backbone_layers(), self.config, config)

    def get_class_axes(self) -> dict[str, int | None]:
        return {"head.weight": 0, "head.bias": 0}

    def get_optimized_modules(self) -> list[nn.Module]:
        """Only the linear layers and the patch embedding: timm's other convolutions and batch norms run unchanged."""
        return [module for module in self.modules() if isinstance(module, nn.Linear | PatchEmbed)]

    def _normalize_images(self, images: Tensor) -> Tensor:
        if images.dtype == torch.uint8:
            images = normalize_images(images, self.mean, self.std)
        return images.contiguous(memory_format=torch.channels_last)

    def _round_length(self, length: int) -> int:
        """Return the smallest multiple of the backbone's stride that is at least `length`."""
        stride = self._backbone_adapter.stride
        return (length + stride - 1) // stride * stride

    def _resize_to_whole_cells(self, images: Tensor) -> Tensor:
        return resize_bilinear(images, self._round_length(images.shape[2]), self._round_length(images.shape[3]))

    def _compute_positions(self, height: int, width: int) -> Tensor | None:
        return self._backbone_adapter.compute_positions(height, width)

    def _extract_features(self, images: Tensor, positions: Tensor | None) -> Tensor:
        return self._backbone_adapter.extract_features(images, positions)

    def _compute_logits(self, features: Tensor, images: Tensor) -> Tensor:
        logits: Tensor = self.upsample(self.head(self.norm(features)))
        return logits.permute(0, 3, 1, 2)


def resize_bilinear(maps: Tensor, height: int, width: int) -> Tensor:
    """Return float maps (B, C, H, W) resampled to (B, C, height, width)."""
    resized: Tensor = F.interpolate(maps, (height, width), mode="bilinear")
    return resized
