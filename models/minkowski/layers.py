"""Normalization layers and residual blocks on sparse tensors, with the state-dict keys of the upstream code."""

from collections.abc import Callable
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segwright.models.minkowski.indices import PrecomputedVoxels
from segwright.models.ops.sparse import SparseConv, SparseTensor
from segwright.models.ops.sparse.fallback import Epilogue
from segwright.models.ops.sparse.offsets import Offsets

NORM_MOMENTUM = 0.02
BLOCK_NORM_MOMENTUM = 0.1  # on the residual branch of a block
BOTTLENECK_EXPANSION = 4

type NormFactory = Callable[[int, float], nn.Module]  # takes the channel count and the momentum


def apply_batch_norm(norm: nn.Module, features: Tensor) -> Tensor:
    """Return `norm(features)`. A single row has no batch variance, so a batch norm uses its running statistics."""
    if norm.training and type(norm) is nn.BatchNorm1d and features.shape[0] < 2:
        return F.batch_norm(features, norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=norm.eps)
    output: Tensor = norm(features)
    return output


class SparseBatchNorm(nn.Module):
    def __init__(self, channels: int, momentum: float) -> None:
        super().__init__()
        self.bn = nn.BatchNorm1d(channels, momentum=momentum)

    def forward(self, x: SparseTensor) -> SparseTensor:
        return x.with_features(apply_batch_norm(self.bn, x.features))


class SparseInstanceNorm(nn.Module):
    """Normalizes each channel over the voxels of each batch item."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1, channels))
        self.bias = nn.Parameter(torch.zeros(1, channels))

    def forward(self, x: SparseTensor) -> SparseTensor:
        item_features = cast(PrecomputedVoxels, x.voxels).split_by_batch_index(x.features.float())
        centered = [features - features.mean(0) for features in item_features]
        normalized = torch.cat([features * (features.square().mean(0) + 1e-8).rsqrt() for features in centered])
        return x.with_features(self.bias.addcmul(normalized, self.weight))


def create_instance_batch_norm(channels: int, momentum: float) -> nn.Module:
    """Return an instance norm followed by a batch norm."""
    return nn.Sequential(SparseInstanceNorm(channels), SparseBatchNorm(channels, momentum))


def apply_conv_norm(
    conv: nn.Module, norm: nn.Module, x: SparseTensor, residual: Tensor | None = None, *, has_relu: bool = True
) -> SparseTensor:
    """Return `relu(norm(conv(x)) + residual)` for a `SparseConv` without bias. In inference it is one kernel launch."""
    if isinstance(norm, SparseBatchNorm) and not norm.bn.training:
        bn = norm.bn
        norm_tensors = cast(list[Tensor], [bn.running_mean, bn.running_var, bn.weight, bn.bias])
        return cast(SparseTensor, conv(x, Epilogue(norm_tensors, bn.eps, residual, has_relu)))
    y: SparseTensor = norm(conv(x))
    if residual is not None:
        y.features.add_(residual)
    return y.with_features(y.features.relu_()) if has_relu else y


class SparseReLU(nn.Module):
    def forward(self, x: SparseTensor) -> SparseTensor:
        return x.with_features(x.features.relu_())


def concatenate_features(x: SparseTensor, *features: Tensor) -> SparseTensor:
    """Return `x` with the channels of `features`, each of shape (voxel_count, C), appended."""
    return x.with_features(torch.cat([x.features, *features], 1))


class ResidualBlock(nn.Module):
    """ResNet's basic block or bottleneck block, with the submodules `conv1`, `norm1`, `conv2` and so on."""

    def __init__(
        self, in_channels: int, channels: int, offsets: Offsets, create_norm: NormFactory, bottleneck: bool
    ) -> None:
        super().__init__()
        pointwise_offsets = ((0,) * len(offsets[0]),)
        if bottleneck:
            self.out_channels = BOTTLENECK_EXPANSION * channels
            layer_specs = [(channels, pointwise_offsets), (channels, offsets), (self.out_channels, pointwise_offsets)]
        else:
            self.out_channels = channels
            layer_specs = [(channels, offsets), (channels, offsets)]
        self.layer_count = len(layer_specs)
        previous_channels = in_channels
        for number, (layer_channels, layer_offsets) in enumerate(layer_specs, 1):
            self.add_module(f"conv{number}", SparseConv(previous_channels, layer_channels, layer_offsets))
            self.add_module(f"norm{number}", create_norm(layer_channels, BLOCK_NORM_MOMENTUM))
            previous_channels = layer_channels
        self.downsample = nn.Sequential()
        if in_channels != self.out_channels:
            self.downsample.append(SparseConv(in_channels, self.out_channels, pointwise_offsets))
            self.downsample.append(create_norm(self.out_channels, NORM_MOMENTUM))

    def forward(self, x: SparseTensor) -> SparseTensor:
        shortcut = x
        if self.downsample:
            shortcut = apply_conv_norm(self.downsample[0], self.downsample[1], x, has_relu=False)
        for number in range(1, self.layer_count + 1):
            residual = shortcut.features if number == self.layer_count else None
            x = apply_conv_norm(getattr(self, f"conv{number}"), getattr(self, f"norm{number}"), x, residual)
        return x
