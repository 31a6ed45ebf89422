"""Forms of standard layers that are faster on a GPU. `optimize_for_device` installs them; models do not name them.

Each has the parameters of its base class. A predictor casts and pads them once.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segwright.models.ops.weight_cache import CachingModule, cast_for_autocast

ALIGNMENT = 8  # elements: the fastest half-precision matrix kernels need rows that are a multiple of 16 bytes


def _pad_to_alignment(tensor: Tensor, axis_count: int = 1) -> Tensor:
    """Append zeros to each of the last `axis_count` axes, up to a multiple of `ALIGNMENT`."""
    padding = []
    for size in reversed(tensor.shape[-axis_count:]):
        padding += [0, -size % ALIGNMENT]
    return F.pad(tensor, padding) if any(padding) else tensor


def _prepare_linear_weights(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    aligned_bias = None if bias is None else _pad_to_alignment(cast_for_autocast(bias))
    return _pad_to_alignment(cast_for_autocast(weight), 2), aligned_bias


class GpuLinear(CachingModule, nn.Linear):
    """Pads both widths with zeros to a multiple of `ALIGNMENT`."""

    def forward(self, input: Tensor) -> Tensor:
        output = self.compute_padded_output(input)
        return output if output.shape[-1] == self.out_features else output[..., : self.out_features].contiguous()

    def compute_padded_output(self, input: Tensor) -> Tensor:
        """Return the output followed by its zero padding. `input` may already be padded."""
        weight, bias = self.compute_once("weights", lambda: _prepare_linear_weights(self.weight, self.bias))
        return F.linear(_pad_to_alignment(input), weight, bias)


def apply_relu_mlp(first: nn.Linear, second: nn.Linear, x: Tensor) -> Tensor:
    """Return `second(relu(first(x)))`. On a GPU the hidden features keep their padding, which saves two copies."""
    is_padded = isinstance(first, GpuLinear) and isinstance(second, GpuLinear)
    hidden = first.compute_padded_output(x) if is_padded else first(x)  # type: ignore[operator]
    output: Tensor = second(hidden.relu())
    return output


def prepare_convolution_weight(weight: Tensor) -> Tensor:
    """Return `weight` cast for autocast, and on a GPU in the channels-last layout that cuDNN's tensor cores read."""
    weight = cast_for_autocast(weight)
    if weight.is_cpu:
        return weight
    return weight.contiguous(memory_format=torch.channels_last if weight.ndim == 4 else torch.channels_last_3d)


def _prepare_convolution_weights(conv: nn.Conv2d | nn.Conv3d) -> tuple[Tensor, Tensor | None]:
    return prepare_convolution_weight(conv.weight), None if conv.bias is None else cast_for_autocast(conv.bias)


class GpuConv2d(CachingModule, nn.Conv2d):
    """For a convolution with zero padding."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.compute_once("weights", lambda: _prepare_convolution_weights(self))
        return F.conv2d(input, weight, bias, self.stride, self.padding, self.dilation, self.groups)


class GpuConv3d(CachingModule, nn.Conv3d):
    """For a convolution with zero padding."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.compute_once("weights", lambda: _prepare_convolution_weights(self))
        return F.conv3d(input, weight, bias, self.stride, self.padding, self.dilation, self.groups)


class GpuPatchConv2d(CachingModule, nn.Conv2d):
    """For a square kernel that equals the stride, without padding: one aligned matrix product over the patches."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.compute_once(
            "weights", lambda: _prepare_linear_weights(self.weight.permute(0, 2, 3, 1).flatten(1), self.bias)
        )
        size = self.kernel_size[0]
        rows = input.shape[2] // size
        columns = input.shape[3] // size
        pixels = cast_for_autocast(input)[:, :, : rows * size, : columns * size].permute(0, 2, 3, 1)
        patches = pixels.reshape(-1, rows, size, columns, size, self.in_channels).transpose(2, 3).flatten(3)
        output = F.linear(_pad_to_alignment(patches), weight, bias)
        return output[..., : self.out_channels].permute(0, 3, 1, 2)
