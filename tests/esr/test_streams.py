"""Every recording format yields the same events, or an error that names the cause."""

import sys
import tracemalloc
from functools import partial

import faery
import h5py
import hdf5plugin
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from segwright.common.config import parse_assignments
from segwright.common.errors import UserError
from segwright.data.esr.streams import (
    WRITABLE_SUFFIXES,
    Events,
    StreamConfig,
    check_writable,
    open_recording,
    write_recording,
)
from segwright.data.esr.streams.events import CHUNK_SIZE, concatenate_events
from support.events import UNIX_TIME
from support.recorded import get_external_test_file

SIZE = 26, 34
WITH_SIZE = "width=34 height=26"
IN_MICROSECONDS = f"{WITH_SIZE} time_unit=us"


def create_random_events(count, start_time=0, max_gap=40):
    rng = np.random.default_rng(0)
    x = rng.integers(SIZE[1], size=count, dtype=np.int16)
    y = rng.integers(SIZE[0], size=count, dtype=np.int16)
    return Events(x, y, start_time + rng.integers(max_gap, size=count).cumsum(), rng.random(count) < 0.5)


EVENTS = create_random_events(200)
X, Y, T, P = EVENTS
ROWS = np.column_stack([T, X, Y, P])
SIGNS = np.where(P, 1, -1)
BITS = P.astype(int)


def open_with_settings(path, assignments=""):
    return open_recording(path, StreamConfig().apply_overrides(parse_assignments(assignments.split())))


def read_events(recording):
    chunks = list(recording.iterate_chunks())
    assert all(0 < len(chunk.t) <= CHUNK_SIZE for chunk in chunks)
    return concatenate_events(chunks)


def assert_events_equal(actual, expected):
    assert [column.dtype for column in actual] == [np.int16, np.int16, np.int64, bool]
    np.testing.assert_array_equal(np.stack(actual), np.stack(expected))


def make_text_writer(*columns, header="", separator=" ", line_end="\n", decimal="."):
    rows = zip(*(column.tolist() for column in columns), strict=True)
    lines = [separator.join(str(value).replace(".", decimal) for value in row) for row in rows]
    return make_bytes_writer((header + line_end.join(lines) + line_end).encode())


def make_hdf5_writer(arrays, attributes=(), **dataset_options):
    def write_file(path):
        with h5py.File(path, "w") as file:
            file.attrs.update(attributes)
            for name, values in arrays.items():
                file.create_dataset(name, data=values, **(dataset_options if np.ndim(values) else {}))

    return write_file


def make_faery_writer(events=EVENTS, size=SIZE, **options):
    records = np.rec.fromarrays([events.t, events.x, events.y, events.p], faery.EVENTS_DTYPE)
    return lambda path: faery.file_encoder.events_to_file([records.copy()], path, size[::-1], **options)


def make_bytes_writer(contents):
    return lambda path: path.write_bytes(contents)


def make_npy_writer(array):
    return partial(np.save, arr=array)


def make_npz_writer(**arrays):
    return partial(np.savez_compressed, **arrays)


def name_datasets(group_name, columns, names=("xs", "ys", "ts", "ps")):
    return {f"{group_name}/{name}": values for name, values in zip(names, columns, strict=True)}


