"""Batch and instance norm in the forms that several models need."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segwright.common.torch_internals import BatchNorm, is_exporting


def get_batch_norm_affine(norm: BatchNorm) -> tuple[Tensor, Tensor]:
    """Return the scale and the shift, each (channels,), that `norm` applies in evaluation mode."""
    assert norm.running_mean is not None
    assert norm.running_var is not None
    scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
    return scale, norm.bias - norm.running_mean * scale


def apply_batch_norm_contiguous(norm: BatchNorm, x: Tensor) -> Tensor:
    """Return `norm(x)` for nearly constant `x`. In channels-last layout, a CPU sums in float32 and is off by 0.02."""
    output: Tensor = norm(x.contiguous() if x.is_cpu and norm.training else x)
    return output


class ChannelsLastInstanceNorm2d(nn.InstanceNorm2d):
    """For a layer without parameters. PyTorch's own form copies to channels-first: ten times slower on a CPU."""

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim != 4 or is_exporting():
            return super().forward(input)
        if torch.compiler.is_compiling():  # this form fuses with its neighbors
            x = input.float()
            variance, mean = torch.var_mean(x, (2, 3), correction=0, keepdim=True)
            return ((x - mean) * torch.rsqrt(variance + self.eps)).to(input.dtype)
        if len(input) == 1:
            return F.batch_norm(input, None, None, training=True, eps=self.eps)
        return torch.cat([F.batch_norm(sample, None, None, training=True, eps=self.eps) for sample in input.split(1)])
