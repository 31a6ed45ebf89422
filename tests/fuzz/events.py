"""Event recordings in each binary format. Text events are in `tables`."""

import struct
from functools import partial
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

import faery
import h5py
import numpy as np

from fuzz.driver import FuzzInput
from fuzz.mutation import BOUNDARY_INTEGERS, apply_mutations, mutate_bytes, mutate_text, write_archive
from segwright.data.esr.streams import StreamConfig, open_recording

WIDTH = 34
HEIGHT = 26
_CONFIGS = [
    StreamConfig(),
    StreamConfig(width=WIDTH, height=HEIGHT),
    StreamConfig(width=640, height=480, time_unit="s"),
    StreamConfig(width=WIDTH, height=HEIGHT, time_unit="us"),
    StreamConfig(width=WIDTH, height=HEIGHT, time_unit="us", columns=("x", "y", "t", "p")),
    StreamConfig(width=WIDTH, height=HEIGHT, time_unit="ns", polarities=(0, 255), dataset="events"),
]
_DTYPES = ["?", "u1", "i1", ">i2", "u4", "i8", "u8", "f2", "f4", ">f8", "g", "c8", "S3"]
_METADATA_VALUES = [
    *(np.nan, np.inf, 0.5, -1, 0, 2**63 - 1, -(2**63), 1e300, "us", "26", b"s"),
    *([], [HEIGHT], [HEIGHT, WIDTH], [[1, 2], [3, 4]], [np.inf, 1], [1j, 2]),
]


def generate_recording(generator):
    """Return a `FuzzInput` in a random format, with random stream settings."""
    suffix, write_events = generator.choice(_WRITERS)
    count = generator.choice([0, 1, 4, 40, 40, 200])
    random = np.random.default_rng(generator.getrandbits(32))
    columns = {
        "x": random.integers(WIDTH, size=count),
        "y": random.integers(HEIGHT, size=count),
        "t": generator.choice([0, 0, 2**24 - 99, 2**32 - 99, 17 * 10**14]) + random.integers(50, size=count).cumsum(),
        "p": random.integers(2, size=count),
    }
    contents = write_events(generator, columns)
    return FuzzInput(f"events{suffix}", contents, draw_event_reader(generator))


def draw_event_reader(generator):
    """Return a function of a path that reads all events with random stream settings."""
    return partial(_read_events, config=generator.choice(_CONFIGS))


def _read_events(path, config):
    recording = open_recording(path, config)
    height, width = recording.size
    last_time = -(2**63)
    for x, y, t, p in recording.iterate_chunks():
        assert (x.dtype, y.dtype, t.dtype, p.dtype) == (np.int16, np.int16, np.int64, bool)
        assert x.shape == y.shape == t.shape == p.shape == (len(t),)
        assert ((x >= 0) & (x < width) & (y >= 0) & (y < height)).all()
        assert t[0] >= last_time
        assert (t[1:] >= t[:-1]).all()
        last_time = t[-1]
    recording.get_notes()


def _join_header_and_words(generator, header, words):
    if generator.random() < 0.4:
        return apply_mutations(generator, header.encode("latin-1"), mutate_text, mutate_bytes) + words.tobytes()
    return header.encode("latin-1") + apply_mutations(generator, words.tobytes(), mutate_bytes)


def _write_evt2(generator, columns):
    x, y, t, p = columns.values()
    words = np.column_stack([8 << 28 | t >> 6 & 0xFFFFFFF, p << 28 | (t & 63) << 22 | x << 11 | y]).astype("<u4")
    return _join_header_and_words(generator, f"% evt 2.0\n% geometry {WIDTH}x{HEIGHT}\n% t0 5\n% end\n", words)


def _write_evt3(generator, columns):
    words = []
    for x, y, t, p in zip(*columns.values(), strict=True):
        words += [8 << 12 | t >> 12 & 0xFFF, 6 << 12 | t & 0xFFF, y]
        vector = [3 << 12 | p << 11 | x, 4 << 12 | generator.getrandbits(12), 5 << 12 | generator.getrandbits(8)]
        words += generator.choice([vector, vector[1:], [2 << 12 | p << 11 | x], [10 << 12]])
    header = f"% format EVT3;height={HEIGHT};width={WIDTH}\n" + generator.choice(["", "% end\n"])
    return _join_header_and_words(generator, header, np.array(words, "<u2"))


def _write_dat(generator, columns):
    x, y, t, p = columns.values()
    words = np.column_stack([t, p << 28 | y << 14 | x]).astype("<u4")
    return _join_header_and_words(generator, f"% Version 2\n% Width {WIDTH}\n% Height {HEIGHT}\n\x0c\x08", words)


def _write_aedat2(generator, columns):
    x, y, t, p = columns.values()
    addresses = generator.choice([y << 22 | x << 12 | p << 11, y << 11 | x << 1 | p])
    chip = generator.choice(["", "# AEChip: eu.seebetter.ini.chips.davis.Davis346B\r\n"])
    header = f"#!AER-DAT2.0\r\n{chip}#End Of ASCII Header\r\n"
    return _join_header_and_words(generator, header, np.column_stack([addresses, t]).astype(">u4"))


def _write_with_faery(generator, columns, file_type):
    x, y, t, p = columns.values()
    packets = [np.rec.fromarrays([t % 2**20 if file_type == "es" else t, x, y, p], faery.EVENTS_DTYPE)]
    packets[0].sort(order="t")
    compression = generator.choice([None, None, ("lz4", 1), ("zstd", 1)])
    with TemporaryDirectory() as directory:
        path = Path(directory, "events")
        faery.file_encoder.events_to_file(packets, path, (WIDTH, HEIGHT), file_type=file_type, compression=compression)
        return apply_mutations(generator, path.read_bytes(), mutate_bytes, mutate_bytes, _mutate_digits)


