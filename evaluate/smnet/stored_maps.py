"""Score a directory of predicted maps, without a model."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from accelerate import Accelerator
from accelerate.utils import gather_object

from segwright.common.errors import UserError, format_list
from segwright.data.smnet.dataset import GRIDS_FILE, SPLITS_FILE, FloorDataset
from segwright.data.smnet.ground_truth import read_label_map
from segwright.data.smnet.sequences import open_sequence
from segwright.evaluate.result import EvaluationResult
from segwright.evaluate.smnet.class_matching import match_classes
from segwright.evaluate.smnet.config import MapEvalConfig
from segwright.evaluate.smnet.floors import select_floors
from segwright.evaluate.smnet.metric import MapMetric
from segwright.evaluate.smnet.predictor import create_placeholder_names
from segwright.evaluate.smnet.writer import MapHeader, check_same_model, read_map_header, read_observed_mask
from segwright.models.smnet.decoding import Box

_MAX_UNREPORTED_SHIFT = 0.01  # cells


def find_map_directory(path: Path) -> Path | None:
    """Return `path/semmap` if it contains HDF5 files at any depth, or `path` if it does directly, or else None."""
    if _list_maps(path / "semmap"):
        return path / "semmap"
    return path if any(path.glob("[!.]*.h5")) else None


def evaluate_stored_maps(
    map_directory: Path,
    dataset: FloorDataset,
    split: str | None,
    config: MapEvalConfig,
    accelerator: Accelerator,
    output_directory: Path | None,
) -> EvaluationResult:
    """Score the files `<floor>.h5` in `map_directory`. The default split is "val" if it has such a floor, or "test"."""
    paths_by_floor = defaultdict(list)
    for path in _list_maps(map_directory):
        paths_by_floor[path.stem].append(path)

    def find_map(floor: str) -> Path | None:
        paths = paths_by_floor.get(floor, [])
        if len(paths) > 1:
            raise UserError(f"{paths[0]}: and {paths[1]} are both maps of the floor {floor}. Remove one.")
        return paths[0] if paths else None

    split = split or ("val" if any(map(find_map, dataset.list_floors("val"))) else "test")
    if not (dataset.root / SPLITS_FILE).exists():  # no list defines the split, so floors without a map are only named
        config = config.apply_overrides({"allow_missing": True})
    floors, protocol = select_floors(dataset, split, config, find_map, f"{map_directory}: has no map")
    paths = [paths_by_floor[floor][0] for floor in floors]
    check_same_model(paths)
    class_names = read_map_header(paths[0]).class_names
    if class_names in ((), create_placeholder_names(len(dataset.class_names))):
        class_names = tuple(dataset.class_names)
    class_match = match_classes(class_names, dataset.class_names, config.label_map, paths[0])

    protocol |= {"predictions": str(map_directory)} | class_match.protocol
    metric = MapMetric(
        dataset.class_names, floors, floors, protocol, map_directory, config, accelerator, output_directory
    )
    shifted_floors = []
    for index in range(accelerator.process_index, len(floors), accelerator.num_processes):
        path = paths[index]
        header = read_map_header(path)
        labels = class_match.lookup[read_label_map(path, ("semmap", "map_semantic"), len(class_names))]
        target, offset = _load_target(dataset, floors[index], path, header, labels.shape)
        if np.abs(offset - offset.round()).max() > _MAX_UNREPORTED_SHIFT:
            shifted_floors.append(floors[index])
        if config.masks:
            observed = read_observed_mask(config.masks / path.name, target.shape)
        else:
            observed = _copy_to_grid(read_observed_mask(path, labels.shape), offset, target.shape)
            if header.origin is not None and not observed.any():
                raise UserError(
                    f"{path}: has no observed cell on its floor's grid. Predict it with the dataset's data.* settings."
                )
        metric.add_map(index, target, _copy_to_grid(labels, offset, target.shape), observed)
    if shifted_floors := sorted(gather_object(shifted_floors)):
        metric.trailing_protocol["shifted_by_up_to_half_a_cell"] = format_list(shifted_floors, 50)
    metric.all_reduce(accelerator)
    return metric.compute()


def _list_maps(directory: Path) -> list[Path]:
    """`predict` repeats the subdirectories of its inputs, such as `val/`."""
    paths = sorted(directory.rglob("[!.]*.h5"))
    return [path for path in paths if not any(name.startswith(".") for name in path.relative_to(directory).parts)]


def _load_target(
    dataset: FloorDataset, floor: str, map_path: Path, header: MapHeader, map_shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the floor's (H, W) uint8 ground truth, and the fractional row and column in it of the map's first cell."""
    grid = None
    if floor in dataset.sequence_paths:
        sequence = open_sequence(dataset.sequence_paths[floor], dataset.config)
        grid, ground_truth = dataset.load_ground_truth(floor, sequence, header.cell_size, header.origin)
        target = ground_truth.labels.astype(np.uint8)
    else:
        target = dataset.read_stored_labels(floor)
        if header.origin is not None and floor in dataset.read_json(GRIDS_FILE):
            grid = dataset.read_stored_grid(floor, target.shape)
            if header.cell_size != (cell_size := dataset.read_stored_cell_size(floor)):
                raise UserError(
                    f"{map_path}: has cells of {header.cell_size} m, and its ground-truth map has {cell_size} m. "
                    f"Predict it with model.cell={cell_size}, or score it on the dataset with the labeled points."
                )
    if grid is not None and header.origin is not None:
        return target, grid.compute_offset(header.origin, header.cell_size)
    if map_shape != target.shape:
        cause = "it has no attribute origin" if header.origin is None else f"{GRIDS_FILE} has no entry for {floor}"
        raise UserError(
            f"{map_path}: has {map_shape} cells, and its ground-truth map has {target.shape}. They cannot be aligned, "
            f"since {cause}. `segwright evaluate --out` writes maps on the ground truth's grid."
        )
    return target, np.zeros(2)


def _copy_to_grid(values: np.ndarray, offset: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return an array of `shape` that has `values` from the row and column nearest to `offset`, and is 0 elsewhere."""
    top, left = map(round, offset.tolist())
    source = Box(0, 0, *values.shape).translate(top, left)
    overlap = source.intersect(Box(0, 0, *shape))
    result = np.zeros(shape, values.dtype)
    if min(overlap.shape) > 0:
        result[overlap.slices] = values[overlap.get_slices_within(source)]
    return result
