"""Time Point Transformer V3 in the form of the published ScanNet file, including its indices, and optionally a peer.

    python benchmarks/ptv3.py [CASE ...] [--data CLOUD] [--peer "python benchmarks/ptv3_peer.py POINTCEPT fused"]

`real` is the cloud of --data and `room` a sparse synthetic room, both with 2.5 cm voxels.
"""

from pathlib import Path

import numpy as np
import torch
from side_by_side import run_benchmark_cases

from segwright.common.allocator import reuse_freed_memory
from segwright.data.minkowski.benchmarks import SCANNET
from segwright.data.minkowski.readers import read_cloud
from segwright.data.minkowski.synthetic import generate_room
from segwright.models import load
from segwright.models.losses import compute_cross_entropy
from support.pointcept import write_model_file

VOXEL_SIZE = 0.025
REPEAT_COUNTS = {"forward-real": 4, "forward-room": 4, "train-real": 2}


def write_case_files(case, directory, data_path):
    """Write the checkpoint and the model inputs of `case` into `directory`."""
    write_model_file("ptv3_scannet", directory / "weights.pth")
    if case.endswith("real"):
        points = read_cloud(Path(data_path), SCANNET, with_labels=False).points
    else:
        points, _, _ = generate_room(np.random.default_rng(0), (2, 2), 1000)
    cells = torch.from_numpy(np.floor(points / VOXEL_SIZE)).int().unique(dim=0)
    coords = torch.nn.functional.pad(cells - cells.amin(0), (1, 0))
    feats = torch.rand(len(coords), 6, generator=torch.Generator().manual_seed(0)) * 2 - 1
    torch.save((coords, feats), directory / "inputs.pt")


def create_workload(case, directory, _data_path):
    """Return the function to time for `case`."""
    reuse_freed_memory(torch.device("cpu"))  # as the commands do; the peer keeps the default allocator settings
    model = load(directory / "weights.pth", release="v1.5.1", patch_size=1024)
    coords, feats = torch.load(directory / "inputs.pt")
    if case.startswith("forward"):
        return torch.no_grad()(lambda: model(coords, feats))
    labels = torch.randint(model.num_classes, (len(coords),))

    def run_training_pass():
        model.train().zero_grad()
        compute_cross_entropy(model(coords, feats), labels).backward()

    return run_training_pass


if __name__ == "__main__":
    run_benchmark_cases(__doc__, REPEAT_COUNTS, write_case_files, create_workload)
