"""PCD files in the three encodings, for the point cloud reader and for nuScenes' radar reader."""

import struct

import numpy as np

from fuzz.driver import FuzzInput
from fuzz.mutation import BOUNDARY_INTEGERS, apply_mutations, mutate_bytes, mutate_text
from segwright.data.bevcar.nuscenes.radar import read_radar_pcd
from segwright.data.minkowski.config import DataConfig
from segwright.data.minkowski.readers import read_cloud, read_table

_CONFIG = DataConfig()
_DTYPES = ["f4", "f4", "f8", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8"]
_OPTIONAL_FIELDS = ["rgb", "rgba", "label", "label", "intensity", "normal_x normal_y normal_z", "r g b", "_", "_", "X"]
_RADAR_FIELDS = (
    "x y z dyn_prop id rcs vx vy vx_comp vy_comp is_quality_valid ambig_state x_rms y_rms invalid_state pdh0"
    " vx_rms vy_rms"
)
_RADAR_DTYPES = ["f4"] * 3 + ["i1", "i2"] + ["f4"] * 5 + ["i1"] * 8
_LZF_MAX_LITERAL_LENGTH = 32


def generate_pcd(generator):
    """Return a `FuzzInput` with random fields. Its header, its data or neither is mutated."""
    is_radar = generator.random() < 0.2
    if is_radar:
        fields = [(name, dtype, 1) for name, dtype in zip(_RADAR_FIELDS.split(), _RADAR_DTYPES, strict=True)]
    else:
        fields = [(name, generator.choice(["f4"] * 30 + _DTYPES), 1) for name in "xyz"]
        for name in " ".join(generator.sample(_OPTIONAL_FIELDS, generator.randrange(4))).split():
            fields.append((name, generator.choice(_DTYPES), generator.choice([1] * 8 + [2, 5])))
    encoding = "binary" if is_radar else generator.choice(["ascii", "binary", "binary_compressed"])
    point_count = generator.choice([0, 1, 2, 30, 30])
    random = np.random.default_rng(generator.getrandbits(32))
    columns = [
        (random.uniform(0, 100, point_count) if name in "xyz" else random.integers(9, size=point_count)).astype(dtype)
        for name, dtype, count in fields
        for _ in range(count)
    ]
    data = _encode_columns(columns, encoding)
    mutated_section = generator.choice(["header", "header", "data", "data", "point count"])
    if mutated_section == "point count":
        point_count = generator.choice(BOUNDARY_INTEGERS)
    header = _format_header(fields, point_count, encoding)
    if mutated_section == "header":
        header = apply_mutations(generator, header, mutate_text, mutate_text, mutate_bytes)
    elif mutated_section == "data":
        data = apply_mutations(generator, data, mutate_text if encoding == "ascii" else mutate_bytes, mutate_bytes)
    return FuzzInput("cloud.pcd", header + data, read_radar_pcd if is_radar else read_and_copy_cloud)


def read_and_copy_cloud(path):
    """Do what `predict` and training do with a cloud. A labeled copy of a readable file must have the same points."""
    cloud = read_cloud(path, _CONFIG, with_labels=False, with_normals=True)
    assert cloud.points.shape == (len(cloud.labels), 3)
    table = read_table(path, _CONFIG)
    table.write_copy(path.with_stem("copy"), "label", np.arange(len(cloud.points)))
    if path.suffix == ".pcd":
        np.testing.assert_array_equal(
            read_cloud(path.with_stem("copy"), _CONFIG, with_labels=False).points, cloud.points
        )
    if "label" in table.columns:
        read_cloud(path, _CONFIG, with_labels=True)


def _format_header(fields, point_count, encoding):
    names, dtypes, counts = zip(*fields, strict=True)
    return (
        f"# .PCD v0.7 - Point Cloud Data file format\nVERSION 0.7\nFIELDS {' '.join(names)}\n"
        f"SIZE {' '.join(dtype[1] for dtype in dtypes)}\nTYPE {' '.join(dtype[0].upper() for dtype in dtypes)}\n"
        f"COUNT {' '.join(map(str, counts))}\nWIDTH {point_count}\nHEIGHT 1\nVIEWPOINT 0 0 0 1 0 0 0\n"
        f"POINTS {point_count}\nDATA {encoding}\n"
    ).encode()


def _encode_columns(columns, encoding):
    if encoding == "ascii":
        return "".join(" ".join(map(str, row)) + "\n" for row in zip(*columns, strict=True)).encode()
    if encoding == "binary":
        return np.rec.fromarrays(columns).tobytes()
    data = b"".join(column.tobytes() for column in columns)
    literals = [data[start : start + _LZF_MAX_LITERAL_LENGTH] for start in range(0, len(data), _LZF_MAX_LITERAL_LENGTH)]
    compressed = b"".join(bytes([len(literal) - 1]) + literal for literal in literals)
    return struct.pack("<II", len(compressed), len(data)) + compressed
