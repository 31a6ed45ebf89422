"""Files for Semantic MapNet's tests and benchmarks: upstream checkpoints, and one room in each directory layout."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

from segwright.data.smnet.synthetic import create_random_room, render_room
from segwright.data.smnet.transforms import create_intrinsics
from support.recorded import generate_state_dict

RECORDED_DIRECTORY = Path(__file__).parents[1] / "recorded" / "smnet"
IMAGE_SIZE = (48, 64)
INTRINSICS = create_intrinsics(50, 52, 30.5, 24)
Y_UP_TO_Z_UP = np.array([[1, 0, 0, 0], [0, 0, -1, 0], [0, 1, 0, 0], [0, 0, 0, 1.0]])


def write_upstream_checkpoint(manifest_name, directory):
    """Write the weights of a recorded manifest in the upstream format, and return the file's path."""
    path = Path(directory, f"{manifest_name}_mp3d_best_model.pkl")
    state_dict = generate_state_dict(manifest_name, RECORDED_DIRECTORY)
    torch.save({"model_state": {f"module.{key}": tensor for key, tensor in state_dict.items()}}, path)
    return path


def render_frames(frame_count=12, seed=0, image_size=IMAGE_SIZE, intrinsics=INTRINSICS):
    """Return a room, and its (color, depth, pose) frames from a camera with yaw, pitch and roll.

    Depth is in meters, rounded to millimeters.
    """
    room = create_random_room(np.random.default_rng(seed))
    frames = []
    for yaw in np.linspace(0, 6, frame_count):
        pose = np.eye(4)
        pose[:3, :3] = Rotation.from_euler("YXZ", [yaw, -0.4, 0.15]).as_matrix() * [1, -1, -1]
        pose[:3, 3] = (0.1 * yaw, 1.4, 0.1)
        color, depth = render_room(room, pose, intrinsics, image_size)
        frames.append((color, np.round(depth * 1000) / 1000, pose))
    return room, frames


def write_frames(directory, frames, layout="7scenes"):
    """Write `frames` in the layout "7scenes", "scannet" or "tum", and return `directory`."""
    writers = {"7scenes": _write_7scenes, "scannet": _write_scannet, "tum": _write_tum}
    writers[layout](directory, frames)
    return directory


def _write_7scenes(directory, frames):
    directory.mkdir(parents=True, exist_ok=True)
    for index, (color, depth, pose) in enumerate(frames):
        Image.fromarray(color).save(directory / f"frame-{index:06d}.color.png")
        _write_depth(directory / f"frame-{index:06d}.depth.png", depth, units_per_meter=1000)
        np.savetxt(directory / f"frame-{index:06d}.pose.txt", pose)
    np.savetxt(directory / "camera-intrinsics.txt", INTRINSICS)
    np.savetxt(directory / "world-to-upright.txt", np.eye(4))


def _write_scannet(directory, frames):
    for name in ("color", "depth", "pose", "intrinsic"):
        (directory / name).mkdir(parents=True)
    for index, (color, depth, pose) in enumerate(frames):
        Image.fromarray(color).save(directory / f"color/{index}.png")
        _write_depth(directory / f"depth/{index}.png", depth, units_per_meter=1000)
        np.savetxt(directory / f"pose/{index}.txt", Y_UP_TO_Z_UP @ pose)
    homogeneous_intrinsics = np.pad(INTRINSICS, (0, 1)) + np.diag([0, 0, 0, 1])
    for camera in ("color", "depth"):
        np.savetxt(directory / f"intrinsic/intrinsic_{camera}.txt", homogeneous_intrinsics)


def _write_tum(directory, frames):
    for name in ("rgb", "depth"):
        (directory / name).mkdir(parents=True)
    lines = {"rgb.txt": [], "depth.txt": [], "groundtruth.txt": []}
    for index, (color, depth, pose) in enumerate(frames):
        timestamp = 1305031102.1 + index / 10
        file_name = f"{timestamp:.6f}.png"
        Image.fromarray(color).save(directory / "rgb" / file_name)
        _write_depth(directory / "depth" / file_name, depth, units_per_meter=5000)
        z_up_pose = Y_UP_TO_Z_UP @ pose
        pose_row = [timestamp - 0.004, *z_up_pose[:3, 3], *Rotation.from_matrix(z_up_pose[:3, :3]).as_quat()]
        lines["rgb.txt"].append(f"{timestamp + 0.01:.6f} rgb/{file_name}")
        lines["depth.txt"].append(f"{timestamp:.6f} depth/{file_name}")
        lines["groundtruth.txt"].append(" ".join(map(str, pose_row)))
    for list_name, list_lines in lines.items():
        (directory / list_name).write_text("# a comment\n" + "\n".join(list_lines) + "\n")
    np.savetxt(directory / "camera-intrinsics.txt", INTRINSICS)


def _write_depth(path, depth, units_per_meter):
    Image.fromarray(np.round(depth * units_per_meter).astype(np.uint16)).save(path)
