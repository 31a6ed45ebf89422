"""The recipe `finetune`, with initial weights, frozen modules and class weights."""

import json
import shutil
import sys

import pytest
import torch
import torch.nn.functional as F
import yaml

from segwright.common.checkpoint import write_checkpoint
from segwright.models import read_checkpoint
from segwright.models.bevcar.losses import compute_unweighted_losses
from segwright.models.esr.losses import compute_step_losses
from segwright.models.losses import compute_cross_entropy
from support.commands import assert_same_run, invoke_cli, read_metrics, run_expecting_error, run_process
from support.tasks import TASK_CASES

TWO_STEP_SETTINGS = [
    "train.steps=2",
    "train.batch_size=2",
    "train.micro_batch=2",
    "train.workers=0",
    "train.log_every=1",
]
SMALL_INPUT_SETTINGS = {
    "esr": ["data.most_windows=8"],
    "imagenet_s": ["data.crop_size=64"],
    "smnet": ["data.crop=24", "data.samples=2"],
}
FREEZE_PATTERNS = {
    "bevcar": "encoder",
    "esr": "feat_extract",
    "imagenet_s": "backbone",
    "minkowski": "block*",
    "smnet": "decoder.layer",
}
# The state-dict keys that have one slice for each class, and the axis of those slices
CLASSIFIER_AXES = {
    "bevcar": {"head.6.weight": 0, "head.6.bias": 0},
    "esr": {"tail.conv2d.weight": 0},
    "imagenet_s": {"head.weight": 0, "head.bias": 0},
    "minkowski": {"final.kernel": -1, "final.bias": -1},
    "smnet": {"decoder.obj_layer.3.weight": 0, "decoder.obj_layer.3.bias": 0},
}


def test_changed_classes_remap_the_head_and_frozen_modules_are_unchanged(task, trained_run_directory, tmp_path):
    """The initial checkpoint has the classes of the data in reverse order, with one of them renamed."""
    name, root = task
    initial = read_checkpoint(trained_run_directory)
    class_names = initial.metadata.class_names
    if name != "esr":
        initial = initial.replace_metadata(class_names=("other", *reversed(class_names[:-1])))
    write_checkpoint(initial, tmp_path / "initial.safetensors")
    settings = [
        *TWO_STEP_SETTINGS,
        *SMALL_INPUT_SETTINGS.get(name, ()),
        f"train.init={tmp_path / 'initial.safetensors'}",
        f"train.freeze={FREEZE_PATTERNS[name]}",
        "train.class_weights=frequency",
        "optimizer.lr=1e-5",
    ]
    if name == "minkowski":
        settings.append(f"data.classes={initial.metadata.preprocessing['classes']}")
    process = run_process(
        sys.executable, f"train/{name}.py", "finetune", "--data", root, "--out", tmp_path / "run", *settings
    )
    assert "Class weights: " in process.stderr

    final = read_checkpoint(tmp_path / "run/last.safetensors")
    assert final.metadata.class_names == class_names
    changed_keys = [key for key, tensor in initial.state_dict.items() if not torch.equal(final.state_dict[key], tensor)]
    frozen_keys = [key for key in initial.state_dict if key.startswith(FREEZE_PATTERNS[name].rstrip("*"))]
    assert any("running_mean" in key for key in frozen_keys)
    assert set(frozen_keys).isdisjoint(changed_keys)
    head_prefix = TASK_CASES[name].head_prefix
    assert any(key.startswith(head_prefix) and key.endswith(("weight", "kernel")) for key in changed_keys)
    for key, axis in CLASSIFIER_AXES[name].items():
        before = initial.state_dict[key].movedim(axis, 0)
        after = final.state_dict[key].movedim(axis, 0)
        assert len(after) == len(class_names)
        if name == "esr":  # its classes are fixed, so the entire head is kept
            torch.testing.assert_close(after, before, atol=1e-4, rtol=0)
        else:
            torch.testing.assert_close(after[:-1], before.flip(0)[:-1], atol=1e-4, rtol=0)
            assert (after[-1] - before[0]).abs().max() > 1e-4


