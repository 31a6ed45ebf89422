"""Check which Triton kernels an operator launches and, in the interpreter, that their memory accesses are in bounds."""

from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch


def get_kernels():
    """Return each kernel's module and attribute name, keyed by that name without `_` and `_kernel`."""
    from segwright.models.ops.kernels import convolution, deformable, indexing, search

    return {
        name.removeprefix("_").removesuffix("_kernel"): (module, name)
        for module in (convolution, deformable, indexing, search)
        for name, value in vars(module).items()
        if name.endswith("_kernel") and hasattr(value, "pre_run_hooks")
    }


@contextmanager
def expect_kernels(*expected_names, mode="triton"):
    """Fail unless exactly the kernels of `expected_names` are launched. Yields the launches."""
    launched_names = []
    argument_ranges = []

    def record_launch(name, *arguments, **_):
        launched_names.append(name)
        argument_ranges[:] = [_get_address_range(value) for value in arguments if torch.is_tensor(value)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SEGWRIGHT_KERNELS", mode)
        for name, (module, attribute) in get_kernels().items():
            patch.setattr(getattr(module, attribute), "pre_run_hooks", [partial(record_launch, name)])
        if not torch.cuda.is_available():
            _install_bounds_checks(patch, argument_ranges)
        yield launched_names
    assert set(launched_names) == set(expected_names)


def _get_address_range(tensor):
    last_index = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last_index + 1) * tensor.element_size()


def _install_bounds_checks(patch, argument_ranges):
    """Require all unmasked addresses of each access to lie within a single tensor argument."""
    from triton.runtime.interpreter import interpreter_builder

    def check_access(method, pointer_position, mask_position, *arguments):
        addresses = arguments[pointer_position].data
        addresses = addresses[np.broadcast_to(arguments[mask_position].data, addresses.shape).astype(bool)]
        if addresses.size:
            lowest = addresses.min()
            highest = addresses.max()
            assert any(start <= lowest and highest < end for start, end in argument_ranges), "out-of-bounds access"
        return method(*arguments)

    positions = {"create_masked_load": (0, 1), "create_masked_store": (0, 2), "create_atomic_rmw": (1, 3)}
    for name, (pointer_position, mask_position) in positions.items():
        method = getattr(interpreter_builder, name)
        patch.setattr(interpreter_builder, name, partial(check_access, method, pointer_position, mask_position))
