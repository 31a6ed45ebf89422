"""Images with masks as a `SplitSource`."""

import os
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import numpy as np

from segwright.common.fingerprint import compute_file_fingerprint
from segwright.data.imagenet_s.benchmark import detect_subset
from segwright.data.imagenet_s.config import VALUE_RANGE_SETTING, DataConfig
from segwright.data.imagenet_s.labels import parse_class_name
from segwright.data.imagenet_s.layouts import find_split, open_split, resolve_data_root
from segwright.data.imagenet_s.mask_summary import read_mask_values
from segwright.data.imagenet_s.samples import FULL_DATASET_DESCRIPTION, ImageMaskPair, Split
from segwright.data.io.images import read_image
from segwright.data.io.masks import find_distinct_values
from segwright.data.splits import SplitContext, SplitSource, Subset, resolve_splits, select_evaluation_subset
from segwright.data.splits.hashes import hash_images

# Files of Cityscapes, ADE20K, Pascal VOC 2012 and CamVid. Other data has their layouts too.
_BENCHMARK_PATTERNS = (
    "gtFine/val/frankfurt",
    "annotations/validation/ADE_val_*",
    "SegmentationClass/2007_000032.png",
    "*/0016E5_07959*.png",
)


@dataclass(frozen=True)
class ImageSample:
    """The image's path identifies a sample, since its pair's name depends on the split that lists it."""

    image_path: Path
    pair: ImageMaskPair = field(compare=False)
    has_benchmark_layout: bool = field(compare=False)


class ImageSource(SplitSource[ImageSample]):
    sample_noun = "images"

    def __init__(self, config: DataConfig) -> None:
        self.root = resolve_data_root(config)
        self.train_name = config.train_split
        self.val_name = config.val_split or "val"
        self.decoder_settings = str(config.model_dump(include={"values", "value_range", "class_file"}))
        self._config = config
        self._subsets: dict[str, Subset[ImageSample] | None] = {}
        is_imagenet_s = bool(config.subset or detect_subset(self.root.glob("validation/*/*")))
        self.is_benchmark = is_imagenet_s or any(any(self.root.glob(pattern)) for pattern in _BENCHMARK_PATTERNS)

    def list_samples(self) -> Subset[ImageSample]:
        """Where a list selects the training images, the others may have no masks, and are not listed."""
        subset = self.find_split(self.train_name) or self._find_subset("train") or self._find_subset("all")
        return subset or _create_subset(open_split(self._config, self.train_name))  # raises, and names the layouts

    def find_split(self, name: str) -> Subset[ImageSample] | None:
        subset = self._find_subset(name)
        return None if subset and subset.description == FULL_DATASET_DESCRIPTION and name != "all" else subset

    def get_name(self, sample: ImageSample) -> str:
        return os.path.relpath(sample.image_path, self.root)

    def get_stem(self, sample: ImageSample) -> str:
        return str(PurePosixPath(self.get_name(sample)).with_suffix(""))

    def get_files(self, sample: ImageSample) -> list[Path]:
        return [sample.image_path, sample.pair.mask_path]

    def compute_hash(self, sample: ImageSample) -> int:
        image = read_image(sample.image_path, True, self._config.value_range, VALUE_RANGE_SETTING)
        return hash_images([np.asarray(image)])

    def read_classes(self, sample: ImageSample) -> list[int | str]:
        """Return the mask's values, and the class in the file name if that has one."""
        mask = read_mask_values(sample.pair, self._config, apply_exif=False)
        classes: list[int | str] = find_distinct_values(mask).tolist()
        if "from_name" in self._config.values.values():
            classes.append(parse_class_name(sample.pair))
        return classes

    def get_version1_keys(self, sample: ImageSample) -> list[str]:
        return [compute_file_fingerprint(sample.image_path)]

    def _find_subset(self, name: str) -> Subset[ImageSample] | None:
        if name not in self._subsets:
            split = find_split(self._config, name)
            self._subsets[name] = _create_subset(split) if split else None
        return self._subsets[name]


def resolve_training_splits(config: DataConfig, context: SplitContext | None = None) -> tuple[Split, Split]:
    """Return the training and validation splits of a new run. See `resolve_splits`."""
    splits = resolve_splits(ImageSource(config), config, context)
    return create_split(splits.train), create_split(splits.val)


def resolve_evaluation_split(config: DataConfig, name: str | None, context: SplitContext | None = None) -> Split:
    """Return the split to score. See `select_evaluation_subset`."""
    return create_split(select_evaluation_subset(ImageSource(config), name, context))


def _create_subset(split: Split) -> Subset[ImageSample]:
    return Subset(split.description, [ImageSample(pair.image_path, pair, split.is_benchmark) for pair in split.pairs])


def create_split(subset: Subset[ImageSample]) -> Split:
    """Return `subset` in the form that the data sets take."""
    pairs = [sample.pair for sample in subset.samples]
    return Split(subset.description, pairs, subset.samples[0].has_benchmark_layout, subset.overlap)
