"""Read checkpoints in the zip format that `torch.save` writes since PyTorch 1.6.

The archive has one directory, with the pickle in `data.pkl` and each storage in `data/<key>`.
`torch.load(weights_only=True)` is not used: it allocates any size that a pickle passes to `bytearray` or `Tensor`.
"""

import sys
import zlib
from io import BufferedReader, BytesIO
from typing import IO, Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile

import torch

from segwright.common.pickle_globals import Storage
from segwright.common.pickle_limits import (
    DAMAGED_MESSAGE,
    CheckpointError,
    check_format,
    check_indices,
    check_limit,
    get_size_limit,
)
from segwright.common.unpickler import load_pickle

ZIP_SIGNATURE = b"PK\x03\x04"
_CHUNK_SIZE = 2**20


def read_zip_checkpoint(file: BufferedReader, file_size: int) -> Any:
    """Read a checkpoint that is a zip archive, without running any code in it.

    Args:
        file: The checkpoint.
        file_size: Its size in bytes, which bounds the memory allocated for storages.

    Returns:
        The saved object, with every tensor on the CPU.

    Raises:
        CheckpointError: If the file is malformed, exceeds a limit or would run code.
    """
    try:
        with ZipFile(file) as archive:
            total_size = sum(entry.file_size for entry in archive.infolist())
            check_limit(total_size, get_size_limit(file_size), "bytes once decompressed")
            return _read_archive(archive)
    except (BadZipFile, EOFError, LookupError, RuntimeError, UnicodeDecodeError, zlib.error):
        raise CheckpointError(DAMAGED_MESSAGE) from None


def _open_entry(archive: ZipFile, name: str) -> IO[bytes]:
    entry = archive.getinfo(name)
    # zipfile does not bound the output of the other decompressors.
    check_format(entry.compress_type in (ZIP_STORED, ZIP_DEFLATED))
    # `torch.serialization.set_crc32_options(False)` writes 0. zipfile does not verify an entry without the attribute.
    if getattr(entry, "CRC", None) == 0:
        del entry.CRC
    return archive.open(entry)


def _read_entry(archive: ZipFile, name: str) -> torch.Tensor:
    """Return the bytes as a uint8 tensor. Reading in chunks avoids a second copy of a large entry."""
    data = torch.empty(archive.getinfo(name).file_size, dtype=torch.uint8, device="cpu")
    buffer = data.numpy().data
    with _open_entry(archive, name) as stream:
        for start in range(0, len(buffer), _CHUNK_SIZE):
            length = min(_CHUNK_SIZE, len(buffer) - start)
            chunk = stream.read(length)
            check_format(len(chunk) == length)
            buffer[start : start + length] = chunk
    return data


def _read_archive(archive: ZipFile) -> Any:
    names = archive.namelist()
    directory = names[0].partition("/")[0]
    byte_order = "little"
    if f"{directory}/byteorder" in names:
        byte_order = _read_entry(archive, f"{directory}/byteorder").numpy().tobytes().decode()
        check_format(byte_order in ("little", "big"))
    entries: dict[str, torch.Tensor] = {}

    def read_storage(persistent_id: Any) -> Storage:
        check_format(isinstance(persistent_id, tuple))
        tag, dtype, key, _location, element_count = persistent_id
        check_format(tag == "storage" and isinstance(dtype, torch.dtype) and isinstance(key, str))
        check_indices(element_count)
        if key not in entries:
            entries[key] = _read_entry(archive, f"{directory}/data/{key}")
            if byte_order != sys.byteorder:
                entries[key].untyped_storage().byteswap(dtype)
        check_format(len(entries[key]) == element_count * dtype.itemsize)
        return Storage(entries[key], dtype)

    pickle_bytes = _read_entry(archive, f"{directory}/data.pkl").numpy().tobytes()
    return load_pickle(BytesIO(pickle_bytes), len(pickle_bytes), read_storage)
