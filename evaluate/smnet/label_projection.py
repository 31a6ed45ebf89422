"""Build top-down maps with the weights of an image model, in place of a Semantic MapNet."""

from dataclasses import replace
from typing import Any

import numpy as np

from segwright.common.checkpoint import ModelMetadata
from segwright.evaluate.predictor import Predictor
from segwright.evaluate.smnet.config import LabelProjectionConfig
from segwright.evaluate.smnet.predictor import MapPredictor
from segwright.evaluate.tasks import IMAGE_SETTINGS_PREFIX, Overrides
from segwright.models.smnet.label_projector import LabelProjector


def create_projecting_predictor(image_predictor: Predictor[Any, Any], overrides: Overrides) -> MapPredictor:
    """Return a predictor that projects the labels of `image_predictor`. See `ImageModelAdapter` for the arguments."""

    def label_image(image: np.ndarray) -> np.ndarray:
        labels: np.ndarray = image_predictor.predict(image).labels
        return labels

    source = image_predictor.loaded
    # `predict` compares the config with that of earlier outputs, so it must include the image model's settings.
    config = LabelProjectionConfig(image=source.config.flatten(exclude_resume_mutable=True))
    config = config.apply_overrides(overrides)
    class_names = tuple(image_predictor.class_names)
    assumed_settings = source.metadata.assumed_settings
    metadata = ModelMetadata(
        "smnet",
        config.model.model_dump(mode="json"),
        class_names=class_names,
        step=source.metadata.step,
        assumed_settings={IMAGE_SETTINGS_PREFIX + name: value for name, value in assumed_settings.items()},
    )
    projector = LabelProjector(config.model, source.model, label_image, len(class_names)).eval()
    return MapPredictor(replace(source, model=projector, config=config, metadata=metadata, overrides=overrides))
