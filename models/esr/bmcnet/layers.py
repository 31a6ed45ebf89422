"""Layers of BMCNet-plain, with the upstream parameter names.

Feature maps are channels-last. Those of the two polarities are stacked along a leading axis: (2, B, h, w, C).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segwright.models.ops.cpu import apply_linear
from segwright.models.ops.weight_cache import CachingModule
from segwright.models.ops.winograd import WinogradConvolution, should_use_winograd

INITIAL_WEIGHT_GAIN = 0.1
NORM_EPSILON = 1e-6


def create_conv(in_channels: int, out_channels: int, kernel_size: int) -> nn.Conv2d:
    """Return a convolution with the small initial weights of the upstream code."""
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2)
    nn.init.normal_(conv.weight, std=INITIAL_WEIGHT_GAIN * math.sqrt(2 / (in_channels * kernel_size**2)))
    nn.init.zeros_(conv.get_parameter("bias"))
    return conv


def get_weight_and_bias(conv: nn.Module) -> tuple[Tensor, Tensor]:
    """Return the two parameters of `conv`."""
    weight, bias = conv.parameters()
    return weight, bias


class ConvolvingModule(CachingModule):
    """A module that applies 3×3 convolutions to channels-last maps, in the fastest form for the pass."""

    def apply_conv(self, x: Tensor, name: str, get_parameters: Callable[[], tuple[Tensor, Tensor]]) -> Tensor:
        """Convolve `x` (..., h, w, C) with the weight and the bias from `get_parameters`, cached under `name`."""
        images = x.flatten(0, -4)
        if should_use_winograd(x):
            output = self.compute_once((name, "Winograd"), lambda: WinogradConvolution(*get_parameters()))(images)
        else:
            weight, bias = self.compute_once(name, get_parameters)
            output = F.conv2d(images.permute(0, 3, 1, 2), weight, bias, padding=1).permute(0, 2, 3, 1)
        return torch.unflatten(output, 0, x.shape[:-3])


class ResidualBlock(ConvolvingModule):
    """Two 3×3 convolutions with a skip connection."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1 = create_conv(channels, channels, 3)
        self.conv2 = create_conv(channels, channels, 3)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.apply_conv(x, "conv1", lambda: get_weight_and_bias(self.conv1)).relu_()
        return x + self.apply_conv(hidden, "conv2", lambda: get_weight_and_bias(self.conv2))


class _FoldedWeights(NamedTuple):
    """The 1×1 layers of an `ExchangeBlock` as matrices (out, in), with consecutive linear layers multiplied out."""

    key_weight: Tensor  # (C, C), from the normalized features
    key_bias: Tensor  # (C, 1)
    value_weight: Tensor  # (2, 1, C, C), by polarity
    value_bias: Tensor  # (2, 1, 1, C)
    update_weight: Tensor  # (2, C, C), from each polarity's normalized features to the shared features
    update_bias: Tensor  # (C,)


class ExchangeBlock(CachingModule):
    """One round of channel attention between the two polarities and their shared features: the upstream `BIE`.

    Keys and values are linear in maps that exist anyway. They are never formed: their layers are applied to C×C
    matrices instead of to every pixel.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1 = ResidualBlock(channels)
        self.convf1 = create_conv(2 * channels, channels, 1)
        self.norm_s = nn.LayerNorm(channels, NORM_EPSILON)
        self.clustering = create_conv(channels, channels, 1)
        self.unclustering = create_conv(2 * channels, channels, 1)
        self.v1 = create_conv(channels, channels, 1)
        self.v2 = create_conv(channels, channels, 1)

    def forward(self, branches: Tensor, shared: Tensor) -> tuple[Tensor, Tensor]:
        """Return the next `branches` (2, B, h, w, C) and `shared` (B, h, w, C)."""
        weights = self.compute_once("folded", self._fold_weights)
        swapped = branches.flip(0)  # each branch takes its keys and its residual from the other one
        normalized = self._normalize_key_features(swapped, shared)
        pixels = branches.flatten(2, 3)
        weight, bias = _compute_attention(normalized.flatten(2, 3), pixels, weights)
        attended = torch.baddbmm(bias.flatten(0, 1), pixels.flatten(0, 1), weight.flatten(0, 1).mT)
        shared = shared + apply_linear(normalized[0], weights.update_weight[0], weights.update_bias)
        shared = shared + apply_linear(normalized[1], weights.update_weight[1])
        return self.conv1(swapped) + attended.view(branches.shape), shared

    def _normalize_key_features(self, branches: Tensor, shared: Tensor) -> Tensor:
        """Apply `convf1`, whose term for `shared` is the same in both branches, and `norm_s` without its affine map."""
        shared_weight, branch_weight = self.convf1.weight.flatten(1).chunk(2, 1)
        features = apply_linear(branches, branch_weight) + apply_linear(shared, shared_weight, self.convf1.bias)
        return F.layer_norm(features, features.shape[-1:], eps=NORM_EPSILON)

    def _fold_weights(self) -> _FoldedWeights:
        with torch.autocast(self.norm_s.weight.device.type, enabled=False):
            clustering_weight, clustering_bias = get_weight_and_bias(self.clustering)
            key_weight = clustering_weight.flatten(1) * self.norm_s.weight
            key_bias = clustering_weight.flatten(1) @ self.norm_s.bias + clustering_bias
            value_weights, value_biases = zip(get_weight_and_bias(self.v1), get_weight_and_bias(self.v2), strict=True)
            unclustering_weight, unclustering_bias = get_weight_and_bias(self.unclustering)
            update_weight = torch.stack(unclustering_weight.flatten(1).chunk(2, 1))
            return _FoldedWeights(
                key_weight,
                key_bias[:, None],
                torch.stack(value_weights).flatten(2)[:, None],
                torch.stack(value_biases)[:, None, None],
                update_weight @ key_weight,
                update_weight.sum(0) @ key_bias + unclustering_bias,
            )


def _compute_attention(normalized: Tensor, pixels: Tensor, weights: _FoldedWeights) -> tuple[Tensor, Tensor]:
    """Compute the affine map from `pixels` to their attended values.

    The logits are sums over all pixels, which overflow float16, so autocast is disabled.

    Args:
        normalized: The input of the key layer, of shape (2, B, pixel_count, C).
        pixels: The input of the value layers, of the same shape.
        weights: Those layers.

    Returns:
        Each sample's weight (2, B, C, C) and bias (2, B, 1, C).
    """
    pixel_count, channels = pixels.shape[2:]
    normalized = normalized.to(weights.key_weight.dtype)
    pixels = pixels.to(weights.key_weight.dtype)
    with torch.autocast(pixels.device.type, enabled=False):
        products = (normalized.mT @ pixels) @ weights.value_weight.mT
        products = products + normalized.sum(2)[..., None] * weights.value_bias
        value_sums = pixels.sum(2, keepdim=True) @ weights.value_weight.mT + pixel_count * weights.value_bias
        logits = weights.key_weight @ products + weights.key_bias * value_sums
        attention = (logits / math.sqrt(channels)).softmax(-1)
        return attention @ weights.value_weight, weights.value_bias @ attention.mT
