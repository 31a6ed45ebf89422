"""Images of more than 8 bits are scaled or rejected, and masks keep their values in every encoding."""

import cv2
import numpy as np
import pytest
from PIL import Image

from segwright.common.errors import UserError
from segwright.data.io.images import read_image
from segwright.data.io.masks import read_binary_mask, read_mask

PIXELS = np.random.default_rng(0).integers(256, size=(12, 20, 3), dtype=np.uint8)
IS_SET = PIXELS[..., 0] > 128


def write_rgb(path, pixels):
    assert cv2.imwrite(str(path), pixels[..., ::-1])
    return path


@pytest.mark.parametrize("suffix", ["png", "tif", "ppm"])
@pytest.mark.parametrize("bit_count", [10, 12, 14])
def test_color_image_with_unused_bits_needs_a_value_range(suffix, bit_count, tmp_path):
    path = write_rgb(tmp_path / f"a.{suffix}", PIXELS.astype(np.uint16) << (bit_count - 8))
    with pytest.raises(UserError, match=r"not over 8 or 16 bits.*Set data\.value_range"):
        read_image(path, True, None, "data.value_range")
    assert np.array_equal(read_image(path, True, (0, 2**bit_count - 1)), PIXELS)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_16_bit_image_keeps_its_high_bytes(suffix, tmp_path):
    path = write_rgb(tmp_path / f"a.{suffix}", PIXELS.astype(np.uint16) * 256 + 255)
    assert np.array_equal(read_image(path, True), PIXELS)
    assert np.array_equal(read_image(path, True, (0, 65535)), PIXELS)
    write_rgb(path, PIXELS.astype(np.uint16) // 32 * 257)  # a dark 8-bit image
    assert np.array_equal(read_image(path, True), PIXELS // 32)


@pytest.mark.parametrize(
    ("pixels", "value_range"),
    [(PIXELS[..., 0].astype(np.uint16) + 29_000, (29_000, 29_255)), (PIXELS[..., 0] / np.float32(255), (0, 1))],
)
def test_thermal_and_float_images_need_a_value_range(pixels, value_range, tmp_path):
    Image.fromarray(pixels).save(tmp_path / "a.tif")
    with pytest.raises(UserError, match="brightness scale is unknown"):
        read_image(tmp_path / "a.tif", True)
    assert np.array_equal(read_image(tmp_path / "a.tif", True, value_range).getchannel(1), PIXELS[..., 0])


def test_mask_with_16_bit_channels_keeps_its_low_bytes(tmp_path):
    path = write_rgb(tmp_path / "a.png", PIXELS[..., :1].repeat(3, 2).astype(np.uint16))
    assert np.array_equal(read_mask(path, True), PIXELS[..., 0])


@pytest.mark.parametrize(
    ("indices", "palette"),
    [(IS_SET, [0, 0, 0, 9, 0, 0]), (~IS_SET, [255] * 3 + [0] * 3), (IS_SET, [68, 1, 84] + [9] * 3)],
)
def test_binary_mask_with_palette(indices, palette, tmp_path):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(palette)
    image.save(tmp_path / "a.png")
    assert np.array_equal(read_binary_mask(tmp_path / "a.png"), IS_SET)
