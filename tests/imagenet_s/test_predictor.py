"""`load_predictor` against `segwright predict`, and its argument checks."""

import re

import numpy as np
import pytest
import torch
from PIL import Image

from segwright import load_predictor
from segwright.common.errors import UserError
from support.commands import invoke_cli
from support.masks import create_exif, create_image, create_pixels, save_image, write_random_weights

CLASS_NAMES = ("sky", "road", "tree", "car", "sign")


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return write_random_weights(tmp_path_factory.mktemp("weights") / "vit.safetensors", CLASS_NAMES, len(CLASS_NAMES))


@pytest.fixture(scope="module")
def predictor(weights):
    return load_predictor(weights, device="cpu")


def predict_with_command(weights, path, output_directory, *settings):
    invoke_cli("predict", "imagenet_s", weights, path, "--out", output_directory, *settings)
    labels = np.asarray(Image.open(output_directory / f"masks/{path.stem}.png"))
    assert len(np.unique(labels)) > 1
    return labels


@pytest.mark.parametrize("settings", [{}, {"short_side": 64, "max_res": 30}], ids=["stored", "overridden"])
def test_every_input_type_gives_the_labels_of_the_command(settings, weights, tmp_path):
    path = save_image(create_pixels(0), tmp_path / "image.jpg")
    assignments = [f"data.{name}={value}" for name, value in settings.items()]
    expected = predict_with_command(weights, path, tmp_path / "out", *assignments)
    predictor = load_predictor(weights, device="cpu", data=settings)
    pixels = np.asarray(Image.open(path))
    bgr_pixels = pixels[..., ::-1].copy()
    for image in (path, str(path), Image.open(path), pixels, bgr_pixels[..., ::-1], np.asfortranarray(pixels)):
        assert np.array_equal(predictor.predict(image).labels, expected)


@pytest.mark.parametrize(
    ("relative_path", "image", "options", "expected_shape"),
    [
        ("rotated.jpg", create_pixels(0), {"exif": create_exif(6)}, (56, 40)),
        ("rotated.tiff", create_pixels(0), {"exif": create_exif(6)}, (56, 40)),
        ("n01443537/benchmark.jpg", create_pixels(0), {"exif": create_exif(6)}, (40, 56)),
        ("palette.png", Image.fromarray(create_pixels(0)).convert("P"), {}, (40, 56)),
        ("16_bits.png", np.asarray(create_image(0)).astype(np.uint16) * 257, {}, (40, 56)),
    ],
    ids=["EXIF", "TIFF", "ImageNet-S", "palette", "16 bits"],
)
def test_files_and_pillow_images_are_decoded_as_by_the_command(
    relative_path, image, options, expected_shape, predictor, weights, tmp_path
):
    path = save_image(image, tmp_path / relative_path, **options)
    expected = predict_with_command(weights, path, tmp_path / "out")
    assert expected.shape == expected_shape
    overlay_size = Image.open(tmp_path / f"out/overlays/{path.stem}.jpg").size
    for source in (path, Image.open(path)):
        result = predictor.predict(source)
        assert np.array_equal(result.labels, expected)
        assert result.to_image().size == overlay_size


@pytest.mark.parametrize("max_res", [1000, 30])
def test_probabilities_agree_with_labels(max_res, weights):
    result = load_predictor(weights, device="cpu", data={"max_res": max_res}).predict(create_pixels(0))
    assert result.probabilities.shape == (5, 40, 56)
    assert result.probabilities.dtype == np.float32
    np.testing.assert_allclose(result.probabilities.sum(0), 1, atol=1e-5)
    selected = np.take_along_axis(result.probabilities, result.labels[None], 0)[0]
    np.testing.assert_allclose(selected, result.probabilities.max(0), atol=1e-5)


@pytest.mark.parametrize("input_type", ["array", "Pillow"])
def test_result_is_independent_of_later_calls_and_of_the_input_buffer(input_type, predictor):
    expected = predictor.predict(create_pixels(0))
    image = create_pixels(0) if input_type == "array" else Image.fromarray(create_pixels(0))
    actual = predictor.predict(image)
    assert np.array_equal(image, create_pixels(0))
    expected_probabilities = expected.probabilities
    if input_type == "array":
        image.fill(0)
    else:
        image.paste(0, (0, 0, *image.size))
    assert not np.array_equal(predictor.predict(image).labels, actual.labels)
    assert np.array_equal(actual.labels, expected.labels)
    assert np.array_equal(actual.probabilities, expected_probabilities)
    assert np.array_equal(actual.to_image(), expected.to_image())


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((3, 40, 56), np.uint8), "shape (H, W, 3) and dtype uint8, got shape (3, 40, 56) and dtype uint8"),
        (np.zeros((40, 56), np.uint8), "got shape (40, 56) and dtype uint8"),
        (np.zeros((40, 56, 3), np.float32), "dtype uint8, got shape (40, 56, 3) and dtype float32"),
        (torch.zeros(40, 56, 3, dtype=torch.uint8), "got a Tensor"),
        (np.zeros((0, 56, 3), np.uint8), "got height 0 and width 56"),
        (np.zeros((1, 5000, 3), np.uint8), "got height 1 and width 5000"),
        (Image.new("F", (56, 40)), "its pixels are floats"),
        ("absent.jpg", "absent.jpg: no such file"),
    ],
    ids=["channels first", "gray", "float", "tensor", "empty", "aspect ratio", "float image", "missing file"],
)
def test_invalid_image_is_rejected(image, message, predictor):
    with pytest.raises(UserError, match=re.escape(message)):
        predictor.predict(image)


def test_class_names_come_from_the_file_or_the_settings(predictor, weights, tmp_path):
    assert predictor.class_names == CLASS_NAMES
    assert predictor.predict(create_pixels(0)).class_names == CLASS_NAMES
    with pytest.raises(UserError, match=r"predicts 5 classes .* but data\.classes has 5"):
        load_predictor(weights, data={"classes": CLASS_NAMES[::-1]})
    unnamed_weights = write_random_weights(tmp_path / "unnamed.safetensors", (), num_classes=2)
    assert load_predictor(unnamed_weights).class_names == ("class_0", "class_1")
    assert load_predictor(unnamed_weights, data={"classes": ["wall", "door"]}).class_names == ("wall", "door")
    benchmark_weights = write_random_weights(tmp_path / "benchmark.safetensors", (), num_classes=51)
    assert load_predictor(benchmark_weights).class_names[:2] == ("other", "goldfish")
