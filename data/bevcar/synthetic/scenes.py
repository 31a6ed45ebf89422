"""The split and the weather of each synthetic scene, which both file formats share."""

from typing import NamedTuple

from segwright.common.errors import UserError

DEFAULT_SCENE_COUNT = 120
MAX_SCENE_COUNT = 840  # limited by nuScenes' 700 official training scene names
KEYFRAME_COUNT = 3
VALIDATION_INTERVAL = 6
WEATHER_CYCLE = ("Day", "Rain", "Day", "Night")


class ScenePlan(NamedTuple):
    split: str
    weather: str


def plan_scenes(scene_count: int) -> list[ScenePlan]:
    """Return a plan for each scene. Every sixth one, starting with the first, is in the validation split."""
    if not 2 <= scene_count <= MAX_SCENE_COUNT:
        raise UserError(f"Cannot generate {scene_count} scenes. Choose between 2 and {MAX_SCENE_COUNT}.")
    scenes = []
    for index in range(scene_count):
        group_index, index_in_group = divmod(index, VALIDATION_INTERVAL)
        split = "val" if index_in_group == 0 else "train"
        weather_index = group_index if split == "val" else index + group_index
        scenes.append(ScenePlan(split, WEATHER_CYCLE[weather_index % len(WEATHER_CYCLE)]))
    return scenes
