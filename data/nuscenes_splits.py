"""The scenes of the official nuScenes splits, for the camera and radar data and for the lidar scans."""

from functools import cache
from pathlib import Path


@cache
def get_official_scenes(split: str, version: str = "trainval") -> tuple[str, ...]:
    """Return the scene names of `split`. For a condition's split such as `val_night`, return those of `val`."""
    if split.startswith("val_"):
        split = "val"
    if version == "mini" and not split.startswith("mini_"):
        split = f"mini_{split}"
    lines = Path(__file__).with_suffix(".tsv").read_text(encoding="utf-8").splitlines()
    ranges_by_split = dict(line.split("\t") for line in lines)
    scene_names: list[str] = []
    for number_range in ranges_by_split[split].split():
        bounds = number_range.split("-")
        scene_names.extend(f"scene-{number:04d}" for number in range(int(bounds[0]), int(bounds[-1]) + 1))
    return tuple(scene_names)
