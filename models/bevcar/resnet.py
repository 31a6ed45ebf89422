"""The first three stages of a ResNet, with torchvision's state-dict keys, and the ResNet image encoder."""

import torch
from torch import Tensor, nn

from segwright.models.bevcar.config import BevModelConfig
from segwright.models.bevcar.layers import create_conv, create_conv_norm_relu, resize_to_match
from segwright.models.ops.memory import run_with_gradient_checkpointing

STAGE_DEPTHS = {"resnet18": (2, 2, 2), "resnet50": (3, 4, 6), "resnet101": (3, 4, 23)}


class BasicBlock(nn.Module):
    expansion = 1

    def __init__(self, in_channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1 = create_conv(in_channels, width, 3, stride)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = create_conv(width, width, 3)
        self.bn2 = nn.BatchNorm2d(width)
        _init_convolutions(self.conv1, self.conv2)
        nn.init.zeros_(self.bn2.weight)  # the block starts as the identity
        self.downsample = _create_shortcut(in_channels, width, stride)

    def forward(self, x: Tensor) -> Tensor:
        shortcut = self.downsample(x)
        x = self.bn1(self.conv1(x)).relu_()
        output: Tensor = self.bn2(self.conv2(x)).add_(shortcut).relu_()
        return output


class Bottleneck(nn.Module):
    expansion = 4

    def __init__(self, in_channels: int, width: int, stride: int) -> None:
        super().__init__()
        out_channels = self.expansion * width
        self.conv1 = create_conv(in_channels, width, 1)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = create_conv(width, width, 3, stride)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3 = create_conv(width, out_channels, 1)
        self.bn3 = nn.BatchNorm2d(out_channels)
        _init_convolutions(self.conv1, self.conv2, self.conv3)
        nn.init.zeros_(self.bn3.weight)  # the block starts as the identity
        self.downsample = _create_shortcut(in_channels, out_channels, stride)

    def forward(self, x: Tensor) -> Tensor:
        shortcut = self.downsample(x)
        x = self.bn1(self.conv1(x)).relu_()
        x = self.bn2(self.conv2(x)).relu_()
        output: Tensor = self.bn3(self.conv3(x)).add_(shortcut).relu_()
        return output


class ResNet(nn.Module):
    """A stem convolution and three residual stages. `forward` returns the output of each stage."""

    def __init__(self, stem: nn.Conv2d, name: str, *, use_max_pool: bool, recompute: bool) -> None:
        super().__init__()
        self.recompute = recompute
        self.conv1 = stem
        self.bn1 = nn.BatchNorm2d(stem.out_channels)
        self.maxpool = nn.MaxPool2d(3, 2, 1) if use_max_pool else nn.Identity()
        block_class = BasicBlock if name == "resnet18" else Bottleneck
        channels = stem.out_channels
        self.stage_channels = []
        stages = []
        for stage_index, depth in enumerate(STAGE_DEPTHS[name]):
            width = stem.out_channels * 2**stage_index
            blocks = nn.ModuleList()
            for block_index in range(depth):
                stride = 2 if stage_index > 0 and block_index == 0 else 1
                blocks.append(block_class(channels, width, stride))
                channels = block_class.expansion * width
            stages.append(blocks)
            self.stage_channels.append(channels)
        self.layer1, self.layer2, self.layer3 = stages

    def forward(self, x: Tensor) -> list[Tensor]:
        x = self.maxpool(self.bn1(self.conv1(x)).relu_())
        stage_outputs = []
        for stage in (self.layer1, self.layer2, self.layer3):
            for block in stage:
                x = run_with_gradient_checkpointing(self.recompute, block, x)
            stage_outputs.append(x)
        return stage_outputs


class ResNetEncoder(nn.Module):
    """Maps images to levels of stride 4, 8 and 16, if `multi_scale` is set, followed by a merged level of stride 8.

    With `merged_level_only`, the layers of the other levels are frozen and unused. A baseline's checkpoint may still
    contain them.
    """

    lifted_level_index = -1

    def __init__(self, config: BevModelConfig, *, merged_level_only: bool) -> None:
        super().__init__()
        stem = create_conv(3, config.resnet_width, 7, stride=2)
        self.backbone = ResNet(stem, config.encoder, use_max_pool=True, recompute=config.recompute)
        stage_channels = self.backbone.stage_channels
        self.merge = nn.Sequential(
            *create_conv_norm_relu(stage_channels[1] + stage_channels[2], stage_channels[1]),
            *create_conv_norm_relu(stage_channels[1], stage_channels[1]),
            nn.Conv2d(stage_channels[1], config.width, 1),
        )
        self.compress = nn.ModuleList()
        if config.multi_scale:
            self.compress.extend(nn.Conv2d(channels, config.width, 1) for channels in stage_channels)
        self.compress.requires_grad_(not merged_level_only)
        self.level_count = 1 if merged_level_only else len(self.compress) + 1

    def forward(self, images: Tensor) -> list[Tensor]:
        stage_outputs = self.backbone(images)
        _, stride8, stride16 = stage_outputs
        merged = self.merge(torch.cat([stride8, resize_to_match(stride16, stride8)], 1))
        if self.level_count == 1:
            return [merged]
        return [*(compress(x) for compress, x in zip(self.compress, stage_outputs, strict=True)), merged]


def _init_convolutions(*convolutions: nn.Conv2d) -> None:
    for convolution in convolutions:
        nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")


def _create_shortcut(in_channels: int, out_channels: int, stride: int) -> nn.Module:
    if stride == 1 and in_channels == out_channels:
        return nn.Identity()
    convolution = create_conv(in_channels, out_channels, 1, stride)
    _init_convolutions(convolution)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels))
