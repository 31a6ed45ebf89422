"""`segwright check` reports every data error in one call."""

import json
import shutil

import h5py
import numpy as np
from PIL import Image

from support.commands import invoke_cli
from support.tasks import TASK_CASES

SMALL_INPUT_SETTINGS = {"bevcar": ["data.image_size=32,64", "model.encoder=resnet18", "model.grid.cells=32"]}


def run_check(task_name, data_root, output_directory, *extra_settings, expected_status=2):
    """Return the contents of check.json, and assert that each of its errors was printed."""
    settings = [*SMALL_INPUT_SETTINGS.get(task_name, ()), *extra_settings]
    output = invoke_cli(
        "check", task_name, data_root, "--out", output_directory, "--force", *settings, status=expected_status
    )
    report = json.loads((output_directory / "check.json").read_text())
    assert all(error in output for error in report["faults"])
    return report


def list_duplicate_pairs(task_name, root):
    """Return the (training file, validation file) pairs that make up one sample of each split."""
    match task_name:
        case "bevcar":  # the first scene, of three frames, is for validation, and the second for training
            images_by_camera = [sorted(directory.iterdir()) for directory in root.glob("samples/CAM_*")]
            return [(images[3], images[0]) for images in images_by_camera]
        case "esr":
            return [[root / (root / name).read_text().split()[0] for name in ("train.txt", "valid.txt")]]
        case "imagenet_s":
            return [
                (min(root.glob(f"train-semi{suffix}/*/*")), min(root.glob(f"validation{suffix}/*/*")))
                for suffix in ("", "-segmentation")
            ]
        case "minkowski":
            return [(root / "train/scene0000_00.ply", root / "train/scene0011_00.ply")]
        case "smnet":
            return [(root / "tours/room001_0.h5", root / "tours/room000_0.h5")]


def test_valid_data_has_no_errors_even_with_hidden_files(task, tmp_path):
    name, demo_root = task
    root = shutil.copytree(demo_root, tmp_path / "data")
    report = run_check(name, root, tmp_path / "out", expected_status=0)
    train, val = report["splits"].values()
    assert not report["faults"]
    assert train["readable"] == train["samples"] > val["readable"] == val["samples"] > 0
    assert np.asarray(Image.open(tmp_path / "out/samples.png")).std() > 20
    for path in list(root.rglob("*")):  # add what macOS leaves in directories
        path.with_name(f"._{path.name}").write_bytes(b"\x00\x05\x16\x07")
        path.with_name(".DS_Store").write_bytes(b"\x00\x00\x00\x01Bud1")
    assert run_check(name, root, tmp_path / "out", expected_status=0) == report


def test_every_corrupt_file_is_reported(task, tmp_path):
    name, demo_root = task
    root = shutil.copytree(demo_root, tmp_path / "data")
    corrupt_paths = []
    for index, pattern in enumerate(TASK_CASES[name].corruptible_patterns):
        empty_path, truncated_path = sorted(root.glob(pattern))[2 * index : 2 * index + 2]
        empty_path.write_bytes(b"")
        truncated_path.write_bytes(truncated_path.read_bytes()[:300])
        corrupt_paths += [empty_path, truncated_path]
    errors = run_check(name, root, tmp_path / "out")["faults"]
    assert [path for path in corrupt_paths if not any(str(path) in error for error in errors)] == []
    assert len(errors) == len(corrupt_paths)


def test_duplicate_across_splits_is_detected_by_content(task, tmp_path):
    name, demo_root = task
    root = shutil.copytree(demo_root, tmp_path / "data")
    for source, destination in list_duplicate_pairs(name, root):
        shutil.copyfile(source, destination)
    (error,) = run_check(name, root, tmp_path / "out")["faults"]
    assert "is in both val and train" in error


def test_every_type_of_mask_error_is_reported(tmp_path):
    generator = np.random.default_rng(0)
    masks = {name: np.eye(40, 50, dtype=np.uint8) for name in "abcdefgh"}
    masks["a"] *= 2
    masks["b"][0, 1] = 9
    masks["c"][0, 1] = 9
    masks["d"] = masks["d"][:30]
    (tmp_path / "images").mkdir()
    (tmp_path / "masks").mkdir()
    for name, mask in masks.items():
        Image.fromarray(generator.integers(256, size=(40, 50)).astype(np.uint8)).save(tmp_path / f"images/{name}.png")
        Image.fromarray(mask).save(tmp_path / f"masks/{name}.png")
    (tmp_path / "masks/e.png").unlink()
    (tmp_path / "classes.txt").write_text("ground\nline\nrare\n")
    (tmp_path / "train.txt").write_text("a\nb\nc\nd\ne\nf\nmissing\n")
    (tmp_path / "val.txt").write_text("f\ng\nh\n")
    report = run_check("imagenet_s", tmp_path, tmp_path / "out")
    expected_errors = [
        "b.png: has the value 9",
        "c.png: has the value 9",
        "d.png: is 50×30",
        "e.png: has no mask",
        "`missing`",
        "f.png: in both",
    ]
    assert [text for text in expected_errors if not any(text in error for error in report["faults"])] == []
    assert report["splits"]["train"]["labels"] == {"ground": 2 * 1960, "line": 40, "rare": 40}
    assert report["warnings"] == ["val has no pixels of rare."]


def test_missing_files_are_reported_individually(demo_artifacts, tmp_path):
    root = shutil.copytree(demo_artifacts.get_data_root("bevcar"), tmp_path / "data")
    missing_paths = [*sorted(root.glob("samples/CAM_FRONT/*"))[:2], max(root.glob("sweeps/RADAR_FRONT/*"))]
    for path in missing_paths:
        path.unlink()
    errors = run_check("bevcar", root, tmp_path / "out")["faults"]
    assert errors == [f"{path}: no such file." for path in missing_paths]


def test_unknown_point_labels_are_reported(demo_artifacts, tmp_path):
    root = shutil.copytree(demo_artifacts.get_data_root("smnet"), tmp_path / "floors")
    with h5py.File(root / "object_point_clouds/room002_0.h5", "r+") as file:
        file["sem_ids"][5] = 77
    (error,) = run_check("smnet", root, tmp_path / "out")["faults"]
    assert "room002_0.h5: has label 77" in error
    setting = "data.classes={1: wall, 2: floor}"
    report = run_check(
        "minkowski", demo_artifacts.get_data_root("minkowski"), tmp_path / "out", setting, expected_status=0
    )
    assert "are ignored: 3 (" in report["warnings"][0]


def test_config_option_applies_run_settings(demo_artifacts, tmp_path):
    config_path = demo_artifacts.get_run_directory("minkowski") / "config.yaml"
    output = invoke_cli(
        "check", "minkowski", demo_artifacts.get_data_root("minkowski"), "--out", tmp_path, "--config", config_path
    )
    assert "Voxels of size 0.15" in output
    assert "cabinet" in output
