"""`segwright check` for point clouds without labels, which can only be inputs of `predict`."""

from functools import partial
from pathlib import Path

import numpy as np
from PIL.Image import Image

from segwright.common.errors import UserError, format_list, wrap_read_errors
from segwright.common.logging import log
from segwright.data.minkowski.cloud import ChunkedCloud
from segwright.data.minkowski.config import DataConfig, DatasetInfo
from segwright.data.minkowski.layouts import find_label_file
from segwright.data.minkowski.listing import list_cloud_files
from segwright.data.minkowski.preprocess import Preprocessor, Scene
from segwright.data.minkowski.readers import read_cloud, read_table, select_label_field
from segwright.data.minkowski.spacing import estimate_voxel_size
from segwright.evaluate.check import DatasetCheck, SplitCheck
from segwright.evaluate.minkowski.visualize import draw_scene

# Fields whose integers are not labels
_SENSOR_FIELDS = {
    *("x", "y", "z", "nx", "ny", "nz", "red", "green", "blue", "alpha", "r", "g", "b", "rgb", "rgba"),
    *("intensity", "ring", "scan", "rowindex", "columnindex"),
}


def check_unlabeled_clouds(config: DataConfig) -> DatasetCheck | None:
    """Return the check of a file or a flat directory in which no field can hold labels, and otherwise None."""
    if config.root is None or config.label_field or config.classes:
        return None
    root = config.root.expanduser().absolute()
    if root.is_dir() and any(path.is_dir() for path in root.iterdir()):
        return None
    paths = [root / file for file in list_cloud_files(root)] if root.is_dir() else [root]
    if not paths or any(_may_have_labels(path, config) for path in paths):
        return None
    log.warning(f"{format_list(paths, 3)}: no labels, so usable by `predict`, but not for training or `evaluate`.")
    split = SplitCheck(
        [path.name for path in paths], partial(_read_file, paths, config), partial(_draw_file, paths, config)
    )
    return DatasetCheck([], "points", {"unlabelled": split})


def _may_have_labels(path: Path, config: DataConfig) -> bool:
    try:
        columns = read_table(path, config).columns
    except UserError:  # the check of labeled data reports it
        return True
    label_field = select_label_field(columns, config)
    if find_label_file(path) or (label_field in columns and not np.isin(columns[label_field], config.ignore).all()):
        return True
    skipped_names = {*_SENSOR_FIELDS, label_field}
    other_columns = [np.asarray(values) for name, values in columns.items() if name not in skipped_names]
    return any(values.dtype.kind != "f" or (np.nan_to_num(values) % 1 == 0).all() for values in other_columns)


def _load_scene(path: Path, config: DataConfig) -> tuple[Scene, Preprocessor]:
    cloud = read_cloud(path, config, with_labels=False)
    voxel_size = config.voxel or estimate_voxel_size(ChunkedCloud.from_cloud(cloud), config.up_axis)
    info = DatasetInfo({}, ("ones",), voxel_size or 1, unit=config.explicit_unit or config.input_unit)
    preprocessor = Preprocessor(config, info, is_4d=False)
    with wrap_read_errors(path, "a point cloud"):
        preprocessor.check_cloud(cloud, path)
        frame = preprocessor.create_frame(preprocessor.convert_units(cloud))
        return preprocessor.create_scene([frame], vote_count=1), preprocessor


def _read_file(paths: list[Path], config: DataConfig, index: int) -> np.ndarray:
    _load_scene(paths[index], config)
    return np.zeros(0, np.int64)


def _draw_file(paths: list[Path], config: DataConfig, index: int) -> Image:
    scene, preprocessor = _load_scene(paths[index], config)
    return draw_scene(scene.inputs, {"truth": scene.labels}, preprocessor)
