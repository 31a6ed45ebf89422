"""Comparisons with recorded outputs of the upstream code."""

import json
import shutil
import sys
import zlib

import h5py
import numpy as np
import pytest
import torch

from segwright import models
from segwright.common.state_dict import load_state_dict_checked
from segwright.data.smnet.config import DataConfig
from segwright.data.smnet.crops import open_crop_dataset
from segwright.data.smnet.dataset import FloorDataset
from segwright.data.smnet.ground_truth import MapGrid
from segwright.data.smnet.sequences import compute_habitat_intrinsics, convert_habitat_poses, open_sequence
from segwright.models.losses import compute_cross_entropy
from segwright.models.smnet.config import SemanticMapNetConfig
from segwright.models.smnet.projection import project_depth
from segwright.models.smnet.rednet import RedNet, read_rednet_state_dict
from support.commands import invoke_cli, read_metrics, run_evaluate_command, run_process
from support.recorded import get_external_test_file
from support.rooms import RECORDED_DIRECTORY, write_upstream_checkpoint

RECORDED_DATASET = RECORDED_DIRECTORY / "data"
UPSTREAM_YAML = """
name_experiment: gru
model: {{arch: smnet, finetune: False, n_obj_classes: 13, ego_feature_dim: 64, mem_feature_dim: 8, mem_update: gru}}
data: {{train_split: train, val_split: val, root: {root}, ego_downsample: False, feature_type: lastlayer}}
training:
    train_epoch: {epoch_count}
    batch_size: 2
    n_workers: 0
    print_interval: 1
    optimizer: {{lr: 1e-2, momentum: 0.9, weight_decay: 4.0e-4}}
    scheduler: {{lr_decay_rate: 0.8, lr_epoch_per_decay: 2}}
    resume: {resume}
    load_model: {load_model}
seed: 9876
"""


@pytest.fixture(scope="module")
def rednet_path(tmp_path_factory):
    return write_upstream_checkpoint("rednet", tmp_path_factory.mktemp("rednet"))


