"""Each optimized operator and layer, compared with the plain PyTorch that it replaces."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from timm.layers import BatchNormAct2d
from torch import nn
from torch.testing import assert_close

from segwright.models.ops import cpu, deformable
from segwright.models.ops.deformable import multi_scale_deformable_attention
from segwright.models.ops.gpu import GpuLinear
from segwright.models.ops.norms import ChannelsLastInstanceNorm2d
from segwright.models.ops.optimize import optimize_for_device
from segwright.models.spec import TaskModel
from support.operators import check_recorded_attention

CPU = torch.device("cpu")
SIZES = st.integers(1, 4)


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


def test_attention_matches_recording():
    check_recorded_attention("cpu")


def compute_attention_with_grid_sample(values, shapes, sources, reference, offsets, weights):
    output = 0
    level_values = values.split([height * width for height, width in shapes], 1)
    for level, (height, width) in enumerate(shapes):
        maps = level_values[level][sources].permute(0, 2, 3, 1).unflatten(3, (height, width)).flatten(0, 1)
        positions = reference[:, None, 0] + offsets[:, :, level] / torch.tensor([width, height])
        samples = F.grid_sample(maps, 2 * positions.flatten(0, 1)[:, None] - 1, align_corners=False)[:, :, 0]
        output = output + (samples.unflatten(0, weights.shape[:2]) * weights[:, :, level, None]).sum(-1)
    return output.flatten(1)


@pytest.mark.parametrize("batches_heads", [False, True], ids=["cpu_chunks", "gpu_chunks"])
@given(
    shapes=st.lists(st.tuples(SIZES, SIZES), min_size=1, max_size=3),
    head_count=SIZES,
    point_count=SIZES,
    query_count=st.integers(0, 30),
)
def test_attention_matches_grid_sample(batches_heads, shapes, head_count, point_count, query_count):
    torch.manual_seed(query_count)
    values = torch.randn(3, sum(height * width for height, width in shapes), head_count, 5, requires_grad=True)
    offsets = (2 * torch.randn(query_count, head_count, len(shapes), point_count, 2)).requires_grad_()
    weights = torch.rand(offsets.shape[:-1], requires_grad=True)
    reference = torch.rand(query_count, 1, point_count, 2)
    reference[::7] *= 1e6  # like a point behind a camera
    arguments = values, shapes, torch.randint(3, (query_count,)), reference, offsets, weights
    leaves = values, offsets, weights
    expected = compute_attention_with_grid_sample(*arguments)
    grad_output = torch.randn_like(expected)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deformable, "CPU_CHUNK_SIZE", 40)
        if batches_heads:
            patch.setattr(deformable, "_split_heads", lambda _: [slice(0, head_count)])
        actual = multi_scale_deformable_attention(*arguments)
        actual_gradients = torch.autograd.grad(actual, leaves, grad_output)
    assert_close(actual, expected, atol=1e-4, rtol=0)
    assert_close(actual_gradients, torch.autograd.grad(expected, leaves, grad_output), atol=1e-4, rtol=0)


def test_attention_propagates_nan_offsets():
    offsets = torch.tensor([torch.nan, 0.0]).view(2, 1, 1, 1, 1).repeat(1, 1, 1, 1, 2).requires_grad_()
    reference = torch.full((2, 1, 1, 2), 0.5)
    weights = torch.ones(2, 1, 1, 1)
    output = multi_scale_deformable_attention(
        torch.ones(1, 4, 1, 1), [(2, 2)], torch.zeros(2).long(), reference, offsets, weights
    )
    output.sum().backward()
    assert_close(output, torch.tensor([[torch.nan], [1]]), equal_nan=True)


class SequentialModel(TaskModel):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x):
        return self.layers(x)


def create_model_pair(*layers):
    """Return a model of `layers` with random batch-norm state, and a copy that is optimized for the CPU."""
    model = SequentialModel(*layers)
    for norm in layers:
        if isinstance(norm, nn.BatchNorm2d):
            for tensor in norm.state_dict().values():
                if tensor.is_floating_point():
                    tensor.uniform_(0.5, 1.5)
    return model, optimize_for_device(deepcopy(model), CPU)


def compute_output_and_gradients(model, x):
    x = x.clone().requires_grad_()
    output = model(x)
    grad_output = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    leaves = [x, *(parameter for parameter in model.parameters() if parameter.requires_grad)]
    return output, torch.autograd.grad(output, leaves, grad_output)


def assert_equivalent(optimized, plain, x):
    """Compare outputs with and without autograd, gradients, and the state dicts after these passes."""
    with torch.no_grad():
        assert_close(optimized(x), plain(x), atol=1e-5, rtol=1e-5)
    actual = compute_output_and_gradients(optimized, x)
    assert_close(actual, compute_output_and_gradients(plain, x), atol=1e-3, rtol=1e-5)
    assert list(optimized.state_dict()) == list(plain.state_dict())
    assert_close(optimized.state_dict(), plain.state_dict(), atol=0, rtol=0)


def count_batch_norm_calls(model, x):
    """Count the calls of the second layer. A folded batch norm is not called."""
    calls = []
    with model.layers[1].register_forward_hook(lambda *_: calls.append(None)):
        model(x)
    return len(calls)


@pytest.mark.parametrize("has_avx512", [False, True], ids=["avx2", "avx512"])
@pytest.mark.parametrize(
    ("create_layer", "expected_class", "input_shape"),
    [
        (lambda: nn.Linear(70, 33), cpu.CpuLinear, (2, 301, 70)),
        (lambda: nn.Linear(70, 33).requires_grad_(False), cpu.CpuLinear, (2, 301, 70)),
        (lambda: nn.Conv2d(3, 5, 1), cpu.CpuConv2d, (2, 3, 4, cpu.MIN_WIDE_MAP_WIDTH)),
        (lambda: nn.Conv2d(3, 5, 1, stride=2), cpu.CpuConv2d, (2, 3, 4, cpu.MIN_WIDE_MAP_WIDTH)),
        (lambda: nn.Conv2d(3, 5, 3, padding=1), cpu.CpuConv2d, (2, 3, 4, cpu.MIN_WIDE_MAP_WIDTH)),
        (lambda: nn.Conv3d(3, 5, 3, padding=1), cpu.CpuConv3d, (2, 3, 2, 7, 6)),
        (lambda: nn.Conv3d(3, 5, 3, padding=(0, 1, 1)), cpu.CpuConv3d, (2, 3, 5, 7, 6)),
        (lambda: nn.InstanceNorm2d(3), ChannelsLastInstanceNorm2d, (1, 3, 7, 6)),
        (lambda: nn.InstanceNorm2d(3, eps=0.1), ChannelsLastInstanceNorm2d, (2, 3, 7, 6)),
    ],
)
def test_cpu_layer_matches_base_class(create_layer, expected_class, input_shape, has_avx512, monkeypatch):
    monkeypatch.setattr(cpu, "HAS_AVX512", has_avx512)
    plain, optimized = create_model_pair(create_layer())
    assert type(optimized.layers[0]) is expected_class
    assert_equivalent(optimized, plain, torch.randn(input_shape))


def test_unsupported_layers_keep_their_class():
    plain, optimized = create_model_pair(
        nn.Conv2d(4, 4, 3),
        nn.Conv2d(4, 4, 3, padding=1, groups=2),
        nn.Conv2d(4, 4, 3, padding=1, dilation=2),
        nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"),
        nn.Conv2d(4, 4, 3, padding=1, stride=(1, 2)),
        nn.Conv2d(4, 4, (1, 3), padding=1),
        nn.Conv3d(4, 4, 3, padding=1, stride=2),
        nn.InstanceNorm2d(4, affine=True),
        nn.InstanceNorm2d(4, track_running_stats=True),
        nn.LazyLinear(4),
    )
    assert list(map(type, optimized.layers)) == list(map(type, plain.layers))


def test_layers_follow_the_device_and_are_limited_to_optimized_modules():
    model = SequentialModel(nn.Linear(4, 4), nn.Linear(4, 4))
    model.get_optimized_modules = lambda: [model.layers[1]]
    assert list(map(type, optimize_for_device(model, torch.device("cuda")).layers)) == [nn.Linear, GpuLinear]
    assert list(map(type, optimize_for_device(model, CPU).layers)) == [nn.Linear, cpu.CpuLinear]


def test_batch_norm_is_folded_only_in_evaluation_mode():
    conv = nn.Conv2d(4, 6, 3, stride=2, padding=2, dilation=2, groups=2, bias=False)
    plain, optimized = create_model_pair(conv, nn.BatchNorm2d(6, eps=0.1), nn.ReLU())
    x = torch.randn(2, 4, 7, 6)
    for is_training in (False, True, False):  # the last pass must use the statistics that training updated
        assert_equivalent(optimized.train(is_training), plain.train(is_training), x)
    assert count_batch_norm_calls(optimized.eval(), x) == 0
    assert count_batch_norm_calls(optimized.train(), x) == 1


@pytest.mark.parametrize(
    "create_layers",
    [
        lambda: (nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)),
        lambda: (nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect", bias=False), nn.BatchNorm2d(4)),
        lambda: (nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4, affine=False)),
        lambda: (nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4, track_running_stats=False)),
        lambda: (nn.Conv2d(4, 4, 1, bias=False), BatchNormAct2d(4)),
    ],
    ids=["bias", "reflect_padding", "no_affine", "no_running_stats", "norm_subclass"],
)
def test_unsupported_pair_is_not_folded(create_layers):
    plain, optimized = create_model_pair(*create_layers(), nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4))
    x = torch.randn(2, 4, 7, 6)
    assert_equivalent(optimized.eval(), plain.eval(), x)
    assert count_batch_norm_calls(optimized, x) == 1


def test_folding_uses_the_norm_of_a_later_sync_batch_norm_conversion():
    plain, optimized = create_model_pair(nn.Conv2d(4, 6, 3, padding=1, bias=False), nn.BatchNorm2d(6))
    optimized = nn.SyncBatchNorm.convert_sync_batchnorm(optimized)
    assert type(optimized.layers[1]) is nn.SyncBatchNorm
    x = torch.randn(2, 4, 7, 6)
    for is_training in (True, False):
        assert_equivalent(optimized.train(is_training), plain.train(is_training), x)
    assert count_batch_norm_calls(optimized.eval(), x) == 0
    assert count_batch_norm_calls(optimized.train(), x) == 1
