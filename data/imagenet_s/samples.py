"""The samples and splits that every layout returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

# The description of a directory that has no splits. Result files store it as the protocol's `split`.
FULL_DATASET_DESCRIPTION = "the whole folder"


@dataclass(frozen=True, eq=False)
class LabelTable:
    """The names that a dataset gives to its mask values. They are matched with a model's classes by name.

    Attributes:
        source: The file or the dataset that defines the table, for messages.
        labels: The name of each mask value. Several values may have the same name.
        class_names: The default classes, in order.
        colors: For color masks, the mask value of each color 0xRRGGBB.
        max_unknown_fraction: The fraction of a color mask that may have other colors, which are then ignored.
        is_vector: Whether the values are those of `Shapes`, and occur in no file.
    """

    source: str
    labels: Mapping[int, str]
    class_names: tuple[str, ...]
    colors: Mapping[int, int] = field(default_factory=dict)
    max_unknown_fraction: float = 0
    is_vector: bool = False


class Shapes(Protocol):
    """The vector annotations of one image."""

    def rasterize(self) -> np.ndarray:
        """Return uint16 mask values of shape (height, width). A pixel outside all shapes is 0."""


class ImageMaskPair(NamedTuple):
    name: str  # the image path relative to the split's image directory, without the suffix
    image_path: Path
    mask_path: Path  # with `shapes`, their JSON file, which many images may share
    label_table: LabelTable | None = None  # None if the mask values are class ids
    shapes: Shapes | None = None


@dataclass(frozen=True)
class Split:
    description: str  # the origin of the split, for messages and result files
    pairs: list[ImageMaskPair]
    is_benchmark: bool = False  # whether the files are in the ImageNet-S layout
    overlap: Mapping[str, str] = field(default_factory=dict)  # see `Subset.overlap`

    @property
    def names(self) -> list[str]:
        return [pair.name for pair in self.pairs]
