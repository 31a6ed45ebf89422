"""A dataset directory in the upstream layout: its floors, splits, classes and ground truth."""

import json
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np

from segwright.common.config import flatten_dict, read_yaml
from segwright.common.errors import (
    UserError,
    collect_errors,
    format_list,
    format_suggestion,
    report_data_error,
    wrap_read_errors,
)
from segwright.data.io.class_list import CLASS_FILE_NAME
from segwright.data.listing import PREPARATION_RECORD
from segwright.data.smnet.classes import read_class_names
from segwright.data.smnet.config import FRAME_FORMAT_FIELDS, DataConfig
from segwright.data.smnet.ground_truth import (
    GroundTruthMap,
    MapGrid,
    rasterize_ground_truth,
    read_ground_truth,
    read_label_map,
)
from segwright.data.smnet.levels import get_level_range, select_level
from segwright.data.smnet.points import find_geometry_file, is_replica_level, read_geometry
from segwright.data.smnet.sequences import RgbdSequence, check_sequence_formats, is_sequence
from segwright.data.splits.names import SPLIT_NAMES, find_directory_split, get_canonical_name

SPLITS_FILE = "envs_splits.json"
GRIDS_FILE = "semmap_GT_info.json"
BOUNDING_BOXES_FILE = "houses_dim.json"
REPLICA_BOUNDING_BOXES_FILE = "houses_dim_replica.json"
PREPARE_CONFIG_FILE = "prepare.yaml"
PREPARED_FORMAT_VERSION = 1
UPSTREAM_SAMPLES_DIRECTORY = "training/smnet_training_data"
UPSTREAM_CELL_SIZE = 0.02  # meters


@dataclass(frozen=True)
class PreparationRecord:
    """The contents of `prepared.json`: how `segwright prepare` computed a dataset's features."""

    model_settings: dict[str, Any]
    data_settings: dict[str, Any]
    encoder_checksum: str
    feature_channels: int
    class_names: list[str]

    @classmethod
    def from_json(cls, contents: Mapping[str, Any]) -> "PreparationRecord":
        return cls(contents["model"], contents["data"], contents["encoder"], contents["channels"], contents["classes"])

    def to_json(self) -> dict[str, Any]:
        return {
            "task": "smnet",
            "format_version": PREPARED_FORMAT_VERSION,
            "model": self.model_settings,
            "data": self.data_settings,
            "encoder": self.encoder_checksum,
            "channels": self.feature_channels,
            "classes": self.class_names,
        }


