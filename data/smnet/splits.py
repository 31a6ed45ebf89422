"""Floors as a `SplitSource`."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from segwright.common.errors import wrap_read_errors
from segwright.common.fingerprint import hash_text
from segwright.data.smnet.dataset import (
    BOUNDING_BOXES_FILE,
    GRIDS_FILE,
    PREPARE_CONFIG_FILE,
    REPLICA_BOUNDING_BOXES_FILE,
    UPSTREAM_SAMPLES_DIRECTORY,
    FloorDataset,
)
from segwright.data.smnet.points import find_geometry_file, read_geometry
from segwright.data.smnet.sequences import list_sequence_files, open_sequence
from segwright.data.splits import Splits, SplitSource, Subset
from segwright.data.splits.hashes import hash_images
from segwright.data.splits.names import get_canonical_name

CONTENT_HASHES_FILE = "content_hashes.json"  # in a prepared dataset: the hash of each floor's tour
HASHED_FRAME_COUNT = 8  # evenly spaced frames of a tour
MAX_BUILDING_FLOORS = 8  # more names with one prefix are a numbered series of unrelated scans


class FloorSource(SplitSource[str]):
    """A sample is a floor's name. Its content is its tour, whose hash a prepared dataset keeps."""

    sample_noun = "floors"

    def __init__(self, dataset: FloorDataset) -> None:
        self.root = dataset.root
        self.train_name = dataset.config.train_split
        self.val_name = dataset.config.val_split
        self.decoder_settings = str(dataset.class_names)
        self._dataset = dataset
        self._stored_splits = dataset.read_split_file()
        self._stored_hashes = dataset.read_json(CONTENT_HASHES_FILE)
        self.has_content_hashes = bool(dataset.sequence_paths or self._stored_hashes)
        self.is_benchmark = dataset.has_upstream_samples

    def list_samples(self) -> Subset[str]:
        return Subset("all", self._dataset.list_labeled_floors())

    def find_split(self, name: str) -> Subset[str] | None:
        floors = self._stored_splits.get(name) or self._stored_splits.get(get_canonical_name(name))
        return Subset(name, floors) if floors else None

    def get_name(self, sample: str) -> str:
        return sample

    def get_group(self, sample: str) -> str:
        """The levels of a house, and ScanNet's scans of a room, differ only in a trailing number."""
        building = _remove_floor_number(sample)
        is_building = len(self._floor_counts) > 1 and self._floor_counts[building] <= MAX_BUILDING_FLOORS
        return building if is_building else sample

    def get_files(self, sample: str) -> list[Path]:
        dataset = self._dataset
        if sample not in dataset.sequence_paths:
            return []
        label_paths = [dataset.get_ground_truth_path(sample), find_geometry_file(self.root, sample)]
        paths = [*list_sequence_files(dataset.sequence_paths[sample]), *filter(None, label_paths)]
        return [path for path in paths if path.is_file()]

    def list_checked_files(self, samples: Sequence[str]) -> list[Path]:
        paths = super().list_checked_files(samples)
        for floor in samples:
            if floor not in self._dataset.sequence_paths:
                paths += [self.root / name / f"{floor}.h5" for name in ("semmap", "crops", "floors")]
        metadata_names = (GRIDS_FILE, BOUNDING_BOXES_FILE, REPLICA_BOUNDING_BOXES_FILE, PREPARE_CONFIG_FILE)
        paths += [self.root / name for name in metadata_names]
        paths.append(self.root / f"{UPSTREAM_SAMPLES_DIRECTORY}_semmap.h5")
        return [path for path in paths if path.is_file()]

    def list_large_files(self, samples: Sequence[str]) -> list[Path]:
        """Return the upstream code's feature files of these floors, and the files beside their directory."""
        directory = self.root / UPSTREAM_SAMPLES_DIRECTORY
        floors = set(samples)
        paths = [path for path in directory.glob("[!.]*.h5") if path.stem.rpartition("_")[0] in floors]
        return sorted([*paths, *directory.parent.glob(f"{directory.name}_*")])

    def compute_hash(self, sample: str) -> int:
        dataset = self._dataset
        if sample in dataset.sequence_paths:
            sequence = open_sequence(dataset.sequence_paths[sample], dataset.config.apply_overrides({"stride": 1}))
            indices = np.unique(np.linspace(0, len(sequence) - 1, HASHED_FRAME_COUNT).astype(int))
            frames = list(filter(None, map(sequence.read_frame, indices.tolist())))
            return hash_images(frame.color for frame in frames) or hash_images(frame.depth for frame in frames)
        if sample in self._stored_hashes:
            with wrap_read_errors(self.root / CONTENT_HASHES_FILE, "the tours' hashes", TypeError):
                return int(self._stored_hashes[sample], 16)
        return hash_text(json.dumps([sample, self._grids.get(sample)], sort_keys=True))

    def read_classes(self, sample: str) -> list[int]:
        dataset = self._dataset
        geometry_path = find_geometry_file(self.root, sample)
        if geometry_path is None:
            labels = dataset.read_stored_labels(sample)
        else:
            labels = read_geometry(geometry_path, sample, np.eye(4), dataset.class_names).labels
        classes: list[int] = np.unique(labels).tolist()
        return classes

    def get_version1_keys(self, sample: str) -> list[str]:
        return [sample]

    def get_floor_lists(self, splits: Splits[str]) -> dict[str, list[str]]:
        """Return the floors of each split: those of `splits`, and the other lists of `envs_splits.json`."""
        return self._stored_splits | {self.train_name: splits.train.samples, self.val_name: splits.val.samples}

    @cached_property
    def _floor_counts(self) -> Counter[str]:
        return Counter(map(_remove_floor_number, self._dataset.list_labeled_floors()))

    @cached_property
    def _grids(self) -> dict[str, object]:
        return self._dataset.read_json(GRIDS_FILE)


def _remove_floor_number(floor: str) -> str:
    return re.sub(r"_\d+$", "", floor)
