"""Semantic MapNet's cases: the demo's model, and the projection of the image demo's labels."""

import numpy as np
from PIL import Image

from command_cases import imagenet_s
from command_cases.case import (
    Case,
    Input,
    create_command_case,
    create_dataset_cases,
    create_demo_data,
    create_export_case,
    create_weights,
    run_command,
)
from segwright import load_predictor
from support.rooms import INTRINSICS, render_frames, write_frames

FRAMES_PER_ROOM = 24
ROOM_SPACING = 8  # meters


def create_tour(layout):
    def write_tour(path, size_factor):
        """Write a row of `size_factor` rooms, so that the map grows with the tour."""
        frames = []
        for room_index in range(size_factor):
            for color, depth, pose in render_frames(FRAMES_PER_ROOM, seed=room_index)[1]:
                pose[0, 3] += ROOM_SPACING * room_index
                frames.append((color, depth, pose))
        write_frames(path, frames, layout)

    return Input(f"tour-{layout}", write_tour, f"{FRAMES_PER_ROOM} frames")


def write_maps(path, size_factor):
    run_command("predict", "smnet", WEIGHTS.create_path(), ROOMS.create_path(size_factor), "--out", path)


def predict_frames(weights, tour, method_name):
    predictor = load_predictor(weights, task="smnet")
    for color_path in sorted(tour.glob("*.color.png")):
        name = color_path.name.partition(".")[0]
        color = np.asarray(Image.open(color_path))
        depth = np.asarray(Image.open(tour / f"{name}.depth.png"))
        getattr(predictor, method_name)(color, depth, np.loadtxt(tour / f"{name}.pose.txt"), INTRINSICS)
    predictor.get_map()


ROOMS = create_demo_data("smnet", "rooms", 6)
WEIGHTS = create_weights("smnet", "smnet", "demo", ROOMS)
TOUR = create_tour("7scenes")


def iterate_cases():
    yield from create_dataset_cases("smnet", ROOMS, WEIGHTS)
    yield create_command_case("`prepare`", "prepare", "smnet", ROOMS, "prepared")
    yield create_command_case("`evaluate`, `smnet`", "evaluate", "smnet", WEIGHTS, ROOMS, "--out", "scored")
    maps = Input("maps", write_maps, ROOMS.small_size)
    yield create_command_case("`evaluate`, saved maps", "evaluate", "smnet", maps, ROOMS, "--out", "scored")
    for name, data in {"Habitat": ROOMS, "ScanNet": create_tour("scannet"), "TUM": create_tour("tum")}.items():
        yield create_command_case(f"`predict`, `smnet`, {name}", "predict", "smnet", WEIGHTS, data, "--out", "maps")
    for name, weights in {"`smnet`": WEIGHTS, "an image model": imagenet_s.WEIGHTS["linear head"]}.items():
        yield create_command_case(f"`predict`, {name}", "predict", "smnet", weights, TOUR, "--out", "maps")
        for method_name in ("predict", "add_frame"):
            yield Case(f"predictor's `{method_name}`, {name}", predict_frames, (weights, TOUR, method_name))
    yield create_export_case("`smnet`", WEIGHTS)


def iterate_startup_inputs():
    tour = Input("short-tour", lambda path, _: write_frames(path, render_frames(4)[1]), "4 frames")
    yield "`smnet`", WEIGHTS, tour
    yield "an image model", imagenet_s.WEIGHTS["linear head"], tour
