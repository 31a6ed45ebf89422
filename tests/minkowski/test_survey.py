"""The default `finetune` on surveys: input fields, local geometry, the point MLP and the confidence field."""

import json
import multiprocessing
import sys

import laspy
import numpy as np
import pytest
from accelerate import Accelerator
from plyfile import PlyData, PlyElement

from segwright import load_predictor
from segwright.common.errors import UserError
from segwright.data.minkowski import pointwise
from segwright.data.minkowski.cloud import PointCloud
from segwright.data.minkowski.config import DataConfig, DatasetInfo
from segwright.data.minkowski.fields import INFERRED_FIELD_LIMIT, check_sensor_fields, scale_fields
from segwright.data.minkowski.geometry import LocalGeometry
from segwright.data.minkowski.point_features import PointFeatures
from segwright.data.minkowski.readers import read_table
from segwright.data.minkowski.splits import Split
from segwright.models import read_checkpoint
from support.clouds import evaluate_weights
from support.commands import assert_same_run, build_launch_command, invoke_cli, read_outcome, run_process
from support.point_files import generate_tile, write_array
from support.surveys import FINETUNE, SENSOR_FIELDS, SHORT_RUN, generate_survey, infer_info, write_survey


def write_table(path, points, fields, labels):
    columns = dict(zip("xyz", points.T, strict=True)) | fields | {"label": labels}
    records = np.rec.fromarrays([np.asarray(values, float) for values in columns.values()], names=list(columns))
    if path.suffix == ".ply":
        PlyData([PlyElement.describe(records, "vertex")]).write(path)
    elif path.suffix == ".csv":
        np.savetxt(path, records, "%.3f", ",", header=",".join(columns), comments="")
    elif path.suffix == ".npz":
        np.savez(path, points=points, label=labels, **fields)
    else:
        np.save(path, records)
    return path


def test_finetune_learns_from_intensity_and_height_above_a_slope(survey_run, tmp_path):
    metadata = read_checkpoint(survey_run).metadata
    assert metadata.model_config["architecture"] == "point_mlp"
    assert metadata.preprocessing["fields"] == SENSOR_FIELDS
    intensity = generate_survey(0)[1]["intensity"]
    expected_scaling = pytest.approx([intensity.mean(), intensity.std()], rel=1e-3)
    assert metadata.preprocessing["field_scaling"]["intensity"] == expected_scaling
    points, fields, labels = generate_survey(1)
    path = write_survey(tmp_path / "other.las", points + np.array([0, 0, 500]), fields, labels)
    assert evaluate_weights(survey_run, path)["scores"]["point_miou"] > 95


def test_tiles_and_point_order_do_not_change_the_prediction(survey_run, monkeypatch):
    points, fields, _ = generate_survey(1, 1500)
    predictor = load_predictor(survey_run)
    expected = predictor.predict(points, **fields).probabilities
    monkeypatch.setattr(pointwise, "TILE_SIZE", 200)
    result = predictor.predict(points[::-1], **{name: values[::-1] for name, values in fields.items()})
    np.testing.assert_allclose(result.probabilities[::-1], expected, atol=1e-4)


@pytest.mark.parametrize("point_count", [0, 1, 3])
def test_tiny_clouds_and_non_finite_values_are_predicted(survey_run, point_count):
    points, fields, _ = generate_survey(1, point_count + 1)
    points[0] = np.nan
    fields["intensity"] = np.full(len(points), np.nan)
    result = load_predictor(survey_run).predict(points, **fields)
    assert (result.labels[0], result.confidence[0]) == (255, 0)
    assert np.isin(result.labels[1:], [2, 6, 11]).all()
    np.testing.assert_array_equal(result.confidence[1:], result.probabilities[1:].max(1))


def test_a_missing_or_rescaled_field_is_named(survey_run, tmp_path):
    points, fields, labels = generate_survey(1, 300)
    intensity = fields.pop("intensity")
    predictor = load_predictor(survey_run)
    with pytest.raises(UserError, match="has no field intensity, which"):
        predictor.predict(points, **fields)
    for factor in (1 / 16, 16, 256):
        with pytest.raises(UserError, match="intensity has values of about"):
            predictor.predict(points, intensity=factor * intensity, **fields)
    for path in (
        write_table(tmp_path / "a.ply", points, fields, labels),
        write_survey(tmp_path / "a.las", points, fields, labels),
    ):
        output = invoke_cli("predict", "minkowski", survey_run, path, "--out", tmp_path / path.suffix[1:], status=2)
        assert "field intensity" in " ".join(output.split())


