"""Kernel shapes: the offsets that a convolution reads, in the order of its weight matrices."""

from itertools import product

type Offsets = tuple[tuple[int, ...], ...]


def cube(*sizes: int, last_axis_fastest: bool = False) -> Offsets:
    """Return all offsets of a box with one size per axis. An odd size is centered, and an even size starts at 0.

    The first axis varies fastest, unless `last_axis_fastest`.
    """
    ranges = [range(-(size // 2), size // 2 + 1) if size % 2 else range(size) for size in sizes]
    if last_axis_fastest:
        return tuple(product(*ranges))
    return tuple(offset[::-1] for offset in product(*ranges[::-1]))


def cross(*sizes: int) -> Offsets:
    """Return the center, followed for each axis by the steps 1 … r and -r … -1, where r is `size // 2`."""
    center = (0,) * len(sizes)
    offsets = [center]
    for axis, size in enumerate(sizes):
        radius = size // 2
        offsets += [_shift_offset(center, axis, step) for step in (*range(1, radius + 1), *range(-radius, 0))]
    return tuple(offsets)


def hybrid(dimensions: int) -> Offsets:
    """Return a cube of size 3 over the first three axes, starting at its center, and a cross along any other axes."""
    offsets = [(0,) * dimensions]
    for axis in range(dimensions):
        base_offsets = offsets if axis < 3 else offsets[:1]
        offsets += [_shift_offset(offset, axis, step) for offset in base_offsets for step in (-1, 1)]
    return tuple(offsets)


def _shift_offset(offset: tuple[int, ...], axis: int, step: int) -> tuple[int, ...]:
    return (*offset[:axis], offset[axis] + step, *offset[axis + 1 :])