@pytest.fixture
def _single_thread():
    """Use one thread, like the recording. On a CPU, the thread count changes these logits by 0.002 via batch norm."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


def assert_close(actual, expected, tolerance):
    np.testing.assert_allclose(actual.detach() if torch.is_tensor(actual) else actual, expected, rtol=0, atol=tolerance)


def read_json(path):
    return json.loads(path.read_text())


def open_crops(root, split):
    return open_crop_dataset(FloorDataset(DataConfig(root=root)), split, "lastlayer", ego_downsample=False)


def write_raw_dataset(root, floor="roomD_0"):
    """Write the recorded sequence and its labeled points as a dataset for `prepare`, and return `root`."""
    shutil.copytree(RECORDED_DATASET / "object_point_clouds", root / "object_point_clouds")
    shutil.copy(RECORDED_DATASET / "houses_dim.json", root)
    (root / "tours").mkdir()
    shutil.copy(RECORDED_DIRECTORY / "tour.h5", root / f"tours/{floor}.h5")
    (root / "envs_splits.json").write_text(json.dumps({"test_envs": [floor]}))
    return root


def test_rednet_features_match(rednet_path):
    recorded = np.load(RECORDED_DIRECTORY / "rednet.npz")
    state_dict = read_rednet_state_dict(rednet_path)
    color = torch.tensor(recorded["rgb"]).permute(0, 3, 1, 2)
    depth = 10 * torch.tensor(recorded["depth"])[None]
    for feature_type, stride in {"encoder": 1, "lastlayer": 5, "scores": 10}.items():
        with torch.device("meta"):
            network = RedNet(feature_type, 13)
        load_state_dict_checked(network, state_dict, rednet_path)
        with torch.no_grad():
            features = network(color, depth)
        assert_close(features[..., ::stride, ::stride], recorded[feature_type], 1e-4)


def test_projection_matches():
    with h5py.File(RECORDED_DIRECTORY / "projector.h5") as file:
        recorded = {name: file[name][()] for name in file}
    poses = convert_habitat_poses(recorded["xyzhe"][:4, :3], recorded["quaternions"])
    assert_close(poses, recorded["camera_to_world"][:4], 1e-5)
    origin = tuple(recorded["map_world_shift"][[0, 2]].tolist())
    intrinsics = compute_habitat_intrinsics(24, 32)
    for index, pose in enumerate(recorded["camera_to_world"].astype(float)):
        projection = project_depth(
            torch.tensor(recorded["depth"][index]), pose, intrinsics, origin, SemanticMapNetConfig()
        )
        cells = np.stack([projection.columns, projection.rows], -1)
        np.testing.assert_array_equal(cells, recorded["cells"][index])
        assert_close(projection.heights + -recorded["map_world_shift"][1], recorded["heights"][index], 1e-5)
        is_on_map = ((cells >= 0) & (cells < recorded["map_size"][::-1])).all(-1)
        np.testing.assert_array_equal(~(projection.inlier_mask.numpy() & is_on_map), recorded["outliers"][index])


def test_grids_match_the_published_ones():
    directory = get_external_test_file("reference/smnet/published")
    boxes = read_json(directory / "houses_dim.json")
    grid_entries = read_json(directory / "semmap_GT_info.json")
    assert len(grid_entries) == 89
    for floor, entry in grid_entries.items():
        actual = MapGrid.from_bounding_box(boxes[floor]["center"], boxes[floor]["sizes"], 0.02)
        expected = MapGrid.from_json(entry)
        assert actual.shape == expected.shape
        assert_close(actual.origin, expected.origin, 1e-9)


def test_ground_truth_map_matches(tmp_path):
    invoke_cli("prepare", "smnet", write_raw_dataset(tmp_path / "in"), tmp_path / "out", "model.encoder.name=colour")
    with (
        h5py.File(tmp_path / "out/semmap/roomD_0.h5") as actual,
        h5py.File(RECORDED_DATASET / "semmap/roomD_0.h5") as expected,
    ):
        for name in expected:
            np.testing.assert_array_equal(actual[name], expected[name], strict=True)
    actual_grid = read_json(tmp_path / "out/semmap_GT_info.json")["roomD_0"]
    expected_grid = read_json(RECORDED_DATASET / "semmap_GT_info.json")["roomD_0"]
    for name in ("dim", "map_world_shift", "y_min_value"):
        assert actual_grid[name] == expected_grid[name]


def get_update_set(cell_indices, colors):
    return {(cell, *color) for cell, color in zip(cell_indices.tolist(), colors.tolist(), strict=True)}


def test_prepared_crops_match(tmp_path):
    """Each pixel's color encodes its index, so the stored features reveal which pixels were selected."""
    source = shutil.copytree(RECORDED_DATASET, tmp_path / "in")
    (source / "tours").mkdir()
    index_image = np.arange(480 * 640, dtype="<u4").view(np.uint8).reshape(480, 640, 4)[..., :3]
    sample_name = "training/smnet_training_data/roomC_0_0.h5"
    with h5py.File(RECORDED_DATASET / sample_name) as sample, h5py.File(source / "tours/roomC_0.h5", "w") as sequence:
        sequence.update({name: sample[name][()] for name in ("depth", "sensor_positions", "sensor_rotations")})
        sequence["rgb"] = np.broadcast_to(index_image, (20, 480, 640, 3))
    with h5py.File(source / sample_name, "w") as sample:
        sample["features_lastlayer"] = np.broadcast_to(index_image.transpose(2, 0, 1), (20, 3, 480, 640))
    invoke_cli("prepare", "smnet", source, tmp_path / "out", "model.encoder.name=colour")

    actual = open_crops(tmp_path / "out", "val").load_sample(0, None)
    expected = open_crops(source, "val").load_sample(0, None)
    assert torch.equal(actual.labels, expected.labels)
    actual_updates = get_update_set(actual.cell_indices, 64 * (actual.features[:, :3] + 2))
    expected_updates = get_update_set(expected.cell_indices, expected.features.round())
    assert len(actual_updates & expected_updates) >= 0.999 * len(actual_updates | expected_updates)
    with h5py.File(tmp_path / "out/crops/roomC_0.h5") as file:
        assert file["features"].nbytes == 2 * actual.features.numel()  # only the updates inside the crop are stored


