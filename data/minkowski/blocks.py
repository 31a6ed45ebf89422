"""Division of a large cloud into blocks with a halo, through a temporary file, so that memory holds one at a time."""

import os
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, NamedTuple

import numpy as np

from segwright.common.errors import UserError
from segwright.data.minkowski import cloud as clouds
from segwright.data.minkowski.cloud import PointCloud
from segwright.data.minkowski.voxelize import voxelize

# In voxels. Blocks consist of square cells, and their halo is one cell wide. That is four of the coarsest columns of
# `LocalGeometry`, which reads the nearest nine. It is a power of two, so that no voxel straddles two cells.
CELL_SIZE = 256
DISK_TEMPORARY_DIRECTORY = "/var/tmp"  # /tmp is a tmpfs on many Linux distributions, and would hold the file in memory


class Block(NamedTuple):
    cloud: PointCloud  # the core and its halo, in input order
    core_rows: np.ndarray  # (C,): the points of `cloud` that are in the core
    input_indices: np.ndarray  # (C,): the same points as indices into the input


class _Runs(NamedTuple):
    """The ranges of records in the temporary file that hold the points of one chunk in one cell."""

    cells: np.ndarray  # (R, 2)
    starts: np.ndarray  # (R,)
    lengths: np.ndarray  # (R,)


class BlockStore:
    """Iterates over blocks whose cores contain each point exactly once.

    A block has at most `MAX_LOADED_POINTS` with its halo, unless its core is a single cell.

    Args:
        chunks: At least one cloud of finite points without normals, each with the input indices of its points.
        input_count: The number of input points, including those that `chunks` leave out. Up to `MAX_LOADED_POINTS`
            there must be one chunk, which stays in memory as the only block.
        voxel_size: In the unit of the points.
        up_axis: The axis along which blocks are unbounded.

    Attributes:
        label_counts: The number of points with each label.
    """

    def __init__(
        self, chunks: Iterable[tuple[PointCloud, np.ndarray]], input_count: int, voxel_size: float, up_axis: int
    ) -> None:
        self.input_count = input_count
        self.label_counts: Counter[int] = Counter()
        self._loaded_blocks = []
        self._block_runs: list[tuple[np.ndarray, np.ndarray]] = []
        if input_count <= clouds.MAX_LOADED_POINTS:
            ((cloud, indices),) = chunks
            self.label_counts = cloud.count_labels()
            self._loaded_blocks.append(Block(cloud, np.arange(len(indices)), indices))
            return
        directory = _get_temporary_directory()
        with _wrap_temporary_file_errors(directory):
            self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115 (it lives as long as this object)
        weakref.finalize(self, _discard_file, self._file)
        chunk_runs = []
        for cloud, indices in chunks:
            self.label_counts.update(cloud.count_labels())
            records = _pack_records(cloud, indices)
            self._record_dtype = records.dtype
            with _wrap_temporary_file_errors(directory):
                chunk_runs.append(_write_runs(self._file, records, CELL_SIZE * voxel_size, up_axis))
        self._runs = _Runs(*map(np.concatenate, zip(*chunk_runs, strict=True)))
        self._block_runs = list(_partition_runs(self._runs))

    def __len__(self) -> int:
        return len(self._loaded_blocks) + len(self._block_runs)

    def __iter__(self) -> Iterator[Block]:
        yield from self._loaded_blocks
        for run_indices, core_mask in self._block_runs:
            yield self._read_block(run_indices, core_mask)

    def _read_block(self, run_indices: np.ndarray, core_mask: np.ndarray) -> Block:
        record_size = self._record_dtype.itemsize
        lengths = self._runs.lengths[run_indices]
        contents = bytearray()
        for start, length in zip(self._runs.starts[run_indices].tolist(), lengths.tolist(), strict=True):
            self._file.seek(start * record_size)
            contents += self._file.read(length * record_size)
        records = np.frombuffer(contents, self._record_dtype)
        order = records["index"].argsort()
        core_rows = np.flatnonzero(core_mask.repeat(lengths)[order])
        columns = {name: records[name][order] for name in records.dtype.names or ()}
        cloud = PointCloud(columns["points"], columns.get("colors"), columns["labels"], fields=columns.get("fields"))
        return Block(cloud, core_rows, columns["index"][core_rows])


def _get_temporary_directory() -> str:
    """Return `TMPDIR` if it is set, else `DISK_TEMPORARY_DIRECTORY` if it is writable, else Python's default."""
    if directory := os.environ.get("TMPDIR"):
        return directory
    return DISK_TEMPORARY_DIRECTORY if os.access(DISK_TEMPORARY_DIRECTORY, os.W_OK) else tempfile.gettempdir()


@contextmanager
def _wrap_temporary_file_errors(directory: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"{directory}: cannot hold the temporary copy of a large point cloud: {error.strerror}. Set TMPDIR to a "
            "writable directory on a disk, with about 60 bytes free for each point."
        ) from None


def _discard_file(file: IO[bytes]) -> None:
    with suppress(OSError):  # after a failed write, closing tries to flush the buffer again
        file.close()


def _pack_records(cloud: PointCloud, indices: np.ndarray) -> np.ndarray:
    """Return a structured array with one record for each point."""
    columns = {"index": indices, "points": cloud.points, "labels": cloud.labels}
    if cloud.colors is not None:
        columns["colors"] = cloud.colors
    if cloud.fields is not None and cloud.fields.shape[1]:
        columns["fields"] = cloud.fields
    records = np.empty(len(indices), [(name, values.dtype, values.shape[1:]) for name, values in columns.items()])
    for name, values in columns.items():
        records[name] = values
    return records


def _write_runs(file: IO[bytes], records: np.ndarray, cell_size: float, up_axis: int) -> _Runs:
    """Append `records` to `file`, sorted by cell, and return their runs."""
    is_horizontal = np.arange(3) != up_axis
    grid = voxelize(records["points"], cell_size, np.diag(is_horizontal.astype(float)), shift_to_origin=False)
    lengths = np.bincount(grid.voxel_indices, minlength=len(grid.coords))
    starts = file.tell() // records.itemsize + lengths.cumsum() - lengths
    file.write(records.take(grid.voxel_indices.argsort(kind="stable")).tobytes())
    file.flush()
    return _Runs(grid.coords[:, is_horizontal], starts, lengths)


def _partition_runs(runs: _Runs) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the run indices of each block, and a mask of those in its core. Blocks are halved until they are small."""
    pending_blocks = [(np.arange(len(runs.cells)), np.ones(len(runs.cells), bool))] if len(runs.cells) else []
    while pending_blocks:
        run_indices, core_mask = pending_blocks.pop()
        cells = runs.cells[run_indices]
        lower = cells[core_mask].min(0)
        upper = cells[core_mask].max(0)
        is_near = ((cells >= lower - 1) & (cells <= upper + 1)).all(1)
        run_indices, core_mask, cells = run_indices[is_near], core_mask[is_near], cells[is_near]
        if runs.lengths[run_indices].sum() <= clouds.MAX_LOADED_POINTS or (lower == upper).all():
            yield run_indices, core_mask
            continue
        axis = (upper - lower).argmax()
        is_lower = cells[:, axis] <= (lower[axis] + upper[axis]) // 2
        pending_blocks += [(run_indices, core_mask & ~is_lower), (run_indices, core_mask & is_lower)]
