"""A minimal file for each kind of failure that the fuzzer has found."""

import struct
import tracemalloc

import h5py
import numpy as np
import pytest

from fuzz.clouds import read_and_copy_cloud
from segwright.common.errors import UserError
from segwright.data.bevcar.rig.tables import read_ego_poses
from segwright.data.esr.streams import StreamConfig, open_recording
from segwright.data.smnet.frame_files import read_pose

pytestmark = pytest.mark.filterwarnings("error")


def read_events(path):
    return list(open_recording(path, StreamConfig(width=8, height=8, time_unit="us")).iterate_chunks())


def read_poses(path):
    return read_ego_poses(path, ["0"])


def encode_pcd(encoding, data, point_count=1, sizes="4 4 4"):
    header = f"FIELDS x y z\nSIZE {sizes}\nTYPE F F F\nCOUNT 1 1 1\nWIDTH {point_count}\nPOINTS {point_count}\n"
    return f"{header}DATA {encoding}\n".encode() + data


def encode_npy(descriptor, shape):
    header = repr({"descr": descriptor, "fortran_order": False, "shape": shape}).encode()
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header


EVENT_FIELDS = [(name, "<i4") for name in "xytp"]
# By file name: the contents, the reader and the expected cause
REJECTED_FILES = {
    "points.pcd": (encode_pcd("binary", bytes(12), 10**8), read_and_copy_cloud, "it has 1 points"),
    "empty.pcd": (encode_pcd("ascii", b"\n"), read_and_copy_cloud, "it has 0 points"),
    "sizes.pcd": (encode_pcd("binary", bytes(12), sizes="4 4 4 4"), read_and_copy_cloud, "differ in length"),
    "compressed.pcd": (encode_pcd("binary_compressed", b"\xff" * 8), read_and_copy_cloud, "ends early"),
    "unpacked.pcd": (encode_pcd("binary_compressed", bytes(4) + b"\xff" * 4), read_and_copy_cloud, "contradict"),
    "header.npy": (b"\x93NUMPY\x02\x00\xff\xff\xff\xff", read_events, "array header"),
    "negative.npy": (encode_npy(EVENT_FIELDS, (-1,)), read_events, "declares the shape"),
    "record.npy": (encode_npy([*EVENT_FIELDS, ("a", "S1000000")], (1000,)), read_events, "bytes for each event"),
    "version.raw": (b"% evt " + b"9" * 5000 + b"\n", read_events, "EVT 9{9}, "),
    "size.raw": (b"% evt 2.0\n% geometry 1x" + b"9" * 4000 + b"\n", read_events, "1×9{18};"),
    "chip.aedat": (b"#!AER-DAT2.0\n# AEChip: " + b"a" * 5000 + b"\n", read_events, "chip a{200} is"),
    "words.txt": (b"a 1 2 3 4\nb c d e f\n", read_events, "none of its columns"),
    "extreme.txt": (b"1e308 1 1 1\n-1e308 1 1 0\n", read_events, "which of its 4 columns"),
    "wide.txt": (b"1 " * 3000, read_and_copy_cloud, "3,000 columns"),
    "label.txt": (b"x y z label\n1 2 3 1e30\n", read_and_copy_cloud, "one integer for each point"),
    "title.txt": (b"x y " + b"a" * 5000 + b" b\n1 2 3 4\n", read_and_copy_cloud, r"only x, y, a{150} \.\.\. "),
    "token.txt": (b"1" + b"a" * 5000, read_pose, r"could not convert .{400,500} \.\.\. "),
    "rotation.txt": (b"1e300 0 0 0\n0 1 0 0\n0 0 1 0\n", read_pose, "is not a rotation"),
    "poses.csv": (b"frame,x,y,z,qw,qx,qy,qz\n0,0,0,0,1e300,0,0,0\n", read_poses, "norm is not 1"),
}


@pytest.mark.parametrize("file_name", REJECTED_FILES)
def test_file_is_rejected_without_warning_or_large_allocation(file_name, tmp_path):
    contents, read_file, cause = REJECTED_FILES[file_name]
    path = tmp_path / file_name
    path.write_bytes(contents)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=f"{file_name}: .*{cause}"):
            read_file(path)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2**25


@pytest.mark.parametrize("character", ["\x0b", "\x0c", "\x85", "\u2028"])
def test_line_of_any_white_space_is_blank(character, tmp_path):
    path = tmp_path / "cloud.txt"
    path.write_text(f"x y z\n{character}\n1 2 3\n{character}\n", encoding="utf-8")
    read_and_copy_cloud(path)
    assert path.with_stem("copy").read_text(encoding="utf-8") == f"x y z label\n{character}\n1 2 3 0\n{character}\n"


@pytest.mark.parametrize("chunks", [True, None])
def test_hdf5_events_that_were_never_written_are_rejected(chunks, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name in "xytp":
            file.create_dataset(name, (10**6,), "i4", chunks=chunks)
    with pytest.raises(UserError, match="not all of its values were written"):
        read_events(tmp_path / "a.h5")


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("events/x", h5py.SoftLink("/"), "is not an array"),
        ("events/x", h5py.Empty("f4"), "is not an array"),
        ("t_offset", 2**63 - 1, "t_offset is not one number"),
    ],
)
def test_hdf5_object_of_another_kind_is_rejected(name, value, cause, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update({f"events/{column}": np.ones(3, int) for column in "xytp"} | {name: value})
    with pytest.raises(UserError, match=cause):
        read_events(tmp_path / "a.h5")
