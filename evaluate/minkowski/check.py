"""`segwright check` for point clouds. Each file counts as one sample, also in 4D."""

from functools import partial
from pathlib import Path

import numpy as np
from accelerate import Accelerator
from PIL.Image import Image

from segwright.common.config import flatten_dict
from segwright.common.errors import wrap_read_errors
from segwright.common.logging import log
from segwright.data.minkowski.dataset import CropDataset, SceneDataset
from segwright.data.minkowski.infer import infer_dataset_info
from segwright.data.minkowski.point_dataset import create_training_dataset
from segwright.data.minkowski.preprocess import Preprocessor
from segwright.data.minkowski.splits import resolve_training_splits
from segwright.data.minkowski.voxelize import voxelize
from segwright.data.splits import SplitContext
from segwright.evaluate.check import DatasetCheck, SplitCheck
from segwright.evaluate.minkowski.config import InferenceConfig
from segwright.evaluate.minkowski.defaults import defaults_to_point_mlp, get_point_mlp_split_settings
from segwright.evaluate.minkowski.unlabeled_check import check_unlabeled_clouds
from segwright.evaluate.minkowski.visualize import draw_scene
from segwright.evaluate.tasks import Overrides
from segwright.models.minkowski.registry import MODELS
from segwright.models.spec import apply_overrides_with_architecture


def check_dataset(overrides: Overrides, _scratch_directory: Path, accelerator: Accelerator) -> DatasetCheck:
    """Return the training and validation splits as training would open them with the settings `overrides`."""
    # As in the recipe `finetune`
    defaults = InferenceConfig().apply_overrides(
        {"data.unit": "auto", "data.class_file": "auto", "data.fields": "auto"}
    )
    config = apply_overrides_with_architecture(defaults, overrides, MODELS)
    explicit_settings = flatten_dict(overrides)
    architecture: str = config.model.architecture
    if architecture == "point_mlp" or defaults_to_point_mlp(config.data, explicit_settings):
        split_settings = get_point_mlp_split_settings(config.data).items()
        config = config.apply_overrides(
            {name: value for name, value in split_settings if name not in explicit_settings}
        )
    if unlabeled_check := check_unlabeled_clouds(config.data):
        return unlabeled_check
    context = SplitContext(accelerator, is_checking=True)
    train_split, val_split = resolve_training_splits(config.data, config.model.is_4d, context)
    info = infer_dataset_info(config.data, train_split, val_split, accelerator)
    preprocessor = Preprocessor(config.data, info, config.model.is_4d)
    splits = {
        "train": _create_split_check(create_training_dataset(train_split, preprocessor)),
        "val": _create_split_check(SceneDataset(val_split, preprocessor, vote_count=1)),
    }
    summary = (
        f"Voxels of size {info.describe_voxel_size()}, with {info.describe_inputs()}. "
        f"Validation is on {val_split.description}."
    )
    return DatasetCheck(info.class_names, "points", splits, summary)


def _create_split_check(dataset: CropDataset | SceneDataset) -> SplitCheck:
    names = [file.as_posix() for file in dataset.split.files]
    return SplitCheck(names, partial(_read_file, dataset), partial(_draw_file, dataset))


def _read_file(dataset: CropDataset | SceneDataset, file_index: int) -> np.ndarray:
    """Return the point count of each class."""
    file = dataset.split.files[file_index]
    path = dataset.split.root / file
    with wrap_read_errors(path, "a point cloud"):
        frame = dataset.load_frame(file, with_labels=True)
        voxelize(frame.cloud.points, dataset.info.voxel_size)  # raises if an outlier makes the grid too large
    if not frame.finite_mask.all():
        log.warning(f"{path}: {(~frame.finite_mask).sum():,} points are not finite, and are ignored.")
    if dataset.info.uses_color and frame.cloud.colors is None and len(frame.subsample_indices):
        log.warning(f"{path}: has no colours, so the model sees it as grey.")
    return np.bincount(frame.cloud.labels + 1, minlength=len(dataset.info.class_names) + 1)[1:]


def _draw_file(dataset: CropDataset | SceneDataset, file_index: int) -> Image:
    """Return an image of the first sample that contains the file."""
    file = dataset.split.files[file_index]
    sample_index = next((index for index, window in enumerate(dataset.windows) if file in window), 0)
    sample = dataset.load_sample(sample_index, np.random.default_rng(file_index))
    return draw_scene(sample.inputs, {"truth": sample.labels}, dataset.preprocessor)
