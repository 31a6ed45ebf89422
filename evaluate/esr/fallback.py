"""The rule of `data.fallback_density`: bicubic interpolation replaces a model's output where it is more accurate.

BMCNet's published weights predict an offset in empty regions, and blur regions with several events per pixel.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from segwright.metrics.image_quality import upsample_bicubic

DENSITY_KERNEL_SIZE = 3  # input pixels over which the density is averaged
SUPPORT_KERNEL_SIZE = 7  # input pixels that must contain an event for the model's output to be used


def blend_with_interpolation(outputs: Tensor, inputs: Tensor, fallback_density: float) -> Tensor:
    """Return the weighted mean of `outputs` and the bicubic interpolation of `inputs`.

    Args:
        outputs: The model's counts, of shape (step_count, 2, H, W).
        inputs: The current window of each step on the input grid, of shape (step_count, 2, h, w).
        fallback_density: The events per input pixel at which the weight of `outputs` has fallen linearly from 1 to 0.
    """
    output_size = outputs.shape[2], outputs.shape[3]
    totals = inputs.sum(1, keepdim=True)
    density = F.avg_pool2d(totals, DENSITY_KERNEL_SIZE, 1, DENSITY_KERNEL_SIZE // 2, count_include_pad=False)
    has_support = F.max_pool2d(totals, SUPPORT_KERNEL_SIZE, 1, SUPPORT_KERNEL_SIZE // 2) > 0
    weights = torch.where(has_support, (1 - density / fallback_density).relu(), 0)
    weights = F.interpolate(weights, output_size, mode="bilinear")
    return torch.lerp(upsample_bicubic(inputs, output_size), outputs, weights)
