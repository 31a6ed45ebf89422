"""A large survey is read in chunks and processed in blocks, with the results of one piece."""

import signal
import tempfile
from pathlib import Path

import laspy
import numpy as np
import pytest
from accelerate import Accelerator
from PIL import Image

from segwright import load_predictor
from segwright.common.errors import UserError
from segwright.data.minkowski import blocks as block_stores
from segwright.data.minkowski import cloud as clouds
from segwright.data.minkowski import spacing
from segwright.data.minkowski.blocks import BlockStore
from segwright.data.minkowski.cloud import ChunkedCloud, PointCloud
from segwright.data.minkowski.config import DataConfig
from segwright.data.minkowski.content_hash import hash_cloud
from segwright.data.minkowski.pointwise import PointSampleDataset, PointwisePreprocessor
from segwright.data.minkowski.readers import las as las_reader
from segwright.data.minkowski.readers import read_cloud
from segwright.data.minkowski.readers.chunks import read_chunked_cloud
from segwright.data.minkowski.splits import CloudSource, Split, resolve_training_splits
from segwright.data.parallel import map_across_processes
from support.clouds import evaluate_weights
from support.commands import invoke_cli
from support.point_files import UTM_OFFSET
from support.surveys import generate_survey, infer_info, write_survey

POINT_COUNT = 4000
MAX_LOADED_POINTS = 3000


def lower_limits(monkeypatch):
    """Make the surveys of these tests large. Loading one of their files whole is then an error."""
    monkeypatch.setattr(clouds, "MAX_LOADED_POINTS", MAX_LOADED_POINTS)
    monkeypatch.setattr(clouds, "CHUNK_SIZE", 900)
    monkeypatch.setattr(las_reader, "MAX_POINTS", MAX_LOADED_POINTS)


def generate_long_survey():
    """Return a survey that spans many cells at the voxel size of `survey_run`."""
    points, fields, labels = generate_survey(1, POINT_COUNT)
    points[:, :2] = UTM_OFFSET[:2] + (points[:, :2] - UTM_OFFSET[:2]) * (30, 8)
    return points, fields, labels


def test_blocks_are_bounded_and_their_cores_partition_the_cloud(monkeypatch):
    lower_limits(monkeypatch)
    points = np.random.default_rng(0).uniform(-2000, 2000, (20_000, 3))
    points[0] = 1e8
    cloud = ChunkedCloud.from_cloud(PointCloud(points, None, np.zeros(len(points), np.int32)))
    blocks = list(BlockStore(cloud.enumerate_chunks(), len(points), voxel_size=1, up_axis=1))
    assert max(len(block.cloud.points) for block in blocks) <= MAX_LOADED_POINTS
    assert sorted(np.concatenate([block.input_indices for block in blocks])) == list(range(len(points)))
    for block in blocks:
        np.testing.assert_array_equal(block.cloud.points[block.core_rows], points[block.input_indices])


def test_the_predictor_has_no_seams(survey_run, monkeypatch):
    points, fields, _ = generate_long_survey()
    points[5] = np.nan
    predictor = load_predictor(survey_run)
    expected = predictor.predict(points, **fields).probabilities
    lower_limits(monkeypatch)
    np.testing.assert_allclose(predictor.predict(points, **fields).probabilities, expected, atol=1e-4)


def test_predict_and_evaluate_equal_the_results_of_one_piece(survey_run, tmp_path, monkeypatch):
    path = write_survey(tmp_path / "a.laz", *generate_long_survey())
    command = ("predict", "minkowski", survey_run, path, "confidence=true", "--out")
    invoke_cli(*command, tmp_path / "expected")
    expected_result = evaluate_weights(survey_run, path)
    lower_limits(monkeypatch)
    assert "block 2 of" in invoke_cli(*command, tmp_path / "actual")
    result = evaluate_weights(survey_run, path)
    assert result["counts"] == expected_result["counts"]
    assert result["scores"] == pytest.approx(expected_result["scores"], abs=1e-3)

    actual, expected = (laspy.read(tmp_path / name / "clouds/a.laz") for name in ("actual", "expected"))
    np.testing.assert_allclose(actual["confidence"], expected["confidence"], atol=1e-4)
    np.testing.assert_array_equal(actual.classification, expected.classification)
    original = laspy.read(path)
    for name in set(original.point_format.dimension_names) - {"classification"}:
        np.testing.assert_array_equal(actual[name], original[name])
    actual_image, expected_image = (
        np.asarray(Image.open(tmp_path / name / "pictures/a.laz.png")) for name in ("actual", "expected")
    )
    np.testing.assert_array_equal(actual_image, expected_image)


