"""Read checkpoints in the format that `torch.save` wrote before PyTorch 1.6.

The file is five pickles: a magic number, a format version, system information, the contents and the storage keys.
The storages follow in the order of those keys, each as an int64 element count and the elements, all little-endian.
"""

import sys
from io import BufferedReader
from typing import Any

import torch

from segwright.common.pickle_globals import Storage
from segwright.common.pickle_limits import (
    CheckpointError,
    check_format,
    check_indices,
)
from segwright.common.unpickler import load_pickle

MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
FORMAT_VERSION = 1001
_TAR_SIGNATURE = b"ustar"
_TAR_SIGNATURE_OFFSET = 257


def read_legacy_checkpoint(file: BufferedReader, file_size: int) -> Any:
    """Read a checkpoint that is not a zip archive, without running any code in it.

    Args:
        file: The checkpoint, at its start.
        file_size: Its size in bytes, which bounds the memory allocated for storages.

    Returns:
        The saved object, with every tensor on the CPU.

    Raises:
        CheckpointError: If the file is malformed, exceeds a limit or would run code.
    """
    header = file.peek()
    if header.startswith(_TAR_SIGNATURE, _TAR_SIGNATURE_OFFSET) and not header.startswith(b"\x80"):
        raise CheckpointError(
            "it is a tar archive, which is not supported. Extract it if it contains a checkpoint. If it is in the tar"
            " format of PyTorch's first releases and you trust it, load it in PyTorch and save it again"
        )
    storages: dict[str, Storage] = {}
    declared_size = 0

    def allocate_storage(persistent_id: Any) -> Storage:
        nonlocal declared_size
        check_format(isinstance(persistent_id, tuple))
        tag, dtype, key, _location, element_count, view = persistent_id
        check_format(tag == "storage" and isinstance(dtype, torch.dtype) and isinstance(key, str))
        check_indices(element_count)
        byte_count = element_count * dtype.itemsize
        if key not in storages:
            declared_size += byte_count
            if declared_size > file_size:
                raise CheckpointError(
                    f"it is truncated or damaged: it has {file_size:,} bytes, "
                    f"and its storages declare at least {declared_size:,}"
                )
            storages[key] = Storage(torch.empty(byte_count, dtype=torch.uint8, device="cpu"), dtype)
        data = storages[key].data
        check_format(len(data) == byte_count)
        if view is None:
            return Storage(data, dtype)
        check_format(isinstance(view, tuple))
        _view_key, offset, view_length = view
        check_indices(offset, view_length)
        check_format(offset + view_length <= element_count)
        return Storage(data.narrow(0, offset * dtype.itemsize, view_length * dtype.itemsize), dtype)

    check_format(load_pickle(file, file_size) == MAGIC_NUMBER)
    check_format(load_pickle(file, file_size - file.tell()) == FORMAT_VERSION)
    load_pickle(file, file_size - file.tell())  # the system information does not affect the layout
    contents = load_pickle(file, file_size - file.tell(), allocate_storage)
    keys = load_pickle(file, file_size - file.tell())
    check_format(isinstance(keys, list) and all(isinstance(key, str) for key in keys))
    # A storage that is not listed would keep uninitialized memory.
    check_format(len(keys) == len(storages) and set(keys) == set(storages))
    for key in keys:
        storage = storages[key]
        element_count = len(storage.data) // storage.dtype.itemsize
        check_format(file.read(8) == element_count.to_bytes(8, "little"))
        check_format(file.readinto(storage.data.numpy().data) == len(storage.data))
        if sys.byteorder != "little":
            storage.data.untyped_storage().byteswap(storage.dtype)
    return contents
