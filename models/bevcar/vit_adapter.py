"""The DINOv2 image encoder: a convolutional pyramid that exchanges features with timm's ViT (ViT-Adapter)."""

from collections import OrderedDict
from functools import partial
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segwright.models.bevcar.attention import DeformableAttention, LevelShapes
from segwright.models.bevcar.config import BevModelConfig
from segwright.models.bevcar.geometry import compute_cell_centers
from segwright.models.bevcar.layers import create_conv, map_to_tokens, tokens_to_map
from segwright.models.ops.gpu import prepare_convolution_weight
from segwright.models.ops.memory import run_repeated_block, run_with_gradient_checkpointing
from segwright.models.ops.norms import get_batch_norm_affine
from segwright.models.ops.weight_cache import CachingModule

VIT_WIDTHS = {"dinov2_base": 768, "dinov2_small": 384}
PATCH_SIZE = 14
POSITION_GRID_SIZE = 37  # patches along each axis of the stored position embedding
BLOCKS_PER_STAGE = 3
LAYER_NORM_EPSILON = 1e-6


def create_dinov2_backbone(width: int) -> Any:
    """Return timm's ViT in the configuration of DINOv2 without registers, with random weights."""
    from timm.models.vision_transformer import VisionTransformer

    backbone = VisionTransformer(
        img_size=POSITION_GRID_SIZE * PATCH_SIZE,
        patch_size=PATCH_SIZE,
        num_classes=0,
        embed_dim=width,
        depth=12,
        num_heads=width // 64,
        init_values=1.0,
        norm_layer=partial(nn.LayerNorm, eps=LAYER_NORM_EPSILON),
    )
    backbone.norm.requires_grad_(False)  # every checkpoint contains it, but BEVCar never applies it
    return backbone


class TokenLayout(NamedTuple):
    """The feature maps that a token sequence is concatenated from."""

    shapes: LevelShapes
    centers: Tensor  # (token_count, 2)

    def split_into_maps(self, tokens: Tensor) -> list[Tensor]:
        """Return one contiguous channels-last map per level."""
        chunks = tokens.split([height * width for height, width in self.shapes], dim=1)
        return [
            tokens_to_map(chunk, shape).contiguous(memory_format=torch.channels_last)
            for chunk, shape in zip(chunks, self.shapes, strict=True)
        ]


class AdapterCrossAttention(nn.Module):
    def __init__(self, width: int, level_count: int) -> None:
        super().__init__()
        self.query_norm = nn.LayerNorm(width, LAYER_NORM_EPSILON)
        self.feat_norm = nn.LayerNorm(width, LAYER_NORM_EPSILON)
        self.attn = DeformableAttention(width, head_count=6, level_count=level_count, point_count=4)

    def _apply_attention(
        self, queries: Tensor, query_layout: TokenLayout, context: Tensor, context_layout: TokenLayout
    ) -> Tensor:
        queries = self.query_norm(queries)
        output: Tensor = self.attn(queries, query_layout.centers, self.feat_norm(context), context_layout.shapes)
        return output


class Injector(AdapterCrossAttention):
    """Cross-attention from the ViT's patches to the pyramid."""

    def __init__(self, width: int) -> None:
        super().__init__(width, level_count=3)
        self.gamma = nn.Parameter(torch.zeros(width))

    def forward(
        self, patches: Tensor, patch_layout: TokenLayout, pyramid: Tensor, pyramid_layout: TokenLayout
    ) -> Tensor:
        return patches.addcmul(self.gamma, self._apply_attention(patches, patch_layout, pyramid, pyramid_layout))


