"""Forms of standard layers that are faster on a CPU. `optimize_for_device` installs them; models do not name them.

Each has the parameters of its base class, and behaves like it on other devices and during export.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segwright.models.ops.devices import should_use_cpu_form

HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
MIN_WIDE_MAP_WIDTH = 100  # pixels
MIN_ONEDNN_NUMEL = 32_768  # below this, PyTorch would not hand a convolution to oneDNN


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.linear(x, weight, bias)`. oneDNN computes it with AVX-512, which MKL does not use on AMD CPUs."""
    if not HAS_AVX512 or not should_use_cpu_form(x) or x.numel() < MIN_ONEDNN_NUMEL:
        return F.linear(x, weight, bias)
    trains_weight = torch.is_grad_enabled() and (weight.requires_grad or (bias is not None and bias.requires_grad))
    if not trains_weight and x.requires_grad and torch.is_grad_enabled():
        output: Tensor = _FrozenLinear.apply(x, weight, bias)
        return output
    return _apply_linear_as_convolution(x, weight, bias)


def _apply_linear_as_convolution(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    pixels = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)  # (1, C, rows, 1), channels last
    # Dilation changes nothing in a 1×1 kernel, but keeps a single thread on oneDNN too.
    output = F.conv2d(pixels, weight[:, :, None, None], bias, dilation=2)
    return output.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


class _FrozenLinear(torch.autograd.Function):
    """Saves only the weight. A convolution would keep its input even if its weight needs no gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return _apply_linear_as_convolution(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        (weight,) = ctx.saved_tensors
        return _apply_linear_as_convolution(grad_output, weight.T.to(grad_output.dtype), None), None, None


def _apply_same_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    """Without AVX-512, oneDNN's weight gradient is slow for a wide channels-last map, so that layout is avoided."""
    padding = weight.shape[2] // 2
    trains_weight = weight.requires_grad and torch.is_grad_enabled()
    if HAS_AVX512 or not (should_use_cpu_form(x) and trains_weight and x.shape[3] >= MIN_WIDE_MAP_WIDTH):
        return F.conv2d(x, weight, bias, stride, padding)
    if not padding and stride == 1:
        return F.linear(x.permute(0, 2, 3, 1), weight.flatten(1), bias).permute(0, 3, 1, 2)
    output = F.conv2d(x.contiguous(), weight.contiguous(), bias, stride, padding)
    return output.contiguous(memory_format=torch.channels_last)


class CpuLinear(nn.Linear):
    """See `apply_linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return apply_linear(input, self.weight, self.bias)


class CpuConv2d(nn.Conv2d):
    """For a dense convolution with a square kernel and padding of half its size."""

    def forward(self, input: Tensor) -> Tensor:
        return _apply_same_convolution(input, self.weight, self.bias, self.stride[0])


class CpuConv3d(nn.Conv3d):
    """For stride 1 and few depth slices. On small inputs, a CPU's 3D kernel is ten times slower than its 2D one."""

    def forward(self, input: Tensor) -> Tensor:
        if not should_use_cpu_form(input) or input.ndim != 5:
            return super().forward(input)
        depth_padding = int(self.padding[0])
        slices = F.pad(input.movedim(1, -1), (0, 0, 0, 0, 0, 0, depth_padding, depth_padding))  # (B, D, H, W, C)
        windows = slices.unfold(1, self.kernel_size[0], 1).transpose(-1, -2).flatten(4).flatten(0, 1)
        weight = self.weight.transpose(1, 2).flatten(1, 2)  # (out_channels, depth × in_channels, height, width)
        output = _apply_same_convolution(windows.movedim(-1, 1), weight, self.bias, stride=1)
        return torch.unflatten(output, 0, (len(input), -1)).transpose(1, 2)
