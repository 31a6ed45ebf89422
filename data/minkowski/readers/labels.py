"""Files that hold only labels: one for each point of a cloud in another file, in the same order."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from segwright.common.errors import UserError, check_size, wrap_read_errors
from segwright.data.io import table_syntax as syntax
from segwright.data.minkowski.readers.ply import read_ply
from segwright.data.minkowski.readers.table import MAX_BYTES

_KITTI_CLASS_MASK = 0xFFFF  # the upper 16 bits are the instance id
_TEXT_BYTES = b"0123456789+-. \t\r\n"


def read_label_file(path: Path, cloud_path: Path, point_count: int) -> np.ndarray:
    """Return the labels (point_count,) of the cloud at `cloud_path`, in the dtype of the file at `path`."""
    with wrap_read_errors(path, "a label file"):
        check_size(path.stat().st_size, MAX_BYTES, "bytes")
        labels = _read_values(path)
    if labels.shape not in ((point_count,), (point_count, 1)):
        raise UserError(
            f"{path}: expected one label for each of the {point_count:,} points of {cloud_path}, got shape "
            f"{labels.shape}. Replace the label file, or set data.label_field to use a field of the cloud."
        )
    return labels.reshape(point_count)


def _read_values(path: Path) -> np.ndarray:
    if path.suffix == ".npy":
        return np.asarray(np.lib.format.open_memmap(path, "r"))
    if path.suffix == ".ply":  # ScanNet's copy of the mesh
        columns = read_ply(path).columns
        if "label" not in columns:
            raise ValueError("its vertices have no field label")
        return np.asarray(columns["label"])
    if path.suffix == ".bin":  # lidarseg of nuScenes
        return np.fromfile(path, np.uint8)
    if path.suffix == ".label":
        contents = path.read_bytes()
        if contents.translate(None, _TEXT_BYTES):
            return np.frombuffer(contents, "<u4") & _KITTI_CLASS_MASK
    blocks = map(_parse_text_block, syntax.iterate_text_blocks(path))
    return np.concatenate([np.empty(0), *blocks])


def _parse_text_block(block: syntax.Line) -> np.ndarray:
    """Return the labels of lines with one each, or of one line with all. The file's first line may be a header."""
    with suppress(ValueError):
        return np.array(block.text.split(), np.float64)
    labels = []
    for number, text in syntax.iterate_lines(block):
        syntax.check_encoding(text, f"line {number}")
        cell = text.strip(' \t",;')
        if syntax.is_number(cell):
            labels.append(syntax.parse_number(cell))
        elif cell and not syntax.is_comment(text) and (number > 1 or any(map(str.isdigit, cell))):
            raise ValueError(f"line {number} is not one label: {text[:80]!r}")
    return np.array(labels, np.float64)
