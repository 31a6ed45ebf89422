"""The training loss of image segmentation."""

import torch
import torch.nn.functional as F
from torch import Tensor

from segwright.models.losses import LossConfig, compute_loss

PIXELS_PER_SAMPLE = 16  # the Lovász loss sorts its pixels, which for all of them would cost more than a decoder
_CROSS_ENTROPY = LossConfig()


def compute_pixel_loss(
    logits: Tensor, labels: Tensor, class_weights: Tensor | None = None, config: LossConfig = _CROSS_ENTROPY
) -> Tensor:
    """Compute the loss at twice the resolution of the logits.

    Args:
        logits: Float tensor of shape (B, num_classes, h, w).
        labels: Class ids of shape (B, H, W). Pixels with -1 are ignored.
        class_weights: Float tensor of shape (num_classes,).
        config: The terms of the loss.

    Returns:
        The mean over the labeled pixels, or 0 if there is none.
    """
    upsampled_logits = F.interpolate(logits, scale_factor=2, mode="bilinear")
    # Nearest-neighbor resizing takes the top-left label of each block, as the authors' code does.
    targets = F.interpolate(labels[:, None].float(), upsampled_logits.shape[2:], mode="nearest").flatten().long()
    return compute_loss(upsampled_logits.permute(0, 2, 3, 1).flatten(0, 2), targets, config, class_weights)


def compute_sampled_pixel_loss(
    logits: Tensor, labels: Tensor, class_weights: Tensor | None = None, config: LossConfig = _CROSS_ENTROPY
) -> Tensor:
    """Compute the loss on a stratified random sample of the labeled pixels, each with its nearest logits.

    The arguments and the result are those of `compute_pixel_loss`.
    """
    height, width = labels.shape[1:]
    logit_rows, logit_columns = logits.shape[2:]
    labels = labels.flatten()
    sample_count = len(labels) // PIXELS_PER_SAMPLE
    labeled_counts = (labels >= 0).cumsum(0)
    offsets = torch.rand(sample_count, device=labels.device)
    quantiles = (torch.arange(sample_count, device=labels.device) + offsets) / sample_count
    ranks = (quantiles * labeled_counts[-1]).long().minimum(labeled_counts[-1] - 1)
    pixel_indices = torch.searchsorted(labeled_counts, ranks, right=True)
    image_indices = pixel_indices // (height * width)
    rows = (2 * (pixel_indices // width % height) + 1) * logit_rows // (2 * height)
    columns = (2 * (pixel_indices % width) + 1) * logit_columns // (2 * width)
    logit_indices = (image_indices * logit_rows + rows) * logit_columns + columns
    sampled_logits = logits.permute(0, 2, 3, 1).flatten(0, 2).index_select(0, logit_indices)
    return compute_loss(sampled_logits, labels[pixel_indices].long(), config, class_weights)
