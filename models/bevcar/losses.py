"""BEVCar's vehicle and map losses, and their weights."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segwright.models.bevcar.config import VEHICLE_CLASS, BevModelConfig

LOSS_SCALES = {"vehicle": 10.0, "map": 20.0}
VEHICLE_POSITIVE_WEIGHT = 2.13
FOCAL_ALPHA = 0.25
FOCAL_GAMMA = 3


def compute_unweighted_losses(
    logits: Tensor,
    labels: Tensor,
    valid: Tensor,
    classes: Sequence[str],
    labeled: Tensor | None = None,
    class_weights: Tensor | None = None,
) -> dict[str, Tensor]:
    """Return the scalar losses "vehicle" and "map", each if `classes` has such a class, before `LossWeights`.

    Args:
        logits: Shape (B, class_count, Z, X).
        labels: Boolean tensor of the same shape.
        valid: Boolean mask (B, Z, X) of the cells that count for the vehicle loss.
        classes: The names of the channels, with "vehicle" last.
        labeled: Boolean mask (B, Z, X) of the cells that count at all; default: every cell.
        class_weights: Shape (class_count,). Each multiplies the loss of its class's positive cells.
    """
    if class_weights is None:
        class_weights = logits.new_ones(len(classes)).float()
    class_weights = class_weights[:, None, None]
    if labeled is None:
        labeled = torch.ones_like(valid)
    losses = {}
    map_count = len(classes)
    if VEHICLE_CLASS in classes:
        map_count -= 1
        losses["vehicle"] = compute_vehicle_loss(
            logits[:, -1].float(), labels[:, -1], valid & labeled, class_weights[-1]
        )
    if map_count:
        map_logits = logits[:, :map_count].float()
        losses["map"] = compute_map_loss(map_logits, labels[:, :map_count], labeled, class_weights[:map_count])
    return losses


def compute_vehicle_loss(logits: Tensor, labels: Tensor, valid: Tensor, class_weight: Tensor) -> Tensor:
    """Return binary cross-entropy with upweighted positives, averaged over the valid cells; 0 if there is none."""
    cell_losses = torch.where(labels, VEHICLE_POSITIVE_WEIGHT * class_weight * F.softplus(-logits), F.softplus(logits))
    return (cell_losses * valid).sum() / (valid.sum() + 1e-6)


def compute_map_loss(logits: Tensor, labels: Tensor, labeled: Tensor, class_weights: Tensor) -> Tensor:
    """Return the focal loss, averaged over the labeled cells and summed over the classes."""
    negative_margin = torch.where(labels, -logits, logits)
    alpha = torch.where(labels, FOCAL_ALPHA * class_weights, 1 - FOCAL_ALPHA)
    cell_losses = alpha * negative_margin.sigmoid() ** FOCAL_GAMMA * F.softplus(negative_margin)
    return (cell_losses.sum(1) * labeled).sum() / labeled.sum().clamp(min=1)


class LossWeights(nn.Module):
    """Returns each loss's scale, times exp(-w) if w is learned. As published, no regularizer keeps w from growing."""

    def __init__(self, config: BevModelConfig) -> None:
        super().__init__()
        self.is_learned = config.learn_loss_weights
        exponents = {}
        if VEHICLE_CLASS in config.classes:
            exponents["vehicle"] = torch.zeros(())
        if config.classes != (VEHICLE_CLASS,):
            exponents["map"] = torch.zeros(())
        self.exponents = nn.ParameterDict(exponents)
        self.requires_grad_(self.is_learned)

    def forward(self) -> dict[str, Tensor]:
        return {
            name: LOSS_SCALES[name] * (torch.exp(-exponent) if self.is_learned else torch.ones_like(exponent))
            for name, exponent in self.exponents.items()
        }
