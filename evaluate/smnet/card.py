"""The model card of a Semantic MapNet."""

from typing import Any

from segwright.evaluate.export.task_card import TaskCard
from segwright.evaluate.predictor import LoadedModel

_EXAMPLE = """
color = np.random.randint(256, size=(480, 640, 3), dtype=np.uint8)  # RGB
depth = np.full((480, 640), 2.0)  # meters
pose = np.diag([1.0, -1, -1, 1])  # from the camera (x right, y down, z forward) to a world with y up
intrinsics = np.array([[585, 0, 320], [0, 585, 240], [0, 0, 1]])
result = predictor.predict(color, depth, pose, intrinsics)  # call it for each frame
print(result.labels.shape, result.observed.sum())  # the top-down map so far
"""
_CARD = TaskCard("Top-down semantic maps from posed RGB-D frames", ("semantic-segmentation", "rgb-d"), _EXAMPLE)


def create_card(loaded: LoadedModel[Any, Any]) -> TaskCard:
    """Return the card, with an example that runs on these weights."""
    if not loaded.model.accepts_frames:
        return _CARD.replace_example_with_note(
            "To map frames, load_predictor needs the frame encoder's file as model.encoder.weights."
        )
    return _CARD
