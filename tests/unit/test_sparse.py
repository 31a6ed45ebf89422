"""Sparse convolution, compared with the recorded layers and with dense convolution."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from segwright.models.ops.sparse import SparseConv, SparseTensor, cpu, cross, cube, hybrid, search
from segwright.models.ops.sparse.search import compute_bounds, find_neighbors, find_unique_rows
from support.clouds import RECORDING_DIRECTORY
from support.operators import KERNEL_SHAPES, LAYERS, check_recorded_layer
from support.recorded import read_json


def test_offset_order_matches_recording():
    kernel_shapes = {
        "cube_k3": cube(3, 3, 3),
        "cube_k5": cube(5, 5, 5),
        "cube_k2": cube(2, 2, 2),
        "cube4d_k3": cube(3, 3, 3, 3),
        "legacy_even_k2": KERNEL_SHAPES["legacy_even"](2, 2, 2),
        "hybrid_3d": hybrid(3),
        "hybrid_4d": hybrid(4),
        "cross_3d_k3": cross(3, 3, 3),
        "cross_3d_k5": cross(5, 5, 5),
        "cross_6d": cross(*[3] * 6),
        "cross_7d": cross(*[3] * 7),
    }
    actual = {name: list(map(list, offsets)) for name, offsets in kernel_shapes.items()}
    assert actual == read_json(RECORDING_DIRECTORY / "offsets.json.gz")


@pytest.mark.parametrize("max_im2col_channels", [0, 8], ids=["gather", "im2col"])
@pytest.mark.parametrize("name", LAYERS)
def test_layer_matches_recording(name, max_im2col_channels, monkeypatch):
    monkeypatch.setattr(cpu, "MAX_IM2COL_CHANNELS", max_im2col_channels)
    monkeypatch.setattr(cpu, "TILE_ROWS", 100)
    check_recorded_layer(name, "cpu")


@given(
    seed=st.integers(0, 2**31),
    dimension_count=st.integers(1, 3),
    kernel_size=st.integers(1, 4),
    stride=st.integers(1, 3),
    dilation=st.integers(1, 2),
    in_channels=st.integers(1, 12),
)
def test_layer_matches_dense_convolution(seed, dimension_count, kernel_size, stride, dilation, in_channels):
    torch.manual_seed(seed)
    occupied = torch.rand(2, *[6] * dimension_count) < torch.rand(())
    coords = occupied.nonzero()[torch.randperm(int(occupied.sum()))]
    features = torch.randn(len(coords), in_channels, dtype=torch.float64, requires_grad=seed % 2 == 1)
    kernel_sizes = [kernel_size] * dimension_count
    layer = SparseConv(in_channels, 3, cube(*kernel_sizes, last_axis_fastest=True), stride, dilation).double()
    shift = torch.tensor([0] + [-6] * dimension_count)  # negative coordinates, on the same coarse grid
    y = layer(SparseTensor.from_rows(coords + shift, features)[0])

    dense_input = features.new_zeros(*occupied.shape, in_channels).index_put(tuple(coords.T), features).movedim(-1, 1)
    weight = layer.kernel.view(*kernel_sizes, in_channels, 3).movedim((-1, -2), (0, 1))
    leading_padding = dilation * (kernel_size // 2 if kernel_size % 2 else 0)
    padded = F.pad(dense_input, (leading_padding, dilation * kernel_size) * dimension_count)
    dense_output = getattr(F, f"conv{dimension_count}d")(padded, weight, stride=stride, dilation=dilation)
    column_strides = torch.tensor([1] + [stride] * dimension_count)
    cells = (y.coords - shift) // column_strides
    assert cells.tolist() == (coords // column_strides).unique(dim=0).tolist()
    expected = dense_output.movedim(1, -1)[tuple(cells.T)]
    assert_close(y.features, expected)
    leaves = [tensor for tensor in (layer.kernel, features) if tensor.requires_grad]
    grad_output = torch.randn_like(y.features)
    assert_close(
        torch.autograd.grad(y.features, leaves, grad_output), torch.autograd.grad(expected, leaves, grad_output)
    )


@given(seed=st.integers(0, 2**31), dimension_count=st.integers(1, 7))
def test_keys_of_distant_points_do_not_collide(seed, dimension_count):
    torch.manual_seed(seed)
    anchors = torch.tensor([-(2**31) + 2, 0, 2**16, 2**21, 2**31 - 3])[torch.randint(5, (6, 1 + dimension_count))]
    jitter = F.pad(torch.randint(-1, 2, (120, dimension_count)), (1, 0))
    coords = anchors.repeat(20, 1) + jitter.where(torch.rand(120, 1) < 0.8, 0)
    bounds = compute_bounds(coords)
    first_rows, voxel_indices = find_unique_rows(coords, bounds)
    cells = coords[first_rows]
    assert cells.tolist() == sorted(map(list, set(map(tuple, coords.tolist()))))
    assert torch.equal(cells[voxel_indices], coords)

    offsets = hybrid(dimension_count)
    index_by_cell = {tuple(cell): index for index, cell in enumerate(cells.tolist())}
    expected = []
    for offset in offsets:
        neighbor_cells = cells + torch.tensor([0, *offset])
        expected.append([index_by_cell.get(tuple(cell), -1) for cell in neighbor_cells.tolist()])
    assert find_neighbors(cells, cells, offsets, bounds).tolist() == expected


@pytest.mark.parametrize("max_grid_cells", [0, search.MAX_GRID_CELLS], ids=["sorted_keys", "dense_grid"])
def test_neighbors_are_exact_with_each_search_and_from_a_larger_kernel(max_grid_cells, monkeypatch):
    monkeypatch.setattr(search, "MAX_GRID_CELLS", max_grid_cells)
    torch.manual_seed(0)
    coords = (torch.rand(2, 5, 6, 7) < 0.6).nonzero() - torch.tensor([0, 3, 3, 3])
    voxels = SparseTensor.from_rows(coords, coords)[0].voxels
    for offsets in (cube(5, 5, 5), hybrid(3)):
        targets = coords + F.pad(torch.tensor(offsets), (1, 0))[:, None]
        exists, rows = (targets[:, :, None] == coords).all(3).max(2)
        assert torch.equal(voxels.get_submanifold_map(offsets).neighbors.table, rows.where(exists, -1).int())


def test_first_row_of_duplicate_coordinates_is_kept():
    coords = torch.tensor([[0, 5], [0, -1], [0, 5]])
    x, voxel_indices = SparseTensor.from_rows(coords, torch.tensor([[1.0], [2], [3]]))
    assert x.features[voxel_indices].flatten().tolist() == [1, 2, 1]


def test_backward_pass_saves_only_input_and_kernel():
    x, _ = SparseTensor.from_rows(torch.ones(1, 8, 8, 8).nonzero(), torch.randn(512, 16, requires_grad=True))
    layer = SparseConv(16, 16, cube(3, 3, 3))
    saved_sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved_sizes.append(tensor.numel()), lambda _: None):
        layer(x)
    assert saved_sizes == [x.features.numel(), layer.kernel.numel()]