def test_sequence_projection_matches():
    sequence = open_sequence(RECORDED_DIRECTORY / "tour.h5", DataConfig())
    grid = MapGrid.from_json(read_json(RECORDED_DATASET / "semmap_GT_info.json")["roomD_0"])
    with h5py.File(get_external_test_file("reference/smnet/data/test_data/projections/roomD_0.h5")) as recorded:
        for index in range(len(sequence)):
            _, depth, pose, intrinsics = sequence.read_frame(index)
            projection = project_depth(torch.tensor(depth), pose, intrinsics, grid.origin, SemanticMapNetConfig())
            inlier_mask = ~recorded["mask_outliers"][index]
            cells = np.stack([projection.columns, projection.rows], -1)
            has_same_cell = (cells == recorded["proj_world_to_map"][index]).all(-1)
            assert ((projection.inlier_mask.numpy() == inlier_mask) & (has_same_cell | ~inlier_mask)).mean() >= 0.9999
            assert_close(projection.heights[inlier_mask], recorded["heights"][index][inlier_mask], 1e-5)


# The weights' manifest, the samples' indices, and the frames per sample
CROP_CASES = {
    "gru_eval": ("smnet", [0, 1], 20),
    "gru_train": ("smnet", [0], 20),
    "lstm_train": ("smnet_lstm", [0, 1], 6),
    "replace_train": ("smnet_replace", [0, 1], 6),
    "gru_fullsize_eval": ("smnet", [1], 4),
}


def truncate_samples(root, frame_count, *, full_size_features):
    """Keep the first `frame_count` frames of each training sample, optionally with random 240×320 feature maps."""
    for path in root.glob("training/**/*[0n].h5"):
        frames = np.s_[:, :frame_count] if "maxH" in path.name else np.s_[:frame_count]
        with h5py.File(path, "r+") as file:
            for name in {"indices", "masks_outliers", "features_lastlayer"} & set(file):
                file[name] = file.pop(name)[frames]
            if full_size_features and "features_lastlayer" in file:
                noise = np.random.RandomState(zlib.crc32(b"smnet/features")).random_sample((frame_count, 64, 240, 320))
                del file["features_lastlayer"]
                file["features_lastlayer"] = (0.5 + 12**0.5 * (noise - 0.5)).astype(np.float32)


@pytest.mark.usefixtures("_single_thread")
@pytest.mark.parametrize("case", CROP_CASES)
def test_crop_logits_and_gradients_match(case, tmp_path):
    manifest_name, sample_indices, frame_count = CROP_CASES[case]
    is_training = "train" in case
    recorded = h5py.File(get_external_test_file("reference/smnet/train.h5"))[case]
    root = shutil.copytree(RECORDED_DATASET, tmp_path / "data")
    if frame_count < 20:
        truncate_samples(root, frame_count, full_size_features="fullsize" in case)
    crops = open_crops(root, "train")
    batch = crops.collate([crops.load_sample(index, None) for index in sample_indices])
    model = models.load(write_upstream_checkpoint(manifest_name, tmp_path)).train(is_training)
    with torch.set_grad_enabled(is_training):
        logits = model(*batch.model_inputs)
        loss = compute_cross_entropy(*batch.select_observed(logits))

    np.testing.assert_array_equal(batch.cell_indices.sort().values, np.flatnonzero(recorded["observed"]))
    assert_close(logits[..., ::7, ::7], recorded["logits_s7"], 2e-4)
    assert_close(loss, recorded["loss"], 1e-5)
    assert (logits.argmax(1).numpy() == recorded["argmax"][()]).mean() >= 0.999
    if is_training:
        loss.backward()
        for name, parameter in model.named_parameters():
            expected_norm = recorded[f"grad_norm/{name}"][()]
            assert_close(parameter.grad.norm(), expected_norm, 1e-3 * expected_norm)
            if name in recorded["grad"]:
                assert_close(parameter.grad, recorded[f"grad/{name}"], 1e-3 * expected_norm)
        for name, expected_buffer in recorded["after"].items():
            assert_close(model.get_buffer(name), expected_buffer, 2e-4)