def test_resume_needs_no_initial_checkpoint_and_stored_config_reproduces_run(demo_artifacts, tmp_path):
    initial_path = shutil.copy(demo_artifacts.get_run_directory("imagenet_s") / "best.safetensors", tmp_path)
    resumed_directory = tmp_path / "resumed"
    reference_directory = tmp_path / "reference"
    script = [sys.executable, "train/imagenet_s.py"]
    command = [*script, "finetune", "--data", demo_artifacts.get_data_root("imagenet_s"), "--out", resumed_directory]
    command += [*TWO_STEP_SETTINGS, *SMALL_INPUT_SETTINGS["imagenet_s"]]
    command += [f"train.init={initial_path}", "train.class_weights=frequency", "train.steps=50"]
    run_process(*command, "train.max_minutes=1e-9")
    assert len(read_metrics(resumed_directory)) < 50
    config = yaml.safe_load((resumed_directory / "config.yaml").read_text())
    assert config["model"]["backbone"] == "test_resnet"
    run_process(*script, resumed_directory / "config.yaml", "--out", reference_directory, "train.max_minutes=null")
    (tmp_path / "best.safetensors").unlink()
    run_process(*command)
    assert_same_run(resumed_directory, reference_directory)


def test_drawn_validation_split_contains_entire_sequences(tmp_path):
    invoke_cli("demo-data", "minkowski", tmp_path / "generated", "rooms=4", "sequences=true")
    sequence_directories = sorted({path.parent for path in (tmp_path / "generated").rglob("*.ply")})
    for index, directory in enumerate(sequence_directories):
        shutil.copytree(directory, tmp_path / f"data/sequence {index}")
    settings = ["model.name=STRes16UNet14A", "data.gap=1", "data.frames=2"]
    invoke_cli("check", "minkowski", tmp_path / "data", "--out", tmp_path / "out", *settings)
    splits = json.loads((tmp_path / "out/check.json").read_text())["splits"]
    frame_count = len(list((tmp_path / "data/sequence 0").iterdir()))
    assert splits["val"]["samples"] == frame_count < splits["train"]["samples"]


def test_cross_entropy_class_weight_equals_repeating_the_label():
    torch.manual_seed(0)
    logits = torch.randn(6, 3)
    labels = torch.tensor([0, 1, 2, 2, -1, 1])
    class_weights = torch.tensor([1.0, 3, 0])
    repeated_indices = [0, 1, 1, 1, 5, 5, 5]
    expected = F.cross_entropy(logits[repeated_indices], labels[repeated_indices])
    torch.testing.assert_close(compute_cross_entropy(logits, labels, class_weights), expected)
    assert compute_cross_entropy(logits[2:5], labels[2:5], class_weights) == 0


@pytest.mark.parametrize(("label", "expected_factors"), [(True, [2, 5]), (False, [1, 1])])
def test_bevcar_class_weights_scale_only_positive_labels(label, expected_factors):
    torch.manual_seed(0)
    logits = torch.randn(1, 2, 4, 4)
    arguments = (logits, torch.full(logits.shape, label), torch.ones(1, 4, 4, dtype=torch.bool), ["road", "vehicle"])
    unweighted = compute_unweighted_losses(*arguments)
    weighted = compute_unweighted_losses(*arguments, class_weights=torch.tensor([2.0, 5]))
    assert [weighted[name] / unweighted[name] for name in ("map", "vehicle")] == pytest.approx(expected_factors)


def test_esr_class_weights_scale_each_polarity():
    outputs = torch.tensor([1.0, 2]).view(1, 1, 2, 1, 1)
    losses = compute_step_losses(outputs, torch.zeros_like(outputs), torch.tensor([2.0, 1]), straight_through=False)
    assert losses == (2 * 1**2 + 1 * 2**2) / 2


@pytest.mark.parametrize(
    ("setting", "expected_message"),
    [
        ("train.class_weights={dsic: 2}", "Did you mean disc?"),
        ("train.class_weights=1,2", "has 2 weights for 5 classes"),
        ("train.class_weights=balanced", "give `frequency`"),
        ("train.freeze=backbon", "Did you mean backbone?"),
        ("train.freeze=backbone,head", "freezes every parameter"),
    ],
)
def test_invalid_setting_is_reported(setting, expected_message, demo_artifacts, tmp_path):
    arguments = [
        "train/imagenet_s.py",
        "--data",
        demo_artifacts.get_data_root("imagenet_s"),
        "--out",
        tmp_path,
        setting,
    ]
    assert expected_message in run_expecting_error(sys.executable, *arguments)
