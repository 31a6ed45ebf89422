"""Short checksums that identify files, sample lists and weights. Their values are stored, and must not change."""

import hashlib
import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from torch import Tensor

from segwright.common.errors import wrap_read_errors


def compute_file_fingerprint(path: Path) -> str:
    """Return "<crc32>-<size>" in hexadecimal. The CRC-32 covers the middle 64 KiB and does not depend on `path`."""
    with wrap_read_errors(path, "a sample"), path.open("rb") as file:
        size = path.stat().st_size
        file.seek(max(0, size // 2 - 2**15))
        return f"{zlib.crc32(file.read(2**16)):08x}-{size:x}"


def compute_modification_stamp(paths: Iterable[Path], *extra_values: object) -> str:
    """Return a checksum that changes once one of `paths` is written, added or removed, or `extra_values` change."""
    files = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.is_file()]
    return f"{zlib.crc32(json.dumps([files, extra_values]).encode()):08x}"


def compute_names_fingerprint(names: Sequence[str]) -> str:
    """Return "<count> samples (<hash>)" for an ordered list of sample names."""
    digest = hashlib.sha256("\n".join(names).encode(errors="surrogateescape")).hexdigest()
    return f"{len(names)} samples ({digest[:12]})"


def hash_text(text: str) -> int:
    """Return the 64-bit hash of a name or a token."""
    return int.from_bytes(hashlib.sha256(text.encode(errors="surrogateescape")).digest()[:8])


def compute_state_dict_checksum(state_dict: Mapping[str, Tensor]) -> str:
    """Return the CRC-32 of all values as float32, in the order of their keys, in hexadecimal."""
    checksum = 0
    for _, tensor in sorted(state_dict.items()):
        checksum = zlib.crc32(tensor.cpu().float().contiguous().numpy(), checksum)
    return f"{checksum:08x}"
