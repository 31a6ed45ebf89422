"""Write `archives/<task>.tar.xz` with the code of commit 7ce366d. See README.md in this directory.

This script imports that commit's internal modules, and is not updated when they are renamed.
"""

import json
import os
import runpy
import shutil
import socket
import sys
import tarfile
import zipfile
from multiprocessing import get_context
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

from segwright.common.weights import read_weights, save_weights
from segwright.data.esr import demo as esr_demo
from segwright.data.imagenet_s import demo as imagenet_s_demo
from segwright.data.minkowski import demo as minkowski_demo
from segwright.data.smnet import demo as smnet_demo
from segwright.train.plumbing.run import Run

ARCHIVE_DIRECTORY = Path(__file__).absolute().parent / "archives"
# Absolute paths are stored in config.yaml and train.log, so the working directory has a fixed, neutral name.
WORKING_DIRECTORY = Path("/tmp/segwright")
STOP_STEP = 3
RUN_SETTINGS = "train.steps=8 train.log_every=1 train.eval_every=0 train.init=weights.safetensors"
COMMON_SETTINGS = "train.batch_size=2 train.micro_batch=1 train.workers=0"

# Arguments for each task: `train` for every run, `run` for the stored run only, and the others for those commands.
ARGUMENTS = {
    "bevcar": {
        "train": "model.resnet_width=8 model.width=16 model.heads=2 model.feed_forward_width=8 model.grid.cells=32 "
        "model.voxel_rows=64 data.image_size=32,64 data.random_crop=true optimizer.lr=0.01",
        # oneDNN crashes in the weight gradient of a strided 1×1 convolution with fewer channels than SIMD lanes.
        "run": "train.freeze=encoder,unet.down,compress_volume",
        "evaluate_prepared": "--split val",
        "predict": "data split=val",
    },
    "esr": {
        "train": "model.basech=2 data.augment.crop=24 data.most_windows=8 data.val_share=0.4",
        "evaluate": "eval.scores=l1,mse,psnr,ssim data.most_windows=6 eval.pictures=false",
        "evaluate_prepared": "--split all",
        "predict": "data/recording0.npz output.rounding=nearest",
    },
    "imagenet_s": {
        "train": "data.short_side=48 data.crop_size=48 data.val_share=0.25 data.jitter=0.2 train.micro_batch=4 "
        "train.batch_size=8 model.output_stride=8",
        # The frozen stages hold most parameters. They have no optimizer state, and their copies compress away.
        "run": "train.freeze=backbone.layer3,backbone.layer4",
        "predict": "data/images/000000.JPEG data/images/000001.JPEG",
    },
    "minkowski": {
        "train": "model.width=0.0625 data.voxel=0.2 data.val_share=0.4",
        "evaluate_prepared": "--split val",
        "predict": "data/room0.ply",
    },
    "smnet": {
        "train": "model.memory_size=4 model.cell=0.16 data.crop=24 data.samples=2 data.val_share=0.4",
        "run": "optimizer.name=sgd optimizer.lr=0.02",
        "prepare": "model.cell=0.16 data.crop=24 data.samples=2 data.val_share=0.4",
        "predict": "data/tours/room000_0.h5",
    },
}


def run_module(module, arguments, stop_step=None):
    """Run `python -m module arguments` in a forked process. A training run stops after `stop_step`."""

    def run_in_child():
        update = Run.update

        def update_and_request_stop(run, **options):
            if run.progress.step + 1 == stop_step:
                run.ranks.stop_reason = "the stop file"
            update(run, **options)

        Run.update = update_and_request_stop
        socket.gethostname = lambda: "localhost"  # stored in .lock and in TensorBoard's file names
        sys.argv = [module, *arguments.split()]
        sys.orig_argv = ["python", "-m", *sys.argv]
        runpy.run_module(module, run_name="__main__")

    process = get_context("fork").Process(target=run_in_child)
    process.start()
    process.join()
    if process.exitcode:
        raise RuntimeError(f"{module} {arguments}: exit status {process.exitcode}")


def write_bevcar_data():
    run_module("segwright", "demo-data bevcar data scenes=3")
    return "data"


def write_esr_data():
    esr_demo.SENSOR = (32, 48)
    esr_demo.FRAMES = 12
    esr_demo.write_demo_data(Path("generated"), scenes=5)
    Path("data").mkdir()
    for index, path in enumerate(sorted(Path("generated").glob("*.h5"))):
        with h5py.File(path) as file:
            columns = {name: file[f"ori_events/{name}s"][:4000] for name in "xytp"}
        np.savez(f"data/recording{index}.npz", width=48, height=32, **columns)
    return "data"


