"""Measure how many training samples one loader worker delivers for each second of its CPU time.

    python benchmarks/loading.py [TASK ...] [--nuscenes ROOT]

Each task uses its published recipe's sizes, augmentation and micro-batch, on files in the page cache. The time includes
collation and the copy to shared memory. BEVCar needs nuScenes, such as v1.0-mini; the other tasks generate their files.
"""

import argparse
import tempfile
from collections import Counter
from contextlib import closing
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import psutil
import torch
from accelerate import Accelerator
from esr import write_inputs
from imagenet_s import generate_mask
from PIL import Image

from segwright.common.loader import load_batches
from segwright.common.torch_internals import flatten_tree
from segwright.data.esr.dataset import SequenceDataset
from segwright.data.esr.windows import WindowedRecording
from segwright.data.imagenet_s.dataset import CropDataset as ImageCropDataset
from segwright.data.imagenet_s.dataset_info import infer_dataset_info
from segwright.data.imagenet_s.splits import resolve_training_splits
from segwright.data.io.hdf5 import append_rows
from segwright.data.minkowski.config import DatasetInfo
from segwright.data.minkowski.dataset import CropDataset as CloudCropDataset
from segwright.data.minkowski.preprocess import Preprocessor
from segwright.data.minkowski.readers.ply import write_ply
from segwright.data.minkowski.splits import Split
from segwright.data.minkowski.synthetic import generate_room
from segwright.data.smnet.crops import PreparedCropDataset
from segwright.evaluate.bevcar.datasets import open_split
from segwright.train.engine.sampler import get_sample_keys
from segwright.train.recipes import bevcar, esr, imagenet_s, minkowski, smnet
from support.masks import save_image

MIN_CPU_SECONDS = 3


def open_bevcar(nuscenes_root):
    config = bevcar.RECIPES["bevcar"].apply_overrides({"data.root": nuscenes_root})
    return config, open_split(config.data, "val", config.model)


def open_esr(directory):
    config = esr.RECIPES["esr"]
    write_inputs(None, directory, None)
    recording = WindowedRecording(directory / "events.h5", "events", config.data)
    return config, SequenceDataset([recording], config.data, config.model.step_layout, "")


def open_imagenet_s(directory):
    """The JPEG files have 500×375 pixels and about 110 kB."""
    rng = np.random.default_rng(0)
    for split in ("train-semi", "validation"):
        for index in range(16):
            image = Image.fromarray(rng.integers(256, size=(170, 230, 3), dtype=np.uint8)).resize((500, 375))
            save_image(image, directory / f"{split}/a/{index}.JPEG", quality=90)
            save_image(generate_mask(rng, 375, 500), directory / f"{split}-segmentation/a/{index}.png")
    config = imagenet_s.RECIPES["vit_small_sere"].apply_overrides({"data.root": directory, "data.subset": 919})
    splits = resolve_training_splits(config.data)
    return config, ImageCropDataset(
        splits[0], config.data, infer_dataset_info(config.data, splits, Accelerator(cpu=True))
    )


def open_minkowski(directory):
    """The room has 150,000 points."""
    config = minkowski.RECIPES["scannet"]
    arrays = generate_room(np.random.default_rng(0), (2, 2), 3000)
    write_ply(directory / "room.ply", *(array[:150_000] for array in arrays))
    preprocessor = Preprocessor(config.data, DatasetInfo.from_config(config.data), is_4d=False)
    return config, CloudCropDataset(Split("", directory, [Path("room.ply")]), preprocessor)


def open_smnet(directory):
    """The prepared sample has 20 frames, each of which updates 10,000 of 250×250 cells with 64 channels."""
    rng = np.random.default_rng(0)
    cells = np.concatenate([rng.permutation(250**2 // 2)[:10_000] for _ in range(20)])
    (directory / "crops").mkdir()
    with h5py.File(directory / "crops/floor.h5", "w") as file:
        file.update(starts=[0], spans=[[0, len(cells)]], corners=[[0, 0]])
        file["truth"] = rng.integers(13, size=(1, 250, 250), dtype=np.uint8)
        append_rows(file, "places", np.stack(np.divmod(cells, 250), 1).astype(np.int32))
        append_rows(file, "features", rng.standard_normal((len(cells), 64), np.float32).astype(np.float16))
    floors = SimpleNamespace(root=directory, class_names=[""] * 13, list_floors=lambda _: ["floor"])
    return smnet.RECIPES["smnet"], PreparedCropDataset(floors, "train", 64)


OPEN_FUNCTIONS = {
    "bevcar": open_bevcar,
    "smnet": open_smnet,
    "esr": open_esr,
    "imagenet_s": open_imagenet_s,
    "minkowski": open_minkowski,
}


def measure_loading(config, dataset):
    """Return the worker's samples per CPU second, and a sample's tensor bytes by dtype."""
    keys = (get_sample_keys(config.train, len(dataset.names), step, 0) for step in count())
    other_children = set(psutil.Process().children())
    with closing(load_batches(dataset, keys, 1, torch.device("cpu"))) as batches:
        indices, batch = next(batches)
        byte_counts = Counter()
        for tensor in filter(torch.is_tensor, flatten_tree(batch)):
            byte_counts[tensor.dtype] += tensor.nbytes / len(indices)
        (worker,) = set(psutil.Process().children()) - other_children
        start_seconds = sum(worker.cpu_times()[:2])
        sample_count = 0
        while (seconds := sum(worker.cpu_times()[:2]) - start_seconds) < MIN_CPU_SECONDS:
            sample_count += len(next(batches)[0])
    return sample_count / seconds, byte_counts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=", ".join(OPEN_FUNCTIONS))
    parser.add_argument("--nuscenes", type=Path, metavar="ROOT", help="without it, BEVCar is left out")
    options = parser.parse_args()
    available_tasks = [task for task in OPEN_FUNCTIONS if task != "bevcar" or options.nuscenes]
    if unknown_tasks := set(options.tasks) - set(available_tasks):
        parser.error(f"cannot measure {min(unknown_tasks)}: choose from {', '.join(available_tasks)}")
    print("| Task | Samples/s for each worker | Copied to the device, for each sample |\n| --- | --- | --- |")
    for task in options.tasks or available_tasks:
        with tempfile.TemporaryDirectory() as directory:
            root = options.nuscenes if task == "bevcar" else Path(directory)
            rate, byte_counts = measure_loading(*OPEN_FUNCTIONS[task](root))
        sizes = [
            f"{size / 1e6:.2f} MB {str(dtype).removeprefix('torch.')}" for dtype, size in byte_counts.most_common(3)
        ]
        print(f"| {task} | {rate:.3g} | {', '.join(sizes)} |", flush=True)


if __name__ == "__main__":
    main()