def test_field_scaling_applies_to_the_named_field_only(survey_run):
    points, fields, _ = generate_survey(1, 300)
    predictor = load_predictor(survey_run)
    expected = predictor.predict(points, **fields).probabilities
    scaling = [16 * value for value in predictor.config.data.field_scaling["intensity"]]
    fields["intensity"] *= 16
    result = load_predictor(survey_run, data={"field_scaling": {"intensity": scaling}}).predict(points, **fields)
    np.testing.assert_allclose(result.probabilities, expected, atol=1e-6)
    with pytest.raises(UserError, match=r"field_scaling\.intensty: .* has no such input"):
        load_predictor(survey_run, data={"field_scaling": {"intensty": scaling}}).predict(points, **fields)


def test_the_range_of_a_sensor_field_is_checked_under_any_spelling():
    values = np.full((200, 1), 16.0)
    with pytest.raises(UserError, match="scalar_intensity has values of about"):
        check_sensor_fields(values, {"scalar_intensity": (4000, 2000)}, "cloud")
    check_sensor_fields(values, {"intensity": (0, 255)}, "cloud")  # a dark scan in the full range of nuScenes


def test_saturated_returns_are_not_taken_for_another_bit_depth(survey_run):
    points, fields, _ = generate_survey(1, 300)
    fields["intensity"][:2] = 65535
    assert np.isfinite(load_predictor(survey_run).predict(points, **fields).probabilities).all()


@pytest.mark.parametrize("outlier_count", [10, 120])
def test_extreme_intensities_do_not_change_the_scaling(tmp_path, outlier_count):
    points, fields, labels = generate_survey(0)
    expected_scaling = infer_info([write_survey(tmp_path / "a.las", points, fields, labels)]).fields
    fields["intensity"][:outlier_count] = 65535
    scaling = infer_info([write_survey(tmp_path / "b.las", points, fields, labels)]).fields
    assert scaling["intensity"] == pytest.approx(expected_scaling["intensity"], rel=0.01)
    check_sensor_fields(fields["intensity"][:, None].astype(float), {"intensity": scaling["intensity"]}, "b.las")


@pytest.mark.parametrize("noise", [0, 0.03])
def test_the_tail_of_a_named_field_is_not_clipped(tmp_path, noise):
    points, _, labels = generate_survey(0)
    heights = np.random.default_rng(0).normal(0, noise, len(points))
    heights[:20] = np.linspace(1, 20, 20)
    heights[20:80] = np.linspace(1, 3, 60)
    scaling = infer_info([write_table(tmp_path / "a.npz", points, {"height": heights}, labels)], fields="height").fields
    scaled = scale_fields(np.array([[1.0], [3], [5], [9]]), scaling, INFERRED_FIELD_LIMIT)
    assert (np.diff(scaled[:, 0]) > 0.1).all()


def test_the_no_data_value_of_a_named_field_does_not_change_its_scaling(tmp_path):
    points, _, labels = generate_survey(0)
    heights = np.random.default_rng(0).integers(0, 10, len(points)).astype(float)
    heights[:100] = -9999
    scaling = infer_info([write_table(tmp_path / "a.npz", points, {"height": heights}, labels)], fields="height").fields
    assert scaling["height"] == pytest.approx((heights[100:].mean(), heights[100:].std()), rel=0.01)


def test_a_field_that_is_constant_in_95_percent_of_the_points_is_an_input(tmp_path):
    points, fields, labels = generate_survey(0)
    fields["number_of_returns"] = np.where(np.arange(len(points)) % 20, 1, 2)
    assert "number_of_returns" in infer_info([write_survey(tmp_path / "a.las", points, fields, labels)]).fields


def test_weights_without_a_field_limit_clip_at_100(survey_run):
    points, fields, _ = generate_survey(1, 300)
    fields["intensity"][0] = 65535
    checkpoint = read_checkpoint(survey_run)
    older_settings = {name: value for name, value in checkpoint.metadata.preprocessing.items() if name != "field_limit"}
    for settings, expected_limit in ((checkpoint.metadata.preprocessing, 8), (older_settings, 100)):
        config = DataConfig(**settings)
        cloud = PointCloud(points, None, np.zeros(300), fields=np.column_stack(list(fields.values())))
        features = PointFeatures(cloud, DatasetInfo.from_config(config), config.up_axis).compute_rows(np.arange(300))
        assert features[0, 0] == expected_limit


