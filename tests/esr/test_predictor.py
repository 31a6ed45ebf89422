"""`load_predictor` for ESR."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from segwright import load_predictor, models
from segwright.common.checkpoint import write_checkpoint
from segwright.common.config import parse_assignments
from segwright.common.errors import UserError
from support.commands import invoke_cli
from support.events import create_moving_bar, read_recording

SIZE = 24, 40
RECORDS = np.rec.fromarrays(create_moving_bar(), names="x,y,t,p")
RECORDS.flags.writeable = False


def predict_stream(predictor, chunks):
    results = [predictor.predict(chunk, SIZE) for chunk in chunks]
    return np.concatenate([result.events for result in [*results, predictor.flush()]])


@pytest.fixture(scope="module")
def recurrent_weights(blur_weights, tmp_path_factory):
    """Weights whose output also depends on the neighboring windows and on the recurrent state."""
    checkpoint = models.read_checkpoint(blur_weights).replace_metadata(preprocessing={"window": 100, "density": 0.25})
    weight = checkpoint.state_dict["spacetime_fuse.recons.1.conv2d.weight"].clone()
    weight[:2] = weight[2:4]
    state_dict = {**checkpoint.state_dict, "spacetime_fuse.recons.1.conv2d.weight": weight}
    path = tmp_path_factory.mktemp("weights") / "recurrent.safetensors"
    write_checkpoint(replace(checkpoint, state_dict=state_dict), path)
    return path


@pytest.fixture
def predictor(recurrent_weights):
    return load_predictor(recurrent_weights, device="cpu", data={"window": 1000})


@pytest.mark.parametrize(
    "assignments",
    [
        ["data.density=0.1"],  # more windows than one model pass takes
        ["output.seed=3"],
        ["data.window=700", "data.overlap=100", "output.times=linear", "output.rounding=nearest"],
        ["data.mode=time", "data.window=0.1"],
    ],
)
def test_any_chunking_equals_the_predict_command(assignments, recurrent_weights, tmp_path):
    rng = np.random.default_rng(0)
    records = RECORDS.copy()
    records["t"] += rng.integers(500, size=len(records))  # slightly out of order
    records["x"][[5, 4000]] = -1, SIZE[1]
    np.savez(tmp_path / "bar.npz", events=records, height=SIZE[0], width=SIZE[1])
    invoke_cli("predict", "esr", recurrent_weights, tmp_path / "bar.npz", "--out", tmp_path / "out", *assignments)
    _, expected = read_recording(tmp_path / "out/events/bar.h5")
    assert len(expected.t) > len(records)

    predictor = load_predictor(recurrent_weights, device="cpu", **parse_assignments(assignments))
    boundaries = np.sort([0, 1, 1, 2, *rng.integers(len(records), size=200)])
    for chunks in ([records], np.split(records, boundaries)):
        actual = predict_stream(predictor, chunks)
        for field, column in zip("xytp", expected, strict=True):
            np.testing.assert_array_equal(actual[field], column, strict=True)


def test_events_are_returned_before_the_stream_ends(recurrent_weights):
    predictor = load_predictor(recurrent_weights, device="cpu", data={"window": 100})
    records = RECORDS[:4000].copy()
    records["y"][7] = SIZE[0]
    result = predictor.predict(records, SIZE)
    assert len(result.events) > 3000
    assert result.sensor_size == (48, 80)
    assert result.dropped_count == 1
    image = np.asarray(result.to_image())
    assert image.shape == (48, 80, 3)
    assert image[:24, :, 1].sum() > 2 * image[24:, :, 1].sum()  # positive events are green, and in the upper half
    assert image[24:, :, 0].sum() > 2 * image[:24, :, 0].sum()


def test_reset_discards_the_stream(recurrent_weights):
    predictor = load_predictor(recurrent_weights, device="cpu", data={"window": 100})
    expected = predict_stream(predictor, [RECORDS[:500]])
    assert len(predictor.predict(RECORDS[:4000], SIZE).events)  # the model has run, and has a state
    predictor.reset()
    assert len(predictor.flush().events) == 0
    np.testing.assert_array_equal(predict_stream(predictor, [RECORDS[:500]]), expected)


def test_other_field_names_types_and_units_give_the_same_events(predictor, recurrent_weights):
    expected = predict_stream(predictor, [RECORDS])
    columns = [RECORDS["t"] / 1e6, np.where(RECORDS["p"], 1, -1), RECORDS["y"].astype(float), RECORDS["x"].astype("u2")]
    records = np.rec.fromarrays(columns, names="timestamp,polarity,y,x")
    with pytest.raises(UserError, match=r"integer microseconds, got dtype float64.*time_unit"):
        predictor.predict(records, SIZE)
    predictor = load_predictor(recurrent_weights, device="cpu", data={"window": 1000}, stream={"time_unit": "s"})
    np.testing.assert_array_equal(predict_stream(predictor, [records]), expected)


def test_invalid_chunks_are_rejected_without_changing_the_stream(predictor):
    expected = predict_stream(predictor, [RECORDS])
    first_result = predictor.predict(RECORDS[:3000], SIZE)
    wrong_polarities = np.rec.fromarrays([[1, 1], [1, 1], RECORDS["t"][3000:3002], [0, 7]], names="x,y,t,p")
    for events, sensor_size, message in [
        (np.zeros((5, 4)), SIZE, r"expected a structured array of shape \(N,\).*got shape \(5, 4\) and dtype float64"),
        (RECORDS.reshape(2, -1), SIZE, r"got shape \(2, 3000\)"),
        (RECORDS[["x", "y", "t"]], SIZE, "fields x, y, t and p, got shape"),
        ([(1, 2, 3, 1)], SIZE, "got a list"),
        (wrong_polarities, SIZE, "polarity of 7"),
        (RECORDS[:10], SIZE, "clock jumps back"),
        (RECORDS[3000:], (24.0, 40), r"sensor_size: expected \(height, width\).*got \(24.0, 40\)"),
        (RECORDS[3000:], (0, 40), "integers from 1 to 8192"),
        (RECORDS[3000:], (40, 24), r"expected \(24, 40\), as for the earlier chunks, got \(40, 24\)"),
    ]:
        with pytest.raises(UserError, match=message):
            predictor.predict(events, sensor_size)
    actual = np.concatenate([first_result.events, predict_stream(predictor, [RECORDS[3000:]])])
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("data", "sensor_size", "message"),
    [
        ({"mode": "frame"}, SIZE, "data.mode=frame"),
        ({"mode": "time"}, SIZE, "data.window in seconds"),
        ({}, (4000, 4000), "limit"),
    ],
)
def test_unusable_settings_are_rejected(data, sensor_size, message, recurrent_weights):
    with pytest.raises(UserError, match=message):
        load_predictor(recurrent_weights, device="cpu", data=data).predict(RECORDS, sensor_size)


def test_non_finite_output_is_an_error(predictor):
    predictor.model.tail.conv2d.bias.data[0] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        predict_stream(predictor, [RECORDS])


def test_upstream_checkpoint_has_class_names(upstream_checkpoint):
    assert load_predictor(upstream_checkpoint, device="cpu").class_names == ("positive", "negative")


def test_local_density_replaces_a_stored_window(upstream_checkpoint):
    config = load_predictor(upstream_checkpoint, device="cpu", data={"local_density": 0.5}).get_data_config(SIZE)
    assert config.get_max_hop_density() == 0.25


def test_fallback_density_is_rejected_for_inputs_on_the_output_grid(blur_weights):
    with pytest.raises(UserError, match=r"data.fallback_density does not apply to model.architecture=esr"):
        load_predictor(blur_weights, device="cpu", data={"fallback_density": 2})
