"""The cases of point cloud segmentation: the demo's U-Net, `finetune`'s MLPs, and a narrow Point Transformer V3."""

import numpy as np
import pye57
import pypcd4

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
from segwright.data.minkowski.readers.ply import write_ply
from segwright.data.minkowski.synthetic import generate_room
from support.point_files import write_las

POINT_COUNT = 10_000
COLUMNS = ("x", "y", "z", "red", "green", "blue", "label")
NARROW_4D = ("model.width=0.125", "data.gap=2", "train.batch_size=2", "train.micro_batch=2")
NARROW_PTV3 = ("model.width=0.25", "model.encoder_depths=[1,1,1,1,1]", "model.decoder_depths=[1,1,1,1]")


def generate_cloud(size_factor):
    """Return the points, colors and labels of `size_factor` rooms in a row."""
    rng = np.random.default_rng(0)
    rooms = []
    for index in range(size_factor):
        points, colors, labels = (array[:POINT_COUNT] for array in generate_room(rng, (3, 3), density=200))
        assert len(points) == POINT_COUNT
        rooms.append((points + np.array([7 * index, 0, 0]), colors.astype(np.uint8), labels))
    return [np.concatenate(arrays) for arrays in zip(*rooms, strict=True)]


def write_cloud(path, size_factor):
    points, colors, labels = generate_cloud(size_factor)
    if path.suffix == ".ply":
        write_ply(path, points, colors, labels)
    elif path.suffix in (".las", ".laz"):
        write_las(path, points, labels)
    elif path.suffix == ".pcd":
        pypcd4.PointCloud.from_xyzl_points(np.column_stack([points, labels])).save(path)
    elif path.suffix == ".e57":
        with pye57.E57(str(path), "w") as file:
            file.write_scan_raw(dict(zip(("cartesianX", "cartesianY", "cartesianZ"), points.T.copy(), strict=True)))
    elif path.suffix == ".bin":
        np.column_stack([points, colors]).astype(np.float32).tofile(path)
    elif path.suffix == ".npz":
        np.savez(path, points=points, colors=colors, labels=labels)
    else:
        table = np.column_stack([points, colors, labels])
        np.savetxt(path, table, "%.6g", ",", header=",".join(COLUMNS), comments="")


def write_scannet(path, size_factor):
    """Link the demo's files in the layout of ScanNet's download."""
    for cloud in ROOMS.create_path(size_factor).glob("train/*.ply"):
        directory = path / "scans" / cloud.stem
        directory.mkdir(parents=True)
        for suffix in (".ply", ".labels.ply"):
            (directory / f"{cloud.stem}_vh_clean_2{suffix}").symlink_to(cloud)


def write_sequences(path, size_factor):
    run_command("prepare", "minkowski", RAW_SEQUENCES.create_path(size_factor), path)


def create_cloud(suffix):
    return Input(f"cloud{suffix}", write_cloud, f"{POINT_COUNT:,} points")


def predict_arrays(weights, path):
    with np.load(path) as arrays:
        load_predictor(weights).predict(arrays["points"], arrays["colors"])


ROOMS = create_demo_data("minkowski", "rooms", 6)
WEIGHTS = {
    "minkowski_unet": create_weights("minkowski", "unet", "demo", ROOMS),
    "point_mlp": create_weights("minkowski", "point_mlp", "finetune", ROOMS),
    "ptv3": create_weights(
        "minkowski", "ptv3", "finetune", ROOMS, "model.architecture=ptv3", "data.voxel=0.1", *NARROW_PTV3
    ),
}
RAW_SEQUENCES = create_demo_data("minkowski", "rooms", 2, "sequences=true", name="synthia")
SEQUENCES = Input("sequences", write_sequences, RAW_SEQUENCES.small_size)
WEIGHTS_4D = create_weights("minkowski", "4d", "synthia_4d", SEQUENCES, *NARROW_4D)


def iterate_cases():
    tiny_weights = WEIGHTS["minkowski_unet"]
    yield from create_dataset_cases("minkowski", ROOMS, tiny_weights)
    scannet = Input("scannet", write_scannet, ROOMS.small_size)
    yield create_command_case("`prepare`", "prepare", "minkowski", scannet, "prepared")
    for suffix in (".las", ".laz", ".pcd", ".e57", ".npz", ".csv"):
        arguments = ("predict", "minkowski", tiny_weights, create_cloud(suffix), "--out", "predicted")
        yield create_command_case(f"`predict`, `minkowski_unet`, `{suffix}`", *arguments)
    arguments = ("predict", "minkowski", tiny_weights, create_cloud(".bin"), f"data.columns={','.join(COLUMNS[:6])}")
    yield create_command_case("`predict`, `minkowski_unet`, `.bin`", *arguments, "--out", "predicted")
    yield create_command_case("`prepare`, Synthia", "prepare", "minkowski", RAW_SEQUENCES, "prepared")
    arguments = ("minkowski", WEIGHTS_4D, SEQUENCES, "--out", "output")
    yield create_command_case("`evaluate`, 4D", "evaluate", *arguments, "--split", "train")  # only that split grows
    yield create_command_case("`predict`, 4D", "predict", *arguments)
    for name, weights in WEIGHTS.items():
        for command in ("evaluate", "predict"):
            arguments = (command, "minkowski", weights, create_cloud(".ply"), "--out", "output")
            yield create_command_case(f"`{command}`, `{name}`", *arguments)
        yield Case(f"predictor, `{name}`", predict_arrays, (weights, create_cloud(".npz")))
        yield create_export_case(f"`{name}`", weights)


def iterate_startup_inputs():
    def write_small_cloud(path, _size_factor):
        points, colors, labels = generate_cloud(1)
        indices = np.argsort(points[:, 0])[:2000]
        write_ply(path, points[indices], colors[indices], labels[indices])

    for name, weights in WEIGHTS.items():
        yield f"`{name}`", weights, Input("small.ply", write_small_cloud, "2,000 points")
