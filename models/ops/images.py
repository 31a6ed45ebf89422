"""Normalization of input images."""

from collections.abc import Sequence

import torch
from torch import Tensor


def normalize_images(images: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """Return RGB images (B, 3, H, W), given as uint8 or in [0, 1], as normalized float32 in channels-last layout.

    `mean` and `std` stay Python numbers, so that nothing is copied to the device.
    """
    images = images / 255 if images.dtype == torch.uint8 else images.float()
    channels = [(images[:, index] - mean[index]) / std[index] for index in range(3)]
    return torch.stack(channels, -1).permute(0, 3, 1, 2)
