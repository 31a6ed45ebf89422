"""The content hashes and the classes of samples, through the cache."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from accelerate import Accelerator

from segwright.common.errors import UserError, collect_errors, format_list
from segwright.common.logging import log
from segwright.data.splits.hashes import NO_HASH
from segwright.data.splits.source import SplitSource
from segwright.data.value_cache import ValueCache


def load_hashes[T](source: SplitSource[T], samples: Sequence[T], accelerator: Accelerator | None) -> list[int]:
    """Return the content hash of each sample. All ranks of `accelerator` must call this."""
    values = _load_values(source, samples, "hashes", source.compute_hash, accelerator)
    unreadable_names = [source.get_name(sample) for sample, value in zip(samples, values, strict=True) if value is None]
    if unreadable_names:
        log.warning(
            f"{format_list(unreadable_names, 3)}: cannot be read, and so cannot be compared with other samples."
        )
    return [NO_HASH if value is None else value for value in values]


def load_classes[T](
    source: SplitSource[T], samples: Sequence[T], accelerator: Accelerator | None
) -> list[Collection[int | str]]:
    """Return the classes of each sample. All ranks of `accelerator` must call this."""
    values = _load_values(source, samples, "classes", lambda sample: list(source.read_classes(sample)), accelerator)
    return [value or () for value in values]


def open_cache[T](source: SplitSource[T], contents_name: str, accelerator: Accelerator | None) -> ValueCache:
    """Return the cache file `contents_name` of the data set. Two tasks may read one directory."""
    return ValueCache(source.root, f"{source.sample_noun}-{contents_name}", accelerator)


def _load_values[T, V](
    source: SplitSource[T],
    samples: Sequence[T],
    contents_name: str,
    compute_value: Callable[[T], V],
    accelerator: Accelerator | None,
) -> list[V | None]:
    """The value of an unreadable sample is None. The task's data set reports its error, with the right remedy."""

    def try_compute_value(index: int) -> V | None:
        with suppress(UserError), collect_errors(None):
            return compute_value(samples[index])
        return None

    if not any(source.get_files(sample) for sample in samples):
        return [try_compute_value(index) for index in range(len(samples))]
    return open_cache(source, contents_name, accelerator).load_values(
        f"reading {contents_name}",
        [source.get_name(sample) for sample in samples],
        lambda index: source.get_files(samples[index]),
        try_compute_value,
        source.decoder_settings,
    )
