"""The commands `prepare`, `evaluate` and `predict`, and the training script."""

import shutil
import sys

import numpy as np
import plyfile
import pytest

from segwright.data.minkowski.config import DataConfig
from segwright.data.minkowski.readers import read_cloud
from segwright.data.minkowski.readers.ply import write_ply
from segwright.data.minkowski.synthetic import generate_room
from segwright.models import read_checkpoint
from support.clouds import evaluate_weights, write_checkpoint
from support.commands import build_launch_command, invoke_cli, read_metrics, run_expecting_error, run_process
from support.recorded import get_external_test_file

TRAIN_COMMAND = (sys.executable, "train/minkowski.py")
SMALL_RUN = ("train.steps=2", "model.width=0.125", "train.batch_size=2", "train.micro_batch=2", "train.workers=0")


def read_labeled_cloud(path):
    return read_cloud(path, DataConfig(), with_labels=True)


def get_point_confusion(result):
    return np.array(result["counts"]["point_confusion"])


def test_evaluate_reproduces_validation(demo_run):
    root = demo_run / "data"
    result = evaluate_weights(demo_run, root)
    assert result["samples"] == 2
    assert result["scores"]["miou"] == read_metrics(demo_run)[-1]["val/miou"]
    labels = np.concatenate([read_labeled_cloud(root / f"train/scene00{scene}_00.ply").labels for scene in (11, 15)])
    assert get_point_confusion(result).sum(1).tolist() == np.bincount(labels)[[1, 2, 3, 5, 7]].tolist()
    voting_scores = evaluate_weights(demo_run, root, "eval.votes=3")["scores"]
    assert voting_scores["loss"] != result["scores"]["loss"]
    assert voting_scores["precision_at_1"] > 60


def test_predict_writes_evaluated_labels(demo_run, tmp_path):
    scan_path = demo_run / "data/train/scene0011_00.ply"
    invoke_cli("predict", "minkowski", demo_run, scan_path, "--out", tmp_path)
    submitted_labels = np.loadtxt(tmp_path / "submission/scene0011_00.txt")
    assert np.array_equal(submitted_labels, read_labeled_cloud(tmp_path / "clouds" / scan_path.name).labels)
    expected_accuracy = evaluate_weights(demo_run, scan_path)["scores"]["point_precision_at_1"]
    assert 100 * (submitted_labels == read_labeled_cloud(scan_path).labels).mean() == pytest.approx(expected_accuracy)


def test_predictions_and_unknown_files_are_in_no_split(demo_run, tmp_path):
    root = shutil.copytree(demo_run / "data", tmp_path / "data")
    invoke_cli("predict", "minkowski", demo_run, root / "train/scene0011_00.ply", "--out", root / "out")
    assert evaluate_weights(demo_run, root)["samples"] == 2
    shutil.copy(root / "train/scene0011_00.ply", root / "extra.ply")
    assert "and others: extra.ply" in invoke_cli("evaluate", "minkowski", demo_run, root, status=2)


def test_tiled_inference_matches_single_pass(demo_run, tmp_path):
    path = tmp_path / "hall.ply"
    write_ply(path, *generate_room(np.random.default_rng(1), (14, 2)))
    single_pass = evaluate_weights(demo_run, path, "eval.tile=1000000")
    tiled = evaluate_weights(demo_run, path, "eval.tile=15000")
    assert "tiles" in tiled["protocol"].keys() - single_pass["protocol"].keys()
    expected = get_point_confusion(single_pass)
    assert np.abs(get_point_confusion(tiled) - expected).sum() <= 1e-3 * expected.sum()


def test_finetune_on_single_cloud_without_colors(tmp_path):
    points, _, labels = generate_room(np.random.default_rng(2), (4, 1))
    path = tmp_path / "my scan.csv"
    np.savetxt(path, np.column_stack([points + 5e6, labels]), "%.3f", ",")
    run_process(*TRAIN_COMMAND, "finetune", "--data", path, "--out", tmp_path / "run", *SMALL_RUN)
    assert read_checkpoint(tmp_path / "run").metadata.preprocessing["features"] == ["ones"]
    val_count = get_point_confusion(evaluate_weights(tmp_path / "run", path)).sum()
    train_count = get_point_confusion(evaluate_weights(tmp_path / "run", path, "--split", "train")).sum()
    assert val_count + train_count == len(labels)
    assert val_count == pytest.approx(0.2 * len(labels), abs=5)
    message = run_expecting_error(
        *TRAIN_COMMAND, "finetune", "--data", path, "--out", tmp_path / "b", "data.label_field=category"
    )
    assert "has no field category" in message


def test_finetune_with_empty_and_single_point_clouds(demo_run, tmp_path):
    for index, path in enumerate(sorted((demo_run / "data/train").iterdir())[:3]):
        directory = tmp_path / ("train" if index == 0 else "val")
        directory.mkdir(exist_ok=True)
        shutil.copy(path, directory / f"{index}.ply")
        (directory / "empty.xyz").write_text("")
        (directory / "one.xyz").write_text("0 0 0 9 9 9 1")
    run_directory = tmp_path / ".run"
    overrides = ("train.micro_batch=1", "train.steps=3", "data.classes={1: wall, 2: floor, 3: object, 5: object}")
    process = run_process(
        *TRAIN_COMMAND, "finetune", "--data", tmp_path, "--out", run_directory, *SMALL_RUN, *overrides
    )
    assert "7 (" in process.stderr
    assert read_metrics(run_directory)[0]["train/skipped_steps"] == 0
    assert evaluate_weights(run_directory, tmp_path)["counts"]["classes"] == ["wall", "floor", "object"]


