"""Point Transformer V3's preprocessing, augmentations, test protocols and benchmark layouts."""

import numpy as np
import pytest
import torch

from segwright import load_predictor
from segwright.common.errors import UserError
from segwright.data.minkowski import preprocess
from segwright.data.minkowski.benchmarks import POINTCEPT_S3DIS_CLASS_NAMES, PTV3_SCANNET, SONATA_SCANNET
from segwright.data.minkowski.config import DatasetInfo
from segwright.data.minkowski.point_dataset import create_training_dataset
from segwright.data.minkowski.preprocess import Preprocessor
from segwright.data.minkowski.readers import read_table
from segwright.data.minkowski.splits import resolve_evaluation_split
from segwright.train.engine.optim import create_momentum_schedule, create_schedule
from segwright.train.recipes.minkowski import RECIPES
from support import ptv3_data
from support.clouds import evaluate_weights
from support.commands import invoke_cli
from support.point_files import UTM_OFFSET
from support.pointcept import write_encoder_files

POINTS = np.array([[1.001, 2, 3], [1.003, 2.001, 3.001], [1.111, 2.21, 3.05], [1.311, 2.41, 3.11]])
COLORS = np.array([[255, 0, 51], [9, 9, 9], [0, 255, 0], [0, 0, 0]], np.uint8)
NORMALS = np.eye(3)[[0, 0, 1, 2]]
KEPT_INDICES = [0, 2, 3]
CENTERED_POINTS = POINTS[KEPT_INDICES] - (1.156, 2.205, 3)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """The paths of tiny files in the published layouts, by name."""
    directory = tmp_path_factory.mktemp("weights")
    paths = {"encoder": directory / "sonata.pth"}
    for name, sizes in {"scannet": (6, 20), "s3dis": (6, 13), "nuscenes": (4, 16)}.items():
        paths[name] = ptv3_data.write_tiny_model(directory / f"{name}.pth", *sizes)
    for variant in ("sonata", "concerto_base", "utonia"):
        paths[variant] = ptv3_data.write_tiny_encoder(directory, variant)[1]
    encoder_state = ptv3_data.create_tiny_state(9, 20, variant="sonata", decoder=False)
    paths["outdoor"] = write_encoder_files(encoder_state, directory, "concerto_large_outdoor")[1]
    return paths


@pytest.fixture(scope="module")
def scannet_root(tmp_path_factory):
    return ptv3_data.write_raw_scannet(tmp_path_factory.mktemp("scannet"))


def record_passes(predictor):
    """Replace the network by a function of each row's first channels, and return the list of its inputs."""
    passes = []

    def compute_logits(coords, feats, _colors):
        passes.append((coords, feats))
        return torch.nn.functional.pad(feats[:, :4], (0, len(predictor.class_names) - 4))

    predictor.model.forward = compute_logits
    return passes


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("scannet", [COLORS[KEPT_INDICES] / 127.5 - 1, np.eye(3)]),
        ("sonata", [CENTERED_POINTS, COLORS[KEPT_INDICES] / 255, np.eye(3)]),
        ("utonia", [CENTERED_POINTS / 2, COLORS[KEPT_INDICES] / 255, np.eye(3)]),
    ],
)
def test_room_inputs_are_those_of_the_published_file(name, expected, weights):
    inputs = load_predictor(weights[name], "cpu").preprocess(POINTS + UTM_OFFSET, COLORS, NORMALS).inputs
    assert inputs.coords.tolist() == [[0, 0, 0, 0], [0, 5, 11, 2], [0, 15, 21, 5]]
    np.testing.assert_allclose(inputs.feats, np.hstack(expected), atol=1e-6)


def test_nuscenes_inputs_stay_in_the_sensor_frame(weights):
    predictor = load_predictor(weights["nuscenes"], "cpu")
    feats = predictor.preprocess(POINTS, intensity=COLORS[:, 0]).inputs.feats
    np.testing.assert_allclose(feats, np.column_stack([POINTS, COLORS[:, 0] / 255])[KEPT_INDICES], atol=1e-6)
    assert predictor.class_labels == (9, 14, 15, 17, 18, 21, 2, 12, 22, 23, 24, 25, 26, 27, 28, 30)
    with pytest.raises(UserError, match="sensor's frame"):
        predictor.predict(POINTS + UTM_OFFSET, intensity=COLORS[:, 0])


