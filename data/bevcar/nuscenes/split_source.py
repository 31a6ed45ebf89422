"""The samples of nuScenes tables as a `SplitSource`."""

from collections.abc import Sequence
from pathlib import Path

from segwright.common.errors import UserError
from segwright.common.fingerprint import hash_text
from segwright.data.bevcar.config import DataConfig
from segwright.data.bevcar.nuscenes.dataset import NuScenesDataset, has_official_splits
from segwright.data.bevcar.nuscenes.layout import find_map_file
from segwright.data.bevcar.preprocess import ModelInputSpec
from segwright.data.splits import SplitSource, Subset
from segwright.data.splits.hashes import hash_images

CHECKED_SAMPLE_COUNT = 50  # evenly spaced samples whose sensor files a resumed run compares; about 1,500 files


class NuScenesSource(SplitSource[str]):
    """A sample is a token, which also serves as its content. With `reads_images`, the camera images do instead."""

    is_benchmark = True

    def __init__(
        self, config: DataConfig, spec: ModelInputSpec, *, require_labels: bool = True, reads_images: bool = False
    ) -> None:
        self.root = config.root or Path()  # `NuScenesDataset` reports a missing root
        self.train_name = config.train_split
        self.val_name = config.val_split
        self._config = config
        self._spec = spec
        self._require_labels = require_labels
        self._reads_images = reads_images
        self._datasets: dict[str, NuScenesDataset] = {}
        self._locations: dict[str, tuple[NuScenesDataset, int]] = {}  # by token: a data set that has it, and its index

    def list_samples(self) -> Subset[str]:
        return self._open_subset("all")

    def find_split(self, name: str) -> Subset[str] | None:
        try:
            return self._open_subset(name)
        except UserError:
            if name == "all" or self._config.root is None or has_official_splits(self._config):
                raise
        return None  # the tables of another data set, of which scenes are drawn

    def get_name(self, sample: str) -> str:
        return sample

    def get_group(self, sample: str) -> str:
        dataset, index = self._locations[sample]
        return dataset.scene_frame_ids[index][0]

    def get_files(self, sample: str) -> list[Path]:
        if not self._reads_images:
            return []
        dataset, index = self._locations[sample]
        return dataset.get_image_paths(index)

    def list_checked_files(self, samples: Sequence[str]) -> list[Path]:
        """Return the tables, the maps, and the sensor files of some samples, since all of them take too long."""
        paths = []
        for dataset in self._datasets.values():
            paths += [path for directory in dataset.location.directories for path in sorted(directory.glob("*.json"))]
            paths += [find_map_file(dataset.root, location) for location in dataset.maps]
        for token in samples[:: max(len(samples) // CHECKED_SAMPLE_COUNT, 1)]:
            dataset, index = self._locations[token]
            paths += filter(Path.is_file, dataset.get_source_files(index))
        return paths

    def compute_hash(self, sample: str) -> int:
        if not self._reads_images:
            return hash_text(sample)
        dataset, index = self._locations[sample]
        return hash_images(dataset.iterate_images(index))

    def open_dataset(self, subset: Subset[str]) -> NuScenesDataset:
        """Return the data set of a subset of this source."""
        dataset = self._datasets.get(subset.description) or self._datasets["all"]
        indices = {token: index for index, token in enumerate(dataset.names)}
        dataset = dataset.select_samples([indices[token] for token in subset.samples])
        dataset.split = subset.description
        dataset.overlap = subset.overlap
        return dataset

    def _open_subset(self, name: str) -> Subset[str]:
        if name not in self._datasets:
            dataset = NuScenesDataset(self._config, name, self._spec, require_labels=self._require_labels)
            self._datasets[name] = dataset
            self._locations |= {token: (dataset, index) for index, token in enumerate(dataset.names)}
        return Subset(name, list(self._datasets[name].names))