def _mutate_digits(generator, contents):
    """Keep the length, so that the offsets around AEDAT 4's XML description stay valid."""
    start = contents.find(generator.choice([b"%d" % WIDTH, b"%d" % HEIGHT, b'"0"', b"EVTS"]))
    return contents[:start] + generator.choice([b"00", b"-1", b"99", b"  ", b"<>"]) + contents[start + 2 :]


def _mutate_array(generator, array):
    """Return `array`, in some cases with another dtype, an extreme value or another shape."""
    if generator.random() < 0.25:
        array = array.astype(generator.choice(_DTYPES))
    if array.size and array.dtype.kind in "iuf" and generator.random() < 0.1:
        value = generator.choice([np.nan, np.inf, -np.inf, 1e308, 0.5, -(2**63), *BOUNDARY_INTEGERS])
        array = array.copy()
        index = generator.choice([0, -1, slice(None), generator.randrange(array.size)])
        array.flat[index] = np.array(float(value)).astype(array.dtype)
    if generator.random() < 0.05:
        return generator.choice([array[1:], array[:0], array[..., None], array[None], array.T, np.array(array.size)])
    return array


def _create_table(generator, columns):
    """Return a matrix or a structured array."""
    if generator.random() < 0.6:
        matrix = np.column_stack([columns[name] for name in generator.choice(["xytp", "txyp", "xytpp"])])
        return _mutate_array(generator, generator.choice([matrix, matrix.T, np.asfortranarray(matrix)]))
    arrays = {name: _mutate_array(generator, column) for name, column in columns.items()}
    count = len(columns["x"])
    arrays = {name: array if array.shape[:1] == (count,) else columns[name] for name, array in arrays.items()}
    names = generator.choice(["xytp", "xytp", "abcd"])
    dtype = [(name, array.dtype, array.shape[1:]) for name, array in zip(names, arrays.values(), strict=True)]
    return np.rec.fromarrays(list(arrays.values()), dtype)


def _encode_npy(generator, array, mutation_probability):
    """The header's length stays valid when its text is mutated."""
    header = repr(np.lib.format.header_data_from_array_1_0(array)).encode()
    if generator.random() < mutation_probability:
        header = apply_mutations(generator, header, mutate_text)[:60_000]
    contents = b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header + array.tobytes("A")
    return mutate_bytes(generator, contents) if generator.random() < mutation_probability / 2 else contents


def _write_npy(generator, columns):
    return _encode_npy(generator, _create_table(generator, columns), 0.5)


def _write_npz(generator, columns):
    arrays = {name: _mutate_array(generator, column) for name, column in columns.items()}
    if generator.random() < 0.3:
        arrays = {generator.choice(["events", "arr_0"]): _create_table(generator, columns)}
    arrays |= {name: np.array(value) for name, value in _draw_metadata(generator).items()}
    members = {f"{name}.npy": _encode_npy(generator, array, 0.1) for name, array in arrays.items()}
    contents = write_archive(generator, members)
    return apply_mutations(generator, contents, mutate_bytes) if generator.random() < 0.4 else contents


def _draw_metadata(generator):
    metadata = generator.choice([{}, {"sensor_resolution": [HEIGHT, WIDTH]}, {"height": HEIGHT, "width": WIDTH}])
    if generator.random() < 0.2:
        name = generator.choice(["sensor_resolution", "height", "time_unit"])
        metadata[name] = generator.choice(_METADATA_VALUES)
    return metadata


def _write_hdf5(generator, columns):
    buffer = BytesIO()
    with h5py.File(buffer, "w") as file:
        if generator.random() < 0.4:
            name = generator.choice(["events", "davis/left/events", "table"])
            _add_node(generator, file, name, _create_table(generator, columns), generator.random() < 0.1)
        else:
            group_name = generator.choice(["events", "", "ori_events", "down2_events", "a/left"])
            is_unallocated = generator.random() < 0.05
            for name, column in columns.items():
                _add_node(generator, file, f"{group_name}/{name}s", _mutate_array(generator, column), is_unallocated)
        if generator.random() < 0.3:
            name = generator.choice(["t_offset", "t_offset", "frame", "down4_events", "CD"])
            _add_node(generator, file, name, np.array(generator.choice([*_METADATA_VALUES[:8], 5, [1, 2]])))
        file.attrs.update(_draw_metadata(generator))
    contents = buffer.getvalue()
    return apply_mutations(generator, contents, mutate_bytes) if generator.random() < 0.3 else contents


def _add_node(generator, file, name, array, is_unallocated=False):
    """Store `array`, or rarely another kind of object. An unallocated dataset has 10**11 rows and no values."""
    if generator.random() < 0.03:
        nodes = [h5py.SoftLink("/missing"), h5py.SoftLink(name), h5py.Empty("f4"), np.dtype("f4"), file["/"], "text"]
        file[name] = generator.choice(nodes)
    elif is_unallocated:
        chunks = generator.choice([True, None])
        file.create_dataset(name, (10**11, *array.shape[1:]), array.dtype, chunks=chunks)
    else:
        compression = generator.choice([None, "gzip"]) if array.ndim and array.size else None
        file.create_dataset(name, data=array, compression=compression)


_WRITERS = [
    (".raw", _write_evt2),
    (".raw", _write_evt3),
    (".dat", _write_dat),
    (".aedat", _write_aedat2),
    (".aedat4", partial(_write_with_faery, file_type="aedat")),
    (".es", partial(_write_with_faery, file_type="es")),
    (".npy", _write_npy),
    (".npz", _write_npz),
    (".h5", _write_hdf5),
]
