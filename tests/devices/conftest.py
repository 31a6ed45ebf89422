import pytest

from segwright.models.ops.kernel_selection import get_kernel_selector


@pytest.fixture(autouse=True)
def _reset_kernel_selector():
    """The selector records which kernels ran in this process, and results of later tests would name them."""
    get_kernel_selector.cache_clear()
    yield
    get_kernel_selector.cache_clear()
