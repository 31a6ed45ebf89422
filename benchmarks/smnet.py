"""Time Semantic MapNet at its published size, next to a peer implementation if one is given.

    python benchmarks/smnet.py [CASE ...] --data AUTHORS_DATA [--peer COMMAND]

The data is a directory in the upstream layout. Its features are replaced by random ones of 64×240×320.
`train` is one step on one sample, including reading it; `train-prepared` starts from a sample in memory.
`floor` maps a test floor from stored features; `floor-median` repeats that tour at 12 positions on a 1015×1491 map.
`predictor` maps 640×480 frames with `predict`; `predictor-network` makes the same calls on the plain model.
"""

import json
import shutil
from itertools import cycle

import h5py
import numpy as np
import torch
from scipy import ndimage
from side_by_side import run_benchmark_cases

from segwright import load_predictor
from segwright.common.allocator import reuse_freed_memory
from segwright.data.smnet.config import DataConfig
from segwright.data.smnet.crops import open_crop_dataset
from segwright.data.smnet.dataset import FloorDataset
from segwright.data.smnet.sequences import compute_habitat_intrinsics
from segwright.evaluate.smnet.config import MapEvalConfig
from segwright.evaluate.smnet.floors import FullFloorDataset
from segwright.metrics.boundary import count_boundary_matches
from segwright.models.losses import compute_cross_entropy
from segwright.train.engine.optim import create_optimizer
from segwright.train.recipes.smnet import RECIPES
from support.rooms import render_frames, write_upstream_checkpoint

REPEAT_COUNTS = {
    "train": 3,
    "train-prepared": 3,
    "floor": 3,
    "floor-median": 2,
    "boundary": 3,
    "rednet": 4,
    "predictor": 4,
    "predictor-network": 4,
}
REDNET_CASES = ("rednet", "predictor", "predictor-network")
MEDIAN_MAP_SHAPE = (1015, 1491)
MEDIAN_TOUR_REPEAT_COUNT = 12
FRAME_SIZE = (480, 640)


def write_case_files(case, directory, data_root):
    rng = np.random.default_rng(0)
    write_upstream_checkpoint("smnet", directory)
    if case in REDNET_CASES:
        write_upstream_checkpoint("rednet", directory)
        return
    if case == "boundary":
        write_label_maps(directory / "maps.npy", rng)
        return
    root = shutil.copytree(data_root, directory / "data", copy_function=shutil.copyfile)
    if case == "floor-median":
        repeat_tour_on_median_map(root)
    for path in root.glob("training/smnet_training_data/*" if case.startswith("train") else "test_data/features/*"):
        with h5py.File(path) as file:
            frame_count = len(file["features_lastlayer"])
        if case == "floor-median":
            frame_count *= MEDIAN_TOUR_REPEAT_COUNT
        with h5py.File(path, "w") as file:
            file["features_lastlayer"] = rng.random((frame_count, 64, 240, 320), np.float32)


def write_label_maps(path, rng):
    """Write a ground truth of sparse square objects, and a prediction that is shifted by a few cells."""
    height, width = MEDIAN_MAP_SHAPE
    labels = ndimage.zoom(rng.integers(1, 13, (35, 51)) * (rng.random((35, 51)) < 0.08), 30, order=0)
    np.save(path, np.uint8([labels[:height, :width], labels[2 : height + 2, 4 : width + 4]]))


def repeat_tour_on_median_map(root):
    (path,) = root.glob("test_data/projections/*")
    with h5py.File(path) as file:
        frame_count = len(file["heights"])
        datasets = {name: np.concatenate([file[name][()]] * MEDIAN_TOUR_REPEAT_COUNT) for name in file}
    offsets = np.uint16([(350 * column, 310 * row) for row, column in np.ndindex(3, 4)])
    datasets["proj_world_to_map"] += offsets.repeat(frame_count, 0)[:, None, None]
    with h5py.File(path, "w") as file:
        file.update(datasets)
    with h5py.File(root / "semmap" / path.name, "w") as file:
        file["map_semantic"] = np.zeros(MEDIAN_MAP_SHAPE, np.int32)
    grids = {path.stem: {"dim": [MEDIAN_MAP_SHAPE[1], 0, MEDIAN_MAP_SHAPE[0]], "map_world_shift": [0, 0, 0]}}
    (root / "semmap_GT_info.json").write_text(json.dumps(grids))


def create_workload(case, directory, _data_root):
    """Return the function to time."""
    if not case.startswith("predictor"):
        reuse_freed_memory(torch.device("cpu"))  # as the commands do; applications and the peer keep the default
    if case == "boundary":
        target, prediction = np.load(directory / "maps.npy")
        return lambda: count_boundary_matches(target, prediction, np.ones(MEDIAN_MAP_SHAPE, bool), 13)
    model_settings = {"encoder.weights": next(directory.glob("rednet*"))} if case in REDNET_CASES else {}
    predictor = load_predictor(next(directory.glob("smnet*")), device="cpu", model=model_settings)
    if case == "rednet":
        images = torch.rand(1, *FRAME_SIZE, 3).permute(0, 3, 1, 2)
        depth = 5 * torch.rand(1, 1, *FRAME_SIZE)
        return lambda: predictor.model.encoder.network(images, depth)
    if case.startswith("predictor"):
        return create_frame_workload(predictor, use_predictor=case == "predictor")
    dataset = FloorDataset(DataConfig(root=directory / "data"))
    if case.startswith("floor"):
        return create_floor_workload(predictor, dataset)
    return create_training_workload(predictor.model, dataset, include_reading=case == "train")


def create_frame_workload(predictor, *, use_predictor):
    intrinsics = compute_habitat_intrinsics(*FRAME_SIZE)
    _, frames = render_frames(REPEAT_COUNTS["predictor"], image_size=FRAME_SIZE, intrinsics=intrinsics)
    frame_iterator = cycle(frames)

    def map_frame():
        if use_predictor:
            predictor.predict(*next(frame_iterator), intrinsics)
        else:
            predictor.model.add_frame(*next(frame_iterator), intrinsics)
            predictor.model.decode_labels()

    return map_frame


def create_floor_workload(predictor, dataset):
    model = predictor.model
    floors = FullFloorDataset(dataset, "test", model.config, model.in_channels, MapEvalConfig(), predictor.device)

    def map_floor():
        for update, _ in floors.iterate_passes([0], floors.names[:1]):
            predictor.predict_batch(update)
        predictor.get_map()

    return map_floor


def create_training_workload(model, dataset, *, include_reading):
    crops = open_crop_dataset(dataset, "train", "lastlayer", ego_downsample=False)
    optimizer = create_optimizer(model.train(), RECIPES["smnet"].optimizer)
    cached_sample = crops.load_sample(0, None)

    def run_step():
        batch = crops.collate([crops.load_sample(0, None) if include_reading else cached_sample])
        optimizer.zero_grad()
        compute_cross_entropy(*batch.select_observed(model(*batch.model_inputs))).backward()
        optimizer.step()

    return run_step


if __name__ == "__main__":
    run_benchmark_cases(__doc__, REPEAT_COUNTS, write_case_files, create_workload)
