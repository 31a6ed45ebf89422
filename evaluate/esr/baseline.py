"""Fit the factor of the scaled bicubic baselines: on the training data, and on the scored windows."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from segwright.data.esr.windows import WindowedRecording
from segwright.metrics.image_quality import upsample_bicubic

MAX_FITTED_WINDOWS = 512


def fit_bicubic_gain(recordings: Sequence[WindowedRecording]) -> float:
    """Return the factor that minimizes the squared error of the bicubic baseline, on evenly spaced windows."""
    windows = [(recording, index) for recording in recordings for index in range(len(recording))]
    moments = []
    for recording, index in windows[:: math.ceil(len(windows) / MAX_FITTED_WINDOWS)]:
        window = slice(index, index + 1)
        low_resolution = torch.from_numpy(recording.read_low_resolution_counts(window))
        baseline = upsample_bicubic(low_resolution, recording.output_size)
        target = torch.from_numpy(recording.read_targets(window))
        moments += (compute_moments(baseline, target) * target.numel()).tolist()
    return _fit_gain(moments)


def compute_moments(baseline: Tensor, target: Tensor) -> Tensor:
    """Return the means of baseline², baseline · target and target², (N, 3), for images (N, 2, H, W)."""
    products = baseline.square(), baseline * target, target.square()
    return torch.stack([product.mean((1, 2, 3), dtype=torch.float64) for product in products], 1)


def compute_best_scaled_errors(moments: Sequence[Sequence[float]]) -> list[float]:
    """Return the MSE of each row of `compute_moments`, with the one factor that minimizes their mean."""
    gain = _fit_gain(moments)
    errors = np.array(moments) @ [gain**2, -2 * gain, 1]
    return [max(error, 0.0) for error in errors.tolist()]  # rounding can make an exact fit negative


def _fit_gain(moments: Sequence[Sequence[float]]) -> float:
    baseline_square, product, _ = np.sum(moments, 0)
    return float(product / baseline_square) if baseline_square else 0.0
