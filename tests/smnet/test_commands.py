"""Preparation, training and evaluation through the command line."""

import json
import shutil
import sys
from dataclasses import replace

import h5py
import numpy as np
import plyfile
import pytest
import timm
import torch
from safetensors.torch import save_file

from segwright import models
from segwright.common.checkpoint import read_checkpoint_file, write_checkpoint
from segwright.data.smnet.points import LabeledGeometry, iterate_point_chunks
from segwright.data.smnet.synthetic import write_synthetic_dataset
from support.commands import invoke_cli, read_metrics, run_evaluate_command, run_expecting_error, run_process
from support.rooms import RECORDED_DIRECTORY, Y_UP_TO_Z_UP, render_frames, write_frames, write_upstream_checkpoint


@pytest.fixture(scope="module")
def read_only_dataset_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("rooms") / "rooms é"
    write_synthetic_dataset(root, room_count=7)
    return root


@pytest.fixture
def dataset_root(read_only_dataset_root, tmp_path):
    return shutil.copytree(read_only_dataset_root, tmp_path / "rooms")


def write_mesh(path, boxes, values, property_name, *, z_up=False, quads=False):
    """Write the top face of each box, with its entry of `values` as the face property `property_name`."""
    corners = []
    for (min_x, _, min_z), (max_x, top, max_z) in boxes:
        corners += [(min_x, top, min_z), (max_x, top, min_z), (max_x, top, max_z), (min_x, top, max_z)]
    coordinates = np.array(corners) @ Y_UP_TO_Z_UP[:3, :3].T if z_up else np.array(corners)
    polygons = [[0, 1, 2, 3]] if quads else [[0, 1, 2], [0, 2, 3]]
    face_rows = []
    for box_index, value in enumerate(values):
        face_rows += [(np.add(polygon, 4 * box_index), value) for polygon in polygons]
    vertices = np.rec.fromarrays(coordinates.T, names="x,y,z")
    faces = np.array(face_rows, [("vertex_indices", "i4", (len(polygons[0]),)), (property_name, "i4")])
    path.parent.mkdir(parents=True, exist_ok=True)
    elements = [plyfile.PlyElement.describe(vertices, "vertex"), plyfile.PlyElement.describe(faces, "face")]
    plyfile.PlyData(elements).write(path)


def test_prepared_data_and_written_maps_score_like_the_sequences(dataset_root, color_weights, tmp_path):
    prepared_root = tmp_path / "prepared"
    output_directory = tmp_path / "out"
    assert "5 train, 2 val. 42 samples" in invoke_cli("prepare", "smnet", dataset_root, prepared_root)
    expected = run_evaluate_command("smnet", color_weights, dataset_root, "--out", output_directory)
    assert expected["samples"] == 2
    assert run_evaluate_command("smnet", color_weights, prepared_root)["counts"] == expected["counts"]
    assert run_evaluate_command("smnet", output_directory, dataset_root)["counts"] == expected["counts"]
    assert run_evaluate_command("smnet", color_weights, prepared_root, "eval.maps=crops")["samples"] == 12
    message = invoke_cli("evaluate", "smnet", color_weights, prepared_root, "model.cell=0.1", status=2)
    assert "cell was 0.08 and is now 0.1" in message
    message = invoke_cli("evaluate", "smnet", color_weights, dataset_root, "--out", prepared_root, status=2)
    assert "is a dataset directory" in message

    (output_directory / "semmap/room006_0.h5").unlink()
    assert "no map for room006_0" in invoke_cli("evaluate", "smnet", output_directory, dataset_root, status=2)
    result = run_evaluate_command("smnet", output_directory, dataset_root, "eval.allow_missing=true")
    assert result["samples"] == 1
    assert result["protocol"]["missing_floors"] == "room006_0"

    mask_directory = tmp_path / "masks"
    mask_directory.mkdir()
    with h5py.File(output_directory / "semmap/room000_0.h5") as file:
        full_mask = np.ones(file["semmap"].shape, bool)
    with h5py.File(mask_directory / "room000_0.h5", "w") as file:
        file["observed_map"] = full_mask
    result = run_evaluate_command(
        "smnet", output_directory, dataset_root, "eval.allow_missing=true", f"eval.masks={mask_directory}"
    )
    assert np.sum(result["counts"]["confusion"]) == full_mask.size


