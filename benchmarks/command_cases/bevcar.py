"""BEVCar's cases, with each architecture at the demo's size."""

import shutil

import numpy as np

from command_cases.case import (
    Case,
    Input,
    create_command_case,
    create_dataset_cases,
    create_demo_data,
    create_export_case,
    create_weights,
)
from segwright import load_predictor, read_bag
from segwright.data.bevcar.rig.layout import find_scenes
from segwright.data.bevcar.rig.tables import POSE_COLUMNS
from segwright.data.bevcar.synthetic.scenes import KEYFRAME_COUNT
from support.bags import convert_scene

DRIVE_FRAME_COUNT = 3
ARCHITECTURE_SETTINGS = {
    "transformer": [],
    "simple_lift_fuse": [],
    "simple_bev": ["model.radar=grid", "model.multi_scale=false"],
}


def write_drive(path, size_factor):
    """Write a rig directory with one long scene, which repeats the frames of a generated one."""
    rig = FISHEYE_RIG.create_path()
    source_scene = min(rig.glob("train/*"))
    scene = path / "train/drive"
    scene.mkdir(parents=True)
    shutil.copy(rig / "calibration.yaml", path)
    pose_lines = [",".join(POSE_COLUMNS)]
    for index in range(DRIVE_FRAME_COUNT * size_factor):
        pose_lines.append(f"{index:06d},{2 * index},0,0,1,0,0,0")
        for source in source_scene.glob(f"*/{index % KEYFRAME_COUNT:06d}.*"):
            (scene / source.parent.name).mkdir(exist_ok=True)
            shutil.copy(source, scene / source.parent.name / f"{index:06d}{source.suffix}")
    (scene / "poses.csv").write_text("\n".join(pose_lines))


def create_bag(name, storage="MCAP"):
    def write_bag(path, size_factor):
        (scene,) = find_scenes(DRIVE.create_path(size_factor))
        convert_scene(scene, np.random.default_rng(0), jitter=0.01).write(path, storage)

    return Input(name, write_bag, DRIVE.small_size)


def predict_bag(weights, bag):
    predictor = load_predictor(weights)
    for _, arguments in read_bag(bag):
        predictor.predict(**arguments)


NUSCENES = create_demo_data("bevcar", "scenes", 6)
FISHEYE_RIG = create_demo_data("bevcar", "scenes", 3, "rig=fisheye", name="fisheye")
DRIVE = Input("drive", write_drive, f"{DRIVE_FRAME_COUNT} frames")
BAGS = {"MCAP": create_bag("mcap"), "SQLite": create_bag("sqlite", "SQLITE3"), "ROS 1": create_bag("drive.bag")}
WEIGHTS = {
    name: create_weights("bevcar", name, "demo", NUSCENES, f"model.architecture={name}", *settings)
    for name, settings in ARCHITECTURE_SETTINGS.items()
}


def iterate_cases():
    yield from create_dataset_cases("bevcar", NUSCENES, WEIGHTS["transformer"])
    yield create_command_case("`check`, a fisheye rig", "check", "bevcar", FISHEYE_RIG)
    yield create_command_case("`prepare`, nuScenes", "prepare", "bevcar", NUSCENES, "rig")
    for name, bag in BAGS.items():
        yield create_command_case(f"`prepare`, {name}", "prepare", "bevcar", bag, "rig")
    yield create_command_case(
        "`predict`, MCAP", "predict", "bevcar", WEIGHTS["transformer"], BAGS["MCAP"], "--out", "predicted"
    )
    for name, weights in WEIGHTS.items():
        yield create_command_case(f"`evaluate`, `{name}`", "evaluate", "bevcar", weights, NUSCENES, "--out", "scored")
        yield create_command_case(f"`predict`, `{name}`", "predict", "bevcar", weights, DRIVE, "--out", "predicted")
        yield Case(f"predictor, `{name}`", predict_bag, (weights, BAGS["MCAP"]))
        yield create_export_case(f"`{name}`", weights)


def iterate_startup_inputs():
    for name, weights in WEIGHTS.items():
        yield f"`{name}`", weights, DRIVE
