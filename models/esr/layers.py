"""Layers of ESR.

Feature maps have shape (calls, B, H, W, C). The first axis stacks what the upstream code computes in separate calls.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segwright.models.esr.config import ESRModelConfig

DEFORMABLE_GROUPS = 8
KERNEL_POINTS = 9  # of a 3×3 kernel


def apply_2d(layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a layer for (N, C, H, W) to `x` of shape (calls, B, H, W, C). The layer gets a channels-last view."""
    output = layer(x.flatten(0, 1).permute(0, 3, 1, 2))
    return torch.unflatten(output.permute(0, 2, 3, 1), 0, x.shape[:2])


def apply_norm(norm: nn.Module, x: Tensor, *, joint_statistics: bool = False) -> Tensor:
    """Normalize `x` of shape (calls, B, H, W, C).

    Batch statistics are computed for each call, or over all calls with `joint_statistics`, as in the upstream code.
    """
    if isinstance(norm, nn.Identity):
        return x
    is_per_call = norm.training and not joint_statistics and not isinstance(norm, nn.InstanceNorm2d)
    batches = x if is_per_call else [x.flatten(0, 1)]
    return torch.cat([norm(batch.permute(0, 3, 1, 2)).permute(0, 2, 3, 1) for batch in batches]).reshape(x.shape)


def create_norm(norm_type: str | None, channels: int, *, track_instance_statistics: bool = True) -> nn.Module:
    """Return the layer for `model.norm`: "BN", "IN" or None."""
    if norm_type == "IN":
        return nn.InstanceNorm2d(channels, track_running_stats=track_instance_statistics)
    return nn.BatchNorm2d(channels) if norm_type else nn.Identity()


def upsample_2x(x: Tensor) -> Tensor:
    """Interpolate (calls, B, H, W, C) bilinearly to (calls, B, 2H, 2W, C)."""
    return apply_2d(partial(F.interpolate, scale_factor=2, mode="bilinear"), x)


class ConvNormAct(nn.Module):
    """A convolution, the norm of `config`, and an optional activation, given by its name in `torch`."""

    def __init__(
        self,
        config: ESRModelConfig,
        in_channels: int,
        out_channels: int,
        activation: str | None,
        kernel_size: int = 3,
        stride: int = 1,
    ) -> None:
        super().__init__()
        self.conv2d = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=config.norm != "BN"
        )
        self.norm_layer = create_norm(config.norm, out_channels)
        self.activation = activation

    def forward(self, x: Tensor, *, joint_statistics: bool = False) -> Tensor:
        x = apply_norm(self.norm_layer, apply_2d(self.conv2d, x), joint_statistics=joint_statistics)
        return getattr(torch, self.activation)(x) if self.activation else x


def create_double_conv(
    config: ESRModelConfig, in_channels: int, out_channels: int, final_activation: str | None = None
) -> nn.Sequential:
    """Return two 3×3 `ConvNormAct` layers with `config.feature_channels` between them."""
    return nn.Sequential(
        ConvNormAct(config, in_channels, config.feature_channels, config.activation),
        ConvNormAct(config, config.feature_channels, out_channels, final_activation),
    )


class ResidualBlock(nn.Module):
    """Two 3×3 convolutions with an identity shortcut."""

    def __init__(self, config: ESRModelConfig, channels: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1, bias=config.norm != "BN")
        self.bn1 = create_norm(config.norm, channels, track_instance_statistics=False)
        self.bn2 = create_norm(config.norm, channels, track_instance_statistics=False)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1, bias=config.norm != "BN")

    def forward(self, x: Tensor) -> Tensor:
        residual = apply_norm(self.bn1, apply_2d(self.conv1, x)).relu()
        residual = apply_norm(self.bn2, apply_2d(self.conv2, residual))
        return (x + residual).relu_()


class DeformableConv(nn.Module):
    """A modulated deformable 3×3 convolution (DCNv2), whose offsets and masks are computed from a second input."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        bound = (KERNEL_POINTS * channels) ** -0.5
        self.weight = nn.Parameter(torch.empty(channels, channels, 3, 3).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.conv_offset_mask = nn.Conv2d(channels, 3 * DEFORMABLE_GROUPS * KERNEL_POINTS, 3, padding=1)
        for parameter in self.conv_offset_mask.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor, offset_features: Tensor) -> Tensor:
        """Both inputs and the output have shape (calls, B, H, W, C)."""
        height, width, channels = x.shape[2:]
        point_count = DEFORMABLE_GROUPS * KERNEL_POINTS
        offsets_and_masks = apply_2d(self.conv_offset_mask, offset_features).flatten(0, 1).flatten(1, 2)
        offsets, mask_logits = offsets_and_masks.split([2 * point_count, point_count], -1)
        grid = _create_sampling_grid(offsets, height, width)
        groups = x.flatten(0, 1).permute(0, 3, 1, 2).reshape(-1, channels // DEFORMABLE_GROUPS, height, width)
        samples = F.grid_sample(groups.float(), grid, align_corners=False)
        masks = mask_logits.sigmoid().unflatten(-1, (DEFORMABLE_GROUPS, KERNEL_POINTS)).transpose(1, 2).flatten(0, 1)
        samples = samples * masks[:, None]
        patches = samples.view(-1, channels, height * width, KERNEL_POINTS).transpose(1, 2).flatten(2)
        return F.linear(patches, self.weight.flatten(1), self.bias).view(x.shape)


def _create_sampling_grid(offsets: Tensor, height: int, width: int) -> Tensor:
    """Convert (y, x) offsets (N, H * W, groups * 9 * 2) to a grid (N * groups, H * W, 9, 2) for `grid_sample`."""
    kernel_offsets = torch.arange(-1, 2, device=offsets.device)
    rows = torch.arange(height, device=offsets.device)[:, None] + kernel_offsets
    columns = torch.arange(width, device=offsets.device)[:, None] + kernel_offsets
    # (H, W, 3, 3, xy)
    base_points = torch.stack(torch.broadcast_tensors(columns[None, :, None], rows[:, None, :, None]), -1)
    offsets = torch.unflatten(offsets, -1, (DEFORMABLE_GROUPS, KERNEL_POINTS, 2)).transpose(1, 2).float().flip(-1)
    points = offsets + base_points.view(-1, KERNEL_POINTS, 2)
    x, y = (2 * points.flatten(0, 1) + 1).unbind(-1)
    return torch.stack([x / width, y / height], -1) - 1
