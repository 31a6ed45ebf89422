"""The losses in `models/losses.py`, and their use on sampled pixels."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from segwright.common.errors import UserError
from segwright.models.imagenet_s.losses import compute_sampled_pixel_loss
from segwright.models.losses import (
    LossConfig,
    compute_cross_entropy,
    compute_dice_loss,
    compute_loss,
    compute_lovasz_loss,
)

ALL_TERMS = LossConfig(cross_entropy=0.5, dice=2, lovasz=3)


def test_confident_predictions_give_the_mean_iou_and_dice_of_the_present_classes():
    labels = torch.tensor([0, 0, 0, 1, 1, -1])
    logits = 100.0 * F.one_hot(torch.tensor([0, 0, 1, 1, 2, 0]), 4)
    assert compute_lovasz_loss(logits, labels).item() == pytest.approx(1 - (2 / 3 + 1 / 3) / 2)
    assert compute_dice_loss(logits, labels).item() == pytest.approx(1 - (5 / 6 + 3 / 5) / 2)
    class_weights = torch.tensor([3.0, 1, 7, 7])
    assert compute_lovasz_loss(logits, labels, class_weights).item() == pytest.approx(1 - (3 * 2 / 3 + 1 / 3) / 4)


def test_lovasz_loss_is_the_integral_of_the_jaccard_loss_over_error_thresholds():
    torch.manual_seed(0)
    logits = torch.randn(20, 3)
    labels = torch.arange(20) % 3
    targets = F.one_hot(labels).bool()
    is_wrong = (targets.float() - logits.softmax(1)).abs() > torch.linspace(0, 1, 10_000)[:, None, None]
    expected = (is_wrong.sum(1) / (targets | is_wrong).sum(1)).mean()
    assert_close(compute_lovasz_loss(logits, labels), expected, atol=1e-3, rtol=0)


def test_terms_are_weighted_and_ignored_rows_have_no_effect():
    torch.manual_seed(0)
    logits = torch.randn(12, 3, requires_grad=True)
    labels = torch.arange(12) % 4 - 1
    labeled = (logits[labels >= 0], labels[labels >= 0])
    expected = 0.5 * compute_cross_entropy(*labeled) + 2 * compute_dice_loss(*labeled)
    loss = compute_loss(logits, labels, ALL_TERMS)
    assert_close(loss, expected + 3 * compute_lovasz_loss(*labeled))
    loss.backward()
    assert torch.equal(logits.grad.any(1), labels >= 0)


def test_a_batch_without_labels_has_loss_and_gradient_0():
    logits = torch.randn(2, 3, 4, 4, requires_grad=True)
    loss = compute_sampled_pixel_loss(logits, torch.full((2, 8, 8), -1), None, ALL_TERMS)
    loss.backward()
    assert loss == 0
    assert not logits.grad.any()


def test_sampled_loss_finds_sparse_labels_and_their_logits():
    torch.manual_seed(0)
    logits = torch.randn(2, 3, 8, 16)
    labels = torch.full((2, 16, 32), -1, dtype=torch.int16)
    labels[1, 5, 30] = 2
    assert_close(compute_sampled_pixel_loss(logits, labels), -logits[1, :, 2, 15].log_softmax(0)[2])


def test_all_weights_0_are_refused():
    with pytest.raises(UserError, match="a positive weight"):
        LossConfig().apply_overrides({"cross_entropy": 0})
