"""Dense feature extraction from timm's ViTs, ResNets and ConvNeXts."""

from abc import ABC, abstractmethod
from typing import Any, cast

import timm
import torch
import torch.nn.functional as F
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers.patch_embed import PatchEmbed
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from segwright.common.errors import UserError, format_suggestion
from segwright.models.imagenet_s.config import SegmenterConfig
from segwright.models.imagenet_s.position_embedding import resize_position_embedding, resize_with_antialiasing

LEVEL_COUNT = 4  # of `Backbone.extract_levels`


class Backbone(ABC):
    """Adapts a timm model, with random weights, to segmentation.

    It is not an `nn.Module`: `Segmenter` registers `module` directly, so the state dict has timm's keys.

    Attributes:
        module: The timm model.
        num_features: The channel count of `extract_features`.
        mean: The channel means for normalizing images in [0, 1].
        std: The corresponding standard deviations.
        stride: The pixels along one cell of `extract_features`.
        level_stride: The pixels along one cell of `extract_levels`. It divides `stride`.
    """

    stride = 32
    level_stride = 16

    def __init__(self, config: SegmenterConfig, **timm_options: Any) -> None:
        try:
            module = timm.create_model(config.backbone, num_classes=0, drop_path_rate=config.drop_path, **timm_options)
        except (RuntimeError, TypeError, AssertionError) as error:
            raise UserError(
                f"model.backbone={config.backbone}: timm cannot build it for segmentation: {error}"
            ) from None
        self.module = cast(Any, module)  # its attributes depend on the model family
        self.num_features: int = self.module.num_features
        self._has_global_features = config.global_features
        uses_timm_weights = config.pretrained is True or "." in config.backbone
        timm_config: dict[str, Any] = self.module.pretrained_cfg if uses_timm_weights else {}
        self.mean: tuple[float, ...] = config.mean or timm_config.get("mean", IMAGENET_DEFAULT_MEAN)
        self.std: tuple[float, ...] = config.std or timm_config.get("std", IMAGENET_DEFAULT_STD)

    def compute_positions(self, height: int, width: int) -> Tensor | None:
        """Return the position embedding for images of this size, or None if timm's model needs none from outside."""
        return None

    def extract_features(self, images: Tensor, positions: Tensor | None) -> Tensor:
        """Return features (B, h, w, num_features) for normalized images (B, 3, H, W) and their `compute_positions`."""
        features: Tensor = self.module.forward_features(images)
        return features.permute(0, 2, 3, 1)

    def extract_levels(self, images: Tensor, positions: Tensor | None) -> Tensor:
        """Return the normalized features of several depths on one grid: (B, h, w, sum of `get_level_channels`).

        The arguments are those of `extract_features`. The image's height and width must be multiples of `stride`.
        With `model.global_features`, the last level has the same value in all cells.
        """
        grid_size = (images.shape[2] // self.level_stride, images.shape[3] // self.level_stride)
        levels = []
        for stage_output in self.module.forward_intermediates(images, indices=LEVEL_COUNT, intermediates_only=True):
            level = F.interpolate(stage_output, grid_size, mode="bilinear").permute(0, 2, 3, 1)
            levels.append(F.layer_norm(level, level.shape[3:]))
        if self._has_global_features:
            levels.append(levels[-1].mean((1, 2), keepdim=True).expand_as(levels[-1]))
        return torch.cat(levels, 3)

    def get_level_channels(self) -> list[int]:
        """Return the channel count of each level in `extract_levels`."""
        channels = [stage["num_chs"] for stage in self.module.feature_info[-LEVEL_COUNT:]]
        return [*channels, channels[-1]] if self._has_global_features else channels

    @abstractmethod
    def get_layers(self) -> list[nn.Module]:
        """Return the layers that `optimizer.layer_decay` counts, from the first after the stem to the last."""


class ViTBackbone(Backbone):
    """Returns the patch tokens as a grid."""

    def __init__(self, config: SegmenterConfig) -> None:
        super().__init__(config, dynamic_img_size=True)
        vit = self.module
        if not isinstance(vit.fc_norm, nn.Identity):  # it followed the pooling, and now applies to each token
            vit.norm = vit.fc_norm
        vit.fc_norm = nn.Identity()
        vit.attn_pool = nn.Identity()
        vit.head = nn.Identity()
        # Determined once, because a tracer wraps modules and thereby hides their type.
        self._has_standard_embedding = _has_standard_embedding(vit)
        self._uses_class_token = self._has_standard_embedding and (config.global_class_token or not vit.no_embed_class)
        self._has_standard_patches = type(vit.patch_embed) is PatchEmbed
        self.stride = vit.patch_embed.feat_ratio()
        self.level_stride = self.stride
        block_count = len(vit.blocks)
        self._level_blocks = sorted({(level * block_count - 1) // LEVEL_COUNT for level in range(1, LEVEL_COUNT + 1)})

    def compute_positions(self, height: int, width: int) -> Tensor | None:
        if not self._has_standard_embedding:
            return None
        vit = self.module
        patch_size = vit.patch_embed.feat_ratio()
        grid_size = (height // patch_size, width // patch_size)
        if vit.no_embed_class:
            positions = resize_with_antialiasing(vit.pos_embed, vit.patch_embed.grid_size, grid_size)
            return F.pad(positions, (0, 0, vit.num_prefix_tokens, 0))
        return resize_position_embedding(vit.pos_embed, vit.patch_embed.grid_size, grid_size, height - width)

    def extract_features(self, images: Tensor, positions: Tensor | None) -> Tensor:
        vit = self.module
        patch_size = vit.patch_embed.feat_ratio()
        height, width = images.shape[2:]
        grid_size = (height // patch_size, width // patch_size)
        # Incomplete patches are cropped, not padded: the published weights were trained without them.
        images = images[:, :, : grid_size[0] * patch_size, : grid_size[1] * patch_size]
        tokens: Tensor
        if positions is not None:
            tokens = vit.norm(vit.blocks(self._embed_tokens(images, positions)))
        else:
            tokens = vit.forward_features(images)
        return torch.unflatten(tokens[:, vit.num_prefix_tokens :], 1, grid_size)

    def extract_levels(self, images: Tensor, positions: Tensor | None) -> Tensor:
        vit = self.module
        if positions is None:
            levels = vit.forward_intermediates(
                images, indices=self._level_blocks, norm=True, output_fmt="NLC", intermediates_only=True
            )
        else:
            levels = []
            tokens = self._embed_tokens(images, positions)
            for index, block in enumerate(vit.blocks):
                tokens = block(tokens)
                if index in self._level_blocks:
                    levels.append(vit.norm(tokens[:, vit.num_prefix_tokens :]))
        if self._has_global_features:
            global_features = vit.norm(tokens[:, :1]) if self._uses_class_token else levels[-1].mean(1, keepdim=True)
            levels.append(global_features.expand_as(levels[-1]))
        grid_size = (images.shape[2] // self.stride, images.shape[3] // self.stride)
        return torch.unflatten(torch.cat(levels, 2), 1, grid_size)

    def get_level_channels(self) -> list[int]:
        channels = [self.num_features] * len(self._level_blocks)
        return [*channels, self.num_features] if self._has_global_features else channels

    def get_layers(self) -> list[nn.Module]:
        return list(self.module.blocks)

    def _embed_tokens(self, images: Tensor, positions: Tensor) -> Tensor:
        """Return the input of the first block, of shape (B, prefix tokens + h × w, C)."""
        vit = self.module
        prefix_tokens = [
            token.expand(len(images), -1, -1) for token in (vit.cls_token, vit.reg_token) if token is not None
        ]
        tokens = torch.cat([*prefix_tokens, self._embed_patches(images).flatten(1, 2)], 1)
        embedded: Tensor = vit.norm_pre(tokens + positions)
        return embedded

    def _embed_patches(self, images: Tensor) -> Tensor:
        """Return (B, h, w, C). timm's size check formats the size, for which a compiled graph becomes specialized."""
        layer = self.module.patch_embed
        patches: Tensor = (
            layer.norm(layer.proj(images).permute(0, 2, 3, 1)) if self._has_standard_patches else layer(images)
        )
        return patches


class ResNetBackbone(Backbone):
    """Returns the last stage, dilated to `model.output_stride`."""

    def __init__(self, config: SegmenterConfig) -> None:
        super().__init__(config, output_stride=config.output_stride)
        self.stride = config.output_stride
        self.level_stride = min(self.level_stride, self.stride)

    def get_layers(self) -> list[nn.Module]:
        return [*self.module.layer1, *self.module.layer2, *self.module.layer3, *self.module.layer4]


class ConvNeXtBackbone(Backbone):
    """Returns the last stage, without the classifier's norm."""

    def __init__(self, config: SegmenterConfig) -> None:
        super().__init__(config)
        self.module.norm_pre = nn.Identity()
        self.module.head = nn.Identity()

    def get_layers(self) -> list[nn.Module]:
        layers = []
        for stage in self.module.stages:
            if not isinstance(stage.downsample, nn.Identity):
                layers.append(stage.downsample)
            layers += stage.blocks
        return layers


_BACKBONES_BY_TIMM_MODULE: dict[str, type[ViTBackbone | ResNetBackbone | ConvNeXtBackbone]] = {
    "resnet": ResNetBackbone,
    "convnext": ConvNeXtBackbone,
    "vision_transformer": ViTBackbone,
    "vision_transformer_hybrid": ViTBackbone,
    "deit": ViTBackbone,
    "eva": ViTBackbone,
}
_UNSUPPORTED_MODEL_PATTERN = "*resnetaa*"  # their anti-aliased pooling fails on odd sizes


def create_backbone(config: SegmenterConfig) -> Backbone:
    """Return the backbone `config.backbone` with random weights, and without the layers of an RF-ConvNeXt."""
    backbone_classes = {}
    for timm_module, backbone_class in _BACKBONES_BY_TIMM_MODULE.items():
        for name in timm.list_models(module=timm_module, exclude_filters=_UNSUPPORTED_MODEL_PATTERN):
            backbone_classes[name] = backbone_class
    name = config.backbone.partition(".")[0]
    if name not in backbone_classes:
        raise UserError(
            f"model.backbone={name} is not a supported ViT, ResNet or ConvNeXt of timm. "
            f"{format_suggestion(name, backbone_classes)}"
        )
    if config.rf_mode and backbone_classes[name] is not ConvNeXtBackbone:
        raise UserError(f"model.rf_mode={config.rf_mode} requires a ConvNeXt, but model.backbone is {name}.")
    return backbone_classes[name](config)


def _has_standard_embedding(vit: nn.Module) -> bool:
    """Return whether there is a class token, each patch has a learned position, and no register token has one."""
    if type(vit) is not VisionTransformer or vit.cls_token is None or vit.pos_embed is None:
        return False
    return vit.no_embed_class or vit.reg_token is None
