"""The model card of a bird's-eye-view model."""

from typing import Any

from segwright.evaluate.export.task_card import TaskCard
from segwright.evaluate.predictor import LoadedModel

_EXAMPLE = """
camera = {
    "pose": {"translation": [1.7, 0, 1.5], "rotation": [0.5, -0.5, 0.5, -0.5]},  # to the vehicle; w, x, y, z
    "intrinsics": [1266, 1266, 800, 450],  # fx, fy, cx, cy
}
radar = {"pose": {"translation": [3.4, 0, 0.5], "rotation": [1, 0, 0, 0]}}
calibration = {"cameras": {"front": camera}, "radars": {"bumper": radar}}
image = np.random.randint(256, size=(900, 1600, 3), dtype=np.uint8)  # RGB
returns = np.array([[10.0, 2, 0, 5, 0, 0]])  # x, y, z, rcs, vx, vy
result = predictor.predict({"front": image}, calibration, radar={"bumper": returns})
print(predictor.class_names, result.masks.shape)  # one top-down mask per class
"""
_CARD = TaskCard(
    "Bird's-eye-view segmentation from cameras and radar",
    ("semantic-segmentation", "birds-eye-view", "autonomous-driving"),
    _EXAMPLE,
)


def create_card(loaded: LoadedModel[Any, Any]) -> TaskCard:
    """Return the card, with an example that runs on these weights."""
    if loaded.config.model.radar != "none" and loaded.config.model.radar_fields == "all":
        return _CARD.replace_example_with_note(
            "This model reads nuScenes radar files, which only the commands predict and evaluate take."
        )
    return _CARD