@pytest.mark.parametrize(
    ("case", "manifest_name"), [("gru", "smnet"), ("lstm", "smnet_lstm"), ("gru_every4", "smnet_small")]
)
def test_full_floor_map_matches(case, manifest_name, tmp_path):
    reference = get_external_test_file("reference/smnet")
    weights = write_upstream_checkpoint(manifest_name, tmp_path)
    output_directory = tmp_path / "out"
    arguments = ("--split", "test", "--out", output_directory, f"model.ego_downsample={'every4' in case}")
    result = run_evaluate_command("smnet", weights, reference / "data", *arguments)
    with h5py.File(output_directory / "semmap/roomD_0.h5") as actual, h5py.File(reference / "test.h5") as file:
        expected = file[case]
        assert_close(actual["scores"][:, ::7, ::7], expected["scores_s7"], 1e-4)
        assert (actual["semmap"][()] == expected["semmap"][()]).mean() >= 0.999
        for name in {"observed_map", "height_map"} & set(expected):
            np.testing.assert_array_equal(actual[name], expected[name], strict=True)
    assert run_evaluate_command("smnet", output_directory, reference / "data")["counts"] == result["counts"]


@pytest.mark.slow
def test_map_from_raw_frames_matches(rednet_path, tmp_path):
    weights = write_upstream_checkpoint("smnet", tmp_path)
    arguments = ("--split", "test", "--out", tmp_path / "out", f"model.encoder.weights={rednet_path}")
    invoke_cli("evaluate", "smnet", weights, write_raw_dataset(tmp_path / "in"), *arguments)
    recorded = np.load(RECORDED_DIRECTORY / "end_to_end.npz")
    with h5py.File(tmp_path / "out/semmap/roomD_0.h5") as actual:
        assert (actual["semmap"][()] == recorded["semmap"])[recorded["observed_map"]].mean() >= 0.999
        errors = np.abs(actual["scores"][:, ::14, ::14] - recorded["scores"])
        assert np.median(errors[:, recorded["observed_map"][::14, ::14]]) <= 1e-4


def train_from_upstream_yaml(run_directory, epoch_count, load_model="", resume=""):
    """Return the run's logged rows, which alternate between training and validation."""
    config_path = run_directory.with_suffix(".yml")
    config_path.write_text(
        UPSTREAM_YAML.format(
            root=RECORDED_DATASET / "training", epoch_count=epoch_count, load_model=load_model, resume=resume
        )
    )
    run_process(sys.executable, "train/smnet.py", config_path, "--out", run_directory)
    return read_metrics(run_directory)


@pytest.mark.slow
def test_upstream_yaml_reproduces_the_recorded_run(tmp_path):
    weights = write_upstream_checkpoint("smnet_small", tmp_path)
    logged_rows = train_from_upstream_yaml(tmp_path / "run", 4, load_model=weights)
    recorded = read_json(RECORDED_DIRECTORY / "training_run.json")
    score_names = {"mIoU": "miou", "mRecall": "mean_recall", "mPrecision": "mean_precision", "Overall_Acc": "accuracy"}
    for split, split_rows in (("train", logged_rows[::2]), ("val", logged_rows[1::2])):
        assert_close([row[f"{split}/loss"] for row in split_rows], recorded[f"loss/{split}_loss"], 1e-3)
        for upstream_name, name in score_names.items():
            fractions = [row[f"{split}/{name}"] / 100 for row in split_rows]
            assert_close(fractions, recorded[f"{split}_metrics/{upstream_name}"], 2e-3)
    assert_close([row["train/lr"] for row in logged_rows[::2]], recorded["lr"], 1e-12)


