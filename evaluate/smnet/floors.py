"""The samples of a split for evaluation: full floors, from sequences or from stored features, or else crops."""

from collections.abc import Callable, Hashable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from segwright.common.errors import UserError, format_list
from segwright.common.features import sample_features
from segwright.common.loader import Dataset
from segwright.common.logging import log
from segwright.common.transfer import upload_tensor
from segwright.data.io.hdf5 import read_hdf5
from segwright.data.smnet.classes import REPLICA_EXCLUDED_FLOOR
from segwright.data.smnet.crops import CropDataset, iterate_upstream_features, open_crop_dataset
from segwright.data.smnet.dataset import GRIDS_FILE, FloorDataset
from segwright.data.smnet.sequences import RgbdSequence, open_sequence
from segwright.evaluate.smnet.config import MapEvalConfig
from segwright.evaluate.smnet.predictor import MapPredictor, MapUpdate, ProjectedFrame
from segwright.models.smnet.config import MapperConfig
from segwright.models.smnet.projection import HighestPoints, Projection, select_highest_points


class FloorSelection(NamedTuple):
    names: list[str]
    protocol: dict[str, Any]  # describes the selection in the result


class FloorTarget(NamedTuple):
    floor_index: int
    labels: np.ndarray  # (H, W) uint8
    sequence: RgbdSequence | None  # None if the floor is mapped from stored features


class FullFloorDataset(Dataset[list[str]]):
    """One sample for each floor. A sample is only a name: frames are read while the predictor consumes them.

    `feature_channels` is the width that stored features must have, or None for a model that takes only frames.
    """

    def __init__(
        self,
        floor_dataset: FloorDataset,
        split: str,
        model_config: MapperConfig,
        feature_channels: int | None,
        eval_config: MapEvalConfig,
        device: torch.device,
    ) -> None:
        self.floor_dataset = floor_dataset
        self.split = split
        self.feature_channels = feature_channels
        self._model_config = model_config
        self._device = device
        self.names, self.protocol = select_floors(
            floor_dataset, split, eval_config, self._find_source, f"{floor_dataset.root}: has no tour"
        )

    def load_sample(self, index: int, rng: np.random.Generator | None) -> str:
        return self.names[index]

    def collate(self, samples: list[str]) -> list[str]:
        return samples

    def get_batch_key(self, index: int) -> Hashable:
        return index  # the predictor holds one map at a time

    def iterate_passes(self, indices: list[int], batch: list[str]) -> Iterator[tuple[MapUpdate, FloorTarget]]:
        """Yield one pass with all of the floor's frames. `FloorMetric` then has the predictor decode the map."""
        (index,) = indices
        (floor,) = batch
        dataset = self.floor_dataset
        path = self._find_source(floor)
        assert path is not None
        if path == dataset.sequence_paths.get(floor):
            sequence = open_sequence(path, dataset.config)
            grid, ground_truth = dataset.load_ground_truth(floor, sequence, self._model_config.cell)
            target = FloorTarget(index, ground_truth.labels.astype(np.uint8), sequence)
            yield MapUpdate(sequence.iterate_frames(), grid, decode=False), target
            return
        labels = dataset.read_stored_labels(floor)
        grid = dataset.read_stored_grid(floor, labels.shape)
        if dataset.preparation:
            frames = _iterate_prepared_frames(path, grid.shape, self._device)
        else:
            assert self.feature_channels is not None
            frames = _iterate_upstream_frames(path, grid.shape, self._model_config, self.feature_channels, self._device)
        yield MapUpdate(frames, grid, decode=False), FloorTarget(index, labels, None)

    def _find_source(self, floor: str) -> Path | None:
        if self.feature_channels is None:
            return self.floor_dataset.sequence_paths.get(floor)
        return _find_floor_source(self.floor_dataset, floor)


def open_evaluation_dataset(
    floor_dataset: FloorDataset,
    split: str,
    model_config: MapperConfig,
    feature_channels: int,
    eval_config: MapEvalConfig,
    device: torch.device,
) -> FullFloorDataset | CropDataset:
    """Return the full floors of `split` if it has any and `eval_config.maps` allows it, and otherwise its crops.

    `feature_channels` is the model's input width, which stored features must have.
    """
    has_floors = any(_find_floor_source(floor_dataset, floor) for floor in floor_dataset.list_floors(split))
    if eval_config.maps == "floors" or (eval_config.maps is None and has_floors):
        return FullFloorDataset(floor_dataset, split, model_config, feature_channels, eval_config, device)
    if eval_config.masks:
        raise UserError(
            f"eval.masks={eval_config.masks} applies to whole floors, and the split {split} of {floor_dataset.root} "
            "is scored on crops. Unset eval.masks."
        )
    crops = open_crop_dataset(
        floor_dataset, split, model_config.encoder.features, ego_downsample=model_config.ego_downsample
    )
    if crops.feature_channels != feature_channels:
        raise UserError(
            f"{floor_dataset.root}: has {crops.feature_channels} features per pixel, and the model takes "
            f"{feature_channels}. Check model.encoder.features."
        )
    return crops


