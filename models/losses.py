"""Losses that several tasks share."""

from typing import Self

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, model_validator
from torch import Tensor

from segwright.common.config import Config

DICE_SMOOTHING = 1  # added to the numerator and the denominator


class LossConfig(Config):
    """The `loss.*` settings: the weight of each term."""

    cross_entropy: NonNegativeFloat = 1
    """The weight of the cross-entropy, averaged over the labels."""
    dice: NonNegativeFloat = 0
    """The weight of 1 minus the soft Dice coefficient, averaged over the classes in a micro-batch."""
    lovasz: NonNegativeFloat = 0
    """The weight of Lovász-softmax, a surrogate of 1 minus the IoU, averaged over the classes in a micro-batch."""

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if not (self.cross_entropy or self.dice or self.lovasz):
            raise ValueError("give loss.cross_entropy, loss.dice or loss.lovasz a positive weight")
        return self


def compute_loss(logits: Tensor, labels: Tensor, config: LossConfig, class_weights: Tensor | None = None) -> Tensor:
    """Return the weighted sum of the terms in `config`. The other arguments are those of `compute_cross_entropy`."""
    terms = (
        (config.cross_entropy, compute_cross_entropy),
        (config.dice, compute_dice_loss),
        (config.lovasz, compute_lovasz_loss),
    )
    losses = [weight * compute_term(logits, labels, class_weights) for weight, compute_term in terms if weight]
    return sum(losses[1:], losses[0])


def compute_cross_entropy(logits: Tensor, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
    """Return the mean cross-entropy over the labeled rows, or 0 if there is none.

    Args:
        logits: Shape (N, classes).
        labels: Class indices of shape (N,); -1 is ignored.
        class_weights: How many times a label of each class counts, of shape (classes,).
    """
    total = F.cross_entropy(logits.float(), labels, class_weights, ignore_index=-1, reduction="sum")
    is_labeled = labels >= 0
    if class_weights is None:
        return total / is_labeled.sum().clamp(min=1)
    weight_sum = (class_weights[labels] * is_labeled).sum()
    return total / weight_sum.masked_fill(weight_sum == 0, 1)


def compute_dice_loss(logits: Tensor, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
    """Return 1 minus the soft Dice coefficient, averaged over the classes in `labels`; 0 if there is none.

    The arguments are those of `compute_cross_entropy`.
    """
    probabilities, targets, weights = _split_by_class(logits, labels, class_weights)
    intersections = (probabilities * targets).sum(1)
    totals = probabilities.sum(1) + targets.sum(1)
    losses = 1 - (2 * intersections + DICE_SMOOTHING) / (totals + DICE_SMOOTHING)
    return (losses * weights).sum()


def compute_lovasz_loss(logits: Tensor, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
    """Return the Lovász-softmax loss (Berman et al., 2018), averaged over the classes in `labels`; 0 if there is none.

    For one-hot probabilities it equals 1 minus the mean IoU. The arguments are those of `compute_cross_entropy`.
    """
    probabilities, targets, weights = _split_by_class(logits, labels, class_weights)
    # An ignored row has error 0, so it sorts last and adds nothing.
    errors, order = (targets.float() - probabilities).abs().sort(dim=1, descending=True, stable=True)
    sorted_targets = targets.gather(1, order)
    # For each k, 1 minus the IoU if exactly the first k rows were wrong
    unions = targets.sum(1, keepdim=True) + (~sorted_targets).cumsum(1)
    jaccard_losses = torch.arange(1, len(labels) + 1, device=labels.device) / unions
    increments = F.pad(jaccard_losses, (1, 0)).diff(dim=1)
    return ((errors * increments).sum(1) * weights).sum()


def _split_by_class(logits: Tensor, labels: Tensor, class_weights: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Return probabilities and boolean targets of shape (classes, N), both 0 in ignored rows, and class weights.

    The weights sum to 1 over the classes in `labels`, and are 0 for the others. A CPU leaves those others out. On
    another device, that would need a synchronization.
    """
    class_ids = labels[labels >= 0].unique() if logits.is_cpu else torch.arange(logits.shape[1], device=logits.device)
    probabilities = logits.float().T.softmax(0).index_select(0, class_ids) * (labels >= 0)
    targets = labels == class_ids[:, None]
    weights = targets.any(1).float()
    if class_weights is not None:
        weights = weights * class_weights[class_ids]
    weight_sum = weights.sum()
    return probabilities, targets, weights / weight_sum.masked_fill(weight_sum == 0, 1)