class FloorDataset:
    """The floors under `config.root`, as raw sequences, as prepared features, or as the upstream code's files.

    Attributes:
        root: The absolute dataset directory.
        class_names: The classes, background first.
        config: The given settings. Frame format settings that are at their defaults come from `prepare.yaml`.
    """

    def __init__(self, config: DataConfig) -> None:
        if config.root is None:
            raise UserError("data.root is not set. Name the dataset directory with --data.")
        root = config.root.expanduser().absolute()
        # The upstream YAML files point to the subdirectory `training`.
        self.root = root.parent if (root / "smnet_training_data").is_dir() else root
        if not any((self.root / name).exists() for name in ("tours", "semmap", "training", PREPARATION_RECORD)):
            _raise_layout_error(root)
        self.class_names = read_class_names(self.root)
        self.config = apply_frame_format_defaults(config, self.root / PREPARE_CONFIG_FILE)
        self._selected_floors: Mapping[str, list[str]] = {}

    @cached_property
    def preparation(self) -> PreparationRecord | None:
        """The record of `segwright prepare`, or None if that command did not write this dataset."""
        contents = self.read_json(PREPARATION_RECORD)
        if not contents:
            return None
        if contents.get("format_version", 0) > PREPARED_FORMAT_VERSION:
            raise UserError(f"{self.root / PREPARATION_RECORD}: comes from a newer release. Upgrade segwright.")
        if not (self.root / SPLITS_FILE).exists():
            raise UserError(f"{self.root}: its preparation is not finished. Run the same `segwright prepare` again.")
        with wrap_read_errors(self.root / PREPARATION_RECORD, "the record of prepared data", KeyError):
            return PreparationRecord.from_json(contents)

    @cached_property
    def sequence_paths(self) -> dict[str, Path]:
        """For each floor, its entry of `tours/` or of a split's directory in it, such as `tours/val/`."""
        paths: dict[str, Path] = {}
        entries = sorted(self.root.glob("tours/[!.]*"))
        for directory in [path for path in entries if get_canonical_name(path.name) in SPLIT_NAMES]:
            if not is_sequence(directory):
                entries += sorted(directory.glob("[!.]*"))
        check_sequence_formats(entries)
        for path in filter(is_sequence, entries):
            floor = path.name if path.is_dir() else path.stem
            if floor in paths:
                raise UserError(f"{path}: is a second tour of the floor {floor}. Rename or remove one.")
            paths[floor] = path
        return paths

    @property
    def has_upstream_samples(self) -> bool:
        return (self.root / UPSTREAM_SAMPLES_DIRECTORY).is_dir()

    def read_json(self, file_name: str) -> dict[str, Any]:
        """Return the JSON object in `root / file_name`, or an empty dict if the file does not exist."""
        path = self.root / file_name
        with wrap_read_errors(path, "JSON"):
            contents = json.loads(path.read_bytes()) if path.exists() else {}
            if not isinstance(contents, dict):
                raise ValueError(f"expected an object, got {type(contents).__name__}")
        return contents

    def read_split_file(self) -> dict[str, list[str]]:
        """Return the sorted floors of each list in `envs_splits.json`, or else of each split's directory, if any."""
        path = self.root / SPLITS_FILE
        if not path.exists():
            return self._list_directory_splits()
        splits = {}
        with wrap_read_errors(path, "lists of floors", TypeError):
            for key, floors in self.read_json(SPLITS_FILE).items():
                if key.endswith("_envs"):
                    splits[key.removesuffix("_envs")] = sorted({str(floor) for floor in floors})
        if overlap := sorted(set(splits.get("train", ())).intersection(splits.get("test", ()))):
            report_data_error(f"{path}: lists {format_list(overlap)} under both train and test.")
        return splits

    def select_floors(self, floor_lists: Mapping[str, list[str]]) -> Self:
        """Return a copy whose splits have these floors, as the split logic has selected them."""
        dataset = copy(self)
        dataset._selected_floors = floor_lists
        return dataset

    def list_floors(self, split: str) -> list[str]:
        """Return the floors of `split`. Without a selection or `envs_splits.json`, "val" and "test" have all floors."""
        if split in self._selected_floors:
            return self._selected_floors[split]
        if split == "all":
            return self.list_labeled_floors()
        splits = self.read_split_file() or dict.fromkeys(("val", "test"), self.list_labeled_floors())
        name = split if split in splits else get_canonical_name(split)
        if name not in splits:
            raise UserError(f"{self.root}: has no split {split}. {format_suggestion(split, [*splits, 'all'])}")
        return splits[name]

    def list_labeled_floors(self) -> list[str]:
        """Return the sorted names of the floors that have ground truth."""
        floors = set(self.sequence_paths) | {path.stem for path in self.root.glob("semmap/[!.]*.h5")}
        return sorted(filter(self.has_ground_truth, floors))

    def has_ground_truth(self, floor: str) -> bool:
        """Return whether `floor` has a stored map, or both a sequence and labeled geometry."""
        if self.get_ground_truth_path(floor).exists():
            return True
        return floor in self.sequence_paths and find_geometry_file(self.root, floor) is not None

    def check_has_objects(self, floors: Sequence[str]) -> None:
        """Raise `UserError` if all labels of `floors` are background. Reading ends at the first object."""
        paths = []
        for floor in floors:
            geometry_path = find_geometry_file(self.root, floor)
            if self.get_ground_truth_path(floor).exists():
                paths.append(self.get_ground_truth_path(floor))
                labels = self.read_stored_labels(floor)
            elif geometry_path:
                paths.append(geometry_path)
                labels = read_geometry(geometry_path, floor, np.eye(4), self.class_names).labels
            else:
                continue
            if labels.any():
                return
        if paths:
            raise UserError(
                f"{format_list(paths, 2)}: every label is the background, and none is one of "
                f"{format_list(self.class_names[1:])}. Check the labels, and their names in {CLASS_FILE_NAME}."
            )

    def get_ground_truth_path(self, floor: str) -> Path:
        return self.root / "semmap" / f"{floor}.h5"

    def read_stored_labels(self, floor: str) -> np.ndarray:
        """Return the (H, W) uint8 labels in `semmap/<floor>.h5`."""
        return read_label_map(self.get_ground_truth_path(floor), ("map_semantic",), len(self.class_names))

    def read_stored_grid(self, floor: str, map_shape: tuple[int, ...]) -> MapGrid:
        """Return the floor's grid in `semmap_GT_info.json`, which must have the `map_shape` of its stored map."""
        with wrap_read_errors(self.root / GRIDS_FILE, "the floors' grids", KeyError, TypeError):
            grid = MapGrid.from_json(self.read_json(GRIDS_FILE)[floor])
            if grid.shape != map_shape:
                raise ValueError(f"it gives {floor} {grid.shape} cells, and the ground-truth map has {map_shape}")
        return grid

    def read_stored_cell_size(self, floor: str) -> float:
        """Return the edge length in meters of the cells in `semmap/<floor>.h5`."""
        cell_size: float = self.read_json(GRIDS_FILE).get(floor, {}).get("cell", UPSTREAM_CELL_SIZE)
        return cell_size

    def read_bounding_box(self, floor: str) -> dict[str, Any] | None:
        """Return the floor's entry in `houses_dim.json` or `houses_dim_replica.json`, if it has one."""
        entries = (self.read_json(name).get(floor) for name in (BOUNDING_BOXES_FILE, REPLICA_BOUNDING_BOXES_FILE))
        return next(filter(None, entries), None)

    def load_ground_truth(
        self, floor: str, sequence: RgbdSequence, cell_size: float, cell_center: tuple[float, float] | None = None
    ) -> tuple[MapGrid, GroundTruthMap]:
        """Return the floor's stored map if it has `cell_size`, or else rasterize the floor's labeled geometry.

        If the floor has geometry and `cell_center` (x, z) is given, the grid is moved to center a cell there.
        """
        map_path = self.get_ground_truth_path(floor)
        geometry_path = find_geometry_file(self.root, floor)
        stored_cell_size = self.read_stored_cell_size(floor)
        grid = None
        if geometry_path is None or (map_path.exists() and cell_size == stored_cell_size):
            if cell_size != stored_cell_size:
                raise UserError(
                    f"{map_path}: has cells of {stored_cell_size} m, and model.cell is {cell_size}. "
                    f"Set model.cell={stored_cell_size}, or add the floor's labeled points."
                )
            min_height = self.read_json(GRIDS_FILE).get(floor, {}).get("y_min_value", 0.0)
            ground_truth = read_ground_truth(map_path, len(self.class_names), min_height)
            grid = self.read_stored_grid(floor, ground_truth.labels.shape)
            if geometry_path is None or cell_center is None or grid.align_to(cell_center, cell_size) == grid:
                return grid, ground_truth

        geometry = read_geometry(geometry_path, floor, sequence.frame_format.world_to_upright, self.class_names)
        camera_positions = sequence.poses[:, :3, 3]
        with wrap_read_errors(
            self.root / BOUNDING_BOXES_FILE, "the floors' bounding boxes", KeyError, TypeError, IndexError
        ):
            box = self.read_bounding_box(floor)
            if is_replica_level(geometry_path, floor):
                geometry = select_level(geometry, *get_level_range(box, camera_positions[:, 1]))
            if grid is None and box:
                grid = MapGrid.from_bounding_box(box["center"], box["sizes"], cell_size)
            elif grid is None:
                positions = np.concatenate([geometry.coordinates.reshape(-1, 3), camera_positions])
                center = (positions.max(0) + positions.min(0)) / 2
                grid = MapGrid.from_bounding_box(center.tolist(), np.ptp(positions, 0).tolist(), cell_size)
        if cell_center is not None:
            grid = grid.align_to(cell_center, cell_size)
        return grid, rasterize_ground_truth(geometry, grid, cell_size, geometry_path)

    def _list_directory_splits(self) -> dict[str, list[str]]:
        """Return the labeled floors of each split. Those outside the splits' directories are training floors."""
        splits: dict[str, list[str]] = {}
        for floor, path in sorted(self.sequence_paths.items()):
            if self.has_ground_truth(floor):
                split = find_directory_split(path.relative_to(self.root).as_posix()) or "train"
                splits.setdefault(split, []).append(floor)
        return {} if splits.keys() <= {"train"} else splits


