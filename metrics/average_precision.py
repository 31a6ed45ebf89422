"""Per-class average precision in bounded memory."""

import torch
from accelerate.utils import gather_object
from torch import Tensor

MAX_HISTOGRAM_BINS = 1 << 20  # over all classes
_SCORE_BITS = 30  # a score is the log-odds as a fixed-point number
_LOG_ODDS_LIMIT = 128


class AveragePrecision:
    """A sparse histogram of the positives and negatives of each class by score.

    It is exact up to `MAX_HISTOGRAM_BINS` bins. Beyond that, the lowest score bits are dropped, as few as necessary.
    The result depends only on the set of all scores, not on their order or on their distribution over processes.
    """

    def __init__(self, device: torch.device) -> None:
        self._keys = torch.zeros(0, dtype=torch.int64, device=device)  # bit fields: class, score, is_positive
        self._counts = torch.zeros_like(self._keys)
        self._dropped_bits = 0

    def update(self, probabilities: Tensor, labels: Tensor, counts: Tensor) -> None:
        """Add predictions.

        Args:
            probabilities: Float tensor of shape (N, class_count).
            labels: The target class of each row, of shape (N,).
            counts: The int64 multiplicity of each row, of shape (N,).
        """
        classes = torch.arange(probabilities.shape[1], device=labels.device)
        log_odds = probabilities.double().logit().nan_to_num(-_LOG_ODDS_LIMIT)
        log_odds = log_odds.clamp(-_LOG_ODDS_LIMIT, _LOG_ODDS_LIMIT - 1)
        scores = ((log_odds + _LOG_ODDS_LIMIT) * (2**_SCORE_BITS / (2 * _LOG_ODDS_LIMIT))).long()
        keys = (classes << _SCORE_BITS | scores) << 1 | (labels[:, None] == classes)
        self._merge_bins(keys.flatten(), counts[:, None].expand_as(keys).flatten())

    def all_reduce(self) -> None:
        """Merge the histograms of all processes. Every process must call this once."""
        histograms = gather_object([(self._keys.cpu(), self._counts.cpu(), self._dropped_bits)])
        self._keys, self._counts, _ = histograms[0]
        self._dropped_bits = max(dropped_bits for _, _, dropped_bits in histograms)
        for keys, counts, _ in histograms[1:]:
            self._merge_bins(keys, counts)

    def compute(self, class_index: int) -> float | None:
        """Return the average precision in percent, without interpolation, or None for a class without positives."""
        class_mask = self._keys >> (_SCORE_BITS + 1) == class_index
        keys = self._keys[class_mask].flip(0)
        counts = self._counts[class_mask].flip(0)
        _, bins_per_score = (keys >> 1).unique_consecutive(return_counts=True)
        threshold_indices = bins_per_score.cumsum(0) - 1
        true_positives = (counts * (keys & 1)).cumsum(0)[threshold_indices].double()
        prediction_counts = counts.cumsum(0)[threshold_indices].double()
        if not len(true_positives) or not true_positives[-1]:
            return None
        increments = true_positives.diff(prepend=true_positives.new_zeros(1))
        return 100 * float((increments * true_positives / prediction_counts).sum() / true_positives[-1])

    def _merge_bins(self, keys: Tensor, counts: Tensor) -> None:
        keys = torch.cat([self._keys, keys])
        counts = torch.cat([self._counts, counts])
        while True:
            dropped_bit_mask = (2 << self._dropped_bits) - 2
            keys, bin_indices = (keys & ~dropped_bit_mask).unique(return_inverse=True)
            counts = torch.zeros_like(keys).index_add_(0, bin_indices, counts)
            if len(keys) <= MAX_HISTOGRAM_BINS:
                break
            self._dropped_bits += 2
        self._keys = keys
        self._counts = counts
