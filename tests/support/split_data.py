"""Small data sets of each task, in which a test can add, rename, copy and convert samples whose content it knows."""

import shutil
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import yaml
from PIL import Image

from segwright.data.bevcar.config import DataConfig as RigConfig
from segwright.data.bevcar.rig.splits import RigSource
from segwright.data.esr.config import DataConfig as EventConfig
from segwright.data.esr.splits import RecordingSource
from segwright.data.esr.streams import StreamConfig
from segwright.data.imagenet_s.config import DataConfig as ImageConfig
from segwright.data.imagenet_s.splits import ImageSource
from segwright.data.minkowski.config import DataConfig as CloudConfig
from segwright.data.minkowski.splits import CloudSource
from segwright.data.smnet.config import DataConfig as FloorConfig
from segwright.data.smnet.dataset import FloorDataset
from segwright.data.smnet.splits import FloorSource
from support.point_files import generate_tile
from support.rig import create_camera
from support.rooms import INTRINSICS, render_frames, write_frames

EVENT_STREAM = StreamConfig(width=32, height=24, time_unit="us")


class SplitData(NamedTuple):
    """`write_sample` takes the root, a name, the seed of the content, and a variant (0 or 1) of format and labels."""

    write_sample: Callable[[Path, str, int, int], None]
    open_source: Callable[[Path], object]


def write_image(root, name, content, variant=0):
    pixels = np.random.default_rng(content).integers(256, size=(32, 32, 3), dtype=np.uint8)
    _save_image(root / "images" / f"{name}.{('png', 'bmp')[variant]}", pixels)
    _save_image(root / "masks" / f"{name}.png", (pixels[..., variant] > 127).astype(np.uint8))


def write_cloud(root, name, content, variant=0):
    """The second variant has float32 coordinates, another point order, and labels that vary along another axis."""
    points, _, _ = generate_tile(content, 400)
    table = np.column_stack([points.round(3), points[:, variant] % 4 > 2])
    root.mkdir(exist_ok=True)
    if variant:
        np.savez(root / f"{name}.npz", **dict(zip(("x", "y", "z", "label"), np.float32(table[::-1].T), strict=True)))
    else:
        np.savetxt(root / f"{name}.csv", table, "%.3f", ",", header="x,y,z,label", comments="")


def write_recording(root, name, content, variant=0, event_count=600):
    x, y, p = np.random.default_rng(content).integers((32, 24, 2), size=(event_count, 3)).T
    t = 100 * np.arange(event_count)
    root.mkdir(exist_ok=True)
    if variant:
        np.savetxt(root / f"{name}.csv", np.column_stack([t, x, y, p]), "%d", ",", header="t,x,y,p", comments="")
    else:
        np.savez(root / f"{name}.npz", width=32, height=24, x=x, y=y, t=t, p=p)


def write_scene(root, name, content, variant=0):
    for frame in range(2):
        pixels = np.random.default_rng([content, frame]).integers(256, size=(32, 64, 3), dtype=np.uint8)
        _save_image(root / name / "front" / f"{frame + 10 * variant}.{('png', 'bmp')[variant]}", pixels)
        _save_image(root / name / "labels/vehicle" / f"{frame + 10 * variant}.png", pixels[:, :32, variant] > 127)
    calibration = {"cameras": {"front": create_camera(0, (64, 32), 40)}, "label_reach": 20}
    (root / "calibration.yaml").write_text(yaml.safe_dump(calibration))


def write_floor(root, name, content, variant=0):
    rng = np.random.default_rng(content)
    frames = [(rng.integers(256, size=color.shape, dtype=np.uint8), *rest) for color, *rest in _render_frames()]
    write_frames(root / "tours" / name, frames, ("7scenes", "tum")[variant])
    np.savetxt(root / "tours/camera-intrinsics.txt", INTRINSICS)
    (root / "semmap").mkdir(exist_ok=True)
    with h5py.File(root / "semmap" / f"{name}.h5", "w") as file:
        file["map_semantic"] = np.roll(np.eye(4, dtype=np.uint8), variant)


def remove_sample(root, name):
    """Delete the files and directories of a sample of any task."""
    for path in [*root.glob(name), *root.glob(f"{name}.*"), *root.glob(f"*/{name}"), *root.glob(f"*/{name}.*")]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


@cache
def _render_frames():
    return render_frames(2)[1]


def _save_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


SPLIT_DATA = {
    "bevcar": SplitData(write_scene, lambda root: RigSource(RigConfig(root=root))),
    "esr": SplitData(write_recording, lambda root: RecordingSource(EventConfig(root=root), EVENT_STREAM, root.parent)),
    "imagenet_s": SplitData(write_image, lambda root: ImageSource(ImageConfig(root=root))),
    "minkowski": SplitData(write_cloud, lambda root: CloudSource(CloudConfig(root=root), is_4d=False)),
    "smnet": SplitData(write_floor, lambda root: FloorSource(FloorDataset(FloorConfig(root=root, up="y")))),
}
