"""The labeled copy of a LAS file keeps the header, the records and the waveforms of its input."""

import resource
import struct
from contextlib import contextmanager

import laspy
import numpy as np
import pytest
from laspy.vlrs.vlrlist import VLRList

from segwright.common.errors import UserError
from segwright.common.io import atomic_write
from segwright.data.minkowski.readers.las import write_las_copy

POINT_COUNT = 100
LABELS = np.full(POINT_COUNT, 2, np.uint8)
WAVEFORMS = b"waveform samples"


def create_las(point_format, version):
    las = laspy.create(point_format=point_format, file_version=version)
    las.points = laspy.ScaleAwarePointRecord.zeros(POINT_COUNT, header=las.header)
    las.X = np.arange(POINT_COUNT)
    return las


@contextmanager
def limit_file_size(byte_count):
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))


def copy_and_read(path):
    output_path = path.with_stem("copy")
    write_las_copy(path, output_path, "classification", LABELS, np.ones(POINT_COUNT, np.float32))
    las = laspy.read(output_path)
    np.testing.assert_array_equal(las.X, np.arange(POINT_COUNT))
    np.testing.assert_array_equal(las.classification, LABELS)
    return las, output_path.read_bytes()


@pytest.mark.parametrize("suffix", [".las", ".laz"])
def test_non_ascii_header_strings_are_copied(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    las = create_las(6, "1.4")
    las.header.system_identifier = "Societe"
    las.vlrs.append(laspy.VLR("vendor", 1, "Societe", b"first"))
    las.evlrs = VLRList([laspy.VLR("vendor", 2, "Societe", b"second")])
    las.write(path)
    name = "Société".encode("latin-1")
    path.write_bytes(path.read_bytes().replace(b"Societe", name))
    copy, _ = copy_and_read(path)
    assert copy.header.system_identifier == copy.vlrs[0].description == name
    assert copy.evlrs[0].record_data == b"second"


def test_las_1_0_is_copied_as_1_1(tmp_path):
    path = tmp_path / "a.las"
    create_las(1, "1.1").write(path)
    contents = bytearray(path.read_bytes())
    contents[25] = 0
    path.write_bytes(contents)
    assert copy_and_read(path)[0].header.version == "1.1"


def test_extra_fields_keep_their_no_data_value(tmp_path):
    las = create_las(6, "1.4")
    las.add_extra_dim(laspy.ExtraBytesParams("deviation", np.int16, no_data=[-5]))
    las.write(tmp_path / "a.las")
    (record,) = copy_and_read(tmp_path / "a.las")[0].vlrs.get("ExtraBytesVlr")
    assert record.extra_bytes_structs[0].no_data == [-5]


@pytest.mark.parametrize("point_format", [9, 10])
def test_a_laz_copy_keeps_the_waveform_fields_of_several_scanner_channels(tmp_path, point_format):
    rng = np.random.default_rng(0)
    las = create_las(point_format, "1.4")
    las.scanner_channel = rng.integers(3, size=POINT_COUNT)
    las.wavepacket_index = np.ones(POINT_COUNT, np.uint8)
    las.wavepacket_offset = 60 + 64 * np.arange(POINT_COUNT)
    las.return_point_wave_location = rng.random(POINT_COUNT)
    las.write(tmp_path / "a.laz")
    copy, _ = copy_and_read(tmp_path / "a.laz")
    np.testing.assert_array_equal(copy.wavepacket_offset, las.wavepacket_offset)
    np.testing.assert_array_equal(copy.return_point_wave_location, las.return_point_wave_location)


def test_waveform_fields_are_not_compressed_with_an_older_lazrs(tmp_path, monkeypatch):
    create_las(9, "1.4").write(tmp_path / "a.laz")
    monkeypatch.setattr("segwright.data.minkowski.readers.las.version", lambda _: "0.8.2")
    with pytest.raises(UserError, match=r"lazrs 0\.8\.2 can corrupt"):
        copy_and_read(tmp_path / "a.laz")


@pytest.mark.parametrize("version", ["1.3", "1.4"])
def test_the_header_points_to_the_internal_waveforms(tmp_path, version):
    path = tmp_path / "a.las"
    las = create_las(4, version)
    las.header.global_encoding.waveform_data_packets_internal = True
    if version == "1.4":
        las.evlrs = VLRList([laspy.VLR("vendor", 1, "", b"other"), laspy.VLR("LASF_Spec", 65535, "", WAVEFORMS)])
    las.write(path)
    record = struct.pack("<H16sHQ32s", 0, b"LASF_Spec", 65535, len(WAVEFORMS), b"") + WAVEFORMS
    contents = bytearray(path.read_bytes() + (record if version == "1.3" else b""))
    struct.pack_into("<Q", contents, 227, contents.index(record))
    path.write_bytes(contents)
    copy, output = copy_and_read(path)
    assert output[copy.header.start_of_waveform_data_packet_record :].startswith(record)


@pytest.mark.parametrize("suffix", [".las", ".laz"])
def test_a_failed_write_is_named_and_leaves_no_file(tmp_path, suffix):
    las = laspy.create(point_format=6)
    las.X = np.random.default_rng(0).integers(2**30, size=100_000)  # compressed, it exceeds the file's buffer
    las.write(tmp_path / "a.las")
    with (
        pytest.raises(UserError, match=f"copy{suffix}: cannot be written"),
        atomic_write(tmp_path / f"copy{suffix}") as output_path,
        limit_file_size(10_000),
    ):
        write_las_copy(tmp_path / "a.las", output_path, "classification", np.ones(len(las), np.uint8))
    assert [path.name for path in tmp_path.iterdir()] == ["a.las"]