def find_prepare_config(sequence_path: Path) -> Path | None:
    """Return the `prepare.yaml` of the dataset that has `sequence_path` in `tours/` or in a split's directory there."""
    directories = sequence_path.absolute().parents[:2]
    paths = (directory.parent / PREPARE_CONFIG_FILE for directory in directories if directory.name == "tours")
    return next(filter(Path.exists, paths), None)


def apply_frame_format_defaults(config: DataConfig, path: Path) -> DataConfig:
    """Return `config` with the frame format settings of the YAML file `path`, which hold for every command."""
    if not path.exists():
        return config
    file_values = flatten_dict(read_yaml(path))
    default_values = DataConfig().model_dump()
    configured_values = config.model_dump()
    overrides = {}
    for name in FRAME_FORMAT_FIELDS:
        if f"data.{name}" in file_values and configured_values[name] == default_values[name]:
            overrides[name] = file_values[f"data.{name}"]
    return config.apply_overrides(overrides, path)


def _raise_layout_error(root: Path) -> NoReturn:
    """Say what `root` is instead of a dataset directory."""
    with collect_errors(None):
        check_sequence_formats(sorted(root.glob("[!.]*")) if root.is_dir() else [root])
    if root.exists() and is_sequence(root):
        raise UserError(
            f"{root}: is one sequence without labels, which `segwright predict smnet` reads. A dataset has its "
            "sequences in tours/, beside their labels. See docs/smnet.md for the layout."
        )
    raise UserError(f"{root}: has neither tours/ nor semmap/ nor training/. See docs/smnet.md for the layout.")