@pytest.mark.slow
def test_scannet_workflow_from_raw_download(tmp_path):
    points, colors, labels = generate_room(np.random.default_rng(3), (1, 1), 100)
    labels[:7] = 149
    for scan in ("scans/scene0000_00", "scans/scene0011_01", "scans_test/scene0707_00"):
        directory = tmp_path / "raw" / scan
        directory.mkdir(parents=True)
        write_ply(directory / f"{directory.name}_vh_clean_2.ply", points, colors, np.zeros_like(labels))
        write_ply(directory / f"{directory.name}_vh_clean_2.labels.ply", points, np.zeros_like(colors), labels)
    root = tmp_path / "data"
    assert "7 vertices with the ids 149" in invoke_cli("prepare", "minkowski", tmp_path / "raw", root)
    vertices = plyfile.PlyData.read(root / "train/scene0000_00.ply")["vertex"]
    assert np.array_equal(vertices["label"], np.where(labels == 149, 0, labels))
    assert np.array_equal(vertices["red"], colors[:, 0].astype(int))
    run_process(*TRAIN_COMMAND, "scannet", "--data", root, "--out", tmp_path / "run", *SMALL_RUN)

    weights = write_checkpoint("res16unet34c_k3", tmp_path)
    result = evaluate_weights(weights, root)
    assert result["samples"] == 1
    assert result["counts"]["point_ignored"] == 7
    assert result["assumed"]["data.voxel"] == 0.02
    (root / "scannetv2_val.txt").write_text("scene0000_00_vh_clean_2.ply\nscene0011_01\n")
    assert evaluate_weights(weights, root)["samples"] == 2
    invoke_cli("predict", "minkowski", weights, root / "test", "--out", tmp_path / "out")
    assert len(np.loadtxt(tmp_path / "out/submission/scene0707_00.txt")) == len(points)


def test_s3dis_workflow_with_corrupt_lines(tmp_path):
    corrupt_text = "9 9 9 103.0\x100000 1 2\n8 8 8 185\x00187 3\n7 7 7 1\n9.001 9 9 0 0 0\n"
    for area in (1, 5):
        directory = tmp_path / f"raw/Area_{area}/copyRoom_1/Annotations"
        directory.mkdir(parents=True)
        (directory / "ceiling_1.txt").write_text(corrupt_text)
        (directory / "stairs_1.txt").write_text("8.001 8 8 1 1 1\n1 1 1 5 5 5\n")
        np.savetxt(directory / "wall_1.txt", np.random.default_rng(0).uniform(2, 4, (300, 6)))
    root = tmp_path / "data"
    output = invoke_cli("prepare", "minkowski", tmp_path / "raw", root)
    assert all(f"ceiling_1.txt, line {number}: is corrupt" in output for number in (1, 2, 3))
    cloud = read_labeled_cloud(root / "Area_5/copyRoom_1.ply")
    assert cloud.colors[:2].tolist() == [[103, 1, 2], [185, 187, 3]]
    assert cloud.labels[:4].tolist() == [4, 255, 10, 12]
    run_process(*TRAIN_COMMAND, "s3dis", "--data", root, "--out", tmp_path / "run", *SMALL_RUN)
    result = evaluate_weights(write_checkpoint("res16unet18_s3dis", tmp_path), root)
    assert result["samples"] == 1
    assert result["counts"]["point_ignored"] == 2


@pytest.mark.slow
def test_4d_workflow_on_synthetic_sequences(tmp_path):
    invoke_cli("demo-data", "minkowski", tmp_path / "raw", "rooms=2", "sequences=true")
    root = tmp_path / "data"
    run_directory = tmp_path / "run"
    assert "10 clouds of Synthia" in invoke_cli("prepare", "minkowski", tmp_path / "raw", root)
    overrides = ("data.gap=2", "data.augment.random_frames=true", "data.augment.random_gaps=true", "model.crf=true")
    run_process(*TRAIN_COMMAND, "synthia_4d", "--data", root, "--out", run_directory, *SMALL_RUN, *overrides)
    frame_paths = sorted(root.glob("*FOG/point_clouds/*"))
    evaluated_point_count = get_point_confusion(evaluate_weights(run_directory, root)).sum()
    assert evaluated_point_count == sum(len(read_labeled_cloud(path).labels) for path in frame_paths[::2])
    output = invoke_cli("predict", "minkowski", run_directory, frame_paths[0].parent, "--out", tmp_path / "out")
    assert "5 of 5" in output
    assert evaluate_weights(write_checkpoint("res16unet14a_synthia", tmp_path), root)["samples"] == 5


@pytest.mark.exhaustive
def test_demo_reaches_miou_70_on_unseen_rooms(tmp_path):
    run_process(*build_launch_command(1), "train/minkowski.py", "--out", tmp_path)
    invoke_cli("demo-data", "minkowski", tmp_path / "unseen", "--seed", 5, "rooms=60")
    assert evaluate_weights(tmp_path / "best.safetensors", tmp_path / "unseen")["scores"]["miou"] >= 70


@pytest.mark.exhaustive
def test_finetune_on_real_lidar_with_bf16_and_compilation(tmp_path):
    path = get_external_test_file("samples/points/ply/cgal_labelled_double.ply")
    launch_command = build_launch_command(1, "--mixed_precision", "bf16", "--dynamo_backend", "aot_eager")
    run_process(
        *launch_command, "train/minkowski.py", "finetune", "--data", path, "--out", tmp_path / "run", *SMALL_RUN
    )
    assert read_metrics(tmp_path / "run")[0]["train/skipped_steps"] == 0
    assert len(evaluate_weights(tmp_path / "run", path)["counts"]["classes"]) == 3
