"""No file that looks like data is dropped silently, and an unsupported format is called unsupported."""

import errno
import os
import shutil

import numpy as np
import pytest
from PIL import Image

from segwright.common.errors import UserError
from segwright.data.esr.splits import list_recordings
from segwright.data.listing import list_files
from segwright.data.minkowski.listing import list_cloud_files
from support.commands import invoke_cli
from support.tasks import TASK_CASES

MP4_HEADER = b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom"


def run_predict(demo_artifacts, task_name, input_path, *settings, status=2):
    run_directory = demo_artifacts.get_run_directory(task_name)
    return invoke_cli(
        "predict", task_name, run_directory, input_path, "--out", input_path.parent / "out", *settings, status=status
    )


@pytest.mark.parametrize(
    ("task_name", "file_names"),
    [
        ("esr", ["drive.bag", "events.csv.gz"]),
        ("imagenet_s", ["raw.dng", "IMG_1.HEIC"]),
        ("minkowski", ["scan.ptx", "room.ply.gz"]),
        ("smnet", ["scene.sens", "walk.mp4"]),
    ],
)
def test_unsupported_files_are_named_and_stop_no_other(task_name, file_names, demo_artifacts, tmp_path):
    pattern = "validation/*/*" if task_name == "imagenet_s" else TASK_CASES[task_name].input_pattern
    directory = tmp_path / "inputs"
    directory.mkdir()
    shutil.copy(min(demo_artifacts.get_data_root(task_name).glob(pattern)), directory)
    (directory / "README.txt").write_text("Recorded in 2026 with 2 sensors.\n")
    for name in (*file_names, "calibration.json", "download.zip"):
        (directory / name).write_bytes(MP4_HEADER)
    summary, _, errors = run_predict(demo_artifacts, task_name, directory).partition("error: ")
    assert "out/" in summary
    assert errors.startswith("2 errors")
    for name in file_names:
        assert f"{directory / name}: unsupported format" in errors

    video_path = tmp_path / "video.mp4"
    video_path.write_bytes(MP4_HEADER)
    message = run_predict(demo_artifacts, task_name, video_path)
    assert ("cannot be read as a video" if task_name == "imagenet_s" else "unsupported") in message
    assert ("Repair" in message) == (task_name == "imagenet_s")


@pytest.mark.parametrize(
    ("task_name", "file_name"),
    [("imagenet_s", "validation/a.heic"), ("minkowski", "train/a.ptx"), ("smnet", "tours/a.sens")],
)
def test_unsupported_file_in_a_dataset_stops_evaluation(task_name, file_name, demo_artifacts, tmp_path):
    root = shutil.copytree(demo_artifacts.get_data_root(task_name), tmp_path / "data")
    (root / file_name).write_bytes(MP4_HEADER)
    message = invoke_cli("evaluate", task_name, demo_artifacts.get_run_directory(task_name), root, status=2)
    assert f"{root / file_name}: unsupported format" in message


def test_every_cloud_is_predicted_or_named(demo_artifacts, tmp_path):
    directory = tmp_path / "clouds"
    directory.mkdir()
    points = np.random.default_rng(0).uniform(0, 3, (50, 3))
    for name, encoding in (("a.csv", "utf-8"), ("test.txt", "utf-8"), ("excel.txt", "utf-16")):
        np.savetxt(directory / name, points, header="x y z", comments="", encoding=encoding)
    points.astype(np.float32).tofile(directory / "scan.bin")
    (directory / "train.txt").write_text("a.csv\n")
    summary, _, errors = run_predict(demo_artifacts, "minkowski", directory).partition("error: ")
    assert "2 samples" in summary
    assert sorted(path.name for path in (tmp_path / "out/clouds").iterdir()) == ["a.csv", "test.txt"]
    assert "excel.txt" in errors
    assert "scan.bin" in errors
    assert "train.txt" not in errors


def test_further_frames_are_predicted_and_previews_are_not(demo_artifacts, tmp_path):
    directory = tmp_path / "images"
    directory.mkdir()
    image = Image.new("RGB", (64, 48), "red")
    for name in ("stack.tif", "animation.gif", "animation2.png", "animation3.webp"):
        image.save(directory / name, save_all=True, append_images=[Image.new("RGB", image.size, "blue")])
    image.save(directory / "phone.jpg", "MPO", save_all=True, append_images=[image.reduce(4)])
    (directory / "phone.dng").write_bytes(b"raw")
    image.save(directory / "pyramid.tif", save_all=True, append_images=[image.reduce(2), image.reduce(4)])
    reduced_resolution = {254: 1}  # the tag NewSubfileType
    image.save(
        directory / "thumbnail.tif", save_all=True, append_images=[image.resize((40, 40))], tiffinfo=reduced_resolution
    )
    assert run_predict(demo_artifacts, "imagenet_s", directory, status=0).count(": 2 frames") == 4
    masks = {path.stem: Image.open(path).size for path in tmp_path.glob("out/masks/*.png")}
    assert masks == dict.fromkeys(("phone", "pyramid", "thumbnail"), image.size)


@pytest.mark.parametrize("list_samples", [list_cloud_files, list_recordings])
def test_sidecar_tables_are_not_samples(list_samples, tmp_path):
    sample_names = ["drive/events.txt", "groundtruth.txt"]
    (tmp_path / "drive").mkdir()
    for name in [*sample_names, "drive/imu.txt", "drive/groundtruth.txt", "drive/calib.txt", "poses.csv"]:
        (tmp_path / name).write_text("1 2 3 1\n2 3 4 0\n")
    assert [path.as_posix() for path in list_samples(tmp_path)] == sample_names


def test_unreadable_subdirectory_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "private").mkdir()
    scandir = os.scandir

    def scandir_without_permission(path):  # `chmod` would not restrict root
        if os.fspath(path).endswith("private"):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scandir(path)

    with monkeypatch.context() as patch:  # removing `tmp_path` needs the original
        patch.setattr(os, "scandir", scandir_without_permission)
        with pytest.raises(UserError, match="private: cannot be listed"):
            list_files(tmp_path, {".png"})


def test_many_failures_are_summarized_and_all_listed_in_a_file(demo_artifacts, tmp_path):
    directory = tmp_path / "images"
    directory.mkdir()
    for index in range(60):
        (directory / f"{index}.png").write_bytes(b"broken")
    message = run_predict(demo_artifacts, "imagenet_s", directory, "eval.workers=0")
    assert message.count("cannot be read") == 1
    assert "60 files" in message
    assert len((tmp_path / "out/.segwright-errors.txt").read_text().splitlines()) == 60
