"""The Triton kernels against the recordings and the PyTorch implementations, on a GPU or in Triton's interpreter."""

import json
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from segwright.models.ops.deformable import multi_scale_deformable_attention
from segwright.models.ops.sparse import SparseConv, SparseConvTranspose, SparseTensor, cross, cube, hybrid
from segwright.models.ops.sparse.convolution import apply_kernel_map
from segwright.models.ops.sparse.kernel_map import KernelMap
from segwright.models.ops.sparse.search import compute_bounds, find_neighbors, find_unique_rows
from support.commands import ROOT, run_process
from support.kernels import expect_kernels, get_kernels
from support.operators import LAYERS, check_recorded_attention, check_recorded_layer

# Relative to the largest value. Sums are float32, so the error is one rounding to the output dtype.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}
CONVOLUTION_KERNELS = ("sort_key", "block_index", "pair_count", "pair_index", "convolution", "weight_gradient")

requires_large_gpu = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_properties(0).total_memory < 70e9,
    reason="needs a GPU with 80 GB",
)


@pytest.fixture
def device():
    pytest.importorskip("triton")
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def assert_within_tolerance(actual_tensors, expected_tensors, dtype):
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        scale = float(expected.detach().abs().max()) if expected.numel() else 0
        assert_close(actual.cpu().float(), expected, atol=TOLERANCES[dtype] * scale, rtol=0)


def test_attention_matches_recording(device):
    with expect_kernels("attention"):
        check_recorded_attention(device)


def create_attention_inputs(query_count, head_count, head_channels, shapes, point_count, dtype):
    torch.manual_seed(query_count)
    values = torch.randn(3, sum(height * width for height, width in shapes), head_count, head_channels)
    offsets = 2 * torch.randn(query_count, head_count, len(shapes), point_count, 2)
    reference = torch.rand(query_count, 1, point_count, 2)
    reference[::7] *= 1e6  # like a point behind a camera
    leaves = [tensor.to(dtype) for tensor in (values, offsets, torch.rand(offsets.shape[:-1]))]
    sources = torch.randint(3, (query_count,))
    return leaves, sources, reference, torch.randn(query_count, head_count * head_channels).to(dtype)


def run_attention(leaves, shapes, sources, reference, grad_output, device, dtype):
    """Return the output and the gradients of values, offsets and weights."""
    values, offsets, weights = inputs = [tensor.to(device, dtype).requires_grad_() for tensor in leaves]
    output = multi_scale_deformable_attention(
        values, shapes, sources.to(device), reference.to(device), offsets, weights
    )
    assert output.dtype == dtype
    return output, *torch.autograd.grad(output, inputs, grad_output.to(device, dtype))


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(
    ("query_count", "head_count", "head_channels", "shapes", "point_count"),
    [(35, 3, 5, [(7, 3), (1, 1)], 3), (9, 1, 130, [(4, 5)], 1), (1, 2, 1, [(2, 9)], 2), (0, 2, 4, [(2, 2)], 2)],
)
def test_attention_matches_pytorch(device, dtype, query_count, head_count, head_channels, shapes, point_count):
    leaves, *others = create_attention_inputs(query_count, head_count, head_channels, shapes, point_count, dtype)
    with expect_kernels(*(["attention"] if query_count else [])):
        actual = run_attention(leaves, shapes, *others, device, dtype)
    assert_within_tolerance(actual, run_attention(leaves, shapes, *others, "cpu", torch.float32), dtype)


def test_attention_with_reference_per_level_and_no_offsets(device):
    shapes = [(3, 4)] * 2
    (values, _, weights), sources, _, grad_output = create_attention_inputs(21, 1, 6, shapes, 1, torch.float32)
    reference = torch.rand(2, 1, 2, 21).movedim(-1, 0)
    reference[3, 1, 0, 0] = torch.nan

    def run_lifting(device):
        leaf = values.to(device).requires_grad_()
        output = multi_scale_deformable_attention(
            leaf, shapes, sources.to(device), reference.to(device), None, weights.to(device)
        )
        return output.cpu(), torch.autograd.grad(output, leaf, grad_output.to(device))[0].cpu()

    with expect_kernels("attention"):
        actual = run_lifting(device)
    assert actual[0].isnan().any(1).nonzero().tolist() == [[3]]
    assert_close(actual, run_lifting("cpu"), equal_nan=True)