@pytest.mark.slow
def test_finetune_learns_from_intensity_despite_extreme_values(tmp_path):
    points, fields, labels = generate_survey(0)
    fields["intensity"][:10] = 65535
    path = write_survey(tmp_path / "a.las", points, fields, labels)
    run_process(sys.executable, *FINETUNE, "--data", path, "--out", tmp_path / "run", *SHORT_RUN)
    other_path = write_survey(tmp_path / "b.las", *generate_survey(1))
    assert evaluate_weights(tmp_path / "run", other_path)["scores"]["point_miou"] > 95


@pytest.mark.parametrize(
    ("settings", "expected_fraction"),
    [((), 0.1), (("model.architecture=point_mlp",), 0.1), (("model.width=0.5",), 0.2), (("data.val_share=0.3",), 0.3)],
)
def test_check_shows_the_strip_that_finetune_holds_out(tmp_path, settings, expected_fraction):
    path = write_survey(tmp_path / "a.las", *generate_survey(0, 500))
    invoke_cli("check", "minkowski", path, "--out", tmp_path / "check", *settings)
    splits = json.loads((tmp_path / "check" / "check.json").read_text())["splits"]
    assert splits["val"]["labeled"] == pytest.approx(500 * expected_fraction, abs=2)


def test_predictor_takes_the_bit_fields_of_laspy(survey_run, tmp_path):
    points, fields, labels = generate_survey(1, 300)
    las = laspy.read(write_survey(tmp_path / "a.las", points, fields, labels))
    predictor = load_predictor(survey_run)
    result = predictor.predict(las.xyz, **{name: las[name] for name in SENSOR_FIELDS})
    np.testing.assert_array_equal(result.probabilities, predictor.predict(las.xyz, **fields).probabilities)


def test_an_outlier_at_the_origin_does_not_change_a_dense_survey(survey_run):
    points, fields, _ = generate_survey(1, 1500)
    predictor = load_predictor(survey_run, data={"voxel": 0.05})
    expected = predictor.predict(points[1:], **{name: values[1:] for name, values in fields.items()})
    points[0] = 0
    np.testing.assert_allclose(predictor.predict(points, **fields).probabilities[1:], expected.probabilities, atol=1e-4)


@pytest.mark.parametrize("suffix", [".las", ".ply", ".csv", ".npy", ".npz"])
def test_predict_writes_the_confidence(survey_run, tmp_path, suffix):
    points, fields, labels = generate_survey(1, 300)
    path = (write_survey if suffix == ".las" else write_table)(tmp_path / f"a{suffix}", points, fields, labels)
    expected = load_predictor(survey_run).predict(points, **fields)
    for name in ("first", "second"):  # the second input has the field already
        invoke_cli("predict", "minkowski", survey_run, path, "--out", tmp_path / name, "confidence=true")
        path = tmp_path / name / "clouds" / path.name
        columns = read_table(path, DataConfig()).columns
        np.testing.assert_array_equal(columns["classification" if suffix == ".las" else "label"], expected.labels)
        np.testing.assert_allclose(columns["confidence"], expected.confidence, atol=1e-4)


@pytest.mark.parametrize(
    ("input_name", "label_name", "label_dtype"),
    [
        ("sequences/08/velodyne/000000.bin", "sequences/08/predictions/000000.label", "<u4"),
        ("a.pcd.bin", "a_lidarseg.bin", "u1"),
        ("scene/coord.npy", "scene/segment.npy", None),
    ],
)
def test_predict_writes_the_confidence_beside_a_label_file(demo_run, tmp_path, input_name, label_name, label_dtype):
    points = generate_tile(point_count=200)[0].astype(np.float32)
    extra_column_count = {"<u4": 1, "u1": 2, None: 0}[label_dtype]  # the intensity, and the ring index
    write_array(tmp_path / "data" / input_name, np.pad(points, ((0, 0), (0, extra_column_count))))
    expected = load_predictor(demo_run).predict(points)
    invoke_cli("predict", "minkowski", demo_run, tmp_path / "data", "--out", tmp_path / "out", "confidence=true")
    label_path = tmp_path / "out/clouds" / label_name
    labels = np.fromfile(label_path, label_dtype) if label_dtype else np.load(label_path)
    np.testing.assert_array_equal(labels, expected.labels)
    np.testing.assert_array_equal(np.load(label_path.with_suffix(".confidence.npy")), expected.confidence)