@pytest.mark.exhaustive
def test_resuming_an_upstream_checkpoint_matches_an_uninterrupted_run(tmp_path):
    upstream_checkpoint = get_external_test_file("reference/smnet/ckpt_model.pkl")
    resumed_rows = train_from_upstream_yaml(tmp_path / "resumed", 6, resume=upstream_checkpoint)
    initial_weights = write_upstream_checkpoint("smnet_small", tmp_path)
    uninterrupted_rows = train_from_upstream_yaml(tmp_path / "uninterrupted", 6, load_model=initial_weights)
    assert [row["step"] for row in resumed_rows] == [5, 5, 6, 6]
    for actual, expected in zip(resumed_rows, uninterrupted_rows[8:], strict=True):
        for name in {"train/loss", "train/lr", "val/loss"} & set(expected):
            assert actual[name] == pytest.approx(expected[name], rel=1e-3)


@pytest.mark.parametrize(("convention", "case"), [("matterport", "all_classes"), ("replica", "ignore_class_5")])
def test_scores_match(convention, case, tmp_path):
    (tmp_path / "data/semmap").mkdir(parents=True)
    (tmp_path / "maps").mkdir()
    with h5py.File(RECORDED_DIRECTORY / "metrics.h5") as file:
        floors = dict(file)
        if convention == "replica":
            floors["room_2"] = file["a"]  # the scene that this convention excludes
        for floor, group in floors.items():
            with h5py.File(tmp_path / f"data/semmap/{floor}.h5", "w") as ground_truth:
                ground_truth["map_semantic"] = group["map_semantic"][()]
            with h5py.File(tmp_path / f"maps/{floor}.h5", "w") as prediction:
                prediction["semmap"] = group["semmap"][()]
                prediction["observed_map"] = group["observed_map"][()]
        observed_labels = file["b/map_semantic"][()][file["b/observed_map"][()]]
    result = run_evaluate_command(
        "smnet", tmp_path / "maps", tmp_path / "data", f"eval.convention={convention}", "--out", tmp_path / "out"
    )
    recorded = read_json(RECORDED_DIRECTORY / "metrics.json")
    scores = result["scores"]
    counts = result["counts"]

    assert counts["confusion"] == recorded["all_classes"]["confusion"]
    for count_name in ("pn", "pd", "rn", "rd"):
        expected_counts = np.add(recorded["boundary_counts_a"][count_name], recorded["boundary_counts_b"][count_name])
        assert counts[f"boundary_{count_name}"][1:] == expected_counts.tolist()
    for score_name in ("iou", "recall", "precision", "boundary_f1"):
        class_names = counts["classes"][1:] if score_name == "boundary_f1" else counts["classes"]
        expected = [value and pytest.approx(100 * value, abs=1e-7) for value in recorded[case][score_name]]
        assert [scores.get(f"{class_name}_{score_name}") for class_name in class_names] == expected
        mean_name = "miou" if score_name == "iou" else f"mean_{score_name}"
        assert_close(scores[mean_name] / 100, recorded[case][f"mean_{score_name}"], 1e-9)
    assert_close(scores["accuracy"] / 100, recorded[case]["accuracy"], 1e-9)
    assert "plant, counter, sink" in result["protocol"]["left_out_of_mean_boundary_f1"]
    with h5py.File(tmp_path / "out/evaluation_metrics.h5") as file:
        assert sorted(file) == ["a_gt", "a_pred", "b_gt", "b_pred"]
        np.testing.assert_array_equal(file["b_gt"], observed_labels)
