"""The scores that `evaluate` shows for a user's data, and the colors of the classes."""

import json
import sys

import cv2
import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import pdist

from segwright import load_predictor
from segwright.data.imagenet_s.benchmark import read_subset_classes
from segwright.data.io.images import encode_rgb_mask
from segwright.evaluate.imagenet_s.visualize import MaskVisualizer, create_palette
from support.commands import invoke_cli, run_process
from support.masks import create_mask, create_pixels, save_image, write_dataset, write_random_weights

CLASS_NAMES = ("sky", "road", "tree", "car", "traffic.sign")


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return write_random_weights(tmp_path_factory.mktemp("weights") / "vit.safetensors", CLASS_NAMES, len(CLASS_NAMES))


def predict_palette(weights, directory, *settings):
    """Return the palette of a predicted mask, as a list of [red, green, blue]."""
    path = directory / "photo.png"
    if not path.exists():
        save_image(create_pixels(0), path)
    invoke_cli("predict", "imagenet_s", weights, path, "--out", directory / "out", *settings)
    return np.reshape(Image.open(directory / "out/masks/photo.png").getpalette(), (-1, 3)).tolist()


def test_user_data_shows_pixel_scores_and_each_class_once(weights, tmp_path):
    root = write_dataset(tmp_path / "data", 2)
    output = invoke_cli("evaluate", "imagenet_s", weights, root, "--out", tmp_path / "out")
    scores = json.loads((tmp_path / "out/result.json").read_text())["scores"]
    predictor = load_predictor(weights, device="cpu")
    predictions = np.array([predictor.predict(root / f"images/p {index}.png").labels for index in range(2)])
    targets = np.array([create_mask(index) for index in range(2)])
    is_correct = predictions == targets
    assert scores["pixel_accuracy"] == pytest.approx(100 * is_correct.mean())
    for class_id, name in enumerate(CLASS_NAMES):
        assert scores[f"{name}_recall"] == pytest.approx(100 * is_correct[targets == class_id].mean())
        is_predicted = predictions == class_id
        expected_precision = pytest.approx(100 * is_correct[is_predicted].mean()) if is_predicted.any() else None
        assert scores.get(f"{name}_precision") == expected_precision
    assert {"f_measure", "accuracy", "miou_medium_small"} <= scores.keys()

    page = (tmp_path / "out/report.html").read_text()
    for text in (output, page):
        assert all(title in text for title in ("pixel accuracy", "precision", "recall"))
        assert not any(title in text for title in ("F-measure", "image accuracy", "small objects"))
    assert page.partition("Confusion matrix")[0].count(">road<") == 1


def test_benchmark_shows_its_own_scores(tmp_path):
    weights = write_random_weights(tmp_path / "vit.safetensors", (), 51)
    wordnet_id = next(iter(read_subset_classes(50)))
    save_image(create_pixels(0), tmp_path / f"ImageNetS50/validation/{wordnet_id}/a.JPEG")
    save_image(
        encode_rgb_mask(create_mask(0).astype(int)),
        tmp_path / f"ImageNetS50/validation-segmentation/{wordnet_id}/a.png",
    )
    output = invoke_cli("evaluate", "imagenet_s", weights, tmp_path / "ImageNetS50")
    assert all(title in output for title in ("F-measure", "image accuracy", "small objects"))


@pytest.mark.parametrize(
    ("class_names", "expected_gray_ids"),
    [
        (("sky", "road"), []),
        (("_background_", "cat"), [0]),
        (("cat", "Background"), [1]),
        (("other", "tench"), [0]),
        (("class_0", "class_1"), [0]),
        (("class_0", "class_1", "class_2"), []),
    ],
)
def test_only_the_background_stays_gray(class_names, expected_gray_ids):
    visualizer = MaskVisualizer(class_names, (), apply_exif=True)
    gray_ids = []
    for class_id in range(len(class_names)):
        overlay = visualizer.draw_overlay(Image.new("RGB", (8, 8), "gray"), np.full((8, 8), class_id))
        if overlay.getpixel((100, 100)) == (128, 128, 128):
            gray_ids.append(class_id)
    assert gray_ids == expected_gray_ids