def test_only_informative_sensor_fields_are_selected(tmp_path):
    points, fields, labels = generate_survey(0, 400)
    rng = np.random.default_rng(0)
    other_fields = {"gps_time": np.arange(400), "point_source_id": labels, "range.m": rng.random(400)}
    exported_fields = {"scalar_Intensity": fields["intensity"], "ReturnNumber": fields["return_number"]}
    paths = [write_table(tmp_path / "a.ply", points, exported_fields | other_fields, labels)]
    assert list(infer_info(paths).fields) == ["intensity", "return_number"]
    assert list(infer_info(paths, fields="Range.m,auto").fields) == ["range.m", "intensity", "return_number"]
    with pytest.raises(UserError, match="label holds the labels"):
        infer_info(paths, fields="label")
    with pytest.raises(UserError, match="has no field deviation"):
        infer_info(paths, fields="deviation")

    for intensity in (np.zeros(400), 256 * fields["intensity"]):
        other_path = write_table(tmp_path / "b.ply", points, fields | {"intensity": intensity}, labels)
        assert list(infer_info([*paths, other_path]).fields) == ["return_number"]

    copies = {"intensity": 7 * labels, "red": 20 * labels, "green": labels, "blue": labels, "nir": np.full(400, 9)}
    labels[:5] = 2  # corrected after the copies were made
    info = infer_info([write_table(tmp_path / "c.ply", points, fields | copies, labels)])
    assert (info.features, list(info.fields)) == (("ones",), SENSOR_FIELDS[1:])


def test_class_colors_are_detected_with_other_inputs_too(tmp_path, caplog):
    points, fields, labels = generate_survey(0, 400)
    colors = {"red": 20 * labels, "green": labels, "blue": labels}
    paths = [write_table(tmp_path / "a.ply", points, fields | colors, labels)]
    assert infer_info(paths, fields="intensity").features == ("ones",)
    assert infer_info(paths, fields=(), geometry=True).features == ("ones",)
    with caplog.at_level("WARNING", "segwright"):
        assert infer_info(paths, fields=(), features="colour").uses_color  # as inherited from `train.init`
    assert "the scores mean nothing" in caplog.text


def test_a_quarter_of_the_training_points_come_from_thinned_copies(tmp_path):
    points = np.arange(2000.0)[:, None] * (1, 0, 0)
    path = write_table(tmp_path / "line.ply", points, {}, 1 + np.arange(2000) % 2)
    settings = {"geometry": True, "voxel": 1, "train_points": 4000, "augment": {"scale": 0, "feature_noise": 0}}
    preprocessor = pointwise.PointwisePreprocessor(DataConfig(**settings), infer_info([path], **settings), is_4d=False)
    split = Split("all", tmp_path, [path.relative_to(tmp_path)])
    dataset = pointwise.PointSampleDataset(split, preprocessor, 0, Accelerator(cpu=True))
    feats = dataset.load_sample(0, np.random.default_rng(0)).inputs.feats.numpy()
    lengths = 0.05 * np.sinh(4 * feats[:, 1 + 3])  # the standard deviation of the 14 nearest points along the line
    is_thinned = lengths > 1.01 * np.arange(14).std()
    assert is_thinned.mean() == pytest.approx(0.25, abs=0.06)


def test_a_forked_worker_reads_laz_after_its_parent(tmp_path):
    path = write_survey(tmp_path / "a.laz", *generate_survey(0, 100))
    read_table(path, DataConfig())
    worker = multiprocessing.get_context("fork").Process(target=read_table, args=(path, DataConfig()))
    worker.start()
    worker.join(timeout=60)
    worker.kill()
    assert worker.exitcode == 0


def test_descriptors_are_independent_of_the_other_requested_points():
    points = np.random.default_rng(0).uniform(0, 40, (10_000, 3))
    geometry = LocalGeometry(points, np.empty((len(points), 0), np.float32))
    indices = np.arange(len(points))
    expected = geometry.describe_points(indices[::7])
    np.testing.assert_array_equal(geometry.describe_points(indices)[::7], expected)


