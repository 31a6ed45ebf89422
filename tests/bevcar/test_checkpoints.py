"""Loading checkpoints: upstream files without conversion, and any other file safely."""

import os
import pickle
import shutil
from collections import defaultdict

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from segwright.common.errors import UserError
from segwright.models import load
from segwright.train.recipes.bevcar import RECIPES
from support.recorded import generate_state_dict


@pytest.fixture(scope="module")
def upstream_state_dict():
    return generate_state_dict("variant_res50")


@pytest.fixture
def copied_weights_path(weights_path, tmp_path):
    return shutil.copyfile(weights_path, tmp_path / "weights.safetensors")


def update_header(path, **fields):
    with safe_open(path, "pt") as file:
        header = file.metadata()
    save_file({name: tensor.clone() for name, tensor in load_file(path).items()}, path, header | fields)


class PickledCall:
    """Unpickles as `function(*arguments)`."""

    def __init__(self, function, *arguments):
        self.function = function
        self.arguments = arguments

    def __reduce__(self):
        return self.function, self.arguments


@pytest.mark.parametrize("is_bound", [False, True], ids=["static method", "bound method"])
def test_checkpoint_with_a_legacy_scheduler_state_loads(upstream_state_dict, tmp_path, is_bound):
    optimizer = torch.optim.AdamW([torch.nn.Parameter(torch.zeros(2))])
    optimizer.state = defaultdict(dict, {optimizer.param_groups[0]["params"][0]: {"step": torch.ones(())}})
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, 100, cycle_momentum=False)
    vars(optimizer).pop("step")  # the scheduler's wrapper, which `__getstate__` omits anyway
    method = PickledCall(getattr, scheduler if is_bound else type(scheduler), "_annealing_linear")
    contents = {"model_state_dict": upstream_state_dict, "scheduler_state_dict": {"anneal_func": method}}
    torch.save(contents, tmp_path / "legacy.pth")
    assert load(tmp_path / "legacy.pth").config.task == "map"


@pytest.mark.parametrize("serializer", ["torch", "pickle"])
@pytest.mark.parametrize("function", [os.mkdir, exec])
def test_loading_never_runs_code(tmp_path, serializer, function):
    marker_path = tmp_path / "marker"
    path = tmp_path / "unsafe.pth"
    argument = str(marker_path) if function is os.mkdir else f"open({str(marker_path)!r}, 'w')"
    contents = {"model_state_dict": PickledCall(function, argument)}
    if serializer == "torch":
        torch.save(contents, path)
    else:
        path.write_bytes(pickle.dumps(contents, protocol=2))
    with pytest.raises(UserError, match=r"unsafe\.pth.*would run code"):
        load(path)
    assert not marker_path.exists()


@pytest.mark.parametrize(
    ("replacements", "message"),
    [
        ({"map_decoder.skip_conv2_1.bias": None}, r"Missing keys: decoder\.2\.skip\.bias"),
        ({"extra.weight": torch.zeros(1)}, r"Unexpected keys: extra\.weight"),
        ({"encoder.depth_layer.bias": torch.zeros(3)}, r"Shape mismatch for encoder\.merge\.6\.bias"),
    ],
)
def test_error_names_mismatched_keys(upstream_state_dict, tmp_path, replacements, message):
    state_dict = {key: tensor for key, tensor in (upstream_state_dict | replacements).items() if tensor is not None}
    torch.save({"model_state_dict": state_dict}, tmp_path / "a.pth")
    with pytest.raises(UserError, match=rf"a\.pth: the state dict does not match.*{message}"):
        load(tmp_path / "a.pth")


@pytest.mark.parametrize("retained_fraction", [0, 0.001, 0.5, 0.9999])
def test_error_names_a_truncated_file(copied_weights_path, tmp_path, retained_fraction):
    upstream_path = tmp_path / "upstream.pth"
    torch.save({"model_state_dict": load_file(copied_weights_path)}, upstream_path)
    for path in (copied_weights_path, upstream_path):
        path.write_bytes(path.read_bytes()[: int(retained_fraction * path.stat().st_size)])
        with pytest.raises(UserError, match=f"{path.name}: cannot be read"):
            load(path)


def test_each_unsupported_file_has_a_specific_error(copied_weights_path, tmp_path):
    torch.save({"state_dict": {"fc.weight": torch.zeros(1)}, "epoch": 3}, tmp_path / "other.pth")
    with pytest.raises(UserError, match="holds no weights of a known task"):
        load(tmp_path / "other.pth")
    with pytest.raises(UserError, match="Expected a run directory or a weights file"):
        load(tmp_path / "absent")
    with pytest.raises(UserError, match=r"has no best\.safetensors"):
        load(tmp_path)
    update_header(copied_weights_path, task="depth")
    with pytest.raises(UserError, match="holds weights of depth"):
        load(copied_weights_path)
    update_header(copied_weights_path, format_version="2")
    with pytest.raises(UserError, match=r"format version 2.*Upgrade"):
        load(copied_weights_path)


def test_load_applies_settings_and_returns_evaluation_mode(weights_path):
    model = load(str(weights_path), transposed_attention=True)
    assert not model.training
    assert model.config == RECIPES["demo"].model.apply_overrides({"transposed_attention": True})
    with pytest.raises(UserError, match="Did you mean transposed_attention"):
        load(weights_path, transpose_attention=True)


def test_weights_file_has_default_permissions(weights_path):
    reference_path = weights_path.with_name("reference")
    reference_path.touch()
    assert weights_path.stat().st_mode == reference_path.stat().st_mode
