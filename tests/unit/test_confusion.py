"""The counts of `ConfusionMatrix`, and its scores against torchmetrics."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from segwright.metrics.confusion import ConfusionMatrix

CLASS_COUNT = 7
# In `labels`, these classes are missing from the targets, from the predictions, and from both.
NEVER_TARGET = 4
NEVER_PREDICTED = 5
ABSENT = 6


@pytest.fixture(scope="module")
def labels():
    """Unbalanced targets, of which some are ignored, and predictions that are often correct."""
    generator = np.random.default_rng(0)
    targets = generator.choice([-1, 0, 1, 2, 3, NEVER_PREDICTED], 2000, p=[0.1, 0.45, 0.25, 0.1, 0.05, 0.05])
    is_copied = (generator.random(len(targets)) < 0.6) & np.isin(targets, [0, 1, 2])
    predictions = np.where(is_copied, targets, generator.choice([0, 1, 2, 3, NEVER_TARGET], len(targets)))
    return torch.from_numpy(targets), torch.from_numpy(predictions)


@pytest.fixture(params=[(), (2, 3)], ids=["ungrouped", "grouped"])
def matrix(request, labels):
    targets, predictions = labels
    matrix = ConfusionMatrix(CLASS_COUNT, CLASS_COUNT, request.param)
    matrix.update(targets, predictions, torch.arange(len(targets)) % 6 if request.param else None)
    return matrix


def compute_reference_score(function_name, labels, average):
    """Return a score of torchmetrics, in percent."""
    from torchmetrics.functional import classification  # slow to import

    targets, predictions = labels
    function = getattr(classification, function_name)
    return (100 * function(predictions, targets, CLASS_COUNT, average=average, ignore_index=-1)).tolist()


@pytest.mark.parametrize(
    ("compute_scores", "function_name", "undefined_classes"),
    [
        (ConfusionMatrix.compute_iou, "multiclass_jaccard_index", [ABSENT]),
        (ConfusionMatrix.compute_recall, "multiclass_recall", [NEVER_TARGET, ABSENT]),
        (ConfusionMatrix.compute_precision, "multiclass_precision", [NEVER_PREDICTED, ABSENT]),
    ],
    ids=["iou", "recall", "precision"],
)
def test_class_scores_match_torchmetrics(compute_scores, function_name, undefined_classes, matrix, labels):
    expected = compute_reference_score(function_name, labels, "none")
    for index in undefined_classes:
        expected[index] = None  # torchmetrics gives 0
    assert compute_scores(matrix) == pytest.approx(expected)


def test_accuracy_matches_torchmetrics(matrix, labels):
    expected = compute_reference_score("multiclass_accuracy", labels, "micro")
    assert matrix.compute_accuracy() == pytest.approx(expected)


def test_scores_without_labels_are_undefined():
    matrix = ConfusionMatrix(2, 2)
    assert matrix.compute_iou() == matrix.compute_recall() == matrix.compute_precision() == [None, None]
    assert matrix.compute_accuracy() is None


@given(
    class_count=st.integers(1, 300),
    group_count=st.integers(1, 5),
    label_count=st.integers(0, 200),
    dtype=st.sampled_from([torch.int16, torch.int32, torch.int64]),
)
def test_counts_match_reference_loop(class_count, group_count, label_count, dtype):
    generator = np.random.default_rng(label_count)
    targets = generator.choice([*range(class_count), -1, -100, class_count, 1000], label_count)
    predictions = generator.integers(class_count, size=label_count)
    groups = generator.integers(group_count, size=label_count)
    expected = np.zeros((group_count, class_count, class_count), np.int64)
    for target, prediction, group in zip(targets, predictions, groups, strict=True):
        if 0 <= target < class_count:
            expected[group, target, prediction] += 1
    tensors = [torch.tensor(values, dtype=dtype) for values in (targets, predictions, groups)]
    matrix = ConfusionMatrix(class_count, class_count, (group_count,))
    matrix.update(*tensors)
    assert np.array_equal(matrix.counts, expected)
    assert [tensor.tolist() for tensor in tensors] == [targets.tolist(), predictions.tolist(), groups.tolist()]


def test_counts_are_exact_beyond_float_precision():
    matrix = ConfusionMatrix(2, 2)
    matrix.counts[1, 0] = 2**60
    matrix.update(torch.tensor([1, 255], dtype=torch.uint8), torch.tensor([0, 0]))
    assert matrix.counts.tolist() == [[0, 0], [2**60 + 1, 0]]
