"""`SEGWRIGHT_KERNELS=auto`: the comparison on a kernel's first call, its cached verdict, and the fallback."""

import shutil

import pytest
import torch
from torch.testing import assert_close

from segwright.common.errors import UserError
from segwright.models.ops.deformable import multi_scale_deformable_attention
from segwright.models.ops.kernel_selection import get_kernel_selector
from segwright.models.ops.sparse import SparseConv, SparseTensor, cube
from support.commands import ROOT, ForkedRanks, run_process
from support.kernels import expect_kernels

pytest.importorskip("triton")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SPARSE_KERNELS = ("search", "sort_key", "block_index", "pair_count", "pair_index", "convolution", "weight_gradient")


@pytest.fixture(autouse=True)
def _isolate_verdicts(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def run_attention(gradient_scale=1.0, dtype=torch.float32):
    """Sample at pixel centers, like a newly initialized model. Return the output and the gradients."""
    torch.manual_seed(0)
    reference = (torch.cartesian_prod(torch.arange(7), torch.arange(3)) + 0.5) / torch.tensor([7, 3])
    tensors = torch.randn(1, 21, 1, 4), torch.randint(-2, 3, (21, 1, 1, 2, 2)), torch.rand(21, 1, 1, 2)
    values, offsets, weights = leaves = [tensor.to(DEVICE, dtype).requires_grad_() for tensor in tensors]
    sources = torch.zeros(21, dtype=torch.int64, device=DEVICE)
    output = multi_scale_deformable_attention(
        values, [(3, 7)], sources, reference[:, None, None].to(DEVICE), offsets, weights
    )
    return output, *torch.autograd.grad(output, leaves, gradient_scale * torch.randn_like(output))


def run_convolution():
    """Return the output and the gradients of a small layer."""
    torch.manual_seed(0)
    features = torch.randn(20, 3).to(DEVICE).requires_grad_()
    x, _ = SparseTensor.from_rows(torch.randint(5, (20, 2)).to(DEVICE), features)
    layer = SparseConv(3, 4, cube(3)).to(DEVICE)
    output = layer(x).features
    return output, *torch.autograd.grad(output.square().sum(), (features, layer.kernel))


def scale_result(monkeypatch, name, factor):
    """Make a function of the package `kernels` return wrong values."""
    module_name, function_name = name.split(".")
    module = pytest.importorskip(f"segwright.models.ops.kernels.{module_name}")
    function = getattr(module, function_name)
    monkeypatch.setattr(module, function_name, lambda *arguments: factor * function(*arguments))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_first_call_is_compared_and_verdict_is_cached(dtype, caplog):
    with expect_kernels("attention", mode="auto") as launches:
        first_output = run_attention(dtype=dtype)[0]
        assert len(launches) == 4
        run_attention(dtype=dtype)
        assert len(launches) == 6
        get_kernel_selector.cache_clear()  # like a new process
        assert torch.equal(run_attention(dtype=dtype)[0], first_output)
        assert len(launches) == 8
    assert get_kernel_selector().describe_kernels() == "Triton"
    assert not caplog.records


@pytest.mark.filterwarnings("ignore:invalid value")  # NumPy, in the interpreter
@pytest.mark.parametrize("gradient_scale", [0.0, torch.inf])
def test_zero_or_overflowing_gradients_give_no_verdict(gradient_scale):
    with expect_kernels("attention", mode="auto") as launches:
        run_attention(gradient_scale)
        launches.clear()
        run_attention()
        assert len(launches) == 3  # the backward pass is compared again
    assert get_kernel_selector().describe_kernels() == "Triton"


@pytest.mark.parametrize(
    ("function_name", "factor", "operator_name"),
    [
        ("deformable.compute_attention", 1.01, "deformable attention"),
        ("search.search_lines", 0, "neighbor search"),
        ("convolution.compute_convolution", torch.nan, "sparse convolution"),
        ("convolution.compute_weight_gradient", 1.01, "sparse convolution backward"),
    ],
)
def test_wrong_kernel_is_replaced_with_one_warning(function_name, factor, operator_name, monkeypatch, tmp_path):
    warnings = []
    monkeypatch.setattr("segwright.common.logging.log.warning", warnings.append)
    run_operator = run_attention if "attention" in operator_name else run_convolution
    monkeypatch.setenv("SEGWRIGHT_KERNELS", "torch")
    expected = run_operator()
    monkeypatch.setenv("SEGWRIGHT_KERNELS", "auto")
    with monkeypatch.context() as patch:
        scale_result(patch, function_name, factor)
        assert_close(run_operator(), expected)
    with expect_kernels(mode="auto"):
        assert_close(run_operator(), expected)
        assert len(warnings) == 1
        assert f"{operator_name} differs from PyTorch" in warnings[0]
        get_kernel_selector.cache_clear()
        run_operator()
    assert warnings == [warnings[0]] * 2
    assert get_kernel_selector().describe_kernels() == "PyTorch"

    shutil.rmtree(tmp_path / "cache")
    get_kernel_selector.cache_clear()
    run_operator()
    assert get_kernel_selector().describe_kernels() == "Triton"


def test_compiler_failure_falls_back_and_is_not_cached(monkeypatch):
    def fail_compilation(*_):
        raise RuntimeError("Failed to find C compiler")

    warnings = []
    monkeypatch.setattr("segwright.common.logging.log.warning", warnings.append)
    with expect_kernels(*SPARSE_KERNELS, mode="auto"):
        expected = run_convolution()
    with monkeypatch.context() as patch:
        patch.setattr("segwright.models.ops.kernels.indexing.build_block_index", fail_compilation)
        patch.setenv("SEGWRIGHT_KERNELS", "triton")
        with pytest.raises(RuntimeError, match="C compiler"):
            run_convolution()
        patch.setenv("SEGWRIGHT_KERNELS", "auto")
        assert_close(run_convolution(), expected)
    assert len(warnings) == 1
    assert "sparse convolution cannot run (RuntimeError: Failed to find C compiler)" in warnings[0]
    get_kernel_selector.cache_clear()
    with expect_kernels(*SPARSE_KERNELS, mode="auto"):
        run_convolution()


def test_unwritable_cache_does_not_disable_kernels(tmp_path):
    (tmp_path / "cache").touch()
    with expect_kernels("attention", mode="auto"):
        run_attention()
    assert get_kernel_selector().describe_kernels() == "Triton"


def test_deterministic_mode_avoids_atomic_sums():
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with expect_kernels("attention", mode="auto"):
            run_attention()
    finally:
        torch.use_deterministic_algorithms(False)
    expected = "Triton (deformable attention); PyTorch (deformable attention backward)"
    assert get_kernel_selector().describe_kernels() == expected


def test_default_is_triton_only_on_cuda(monkeypatch):
    with expect_kernels(*(["attention"] if DEVICE.type == "cuda" else []), mode=""):
        run_attention()
    monkeypatch.setenv("SEGWRIGHT_KERNELS", "tritn")
    with pytest.raises(UserError, match="choose auto, triton or torch"):
        run_attention()


@pytest.mark.slow
def test_failure_on_one_rank_reaches_ranks_that_run_later_or_never(tmp_path):
    script = ROOT / "tests/support/kernel_ranks.py"
    result = run_process(ForkedRanks(3), script, tmp_path)
    assert result.stderr.count("Using PyTorch instead of the Triton kernels: doubling cannot run") == 1
    assert [(tmp_path / f"{rank}.txt").read_text() for rank in range(3)] == ["PyTorch"] * 3