@pytest.mark.parametrize("name", [name for name, case in LAYERS.items() if max(case["kernel_size"]) > 1])
def test_sparse_layer_matches_recording(device, name, monkeypatch):
    from segwright.models.ops.kernels import convolution, indexing, search

    if device.type == "cpu":  # the interpreter's time is proportional to the number of blocks
        monkeypatch.setattr(indexing, "BLOCK_ROWS", 1024)
        monkeypatch.setattr(convolution, "PAIR_BLOCK", 1024)
        monkeypatch.setattr(search, "BLOCK_SIZE", 1024)
    case = LAYERS[name]
    needs_search = case["kernel_size"] != case["stride"] or case["dilation"] != 1
    with expect_kernels(*CONVOLUTION_KERNELS, *(["search"] if needs_search else [])):
        check_recorded_layer(name, device)


def run_sparse_layer(layer, coords, device, dtype):
    """Return the output and the gradients of features and kernel, for seeded inputs that are exact in bfloat16."""
    voxels = SparseTensor.from_rows(coords.to(device), coords.to(device))[0].voxels
    if isinstance(layer, SparseConvTranspose):
        voxels = voxels.downsample(layer.stride)
    torch.manual_seed(0)
    features = torch.randn(len(voxels.cells), layer.kernel.shape[1]).bfloat16().float().to(device).requires_grad_()
    with torch.autocast(torch.device(device).type, dtype, enabled=dtype != torch.float32):
        output = layer.to(device)(SparseTensor(features, voxels)).features
    assert output.dtype == dtype
    grad_output = torch.randn(output.shape).bfloat16().to(output)
    return output, *torch.autograd.grad(output, (features, layer.kernel), grad_output)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(
    ("voxel_count", "in_channels", "out_channels"), [(139, 3, 17), (5, 67, 131), (1, 1, 1), (0, 9, 4)]
)
def test_sparse_layers_match_pytorch(device, dtype, voxel_count, in_channels, out_channels, monkeypatch):
    monkeypatch.setattr("segwright.models.ops.kernels.convolution.MIN_SPLIT_ROWS", 64)
    monkeypatch.setattr("segwright.models.ops.kernels.indexing.SCAN_ROWS", 128)
    torch.manual_seed(voxel_count)
    flat_indices = torch.rand(2, 9, 9).flatten().topk(voxel_count).indices
    coords = torch.stack(torch.unravel_index(flat_indices, (2, 9, 9)), 1) - torch.tensor([0, 4, 4])
    for layer_class, offsets, stride in [
        (SparseConv, cross(3, 3), 1),
        (SparseConv, cube(2, 1), 1),
        (SparseConv, cube(2, 2), 2),
        (SparseConvTranspose, cube(2, 2), 2),
    ]:
        layer = layer_class(in_channels, out_channels, offsets, stride).to(dtype).float()
        kernel_names = ["search", *CONVOLUTION_KERNELS] if stride == 1 else CONVOLUTION_KERNELS
        with expect_kernels(*(kernel_names if voxel_count else [])):
            actual = run_sparse_layer(layer, coords, device, dtype)
        assert_within_tolerance(actual, run_sparse_layer(layer, coords, "cpu", torch.float32), dtype)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="too slow for the interpreter")
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(("in_channels", "out_channels"), [(32, 64), (128, 96), (384, 256)])
def test_large_sparse_layer_is_accurate_and_reproducible(device, dtype, in_channels, out_channels):
    torch.manual_seed(0)
    coords = (torch.rand(2, 70, 70, 70) < (0.1 if in_channels < 256 else 0.01)).nonzero()
    layer = SparseConv(in_channels, out_channels, cube(3, 3, 3)).to(dtype).float()
    with expect_kernels("search", *CONVOLUTION_KERNELS):
        actual = run_sparse_layer(layer, coords, device, dtype)
        assert_close(run_sparse_layer(layer, coords, device, dtype), actual, rtol=0, atol=0)
    assert_within_tolerance(actual, run_sparse_layer(layer, coords, "cpu", torch.float32), dtype)