def test_prepare_resumes_and_detects_changed_inputs(dataset_root, color_weights, tmp_path):
    prepared_root = tmp_path / "prepared"
    sequence_path = dataset_root / "tours/room003_0.h5"
    original_bytes = sequence_path.read_bytes()
    sequence_path.write_bytes(original_bytes[:5000])
    assert f"{sequence_path}: cannot be read" in invoke_cli("prepare", "smnet", dataset_root, prepared_root, status=2)
    assert "not finished" in invoke_cli("evaluate", "smnet", color_weights, prepared_root, status=2)

    modification_times = {path: path.stat().st_mtime_ns for path in prepared_root.glob("crops/*")}
    sequence_path.write_bytes(original_bytes)
    with h5py.File(dataset_root / "object_point_clouds/room001_0.h5", "r+") as file:
        file["sem_ids"][:] = 1
    (prepared_root / "crops/room002_0.h5").write_bytes(b"corrupt")
    assert "was edited" in invoke_cli("prepare", "smnet", dataset_root, prepared_root, status=2)
    assert "42 samples" in invoke_cli("prepare", "smnet", dataset_root, prepared_root, "--force")
    unchanged_names = [path.name for path, time in modification_times.items() if path.stat().st_mtime_ns == time]
    assert unchanged_names == ["room000_0.h5"]

    message = invoke_cli("prepare", "smnet", dataset_root, prepared_root, "data.crop=32", status=2)
    assert "data.crop was 48 and is now 32" in message
    assert "not empty" in invoke_cli("prepare", "smnet", dataset_root, dataset_root, status=2)


def test_adding_floors_keeps_the_drawn_splits(dataset_root, tmp_path):
    def prepare_splits():
        invoke_cli("prepare", "smnet", dataset_root, tmp_path / "out", "data.val_share=0.4", "data.samples=1")
        return json.loads((tmp_path / "out/envs_splits.json").read_text())

    (dataset_root / "envs_splits.json").unlink()
    added_paths = [dataset_root / "tours/room005_0.h5", dataset_root / "tours/room006_0.h5"]
    for path in added_paths:
        path.rename(path.with_name(f".{path.name}"))
    first_splits = prepare_splits()
    for path in added_paths:
        path.with_name(f".{path.name}").rename(path)
    second_splits = prepare_splits()
    assert len(first_splits["val_envs"]) == 2
    assert len(second_splits["val_envs"]) == 3
    for split, floors in first_splits.items():
        assert set(floors) <= set(second_splits[split])


def test_maps_of_different_weights_are_not_scored_together(dataset_root, color_weights, tmp_path):
    checkpoint = read_checkpoint_file(color_weights)
    other_weights = tmp_path / "other.safetensors"
    other_state_dict = {**checkpoint.state_dict, "decoder.obj_layer.3.bias": torch.ones(6)}
    write_checkpoint(replace(checkpoint, state_dict=other_state_dict), other_weights)
    for weights, split in ((color_weights, "train"), (other_weights, "val")):
        invoke_cli("evaluate", "smnet", weights, dataset_root, "--split", split, "--out", tmp_path / "out")
    message = invoke_cli("evaluate", "smnet", tmp_path / "out", dataset_root, "--split", "all", status=2)
    assert "different weights" in message


