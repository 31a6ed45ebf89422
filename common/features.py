"""Operations on an image's feature map that readers and models share."""

import torch
import torch.nn.functional as F
from torch import Tensor


def sample_features(features: Tensor, pixel_indices: Tensor, image_size: tuple[int, int]) -> Tensor:
    """Return what a bilinear resize to `image_size`, with aligned corners, would hold at some pixels.

    Args:
        features: Feature map of shape (channels, h, w).
        pixel_indices: Row-major indices into the image, of shape (N,).
        image_size: The image's height and width.

    Returns:
        Float32 tensor of shape (N, channels).
    """
    height, width = image_size
    x = pixel_indices % width / max(width - 1, 1)
    y = pixel_indices // width / max(height - 1, 1)
    grid = 2 * torch.stack([x, y], -1)[None, None] - 1
    sampled = F.grid_sample(features[None].float(), grid, "bilinear", "border", align_corners=True)
    return sampled[0, :, 0].T


def convert_logits(logits: Tensor, feature_type: str) -> Tensor:
    """Return `logits` (channels, h, w) as "softmax" or "onehot" over the channels; for other types, unchanged."""
    if feature_type == "onehot":
        return torch.zeros_like(logits).scatter_(0, logits.argmax(0, keepdim=True), 1)
    if feature_type == "softmax":
        return logits.softmax(0)
    return logits
