"""What a resumed run takes from its checkpoint, and what it refuses."""

import json
import shutil
import sys
from dataclasses import replace

import h5py
import numpy as np
import pytest
import yaml
from accelerate import Accelerator
from PIL import Image
from plyfile import PlyData

from segwright.common.errors import UserError
from segwright.common.manifest import MANIFEST_FILE, read_manifest
from segwright.data.smnet.config import DataConfig as FloorConfig
from segwright.data.smnet.dataset import FloorDataset
from segwright.data.smnet.splits import FloorSource
from segwright.train.engine.checkpointing import list_checkpoints, read_training_checkpoint, write_training_checkpoint
from segwright.train.engine.data_files import DataFiles
from support.commands import (
    TOY_SCRIPT,
    ForkedRanks,
    assert_same_run,
    read_outcome,
    run_expecting_error,
    run_process,
)
from support.released import extract_archive, read_json, run_command
from support.rooms import RECORDED_DIRECTORY
from support.tasks import get_train_arguments

TOY_COMMAND = sys.executable, TOY_SCRIPT


def edit_progress(run_directory, edit):
    """Rewrite the latest checkpoint as another release would have written it."""
    path = list_checkpoints(run_directory / "checkpoints")[-1]
    checkpoint = read_training_checkpoint(path)
    progress = json.loads(json.dumps(checkpoint.training_state.progress))
    edit(progress)
    write_training_checkpoint(
        replace(checkpoint, training_state=replace(checkpoint.training_state, progress=progress)), path
    )


def edit_image(path):
    with Image.open(path) as image:
        flipped = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    flipped.save(path)


def edit_cloud_labels(path):
    cloud = PlyData.read(path, mmap=False)
    cloud["vertex"]["label"] = np.roll(cloud["vertex"]["label"], 1)
    cloud.write(path)


def edit_hdf5(path):
    with h5py.File(path, "r+") as file:
        file.attrs["repaired"] = 1


# For each task, a pattern of files in its demo data, and a valid change to one of them
FILE_EDITS = {
    "bevcar": ("samples/CAM_BACK/*.jpg", edit_image),
    "esr": ("scene*.h5", edit_hdf5),
    "imagenet_s": ("train-semi-segmentation/*/*", edit_image),
    "minkowski": ("train/*.ply", edit_cloud_labels),
    "smnet": ("object_point_clouds/*.h5", edit_hdf5),
}


@pytest.mark.slow
def test_changed_file_is_refused_by_name_until_it_is_accepted(task, trained_run_directory, tmp_path):
    task_name, data_root = task
    moved_root = shutil.copytree(data_root, tmp_path / "moved")
    run_directory = shutil.copytree(trained_run_directory, tmp_path / "run")
    pattern, edit_file = FILE_EDITS[task_name]
    edited_path = min(moved_root.glob(pattern))
    edit_file(edited_path)
    command = sys.executable, f"train/{task_name}.py", "--data", moved_root, "--out", run_directory, "train.steps=4"

    message = run_expecting_error(*command)
    assert f"files are changed or new: {edited_path}." in message
    assert "train.accept_changed_data=true" in message
    run_process(*command, "train.accept_changed_data=true")
    assert f"files are changed or new: {edited_path}." in (run_directory / "train.log").read_text()
    assert read_outcome(run_directory)["step"] == 4


