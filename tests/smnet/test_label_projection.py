"""Maps from the per-frame labels of an image model, and scoring the maps that `predict` wrote."""

import json
import shutil

import h5py
import numpy as np
import pytest
import torch

from segwright import UserError, load_predictor, models
from segwright.common.checkpoint import Checkpoint, ModelMetadata, write_checkpoint
from segwright.data.smnet.synthetic import CLASS_NAMES, write_synthetic_dataset
from segwright.models.smnet.config import LabelProjectorConfig
from segwright.models.smnet.label_projector import LabelProjector
from segwright.models.spec import ModelIO
from support.commands import invoke_cli, run_evaluate_command
from support.rooms import INTRINSICS, render_frames, write_frames

# At a height of 2 m, with the image's right along x and its bottom along z
DOWNWARD_POSE = np.array([[1, 0, 0, 0], [0, 0, -1, 2], [0, 1, 0, 0], [0, 0, 0, 1.0]])


@pytest.fixture(scope="module")
def dataset_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("rooms") / "rooms"
    write_synthetic_dataset(root, room_count=2)
    return root


def write_image_weights(path, class_names, constant_label=None):
    """Write an untrained image model. With `constant_label`, it predicts that class everywhere."""
    torch.manual_seed(0)
    spec = models.get_model_table("imagenet_s")["linear"]
    config = spec.config_class(backbone="test_resnet", pretrained=False, output_stride=8)
    model = spec.build_model(config, ModelIO(3, len(class_names)))
    if constant_label is None:  # without batch-norm statistics, one class would win everywhere
        images = torch.from_numpy(np.stack([color for color, _, _ in render_frames(3)[1]])).permute(0, 3, 1, 2)
        torch.optim.swa_utils.update_bn([images], model)
    state_dict = model.state_dict()
    for key in model.get_class_axes():
        state_dict[key] = torch.randn_like(state_dict[key]) * (1 if state_dict[key].ndim > 1 else 0)
        if constant_label is not None and state_dict[key].ndim == 1:
            state_dict[key].view(len(class_names), -1)[constant_label] = 1e4
    metadata = ModelMetadata("imagenet_s", config.model_dump(mode="json"), {"short_side": 32}, tuple(class_names))
    write_checkpoint(Checkpoint(metadata, state_dict), path)
    return path


def create_projector():
    """Return a projector for frames whose red channel is the label."""
    return LabelProjector(LabelProjectorConfig(), torch.nn.Identity(), lambda image: image[..., 0], 6)


@pytest.mark.parametrize(
    ("views", "expected_votes"),
    [
        ([(1, 0.70), (2, 0.72), (1, 0.69)], [0, 2, 1]),  # noise in the depth does not decide
        ([(1, 0.0), (1, 0.0), (2, 0.7)], [0, 0, 1]),  # the floor, and then the table above it
        ([(2, 0.7), (1, 0.0), (1, 0.0)], [0, 0, 1]),
    ],
)
def test_top_surface_votes(views, expected_votes):
    projector = create_projector()
    for label, height in views:
        projector.add_frame(np.full((1, 1, 3), label, np.uint8), np.array([[2 - height]]), DOWNWARD_POSE, np.eye(3))
    votes = np.zeros((6, 1, 1))
    result = projector.map(votes)
    assert votes[:3, 0, 0].tolist() == expected_votes
    assert result.labels.item() == np.argmax(expected_votes)
    assert result.colours[0, 0, 0] == max(views, key=lambda view: view[1])[0]
    assert result.heights.item() == pytest.approx(max(height for _, height in views), abs=1e-3)


