"""Units, degrees, storage precision and color ranges, in `check`, training, `evaluate`, `predict` and the predictor."""

import re
import sys

import laspy
import numpy as np
import pytest

from segwright import load_predictor
from segwright.common.errors import UserError
from segwright.data.minkowski.config import DataConfig
from segwright.data.minkowski.readers import read_cloud
from support.commands import invoke_cli, run_evaluate_command, run_process
from support.point_files import UTM_OFFSET, generate_tile, read_labeled_cloud, write_array, write_las
from support.recorded import get_external_test_file

POINTS, COLORS, LABELS = generate_tile()
DEGREES = POINTS / [90_000, 111_000, 1] + [-78.6, 35.8, 100]
FOOT = 0.3048
US_FOOT = 1200 / 3937
METER_CRS = "EPSG:32617"
FOOT_CRS = "EPSG:2994"


@pytest.fixture(scope="module")
def foot_run(tmp_path_factory):
    """A run on a LAS file in feet, with the labels 6 and 64."""
    directory = tmp_path_factory.mktemp("feet")
    path = write_las(directory / "a.las", POINTS / FOOT, np.where(LABELS == 2, 64, 6), crs=FOOT_CRS)
    settings = ["train.steps=12", "train.workers=0", "model.width=0.125", "train.batch_size=1", "train.micro_batch=1"]
    run_process(sys.executable, "train/minkowski.py", "finetune", "--data", path, "--out", directory / "run", *settings)
    return directory / "run"


def assert_refused_by_commands(weights, path, message):
    """Assert that each command leads with `message`, and that the setting that the error names overrides it."""
    output_directory = path.with_name("out")
    for arguments in (
        ("check", "minkowski", path, "--out", path.with_name("check")),
        ("evaluate", "minkowski", weights, path),
        ("predict", "minkowski", weights, path, "--out", output_directory),
    ):
        output = " ".join(invoke_cli(*arguments, status=2).split())
        assert message in output
        assert "data.check_coordinates=false" in output
        assert "expected 2 to" not in output
    invoke_cli("predict", "minkowski", weights, path, "--out", output_directory, "data.check_coordinates=false")


@pytest.mark.parametrize("name", ["with_crs.las", "without_crs.las", "a.npy"])
def test_degrees_are_refused(name, foot_run, tmp_path):
    if name.endswith(".las"):
        crs = "EPSG:4326" if name == "with_crs.las" else None
        write_las(tmp_path / name, DEGREES, LABELS, crs=crs, scales=(1e-7, 1e-7, 0.001), point_format=3)
    else:
        write_array(tmp_path / name, np.column_stack([DEGREES, LABELS]))
    assert_refused_by_commands(foot_run, tmp_path / name, "longitude and latitude")


@pytest.mark.parametrize(
    "points",
    [
        DEGREES[:, [1, 0, 2]],
        DEGREES * [1, 1, 0],
        DEGREES.astype(np.float32),
        POINTS / [900, 1110, 0.2] + [8, 47, 400],
        POINTS / [90, 111, 0.2] + [8, 47, 400],
        np.vstack([DEGREES, [0, 0, 0]]),
    ],
    ids=["latitude first", "flat", "float32", "2 km", "20 km", "placeholder"],
)
def test_predictor_refuses_degrees(points, foot_run):
    with pytest.raises(UserError, match="points: x and y are longitude and latitude"):
        load_predictor(foot_run).predict(points)


@pytest.mark.parametrize(
    ("extent", "offset"),
    [
        ((0.1, 0.1, 12), (30, 20, 0)),
        ((0.02, 0.02, 0.02), (0, 0, 0.5)),
        ((2, 2, 200), (0, 0, 0)),
        ((0, 0, 5), (8, 4, 0)),
    ],
    ids=["pole", "small object", "tunnel", "line"],
)
def test_unusual_shapes_are_not_degrees(extent, offset, tmp_path):
    points = np.random.default_rng(0).random((100_000, 3)) * extent + offset
    cloud = read_cloud(write_array(tmp_path / "a.npy", points), DataConfig(), with_labels=False)
    assert np.array_equal(cloud.points, points)


