"""Events in one HDF5 table, AEDAT 2.0 without a chip, and times that their storage type has rounded."""

import h5py
import numpy as np
import pytest

from segwright import load_predictor
from segwright.common.errors import UserError
from segwright.data.esr.levels import open_levels
from segwright.data.esr.streams import StreamConfig, open_recording
from support.events import UNIX_TIME

GENERATOR = np.random.default_rng(0)
T = np.sort(GENERATOR.integers(500_000, size=400))
X = GENERATOR.integers(64, size=400)
Y = GENERATOR.integers(48, size=400)
P = GENERATOR.integers(2, size=400)
SIZE = {"width": 64, "height": 48}
V2E_ROWS = np.column_stack([T, X, Y, P]).astype(np.uint32)
MVSEC_ROWS = np.column_stack([X, Y, T / 1e6, 2 * P - 1])


def read_rows(path, **settings):
    """Return the sensor size and the rows of t, x, y and p."""
    recording = open_recording(path, StreamConfig(**settings))
    x, y, t, p = np.concatenate([np.stack(chunk) for chunk in recording.iterate_chunks()], axis=1)
    return recording.size, np.column_stack([t, x, y, p]).tolist()


def write_hdf5(path, datasets, **attributes):
    with h5py.File(path, "w") as file:
        file.update(datasets)
        file.attrs.update(attributes)
    return path


@pytest.mark.parametrize(
    ("datasets", "settings"),
    [
        ({"events": V2E_ROWS}, SIZE),
        ({"events": V2E_ROWS, "frame": np.zeros((2, 48, 64), np.uint8)}, {}),
        ({"events": V2E_ROWS * np.uint32([1000, 1, 1, 1])}, SIZE | {"time_unit": "ns"}),
        ({"events": V2E_ROWS[:, [1, 2, 0, 3]]}, SIZE | {"time_unit": "us"}),
        ({"events": V2E_ROWS[:, [0, 2, 1, 3]]}, SIZE | {"time_unit": "us", "columns": "t,y,x,p"}),
        ({"data": MVSEC_ROWS.T}, SIZE),
        ({"events": np.rec.fromarrays([P, Y, X, T], names="p,y,x,t_us")}, SIZE),
        ({"davis/left/events": MVSEC_ROWS}, SIZE | {"time_unit": "us", "columns": "t,x,y,p"}),
        (
            {
                "davis/left/events": MVSEC_ROWS,
                "davis/right/events": MVSEC_ROWS[:9],
                "davis/left/image_raw": np.zeros((1, 48, 64)),
            },
            {},
        ),
        (
            {"davis/left/events": MVSEC_ROWS[:9], "davis/right/events": MVSEC_ROWS},
            SIZE | {"dataset": "davis/right/events"},
        ),
        ({f"camera/left/{name}": column for name, column in zip("xytp", MVSEC_ROWS.T, strict=True)}, SIZE),
    ],
)
def test_hdf5_layout_yields_the_events(datasets, settings, tmp_path):
    assert read_rows(write_hdf5(tmp_path / "a.h5", datasets), **settings) == ((48, 64), V2E_ROWS.tolist())