def write_imagenet_s_data():
    imagenet_s_demo.write_demo_data(Path("generated"), images=16)
    for pattern, directory in {"*.JPEG": "data/images", "*.png": "data/masks"}.items():
        Path(directory).mkdir(parents=True)
        for path in Path("generated").rglob(pattern):
            shutil.copy(path, directory)
    shutil.copy("generated/classes.txt", "data")

    wordnet_id = "n01443537"
    samples = {"train-semi": (f"train/{wordnet_id}", f"{wordnet_id}_1"), "validation": ("val", "ILSVRC2012_val_1")}
    Path("download").mkdir()
    with zipfile.ZipFile("download/ImageNetS50.zip", "w") as archive:
        for index, (split, (directory, stem)) in enumerate(samples.items()):
            Path("download", directory).mkdir(parents=True)
            shutil.copy(f"data/images/{index:06d}.JPEG", f"download/{directory}/{stem}.JPEG")
            Image.open(f"data/masks/{index:06d}.png").save("mask.png")
            archive.write("mask.png", f"ImageNetS50/{split}-segmentation/{wordnet_id}/{stem}.png")
    return "download"


def write_minkowski_data():
    generator = np.random.default_rng(0)
    Path("data").mkdir()
    for index in range(5):
        minkowski_demo.write_ply(Path(f"data/room{index}.ply"), *minkowski_demo.random_room(generator, density=25))
    for index, scene in enumerate(("scene0000_00", "scene0011_00")):
        Path("download/scans", scene).mkdir(parents=True)
        for suffix in (".ply", ".labels.ply"):
            shutil.copy(f"data/room{index}.ply", f"download/scans/{scene}/{scene}_vh_clean_2{suffix}")
    return "download"


def write_smnet_data():
    smnet_demo.SIZE = (24, 32)
    smnet_demo.FRAMES = 6
    smnet_demo.write_demo_data(Path("data"), rooms=5)
    Path("data/envs_splits.json").unlink()
    for path in Path("data/object_point_clouds").iterdir():
        with h5py.File(path) as file:
            datasets = {name: dataset[::11] for name, dataset in file.items()}
        with h5py.File(path, "w") as file:
            file.update(datasets)
    return "data"


# Each writes `data/` and returns the source directory for `segwright prepare`.
DATA_WRITERS = {
    "bevcar": write_bevcar_data,
    "esr": write_esr_data,
    "imagenet_s": write_imagenet_s_data,
    "minkowski": write_minkowski_data,
    "smnet": write_smnet_data,
}


def write_rounded_weights(source, target):
    """Round float32 tensors to bfloat16 precision but keep their dtype, which halves their compressed size."""
    weights = read_weights(source)
    for name, tensor in weights.tensors.items():
        if tensor.is_floating_point():
            weights.tensors[name] = tensor.bfloat16().to(tensor.dtype)
    weights.path = target
    save_weights(weights)


def remove_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def write_archive(task):
    arguments = dict.fromkeys(("run", "evaluate", "evaluate_prepared", "prepare"), "") | ARGUMENTS[task]
    source = DATA_WRITERS[task]()
    run_module("segwright", f"prepare {task} {source} prepared {arguments['prepare']}")

    script = f"segwright.train.{task}"
    settings = f"{COMMON_SETTINGS} {arguments['train']}"
    run_module(script, f"--data data --out pretraining {settings} train.steps=150 train.eval_every=0")
    write_rounded_weights(Path("pretraining/last.safetensors"), Path("weights.safetensors"))
    settings = f"{settings} {RUN_SETTINGS} {arguments['run']}"
    run_module(script, f"--data data --out uninterrupted {settings}")
    run_module(script, f"--data data --out run {settings}", STOP_STEP)

    evaluate = f"evaluate {task} weights.safetensors"
    run_module("segwright", f"{evaluate} data --out result {arguments['evaluate']}")
    run_module("segwright", f"predict {task} weights.safetensors {arguments['predict']} --out predictions")
    Path("expected").mkdir()
    shutil.copy("uninterrupted/metrics.jsonl", "expected")
    if task == "imagenet_s":  # the prepared benchmark has 51 classes, which the weights do not predict
        run_module("segwright", "check imagenet_s prepared/ImageNetS50 --out checked")
        shutil.copy("checked/check.json", "expected/prepared.json")
    else:
        options = f"{arguments['evaluate']} {arguments['evaluate_prepared']}"
        run_module("segwright", f"{evaluate} prepared --json expected/prepared.json {options}")
    stored_arguments = {name: value.split() for name, value in (arguments | {"train": settings}).items()}
    Path("expected/arguments.json").write_text(json.dumps(stored_arguments, indent=1))

    with tarfile.open(ARCHIVE_DIRECTORY / f"{task}.tar.xz", "w:xz") as archive:
        for name in ("data", "prepared", "weights.safetensors", "run", "result", "predictions", "expected"):
            archive.add(name, filter=remove_owner)


def write_archives(tasks):
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["XDG_CACHE_HOME"] = str(WORKING_DIRECTORY / "cache")
    for task in tasks:
        WORKING_DIRECTORY.mkdir()
        os.chdir(WORKING_DIRECTORY)
        try:
            write_archive(task)
        finally:
            shutil.rmtree(WORKING_DIRECTORY)


if __name__ == "__main__":
    write_archives(sys.argv[1:] or ARGUMENTS)