def test_outdoor_encoder_gets_scaled_coordinates_in_the_sensor_frame(weights):
    points = np.array([[10.01, 2.01, -1.49], [10.04, 2.04, -1.46], [20.01, 2.01, -1.49]])
    inputs = load_predictor(weights["outdoor"], "cpu").preprocess(points).inputs
    assert inputs.coords[:, 1].tolist() == [0, 200]
    np.testing.assert_allclose(inputs.feats, np.pad(0.2 * points[[0, 2]], ((0, 0), (0, 6))), atol=1e-6)


@pytest.mark.parametrize(("name", "normal_length"), [("sonata", 1), ("concerto_base", 0), ("utonia", 0)])
def test_missing_colors_are_zeros_and_missing_normals_depend_on_the_file(name, normal_length, weights):
    feats = load_predictor(weights[name], "cpu").preprocess(ptv3_data.generate_surface(0)[0]).inputs.feats
    assert not feats[:, 3:6].any()
    np.testing.assert_allclose(feats[:, 6:].norm(dim=1), normal_length, atol=1e-6)


def test_up_axis_is_rotated_to_z(weights):
    expected = load_predictor(weights["sonata"], "cpu").preprocess(POINTS, COLORS, NORMALS).inputs
    predictor = load_predictor(weights["sonata"], "cpu", data={"up": "y"})
    normal_fields = dict(zip(("nx", "ny", "nz"), NORMALS[:, [1, 2, 0]].T, strict=True))
    torch.testing.assert_close(predictor.preprocess(POINTS[:, [1, 2, 0]], COLORS, **normal_fields).inputs, expected)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("encoder", {}, "without a classifier"),
        ("scannet", {"eval": {"protocol": "scannet", "votes": 2}}, "Remove eval.votes"),
        ("scannet", {"eval": {"protocol": "points"}}, "A voxel has 1,200 points"),
        ("s3dis", {"data": {"classes": "a,b"}}, "data.class_order"),
        ("scannet", {"data": {"sampling": "voxel"}}, "normal needs data.sampling=point"),
    ],
)
def test_unusable_settings_are_refused(name, settings, message, weights):
    with pytest.raises(UserError, match=message):
        load_predictor(weights[name], "cpu", **settings).predict(POINTS.repeat(600, 0))


@pytest.mark.parametrize(("protocol", "view_count"), [("points", 1), ("scannet", 13), ("s3dis", 10)])
def test_protocol_gives_each_point_its_own_prediction(protocol, view_count, weights):
    predictor = load_predictor(weights["scannet"], "cpu", eval={"protocol": protocol})
    passes = record_passes(predictor)
    points = np.vstack([POINTS[0], POINTS[0], [np.nan] * 3, POINTS[3]])
    normals = np.eye(3)[[2, 2, 2, 2]]
    result = predictor.predict(points, COLORS, normals)
    assert len(passes) == 2 * view_count
    expected = torch.nn.functional.pad(torch.from_numpy(COLORS / 127.5 - 1), (0, 17)).softmax(1)
    np.testing.assert_allclose(result.probabilities[[0, 1, 3]], expected[[0, 1, 3]], rtol=1e-5)
    assert result.labels[2] == 255


def test_protocol_views_rotate_normals_and_scale_points(weights):
    predictor = load_predictor(weights["sonata"], "cpu", eval={"protocol": "scannet"})
    passes = record_passes(predictor)
    predictor.predict(np.array([[0, 0, 0], [2, 0, 0.0]]), normals=np.array([[-1, 0, 0], [1, 0, 0.0]]))
    scales = [1] * 4 + [0.95] * 4 + [1.05] * 4 + [1]
    for (_, feats), scale in zip(passes, scales, strict=True):
        np.testing.assert_allclose(feats[:, :3], scale * feats[:, 6:], atol=1e-6)
    assert [int(feats[0, 6:].abs().argmax()) for _, feats in passes] == [0, 1] * 6 + [0]


