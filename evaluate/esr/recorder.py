"""Record each window's scores for the report."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from torch import Tensor

from segwright.data.esr.config import DataConfig
from segwright.evaluate.esr.visualize import draw_tensor_panels
from segwright.evaluate.report.sample_counts import SampleCounts
from segwright.evaluate.report.sample_recorder import SampleRecorder
from segwright.metrics.confusion import ConfusionMatrix

COUNT_LABELS = ("no event", "1 event", "2 events", "3 events", "4 or more")


class WindowRecorder(SampleRecorder):
    """There are no classes. The confusion matrix compares each pixel's target count with the rounded output."""

    def __init__(
        self,
        sample_names: Sequence[str],
        recording_names: Sequence[str],
        score_names: Sequence[str],
        data_config: DataConfig,
        protocol: str,
    ) -> None:
        protocol_settings = {"data.scale": data_config.scale, "data.mode": data_config.mode, "eval.protocol": protocol}
        counts = SampleCounts(
            "recording", list(sample_names), list(recording_names), list(score_names), {}, protocol_settings, scale=1
        )
        super().__init__(counts, [], COUNT_LABELS, "pixels")
        self._target_summaries: dict[int, list[int]] = {}

    def add_window(self, index: int, error: float, counts: Mapping[str, Tensor]) -> None:
        """Record the count images (2, H, W) of sample `index`. They must include "truth" and "output"."""
        label_count = len(COUNT_LABELS)
        matrix = ConfusionMatrix(label_count, label_count, device=counts["truth"].device)
        targets = counts["truth"].round().clamp(0, label_count - 1)
        matrix.update(targets, counts["output"].round().clamp(0, label_count - 1))
        self.add_confusion_matrix(matrix.counts.cpu().numpy())
        self._target_summaries[index] = counts["truth"].long().sum((0, 2)).tolist()
        self.add_example_candidate(index, error, partial(draw_tensor_panels, counts))

    def add_scores(self, first_index: int, scores: Mapping[str, Sequence[float]]) -> None:
        """Record the scores of consecutive samples, after `add_window`. The weights of each score sum to 1."""
        table = np.array([scores[name] for name in self.counts.columns]).T
        is_defined = np.isfinite(table)
        weights = is_defined / is_defined.sum(0).clip(min=1)
        for index, (row, row_weights) in enumerate(zip(np.nan_to_num(table), weights, strict=True), first_index):
            self.add_sample(index, row * row_weights, row_weights, self._target_summaries.pop(index))
