"""The in-memory point cloud, and the conversion of its colors and labels."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from segwright.data.minkowski.config import DataConfig, DatasetInfo
from segwright.data.minkowski.coordinates import CoordinateStorage

GRAY = 127.5  # the color value of a cloud without colors
MAX_LOADED_POINTS = 2_000_000  # a larger cloud is read in chunks, and described in blocks
CHUNK_SIZE = 500_000  # points
_MAX_16_BIT_VALUE = 2**16 - 1
_MAX_FRACTION = 1.5  # interpolated fractional colors overshoot 1


@dataclass(frozen=True)
class PointCloud:
    points: np.ndarray  # (N, 3) float64, which represents georeferenced coordinates exactly
    colors: np.ndarray | None  # (N, 3) uint8
    labels: np.ndarray  # (N,) int32; -1 for an unlabeled point
    storage: CoordinateStorage = CoordinateStorage()  # noqa: RUF009 (immutable)
    normals: np.ndarray | None = None  # (N, 3) float32 of length 1, or 0 where unknown
    fields: np.ndarray | None = None  # (N, F) float64: the values of `DatasetInfo.fields`, unscaled

    def select(self, indices: np.ndarray | slice) -> "PointCloud":
        """Return a cloud of the points at `indices`."""
        colors = None if self.colors is None else self.colors[indices]
        normals = None if self.normals is None else self.normals[indices]
        fields = None if self.fields is None else self.fields[indices]
        return PointCloud(self.points[indices], colors, self.labels[indices], self.storage, normals, fields)

    def gather_colors(self, indices: np.ndarray) -> np.ndarray:
        """Return the colors at `indices` as float32 from 0 to 255, or `GRAY` if the cloud has no colors."""
        if self.colors is None:
            return np.full((len(indices), 3), GRAY, np.float32)
        return np.asarray(self.colors[indices], np.float32)

    def count_labels(self) -> Counter[int]:
        """Return the number of points with each label."""
        labels, counts = np.unique(self.labels, return_counts=True)
        return Counter(dict(zip(labels.tolist(), counts.tolist(), strict=True)))


@dataclass(frozen=True)
class ChunkedCloud:
    """A cloud that may be too large for memory. Up to `MAX_LOADED_POINTS` it has exactly one chunk."""

    point_count: int
    iterate_chunks: Callable[[], Iterator[PointCloud]]  # in the order of the points
    sample: PointCloud  # all points if they are in memory, and otherwise a uniform sample
    sample_columns: Mapping[str, Any] | None = None  # in the latter case, all fields of the sample

    @classmethod
    def from_cloud(cls, cloud: PointCloud) -> Self:
        """Return views of `cloud`."""
        point_count = len(cloud.points)
        chunks = [cloud]
        if point_count > MAX_LOADED_POINTS:
            chunks = [cloud.select(slice(start, start + CHUNK_SIZE)) for start in range(0, point_count, CHUNK_SIZE)]
        return cls(point_count, lambda: iter(chunks), cloud)

    def enumerate_chunks(self) -> Iterator[tuple[PointCloud, np.ndarray]]:
        """Yield each chunk with the indices of its points."""
        start = 0
        for chunk in self.iterate_chunks():
            yield chunk, np.arange(start, start + len(chunk.points))
            start += len(chunk.points)

    def count_labels(self) -> Counter[int]:
        """Return the number of points with each label."""
        return sum((chunk.count_labels() for chunk in self.iterate_chunks()), Counter())


class ColorRangeError(ValueError):
    """The values are neither 8-bit colors, 16-bit colors nor fractions."""


@np.errstate(over="ignore", invalid="ignore")
def convert_colors(channels: Sequence[np.ndarray], bit_depth: int | None = None) -> np.ndarray | None:
    """Convert 8-bit, 16-bit or fractional colors to uint8. The range follows from the values, not from their dtype.

    Args:
        channels: The red, green and blue values, each of shape (N,). NaN becomes `GRAY`.
        bit_depth: The bit depth of values that exceed 8 bits. Without it, those that may have 9 to 12 bits are refused.

    Returns:
        Array of shape (N, 3), or None if all values are zero or NaN, which is how files store missing colors.
    """
    values = np.stack([channel.view(np.uint8) if channel.dtype == np.int8 else channel for channel in channels], 1)
    missing_mask = np.isnan(values)
    values[missing_mask] = 0
    if not values.any():
        return None
    max_value = float(values.max())
    if not (values.min() >= 0 and max_value < 2**16):
        raise ColorRangeError(f"expected color values from 0 to 65535, got {values.min()} to {values.max()}")
    if max_value == _MAX_16_BIT_VALUE:  # may be a placeholder among 8-bit values
        max_other_value = float(values.max(where=values < max_value, initial=0))
        max_value = max_other_value if 1 < max_other_value <= 255 else max_value
    if values.dtype.kind == "f" and max_value <= _MAX_FRACTION:
        values = np.rint(values * 255)
    elif max_value > 256:  # a fraction of 1 is often scaled to 256
        values = values // 2 ** (_get_bit_depth(values, max_value, bit_depth) - 8)
    colors = np.asarray(values if values.itemsize == 1 else values.clip(max=255), np.uint8)
    colors[missing_mask] = int(GRAY)
    return colors


def _get_bit_depth(values: np.ndarray, max_value: float, configured_depth: int | None) -> int:
    if configured_depth:
        return configured_depth if max_value < 2**configured_depth else 16
    if max_value >= 2**12 or not (values % 256).any() or not (values % 257).any():  # scaled up from 8 bits
        return 16
    raise ColorRangeError(
        f"its color values end at {max_value:g}, so they may have 10 or 12 bits, or be almost black in 16 bits. "
        "Set data.colour_bits to their bit depth"
    )


def normalize_colors(colors: np.ndarray, config: DataConfig) -> np.ndarray:
    """Return the feature `colour` of float32 `colors` from 0 to 255."""
    black, white = config.colour_range
    return colors / 255 * (white - black) + black if config.normalise_colour else colors


def encode_labels(labels: np.ndarray, info: DatasetInfo) -> np.ndarray:
    """Return the model's class index for each of the dataset's `labels`, or -1 for a label that is in no class."""
    class_names = info.class_names
    known_labels = np.array(list(info.classes), np.int32)
    class_indices = np.array([class_names.index(name) for name in info.classes.values()], np.int32)
    positions = np.searchsorted(known_labels, labels).clip(max=len(known_labels) - 1)
    return np.where(known_labels[positions] == labels, class_indices[positions], np.int32(-1))
