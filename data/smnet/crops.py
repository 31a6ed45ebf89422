"""Training samples: a square crop of a floor's map, with the features that consecutive frames project into it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from segwright.common.errors import UserError, format_list, skip_on_data_error, wrap_read_errors
from segwright.common.features import convert_logits, sample_features
from segwright.common.loader import Dataset
from segwright.data.io.hdf5 import read_hdf5
from segwright.data.smnet.dataset import UPSTREAM_SAMPLES_DIRECTORY, FloorDataset
from segwright.data.smnet.ground_truth import validate_label_map


class Crop(NamedTuple):
    """One sample. An update is the feature vector of the highest pixel that a frame has in a cell."""

    features: Tensor  # (update_count, channels), in frame order
    cell_indices: Tensor  # (update_count,) flat indices into `labels`
    labels: Tensor  # (H, W) uint8


class CropBatch(NamedTuple):
    """Several samples, packed by visit as `SemanticMapNet.forward` describes."""

    features: Tensor  # (sum(visit_counts), channels)
    visit_counts: tuple[int, ...]  # element k is the number of cells with more than k updates
    cell_indices: Tensor  # (observed_count,) flat indices into `labels`, most updated first
    labels: Tensor  # (B, H, W) uint8

    @property
    def model_inputs(self) -> tuple[Tensor, tuple[int, ...], Tensor, tuple[int, ...]]:
        """The positional arguments of the model's `forward`."""
        return self.features, self.visit_counts, self.cell_indices, tuple(self.labels.shape)

    def select_observed(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the observed cells' (N, classes) rows of the (B, classes, H, W) `logits`, and their (N,) labels."""
        observed_logits = logits.permute(0, 2, 3, 1).flatten(0, 2).index_select(0, self.cell_indices)
        return observed_logits, self.labels.flatten()[self.cell_indices].long()


def collate_crops(crops: list[Crop]) -> CropBatch:
    """Pack samples of equal size, ordering the updates by visit so that one RNN call processes each visit."""
    labels = torch.stack([crop.labels for crop in crops])
    cell_indices = np.concatenate(
        [crop.cell_indices.numpy() + index * crop.labels.numel() for index, crop in enumerate(crops)]
    )
    updates_by_cell = cell_indices.argsort(kind="stable")
    cells, first_updates, update_counts = np.unique(
        cell_indices[updates_by_cell], return_index=True, return_counts=True
    )
    cell_order = np.argsort(-update_counts, kind="stable")
    visit_counts = tuple(int((update_counts > visit).sum()) for visit in range(update_counts.max(initial=1)))
    updates_by_visit = [first_updates[cell_order[:count]] + visit for visit, count in enumerate(visit_counts)]
    update_order = torch.from_numpy(updates_by_cell[np.concatenate(updates_by_visit)])
    features = torch.cat([crop.features for crop in crops]).index_select(0, update_order)
    return CropBatch(features, visit_counts, torch.from_numpy(cells[cell_order]), labels)


class CropDataset(Dataset[CropBatch]):
    """The samples of one split. Their `names` have the form `<floor>_<number>`. There is no augmentation."""

    floor_dataset: FloorDataset
    split: str
    names: list[str]
    feature_channels: int

    def collate(self, samples: list[Crop]) -> CropBatch:
        return collate_crops(samples)

    def iterate_passes(
        self, indices: list[int], batch: CropBatch
    ) -> Iterator[tuple[CropBatch, tuple[list[int], CropBatch]]]:
        yield batch, (indices, batch)

    def count_classes(self, batch: CropBatch) -> Tensor:
        """Return the number of observed cells of each class."""
        return batch.labels.flatten()[batch.cell_indices].bincount(minlength=len(self.floor_dataset.class_names))


class PreparedCropDataset(CropDataset):
    """Samples in `crops/<floor>.h5`, which stores each frame once even if several samples contain it."""

    def __init__(self, floor_dataset: FloorDataset, split: str, feature_channels: int) -> None:
        self.floor_dataset = floor_dataset
        self.split = split
        self.feature_channels = feature_channels
        self.names = []
        self._locations: list[tuple[Path, int]] = []
        for floor in floor_dataset.list_floors(split):
            path = floor_dataset.root / "crops" / f"{floor}.h5"
            with skip_on_data_error(), read_hdf5(path, "prepared samples") as file:
                start_frames = file["starts"][()].tolist()
                self._locations += [(path, row) for row in range(len(start_frames))]
                self.names += [f"{floor}_{start_frame}" for start_frame in start_frames]
        if not self.names:
            raise UserError(f"{floor_dataset.root}: has no sample of the split {split}. Check envs_splits.json.")

    def load_sample(self, index: int, rng: np.random.Generator | None) -> Crop:
        path, row = self._locations[index]
        with read_hdf5(path, "prepared samples") as file:
            labels = validate_label_map(file["truth"][row], len(self.floor_dataset.class_names))
            updates = slice(*file["spans"][row])
            coordinates = file["places"][updates] - file["corners"][row]
            features = file["features"][updates]
        is_inside = ((coordinates >= 0) & (coordinates < labels.shape)).all(1)
        cell_indices = coordinates[is_inside, 0].astype(np.int64) * labels.shape[1] + coordinates[is_inside, 1]
        return Crop(torch.from_numpy(features[is_inside]), torch.from_numpy(cell_indices), torch.from_numpy(labels))


class UpstreamCropDataset(CropDataset):
    """Samples in the files that the upstream preprocessing scripts write under `training/`."""

    def __init__(self, floor_dataset: FloorDataset, split: str, feature_type: str, *, ego_downsample: bool) -> None:
        self.floor_dataset = floor_dataset
        self.split = split
        self._feature_type = feature_type
        self._pixel_stride = 4 if ego_downsample else 1
        self._directory = floor_dataset.root / UPSTREAM_SAMPLES_DIRECTORY
        floors = set(floor_dataset.list_floors(split))
        sample_names = (path.stem for path in self._directory.glob("[!.]*.h5"))
        self.names = sorted(name for name in sample_names if name.rpartition("_")[0] in floors)
        if not self.names:
            raise UserError(f"{self._directory}: has no sample of the split {split}. Check envs_splits.json.")
        variant = f"every4_{split}" if ego_downsample else split
        self._labels_path = Path(f"{self._directory}_semmap.h5")
        self._pixel_indices_path = Path(f"{self._directory}_maxHIndices_{variant}.h5")
        self._label_rows = self._read_row_index(self._labels_path)
        self._pixel_index_rows = self._read_row_index(self._pixel_indices_path)
        with read_hdf5(self._directory / f"{self.names[0]}.h5", "a training sample") as file:
            self.feature_channels = file[_get_feature_dataset_name(feature_type)].shape[1]

    def load_sample(self, index: int, rng: np.random.Generator | None) -> Crop:
        name = self.names[index]
        with read_hdf5(self._labels_path, "the samples' ground-truth maps") as file:
            stored_labels = file["semantic_maps"][self._label_rows[name]]
            labels = validate_label_map(stored_labels, len(self.floor_dataset.class_names))
        with read_hdf5(self._pixel_indices_path, "the samples' highest pixels") as file:
            inlier_indices = file["indices"][self._pixel_index_rows[name]]
            outlier_masks = file["masks_outliers"][self._pixel_index_rows[name]]
            expected_shape = (len(outlier_masks), labels.size)
            if inlier_indices.shape != expected_shape:
                raise ValueError(f"expected indices of shape {expected_shape}, got {inlier_indices.shape}")
            frame_updates = [
                self._decode_frame_indices(indices, mask, name)
                for indices, mask in zip(inlier_indices, outlier_masks, strict=True)
            ]

        feature_maps = iterate_upstream_features(
            self._directory / f"{name}.h5", self._feature_type, len(frame_updates), self.feature_channels
        )
        features = []
        cell_indices = []
        for feature_map, (frame_cells, frame_pixels) in zip(feature_maps, frame_updates, strict=True):
            # The upstream training code rounds to float16 before it interpolates.
            features.append(sample_features(feature_map.half(), frame_pixels, outlier_masks.shape[1:]))
            cell_indices.append(frame_cells)
        return Crop(torch.cat(features), torch.cat(cell_indices), torch.from_numpy(labels))

    def _decode_frame_indices(
        self, inlier_indices: np.ndarray, outlier_mask: np.ndarray, sample_name: str
    ) -> tuple[Tensor, Tensor]:
        """Return the flat indices of the cells that a frame updates, and of their pixels.

        `inlier_indices` has one entry per cell: -1, or an index that counts only the frame's inlier pixels.
        """
        stride = self._pixel_stride
        inlier_mask = np.zeros(outlier_mask.shape, bool)
        inlier_mask[::stride, ::stride] = ~outlier_mask[::stride, ::stride].astype(bool)
        inlier_pixels = np.flatnonzero(inlier_mask)
        if inlier_indices.max() >= len(inlier_pixels):
            raise ValueError(
                f"{sample_name} has index {inlier_indices.max()} in a frame of {len(inlier_pixels)} inliers. Cells "
                "without a pixel must be -1, as torch-scatter 1.4 wrote them; version 2 writes the inlier count instead"
            )
        cell_indices = np.flatnonzero(inlier_indices >= 0)
        return torch.from_numpy(cell_indices), torch.from_numpy(inlier_pixels[inlier_indices[cell_indices]])

    def _read_row_index(self, hdf5_path: Path) -> dict[str, int]:
        """Return each sample's row in `hdf5_path`, from the JSON list next to it."""
        path = hdf5_path.with_suffix(".json")
        with wrap_read_errors(path, "the names of the rows", TypeError, AttributeError):
            rows = {name.removesuffix(".h5"): row for row, name in enumerate(json.loads(path.read_bytes()))}
            missing_names = [name for name in self.names if name not in rows]
            if missing_names:
                raise ValueError(f"it does not list {format_list(missing_names)}")
        return rows


def open_crop_dataset(
    floor_dataset: FloorDataset, split: str, feature_type: str, *, ego_downsample: bool
) -> CropDataset:
    """Return the samples of `split`.

    `feature_type` and `ego_downsample` select among the upstream files. Prepared data has only one variant.
    """
    floor_dataset.check_has_objects(floor_dataset.list_labeled_floors())
    if floor_dataset.preparation:
        return PreparedCropDataset(floor_dataset, split, floor_dataset.preparation.feature_channels)
    if not floor_dataset.has_upstream_samples:
        raise UserError(
            f"{floor_dataset.root}: has neither tours nor crops of the split {split}. Check --split and eval.maps."
        )
    return UpstreamCropDataset(floor_dataset, split, feature_type, ego_downsample=ego_downsample)


def iterate_upstream_features(path: Path, feature_type: str, frame_count: int, channels: int) -> Iterator[Tensor]:
    """Yield RedNet's (channels, h, w) float32 feature map for each frame of an upstream HDF5 file."""
    with read_hdf5(path, "RedNet's features") as file:
        dataset = file[_get_feature_dataset_name(feature_type)]
        if dataset.ndim != 4 or dataset.shape[:2] != (frame_count, channels):
            raise ValueError(f"expected {frame_count} frames of {channels} channels, got shape {dataset.shape}")
        for feature_map in dataset:
            yield convert_logits(torch.from_numpy(feature_map).float(), feature_type)


def _get_feature_dataset_name(feature_type: str) -> str:
    return f"features_{feature_type}" if feature_type in ("lastlayer", "encoder") else "features_scores"