def test_nuscenes_protocol_shares_predictions_within_half_voxels(weights):
    predictor = load_predictor(weights["nuscenes"], "cpu", eval={"protocol": "nuscenes"})
    record_passes(predictor)
    points = np.array([[0.001, 0, 0], [0.02, 0, 0], [0.04, 0, 0]])
    probabilities = predictor.predict(points, intensity=np.array([0, 100, 200])).probabilities
    assert probabilities[0, 3] == probabilities[1, 3] < probabilities[2, 3]


def test_votes_average_rotations(weights):
    predictor = load_predictor(weights["scannet"], "cpu", eval={"votes": 2})
    record_passes(predictor)
    probabilities = predictor.predict(POINTS[KEPT_INDICES], normals=np.eye(3)).probabilities
    assert probabilities[0, 3] == pytest.approx((np.e / (19 + np.e) + 1 / (19 * np.e + 1)) / 2)
    assert probabilities[1, 3] == pytest.approx(1 / 20)


def test_large_scene_gets_features_for_each_centered_tile(weights, monkeypatch):
    monkeypatch.setattr(preprocess, "MAX_SCENE_FEATURES", 1000)
    rng = np.random.default_rng(0)
    points = np.indices((100, 40, 1)).reshape(3, -1).T * 0.03
    colors = rng.integers(256, size=points.shape)
    predictor = load_predictor(weights["utonia"], "cpu", data={"tile": 1500})
    passes = record_passes(predictor)
    probabilities = predictor.predict(points, colors).probabilities
    np.testing.assert_allclose(np.log(probabilities[:, 3] / probabilities[:, 4]), colors[:, 0] / 255, atol=1e-5)
    assert len(passes) > 2
    for _, feats in passes:
        assert len(feats) <= 1500
        np.testing.assert_allclose(feats[:, :2].amin(0), -feats[:, :2].amax(0), atol=1e-6)


def create_dataset(root, config, **augmentation):
    config = config.apply_overrides({"root": root, "augment": augmentation})
    preprocessor = Preprocessor(config, DatasetInfo.from_config(config), is_4d=False)
    return create_training_dataset(resolve_evaluation_split(config, "train"), preprocessor)


def test_augmented_normals_stay_normal_to_the_surface(tmp_path):
    points = np.random.default_rng(0).uniform(-0.3, 0.3, (500, 3))
    normal = np.array([0.6, 0.48, 0.64])
    points -= np.outer(points @ normal, normal)
    np.savez(tmp_path / "train.npz", points=points, normals=np.tile(normal, (500, 1)), labels=np.ones(500))
    (tmp_path / "train.txt").write_text("train.npz")
    dataset = create_dataset(tmp_path, SONATA_SCANNET, elastic=(), jitter=0, tilt=20)
    normals = []
    for seed in range(8):
        feats = dataset.load_sample(0, np.random.default_rng(seed)).inputs.feats
        assert (feats[:, :3] * feats[:, 6:]).sum(1).std() < 1e-6
        assert (feats[:, 8] > 0).all()
        normals.append(feats[0, 6:])
    assert torch.stack(normals).std(0)[:2].min() > 0.2


def test_sample_depends_only_on_its_seed_and_respects_the_crop(scannet_root):
    dataset = create_dataset(scannet_root, SONATA_SCANNET, sphere_voxels=50)
    first, other, repeated = (dataset.load_sample(0, np.random.default_rng(seed)) for seed in (0, 1, 0))
    torch.testing.assert_close(first.inputs, repeated.inputs, rtol=0, atol=0)
    assert not torch.equal(first.inputs.feats, other.inputs.feats)
    assert len(first.labels) == 50
    positions = first.inputs.feats[:, :3]
    assert torch.pdist(positions).max() < 0.3
    np.testing.assert_allclose(positions[:, :2].amin(0), -positions[:, :2].amax(0), atol=1e-6)
    assert (positions / 0.02 - first.inputs.coords[:, 1:]).std(0).max() < 0.4  # each point lies in its cell