@pytest.mark.parametrize(
    ("datasets", "message"),
    [
        ({"a/events": V2E_ROWS, "b/events": V2E_ROWS}, "stream.dataset to one of a/events, b/events"),
        ({"boxes": V2E_ROWS, "images": X}, r"unsupported HDF5 layout \(it contains boxes, images"),
        ({"events": V2E_ROWS.astype(np.int64)}, "stream.time_unit"),
    ],
)
def test_ambiguous_hdf5_layout_is_rejected(datasets, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read_rows(write_hdf5(tmp_path / "a.h5", datasets), **SIZE)


def write_aedat2(path, addresses, header_line=b"# Timestamps tick is 1 us"):
    path.write_bytes(
        b"#!AER-DAT2.0\r\n" + header_line + b"\r\n" + np.column_stack([addresses, T]).astype(">u4").tobytes()
    )
    return path


@pytest.mark.parametrize(
    ("height", "width", "shifts"),
    [(260, 346, (12, 22, 11)), (180, 240, (12, 22, 11)), (480, 640, (12, 22, 11)), (480, 640, (1, 11, 0))],
)
def test_aedat2_without_chip_uses_the_configured_size(height, width, shifts, tmp_path):
    path = write_aedat2(
        tmp_path / "a.aedat", (width - 1 - X) << shifts[0] | (height - 1 - Y) << shifts[1] | P << shifts[2]
    )
    assert read_rows(path, width=width, height=height) == ((height, width), V2E_ROWS.tolist())
    with pytest.raises(UserError, match=r"names no chip.*Set stream\.width"):
        read_rows(path)


def test_aedat2_of_another_size_or_chip_is_rejected(tmp_path):
    path = write_aedat2(tmp_path / "a.aedat", (345 - X) << 12 | (259 - Y) << 22 | P << 11)
    with pytest.raises(UserError, match="at least 346×260, got 240×180"):
        read_rows(path, width=240, height=180)
    dvs128_addresses = Y << 8 | X << 1 | P
    with pytest.raises(UserError, match="address layout is not supported"):
        read_rows(write_aedat2(path, dvs128_addresses), width=128, height=128)
    with pytest.raises(UserError, match="chip DVS128 is not supported"):
        read_rows(write_aedat2(path, dvs128_addresses, b"# AEChip: retina.DVS128"), width=128, height=128)


def write_columns(path, times):
    columns = {"t": times, "x": X, "y": Y, "p": P}
    if path.suffix == ".npz":
        np.savez(path, **columns)
    elif path.suffix == ".npy":
        np.save(path, np.column_stack(list(columns.values())).astype(times.dtype))
    elif path.suffix == ".h5":
        write_hdf5(path, columns)
    else:
        path.write_text(
            "t,x,y,p\n" + "".join(f"{t!s},{x},{y},{p}\n" for t, x, y, p in zip(*columns.values(), strict=True))
        )
    return path


@pytest.mark.parametrize("suffix", [".npz", ".npy", ".h5", ".csv"])
@pytest.mark.parametrize(
    ("times", "unit"),
    [
        (np.float32(UNIX_TIME + T), None),
        (np.float32((UNIX_TIME + T) / 1e6), "s"),
        (np.float32(UNIX_TIME + T).astype(np.int64), None),
        ((UNIX_TIME + T * 10) // 10**6, "s"),
    ],
)
def test_coarse_times_are_rejected_unless_accepted(suffix, times, unit, tmp_path):
    path = write_columns(tmp_path / f"a{suffix}", times)
    with pytest.raises(UserError, match=r"its times .* steps of .*stream\.max_time_step_ms"):
        read_rows(path, **SIZE, time_unit=unit, columns="t,x,y,p")
    assert len(read_rows(path, **SIZE, time_unit=unit, columns="t,x,y,p", max_time_step_ms=1e6)[1]) == len(T)


def test_float32_is_named_when_the_columns_cannot_be_inferred(tmp_path):
    with pytest.raises(UserError, match=r"a\.npy: it is stored as float32"):
        read_rows(write_columns(tmp_path / "a.npy", np.float32(UNIX_TIME + T)), **SIZE)


@pytest.mark.parametrize("times", [np.float32(T / 1e6), np.float32(3600 + T / 1e6), 1.5e9 + T // 40_000 * 0.04])
def test_relative_float32_times_and_frame_times_are_accepted(times, tmp_path):
    _, rows = read_rows(write_columns(tmp_path / "a.npz", times), **SIZE, time_unit="s")
    np.testing.assert_allclose(np.array(rows)[:, 0], times.astype(float) * 1e6, rtol=0, atol=1)


def test_coarse_times_are_rejected_in_levels(tmp_path):
    columns = {"xs": X, "ys": Y, "ts": np.float32(1.5e9 + T / 1e6), "ps": P}
    datasets = {f"ori_events/{name}": column for name, column in columns.items()}
    with pytest.raises(UserError, match="level ori are stored as float32"):
        open_levels(write_hdf5(tmp_path / "a.h5", datasets, sensor_resolution=(48, 64)), None, 2, with_target=False)


def test_predictor_rejects_coarse_times(blur_weights):
    predictor = load_predictor(blur_weights, device="cpu", stream={"time_unit": "us"}, data={"window": 100})
    with pytest.raises(UserError, match="events: its times are stored as float32"):
        predictor.predict(np.rec.fromarrays([X, Y, np.float32(UNIX_TIME + T), P], names="x,y,t,p"), (48, 64))
