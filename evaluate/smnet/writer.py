"""Write and read predicted maps, in the upstream HDF5 format with a few additional datasets."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from segwright.common.errors import UserError
from segwright.common.fingerprint import compute_state_dict_checksum
from segwright.data.io.hdf5 import read_hdf5, write_hdf5
from segwright.data.smnet.dataset import SPLITS_FILE, UPSTREAM_CELL_SIZE
from segwright.evaluate.smnet.predictor import MapPrediction, MapPredictor
from segwright.models.smnet.decoding import CPU_TILE_SIZE

OUTPUT_SUBDIRECTORIES = ("semmap", "pictures")
_COMPRESSION = {"compression": "gzip", "compression_opts": 1}


def write_map(path: Path, predictor: MapPredictor, class_names: Sequence[str]) -> MapPrediction:
    """Decode the current map of `predictor`, write it to `path`, and return it.

    The logits are written tile by tile, so they are never all in memory.
    """
    shape = predictor.get_logits_shape()
    chunk_shape = (shape[0], min(CPU_TILE_SIZE, shape[1]), min(CPU_TILE_SIZE, shape[2]))
    with write_hdf5(path) as file:
        prediction = predictor.decode_into(
            file.create_dataset("scores", shape, "f4", chunks=chunk_shape, **_COMPRESSION)
        )
        datasets = {
            "semmap": prediction.labels,
            "observed_map": prediction.observed,
            "height_map": prediction.height_keys,
            "heights": prediction.heights,
            "colours": prediction.colours,
        }
        for name, values in datasets.items():
            file.create_dataset(name, data=values, **_COMPRESSION)
        file["classes"] = list(class_names)
        checksum = compute_state_dict_checksum(predictor.model.get_classifier().state_dict())
        file.attrs.update(origin=prediction.origin, cell=prediction.cell, model=checksum)
    return prediction


class MapHeader(NamedTuple):
    """What a predicted map stores besides its arrays. An upstream map has no origin and no class names."""

    cell_size: float  # meters
    origin: tuple[float, float] | None
    class_names: tuple[str, ...]


def read_map_header(path: Path) -> MapHeader:
    """Return the grid and the classes of a predicted map."""
    with read_hdf5(path, "a predicted map") as file:
        origin = None
        if "origin" in file.attrs:
            x, z = file.attrs["origin"]
            origin = (float(x), float(z))
        class_names = tuple(file["classes"].asstr()) if "classes" in file else ()
        return MapHeader(float(file.attrs.get("cell", UPSTREAM_CELL_SIZE)), origin, class_names)


def read_observed_mask(path: Path, expected_shape: tuple[int, ...]) -> np.ndarray:
    """Return the (H, W) boolean dataset `observed_map` of a map that has `expected_shape`."""
    with read_hdf5(path, "a mask of observed cells") as file:
        if "observed_map" not in file:
            raise UserError(f"{path}: has no observed_map. Name a directory of such masks with eval.masks.")
        if file["observed_map"].shape != expected_shape:
            raise ValueError(f"it has {file['observed_map'].shape} cells, and its map has {expected_shape}")
        return np.array(file["observed_map"], bool)


def check_same_model(paths: Sequence[Path]) -> None:
    """Raise `UserError` if the maps come from different weights, as in a directory that was written twice."""
    paths_by_checksum = {}
    for path in paths:
        with read_hdf5(path, "a predicted map") as file:
            paths_by_checksum[file.attrs.get("model")] = path
    if len(paths_by_checksum) > 1:
        first_path, second_path, *_ = paths_by_checksum.values()
        raise UserError(
            f"{first_path}: and {second_path.name} come from different weights. "
            "Write all maps again, or remove the outdated ones."
        )


def check_not_dataset_directory(output_directory: Path) -> None:
    """Raise `UserError` if predicted maps in `output_directory` could replace or pass for ground truth."""
    if any((output_directory / name).exists() for name in ("tours", SPLITS_FILE)):
        raise UserError(
            f"{output_directory}: is a dataset directory, where semmap/ holds the ground truth. Choose another --out."
        )
