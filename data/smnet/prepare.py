"""The model-independent steps of `segwright prepare`: selecting samples, writing them, and detecting changed inputs."""

import zlib
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import h5py
import numpy as np

from segwright.common.errors import wrap_read_errors
from segwright.common.fingerprint import compute_modification_stamp
from segwright.data.io.hdf5 import append_rows
from segwright.data.smnet.config import DataConfig
from segwright.data.smnet.dataset import GRIDS_FILE, FloorDataset
from segwright.data.smnet.points import find_geometry_file
from segwright.data.smnet.sequences import RgbdSequence

_UPSTREAM_SAMPLE_INFO_FILE = "training/info_training_data.json"


def select_start_frames(dataset: FloorDataset, floor: str, frame_count: int) -> list[int]:
    """Return the sorted first frames of a floor's samples: those in the upstream sample list, or a seeded draw."""
    path = dataset.root / _UPSTREAM_SAMPLE_INFO_FILE
    with wrap_read_errors(path, "the samples' first frames", KeyError, TypeError, AttributeError):
        upstream_samples = dataset.read_json(_UPSTREAM_SAMPLE_INFO_FILE).get(floor, {}).values()
        start_frames = sorted({int(sample["start"]) for sample in upstream_samples})
    if start_frames:
        return start_frames
    config = dataset.config
    rng = np.random.RandomState([config.seed % 2**32, zlib.crc32(floor.encode(errors="surrogateescape"))])
    return sorted(rng.permutation(max(frame_count - config.frames, 1))[: config.samples].tolist())


def compute_floor_stamp(dataset: FloorDataset, floor: str, sequence: RgbdSequence) -> str:
    """Return a string that changes with any of the floor's files, its calibration, its poses or its grid."""
    geometry_path = find_geometry_file(dataset.root, floor)
    paths = [dataset.get_ground_truth_path(floor), sequence.path, *sorted(sequence.path.rglob("[!.]*"))]
    if geometry_path:
        paths.insert(0, geometry_path)
    grid_entries = [dataset.read_json(GRIDS_FILE).get(floor), dataset.read_bounding_box(floor)]
    calibration = [np.asarray(matrix).tolist() for matrix in (sequence.intrinsics, sequence.color_intrinsics)]
    return compute_modification_stamp(paths, grid_entries, calibration, zlib.crc32(sequence.poses.tobytes()))


@dataclass
class _BufferedFrame:
    observed_cells: np.ndarray  # flat indices of the cells that contain an inlier pixel
    coordinates: np.ndarray  # (N, 2) row and column of each update
    features: np.ndarray  # (N, channels) float16
    is_used: np.ndarray  # (N,) whether the crop of any sample contains the update


class CropWriter:
    """Crops a stream of frames into overlapping samples, and stores each frame's features once.

    A frame stays in a sliding window until the last sample that contains it has been cropped.

    Args:
        file: The open `crops/<floor>.h5`.
        start_frames: Index of each sample's first frame.
        labels: The floor's (H, W) ground truth.
        config: Provides the frames per sample and the crop size.
        frame_count: Length of the sequence.
    """

    def __init__(
        self, file: h5py.File, start_frames: Sequence[int], labels: np.ndarray, config: DataConfig, frame_count: int
    ) -> None:
        self._file = file
        self._start_frames = set(start_frames)
        self._labels = labels
        self._crop_size = config.crop
        self._window_length = min(config.frames, frame_count)
        self._window: deque[_BufferedFrame] = deque()
        self._frame_offsets = [0]  # element i is the first row of frame i in the file's `features`
        self._samples: list[tuple[int, int, int]] = []  # first frame, top row, left column

    def needs_frame(self, index: int) -> bool:
        """Return whether any sample contains the frame `index`."""
        return not self._start_frames.isdisjoint(range(index - self._window_length + 1, index + 1))

    def add_frame(self, observed_cells: np.ndarray, coordinates: np.ndarray, features: np.ndarray) -> None:
        """Append the next frame. Call it for every frame, with empty arrays where `needs_frame` is false.

        Args:
            observed_cells: Flat indices of the cells that the frame observes, which determine a crop's center.
            coordinates: (N, 2) row and column of each update.
            features: (N, channels) float16 features of each update.
        """
        self._window.append(_BufferedFrame(observed_cells, coordinates, features, np.zeros(len(coordinates), bool)))
        if len(self._window) == self._window_length:
            start_frame = len(self._frame_offsets) - 1
            if start_frame in self._start_frames:
                self._add_sample(start_frame)
            self._write_oldest_frame()

    def close(self) -> int:
        """Write the remaining frames and return the sample count, which excludes samples that observe no cell."""
        while self._window:
            self._write_oldest_frame()
        samples = np.array(self._samples, np.int64).reshape(-1, 3)
        start_frames = samples[:, 0]
        offsets = np.array(self._frame_offsets)
        self._file["starts"] = start_frames
        self._file["corners"] = samples[:, 1:]
        self._file["spans"] = np.column_stack([offsets[start_frames], offsets[start_frames + self._window_length]])
        return len(samples)

    def _add_sample(self, start_frame: int) -> None:
        observed_cells = np.unique(np.concatenate([frame.observed_cells for frame in self._window]))
        if len(observed_cells) == 0:
            return
        size = self._crop_size
        center = np.round(np.mean(np.divmod(observed_cells, self._labels.shape[1]), 1)).astype(np.int64)
        max_corner = np.maximum(np.subtract(self._labels.shape, size), 0)
        corner = (center - size // 2).clip(0, max_corner)
        for frame in self._window:
            frame.is_used |= ((frame.coordinates >= corner) & (frame.coordinates < corner + size)).all(1)
        top, left = corner
        labels = self._labels[top : top + size, left : left + size].astype(np.uint8)
        padding = [(0, size - length) for length in labels.shape]
        append_rows(self._file, "truth", np.pad(labels, padding)[None])
        self._samples.append((start_frame, top, left))

    def _write_oldest_frame(self) -> None:
        frame = self._window.popleft()
        append_rows(self._file, "places", frame.coordinates[frame.is_used])
        append_rows(self._file, "features", frame.features[frame.is_used])
        self._frame_offsets.append(self._frame_offsets[-1] + int(frame.is_used.sum()))