class Extractor(AdapterCrossAttention):
    """Cross-attention from the pyramid to the ViT's patches, followed by a convolutional feed-forward network."""

    def __init__(self, width: int) -> None:
        super().__init__(width, level_count=1)
        hidden_width = width // 4
        self.ffn_norm = nn.LayerNorm(width, LAYER_NORM_EPSILON)
        self.fc1 = _create_linear(width, hidden_width)
        self.fc2 = _create_linear(hidden_width, width)
        self.dwconv = nn.Conv2d(hidden_width, hidden_width, 3, padding=1, groups=hidden_width)

    def forward(
        self, pyramid: Tensor, pyramid_layout: TokenLayout, patches: Tensor, patch_layout: TokenLayout
    ) -> Tensor:
        pyramid = pyramid + self._apply_attention(pyramid, pyramid_layout, patches, patch_layout)
        levels = pyramid_layout.split_into_maps(self.fc1(self.ffn_norm(pyramid)))
        hidden = torch.cat([map_to_tokens(self.dwconv(level)) for level in levels], 1)
        output: Tensor = pyramid + self.fc2(F.gelu(hidden))
        return output


class DinoEncoder(CachingModule):
    """Maps images to levels of stride 4, 8, 16 and 32."""

    level_count = 4
    lifted_level_index = 1

    def __init__(self, config: BevModelConfig) -> None:
        super().__init__()
        width = VIT_WIDTHS[config.encoder]
        self.recompute = config.recompute
        first_stage = nn.Sequential(
            _create_stem_unit(3, 64, stride=2),
            _create_stem_unit(64, 64),
            _create_stem_unit(64, 64),
            nn.MaxPool2d(3, 2, 1),
        )
        self.stem = nn.ModuleList([first_stage])
        for in_channels, out_channels in [(64, 128), (128, 256), (256, 256)]:
            self.stem.append(_create_stem_unit(in_channels, out_channels, stride=2))
        # The input projections to the ViT's width. The attribute's name is a state-dict key.
        self.widen = nn.ModuleList(create_conv(channels, width, 1, bias=True) for channels in (64, 128, 256, 256))
        self.level_embed = nn.Parameter(torch.randn(3, width))
        self.injectors = nn.ModuleList(Injector(width) for _ in range(4))
        self.extractors = nn.ModuleList(Extractor(width) for _ in range(4))
        self.last_extractors = nn.ModuleList(Extractor(width) for _ in range(2))
        self.up = nn.ConvTranspose2d(width, width, 2, 2)
        self.norms = nn.ModuleList(nn.BatchNorm2d(width) for _ in range(4))
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
                fan_out = module.kernel_size[0] ** 2 * module.out_channels // module.groups
                nn.init.normal_(module.weight, std=(2 / fan_out) ** 0.5)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)
        self.compress = nn.ModuleList(create_conv(width, config.width, 1, bias=True) for _ in range(4))
        self.output_norm = nn.InstanceNorm2d(config.width)
        self.backbone = create_dinov2_backbone(width)
        if config.freeze_vit:
            self.backbone.requires_grad_(False)

    def forward(self, images: Tensor) -> list[Tensor]:
        run_module = partial(run_with_gradient_checkpointing, self.recompute)
        run_block = partial(run_repeated_block, self.recompute)
        stem_outputs = []
        x = images
        for stage in self.stem:
            x = run_module(stage, x)
            stem_outputs.append(x)
        pyramid = self._embed_pyramid(stem_outputs)
        pyramid_layout = _create_token_layout(images, strides=(8, 16, 32))
        class_token, patches = self._embed_patches(images)
        patch_layout = _create_token_layout(images, strides=(PATCH_SIZE,))

        for stage_index, (injector, extractor) in enumerate(zip(self.injectors, self.extractors, strict=True)):
            tokens = torch.cat([class_token, run_block(injector, patches, patch_layout, pyramid, pyramid_layout)], 1)
            for block_index in range(BLOCKS_PER_STAGE):
                tokens = run_block(self.backbone.blocks[BLOCKS_PER_STAGE * stage_index + block_index], tokens)
            class_token = tokens[:, :1]
            patches = tokens[:, 1:]
            pyramid = run_block(extractor, pyramid, pyramid_layout, patches, patch_layout)
        for extractor in self.last_extractors:
            pyramid = run_block(extractor, pyramid, pyramid_layout, patches, patch_layout)
        levels: list[Tensor] = run_module(self, stem_outputs[0], pyramid, pyramid_layout, method=self._compute_levels)
        return levels

    def _embed_pyramid(self, stem_outputs: list[Tensor]) -> Tensor:
        """Return the tokens (N, token_count, D) of the levels of stride 8, 16 and 32."""
        levels = []
        for projection, x, embedding in zip(self.widen[1:], stem_outputs[1:], self.level_embed, strict=True):
            levels.append(map_to_tokens(projection(x)) + embedding)
        return torch.cat(levels, 1)

    def _embed_patches(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the class token (N, 1, D) and the patches (N, patch_count, D).

        timm's embedding resamples the positions with antialiasing, but the published weights were trained without it.
        """
        patches = self.backbone.patch_embed.proj(images)
        size = (patches.shape[2], patches.shape[3])
        class_token, positions = self.compute_once(("positions", size), partial(self._compute_positions, size))
        return class_token.expand(len(images), -1, -1), map_to_tokens(patches + positions)

    def _compute_positions(self, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """Return the class token with its position (1, 1, D), and the positions (1, D, *size) of the patches."""
        positions = tokens_to_map(self.backbone.pos_embed[:, 1:], (POSITION_GRID_SIZE, POSITION_GRID_SIZE))
        positions = F.interpolate(positions, size, mode="bicubic")
        return self.backbone.cls_token + self.backbone.pos_embed[:, :1], positions

    def _compute_levels(self, stem_output: Tensor, pyramid: Tensor, pyramid_layout: TokenLayout) -> list[Tensor]:
        maps = pyramid_layout.split_into_maps(pyramid)
        if self.training:
            levels = [self.compress[0](self.norms[0](self.widen[0](stem_output) + self._upsample_2x(maps[0])))]
        else:
            stem_weight, upsampling_weight = self.compute_once("stride 4", self._fold_stride4_weights)
            levels = [F.conv2d(stem_output, stem_weight) + F.conv_transpose2d(maps[0], upsampling_weight, stride=2)]
        for compress, norm, x in zip(self.compress[1:], self.norms[1:], maps, strict=True):
            levels.append(compress(norm(x)))
        return [F.gelu(self.output_norm(level)) for level in levels]

    def _upsample_2x(self, x: Tensor) -> Tensor:
        """Return `self.up(x)`, computed as one matrix product since its 2×2 blocks do not overlap."""
        blocks = F.linear(x.permute(0, 2, 3, 1), self.up.weight.permute(2, 3, 1, 0).flatten(0, 2))
        pixels = torch.unflatten(blocks, 3, (2, 2, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)  # (N, 2H, 2W, D)
        return pixels.add_(cast(Tensor, self.up.bias)).permute(0, 3, 1, 2)

    def _fold_stride4_weights(self) -> tuple[Tensor, Tensor]:
        """With running statistics the four layers are affine, so their weights compose and no map of width D is needed.

        The instance norm that follows cancels all their biases.
        """
        scale, _ = get_batch_norm_affine(cast(nn.BatchNorm2d, self.norms[0]))
        output_weight = cast(nn.Conv2d, self.compress[0]).weight.flatten(1) * scale  # (C, D)
        stem_weight = torch.einsum("cd,dixy->cixy", output_weight, cast(nn.Conv2d, self.widen[0]).weight)
        upsampling_weight = torch.einsum("cd,idxy->icxy", output_weight, self.up.weight)
        return prepare_convolution_weight(stem_weight), prepare_convolution_weight(upsampling_weight)


def _create_token_layout(images: Tensor, strides: tuple[int, ...]) -> TokenLayout:
    shapes = [(images.shape[2] // stride, images.shape[3] // stride) for stride in strides]
    centers = torch.cat([compute_cell_centers(height, width, images.device) for height, width in shapes])
    return TokenLayout(shapes, centers)


def _create_stem_unit(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    conv = create_conv(in_channels, out_channels, 3, stride)
    return nn.Sequential(OrderedDict(conv=conv, norm=nn.BatchNorm2d(out_channels), relu=nn.ReLU(inplace=True)))


def _create_linear(in_features: int, out_features: int) -> nn.Linear:
    linear = nn.Linear(in_features, out_features)
    nn.init.normal_(linear.weight, std=0.02)
    nn.init.zeros_(linear.bias)
    return linear