@pytest.mark.parametrize(
    ("dimension_count", "anchors", "kernel_names"),
    [
        (1, [-(2**25), 0, 2**16, 2**25], ["search"]),
        (3, [-4000, -3998, 0, 4000], ["search"]),
        (7, [-9, -7, 0, 9], ["search"]),
        (4, [-(2**31), 0, 2**16, 2**31 - 2], []),  # too wide for one key, so PyTorch searches
    ],
)
def test_neighbor_search_matches_pytorch(device, dimension_count, anchors, kernel_names):
    torch.manual_seed(dimension_count)
    coords = torch.tensor(anchors)[torch.randint(4, (6, 1 + dimension_count))].repeat(30, 1)
    coords += F.pad(torch.rand(180, dimension_count) < 0.3, (1, 0))
    bounds = compute_bounds(coords)
    cells = coords[find_unique_rows(coords, bounds)[0]]
    for row_count in (1, 2, 8, len(cells)):
        offsets = cross(*[3] * dimension_count) if row_count < 9 else hybrid(dimension_count)
        with expect_kernels(*kernel_names):
            actual = find_neighbors(cells[:row_count].to(device), cells.to(device), offsets, bounds)
        assert torch.equal(actual.cpu(), find_neighbors(cells[:row_count], cells, offsets, bounds))


@requires_large_gpu
def test_addresses_beyond_int32(device):
    """The cases share one test so that their allocations never coexist."""
    check_attention_beyond_int32(device)
    check_sparse_features_beyond_int32(device)
    check_neighbor_table_beyond_int32(device)
    torch.cuda.empty_cache()


def check_attention_beyond_int32(device):
    shapes = [(16, 16)]
    leaves, sources, reference, grad_output = create_attention_inputs(50, 2, 16, shapes, 2, torch.bfloat16)
    expected = run_attention(leaves, shapes, sources, reference, grad_output, "cpu", torch.float32)
    first_image = 2**31 // leaves[0][0].numel()
    leaves[0] = F.pad(leaves[0].to(device), (0, 0, 0, 0, 0, 0, first_image, 0))
    with expect_kernels("attention"):
        output, grad_values, *others = run_attention(
            leaves, shapes, sources + first_image, reference, grad_output, device, torch.bfloat16
        )
    assert_within_tolerance([output, grad_values[first_image:], *others], expected, torch.bfloat16)


def check_sparse_features_beyond_int32(device):
    """Each output row reads the preceding row through an identity matrix."""
    row_count = 2**31 // 128 + 1000
    table = torch.arange(-1, row_count - 1, dtype=torch.int32, device=device)[None]
    features = torch.randn(row_count, 128, dtype=torch.bfloat16, device=device, requires_grad=True)
    weight = torch.eye(128, dtype=torch.bfloat16, device=device)[None].requires_grad_()
    grad_output = torch.zeros_like(features)
    grad_output[-128:] = weight.detach()[0]
    with expect_kernels(*CONVOLUTION_KERNELS):
        output = apply_kernel_map(features, weight, KernelMap.from_table(table, row_count))
        grad_features, grad_weight = torch.autograd.grad(output, (features, weight), grad_output)
    assert torch.equal(output[1:], features[:-1])
    assert torch.equal(grad_features[:-1], grad_output[1:])
    assert torch.equal(grad_weight[0], features[-129:-1].T)


def check_neighbor_table_beyond_int32(device):
    """On a filled line, a kernel of ones sums a sliding window."""
    row_count = 2**31 // 124
    coords = F.pad(torch.arange(row_count, device=device)[:, None], (1, 0))
    features = torch.randint(2, (row_count, 1), device=device).float()
    layer = SparseConv(1, 1, cube(125)).to(device)
    torch.nn.init.ones_(layer.kernel)
    with expect_kernels("search", *CONVOLUTION_KERNELS):
        output = layer(SparseTensor.from_rows(coords, features)[0]).features
        output[-1000:].sum().backward()
    windows = F.pad(features[:, 0], (62, 62)).unfold(0, 125, 1)
    assert torch.equal(output[:, 0], windows.sum(1))
    assert torch.equal(layer.kernel.grad.flatten(), windows[-1000:].sum(0))