def test_coarse_storage_is_refused(foot_run, tmp_path):
    rows = np.column_stack([POINTS + UTM_OFFSET + [0, 5e6, 0], LABELS]).astype(np.float32)
    assert_refused_by_commands(foot_run, write_array(tmp_path / "float/a.npy", rows), "float32 rounds y to steps of 1")
    path = write_las(tmp_path / "scale/a.las", POINTS, LABELS, scales=(1, 1, 0.01))
    assert_refused_by_commands(foot_run, path, "its LAS scale rounds y to steps of 1")
    with pytest.raises(UserError, match="float32 rounds y"):
        load_predictor(foot_run).predict(rows[:, :3])


def test_earlier_rounding_is_refused_and_a_raster_is_not(foot_run, tmp_path):
    predictor = load_predictor(foot_run)
    points = POINTS + UTM_OFFSET + [0, 5e6, 0]
    with pytest.raises(UserError, match="an earlier conversion to float32 rounds y to steps of 1,"):
        predictor.predict(points.astype(np.float32).astype(np.float64))
    np.savetxt(tmp_path / "a.xyz", points, "%g")
    output = invoke_cli("predict", "minkowski", foot_run, tmp_path / "a.xyz", "--out", tmp_path / "out", status=2)
    assert "text with 6 digits rounds y to steps of 10," in " ".join(output.split())
    assert len(predictor.predict(np.column_stack([points[:, :2].round(), points[:, 2]])).labels) == len(points)


def test_inputs_are_converted_to_the_stored_unit(foot_run, tmp_path):
    predictor = load_predictor(foot_run)
    assert predictor.config.data.unit == "ft"
    expected = predictor.predict(POINTS / FOOT)
    converted = load_predictor(foot_run, data={"input_unit": "m"}).predict(POINTS)
    np.testing.assert_allclose(converted.probabilities, expected.probabilities, atol=1e-6)

    labels = np.where(LABELS == 2, 64, 6)
    fine_scales = (1e-7,) * 3
    paths = [
        write_las(tmp_path / "feet.las", POINTS / FOOT, labels, crs=FOOT_CRS, scales=fine_scales),
        write_las(tmp_path / "meters.las", POINTS, labels, crs=METER_CRS, scales=fine_scales),
        write_las(tmp_path / "both.las", POINTS / [1, 1, US_FOOT], labels, crs="EPSG:26917+6360", scales=fine_scales),
    ]
    feet, meters, both = (run_evaluate_command("minkowski", foot_run, path)["scores"]["loss"] for path in paths)
    assert meters == pytest.approx(feet, rel=1e-3)
    assert both == pytest.approx(feet, rel=1e-3)
    assert run_evaluate_command("minkowski", foot_run, paths[1], "data.unit=null")["scores"]["loss"] != meters

    invoke_cli("predict", "minkowski", foot_run, paths[1], "--out", tmp_path / "out", "coloured=true")
    assert np.array_equal(laspy.read(tmp_path / "out/clouds/meters.las").xyz, laspy.read(paths[1]).xyz)
    voxel_centers = read_labeled_cloud(tmp_path / "out/coloured/meters.las_voxel.ply").points
    np.testing.assert_allclose(voxel_centers.max(0), POINTS.max(0), atol=0.5)


def test_unit_in_a_text_header_is_converted_only_to_a_known_unit(foot_run, tmp_path):
    def write_cloud(unit, length):
        path = tmp_path / f"{unit}.csv"
        rows = np.column_stack([POINTS / length, np.where(LABELS == 2, 64, 6)])
        np.savetxt(path, rows, delimiter=",", header=f"x [{unit}],y [{unit}],z [{unit}],label", comments="")
        return path

    def compute_loss(path, *settings):
        return run_evaluate_command("minkowski", foot_run, path, *settings)["scores"]["loss"]

    foot_path = write_cloud("ft", FOOT)
    millimeter_path = write_cloud("mm", 0.001)
    kilometer_path = write_cloud("km", 1000)
    expected = compute_loss(foot_path)
    assert compute_loss(foot_path, "data.unit=null") == expected
    assert compute_loss(millimeter_path) == pytest.approx(expected, rel=1e-3)
    for path in (millimeter_path, kilometer_path):
        arguments = "predict", "minkowski", foot_run, path, "--out", tmp_path / "refused", "data.unit=null"
        assert "Set data.unit to the unit" in " ".join(invoke_cli(*arguments, status=2).split())