def test_height_above_the_ground_is_independent_of_the_slope():
    points = np.column_stack([np.mgrid[:60, :60].reshape(2, -1).T + 0.5, np.zeros(3600)])
    points = np.vstack([points, [30.2, 30.3, 10]])
    points[:, 2] += 0.4 * points[:, 0]
    descriptors = LocalGeometry(points, np.empty((len(points), 0), np.float32)).describe_points(np.array([1830, 3600]))
    plane_heights = 0.05 * np.sinh(4 * descriptors[:, 11 + 9 + 1])  # above the plane through the cells of size 2
    np.testing.assert_allclose(plane_heights, [0, 10], atol=0.1)


@pytest.mark.slow
def test_finetune_resumes_exactly_and_keeps_the_inputs_of_initial_weights(survey_run, tmp_path):
    command = (sys.executable, *FINETUNE, "--data", survey_run.parent / "survey.las", "--out")
    run_process(*command, tmp_path / "resumed", *SHORT_RUN, "train.max_minutes=0.0001")
    assert read_outcome(tmp_path / "resumed")["step"] < 40
    run_process(*command, tmp_path / "resumed", "train.max_minutes=null")
    assert_same_run(tmp_path / "resumed", survey_run)

    unet_settings = ("train.steps=1", "train.workers=0")
    run_process(*command, tmp_path / "unet", *unet_settings, "model.width=0.125", "data.fields=intensity")
    for source, architecture in ((survey_run, "point_mlp"), (tmp_path / "unet", "minkowski_unet")):
        run_process(*command, tmp_path / architecture, *unet_settings, f"train.init={source}")
        initial, result = (read_checkpoint(path).metadata for path in (source, tmp_path / architecture))
        assert result.model_config["architecture"] == architecture
        assert result.preprocessing == initial.preprocessing


@pytest.mark.exhaustive
def test_adam_does_not_get_the_weight_decay_of_adamw(survey_run, tmp_path):
    path = survey_run.parent / "survey.las"
    run_process(sys.executable, *FINETUNE, "--data", path, "--out", tmp_path, *SHORT_RUN, "optimizer.name=adam")
    assert "optimizer.weight_decay=0.0001 " in (tmp_path / "train.log").read_text()


@pytest.mark.exhaustive
def test_two_processes_train_the_same_model(survey_run, tmp_path):
    path = survey_run.parent / "survey.las"
    run_process(*build_launch_command(2), *FINETUNE, "--data", path, "--out", tmp_path, *SHORT_RUN)
    expected = read_checkpoint(survey_run).state_dict
    for name, tensor in read_checkpoint(tmp_path).state_dict.items():
        np.testing.assert_allclose(tensor, expected[name], atol=1e-4)


@pytest.mark.exhaustive
def test_inferred_batch_size_resumes_exactly(tmp_path):
    path = write_survey(tmp_path / "survey.las", *generate_survey(0))
    command = (sys.executable, *FINETUNE, "--data", path, "train.steps=40", "data.train_points=4000", "--out")
    run_process(*command, tmp_path / "uninterrupted")
    run_process(*command, tmp_path / "resumed", "train.max_minutes=0.0001")
    assert 0 < read_outcome(tmp_path / "resumed")["step"] < 40
    run_process(*command, tmp_path / "resumed", "train.max_minutes=null")
    assert_same_run(tmp_path / "resumed", tmp_path / "uninterrupted")


@pytest.mark.exhaustive
def test_inferred_batch_size_suits_two_processes(tmp_path):
    path = write_survey(tmp_path / "survey.las", *generate_survey(0))
    settings = ("train.steps=2", "data.train_points=4000")
    run_process(*build_launch_command(2), *FINETUNE, "--data", path, "--out", tmp_path / "run", *settings)
    assert read_outcome(tmp_path / "run")["step"] == 2


@pytest.mark.exhaustive
def test_the_exported_graph_gives_the_predictors_probabilities(survey_run, tmp_path):
    import onnxruntime

    invoke_cli("export", survey_run, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])["fields"] == SENSOR_FIELDS
    points, fields, _ = generate_survey(1, 700)
    predictor = load_predictor(survey_run)
    sums = np.zeros((len(points), 3))
    for indices, feats in predictor.iterate_point_features(predictor.preprocess(points, **fields)):
        sums[indices] += np.exp(session.run(None, {"feats": feats})[0])
    expected = predictor.predict(points, **fields).probabilities
    np.testing.assert_allclose(sums / sums.sum(1, keepdims=True), expected, atol=1e-4)