def test_operators_compile_without_graph_breaks(device):
    (values, offsets, weights), sources, reference, _ = create_attention_inputs(4, 1, 2, [(3, 3)], 1, torch.float32)
    leaves = [tensor.to(device).requires_grad_() for tensor in (values, offsets, weights, torch.randn(1, 2, 3))]
    sources = sources.to(device)
    reference = reference.to(device)
    kernel_map = KernelMap.from_table(torch.tensor([[1, 0, 3, -1]], dtype=torch.int32, device=device), 4)

    def compute_loss(values, offsets, weights, kernel):
        features = multi_scale_deformable_attention(values, [(3, 3)], sources, reference, offsets, weights)
        return apply_kernel_map(features, kernel, kernel_map).square().sum()

    with expect_kernels("attention", *CONVOLUTION_KERNELS):
        backend = "inductor" if device.type == "cuda" else "aot_eager"
        compiled = torch.compile(compute_loss, backend=backend, fullgraph=True)
        assert_close(torch.autograd.grad(compiled(*leaves), leaves), torch.autograd.grad(compute_loss(*leaves), leaves))


@pytest.mark.skipif(sys.platform != "linux", reason="needs memory that is only allocated when it is written")
def test_interpreter_addresses_beyond_int32(tmp_path, monkeypatch):
    """The tensors are sparse files, of which the kernels touch only the end."""
    if torch.cuda.is_available():
        pytest.skip("test_addresses_beyond_int32 runs on the GPU")
    from triton.runtime.interpreter import GridExecutor

    from segwright.models.ops.kernels import convolution, deformable, indexing

    monkeypatch.setattr(GridExecutor, "_restore_args_dev", lambda *_: None)  # it would copy each tensor onto itself
    row_count = 2**31 // 16 + 4
    features, grad_values = (
        torch.from_file(str(tmp_path / name), shared=True, size=16 * row_count).view(-1, 16) for name in "ab"
    )
    last_rows = features[-4:].normal_()
    table = torch.arange(row_count - 4, row_count, dtype=torch.int32)[None]
    identity = torch.eye(16)
    with expect_kernels(*CONVOLUTION_KERNELS):
        output = convolution.compute_convolution(features, identity[None], indexing.build_block_index(table))
        grad_weight = convolution.compute_weight_gradient(features, identity[:4], indexing.build_pair_index(table))
    assert torch.equal(output, last_rows)
    assert torch.equal(grad_weight[0, :, :4], last_rows.T)

    sources = torch.tensor([row_count // 4 - 1])  # the last image of 2 × 2 pixels, sampled at its center
    inputs = deformable.AttentionInputs(
        features.view(-1, 4, 1, 16), [2, 2], sources, torch.full((1, 1, 1, 2), 0.5), None, torch.ones(1, 1, 1, 1)
    )
    monkeypatch.setattr(torch.Tensor, "zero_", lambda tensor: tensor)  # it is zero, and writing it takes 8 GB
    with expect_kernels("attention"):
        assert_close(deformable.compute_attention(inputs)[0], last_rows.mean(0))
        deformable.compute_attention_gradients(inputs, identity[:1], grad_values, torch.empty(0), torch.empty(0))
    assert torch.equal(grad_values[-4:], identity[:1].expand(4, -1) / 4)


@pytest.mark.slow
def test_every_kernel_compiles_for_ampere_and_hopper(device, tmp_path):
    script = ROOT / "tests/support/compile_kernels.py"
    reports = json.loads(run_process(sys.executable, script, TRITON_INTERPRET=None, TRITON_CACHE_DIR=tmp_path).stdout)
    assert {(report["name"], report["architecture"]) for report in reports} == {
        (name, architecture) for name in get_kernels() for architecture in (80, 90)
    }
    for report in reports:
        is_product = report["name"] in ("convolution", "weight_gradient")
        assert report["shared_bytes"] <= 99 * 1024, report  # the lowest limit per block in these GPU families
        assert report["uses_tensor_cores"] == is_product, report
        assert report["uses_async_copies"] or not is_product, report
