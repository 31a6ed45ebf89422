"""`segwright check smnet`: read every sample or floor, count its observed cells by class, and render examples."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from PIL.Image import Image

from segwright.common.errors import UserError, format_list, report_data_error, skip_on_data_error
from segwright.common.logging import log
from segwright.data.smnet.crops import CropDataset, open_crop_dataset
from segwright.data.smnet.dataset import SPLITS_FILE, FloorDataset
from segwright.data.smnet.sequences import open_sequence
from segwright.data.smnet.splits import FloorSource
from segwright.data.splits import SplitContext, resolve_splits
from segwright.evaluate.check import DatasetCheck, SplitCheck
from segwright.evaluate.smnet.visualize import render_comparison
from segwright.models.smnet.config import MapperConfig
from segwright.models.smnet.projection import project_depth, select_highest_points


class _ProjectedFloor(NamedTuple):
    labels: np.ndarray  # (H, W) uint8 ground truth
    observed: np.ndarray  # (H, W) bool
    colors: np.ndarray  # (H, W, 3) uint8 color of each cell's highest pixel


def create_dataset_check(dataset: FloorDataset, config: MapperConfig, accelerator: Accelerator) -> DatasetCheck:
    """Return a check of the crops if the dataset stores features, and otherwise of the full sequences."""
    split_names = (dataset.config.train_split, dataset.config.val_split)
    source = FloorSource(dataset)
    splits = source.get_floor_lists(resolve_splits(source, dataset.config, SplitContext(accelerator, is_checking=True)))
    dataset = dataset.select_floors(splits)
    split_checks = {}
    if dataset.preparation or dataset.has_upstream_samples:
        for split in split_names:
            with skip_on_data_error():
                crops = open_crop_dataset(dataset, split, config.encoder.features, ego_downsample=config.ego_downsample)
                split_checks[split] = SplitCheck(crops.names, partial(_read_crop, crops), partial(_render_crop, crops))
        return DatasetCheck(dataset.class_names, "cells", split_checks)

    for split in split_names:
        floors = [floor for floor in splits.get(split, ()) if floor in dataset.sequence_paths]
        missing_floors = [floor for floor in splits.get(split, ()) if floor not in dataset.sequence_paths]
        if missing_floors:
            report_data_error(
                f"{dataset.root / SPLITS_FILE}: lists {format_list(missing_floors, 30)} under {split}, "
                "but tours/ has no such tour."
            )
        if not floors:
            report_data_error(f"{dataset.root}: has no floor in the split {split}.")
        with skip_on_data_error():
            dataset.check_has_objects(floors)
        split_checks[split] = SplitCheck(
            floors, partial(_read_floor, dataset, config, floors), partial(_render_floor, dataset, config, floors)
        )
    unused_floors = sorted(set(dataset.sequence_paths).difference(*splits.values()))
    if unused_floors:
        log.warning(f"skipped, since they lack labels or a split: {format_list(unused_floors, 30)}.")
    return DatasetCheck(dataset.class_names, "cells", split_checks, f"Cells of {config.cell:g} m.")


def _read_crop(crops: CropDataset, index: int) -> np.ndarray:
    batch = crops.collate([crops.load_sample(index, None)])
    if not batch.features.isfinite().all():
        raise UserError(
            f"{crops.floor_dataset.root}: the features of {crops.names[index]} are not finite. Compute them again."
        )
    return crops.count_classes(batch).numpy()


def _render_crop(crops: CropDataset, index: int) -> Image:
    crop = crops.load_sample(index, None)
    observed = np.isin(np.arange(crop.labels.numel()), crop.cell_indices).reshape(crop.labels.shape)
    return render_comparison({"truth": crop.labels.numpy()}, observed, crops.floor_dataset.class_names)


def _read_floor(dataset: FloorDataset, config: MapperConfig, floors: list[str], index: int) -> np.ndarray:
    floor = _project_floor(dataset, config, floors[index])
    return np.bincount(floor.labels[floor.observed], minlength=len(dataset.class_names))


def _render_floor(dataset: FloorDataset, config: MapperConfig, floors: list[str], index: int) -> Image:
    """Render colors beside labels. They line up only if the poses, the depth and the labeled points agree."""
    floor = _project_floor(dataset, config, floors[index])
    maps = {"the frames' colours": floor.colors, "truth": floor.labels}
    return render_comparison(maps, floor.observed, dataset.class_names)


def _project_floor(dataset: FloorDataset, config: MapperConfig, floor: str) -> _ProjectedFloor:
    sequence = open_sequence(dataset.sequence_paths[floor], dataset.config)
    try:
        grid, ground_truth = dataset.load_ground_truth(floor, sequence, config.cell)
    except UserError:
        for index in range(len(sequence)):  # also report the frames' errors
            with skip_on_data_error():
                sequence.read_frame(index)
        raise

    max_height_keys = np.zeros(grid.shape, np.float32)
    colors = np.zeros((*grid.shape, 3), np.uint8)
    for index in range(len(sequence)):
        with skip_on_data_error():
            frame = sequence.read_frame(index)
            if frame is None:
                continue
            projection = project_depth(torch.from_numpy(frame.depth), frame.pose, frame.intrinsics, grid.origin, config)
            points = select_highest_points(projection, grid.shape, ego_downsample=False)
            rows, columns, height_keys, pixel_indices = (tensor.numpy() for tensor in points)
            is_highest = height_keys >= max_height_keys[rows, columns]
            cells = (rows[is_highest], columns[is_highest])
            max_height_keys[cells] = height_keys[is_highest]
            colors[cells] = frame.color.reshape(-1, 3)[pixel_indices[is_highest]]
    if not max_height_keys.any():
        raise UserError(
            f"{sequence.path}: no frame observes the floor's grid ({sequence.format_summary()}). Check units and poses."
        )
    if sequence.skip_counts.total():
        log.warning(f"{sequence.path}: {sequence.format_summary()}.")
    return _ProjectedFloor(ground_truth.labels.astype(np.uint8), max_height_keys > 0, colors)
