"""The disk space of `segwright prepare esr`."""

import re

import h5py
import numpy as np
import pytest
from PIL import Image

from segwright.data.esr.levels import read_frame
from support.commands import invoke_cli
from support.events import write_moving_bar


def parse_expected_bytes(output):
    number, unit = re.search(r"Expected size: about ([\d.]+) (kB|MB)", output).groups()
    return float(number) * {"kB": 1e3, "MB": 1e6}[unit]


@pytest.mark.parametrize(("frame_format", "tolerance"), [("gzip", 0), ("jpeg", 3)])
def test_frames_are_compressed_and_their_size_is_announced(frame_format, tolerance, tmp_path):
    (tmp_path / "in").mkdir()
    for index in range(30):
        wave = 120 + 80 * np.sin((np.arange(128) - 2 * index) / 10)
        frame = np.broadcast_to(wave[:, None] * [1, 0.8, 0.6], (96, 128, 3)).astype(np.uint8)
        Image.fromarray(frame).save(tmp_path / f"in/{index}.png")
    arguments = "prepare", "esr", tmp_path / "in", tmp_path / "out", "levels=1,2", f"frame_format={frame_format}"
    expected_bytes = parse_expected_bytes(invoke_cli(*arguments))
    path = tmp_path / "out/in.h5"
    assert expected_bytes == pytest.approx(path.stat().st_size, rel=0.25)
    with h5py.File(path) as file:
        assert file["ori_images/image000000029"].id.get_storage_size() < frame.nbytes / 5
    assert np.abs(read_frame(path, 29, (96, 128)).astype(int) - frame).mean() <= tolerance
    assert "Expected size" not in invoke_cli(*arguments)  # nothing is left to write


def test_size_of_a_recording_is_announced(tmp_path):
    path = write_moving_bar(tmp_path / "bar.dat", 100_000)
    expected_bytes = parse_expected_bytes(invoke_cli("prepare", "esr", path, tmp_path / "out"))
    assert expected_bytes == pytest.approx((tmp_path / "out/bar.h5").stat().st_size, rel=0.1)
