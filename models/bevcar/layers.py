"""Small layers and tensor layout conversions that the BEV models share."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

type FlipMasks = dict[int, Tensor]  # by dimension: a boolean mask (N, 1, 1, 1) of the maps to flip


def create_conv(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, *, bias: bool = False
) -> nn.Conv2d:
    """Return a convolution with padding of half its kernel size."""
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=bias)


def create_conv_norm_relu(in_channels: int, out_channels: int, *, bias: bool = False) -> list[nn.Module]:
    """Return a 3×3 convolution, an instance norm and a ReLU, to be unpacked into an `nn.Sequential`."""
    return [
        create_conv(in_channels, out_channels, 3, bias=bias),
        nn.InstanceNorm2d(out_channels),
        nn.ReLU(inplace=True),
    ]


def resize_to_match(x: Tensor, target: Tensor) -> Tensor:
    """Return `x` bilinearly resized to the height and width of `target`."""
    return F.interpolate(x, target.shape[2:], mode="bilinear")


def map_to_tokens(feature_map: Tensor) -> Tensor:
    """Reshape (N, C, H, W) to (N, H·W, C), without a copy for a channels-last map."""
    return feature_map.permute(0, 2, 3, 1).flatten(1, 2)


def tokens_to_map(tokens: Tensor, shape: tuple[int, int]) -> Tensor:
    """Reshape (N, H·W, C) to a channels-last map (N, C, H, W)."""
    return torch.unflatten(tokens, 1, shape).permute(0, 3, 1, 2)


def apply_flips(maps: Tensor, flip_masks: FlipMasks) -> Tensor:
    """Return `maps` (N, C, H, W) with the selected ones flipped. A second call undoes the first."""
    for dim, mask in flip_masks.items():
        maps = torch.where(mask, maps.flip(dim), maps).contiguous(memory_format=torch.channels_last)
    return maps


class LevelMerger(nn.Sequential):
    """Merges the four levels of the DINOv2 encoder into one map of stride 8."""

    def __init__(self, width: int) -> None:
        super().__init__(
            create_conv(4 * width, width, 3),
            nn.InstanceNorm2d(width),
            nn.GELU(),
            create_conv(width, width, 3),
            nn.InstanceNorm2d(width),
            nn.GELU(),
        )

    def forward(self, input: list[Tensor]) -> Tensor:
        x = torch.cat([resize_to_match(level, input[1]) for level in input], 1)
        for layer in self:
            x = layer(x)
        return x