def test_triangle_sampling_gives_the_vertices_and_a_grid():
    triangles = np.random.default_rng(0).uniform(0, 0.1, (5, 3, 3))
    triangles[2, 1] = triangles[2, 0]  # a degenerate triangle
    expected_points = []
    for a, b, c in triangles:
        expected_points += [a, b, c]
        ab_length = np.linalg.norm(b - a)
        ac_length = np.linalg.norm(c - a)
        for ab_offset in np.arange(0, ab_length, 0.01):
            for ac_offset in np.arange(0, (ab_length - ab_offset) * ac_length / ab_length, 0.01):
                expected_points.append(a + ab_offset * (b - a) / ab_length + ac_offset * (c - a) / ac_length)
    (chunk,) = iterate_point_chunks(LabeledGeometry(triangles, np.arange(5), np.arange(5)), None)
    np.testing.assert_allclose(chunk.coordinates, expected_points, atol=1e-12)


@pytest.mark.parametrize("mesh_format", ["labeled", "matterport", "replica"])
def test_meshes_give_the_ground_truth_map(mesh_format, tmp_path):
    # A table, a bed that it partly covers, an object that is not mapped, and the ceiling
    boxes = np.array(
        [[[-1, 0, 1], [0, 0.7, 2]], [[-0.6, 0, 1.5], [0.5, 0.4, 3]], [[1, 0, 1], [2, 1, 2]], [[-2, 0, 0], [3, 2.5, 4]]]
    )
    table_label = 7
    bed_label = 3
    root = tmp_path / "in"
    write_frames(root / "tours/house_1", render_frames(3)[1])
    (root / "envs_splits.json").write_text('{"val_envs": ["house_1"]}')
    if mesh_format == "labeled":
        write_mesh(root / "meshes/house_1.ply", boxes, [table_label, bed_label, 0, 0], "label")
    elif mesh_format == "matterport":
        write_mesh(root / "mp3d/house/house_semantic.ply", boxes, range(4), "object_id", z_up=True)
        regions = ["R 0 0 0 0 a", "R 1 1 0 0 a"]
        categories = ["C 0 9 coffee#table 5 table", "C 1 8 bed 36 furniture", "C 2 7 ceiling 17 ceiling"]
        objects = ["O 0 1 0", "O 1 1 1", "O 2 0 0", "O 3 1 2"]  # the third is on another level
        (root / "mp3d/house/house.house").write_text("\n".join(["ASCII 1.1", *regions, *categories, *objects]))
    else:
        scene_directory = root / "replica/house_1/habitat"
        write_mesh(scene_directory / "mesh_semantic.ply", boxes, range(4), "object_id", z_up=True, quads=True)
        objects = [{"id": index, "class_name": name} for index, name in enumerate(["desk", "comforter", "lamp"])]
        (scene_directory / "info_semantic.json").write_text(json.dumps({"objects": objects}))
    invoke_cli("prepare", "smnet", root, tmp_path / "out", "model.encoder.name=colour", "model.cell=0.1")

    grid_entry = json.loads((tmp_path / "out/semmap_GT_info.json").read_text())["house_1"]
    origin_x, _, origin_z = grid_entry["map_world_shift"]
    with h5py.File(tmp_path / "out/semmap/house_1.h5") as file:
        actual = file["map_semantic"][()]
    expected = np.zeros_like(actual)
    for box, label in [(boxes[1], bed_label), (boxes[0], table_label)]:
        (top, left), (bottom, right) = np.round((box[:, [2, 0]] - (origin_z, origin_x)) / 0.1).astype(int)
        expected[top : bottom + 1, left : right + 1] = label
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("has_boxes", [False, True])
def test_replica_levels_share_one_mesh(has_boxes, tmp_path):
    # A table on the lower level, and a bed directly above it on the upper one
    boxes = np.array([[[-1, 0, 1], [0, 0.7, 2]], [[-1, 0, 1], [0, 3.2, 2]]])
    root = tmp_path / "in"
    scene_directory = root / "replica/apartment_0/habitat"
    write_mesh(scene_directory / "mesh_semantic.ply", boxes, range(2), "object_id", z_up=True, quads=True)
    objects = [{"id": 0, "class_name": "table"}, {"id": 1, "class_name": "bed"}]
    (scene_directory / "info_semantic.json").write_text(json.dumps({"objects": objects}))
    bounding_boxes = {}
    for level in range(2):
        _, frames = render_frames(3, seed=level)
        for _, _, pose in frames:
            pose[1, 3] += 0 if has_boxes else 2.8 * level  # a box takes precedence over the camera's height
        write_frames(root / f"tours/apartment_0_{level}", frames)
        bounds = {"ylo": 2.8 * level, "yhi": 2.8 * level + 2.6}
        bounding_boxes[f"apartment_0_{level}"] = {"center": [0, 0, 0], "sizes": [6, 6, 6], **bounds}
    if has_boxes:
        (root / "houses_dim_replica.json").write_text(json.dumps(bounding_boxes))
    (root / "envs_splits.json").write_text(json.dumps({"test_envs": list(bounding_boxes)}))
    invoke_cli("prepare", "smnet", root, tmp_path / "out", "model.encoder.name=colour", "model.cell=0.1")
    for floor, expected_label in (("apartment_0_0", 7), ("apartment_0_1", 3)):
        with h5py.File(tmp_path / f"out/semmap/{floor}.h5") as file:
            assert np.unique(file["map_semantic"]).tolist() == [0, expected_label]


