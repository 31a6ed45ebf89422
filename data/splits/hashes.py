"""64-bit hashes of decoded inputs. Weights store their values, which must not change."""

import hashlib
from collections.abc import Iterable

import numpy as np

NO_HASH = 0  # of a blank or unreadable sample, which is never a copy of another


def hash_arrays(arrays: Iterable[np.ndarray]) -> int:
    """Return the hash of the shapes and bytes of `arrays`, or `NO_HASH` if there is no element."""
    digest = hashlib.sha256()
    element_count = 0
    for array in arrays:
        digest.update(str(array.shape).encode())
        digest.update(np.ascontiguousarray(array))
        element_count += array.size
    return int.from_bytes(digest.digest()[:8]) if element_count else NO_HASH


def hash_images(images: Iterable[np.ndarray]) -> int:
    """Return the hash of those `images`, each of shape (H, W) or (H, W, C), that have more than one color."""
    return hash_arrays(image for image in images if not _is_blank(image))


def _is_blank(image: np.ndarray) -> bool:
    first_row = image[0]
    return bool((first_row == first_row[0]).all() and (image == first_row).all())