def test_training_files_in_mixed_units_are_converted(tmp_path):
    def run_check(*settings, status=0):
        output = invoke_cli(
            "check", "minkowski", tmp_path / "data", "--out", tmp_path / "out", *settings, status=status
        )
        return " ".join(output.split())

    write_las(tmp_path / "data/a.las", POINTS, LABELS, crs=METER_CRS)
    for seed in (1, 2):
        points, _, labels = generate_tile(seed)
        write_las(tmp_path / f"data/{seed}.las", points / FOOT, labels, crs=FOOT_CRS, point_format=3)
    voxel_pattern = r"Voxels of size 0\.[45]\d* m"  # 3.75 random points per m² have a median spacing of 0.24 m
    assert re.search(voxel_pattern, run_check())
    assert "data.unit=auto" in run_check("data.unit=null", status=2)
    write_las(tmp_path / "data/b.las", generate_tile(3)[0], LABELS)
    assert "b.las: the unit is unknown" in run_check(status=2)
    assert re.search(voxel_pattern, run_check("data.input_unit=m"))


def test_unit_key_overrides_the_unit_of_the_epsg_code():
    cloud = read_labeled_cloud(get_external_test_file("samples/points/las/mvk-thin.las"))
    assert cloud.storage.units == pytest.approx((US_FOOT,) * 3, rel=1e-9)


def test_all_las_files_of_a_run_get_the_same_field(foot_run, tmp_path):
    unclassified = np.ones_like(LABELS)
    new_path = write_las(tmp_path / "in/new.las", POINTS / FOOT, unclassified)
    expected_labels = load_predictor(foot_run).predict(laspy.read(new_path).xyz).labels
    assert "extra field" not in invoke_cli("predict", "minkowski", foot_run, new_path.parent, "--out", tmp_path / "out")
    (output_path,) = (tmp_path / "out/clouds").rglob("new.las")
    assert np.array_equal(laspy.read(output_path).classification, expected_labels)

    write_las(tmp_path / "in/old.las", POINTS / FOOT, unclassified, point_format=3)
    output = invoke_cli("predict", "minkowski", foot_run, new_path.parent, "--out", tmp_path / "out")
    assert "old.las: the model's labels 6 to 64 do not fit the field classification" in " ".join(output.split())
    for name in ("new.las", "old.las"):
        las = laspy.read(output_path.with_name(name))
        assert np.array_equal(las["label"], expected_labels)
        assert np.array_equal(las.classification, unclassified)


def write_colored_cloud(path, colors):
    np.savez(path, points=POINTS, colors=colors, labels=LABELS)
    return path


@pytest.mark.parametrize(
    "colors",
    [
        COLORS.astype(np.uint16),
        COLORS.astype(np.uint16) * 256,
        COLORS.astype(np.uint16) * 257,
        COLORS.astype(np.float32),
        COLORS / 255,
        COLORS / 254.99,
        np.where(COLORS == 255, 65535, COLORS.astype(np.uint16)),
    ],
    ids=["8 bits in 16", "shifted", "scaled", "float", "fraction", "overshoot", "placeholder"],
)
def test_color_ranges_give_the_same_colors(colors, tmp_path):
    assert np.array_equal(read_labeled_cloud(write_colored_cloud(tmp_path / "a.npz", colors)).colors, COLORS)


def test_12_bit_colors_need_their_depth(tmp_path):
    path = write_colored_cloud(tmp_path / "a.npz", COLORS.astype(np.uint16) * 16 + 3)
    with pytest.raises(UserError, match=r"data\.colour_bits"):
        read_labeled_cloud(path)
    assert np.array_equal(read_labeled_cloud(path, colour_bits=12).colors, COLORS)


def test_nan_color_is_gray(tmp_path):
    colors = COLORS / 255
    colors[0] = np.nan
    actual_colors = read_labeled_cloud(write_colored_cloud(tmp_path / "a.npz", colors)).colors
    assert (actual_colors[0] == 127).all()
    assert np.array_equal(actual_colors[1:], COLORS[1:])
