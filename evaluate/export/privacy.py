"""Remove from the metadata of weights what describes the user's files."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from segwright.common.checkpoint import ModelMetadata
from segwright.data.splits.config import UNSTORED_SPLIT_SETTINGS

# Weights of release 0.1.0 store the names of samples in some of these.
_PRIVATE_DATA_SETTINGS = {"root", "val_root", "trained_on", *UNSTORED_SPLIT_SETTINGS}


def remove_private_settings(metadata: ModelMetadata) -> ModelMetadata:
    """Return `metadata` without the training record, sample names and local paths. Inference needs none of them."""
    model_config = _remove_local_paths(metadata.model_config)
    model_config.pop("rf_source", None)
    if isinstance(metadata.model_config.get("pretrained"), str):
        model_config["pretrained"] = False  # its default, true, would select another normalization of the images
    preprocessing = _remove_local_paths(metadata.preprocessing)
    preprocessing = {name: value for name, value in preprocessing.items() if name not in _PRIVATE_DATA_SETTINGS}
    return ModelMetadata(metadata.task, model_config, preprocessing, metadata.class_names, metadata.step)


def _remove_local_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Paths within a dataset, such as `annotations/trimaps`, describe its layout and are kept."""

    def is_local_path(value: object) -> bool:
        return isinstance(value, str) and (value.startswith(("/", "~")) or ".." in PurePath(value).parts)

    return {name: value for name, value in settings.items() if not is_local_path(value)}