@pytest.mark.slow
def test_other_inferred_voxel_size_is_refused_until_it_is_stated(demo_artifacts, tmp_path):
    data_root = tmp_path / "data"
    data_root.mkdir()
    for path in sorted(demo_artifacts.get_data_root("minkowski").glob("train/*.ply"))[:2]:
        shutil.copy(path, data_root)
    command = sys.executable, "train/minkowski.py", "finetune", "--data", data_root, "--out", tmp_path / "run"
    settings = "train.steps=1", "train.batch_size=1", "train.micro_batch=1", "train.workers=0", "model.width=0.25"
    run_process(*command, *settings, "train.class_weights=frequency")
    first = read_training_checkpoint(list_checkpoints(tmp_path / "run/checkpoints")[-1])
    voxel_size = first.metadata.preprocessing["voxel"]
    for path in data_root.iterdir():
        cloud = PlyData.read(path, mmap=False)
        for axis in "xyz":
            cloud["vertex"][axis] *= 2
        cloud.write(path)

    resume_command = *command, "train.steps=2", "train.accept_changed_data=true"
    assert f"data.voxel was {voxel_size} and is now" in run_expecting_error(*resume_command)
    run_process(*resume_command, f"data.voxel={voxel_size}")
    second = read_training_checkpoint(list_checkpoints(tmp_path / "run/checkpoints")[-1])
    assert second.metadata.step == 2
    assert second.training_state.progress["class_weights"] == first.training_state.progress["class_weights"]
    assert len(set(first.training_state.progress["class_weights"])) > 1


def test_settings_that_the_command_omits_come_from_the_checkpoint(tmp_path):
    settings = "lr=0.005", "train.steps=7", "train.eval_every=3", "train.seed=4", "data.samples=30"
    run_process(*TOY_COMMAND, "--out", tmp_path / "reference", *settings)
    run_process(*TOY_COMMAND, "--out", tmp_path / "resumed", *settings, "train.max_minutes=1e-9")
    (tmp_path / "resumed/config.yaml").unlink()
    run_process(*TOY_COMMAND, "--out", tmp_path / "resumed")
    assert_same_run(tmp_path / "resumed", tmp_path / "reference")
    assert yaml.safe_load((tmp_path / "resumed/config.yaml").read_text())["train"]["max_minutes"] is None


def test_setting_that_the_checkpoint_lacks_is_compared_with_its_default(get_reference_run, tmp_path):
    run_directory = shutil.copytree(get_reference_run(1), tmp_path / "run")
    edit_progress(run_directory, lambda progress: progress["settings"].pop("dropout"))
    assert "dropout was 0.2 and is now 0.5" in run_expecting_error(*TOY_COMMAND, "--out", run_directory, "dropout=0.5")
    edit_progress(run_directory, lambda progress: progress["settings"].update(mixup=0.1))
    assert "mixup, which this release does not know" in run_expecting_error(*TOY_COMMAND, "--out", run_directory)


@pytest.mark.parametrize("has_manifest", [True, False])
def test_edited_config_file_is_kept_and_an_unchanged_one_is_updated(has_manifest, get_reference_run, tmp_path):
    for name, addition in (("edited", "# the baseline\n"), ("unchanged", "")):
        run_directory = shutil.copytree(get_reference_run(1), tmp_path / name)
        if not has_manifest:
            (run_directory / MANIFEST_FILE).unlink()
        config_path = run_directory / "config.yaml"
        text = config_path.read_text() + addition
        config_path.write_text(text)
        result = run_process(*TOY_COMMAND, "--out", run_directory, "train.max_skips=77")
        assert (config_path.read_text() == text) == (name == "edited")
        assert ("config.yaml: was edited and is kept" in result.stderr) == (name == "edited")


def test_overview_of_a_finished_released_run_is_recorded_as_replaceable(get_reference_run, tmp_path):
    run_directory = shutil.copytree(get_reference_run(1), tmp_path / "run")
    (run_directory / MANIFEST_FILE).unlink()
    for name in ("outcome.json", "overview.png"):
        (run_directory / name).touch()
    run_process(*TOY_COMMAND, "--out", run_directory)
    assert "overview.png" in read_manifest(run_directory)


