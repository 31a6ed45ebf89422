"""Image-quality metrics.

The tensor metrics compare `prediction` and `target` of shape (N, C, H, W). They return float64 of shape (N,), with NaN
where the metric is undefined.
"""

from __future__ import annotations

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from torch import Tensor

SSIM_WINDOW_SIZE = 7
SSIM_DATA_RANGE = 2  # the default for floats in old versions of scikit-image


def compute_l1(prediction: Tensor, target: Tensor) -> Tensor:
    """Return the mean absolute error of each image."""
    return (prediction - target).abs().mean((1, 2, 3), dtype=torch.float64)


def compute_mse(prediction: Tensor, target: Tensor) -> Tensor:
    """Return the mean squared error of each image."""
    return (prediction - target).square().mean((1, 2, 3), dtype=torch.float64)


def compute_psnr(prediction: Tensor, target: Tensor) -> Tensor:
    """Return each image's PSNR in decibels, averaged over the channels in which it is finite.

    A channel's data range is its maximum in `target` minus the minimum of all channels in `target`.
    """
    data_ranges = target.amax((2, 3)) - target.amin((1, 2, 3))[:, None]
    channel_mse = (prediction - target).square().mean((2, 3), dtype=torch.float64)
    decibels = 10 * torch.log10(data_ranges.double().square() / channel_mse)
    return decibels.nan_to_num(torch.nan, torch.nan, torch.nan).nanmean(1)


def compute_ssim(prediction: Tensor, target: Tensor) -> Tensor:
    """Return each image's SSIM, over the uniform windows that lie entirely inside it."""
    if min(target.shape[2:]) < SSIM_WINDOW_SIZE:
        return torch.full_like(target[:, 0, 0, 0], torch.nan, dtype=torch.float64)
    x = prediction.double()
    y = target.double()
    mean_x = _apply_box_filter(x)
    mean_y = _apply_box_filter(y)
    product_of_means = mean_x * mean_y
    squared_means = mean_x.square() + mean_y.square()
    covariance = _apply_box_filter(x * y) - product_of_means
    variance_sum = _apply_box_filter(x * x + y * y) - squared_means
    bessel_correction = SSIM_WINDOW_SIZE**2 / (SSIM_WINDOW_SIZE**2 - 1)
    c1 = (0.01 * SSIM_DATA_RANGE) ** 2
    c2 = (0.03 * SSIM_DATA_RANGE) ** 2
    luminance = (2 * product_of_means + c1) / (squared_means + c1)
    structure = (2 * bessel_correction * covariance + c2) / (bessel_correction * variance_sum + c2)
    return (luminance * structure).mean((1, 2, 3))


def _apply_box_filter(images: Tensor) -> Tensor:
    """Return the mean of every SSIM window, from cumulative sums."""
    for axis, padding in ((2, (0, 0, 1, 0)), (3, (1, 0))):
        sums = F.pad(images, padding).cumsum(axis)
        length = images.shape[axis] - SSIM_WINDOW_SIZE + 1
        images = sums.narrow(axis, SSIM_WINDOW_SIZE, length) - sums.narrow(axis, 0, length)
    return images / SSIM_WINDOW_SIZE**2


def compute_chamfer_distances(predictions: list[np.ndarray], target: np.ndarray, size: tuple[int, int]) -> list[float]:
    """Compare event streams as point sets (x / width, y / height, t).

    Args:
        predictions: Streams whose rows start with x, y and t, with t in [0, 1].
        target: The true stream, in the same format.
        size: The sensor's height and width.

    Returns:
        For each prediction, the mean squared distance to the other stream's nearest point, summed over both
        directions. NaN if either stream is empty.
    """

    def build_tree(events: np.ndarray) -> scipy.spatial.KDTree:
        return scipy.spatial.KDTree(events[:, :3] / (size[1], size[0], 1), balanced_tree=False, compact_nodes=False)

    def compute_directed_distance(source: scipy.spatial.KDTree, destination: scipy.spatial.KDTree) -> float:
        nearest_distances, _ = destination.query(source.data[source.indices], workers=torch.get_num_threads())
        return float(np.square(nearest_distances).mean())

    target_tree = build_tree(target)
    distances = []
    for tree in map(build_tree, predictions):
        if tree.n and target_tree.n:
            forward_distance = compute_directed_distance(tree, target_tree)
            distances.append(forward_distance + compute_directed_distance(target_tree, tree))
        else:
            distances.append(np.nan)
    return distances


def upsample_bicubic(images: Tensor, size: tuple[int, int]) -> Tensor:
    """Return the published baseline: `images` (N, C, h, w) interpolated to `size`, neither clipped nor rescaled."""
    return F.interpolate(images, size, mode="bicubic")
