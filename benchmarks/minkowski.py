"""Time Res16UNet34C with a stem of size 5, including the neighbor search, and optionally a peer.

    python benchmarks/minkowski.py [CASE ...] [--data CLOUD] [--peer "python benchmarks/minkowski_peers.py"]

`real` is the cloud of --data and `room` a sparse synthetic room, both with 2 cm voxels. `hall` is ten such rooms.
A `predictor` case minus its `forward` case is the time of preprocessing and postprocessing.
"""

from pathlib import Path

import numpy as np
import torch
from side_by_side import run_benchmark_cases

from segwright import load_predictor
from segwright.common.allocator import reuse_freed_memory
from segwright.data.minkowski.benchmarks import SCANNET
from segwright.data.minkowski.config import DatasetInfo
from segwright.data.minkowski.dataset import CropDataset, SceneDataset
from segwright.data.minkowski.preprocess import Preprocessor
from segwright.data.minkowski.readers import read_cloud
from segwright.data.minkowski.readers.ply import write_ply
from segwright.data.minkowski.splits import Split
from segwright.data.minkowski.synthetic import generate_room
from segwright.models import load
from segwright.models.losses import compute_cross_entropy
from support.clouds import write_checkpoint

CLOUD_FILE = Path("a.ply")
ROOM_SPACING = 6.4  # meters between the rooms of `hall`
PREPROCESSOR = Preprocessor(SCANNET, DatasetInfo.from_config(SCANNET), is_4d=False)
REPEAT_COUNTS = {
    "forward-real": 4,
    "forward-room": 4,
    "predictor-real": 4,
    "predictor-room": 4,
    "train-real": 4,
    "train-room": 4,
    "forward-hall": 2,
    "train-hall": 2,
    "augment-150k": 11,
    "train-150k": 2,
}


def write_case_files(case, directory, data_path):
    """Write the checkpoint and the cloud of `case` into `directory`."""
    write_checkpoint("res16unet34c", directory)
    if case.endswith("real"):
        cloud = read_cloud(Path(data_path), SCANNET, with_labels=False)
        arrays = (cloud.points, cloud.colors, np.ones(len(cloud.points)))
    elif case.endswith("150k"):
        arrays = [array[:150_000] for array in generate_room(np.random.default_rng(0), (2, 2), 3000)]
    else:
        points, colors, labels = generate_room(np.random.default_rng(0), (2, 2), 1000)
        room_count = 10 if case.endswith("hall") else 1
        points = np.concatenate([points + np.array([ROOM_SPACING * index, 0, 0]) for index in range(room_count)])
        arrays = (points, np.tile(colors, (room_count, 1)), np.tile(labels, room_count))
    write_ply(directory / CLOUD_FILE, *arrays)


def load_scene(directory):
    """Return the voxelized cloud in `directory`."""
    return SceneDataset(Split("", directory, [CLOUD_FILE]), PREPROCESSOR, vote_count=1).load_sample(0)


def create_workload(case, directory, _data_path):
    """Return the function to time for `case`."""
    reuse_freed_memory(torch.device("cpu"))  # as the commands do; the peers keep the default allocator settings
    weights = next(directory.glob("*.pth"))
    if case.startswith("augment"):
        rng = np.random.default_rng(0)
        dataset = CropDataset(Split("", directory, [CLOUD_FILE]), PREPROCESSOR)
        return lambda: dataset.collate([dataset.load_sample(0, rng)])
    if case.startswith("predictor"):
        predictor = load_predictor(weights, device="cpu")
        cloud = read_cloud(directory / CLOUD_FILE, SCANNET, with_labels=False)
        return lambda: predictor.predict(cloud.points, cloud.colors).labels
    return create_model_workload(case, load(weights), load_scene(directory))


def create_model_workload(case, model, scene):
    """Return a function that runs a forward pass without gradients, or else a forward and a backward pass."""
    if case.startswith("forward"):
        return torch.no_grad()(lambda: model(*scene.inputs))

    def run_training_pass():
        model.train().zero_grad()
        compute_cross_entropy(model(*scene.inputs), scene.labels.long()).backward()

    return run_training_pass


if __name__ == "__main__":
    run_benchmark_cases(__doc__, REPEAT_COUNTS, write_case_files, create_workload)
