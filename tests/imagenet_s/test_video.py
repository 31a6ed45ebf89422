"""`segwright predict imagenet_s` on videos, animations and multi-page images."""

import struct

import cv2
import numpy as np
import pytest
from PIL import Image

from segwright import load_predictor
from segwright.data.io.video import read_frames, scan_frames
from support.commands import invoke_cli
from support.masks import create_pixels, save_image, write_random_weights

CODECS = {".mp4": "mp4v", ".mov": "mp4v", ".avi": "MJPG", ".mkv": "FFV1"}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return write_random_weights(tmp_path_factory.mktemp("weights") / "vit.safetensors", tuple("abcde"), 5)


def write_video(path, frame_count=3, frame_rate=25):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = cv2.VideoWriter(
        str(path), cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*CODECS[path.suffix]), frame_rate, (56, 40)
    )
    for index in range(frame_count):
        writer.write(np.ascontiguousarray(create_pixels(index)[..., ::-1]))
    writer.release()
    return path


def run_predict(weights, path, *arguments, status=0):
    return invoke_cli("predict", "imagenet_s", weights, path, "--out", path.parent / "out", *arguments, status=status)


def read_masks(directory):
    return [np.asarray(Image.open(path)) for path in sorted(directory.iterdir())]


def read_video_properties(path):
    capture = cv2.VideoCapture(str(path))
    codec = int(capture.get(cv2.CAP_PROP_FOURCC)).to_bytes(4, "little").lower()
    return capture.get(cv2.CAP_PROP_FRAME_COUNT), round(capture.get(cv2.CAP_PROP_FPS), 2), codec[:3]


def test_each_frame_gets_the_mask_of_the_predictor(weights, tmp_path):
    path = write_video(tmp_path / "clip.mkv", frame_rate=29.97)
    assert "3 frames at 29.97" in run_predict(weights, path)
    predictor = load_predictor(weights, device="cpu")
    expected = [predictor.predict(create_pixels(index)).labels for index in range(3)]
    assert np.array_equal(read_masks(tmp_path / "out/masks/clip"), expected)
    assert read_video_properties(tmp_path / "out/overlays/clip.mp4") == (3, 29.97, b"vp9")


def test_rotated_video_is_predicted_upright(weights, tmp_path):
    path = write_video(tmp_path / "phone.mov", 1)
    stored_pixels = np.asarray(next(read_frames(path, None, "")))
    contents = path.read_bytes()
    start = contents.index(b"tkhd") + 44  # the track's display matrix
    clockwise_matrix = struct.pack(">9i", 0, 2**16, 0, -(2**16), 0, 0, 0, 0, 2**30)
    path.write_bytes(contents[:start] + clockwise_matrix + contents[start + len(clockwise_matrix) :])
    run_predict(weights, path)
    expected = load_predictor(weights, device="cpu").predict(np.rot90(stored_pixels, -1)).labels
    assert np.array_equal(read_masks(tmp_path / "out/masks/phone"), [expected])


@pytest.mark.parametrize(("suffix", "frame_rate"), [(".gif", 5), (".png", 5), (".webp", 5), (".tif", 10)])
def test_multi_page_image_of_odd_size_is_a_video(suffix, frame_rate, weights, tmp_path):
    frames = [Image.fromarray(create_pixels(index)[:39, :55, 0]) for index in range(2)]
    options = {"save_all": True, "append_images": frames[1:], "duration": [100, 300], "lossless": True}
    run_predict(weights, save_image(frames[0], tmp_path / f"pages{suffix}", **options))
    predictor = load_predictor(weights, device="cpu")
    expected = [predictor.predict(frame).labels for frame in frames]
    assert np.array_equal(read_masks(tmp_path / "out/masks/pages"), expected)
    assert read_video_properties(tmp_path / "out/overlays/pages.mp4") == (2, frame_rate, b"vp9")


def test_tiff_pages_may_differ_in_size_and_overviews_are_skipped(weights, tmp_path):
    page = Image.fromarray(create_pixels(0))
    further_pages = [page.reduce(2), page.resize((33, 70))]
    path = save_image(page, tmp_path / "scan.tif", save_all=True, append_images=further_pages)
    assert "2 frames at 2 " in run_predict(weights, path, "frame_rate=2")
    assert [mask.shape for mask in read_masks(tmp_path / "out/masks/scan")] == [(40, 56), (70, 33)]


def test_each_page_of_a_16_bit_tiff_is_decoded(weights, tmp_path):
    pages = [create_pixels(index) for index in range(3)]
    path = tmp_path / "stack.tif"
    cv2.imwritemulti(str(path), [page[..., ::-1].astype(np.uint16) * 4 for page in pages])
    assert np.array_equal(list(read_frames(path, (0, 1020), "")), pages)
    assert "stack.tif, frame 0: " in run_predict(weights, path, status=2)
    predictor = load_predictor(weights, device="cpu", data={"value_range": [0, 1020]})
    with Image.open(path) as image:
        image.seek(2)
        assert np.array_equal(predictor.predict(image).labels, predictor.predict(pages[2]).labels)


@pytest.mark.parametrize("suffix", [".mp4", ".avi", ".mkv", ".gif", ".tif"])
def test_truncated_file_fails_alone_and_leaves_no_output(suffix, weights, tmp_path):
    path = tmp_path / f"inputs/cut{suffix}"
    save_image(create_pixels(0), tmp_path / "inputs/photo.jpg")
    if suffix in CODECS:
        write_video(path, 20)
    else:
        frames = [Image.fromarray(create_pixels(index)) for index in range(3)]
        save_image(frames[0], path, save_all=True, append_images=frames[1:])
    assert scan_frames(path).frame_count > 2
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    assert f"error: {path}: " in run_predict(weights, path.parent, status=2)
    assert sorted(path.name for path in tmp_path.glob("out/*/*")) == ["photo.jpg", "photo.png"]


def test_second_run_keeps_edits_and_removes_outdated_masks(weights, tmp_path):
    path = write_video(tmp_path / "clip.avi")
    mask_directory = tmp_path / "out/masks/clip"
    run_predict(weights, path)
    assert "1 were finished before" in run_predict(weights, path)
    (mask_directory / "000001.png").unlink()
    assert "finished before" not in run_predict(weights, path)
    assert len(read_masks(mask_directory)) == 3

    write_video(path, 2)
    run_predict(weights, path)
    assert len(read_masks(mask_directory)) == 2
    (mask_directory / "000001.png").write_bytes(b"corrected")
    assert "000001.png: was edited" in run_predict(weights, path, status=2)
    assert (mask_directory / "000001.png").read_bytes() == b"corrected"


def test_video_beside_its_frames_and_a_photo_gets_its_own_outputs(weights, tmp_path):
    write_video(tmp_path / "inputs/clip.mp4", 1)
    for name in ("clip.jpg", "clip/000000.jpg"):
        save_image(create_pixels(0), tmp_path / "inputs" / name)
    assert "3 images and videos" in run_predict(weights, tmp_path / "inputs")
    names = {path.relative_to(tmp_path / "out/masks").as_posix() for path in tmp_path.glob("out/masks/**/*.png")}
    assert names == {"clip.png", "clip/000000.png", "clip.mp4/000000.png"}
