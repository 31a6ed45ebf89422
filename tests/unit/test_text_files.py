"""Text readers accept the formatting variants of common editors. Each example draws its values and all variants."""

import json
from functools import partial

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from segwright.common.config import read_yaml
from segwright.common.errors import UserError
from segwright.data.bevcar.calibration import read_calibration
from segwright.data.bevcar.rig.tables import read_radar_table
from segwright.data.esr.streams import StreamConfig, open_recording
from segwright.data.listing import read_lines
from segwright.data.minkowski.config import DataConfig
from segwright.data.minkowski.readers import read_cloud
from segwright.data.smnet.frame_files import read_pose
from segwright.train.recipes.bevcar import RECIPES

SEEDS = st.integers(0, 2**31)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("données du jour")


def write_lines(path, lines, generator):
    """Write `lines` with a random line ending, byte-order mark, blank lines and end of file. Return `path`."""
    newline = str(generator.choice(["\n", "\r\n"]))
    lines = [line + newline if generator.random() < 0.2 else line for line in lines]
    encoding = "utf-8-sig" if generator.integers(2) == 1 else "utf-8"
    trailing_newline_count = generator.integers(3)
    path.write_bytes((newline.join(lines) + newline * trailing_newline_count).encode(encoding))
    return path


def format_table(rows, generator, header=()):
    """Return the lines of a table, with a random separator, number format, decimal mark and case of the header."""
    separator = generator.choice([",", ", ", ";", "\t", " "])
    number_format = generator.choice(["{:.10g}", "{:.9e}", "{:.9E}", "{:+.6f}"])
    decimal_mark = generator.choice([".", ","]) if separator in (";", "\t") else "."
    lines = [separator.join(number_format.format(value).replace(".", decimal_mark) for value in row) for row in rows]
    if header:
        change_case = generator.choice([str, str.upper, str.title])
        lines.insert(0, change_case(separator.join(header)))
    return lines


def format_shuffled_table(rows, generator, column_names):
    """Return the lines of a table whose columns have a header, and are in a random order."""
    order = generator.permutation(len(column_names))
    return format_table(rows[:, order], generator, [column_names[index] for index in order])


@given(seed=SEEDS, has_header=st.booleans())
def test_read_radar_table(directory, seed, has_header):
    generator = np.random.default_rng(seed)
    rows = generator.normal(0, 30, (generator.integers(1, 9), 6)).round(4)
    column_names = ["x", "y", "z", "rcs", "vx", "vy"]
    lines = format_shuffled_table(rows, generator, column_names) if has_header else format_table(rows, generator)
    path = write_lines(directory / "Écho 1.CSV", lines, generator)
    np.testing.assert_array_equal(read_radar_table(path), rows)


@given(seed=SEEDS, has_header=st.booleans())
def test_read_cloud(directory, seed, has_header):
    generator = np.random.default_rng(seed)
    rows = np.column_stack([generator.normal(0, 300, (7, 3)).round(4), generator.integers(9, size=7)])
    column_names = ["x", "y", "z", "label"]
    lines = format_shuffled_table(rows, generator, column_names) if has_header else format_table(rows, generator)
    cloud = read_cloud(write_lines(directory / "forêt 1.XYZ", lines, generator), DataConfig(), with_labels=True)
    np.testing.assert_array_equal(np.column_stack([cloud.points, cloud.labels]), rows)


@given(seed=SEEDS)
def test_read_events(directory, seed):
    generator = np.random.default_rng(seed)
    rows = generator.integers([34, 26, 10**6, 2], size=(20, 4))
    rows[:, 2].sort()
    lines = format_shuffled_table(rows / [1, 1, 1e6, 1], generator, ["x", "y", "t", "p"])
    path = write_lines(directory / "événements.TXT", lines, generator)
    chunks = open_recording(path, StreamConfig(width=34, height=26, time_unit="s")).iterate_chunks()
    np.testing.assert_array_equal(np.concatenate([np.column_stack(chunk) for chunk in chunks]), rows)


@given(seed=SEEDS, row_count=st.sampled_from([3, 4]))
def test_read_pose(directory, seed, row_count):
    generator = np.random.default_rng(seed)
    pose = np.eye(4)
    pose[:3, :3] = [[0.6, -0.8, 0], [0.8, 0.6, 0], [0, 0, 1]]
    pose[:3, 3] = generator.normal(0, 9, 3).round(4)
    path = write_lines(directory / "pose é.txt", format_table(pose[:row_count], generator), generator)
    np.testing.assert_array_equal(read_pose(path), pose)


@given(seed=SEEDS)
def test_read_lines(directory, seed):
    generator = np.random.default_rng(seed)
    names = ["void", "café table", "Chair, soft"]
    lines = [name + generator.choice(["", " "]) for name in names]
    assert read_lines(write_lines(directory / "classes.txt", lines, generator), "class names") == names


@given(seed=SEEDS, serialize=st.sampled_from([yaml.safe_dump, json.dumps, partial(json.dumps, indent="\t")]))
def test_read_calibration_and_settings(directory, seed, serialize):
    generator = np.random.default_rng(seed)
    camera_entry = {
        "pose": {"translation": [1.7, 0, 1.5], "rotation": [0.5, -0.5, 0.5, -0.5]},
        "intrinsics": [900, 900, 800, 450],
        "distortion": [0.25, 0, 0, 0],
    }
    text = serialize({"cameras": {"côté": camera_entry}}).replace("0.25", "3e-4")  # a string in YAML 1.1
    file_name = "calibration.yaml" if serialize is yaml.safe_dump else "calibration.json"
    camera = read_calibration(write_lines(directory / file_name, text.splitlines(), generator)).cameras["côté"]
    assert (camera.distortion[0], camera.pose[0][3]) == (3e-4, 1.7)

    lines = ["optimizer:", "  lr: 3e-4", "train.steps: 2e3", "model.flips: True"]
    config = RECIPES["demo"].apply_overrides(read_yaml(write_lines(directory / "run.yaml", lines, generator)))
    assert (config.optimizer.lr, config.train.steps, config.model.flips) == (3e-4, 2000, True)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_unsupported_encoding_is_reported(encoding, tmp_path):
    (tmp_path / "classes.txt").write_text("void\ncafé\n", encoding)
    with pytest.raises(UserError, match=r"classes.txt: .*not UTF-8"):
        read_lines(tmp_path / "classes.txt", "class names")