@pytest.mark.parametrize(("class_names", "line_id"), [(("background", "crack"), 1), (("crack", "wall"), 0)])
def test_reduced_overlay_keeps_thin_lines_but_not_single_pixels(class_names, line_id):
    visualizer = MaskVisualizer(class_names, (), apply_exif=True)
    pixels = np.full((1000, 2800, 3), 128, np.uint8)
    labels = np.full(pixels.shape[:2], 1 - line_id, np.int16)
    empty_image = np.asarray(visualizer.draw_sample(pixels, labels))[:110]  # the rows above the legend
    labels[::10, ::10] = line_id
    assert np.array_equal(np.asarray(visualizer.draw_sample(pixels, labels))[:110], empty_image)
    labels[501] = line_id
    is_changed = (np.asarray(visualizer.draw_sample(pixels, labels))[:110] != empty_image).any(2)
    assert is_changed.sum(1).max() == is_changed.sum() == 280


@pytest.mark.parametrize(("class_count", "min_distance"), [(11, 35), (20, 25), (150, 10), (920, 1)])
def test_every_two_classes_differ_in_color(class_count, min_distance):
    palette = create_palette([f"name {index}" for index in range(class_count)], ())
    lab_colors = cv2.cvtColor(palette[None].astype(np.float32) / 255, cv2.COLOR_RGB2Lab)[0]
    assert pdist(lab_colors).min() > min_distance


def test_user_palette_colors_the_masks(weights, tmp_path):
    default_palette = predict_palette(weights, tmp_path)
    setting = 'data.palette={Road: "#804080", traffic.sign: [1, 2, 3], car: ' + f"{default_palette[0]}}}"
    palette = predict_palette(weights, tmp_path, setting)
    assert [palette[1], palette[3], palette[4]] == [[128, 64, 128], default_palette[0], [1, 2, 3]]
    assert palette[0] != palette[3]
    (tmp_path / "colors.txt").write_text("tree #0a141e\nbus #010101\n")
    assert predict_palette(weights, tmp_path, f"data.palette={tmp_path / 'colors.txt'}")[2] == [10, 20, 30]


def test_export_stores_the_palette(weights, tmp_path):
    (tmp_path / "colors.txt").write_text("tree #0a141e\n")
    exported_path = tmp_path / "exported.safetensors"
    invoke_cli("export", weights, exported_path, f"data.palette={tmp_path / 'colors.txt'}")
    (tmp_path / "colors.txt").unlink()
    assert predict_palette(exported_path, tmp_path)[2] == [10, 20, 30]


@pytest.mark.parametrize(
    ("palette", "message"),
    [
        ("{raod: [1, 2, 3]}", "there is no class raod. Did you mean road?"),
        ("{road: [1, 2, 300]}", "expected [red, green, blue] from 0 to 255"),
        ("absent.csv", "absent.csv: no such file"),
    ],
)
def test_invalid_palette_is_rejected(palette, message, weights, tmp_path):
    path = save_image(create_pixels(0), tmp_path / "photo.png")
    arguments = (weights, path, "--out", tmp_path / "out", f"data.palette={palette}")
    assert message in invoke_cli("predict", "imagenet_s", *arguments, status=2)


@pytest.mark.slow
def test_weights_keep_the_colors_of_the_dataset(tmp_path):
    root = write_dataset(tmp_path / "data", 8)
    rows = [f"{name},{index},100,200" for index, name in enumerate(CLASS_NAMES)]
    (root / "classes.txt").write_text("\n".join(["name,r,g,b", *rows]))
    settings = ("train.steps=1", "train.batch_size=2", "train.micro_batch=2", "data.palette={1: [9, 9, 9]}")
    run_process(sys.executable, "train/imagenet_s.py", "--data", root, "--out", tmp_path / "run", *settings)
    palette = predict_palette(tmp_path / "run", tmp_path, "data.palette={tree: [7, 7, 7]}")
    assert palette[:5] == [[0, 100, 200], [9, 9, 9], [7, 7, 7], [3, 100, 200], [4, 100, 200]]