def select_floors(
    dataset: FloorDataset,
    split: str,
    config: MapEvalConfig,
    find_input: Callable[[str], Path | None],
    error_prefix: str,
) -> FloorSelection:
    """Return the floors of `split` that can be scored.

    Args:
        dataset: Lists the floors, and has their ground truth.
        split: The split's name.
        config: Gives the convention, and whether floors may be missing.
        find_input: Returns the file from which a floor's map comes, or None if it is missing.
        error_prefix: Start of the message about missing floors.
    """
    listed_floors = dataset.list_floors(split)
    if config.convention == "replica":
        listed_floors = [floor for floor in listed_floors if floor != REPLICA_EXCLUDED_FLOOR]
    names = []
    missing_floors = []
    floors_without_data = []  # the upstream lists also name floors that never got a grid
    for floor in listed_floors:
        if find_input(floor):
            names.append(floor)
        elif dataset.has_ground_truth(floor) or floor in dataset.read_json(GRIDS_FILE):
            missing_floors.append(floor)
        else:
            floors_without_data.append(floor)
    if not names or (missing_floors and not config.allow_missing):
        floor_list = format_list(missing_floors or listed_floors) or "any floor"
        remedy = "Add them, or set eval.allow_missing=true." if names else "Check --split."
        raise UserError(f"{error_prefix} for {floor_list} of the split {split}. {remedy}")

    protocol = {"split": split, "samples": f"{len(names)} whole floors"}
    if missing_floors:
        protocol["missing_floors"] = format_list(missing_floors, 50)
    if floors_without_data:
        protocol["listed_without_data"] = format_list(floors_without_data, 50)
    if config.masks:
        protocol["masks"] = str(config.masks)
    return FloorSelection(names, protocol)


def check_mapped_sequence(predictor: MapPredictor, sequence: RgbdSequence) -> None:
    """After all frames were added, raise `UserError` if the map is empty, and warn about skipped frames."""
    if predictor.model.observed_cell_count == 0:
        raise UserError(
            f"{sequence.path}: no cell was observed in {sequence.format_summary()}. "
            "Check data.depth_unit, data.up and the poses."
        )
    if sequence.skip_counts.total():
        log.warning(f"{sequence.path}: {sequence.format_summary()}.")


def _find_floor_source(dataset: FloorDataset, floor: str) -> Path | None:
    """Return the floor's stored features, or else its sequence, which must be encoded."""
    features_path = dataset.root / ("floors" if dataset.preparation else "test_data/features") / f"{floor}.h5"
    return features_path if features_path.exists() else dataset.sequence_paths.get(floor)


def _iterate_prepared_frames(path: Path, grid_shape: tuple[int, int], device: torch.device) -> Iterator[ProjectedFrame]:
    """A point's `pixel_indices` entry is its row in the frame's stored features."""
    for coordinates, height_keys, features in _read_prepared_updates(path, grid_shape):
        rows, columns = torch.from_numpy(coordinates).long().unbind(1)
        feature_rows = torch.arange(len(height_keys))
        points = HighestPoints(rows, columns, torch.from_numpy(height_keys), feature_rows)
        yield ProjectedFrame(points, partial(_select_feature_rows, torch.from_numpy(features), device))


def _read_prepared_updates(
    path: Path, grid_shape: tuple[int, int]
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    with read_hdf5(path, "a prepared floor") as file:
        update_counts = file["sizes"][()]
        for end, update_count in zip(update_counts.cumsum(), update_counts, strict=True):
            rows = slice(end - update_count, end)
            coordinates = file["places"][rows]
            if not ((coordinates >= 0) & (coordinates < grid_shape)).all():
                raise ValueError("it has cells outside the floor's grid")
            yield coordinates, file["keys"][rows], file["features"][rows]


def _select_feature_rows(features: Tensor, device: torch.device, points: HighestPoints) -> Tensor:
    return upload_tensor(features.index_select(0, points.pixel_indices), device)


def _iterate_upstream_frames(
    features_path: Path, grid_shape: tuple[int, int], config: MapperConfig, feature_channels: int, device: torch.device
) -> Iterator[ProjectedFrame]:
    projections_path = features_path.parents[1] / "projections" / features_path.name
    with read_hdf5(projections_path, "a tour's projections") as file:
        frame_count = len(file["heights"])
    projections = _read_upstream_projections(projections_path)
    feature_maps = iterate_upstream_features(features_path, config.encoder.features, frame_count, feature_channels)
    for projection, feature_map in zip(projections, feature_maps, strict=True):
        points = select_highest_points(projection, grid_shape, ego_downsample=config.ego_downsample)
        device_map = upload_tensor(feature_map, device)
        yield ProjectedFrame(points, partial(_sample_feature_map, device_map, projection.rows.shape))


def _sample_feature_map(feature_map: Tensor, frame_size: torch.Size, points: HighestPoints) -> Tensor:
    pixel_indices = upload_tensor(points.pixel_indices, feature_map.device)
    return sample_features(feature_map, pixel_indices, (frame_size[0], frame_size[1]))


def _read_upstream_projections(path: Path) -> Iterator[Projection]:
    with read_hdf5(path, "a tour's projections") as file:
        frames = zip(file["proj_world_to_map"], file["heights"], file["mask_outliers"], strict=True)
        for cells, heights, outlier_mask in frames:
            arrays = (
                cells[..., 1].astype(np.int32),
                cells[..., 0].astype(np.int32),
                heights.astype(np.float32, copy=False),
                ~outlier_mask.astype(bool, copy=False),
            )
            if len({array.shape for array in arrays}) > 1:
                raise ValueError("its cells, heights and outliers differ in size")
            yield Projection(*(torch.from_numpy(array) for array in arrays))
