"""What a report needs beyond the totals: each sample's counts, the confusions, and the worst and best samples."""

import math
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from accelerate.utils import gather_object
from numpy.typing import ArrayLike
from PIL.Image import Image

from segwright.evaluate.report.sample_counts import SampleCounts
from segwright.metrics.confusion import compute_union

EXAMPLE_COUNT = 3  # of the worst samples, and of the best


class Example(NamedTuple):
    score: float
    sample_index: int
    image: Any  # a function that draws it; after `SampleRecorder.gather`, the image


class _SampleEntry(NamedTuple):
    sample_index: int
    target_checksum: int
    columns: np.ndarray  # those with a denominator
    numerators: np.ndarray
    denominators: np.ndarray


class SampleRecorder:
    """Collects per-sample details on each rank. Call `gather` once, on every rank, before reading them.

    Args:
        counts: The description of the samples and the score columns. `gather` fills in its entries.
        class_names: The names of its first columns; empty if the scores are errors and not IoUs.
        axis_labels: The names of the confusion matrix's rows and columns.
        element_name: What has a label, in the plural, such as "pixels".
    """

    def __init__(
        self, counts: SampleCounts, class_names: Sequence[str], axis_labels: Sequence[str], element_name: str
    ) -> None:
        self.counts = counts
        self.class_names = class_names
        self.axis_labels = axis_labels
        self.element_name = element_name
        self.confusion_counts = Counter[tuple[int, int]]()  # by (target, prediction)
        self.examples: list[Example] = []  # by ascending score
        self._entries: list[_SampleEntry] = []

    @classmethod
    def create_for_iou(
        cls,
        unit: str,
        sample_names: Sequence[str],
        group_names: Sequence[str],
        class_names: Sequence[str],
        element_name: str,
        protocol_settings: Mapping[str, Any],
    ) -> Self:
        """Return a recorder for each class's IoU and their mean, `miou`. See `SampleCounts` for the arguments."""
        columns = [f"{name}_iou" for name in class_names]
        means = {"miou": list(range(len(class_names)))}
        counts = SampleCounts(unit, list(sample_names), list(group_names), columns, means, dict(protocol_settings))
        return cls(counts, class_names, class_names, element_name)

    def add_sample(self, index: int, numerators: ArrayLike, denominators: ArrayLike, target_summary: ArrayLike) -> None:
        """Record a sample's ratios. `target_summary` is integers that depend only on its labels, and identify them."""
        columns = np.flatnonzero(denominators)
        checksum = zlib.crc32(np.asarray(target_summary, "<i8").tobytes())
        entry = _SampleEntry(
            index, checksum, columns, np.asarray(numerators)[columns], np.asarray(denominators)[columns]
        )
        self._entries.append(entry)

    def add_ious(
        self,
        index: int,
        intersection: np.ndarray,
        union: np.ndarray,
        target_counts: np.ndarray,
        draw_image: Callable[[], Image],
    ) -> None:
        """Record a sample's IoUs. `target_counts` covers the first columns; the sample ranks by those that it has."""
        self.add_sample(index, intersection, union, target_counts)
        present = np.flatnonzero((union[: len(target_counts)] > 0) & (target_counts > 0))
        if len(present):
            self.add_example_candidate(index, 100 * float(np.mean(intersection[present] / union[present])), draw_image)

    def add_sample_matrix(self, index: int, matrix: np.ndarray, draw_image: Callable[[], Image]) -> None:
        """Record a sample from its confusion matrix, whose rows are the targets."""
        union = compute_union(matrix.diagonal(), matrix.sum(0), matrix.sum(1))
        self.add_ious(index, matrix.diagonal(), union, matrix.sum(1), draw_image)
        self.add_confusion_matrix(matrix)

    def add_confusion_matrix(self, matrix: np.ndarray) -> None:
        """Add a dense matrix to the report's confusion matrix."""
        targets, predictions = matrix.nonzero()
        self.add_confusion_counts(targets, predictions, matrix[targets, predictions])

    def add_confusion_counts(self, targets: np.ndarray, predictions: np.ndarray, counts: np.ndarray) -> None:
        """Add `counts` to the cells (targets, predictions) of the report's confusion matrix. Cells may repeat."""
        size = len(self.axis_labels)
        cells, inverse = np.unique(targets.astype(np.int64) * size + predictions, return_inverse=True)
        for cell, count in zip(cells.tolist(), np.bincount(inverse, counts).tolist(), strict=True):
            self.confusion_counts[divmod(cell, size)] += int(count)

    def add_example_candidate(self, index: int, score: float, draw_image: Callable[[], Image]) -> None:
        """Keep the sample if its score is among the lowest or the highest. Images are drawn by `gather`."""
        if math.isfinite(score):
            self.examples = _select_extremes([*self.examples, Example(score, index, draw_image)])

    def gather(self) -> None:
        """Combine the records of all ranks."""
        drawn_examples = [example._replace(image=example.image()) for example in self.examples]
        self.examples = _select_extremes(gather_object(drawn_examples))
        self.confusion_counts = sum(gather_object([self.confusion_counts]), Counter())
        entries = sorted(gather_object(self._entries), key=lambda entry: entry.sample_index)
        checksums = {entry.sample_index: entry.target_checksum for entry in entries}
        counts = self.counts
        counts.target_checksums = [checksums.get(index) for index in range(len(counts.names))]
        counts.sample = np.repeat(np.array(list(checksums), np.int32), [len(entry.columns) for entry in entries])
        counts.column = np.concatenate([entry.columns for entry in entries])
        counts.numerator = np.concatenate([entry.numerators for entry in entries])
        counts.denominator = np.concatenate([entry.denominators for entry in entries])


def _select_extremes(examples: list[Example]) -> list[Example]:
    ordered = sorted(examples, key=lambda example: (example.score, example.sample_index))
    return ordered if len(ordered) <= 2 * EXAMPLE_COUNT else ordered[:EXAMPLE_COUNT] + ordered[-EXAMPLE_COUNT:]