@pytest.mark.parametrize("turn_count", range(4))
def test_image_model_sees_upright_frames(turn_count):
    def label_image(image):
        np.testing.assert_array_equal(image, upright_color)
        return image[..., 0]

    upright_color = np.random.default_rng(0).integers(6, size=(6, 8, 3), dtype=np.uint8)
    color = np.rot90(upright_color, turn_count)
    quarter_turn = np.array([[0, -1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    pose = np.diag([1.0, -1, -1, 1]) @ np.linalg.matrix_power(quarter_turn, turn_count)
    intrinsics = np.array([[20, 0, (color.shape[1] - 1) / 2], [0, 20, (color.shape[0] - 1) / 2], [0, 0, 1]])
    projector = LabelProjector(LabelProjectorConfig(), torch.nn.Identity(), label_image, 6)
    projector.add_frame(color, np.full(color.shape[:2], 2.0), pose, intrinsics)
    result = projector.map()
    assert result.labels[result.observed].tolist() == upright_color[0, :, 0].tolist()  # the top row is the highest


@pytest.mark.parametrize("class_count", [4, 300])
def test_command_and_predictor_give_the_same_map(class_count, tmp_path):
    class_names = [f"thing {index}" for index in range(class_count)]
    weights = write_image_weights(tmp_path / "image.safetensors", class_names, 299 if class_count > 256 else None)
    _, frames = render_frames(3)
    arguments = ["predict", "smnet", weights, write_frames(tmp_path / "scan", frames), "--out", tmp_path / "out"]
    invoke_cli(*arguments, "model.cell=0.1")
    predictor = load_predictor(weights, task="smnet", model={"cell": 0.1})
    for frame in frames:
        result = predictor.predict(*frame, INTRINSICS)
    with h5py.File(tmp_path / "out/semmap/scan.h5") as file:
        np.testing.assert_array_equal(file["semmap"], result.labels)
        assert list(file["classes"].asstr()) == class_names
    labels = set(result.labels[result.observed].tolist())
    if class_count > 256:
        assert labels == {299}
    else:
        assert len(labels) > 1
    assert result.to_image().size == result.labels.shape[::-1]
    assert "finished before" in invoke_cli(*arguments, "model.cell=0.1")
    assert "finished before" not in invoke_cli(*arguments, "model.cell=0.1", "image.data.short_side=48")


def test_classes_are_matched_by_name(dataset_root, tmp_path):
    class_names = ["wall", f"{CLASS_NAMES[3].upper()}, synonym", "desk"]
    weights = write_image_weights(tmp_path / "image.safetensors", class_names, constant_label=1)

    def list_predicted_classes(result):
        return np.flatnonzero(np.sum(result["counts"]["confusion"], 0)).tolist()

    result = run_evaluate_command("smnet", weights, dataset_root, "model.cell=0.1", "--out", tmp_path / "out")
    assert list_predicted_classes(result) == [3]
    assert result["protocol"]["counted_as_background"] == "wall, desk"
    assert run_evaluate_command("smnet", tmp_path / "out", dataset_root)["counts"] == result["counts"]

    weights = write_image_weights(tmp_path / "other.safetensors", ["wall", "desk"], constant_label=1)
    assert "eval.label_map" in invoke_cli("evaluate", "smnet", weights, dataset_root, status=2)
    result = run_evaluate_command("smnet", weights, dataset_root, f"eval.label_map={{desk: {CLASS_NAMES[2]}}}")
    assert list_predicted_classes(result) == [2]
    with pytest.raises(UserError, match="holds weights of imagenet_s, not of esr"):
        load_predictor(weights, task="esr")


@pytest.mark.parametrize(("tour_name", "input_name"), [("tours/scan", "."), ("tours/val/scan", "tours/val/scan")])
def test_predict_reads_the_frame_format_of_the_dataset(tour_name, input_name, color_weights, tmp_path):
    def count_observed_cells(*settings):
        invoke_cli("predict", "smnet", color_weights, root / input_name, "--out", tmp_path / "maps", *settings)
        with h5py.File(tmp_path / "maps/semmap/scan.h5") as file:
            return file["observed_map"][()].sum()

    root = tmp_path / "rooms"
    write_frames(root / tour_name, render_frames(3)[1])
    expected_count = count_observed_cells("data.max_depth=2")
    full_count = count_observed_cells()
    assert expected_count < full_count
    (root / "prepare.yaml").write_text("data: {max_depth: 2}")
    assert count_observed_cells() == expected_count
    assert count_observed_cells("data.max_depth=50") == full_count


def test_predicted_maps_score_like_the_weights_on_their_grid(dataset_root, color_weights, tmp_path):
    root = shutil.copytree(dataset_root, tmp_path / "rooms")
    (root / "tours/val").mkdir()
    (root / "tours/room000_0.h5").rename(root / "tours/val/room000_0.h5")
    weights = write_image_weights(tmp_path / "image.safetensors", CLASS_NAMES)
    invoke_cli("predict", "smnet", weights, root, "--out", tmp_path / "maps", "model.cell=0.125")
    (root / "houses_dim.json").write_text(json.dumps({"room000_0": {"center": [0.03, 0, -0.05], "sizes": [8, 3, 9]}}))
    actual = run_evaluate_command("smnet", tmp_path / "maps", root)
    # The cells of `predict` are centered at multiples of the cell size, as those of this box are.
    (root / "houses_dim.json").write_text(json.dumps({"room000_0": {"center": [0, 0, 0], "sizes": [8, 3, 9]}}))
    assert np.count_nonzero(np.sum(actual["counts"]["confusion"], 0)) > 1
    assert actual["counts"] == run_evaluate_command("smnet", weights, root, "model.cell=0.125")["counts"]

    invoke_cli("predict", "smnet", color_weights, dataset_root, "--out", tmp_path / "trained")
    invoke_cli("prepare", "smnet", dataset_root, tmp_path / "prepared")
    exact = run_evaluate_command("smnet", tmp_path / "trained", dataset_root)
    shifted = run_evaluate_command("smnet", tmp_path / "trained", tmp_path / "prepared")
    assert np.sum(shifted["counts"]["confusion"], 0).tolist() == np.sum(exact["counts"]["confusion"], 0).tolist()
    assert "shifted_by_up_to_half_a_cell" in shifted["protocol"].keys() - exact["protocol"].keys()
    assert "has cells of 0.125 m" in invoke_cli("evaluate", "smnet", tmp_path / "maps", tmp_path / "prepared", status=2)
