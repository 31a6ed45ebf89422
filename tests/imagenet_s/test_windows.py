"""Prediction in overlapping windows, and voting over scales and the mirror image."""

import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from segwright import load_predictor
from segwright.data.imagenet_s.config import DataConfig
from segwright.evaluate.imagenet_s import windows
from segwright.evaluate.imagenet_s.windows import WindowedImage
from support.commands import invoke_cli
from support.masks import create_pixels, evaluate_weights, write_dataset, write_random_weights

WINDOW_SETTINGS = {"short_side": 112, "window": 64, "vote_flip": True, "vote_scales": [0.5, 1.25]}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return write_random_weights(tmp_path_factory.mktemp("weights") / "vit.safetensors", tuple("abcde"), 5)


def compute_pixel_logits(images):
    """A model without context, whose classes are the color channels."""
    return images.float() / 32


def open_windows(pixels, compute_logits, **settings):
    config = DataConfig(short_side=None, **settings)
    return WindowedImage(Image.fromarray(pixels), pixels.shape[:2], config, compute_logits)


@pytest.mark.parametrize("size", [(40, 33), (64, 64), (65, 300), (301, 517)])
@pytest.mark.parametrize("settings", [{}, {"window_overlap": 0}, {"window_overlap": 0.6, "vote_flip": True}])
def test_windows_reproduce_a_model_without_context(size, settings):
    pixels = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    actual = open_windows(pixels, compute_pixel_logits, window=64, **settings).compute_probabilities()
    expected = compute_pixel_logits(torch.from_numpy(pixels).permute(2, 0, 1)).softmax(0)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", [(700, 1000), pytest.param((4000, 6000), marks=pytest.mark.exhaustive)])
def test_line_of_one_pixel_survives(size):
    expected = np.zeros(size, np.int16)
    expected[np.arange(size[1]) * size[0] // size[1], np.arange(size[1])] = 1
    pixels = np.uint8([[200, 0, 0], [0, 200, 0]])[expected]
    assert np.array_equal(open_windows(pixels, compute_pixel_logits).compute_labels(), expected)


def test_windows_that_disagree_leave_no_seam():
    def compute_constant_logits(images):
        return images.float().mean((2, 3), keepdim=True) / 32

    pixels = np.zeros((128, 512, 3), np.uint8)
    pixels[..., 0] = np.arange(512) // 2

    def measure_largest_step(overlap):
        image = open_windows(pixels, compute_constant_logits, window=128, window_overlap=overlap)
        return image.compute_probabilities().diff(dim=2).abs().max()

    assert measure_largest_step(0.25) < measure_largest_step(0) / 10


def test_memory_is_bounded_and_does_not_change_the_result(monkeypatch):
    live_logits = weakref.WeakValueDictionary()
    live_counts = []

    def compute_logits(images):
        logits = F.avg_pool2d(images.float(), 3, 2, 1).contiguous() / 32
        live_logits[len(live_counts)] = logits
        live_counts.append(len(live_logits))
        return logits

    pixels = np.random.default_rng(0).integers(256, size=(400, 1000, 3), dtype=np.uint8)
    monkeypatch.setattr(windows, "MAX_TILE_LENGTH", 32)
    expected = open_windows(pixels, compute_logits, window=64).compute_labels()
    assert len(live_counts) == 8 * 21  # each window once
    assert 21 < max(live_counts) <= 2 * 21

    live_counts.clear()
    monkeypatch.setattr(windows, "MAX_CACHED_VALUES", 8 * 3 * 32 * 32)
    assert torch.equal(open_windows(pixels, compute_logits, window=64).compute_labels(), expected)
    assert max(live_counts) <= 2 * (4 + 2)


def test_votes_are_the_mean_of_each_view(weights):
    def predict(pixels, **settings):
        return load_predictor(weights, device="cpu", data=settings).predict(pixels).probabilities

    pixels = create_pixels(0)[:, :40]
    views = [predict(pixels, short_side=length) for length in (48, 96)]
    views += [predict(pixels[:, ::-1], short_side=length)[..., ::-1] for length in (48, 96)]
    actual = predict(pixels, vote_flip=True, vote_scales=[0.5, 1])
    np.testing.assert_allclose(actual, np.mean(views, 0), atol=1e-4)


def test_predictor_and_commands_agree(weights, tmp_path):
    root = write_dataset(tmp_path / "data", 2)
    assignments = [f"data.{name}={value}" for name, value in WINDOW_SETTINGS.items()]
    arguments = ("predict", "imagenet_s", weights, root / "images", "--out", tmp_path / "out")
    invoke_cli(*arguments, *assignments[:2])
    mask_without_votes = np.asarray(Image.open(tmp_path / "out/masks/p 0.png"))
    assert "finished before" not in invoke_cli(*arguments, *assignments)
    masks = [np.asarray(Image.open(path)) for path in sorted(tmp_path.glob("out/masks/*"))]
    assert not np.array_equal(masks[0], mask_without_votes)

    evaluation = evaluate_weights(weights, root, *assignments, "eval.batch_size=2")
    assert evaluation["counts"]["predicted"] == np.bincount(np.ravel(masks), minlength=5).tolist()
    assert "windows of up to 64" in evaluation["protocol"]["images"]
    result = load_predictor(weights, device="cpu", data=WINDOW_SETTINGS).predict(root / "images/p 0.png")
    assert np.array_equal(result.labels, masks[0])
    assert np.array_equal(result.probabilities.argmax(0), masks[0])


@pytest.mark.parametrize("window", [32, 448])
def test_max_res_does_not_reduce_an_image_at_its_own_resolution(window, weights):
    def predict(max_res):
        settings = {"short_side": None, "window": window, "max_res": max_res}
        return load_predictor(weights, device="cpu", data=settings).predict(create_pixels(0)).labels

    assert np.array_equal(predict(4), predict(0))


def test_windows_are_cut_from_the_pillow_image_instead_of_its_file(weights, tmp_path):
    pages = [create_pixels(0), 255 - create_pixels(0)]
    Image.fromarray(pages[0]).save(tmp_path / "pages.tif", append_images=[Image.fromarray(pages[1])])
    predictor = load_predictor(weights, device="cpu", data={"vote_flip": True, "exif": False})
    with Image.open(tmp_path / "pages.tif") as image:
        image.seek(1)
        actual = predictor.predict(image).probabilities
    np.testing.assert_array_equal(actual, predictor.predict(pages[1]).probabilities)


@pytest.mark.parametrize("settings", [{"short_side": None}, {"window": 32, "max_res": 4}])
def test_tiny_image_is_predicted_at_its_size(settings, weights):
    result = load_predictor(weights, device="cpu", data=settings).predict(create_pixels(0)[:5, :9])
    assert result.labels.shape == (5, 9)
    assert result.probabilities.shape == (5, 5, 9)