def test_finetuned_weights_contain_the_unchanged_backbone(dataset_root, tmp_path):
    (dataset_root / "envs_splits.json").unlink()
    for path in sorted(dataset_root.glob("tours/*"))[3:]:
        path.unlink()
    torch.manual_seed(0)
    backbone_state_dict = timm.create_model("test_resnet").state_dict()
    backbone_path = tmp_path / "backbone.safetensors"
    save_file(backbone_state_dict, backbone_path)
    run_directory = tmp_path / "run"
    settings = ["model.encoder.name=test_resnet", f"model.encoder.weights={backbone_path}"]
    settings += ["train.steps=2", "train.workers=0", "model.cell=0.1", "data.crop=100", "data.frames=30"]
    run_process(sys.executable, "train/smnet.py", "finetune", "--data", dataset_root, "--out", run_directory, *settings)
    backbone_path.unlink()
    shutil.rmtree(run_directory / "prepared")

    actual = models.load(run_directory).encoder.network.state_dict()
    torch.testing.assert_close(actual, {key: backbone_state_dict[key] for key in actual}, rtol=0, atol=0)
    result = run_evaluate_command("smnet", run_directory, dataset_root)
    assert result["samples"] == 1
    assert result["scores"]["miou"] == read_metrics(run_directory)[-1]["val/miou"]


def test_errors_in_upstream_files_name_the_cause(tmp_path):
    weights = write_upstream_checkpoint("smnet_small", tmp_path)
    message = invoke_cli("predict", "smnet", weights, RECORDED_DIRECTORY / "tour.h5", "--out", tmp_path, status=2)
    assert "model.encoder.weights=" in message

    root = shutil.copytree(RECORDED_DIRECTORY / "data", tmp_path / "data")
    with h5py.File(root / "training/smnet_training_data_maxHIndices_val.h5", "r+") as file:
        file["indices"][0, 3, 0] = (~file["masks_outliers"][0, 3]).sum()
    assert "torch-scatter" in invoke_cli("evaluate", "smnet", weights, root, status=2)

    config_path = tmp_path / "run.yml"
    config_path.write_text(f"data: {{root: {root}}}\ntraining: {{resume: missing.pkl, load_model: {weights}}}")
    message = run_expecting_error(sys.executable, "train/smnet.py", config_path, "--out", tmp_path / "run")
    assert "missing.pkl: no such file" in message


@pytest.mark.exhaustive
def test_demo_reaches_miou_50(tmp_path):
    run_process(sys.executable, "train/smnet.py", "--out", tmp_path)
    assert read_metrics(tmp_path)[-1]["val/miou"] >= 50