@pytest.mark.parametrize(("mix", "cloud_count"), [(0, 3), (1, 2)])
def test_mix3d_merges_pairs_into_distinct_cells(mix, cloud_count, scannet_root):
    dataset = create_dataset(scannet_root, PTV3_SCANNET, mix=mix)
    samples = [dataset.load_sample(0, np.random.default_rng(seed)) for seed in range(3)]
    cells = [set(map(tuple, sample.inputs.coords[:, 1:].tolist())) for sample in samples]
    assert cells[0] & cells[1]
    batch = dataset.collate(samples)
    expected_cells = [cells[0] | cells[1], cells[2]] if mix else cells
    assert batch.inputs.coords[:, 0].bincount().tolist() == list(map(len, expected_cells))
    assert len(batch.inputs.coords.unique(dim=0)) == len(batch.labels)
    assert batch.inputs.coords[:, 0].max() == cloud_count - 1


@pytest.mark.parametrize(
    ("recipe", "warmup", "final_factor"), [("ptv3_scannet", 0.05, 1e3), ("ptv3_nuscenes", 0.04, 100)]
)
def test_schedule_equals_pytorch_one_cycle(recipe, warmup, final_factor):
    config = RECIPES[recipe].optimizer
    optimizer = torch.optim.AdamW([torch.zeros(1)])
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, config.lr, 210, pct_start=warmup, div_factor=10, final_div_factor=final_factor
    )
    for step in range(210):
        assert create_schedule(config, 1, 1)(step, 210) == pytest.approx(optimizer.param_groups[0]["lr"], rel=1e-9)
        assert create_momentum_schedule(config)(step, 210) == pytest.approx(optimizer.param_groups[0]["betas"][0])
        optimizer.step()
        scheduler.step()


def test_class_colors_are_refused_as_an_input(tmp_path):
    points, _, labels, _ = ptv3_data.generate_surface(0)
    np.savez(tmp_path / "a.npz", points=points, labels=labels, colors=np.eye(3, dtype=np.uint8)[labels] * 200)
    settings = ("data.sampling=point", "data.features=colour,normal")
    output = invoke_cli("check", "minkowski", tmp_path / "a.npz", "--out", tmp_path / "check", *settings, status=2)
    assert "a copy of the labels" in " ".join(output.split())


def test_raw_and_prepared_scannet_give_the_same_result(weights, scannet_root, tmp_path):
    expected = evaluate_weights(weights["scannet"], scannet_root)
    assert expected["samples"] == 3
    assert "normals" not in expected["protocol"]
    invoke_cli("prepare", "minkowski", scannet_root, tmp_path / "data", "normals=false")
    invoke_cli("prepare", "minkowski", scannet_root, tmp_path / "data")
    assert "estimated" in evaluate_weights(weights["scannet"], tmp_path / "data")["protocol"]["normals"]
    invoke_cli("prepare", "minkowski", scannet_root, tmp_path / "new")
    assert evaluate_weights(weights["scannet"], tmp_path / "new")["scores"] == pytest.approx(
        expected["scores"], rel=1e-3
    )


def test_s3dis_has_pointcept_class_order_in_every_layout(weights, tmp_path):
    raw_root = ptv3_data.write_raw_s3dis(tmp_path / "raw")
    invoke_cli("prepare", "minkowski", raw_root, tmp_path / "prepared", "normals=true")
    assert (read_table(tmp_path / "prepared/Area_5/copyRoom_1.ply", PTV3_SCANNET).columns["nz"] > 0.8).all()
    ptv3_data.write_pointcept_scenes(tmp_path / "pointcept", ["Area_1/office_1", "Area_5/office_1"], (1, 12))
    for name in ("raw", "prepared", "pointcept"):
        counts = evaluate_weights(weights["s3dis"], tmp_path / name)["counts"]
        assert counts["classes"] == list(POINTCEPT_S3DIS_CLASS_NAMES)
        assert np.sum(counts["point_confusion"], 1).tolist() == [0, 200, *[0] * 10, 200]
