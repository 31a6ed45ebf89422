"""A truncated, corrupt or oversized file of each format is either read, or rejected with an error that names it."""

import struct
from functools import partial
from typing import NamedTuple

import h5py
import laspy
import numpy as np
import pytest
from PIL import Image

from segwright.common.errors import UserError
from segwright.data.bevcar.nuscenes.radar import read_radar_pcd
from segwright.data.bevcar.rig.tables import read_radar_table
from segwright.data.esr.config import DataConfig as EventDataConfig
from segwright.data.esr.streams import Events, StreamConfig, open_recording, write_recording
from segwright.data.esr.windows import WindowedRecording
from segwright.data.io.images import read_image
from segwright.data.io.masks import read_mask
from segwright.data.listing import read_lines
from segwright.data.minkowski.config import DataConfig as CloudDataConfig
from segwright.data.minkowski.readers import read_cloud
from segwright.data.smnet.config import DataConfig as SequenceDataConfig
from segwright.data.smnet.frame_files import read_depth
from segwright.data.smnet.ground_truth import read_label_map
from segwright.data.smnet.points import read_geometry
from segwright.data.smnet.sequences import open_sequence
from segwright.models import load
from support.events import write_checkpoint

PIXELS = np.random.default_rng(0).integers(256, size=(24, 32, 3), dtype=np.uint8)
TABLE = np.random.default_rng(0).integers(9, size=(50, 7)).astype(np.float32)
TRIAL_COUNT = 12  # for each of the two types of corruption
OVERSIZED_LENGTH = 50_000


class DemoFile(NamedTuple):
    """The first file that matches `pattern` in the task's generated data, or in its run directory."""

    task_name: str
    pattern: str
    is_in_run_directory: bool = False


def write_las(path):
    cloud = laspy.create(point_format=3)
    cloud.x, cloud.y, cloud.z = TABLE[:, :3].T
    cloud.write(path)


def write_events(path):
    x, y, polarity_values = (TABLE[:, column].astype(np.int16) for column in range(3))
    write_recording(path, (26, 34), iter([Events(x, y, 10 * np.arange(50), polarity_values > 4)]))


def write_unallocated_hdf5(path, **shapes):
    """Write datasets that declare `shapes`, and store no values."""
    with h5py.File(path, "w") as file:
        for name, shape in shapes.items():
            file.create_dataset(name, shape, "u1" if name in ("rgb", "semmap") else "f4", chunks=True)


def write_sparse_file(path, size):
    with path.open("wb") as file:
        file.truncate(size)


def write_sparse_npy(path, shape):
    np.lib.format.open_memmap(path, "w+", np.float32, shape)


def write_header(path, contents):
    path.write_bytes(contents)


def read_events(path):
    config = StreamConfig(width=34, height=26, time_unit="us", columns=("t", "x", "y", "p"))
    return list(open_recording(path, config).iterate_chunks())


def read_windows(path):
    recording = WindowedRecording(path, "", EventDataConfig(most_windows=2))
    return [(recording.read_inputs(slice(2)), recording.read_targets(slice(2))) for _ in range(len(recording))]


def read_first_and_last_frame(path):
    sequence = open_sequence(path, SequenceDataConfig())
    return sequence.read_frame(0), sequence.read_frame(len(sequence) - 1)


read_upright_image = partial(read_image, exif=True)
read_upright_mask = partial(read_mask, exif=True)
read_labeled_cloud = partial(read_cloud, config=CloudDataConfig(), with_labels=True)
read_floor_geometry = partial(read_geometry, floor="", world_to_upright=np.eye(4), class_names=range(13))

