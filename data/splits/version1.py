"""The split that weights without a training record store in their preprocessing, as release 0.1.0 wrote it."""

from collections.abc import Sequence
from typing import NamedTuple

from segwright.common.checkpoint import ModelMetadata
from segwright.data.splits.source import SplitSource


class Version1Split[T](NamedTuple):
    held_out: list[T]
    is_partial: bool  # whether only a strip or the end of those samples was held out


def has_version1_split(metadata: ModelMetadata) -> bool:
    """Return whether a run of release 0.1.0 wrote the weights. `held_out` is empty if the split was the user's own."""
    return metadata.training_record is None and "held_out" in metadata.preprocessing


def find_version1_split[T](
    source: SplitSource[T], samples: Sequence[T], metadata: ModelMetadata | None
) -> Version1Split[T] | None:
    """Return those of `samples` that the weights held out, or None if there is none or the weights have a record."""
    if metadata is None or metadata.training_record is not None:
        return None
    end_key = metadata.preprocessing.get("held_out_end")
    keys = {end_key} if end_key else set(metadata.preprocessing.get("held_out", ()))
    held_out = [sample for sample in samples if keys and not keys.isdisjoint(source.get_version1_keys(sample))]
    is_partial = bool(end_key or metadata.preprocessing.get("held_out_strip"))
    return Version1Split(held_out, is_partial) if held_out else None


def find_version1_trained_samples[T](source: SplitSource[T], samples: Sequence[T], metadata: ModelMetadata) -> list[T]:
    """Return those of `samples` that the weights name as training samples. Only Semantic MapNet's weights do."""
    keys = set(metadata.preprocessing.get("trained_on", ()))
    return [sample for sample in samples if keys and not keys.isdisjoint(source.get_version1_keys(sample))]
