"""The model card of an image model."""

from typing import Any

from segwright.evaluate.export.task_card import TaskCard
from segwright.evaluate.predictor import LoadedModel

_EXAMPLE = """
image = np.random.randint(256, size=(240, 320, 3), dtype=np.uint8)  # RGB; or a file's path, or a Pillow image
result = predictor.predict(image)
print(predictor.class_names[result.labels[0, 0]])  # labels has a class index for each pixel
"""


def create_card(_loaded: LoadedModel[Any, Any]) -> TaskCard:
    """Return the card, with an example that runs on these weights."""
    return TaskCard("Semantic segmentation of images", ("semantic-segmentation",), _EXAMPLE, "image-segmentation")