write_levels = make_hdf5_writer(
    name_datasets("ori_events", [[]] * 4)
    | name_datasets("down4_events", [X[:9] // 2, Y[:9] // 2, T[:9] / 1e6, SIGNS[:9]])
    | name_datasets("down2_events", [X, Y, T / 1e6, SIGNS.astype(float)]),
    {"sensor_resolution": (51, 68)},
)
write_dsec = make_hdf5_writer(
    name_datasets("events", [X, Y, (T - 7).clip(0).astype("u4"), BITS], "xytp") | {"t_offset": 7}, **hdf5plugin.Blosc()
)
# File name → the function that writes it, and the settings that reading it needs
VALID_FILES = {
    "plain.txt": (make_text_writer(T / 1e6, X, Y, BITS), WITH_SIZE),
    "zoom.txt": (make_text_writer(T, X, Y, BITS, header="222 124\n"), IN_MICROSECONDS),
    "last.txt": (make_text_writer(X, Y, SIGNS, T * 1000), f"{WITH_SIZE} time_unit=ns"),
    "configured.txt": (
        make_text_writer(Y, X, X, T / 1e3, BITS * 255),
        f"{WITH_SIZE} columns=y,_,x,t,p time_unit=ms polarities=0,255",
    ),
    "pandas.csv": (
        make_text_writer(np.arange(200), P, Y, X, T, header=",Polarity,Y,X,Time (µs)\n", separator=","),
        WITH_SIZE,
    ),
    "german é.CSV": (
        make_text_writer(T / 1e3, X, Y, SIGNS, header="Mai;;\nt [ms];x;y;p\n", separator=";", decimal=","),
        WITH_SIZE,
    ),
    "quoted.csv": (
        make_bytes_writer("".join(f'"{t}","{x}","{y}","{p}"\n' for t, x, y, p in ROWS).encode()),
        IN_MICROSECONDS,
    ),
    "faery.csv": (make_faery_writer(), "time_unit=us"),
    "rows.npy": (make_npy_writer(ROWS), IN_MICROSECONDS),
    "columns.npy": (make_npy_writer(ROWS.T.copy()), IN_MICROSECONDS),
    "fortran.npy": (make_npy_writer(np.asfortranarray(ROWS.astype(">f8"))), IN_MICROSECONDS),
    "records.npy": (make_npy_writer(np.rec.fromarrays([P, Y, X, T], names="p,y,x,t")), IN_MICROSECONDS),
    "table.npz": (make_npz_writer(arr_0=ROWS.T.copy()), IN_MICROSECONDS),
    "columns.npz": (make_npz_writer(x=X, y=Y, timestamps=T[:, None] / 1e6, p=P, width=34, height=26), ""),
    "levels.h5": (write_levels, ""),
    "dsec.h5": (write_dsec, WITH_SIZE),
    "evt2.raw": (make_faery_writer(version="evt2"), ""),
    "evt3.raw": (make_faery_writer(version="evt3"), ""),
    "a.dat": (make_faery_writer(), "polarities=1,0"),
    "a.aedat4": (make_faery_writer(), ""),
    "a.es": (make_faery_writer(zero_t0=False), ""),
}


def write_valid_file(path):
    """Write the entry `path.name` of VALID_FILES, and return its settings."""
    write_file, assignments = VALID_FILES[path.name]
    write_file(path)
    return assignments


@pytest.mark.parametrize("name", VALID_FILES)
def test_format_yields_the_events(name, tmp_path):
    path = tmp_path / name
    recording = open_with_settings(path, write_valid_file(path))
    assert recording.size == SIZE
    for _ in range(2):
        assert_events_equal(read_events(recording), EVENTS)


def test_level_is_selected_and_inferred_properties_are_reported(tmp_path):
    path = tmp_path / "levels.h5"
    write_valid_file(path)
    assert "level down2 is read" in open_with_settings(path).get_notes()[0]
    recording = open_with_settings(path, "level=down4 width=99")
    assert recording.size == (13, 17)
    assert len(read_events(recording).t) == 9
    assert "stream.width and stream.height are not used" in recording.get_notes()[0]
    path = tmp_path / "plain.txt"
    column_note, unit_note = open_with_settings(path, write_valid_file(path)).get_notes()
    assert "read as t,x,y,p" in column_note
    assert "read as seconds" in unit_note


def test_aedat2_is_mirrored_and_frame_samples_are_skipped(tmp_path):
    addresses = (259 - Y.astype(int)) << 22 | (345 - X.astype(int)) << 12 | BITS << 11
    words = np.insert(np.column_stack([addresses, T]), 5, [1 << 31, 0], axis=0).astype(">u4")
    path = tmp_path / "a.aedat"
    path.write_bytes(b"#!AER-DAT2.0\r\n# AEChip: davis.Davis346B\r\n" + words.tobytes())
    assert_events_equal(read_events(open_with_settings(path)), EVENTS)


def test_evt3_vectors_and_overflow_continue_across_blocks(tmp_path):
    indices = np.flatnonzero(np.random.default_rng(0).random(10 * CHUNK_SIZE) < 0.5)
    rows = indices // 500
    events = Events(indices % 500, rows % 7, rows * 4000 + 14_000_000, rows % 3 == 0)
    path = tmp_path / "a.raw"
    make_faery_writer(events, (7, 500), version="evt3", zero_t0=False)(path)
    assert path.stat().st_size > 2 * CHUNK_SIZE
    assert events.t[0] < 2**24 < events.t[-1]
    assert_events_equal(read_events(open_with_settings(path)), events)


@pytest.mark.parametrize(
    "times",
    [[UNIX_TIME / 1e6, (UNIX_TIME + 1) / 1e6], [UNIX_TIME, UNIX_TIME + 1], [UNIX_TIME * 1000, (UNIX_TIME + 1) * 1000]],
)
def test_unix_times_keep_microsecond_precision(times, tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("t x y p\n" + "".join(f"{time} 3 4 1\n" for time in times))
    assert read_events(open_with_settings(path, WITH_SIZE)).t.tolist() == [UNIX_TIME, UNIX_TIME + 1]


def test_late_events_are_sorted_and_outside_events_are_counted(tmp_path):
    x, y, t, p = create_random_events(2 * CHUNK_SIZE + 9)
    t += np.random.default_rng(1).integers(9000, size=len(t))
    x = x.astype(int)
    x[[3, CHUNK_SIZE]] = 34, 65536 + 5
    y[7] = -1
    path = tmp_path / "a.npz"
    np.savez(path, x=x, y=y, t=t, p=p)
    recording = open_with_settings(path, IN_MICROSECONDS)
    expected = np.delete(np.stack([x, y, t, p]), [3, 7, CHUNK_SIZE], axis=1)
    for _ in range(2):
        assert_events_equal(read_events(recording), expected[:, np.argsort(expected[2], kind="stable")])
        assert recording.dropped_count == 3
    assert "dropped: 3" in recording.get_notes()[0]
    assert "late" in recording.get_notes()[1]
    with pytest.raises(UserError, match="jumps back"):
        read_events(open_with_settings(path, f"{IN_MICROSECONDS} reorder_ms=5"))


def test_dat_clock_overflows_and_outside_events_are_dropped(tmp_path):
    words = np.array([[2**32 - 2, 1], [1, 2], [2**32 - 1, 3], [2, 34], [3, 4]], "<u4")
    path = tmp_path / "a.dat"
    path.write_bytes(b"% Version 2\n% Width 34\n% Height 26\n\x00\x08" + words.tobytes())
    recording = open_with_settings(path)
    events = read_events(recording)
    assert events.x.tolist() == [1, 3, 2, 4]
    assert (events.t - 2**32).tolist() == [-2, -1, 1, 3]
    assert recording.dropped_count == 1


TEXT_PREFIX = b"t x y p\n1 2 3 1\n"
CLOCK_RESET_WORDS = np.array([0x8A000000, 0, 1 << 31, 0], "<u4").tobytes()
# File name → the function that writes it, the settings, and a pattern of the expected error
INVALID_FILES = {
    "bare.txt": (make_text_writer(T, X, Y, BITS), "", "stream.width and stream.height. Also.*stream.time_unit"),
    "ambiguous_unit.txt": (make_text_writer(T / 1e3, X, Y, BITS), WITH_SIZE, "stream.time_unit"),
    "five.txt": (make_text_writer(T, X, Y, BITS, X), IN_MICROSECONDS, "5 columns.*stream.columns"),
    "swapped.txt": (make_text_writer(T, Y, X, BITS, header="zeit y x richtung\n"), IN_MICROSECONDS, "stream.columns"),
    "wrong.txt": (
        make_text_writer(T / 1e6, X, Y, BITS),
        f"{WITH_SIZE} time_unit=s columns=x,y,t,p",
        "expected an integer",
    ),
    "thousands.txt": (
        make_bytes_writer(TEXT_PREFIX + b"999 2 3 1\n1.014 2 3 1\n"),
        IN_MICROSECONDS,
        "thousands separators",
    ),
    "seconds.txt": (make_text_writer(T / 1e6, X, Y, BITS), IN_MICROSECONDS, "have fractions.*stream.time_unit"),
    "signs.txt": (
        make_bytes_writer(TEXT_PREFIX + b"2 2 3 0\n3 2 3 -1\n"),
        IN_MICROSECONDS,
        "polarity of -1.*stream.polarities",
    ),
    "short.txt": (make_bytes_writer(TEXT_PREFIX + b"\n2 2 3"), IN_MICROSECONDS, "line 4 has 3 cells, expected 4"),
    "first.txt": (make_bytes_writer(b"1 ? 3 1\n2 2 3 1\n"), IN_MICROSECONDS, "line 1"),
    "cell.txt": (make_bytes_writer(TEXT_PREFIX + b"#REF! 2 3 1\n"), IN_MICROSECONDS, "line 3"),
    "nan.txt": (make_bytes_writer(TEXT_PREFIX + b"nan 2 3 1\n"), IN_MICROSECONDS, "line 3"),
    "joined.txt": (
        make_bytes_writer(TEXT_PREFIX + b"90000 2 3 1\n5 2 3 1\n"),
        IN_MICROSECONDS,
        "jumps back by 89.995 ms",
    ),
    "utf16.txt": (make_bytes_writer(TEXT_PREFIX.decode().encode("utf-16")), IN_MICROSECONDS, "UTF-8"),
    "empty.npy": (make_bytes_writer(b""), IN_MICROSECONDS, "it is empty"),
    "objects.npy": (make_npy_writer(ROWS.astype(object)), IN_MICROSECONDS, "dtype object; expected numbers"),
    "image.npy": (make_npy_writer(np.zeros((40, 40))), IN_MICROSECONDS, r"shape is \(40, 40\)"),
    "uneven.npz": (make_npz_writer(x=X, y=Y[1:], t=T, p=P), IN_MICROSECONDS, "equal length"),
    "other.h5": (make_hdf5_writer({"frames": X}), IN_MICROSECONDS, "it contains frames"),
    "levels.h5": (write_levels, "level=ori", "only for down2, down4"),
    "huge.raw": (make_bytes_writer(b"% evt 3.0\n% geometry 9000x9\n"), "", "1 to 8192"),
    "damaged.raw": (make_bytes_writer(b"% evt 3.0\n\x00\x80\x00\xb0"), WITH_SIZE, "unknown type"),
    "reset.raw": (make_bytes_writer(b"% evt 2.0\n" + CLOCK_RESET_WORDS), WITH_SIZE, "jumps back"),
    "sizeless.raw": (make_bytes_writer(b"% evt 3.0\n"), "", "stream.width"),
    "newer.raw": (make_bytes_writer(b"% format EVT21;height=9;width=9\n"), "", "EVT 21"),
    "triggers.dat": (make_bytes_writer(b"% Version 2\n\x0e\x08"), WITH_SIZE, "CD events"),
    "damaged.aedat4": (make_bytes_writer(b"#!AER-DAT4.0\r\n<dv \xff></dv>"), "", "header is damaged"),
    "old.aedat": (make_bytes_writer(b"#!AER-DAT3.1\r\n"), "", "AEDAT 3.1"),
    "a.bag": (make_bytes_writer(b"?"), "", r"\.aedat4"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_error_names_the_file_and_the_cause(name, tmp_path):
    write_file, assignments, cause = INVALID_FILES[name]
    write_file(tmp_path / name)
    with pytest.raises(UserError, match=f"{name}: .*{cause}"):
        read_events(open_with_settings(tmp_path / name, assignments))


@pytest.mark.parametrize("name", ["rows.npy", "columns.npz", "levels.h5", "evt2.raw", "evt3.raw", "a.dat", "a.aedat4"])
def test_truncated_file_is_rejected(name, tmp_path):
    path = tmp_path / name
    assignments = write_valid_file(path)
    contents = path.read_bytes()
    path.write_bytes(contents[: -(len(contents) // 2 | 1)])
    with pytest.raises(UserError, match=f"{name}: cannot be read"):
        read_events(open_with_settings(path, assignments))


@given(
    order=st.permutations(range(4)),
    separator=st.sampled_from([" ", "   ", "\t", ",", ", ", ";"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r", "\n\n", " \n", "\n# 1 2 3 4\n"]),
    preamble=st.sampled_from(["", "\ufeff", "My 2nd recording\n\n", "\ufeff% 1 2 3 4\n", "# "]),
    time_format=st.sampled_from(["{:.6f}", "{:.9E}", '"{}"', "{:+}"]),
    decimal=st.sampled_from(".,"),
    count=st.integers(1, 30),
)
def test_text_dialects_yield_the_events(
    order, separator, line_end, preamble, time_format, decimal, count, tmp_path_factory
):
    events = create_random_events(count)
    times = np.array([time_format.format(time) for time in (events.t / 1e6).tolist()])
    columns = [(events.x, events.y, times, events.p.astype(int))[index] for index in order]
    header = preamble + separator.join("XYTP"[index] for index in order) + line_end
    path = tmp_path_factory.getbasetemp() / "dialect.txt"
    decimal = "." if "," in separator else decimal
    make_text_writer(*columns, header=header, separator=separator, line_end=line_end, decimal=decimal)(path)
    assert_events_equal(read_events(open_with_settings(path, f"{WITH_SIZE} time_unit=s")), events)


def test_line_numbers_continue_across_blocks(tmp_path):
    path = tmp_path / "a.txt"
    path.write_bytes(TEXT_PREFIX + b"2 2 3 1\n" * 70_000 + b"?\n")
    with pytest.raises(UserError, match="line 70003 "):
        read_events(open_with_settings(path, IN_MICROSECONDS))


def test_reading_does_not_load_the_entire_file(tmp_path):
    count = 40 * CHUNK_SIZE
    zeros = np.zeros(count, np.uint8)
    path = tmp_path / "a.npz"
    np.savez(path, x=zeros, y=zeros, t=np.arange(count), p=zeros)
    tracemalloc.start()
    try:
        assert sum(len(chunk.t) for chunk in open_with_settings(path, IN_MICROSECONDS).iterate_chunks()) == count
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 3
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("suffix", WRITABLE_SUFFIXES)
@pytest.mark.parametrize(("start_time", "max_gap"), [(0, 40), (UNIX_TIME, 3), (59_000_000, 4_000_000)])
def test_write_read_round_trip(suffix, start_time, max_gap, tmp_path):
    events = create_random_events(2000, start_time, max_gap)
    path = tmp_path / f"a é{suffix}"
    chunks = map(events.select, (slice(0), slice(700), slice(700, None)))
    assert write_recording(path, SIZE, chunks) == 2000
    recording = open_with_settings(path)
    assert_events_equal(read_events(recording), events)
    assert recording.size == SIZE
    assert recording.get_notes() == []
    if suffix != ".h5":
        faery_stream = faery.events_stream_from_file(path)
        assert faery_stream.dimensions() == SIZE[::-1]
        assert_events_equal(events, [faery_stream.to_array()[name].astype(int) for name in ("x", "y", "t", "on")])


@pytest.mark.parametrize("suffix", WRITABLE_SUFFIXES)
def test_empty_stream_is_written_and_failed_stream_leaves_no_file(suffix, tmp_path):
    def fail_after_one_chunk():
        yield EVENTS
        raise UserError("the input is damaged")

    path = tmp_path / f"a{suffix}"
    with pytest.raises(UserError, match=r"^the input is damaged$"):
        write_recording(path, SIZE, fail_after_one_chunk())
    assert not list(tmp_path.iterdir())
    assert write_recording(path, SIZE, []) == 0
    recording = open_with_settings(path)
    assert recording.size == SIZE
    assert list(recording.iterate_chunks()) == []


@pytest.mark.parametrize(
    ("name", "chunks", "error_type", "cause"),
    [
        ("a.dat", [EVENTS, EVENTS._replace(t=T + 2**32)], UserError, "70 minutes"),
        ("a.raw", [EVENTS, EVENTS._replace(t=T + 2**34)], UserError, "280 minutes"),
        ("a.aedat4", [EVENTS._replace(t=T - 99)], UserError, "cannot store a time"),
        ("a.h5", [EVENTS._replace(t=T + 2**54)], UserError, "cannot store a time"),
        ("a.h5", [EVENTS, EVENTS], ValueError, "time order"),
        ("a.raw", [EVENTS._replace(x=X + 1)], ValueError, "outside the 34×26 sensor"),
        ("a.txt", [], UserError, r"Use \.h5"),
    ],
)
def test_events_that_the_format_cannot_store_are_rejected(name, chunks, error_type, cause, tmp_path):
    with pytest.raises(error_type, match=cause):
        write_recording(tmp_path / name, SIZE, chunks)


def test_check_writable_rejects_a_large_sensor():
    check_writable(".DAT", (1440, 2560))
    with pytest.raises(UserError, match=r"2560×1440 .* Use \.h5, \.aedat4, \.dat"):
        check_writable(".raw", (1440, 2560))


def test_only_aedat4_and_plugin_compression_need_the_extra(tmp_path, monkeypatch):
    for name in ("a.aedat4", "dsec.h5"):
        write_valid_file(tmp_path / name)
    for module_name in ("faery", "hdf5plugin"):
        monkeypatch.setitem(sys.modules, module_name, None)
    monkeypatch.setattr(h5py.h5z, "filter_avail", lambda filter_id: filter_id != hdf5plugin.BLOSC_ID)
    for suffix in (".h5", ".raw", ".dat"):
        path = tmp_path / f"a{suffix}"
        write_recording(path, SIZE, [EVENTS])
        assert_events_equal(read_events(open_with_settings(path)), EVENTS)
    for name in ("a.aedat4", "dsec.h5"):
        with pytest.raises(UserError, match=r'pip install "segwright\[events\]"'):
            open_with_settings(tmp_path / name, WITH_SIZE)
    with pytest.raises(UserError, match="needs faery"):
        check_writable(".aedat4", SIZE)


DAVIS_SIZE = "width=346 height=260"
TAGS_STATISTICS = 260, 346, 20_000, 7557, 0, 31728
# File name → the settings, and (height, width, event count, positive count, first time, last time)
REAL_FILES = {
    "prophesee/evk4_lights_evt3.raw": ("", (720, 1280, 1_218_618, 553_295, 11200224, 21968221)),
    "prophesee/evk4_lights_head.dat": ("", (720, 1280, 30_000, 14_838, 5856, 48611)),
    "prophesee/sparklers_evt2.raw": ("width=640 height=480", (480, 640, 521_252, 185_861, 913716224, 913812095)),
    "prophesee/driving_evt3.raw": ("width=1280 height=720", (720, 1280, 219_596, 115_532, 11718656, 11727457)),
    "inivation/davis346_board.aedat4": ("", (260, 346, 117_667, 72_363, 1633953690975950, 1633953691105949)),
    "text/slider_depth.txt": ("width=240 height=180", (180, 240, 50_000, 21_147, 3811, 174156)),
    "converted/davis346_tags_event_utils.h5": ("", (260, 346, 571_266, 211_043, UNIX_TIME, 1744227145732708)),
    "converted/davis346_objects_dsec.h5": (
        DAVIS_SIZE,
        (260, 346, 319_512, 166_736, 1643243628737093, 1643243629248083),
    ),
    "converted/tags_20k.npy": (f"{DAVIS_SIZE} time_unit=us", TAGS_STATISTICS),
    "converted/tags_20k.csv": (f"{DAVIS_SIZE} time_unit=us", TAGS_STATISTICS),
    "converted/tags_20k.es": ("", TAGS_STATISTICS),
    "converted/tags_20k.aedat": ("", TAGS_STATISTICS),
}


@pytest.mark.parametrize("name", REAL_FILES)
def test_real_recording_has_its_known_statistics(name):
    assignments, expected = REAL_FILES[name]
    recording = open_with_settings(get_external_test_file(f"samples/events/{name}"), assignments)
    x, y, t, p = read_events(recording)
    assert (*recording.size, len(t), p.sum(), t[0], t[-1]) == expected
    if expected is TAGS_STATISTICS:
        records = np.load(recording.path.with_suffix(".npy"))
        assert_events_equal((x, y, t, p), [records[field] for field in "xytp"])
    elif name.startswith("prophesee"):
        records = faery.events_stream_from_file(recording.path).to_array()
        np.testing.assert_array_equal([x, y, p], [records[field] for field in ("x", "y", "on")])
