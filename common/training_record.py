"""The record of the samples that weights were trained and validated on."""

from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np

# A hash takes 10.7 bytes of the safetensors header, whose limit is 100 MB.
MAX_RECORDED_HASHES = 9_000_000

type Boundary = Mapping[str, float]  # in the task's own terms, where the held-out part of one sample lies


@dataclass(frozen=True)
class TrainingRecord:
    """Sets of 64-bit hashes, as `pack_hashes` returns them. The field names are a file format.

    Content hashes identify a sample in any data set. Name hashes repeat the split when a run resumes.
    """

    trained: bytes = b""  # content hashes; includes those of `train.init`
    validated: bytes = b""  # content hashes
    gap: bytes = b""  # content hashes of the samples between a held-out block and the training samples
    val_names: bytes = b""  # name hashes of the validation samples that came from the training candidates
    unused_train_names: bytes = b""  # name hashes of the other training candidates that were not trained on
    unused_val_names: bytes = b""  # name hashes of the samples that were dropped from the user's validation split
    # By content hash, the members of `trained` of which a part was never trained on
    boundaries: Mapping[int, Boundary] = field(default_factory=dict)
    is_complete: bool = True  # false if the weights may also have been trained on other samples

    @property
    def hash_count(self) -> int:
        return sum(len(packed) for packed in self._get_hash_sets().values()) // 8

    def to_json(self) -> dict[str, Any]:
        """Return the fields as JSON values."""
        values: dict[str, Any] = {name: b64encode(packed).decode() for name, packed in self._get_hash_sets().items()}
        values["boundaries"] = {f"{key:016x}": dict(boundary) for key, boundary in self.boundaries.items()}
        values["is_complete"] = self.is_complete
        return values

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        """Return the record that `to_json` stored. Invalid values raise `ValueError`, `KeyError` or `TypeError`."""
        hash_sets = {name: b64decode(values[name]) for name in cls()._get_hash_sets()}
        if any(len(packed) % 8 for packed in hash_sets.values()):
            raise ValueError("its training record is truncated")
        boundaries = {int(key, 16): dict(boundary) for key, boundary in dict(values["boundaries"]).items()}
        return cls(**hash_sets, boundaries=boundaries, is_complete=bool(values["is_complete"]))

    def _get_hash_sets(self) -> dict[str, bytes]:
        return {entry.name: getattr(self, entry.name) for entry in fields(self) if entry.type is bytes}


def pack_hashes(hashes: Iterable[int]) -> bytes:
    """Return the distinct `hashes` in ascending order, as little-endian uint64."""
    return np.unique(np.fromiter(hashes, "<u8")).tobytes()


def unpack_hashes(packed: bytes) -> set[int]:
    """Return the hashes that `pack_hashes` packed."""
    return set(np.frombuffer(packed, "<u8").tolist())
