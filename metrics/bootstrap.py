"""Scores that are ratios of sums, and paired bootstrap intervals for their differences."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import scipy

RESAMPLE_COUNT = 2000
CONFIDENCE_LEVEL = 0.95
# Limits of the chunk of a sparse array that is made dense at once
MAX_CHUNK_ELEMENTS = 1 << 22
MAX_CHUNK_ROWS = 4096


def compute_ratio_scores(sums: np.ndarray, mean_columns: Sequence[Sequence[int]]) -> np.ndarray:
    """Compute each column's ratio, and means of those ratios.

    Args:
        sums: Shape (..., 2 * column_count): all numerators, and then all denominators.
        mean_columns: For each mean, the indices of its columns. Those with a denominator of 0 are skipped.

    Returns:
        Shape (..., column_count + len(mean_columns)): the ratios, and then the means. An undefined score is NaN.
    """
    numerators, denominators = np.split(sums, 2, -1)
    with np.errstate(invalid="ignore", divide="ignore"):
        ratios = numerators / denominators
        scores = [ratios]
        for columns in mean_columns:
            defined_count = (denominators[..., columns] > 0).sum(-1)
            scores.append((np.nansum(ratios[..., columns], -1) / defined_count)[..., None])
    return np.concatenate(scores, -1)


def compute_paired_intervals(
    group_sums: Sequence[scipy.sparse.csr_array], mean_columns: Sequence[Sequence[int]], seed: int
) -> np.ndarray:
    """Compute a confidence interval for the difference of each score from the first result's.

    An interval is symmetric about the observed difference, and contains `CONFIDENCE_LEVEL` of the resampled ones. That
    is too narrow for few groups, so it is widened by Student's factor for the number of groups that have the score.

    Args:
        group_sums: For each result, `compute_ratio_scores`'s sums for each group: (group_count, 2 * column_count).
        mean_columns: See `compute_ratio_scores`.
        seed: Seeds the resampling of the groups, which is the same for all results.

    Returns:
        Shape (len(group_sums) - 1, 2, score_count): lower and upper bounds. They are NaN for a score that is undefined,
        or defined in fewer than two groups.
    """
    baseline_sums = group_sums[0]
    multiplicities = _draw_resamples(baseline_sums.shape[0], seed)
    baseline_scores = compute_ratio_scores(baseline_sums.sum(0), mean_columns)
    resampled_baseline_scores = compute_ratio_scores(_sum_resamples(multiplicities, baseline_sums), mean_columns)
    intervals = []
    for sums in group_sums[1:]:
        differences = compute_ratio_scores(sums.sum(0), mean_columns) - baseline_scores
        resampled_scores = compute_ratio_scores(_sum_resamples(multiplicities, sums), mean_columns)
        group_counts = _count_groups_with_score(sums + baseline_sums, mean_columns)
        is_defined = np.isfinite(differences) & (group_counts > 1)
        deviations = np.abs(resampled_scores - resampled_baseline_scores - differences)[:, is_defined]
        radii = _compute_student_factor(group_counts[is_defined]) * np.nanquantile(deviations, CONFIDENCE_LEVEL, 0)
        bounds = np.full((2, len(differences)), np.nan)
        bounds[0, is_defined] = differences[is_defined] - radii
        bounds[1, is_defined] = differences[is_defined] + radii
        intervals.append(bounds)
    return np.array(intervals)


def _draw_resamples(group_count: int, seed: int) -> np.ndarray:
    """Return how often each resample contains each group: uint8 of shape (RESAMPLE_COUNT, group_count)."""
    generator = np.random.default_rng(seed)
    multiplicities = np.empty((RESAMPLE_COUNT, group_count), np.uint8)
    for row in multiplicities:
        row[:] = np.bincount(generator.integers(group_count, size=group_count), minlength=group_count)
    return multiplicities


def _sum_resamples(multiplicities: np.ndarray, group_sums: scipy.sparse.csr_array) -> np.ndarray:
    """Return `multiplicities @ group_sums`, computed in dense float32 chunks of groups."""
    group_count, column_count = group_sums.shape
    chunk_size = max(min(MAX_CHUNK_ELEMENTS // column_count, MAX_CHUNK_ROWS), 1)
    sums = np.zeros((len(multiplicities), column_count))
    for start in range(0, group_count, chunk_size):
        groups = slice(start, start + chunk_size)
        sums += multiplicities[:, groups].astype(np.float32) @ group_sums[groups].astype(np.float32).toarray()
    return sums


def _count_groups_with_score(group_sums: scipy.sparse.csr_array, mean_columns: Sequence[Sequence[int]]) -> np.ndarray:
    """Return, for each score, the number of groups in which it has a denominator."""
    has_denominator = group_sums[:, group_sums.shape[1] // 2 :] > 0
    mean_group_counts = [(has_denominator[:, columns].sum(1) > 0).sum() for columns in mean_columns]
    return np.append(has_denominator.sum(0), mean_group_counts)


def _compute_student_factor(group_counts: np.ndarray) -> np.ndarray:
    """Return the ratio of Student's quantile to the normal one, with Bessel's correction of the standard deviation."""
    tail_probability = (1 - CONFIDENCE_LEVEL) / 2
    quantile_ratios = scipy.special.stdtrit(group_counts - 1, tail_probability) / scipy.special.ndtri(tail_probability)
    return np.asarray(quantile_ratios * (1 - 1 / group_counts) ** -0.5)
