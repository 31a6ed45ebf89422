"""Each model's static part compiles into one graph, which inputs of other sizes reuse."""

import copy

import pytest
import torch
from torch.testing import assert_close

from segwright import load_predictor
from segwright.models.bevcar.example_inputs import create_random_inputs
from segwright.models.bevcar.registry import create_model
from segwright.models.ops.optimize import optimize_for_device
from segwright.train.recipes.bevcar import RECIPES
from support.workloads import create_workload

EXHAUSTIVE = pytest.mark.exhaustive
BEVCAR_VARIANTS = [
    pytest.param({}, id="demo"),
    pytest.param({"encoder": "dinov2_small", "multi_scale": True}, id="dinov2", marks=EXHAUSTIVE),
    pytest.param({"architecture": "simple_lift_fuse"}, id="simple_lift_fuse", marks=EXHAUSTIVE),
    pytest.param({"architecture": "simple_bev", "radar": "grid"}, id="simple_bev", marks=EXHAUSTIVE),
]


@pytest.fixture(autouse=True)
def _reset_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def compile_and_record(model):
    """Return a compiled copy of `model`, and the list to which its graphs are appended."""
    graphs = []

    def record_graph(graph, _example_inputs):
        graphs.append(graph)
        return graph.forward

    compiled = copy.deepcopy(model)
    compiled.compile_static(backend=record_graph, fullgraph=True)
    return compiled, graphs


def compute_gradients(model, forward, compute_loss, batch):
    torch.manual_seed(0)
    compute_loss(forward(model.train(), batch), batch).backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad])


@pytest.mark.parametrize("overrides", BEVCAR_VARIANTS)
@torch.no_grad()
def test_bevcar_has_one_graph_for_all_rigs_and_radar_counts(overrides, monkeypatch):
    monkeypatch.setattr("segwright.models.bevcar.geometry.PAIR_BUCKET_SIZE", 256)  # for the demo's small grid
    torch.manual_seed(0)
    config = RECIPES["demo"].model.apply_overrides(overrides)
    model = optimize_for_device(create_model(config), torch.device("cpu")).eval()
    compiled, graphs = compile_and_record(model)
    pair_counts = set()
    for seed, (focal_scale, row_count) in enumerate([(1, 200), (0.2, 0), (4, 1), (1, 2500)]):
        inputs = create_random_inputs(config, 2, (224, 224) if config.is_dinov2 else (32, 64), seed)
        inputs["intrinsics"][..., 0, 0] *= focal_scale
        for name in inputs.keys() & {"voxel_features", "voxel_coords"}:
            inputs[name] = torch.cat([inputs[name]] * 10, 1)[:, :row_count].clone()
        assert_close(compiled(**inputs), model(**inputs), atol=1e-4, rtol=1e-4)
        if views := compiled.precompute_indices(**inputs)["geometry"].views:
            pair_counts.add(len(views.points))
    assert len(graphs) == 1
    assert not model.attends_to_images or len(pair_counts) > 1
    assert all(count % 256 == 0 for count in pair_counts)


@pytest.mark.slow
@torch.no_grad()
def test_esr_has_two_graphs_for_all_pass_lengths():
    model = create_workload("esr").model.eval()
    compiled, graphs = compile_and_record(model)
    state = None
    expected_state = None
    for window_count in (3, 12, 21, 5):
        windows = torch.poisson(torch.full((1, window_count, 2, 13, 20), 0.5))
        counts, state = compiled(windows, state, every_step=True, clipped=False)
        expected, expected_state = model(windows, expected_state, every_step=True, clipped=False)
        assert_close((counts, state), (expected, expected_state), atol=1e-5, rtol=1e-4)
    assert len(graphs) == 2


@pytest.mark.slow
@torch.no_grad()
def test_bmcnet_has_one_graph_for_all_pass_lengths():
    model = create_workload("bmcnet").model.eval()
    compiled, graphs = compile_and_record(model)
    state = None
    expected_state = None
    for window_count in (2, 5):
        windows = torch.poisson(torch.full((1, window_count, 2, 9, 14), 0.5))
        counts, state = compiled(windows, state, every_step=True)
        expected, expected_state = model(windows, expected_state, every_step=True)
        assert_close((counts, state), (expected, expected_state), atol=1e-5, rtol=1e-4)
    assert len(graphs) == 1


@pytest.mark.slow
@torch.no_grad()
def test_segmenter_has_one_graph_for_all_image_sizes():
    model = create_workload("imagenet_s").model.eval()
    compiled, graphs = compile_and_record(model)
    for size in [(70, 100), (131, 67), (160, 160), (64, 96)]:
        images = torch.randint(256, (1, 3, *size), dtype=torch.uint8)
        assert_close(compiled(images), model(images), atol=1e-5, rtol=1e-4)
    assert len(graphs) == 1


@pytest.mark.parametrize(
    "task_name", [*(pytest.param(name, marks=EXHAUSTIVE) for name in ("bevcar", "esr", "imagenet_s")), "smnet"]
)
def test_training_pass_is_one_graph_with_the_same_gradients(task_name):
    model, batch, forward, compute_loss = create_workload(task_name).to("cpu")
    compiled, graphs = compile_and_record(model)
    actual = compute_gradients(compiled, forward, compute_loss, batch)
    expected = compute_gradients(model, forward, compute_loss, batch)
    assert (actual - expected).norm() < 1e-2 * expected.norm()
    assert len(graphs) == 1


@EXHAUSTIVE
@torch.no_grad()
def test_inductor_gives_the_same_outputs():
    model, batch, forward, _ = create_workload("bevcar").to("cpu")
    expected = forward(model.eval(), batch)
    model.compile_static(fullgraph=True)
    assert_close(forward(model, batch), expected, atol=1e-3, rtol=0)


def test_a_copy_of_a_compiled_model_uses_its_own_weights(demo_artifacts):
    model = load_predictor(demo_artifacts.get_run_directory("imagenet_s"), compile=True).model
    model_copy = copy.deepcopy(model)
    torch.nn.init.zeros_(model_copy.head.weight)
    torch.nn.init.zeros_(model_copy.head.bias)
    assert model.is_compiled
    assert not model_copy(**model.create_example_inputs(0)).any()
