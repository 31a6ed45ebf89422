"""The checks that bound the time and the memory that reading a pickled checkpoint takes."""

import argparse
import math
from collections.abc import Iterable
from itertools import chain
from typing import Any

from torch import Tensor

from segwright.common.errors import check_size

MAX_DEPTH = 100
MAX_KEY_ITEM_COUNT = 64
# Tied weights and expanded tensors are larger than the file. The ratio bounds what a caller allocates to copy them.
MAX_EXPANSION_RATIO = 32
MIN_SIZE_LIMIT = 2**27

DAMAGED_MESSAGE = "it is truncated, damaged or another kind of file"


class CheckpointError(ValueError):
    """The checkpoint is rejected. The message is the cause, without the path."""


def check_format(is_valid: object) -> None:
    """Reject a malformed checkpoint.

    Args:
        is_valid: A condition that holds for every checkpoint that PyTorch writes.

    Raises:
        CheckpointError: If `is_valid` is false.
    """
    if not is_valid:
        raise CheckpointError(DAMAGED_MESSAGE)


def check_indices(*values: object) -> None:
    """Reject sizes, strides or offsets that are not non-negative int64 values.

    Args:
        values: Objects from the pickle.

    Raises:
        CheckpointError: If a value has another type or is out of range.
    """
    check_format(all(type(value) is int and 0 <= value < 2**63 for value in values))


def check_limit(amount: int, limit: int, unit: str) -> None:
    """Like `check_size`, with an exception that `load_pickle` does not replace by the general message.

    Args:
        amount: What the checkpoint declares.
        limit: The largest allowed `amount`.
        unit: What `amount` counts, for the message.

    Raises:
        CheckpointError: If `amount` exceeds `limit`.
    """
    try:
        check_size(amount, limit, unit)
    except ValueError as error:
        raise CheckpointError(error) from None


def check_key(key: Any) -> Any:
    """Return `key` if it is cheap to hash. Hashing a tuple recurses in C without a depth limit."""
    items = [key]
    for item in items:
        if isinstance(item, tuple):
            check_limit(len(items) + len(item), MAX_KEY_ITEM_COUNT, "items in one dictionary key")
            items.extend(item)
        elif isinstance(item, int):
            check_limit(item.bit_length(), 64, "bits in one dictionary key")  # longer ones can all have one hash
    return key


def get_size_limit(file_size: int) -> int:
    """Return how large the contents of a checkpoint may be.

    Args:
        file_size: The size of the file in bytes.

    Returns:
        The limit in bytes, after decompression and with shared or expanded tensors copied.
    """
    return max(MIN_SIZE_LIMIT, MAX_EXPANSION_RATIO * file_size)


def check_expanded_size(contents: Any, file_size: int) -> None:
    """Reject contents that are too deep or too large to traverse, print or copy.

    An object counts once for each reference to it, and a tensor counts by its shape whatever its strides.

    Args:
        contents: The result of `load_pickle`.
        file_size: The size of the checkpoint file in bytes.

    Raises:
        CheckpointError: If `contents` is cyclic, deeper than `MAX_DEPTH` or larger than `get_size_limit(file_size)`.
    """
    measurements: dict[int, tuple[int, int]] = {}

    def measure_object(value: Any, depth: int) -> tuple[int, int]:
        """Return the size of `value` in bytes and the number of container levels in it."""
        children: Iterable[Any]
        match value:
            case Tensor():
                # An empty tensor counts too, since loaders take layer widths from shapes.
                return math.prod(max(size, 1) for size in value.shape) * value.itemsize, 0
            case str() | bytes() | bytearray():
                return len(value) + 1, 0
            case dict():
                children = chain(value, value.values(), getattr(value, "__dict__", {}).values())
            case argparse.Namespace():
                children = [vars(value)]
            case list() | tuple() | set() | frozenset():
                children = value
            case _:
                return 8, 0
        if id(value) not in measurements:
            check_limit(depth, MAX_DEPTH, "levels of nesting")
            total_size = 8
            height = 1
            for child in children:
                child_size, child_height = measure_object(child, depth + 1)
                total_size += child_size
                height = max(height, child_height + 1)
            check_limit(height, MAX_DEPTH, "levels of nesting")
            measurements[id(value)] = total_size, height
        return measurements[id(value)]

    expanded_size, _ = measure_object(contents, 1)
    check_limit(expanded_size, get_size_limit(file_size), "bytes once shared and expanded values are copied")