# By file name: a `DemoFile` or the function that writes a valid file, and the function that reads it
FORMATS = {
    **{
        f"a.{suffix}": (Image.fromarray(PIXELS).save, read_upright_image)
        for suffix in ("jpg", "png", "tif", "bmp", "gif", "webp", "avif", "ppm")
    },
    "mask.png": (Image.fromarray(PIXELS[..., 0]).save, read_upright_mask),
    "mask.tif": (Image.fromarray(PIXELS[..., 0]).save, read_upright_mask),
    "depth.png": (Image.fromarray(PIXELS[..., 0].astype(np.uint16)).save, read_depth),
    "depth.npy": (partial(np.save, arr=TABLE), read_depth),
    "radar.npy": (partial(np.save, arr=TABLE[:, :6]), read_radar_table),
    "radar.pcd": (DemoFile("bevcar", "samples/RADAR_FRONT/*"), read_radar_pcd),
    "cloud.ply": (DemoFile("minkowski", "train/*"), read_labeled_cloud),
    "cloud.npy": (partial(np.save, arr=TABLE), read_labeled_cloud),
    "cloud.npz": (partial(np.savez_compressed, points=TABLE[:, :3], labels=TABLE[:, 3]), read_labeled_cloud),
    "cloud.las": (write_las, read_labeled_cloud),
    "cloud.laz": (write_las, read_labeled_cloud),
    **{f"events.{suffix}": (write_events, read_events) for suffix in ("h5", "aedat4", "raw", "dat")},
    "events.npy": (partial(np.save, arr=np.sort(TABLE[:, :4], 0) // [1, 1, 1, 8]), read_events),
    "events.npz": (
        partial(np.savez_compressed, t=np.arange(50), x=TABLE[:, 0], y=TABLE[:, 1], p=TABLE[:, 2] > 4),
        read_events,
    ),
    "levels.h5": (DemoFile("esr", "*.h5"), read_windows),
    "tour.h5": (DemoFile("smnet", "tours/*"), read_first_and_last_frame),
    "points.h5": (DemoFile("smnet", "object_point_clouds/*"), read_floor_geometry),
    "meshes/floor.ply": (DemoFile("minkowski", "train/*"), read_floor_geometry),
    "esr.pth": (lambda path: write_checkpoint("esr", path.parent), load),
    "weights.safetensors": (DemoFile("esr", "best.safetensors", is_in_run_directory=True), load),
}

OVERSIZED_PLY_HEADER = b"ply\nformat ascii 1.0\nelement vertex 9000000000\nproperty float x\nend_header\n"
OVERSIZED_RAW_HEADER = b"% evt 2.0\n% geometry 50000x50000\n% end\n" + struct.pack("<2I", 8 << 28, 0)
OVERSIZED_SEQUENCE_SHAPES = {
    "rgb": (1, OVERSIZED_LENGTH, OVERSIZED_LENGTH, 3),
    "depth": (1, OVERSIZED_LENGTH, OVERSIZED_LENGTH),
    "sensor_positions": (1, 3),
    "sensor_rotations": (1, 4),
}
# By file name: the function that writes a file above a size limit, and the function that reads it
OVERSIZED_FILES = {
    "a.ppm": (partial(write_header, contents=b"P6 9000 9000 255 "), read_upright_image),
    "b.ppm": (partial(write_header, contents=b"P6 90000 90000 255 "), read_upright_image),
    "depth.npy": (partial(write_sparse_npy, shape=(10_000, 10_000)), read_depth),
    "radar.npy": (partial(write_sparse_npy, shape=(2_000_000, 6)), read_radar_table),
    "cloud.npy": (partial(write_sparse_npy, shape=(200_000_001, 3)), read_labeled_cloud),
    "cloud.ply": (partial(write_header, contents=OVERSIZED_PLY_HEADER), read_labeled_cloud),
    "cloud.xyz": (partial(write_sparse_file, size=16_000_000_001), read_labeled_cloud),
    "tour.h5": (partial(write_unallocated_hdf5, **OVERSIZED_SEQUENCE_SHAPES), read_first_and_last_frame),
    "points.h5": (partial(write_unallocated_hdf5, vertices=(10**10, 3), sem_ids=(10**10,)), read_floor_geometry),
    "map.h5": (
        partial(write_unallocated_hdf5, semmap=(OVERSIZED_LENGTH, OVERSIZED_LENGTH)),
        partial(read_label_map, dataset_names=("semmap",), num_classes=2),
    ),
    "events.raw": (partial(write_header, contents=OVERSIZED_RAW_HEADER), read_events),
    "list.txt": (partial(write_sparse_file, size=2**28), partial(read_lines, file_type="a list")),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("file_name", FORMATS)
def test_corrupt_file_is_read_or_rejected_by_name(file_name, demo_artifacts, tmp_path):
    source, read_file = FORMATS[file_name]
    path = tmp_path / file_name
    path.parent.mkdir(exist_ok=True)
    if isinstance(source, DemoFile):
        directory = (
            demo_artifacts.get_run_directory(source.task_name)
            if source.is_in_run_directory
            else demo_artifacts.get_data_root(source.task_name)
        )
        path.write_bytes(min(directory.glob(source.pattern)).read_bytes())
    else:
        source(path)
    read_file(path)

    valid_bytes = np.fromfile(path, np.uint8)
    generator = np.random.default_rng(0)
    error_messages = {}
    for trial in range(2 * TRIAL_COUNT):
        # Offsets are log-uniform, since a reader is most likely to fail on a header.
        offsets = (len(valid_bytes) ** generator.random(3)).astype(int) - 1
        modified_bytes = valid_bytes.copy()
        modified_bytes[offsets] = generator.integers(256, size=3)
        corrupt_bytes = modified_bytes if trial % 2 == 0 else valid_bytes[: offsets[0]]
        corrupt_path = path.with_stem(f"corrupt {trial}")
        corrupt_bytes.tofile(corrupt_path)
        try:
            read_file(corrupt_path)
        except UserError as error:
            error_messages[str(corrupt_path)] = str(error)
    assert [message for name, message in error_messages.items() if name not in message] == []
    assert len(error_messages) > TRIAL_COUNT / 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("file_name", OVERSIZED_FILES)
def test_oversized_file_is_rejected_before_loading(file_name, tmp_path):
    write_file, read_file = OVERSIZED_FILES[file_name]
    path = tmp_path / file_name
    write_file(path)
    with pytest.raises(UserError, match=rf"{file_name}: .*(limit|must be 1 to|ends long before)"):
        read_file(path)
    path.unlink()


def test_las_header_with_excessive_record_count_is_rejected(tmp_path):
    """Reading that many records would hang."""
    path = tmp_path / "a.las"
    write_las(path)
    contents = bytearray(path.read_bytes())
    struct.pack_into("<I", contents, 100, 2**31)  # the number of variable-length records
    path.write_bytes(contents)
    with pytest.raises(UserError, match=r"a.las: .*records in its header"):
        read_labeled_cloud(path)