def test_chunks_have_the_colors_hash_and_voxel_size_of_the_whole_file(tmp_path, monkeypatch):
    points, fields, labels = generate_long_survey()
    colors = np.random.default_rng(0).integers(0, 256, (3, POINT_COUNT))
    colors[:, -10:] = 60_000  # only the last chunk shows that the colors have 16 bits
    fields |= dict(zip(("red", "green", "blue"), colors, strict=True))
    labels[-1] = 9
    path = write_survey(tmp_path / "a.las", points, fields, labels)
    monkeypatch.setattr(spacing, "SPACING_SAMPLE_SIZE", 500)
    expected = read_cloud(path, DataConfig(), with_labels=True)
    expected_hash = hash_cloud(ChunkedCloud.from_cloud(expected))
    expected_voxel_size = spacing.estimate_voxel_size(ChunkedCloud.from_cloud(expected), up_axis=2)
    lower_limits(monkeypatch)
    cloud = read_chunked_cloud(path, DataConfig(), with_labels=True)
    np.testing.assert_array_equal(np.concatenate([chunk.colors for chunk in cloud.iterate_chunks()]), expected.colors)
    assert hash_cloud(cloud) == expected_hash
    assert spacing.estimate_voxel_size(cloud, up_axis=2) == expected_voxel_size
    assert list(infer_info([path]).classes) == [2, 6, 9, 11]


def test_training_points_come_from_all_blocks_outside_the_strip(tmp_path, monkeypatch):
    points, fields, labels = generate_long_survey()
    fields["nir"] = points[:, 0] - UTM_OFFSET[0]
    path = write_survey(tmp_path / "a.laz", points, fields, labels)
    lower_limits(monkeypatch)
    settings = {"fields": "nir", "field_scaling": {"nir": (0, 12)}, "voxel": 0.3, "check_fields": False}
    config = DataConfig(root=path, val_share=0.1, train_points=1000, augment={"feature_noise": 0}, **settings)
    strip = resolve_training_splits(config, is_4d=False)[0].strip
    assert strip["lower"] < strip["upper"]
    strip = {"axis": 0, "lower": UTM_OFFSET[0] + 480, "upper": UTM_OFFSET[0] + 600}
    split = Split("train", tmp_path, [path.relative_to(tmp_path)], strip)
    preprocessor = PointwisePreprocessor(config, infer_info([path], **settings), is_4d=False)
    dataset = PointSampleDataset(split, preprocessor, 0, Accelerator(cpu=True))
    assert dataset.labeled_count == np.count_nonzero((fields["nir"] < 480) | (fields["nir"] > 600))
    positions = 12 * dataset.load_sample(0, np.random.default_rng(0)).inputs.feats[:, 1].numpy()
    counts, _ = np.histogram(positions, np.linspace(0, 1200, 11))
    assert counts[4] <= 2  # positions are rounded
    assert np.delete(counts, 4).min() > 0.5 * len(positions) / 9


def test_a_truncated_survey_is_refused(tmp_path, monkeypatch):
    path = write_survey(tmp_path / "a.las", *generate_long_survey())
    path.write_bytes(path.read_bytes()[: -100 * laspy.PointFormat(8).size])
    lower_limits(monkeypatch)
    with pytest.raises(UserError, match="it ends after 3,900 of its 4,000 points"):
        read_chunked_cloud(path, DataConfig(), with_labels=False)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_temporary_directory_is_named(monkeypatch):
    lower_limits(monkeypatch)
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: Path("/dev/full").open("wb"))  # noqa: SIM115
    points, _, labels = generate_long_survey()
    cloud = ChunkedCloud.from_cloud(PointCloud(points, None, labels))
    with pytest.raises(UserError, match=r"No space left on device\. Set TMPDIR"):
        BlockStore(cloud.enumerate_chunks(), POINT_COUNT, voxel_size=1, up_axis=2)


@pytest.mark.parametrize("has_tmpdir", [False, True])
def test_the_temporary_file_is_in_tmpdir_or_else_on_a_disk(tmp_path, monkeypatch, has_tmpdir):
    lower_limits(monkeypatch)
    monkeypatch.setattr(block_stores, "DISK_TEMPORARY_DIRECTORY", str(tmp_path / "disk"))
    (tmp_path / "disk").touch()  # writable, but no directory: the error shows that it was selected
    monkeypatch.setenv("TMPDIR", str(tmp_path / "missing") if has_tmpdir else "")
    points, _, labels = generate_long_survey()
    cloud = ChunkedCloud.from_cloud(PointCloud(points, None, labels))
    with pytest.raises(UserError, match=f"{'missing' if has_tmpdir else 'disk'}: cannot hold the temporary copy"):
        BlockStore(cloud.enumerate_chunks(), POINT_COUNT, voxel_size=1, up_axis=2)


def test_weights_of_the_release_keep_the_strip_of_the_whole_file(tmp_path, monkeypatch):
    path = write_survey(tmp_path / "a.laz", *generate_long_survey())
    source = CloudSource(DataConfig(root=path), is_4d=False)
    expected_strip = source.select_boundary(Path(path.name))
    monkeypatch.setattr(clouds, "MAX_LOADED_POINTS", MAX_LOADED_POINTS)
    monkeypatch.setattr(clouds, "CHUNK_SIZE", 900)
    assert source.select_version1_boundary(Path(path.name)) == expected_strip


def test_ctrl_c_interrupts_the_processing_of_a_single_file():
    finished_files = []

    def process_file(file):
        signal.raise_signal(signal.SIGINT)
        finished_files.append(file)

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            map_across_processes("describing points", process_file, ["a.laz"], Accelerator(cpu=True))
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert not finished_files
