"""Recorded outputs of the upstream code, and the checkpoints and inputs that they were recorded with."""

import gzip
import json
import os
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

BEVCAR_DIRECTORY = Path(__file__).parents[1] / "recorded" / "bevcar"


def get_external_test_file(name):
    """Return a path under SEGWRIGHT_TEST_FILES, or skip. Real data and its recordings may not be redistributed."""
    if "SEGWRIGHT_TEST_FILES" not in os.environ:
        pytest.skip("SEGWRIGHT_TEST_FILES is not set")
    return Path(os.environ["SEGWRIGHT_TEST_FILES"], name)


def load_recording(name):
    """Return the arrays of one of BEVCar's recordings."""
    return np.load(BEVCAR_DIRECTORY / f"{name}.npz")


def read_json(path):
    """Return the contents of a gzip-compressed JSON file."""
    return json.loads(gzip.decompress(path.read_bytes()))


def generate_state_dict(name, directory=BEVCAR_DIRECTORY):
    """Return the pseudo-random tensors that the manifest `name` describes. Each is seeded by its key."""
    state_dict = {}
    for key, entry in read_json(directory / f"{name}.manifest.json.gz").items():
        noise = np.random.RandomState(zlib.crc32(entry.get("same_as", key).encode())).random_sample(entry["shape"])
        values = entry["mean"] + entry["std"] * 12**0.5 * (noise - 0.5)
        state_dict[key] = torch.from_numpy(np.asarray(values).astype(entry["dtype"]))
    return state_dict


def write_upstream_checkpoint(name, directory):
    """Write a BEVCar checkpoint in the upstream format into `directory`, and return its path."""
    path = Path(directory, f"{name}_model-000050000.pth")
    torch.save({"model_state_dict": generate_state_dict(name), "optimizer_state_dict": {}}, path)
    return path


def create_model_inputs(recording, image_size=None):
    """Return BEVCar's keyword arguments. With `image_size`, the images and the intrinsics are for that size."""
    height, width = image_size or recording["image_size"]
    rng = np.random.RandomState(int(recording["image_seed"]))
    blocks = rng.random_sample((6, 3, height // 16, width // 16)).repeat(16, 2).repeat(16, 3)
    images = (0.75 * blocks + 0.25 * rng.random_sample((6, 3, height, width))).astype("float32")
    names = ("intrinsics", "ref_from_cam", "voxel_features", "voxel_coords", "voxel_count", "radar_grid")
    inputs = {"images": torch.from_numpy(images)[None], **{name: torch.from_numpy(recording[name]) for name in names}}
    scale = torch.tensor([width, height]) / torch.from_numpy(recording["image_size"]).flip(0)
    inputs["intrinsics"][..., :2, :] *= scale[:, None]
    return inputs


def load_targets(recording, task):
    """Return BEVCar's labels for the value `task` of `model.task`, and the validity mask."""
    names = {"both": ["target_map", "target_vehicle"], "map": ["target_map"], "object": ["target_vehicle"]}[task]
    labels = np.concatenate([recording[name] for name in names], 1)
    return torch.from_numpy(labels).bool(), torch.from_numpy(recording["target_valid"])[:, 0].bool()