def add_skipped_files(released):
    """Add files to the data that release 0.1.0 skipped, and return the name of one with an unsupported format."""
    data_root = released.directory / "data"
    name = {"esr": "drive.bag", "imagenet_s": "images/a.heic", "minkowski": "a.ptx", "smnet": "tours/a.sens"}[
        released.task
    ]
    (data_root / name).write_bytes(b"\0unsupported")
    if released.task == "minkowski":
        header = "FIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nCOUNT 1 1 1\nWIDTH 1\nHEIGHT 1\nPOINTS 1\nDATA ascii\n"
        (data_root / "room0.pcd").write_text(f"{header}1 2 3\n")
        (data_root / "calibration.bin").write_bytes(b"\0" * 7)
    if released.task == "imagenet_s":
        mask_path = data_root / "masks/000001.png"
        with Image.open(mask_path) as mask:
            second_frame = mask.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
            mask.copy().save(mask_path, save_all=True, append_images=[second_frame])
    return name


@pytest.mark.slow
@pytest.mark.parametrize(
    "task_name",
    ["imagenet_s", "minkowski", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("esr", "smnet"))],
)
def test_released_run_resumes_and_scores_beside_files_that_it_skipped(task_name, tmp_path):
    released = extract_archive(task_name, tmp_path)
    name = add_skipped_files(released)
    evaluate = "segwright", "evaluate", task_name, released.weights, "data", *released.get_arguments("evaluate")
    run_command([*evaluate, "--json", "scores.json"], tmp_path)
    result = read_json(tmp_path / "scores.json")
    assert name in result["protocol"]["skipped_or_read_in_part"]
    assert result["samples"] == read_json(tmp_path / "result/result.json")["samples"]

    train = f"train/{task_name}.py", "--data", "data", *released.get_arguments("train")
    run_command([*train, "--out", "run", "train.max_minutes=1e-9"], tmp_path)  # saves in the current format
    assert f"{name}: skipped" in run_command([*train, "--out", "run", "train.workers=1"], tmp_path)
    assert read_outcome(tmp_path / "run")["outcome"] == "finished"
    assert f"{name}: unsupported format" in run_command([*train, "--out", "new"], tmp_path, expected_status=2)


def test_upstream_feature_files_are_compared(tmp_path):
    data_root = shutil.copytree(RECORDED_DIRECTORY / "data", tmp_path / "data")
    source = FloorSource(FloorDataset(FloorConfig(root=data_root)))
    floors = source.find_split("train").samples
    accelerator = Accelerator(cpu=True)
    stored = DataFiles.read(source, floors, accelerator).to_json()
    feature_path = min(data_root.glob(f"training/smnet_training_data/{floors[0]}_*.h5"))
    with h5py.File(feature_path, "r+") as file:
        file["other_features"] = np.ones(1000)
    with pytest.raises(UserError, match=feature_path.name):
        DataFiles.read(source, floors, accelerator).check_unchanged(stored, tmp_path, accept_changes=False)


def test_other_recipe_is_refused(demo_artifacts):
    command = sys.executable, "train/esr.py", "finetune", "--out", demo_artifacts.get_run_directory("esr")
    assert "its recipe was demo and is now finetune" in run_expecting_error(*command)


@pytest.mark.parametrize("rank_count", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_error_before_the_first_step_ends_leaves_no_directory(rank_count, tmp_path):
    faults = json.dumps({"unreadable": [f"train-{index}" for index in range(22)]})
    command = ForkedRanks(rank_count), TOY_SCRIPT, "--out", tmp_path / "runs/toy"
    expected_status = 2 if rank_count == 1 else 1  # a launcher does not preserve the status
    assert "cannot be read" in run_process(*command, status=expected_status, TOY_FAULTS=faults).stderr
    assert not any(tmp_path.iterdir())


def test_refused_start_removes_only_what_it_created(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "prepared").mkdir()
    arguments = "train/imagenet_s.py", "--out", tmp_path, "data.generated_images=12", "train.freeze=absent"
    assert "train.freeze" in run_expecting_error(sys.executable, *arguments)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["notes.txt", "prepared"]


def test_missing_data_leaves_no_directory(task, tmp_path):
    task_name, _ = task
    run_expecting_error(sys.executable, *get_train_arguments((task_name, tmp_path / "absent"), tmp_path / "runs/new"))
    assert not any(tmp_path.iterdir())
