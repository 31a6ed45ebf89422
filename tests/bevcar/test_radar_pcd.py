"""Radar files are read with the layout that their header declares."""

import numpy as np
import pytest
from numpy.lib.recfunctions import repack_fields

from segwright.common.errors import UserError
from segwright.data.bevcar.nuscenes.radar import FIELD_NAMES, RADAR_DTYPE, read_radar_pcd

POINTS = np.array([tuple(range(start, start + len(FIELD_NAMES))) for start in range(6)], RADAR_DTYPE)


def write_pcd(path, dtype, height=1, encoding="binary"):
    records = np.zeros(len(POINTS), dtype)
    for name in set(FIELD_NAMES) & set(dtype.names):
        records[name].T[...] = POINTS[name]
    fields = [dtype[name] for name in dtype.names]
    lines = [
        "FIELDS " + " ".join(dtype.names),
        "SIZE " + " ".join(str(field.base.itemsize) for field in fields),
        "TYPE " + " ".join(field.base.kind.upper() for field in fields),
        "COUNT " + " ".join(str(field.itemsize // field.base.itemsize) for field in fields),
        f"WIDTH {len(POINTS) // height}\nHEIGHT {height}\nPOINTS {len(POINTS)}\nDATA {encoding}\n",
    ]
    text = "".join(" ".join(map(str, row)) + "\n" for row in records.tolist())
    path.write_bytes("\n".join(lines).encode() + (text.encode() if encoding == "ascii" else records.tobytes()))
    return path


LAYOUTS = {
    "float32": {"dtype": np.dtype([(name, "<f4") for name in FIELD_NAMES])},
    "float64 reversed": {"dtype": np.dtype([(name, "<f8") for name in reversed(FIELD_NAMES)])},
    "padding": {"dtype": np.dtype([("_", "u1", 4), *RADAR_DTYPE.descr, ("snr", "<f4")])},
    "organized": {"dtype": RADAR_DTYPE, "height": 2},
    "ascii": {"dtype": RADAR_DTYPE, "encoding": "ascii"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_give_the_same_points(layout, tmp_path):
    np.testing.assert_array_equal(read_radar_pcd(write_pcd(tmp_path / "a.pcd", **LAYOUTS[layout])), POINTS, strict=True)


@pytest.mark.parametrize(
    ("dtype", "message"),
    [
        (np.dtype([*RADAR_DTYPE.descr[:-1], ("vy_rms", "i1", 2)]), "field vy_rms has COUNT 2"),
        (repack_fields(RADAR_DTYPE[list(FIELD_NAMES[1:])]), "no field x"),
    ],
)
def test_error_names_the_field(dtype, message, tmp_path):
    with pytest.raises(UserError, match=rf"a\.pcd: .*{message}"):
        read_radar_pcd(write_pcd(tmp_path / "a.pcd", dtype))
