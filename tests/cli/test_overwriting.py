"""No command replaces or deletes a file that the user wrote, or another input's output, without `--force`."""

import json
import os
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from segwright.common.checkpoint import Checkpoint, write_checkpoint
from segwright.common.manifest import compute_sha256, read_manifest
from segwright.evaluate.app import app
from segwright.models import read_checkpoint
from support.commands import TOY_SCRIPT, ForkedRanks, invoke_cli, run_expecting_error, run_process
from support.released import TASKS, extract_archive


def write_other_weights(weights, path):
    checkpoint = read_checkpoint(weights)
    state_dict = {
        name: tensor + 0.01 if name.endswith(".bias") else tensor for name, tensor in checkpoint.state_dict.items()
    }
    write_checkpoint(Checkpoint(checkpoint.metadata, state_dict), path)
    return path


def read_files(directory):
    return {path: path.read_bytes() for path in sorted(directory.rglob("[!.]*")) if path.is_file()}


def edit_file(path, text="corrected"):
    with path.open("ab") as file:
        file.write(text.encode())
    return path.read_bytes()


@pytest.fixture
def image_weights(demo_artifacts):
    return demo_artifacts.get_run_directory("imagenet_s") / "best.safetensors"


@pytest.fixture
def image_directory(tmp_path):
    directory = tmp_path / "day1"
    directory.mkdir()
    for name in "abc":
        Image.effect_noise((48, 40), 60).save(directory / f"{name}.png")
    return directory


def test_predict_keeps_edited_and_foreign_files_until_forced(image_weights, image_directory, tmp_path):
    output_directory = tmp_path / "out"
    arguments = [image_directory, "--out", output_directory, "eval.workers=0"]
    invoke_cli("predict", "imagenet_s", image_weights, *arguments)
    edited_path = output_directory / "masks/a.png"
    foreign_path = output_directory / "masks/d.png"
    notes_path = output_directory / "masks/notes.txt"
    user_files = {path: edit_file(path) for path in (edited_path, foreign_path, notes_path)}
    shutil.copy(image_directory / "a.png", image_directory / "d.png")
    other_weights = write_other_weights(image_weights, tmp_path / "other.safetensors")
    for weights in (image_weights, other_weights):
        message = invoke_cli("predict", "imagenet_s", weights, *arguments, status=2)
        assert "2 images" in message
        assert f"{edited_path}: was edited" in message
        assert f"{foreign_path}: exists" in message
        assert user_files.items() <= read_files(output_directory).items()
    entries = read_manifest(output_directory)
    assert entries["masks/a.png"].weights == str(image_weights)
    assert (entries["masks/b.png"].weights, entries["masks/b.png"].input) == (
        str(other_weights),
        str(image_directory / "b.png"),
    )
    record = json.loads((output_directory / "prediction.json").read_text())
    assert (record["weights"], record["other_weights"]) == (str(other_weights), [str(image_weights)])

    output = invoke_cli("predict", "imagenet_s", other_weights, *arguments, "--force")
    assert "4 images, of which 2 were finished" in output
    assert [path for path in user_files if path.read_bytes() == user_files[path]] == [notes_path]
    assert "other_weights" not in json.loads((output_directory / "prediction.json").read_text())

    expected_files = read_files(output_directory)
    arguments[0] = shutil.copytree(image_directory, tmp_path / "day2")
    assert "another input" in invoke_cli("predict", "imagenet_s", image_weights, *arguments, status=2)
    assert read_files(output_directory) == expected_files


def test_failed_and_empty_inputs_are_not_counted_and_keep_no_stale_output(demo_artifacts, tmp_path):
    weights = demo_artifacts.get_run_directory("minkowski") / "best.safetensors"
    directory = tmp_path / "clouds"
    directory.mkdir()
    for index in range(3):
        points = np.random.default_rng(index).uniform(0, 3, (50, 3))
        np.savetxt(directory / f"c{index}.csv", points, delimiter=",", header="x,y,z", comments="")
    arguments = [directory, "--out", tmp_path / "out", "eval.workers=0"]
    invoke_cli("predict", "minkowski", weights, *arguments)
    expected_files = read_files(tmp_path / "out")
    (directory / "c1.csv").write_text("broken\n")
    (directory / "c2.csv").write_text("x,y,z\n")
    other_weights = write_other_weights(weights, tmp_path / "other.safetensors")
    invoke_cli("predict", "minkowski", other_weights, directory / "c1.csv", *arguments[1:], status=2)
    assert read_files(tmp_path / "out") == expected_files  # no job succeeded
    assert "1 sample (1 of 3 clouds)" in invoke_cli("predict", "minkowski", other_weights, *arguments, status=2)
    assert sorted(path.name for path in (tmp_path / "out").glob("*/*")) == ["c0.csv", "c0.csv.png"]


def test_results_and_records_replace_only_their_own(image_weights, image_directory, demo_artifacts, tmp_path):
    root = demo_artifacts.get_data_root("imagenet_s")
    json_path = tmp_path / "manifest.json"
    json_path.write_text(json.dumps({"samples": ["a", "b"], "note": "my manifest"}, indent=1) + "\n")
    arguments = ["evaluate", "imagenet_s", image_weights, root, "--json", json_path, "eval.workers=0"]
    assert str(json_path) in invoke_cli(*arguments, status=2)
    assert "my manifest" in json_path.read_text()
    invoke_cli(*arguments, "--force")
    invoke_cli(*arguments)
    json_path.write_text(json_path.read_text().replace('"samples": ', '"samples": 1'))
    assert "was edited" in invoke_cli(*arguments, status=2)

    record_path = tmp_path / "out/prediction.json"
    invoke_cli("predict", "imagenet_s", image_weights, image_directory, "--out", record_path.parent, "eval.workers=0")
    expected_record = json.loads(record_path.read_text())
    invoke_cli("check", "imagenet_s", root, "--out", record_path.parent)
    expected_record["folders"] = ["check.json", "masks", "overlays", "samples.png"]
    assert json.loads(record_path.read_text()) == expected_record


def test_prepare_refuses_the_directory_of_another_source(tmp_path):
    first_source = extract_archive("smnet", tmp_path).directory / "data"
    second_source = shutil.copytree(first_source, tmp_path / "offices")
    for path in list(second_source.glob("*/room*")):
        path.rename(path.with_name(path.name.replace("room", "office")))
    for path in second_source.glob("*.json"):
        path.write_text(path.read_text().replace("room", "office"))
    settings = ["model.encoder.name=colour", "model.cell=0.2", "data.samples=1"]
    prepared_root = tmp_path / "new"
    invoke_cli("prepare", "smnet", first_source, prepared_root, *settings)
    expected_files = read_files(prepared_root)
    assert str(first_source) in invoke_cli("prepare", "smnet", second_source, prepared_root, *settings, status=2)
    assert read_files(prepared_root) == expected_files
    invoke_cli("prepare", "smnet", second_source, prepared_root, *settings, "--force")
    assert all(path.read_bytes() == contents for path, contents in expected_files.items() if path.suffix == ".h5")


def test_prepare_draws_validation_floors_if_the_source_lists_none(tmp_path):
    source = extract_archive("smnet", tmp_path).directory / "data"
    floors = sorted(path.stem for path in source.glob("tours/*"))
    (source / "envs_splits.json").write_text(json.dumps({"train_envs": floors}))
    invoke_cli("prepare", "smnet", source, tmp_path / "new", "model.encoder.name=colour", "model.cell=0.2")
    splits = json.loads((tmp_path / "new/envs_splits.json").read_text())
    assert sorted(splits["train_envs"] + splits["val_envs"]) == floors
    assert sorted(path.stem for path in tmp_path.glob("new/floors/*")) == splits["val_envs"]


def test_demo_data_replaces_only_its_own_files(tmp_path):
    invoke_cli("demo-data", "imagenet_s", tmp_path, "images=12")
    expected_files = read_files(tmp_path)
    invoke_cli("demo-data", "imagenet_s", tmp_path, "images=20", "--seed", 1)
    invoke_cli("demo-data", "imagenet_s", tmp_path, "images=12")
    assert read_files(tmp_path) == expected_files
    expected_files[tmp_path / "classes.txt"] = edit_file(tmp_path / "classes.txt")
    assert "classes.txt: was edited" in invoke_cli(
        "demo-data", "imagenet_s", tmp_path, "--seed", 1, "images=12", status=2
    )
    assert read_files(tmp_path) == expected_files


@pytest.mark.parametrize("name", ["outcome.json", "step-4.safetensors"])
def test_new_run_refuses_to_overwrite_a_file(name, tmp_path):
    (tmp_path / name).write_text("mine")
    assert name in run_expecting_error(sys.executable, TOY_SCRIPT, "--out", tmp_path)
    assert (tmp_path / name).read_text() == "mine"


@pytest.fixture(params=TASKS)
def released(request, tmp_path, monkeypatch):
    """One task's small data set, weights and outputs of format version 1, in the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return extract_archive(request.param, tmp_path)


def create_prepare_source(task_name, root):
    """Make `root/data` a source of `prepare`, and return the arguments that follow the task's name."""
    source = root / "data"
    settings = {"bevcar": ["splits=val"], "smnet": ["model.encoder.name=colour", "model.cell=0.2", "data.samples=1"]}
    if task_name == "minkowski":
        source = root / "raw"
        (source / "scans_test/scene0707_00").mkdir(parents=True)
        shutil.copy(root / "data/room0.ply", source / "scans_test/scene0707_00/scene0707_00_vh_clean_2.ply")
    elif task_name == "imagenet_s":
        source = root / "raw"
        for mask_path in sorted(Path("prepared/ImageNetS50").glob("validation-segmentation/*/*"))[:3]:
            copy_path = source / "ImageNetS50" / mask_path.relative_to("prepared/ImageNetS50")
            copy_path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(mask_path, copy_path)
        shutil.copytree("prepared/ImageNetS50/validation", source / "val")
    return [source, "converted", *settings.get(task_name, [])]


def get_commands(released, weights, root):
    """Return the arguments of `predict` and `evaluate` on `root/data`, by the directory that they write."""
    inputs = [argument if "=" in argument else root / argument for argument in released.get_arguments("predict")]
    settings = [] if released.task == "esr" else ["eval.workers=0"]
    split = "val" if released.task in ("bevcar", "smnet") else "all"
    evaluate_settings = [*released.get_arguments("evaluate"), *settings, "--split", split]
    return {
        "predictions": ["predict", released.task, weights, *inputs, *settings, "--out", "predictions"],
        "result": ["evaluate", released.task, weights, root / "data", *evaluate_settings, "--out", "result"],
    }


@pytest.mark.slow
def test_outputs_of_format_version_1_are_replaced_unless_edited(released):
    for directory_name, arguments in get_commands(released, released.weights, Path()).items():
        directory = Path(directory_name)
        path = min(directory.glob("[!.]*/**/*.*")) if directory_name == "predictions" else directory / "overview.png"
        edited_contents = edit_file(path)
        assert str(path) in invoke_cli(*arguments, status=2)
        assert path.read_bytes() == edited_contents
        shutil.rmtree(directory)
        extract_archive(released.task, released.directory)
        invoke_cli(*arguments)
        assert read_manifest(directory)[path.relative_to(directory).as_posix()].weights


@pytest.mark.exhaustive
def test_two_ranks_record_every_output(released):
    commands = get_commands(released, released.weights, Path())
    commands["checked"] = ["check", released.task, "data", "--out", "checked"]
    commands["converted"] = ["prepare", released.task, *create_prepare_source(released.task, Path())]
    for directory_name, arguments in commands.items():
        run_process(ForkedRanks(2), "-m", "segwright", *arguments, cwd=released.directory)
        directory = Path(directory_name)
        checksums = {directory / name: entry.sha256 for name, entry in read_manifest(directory).items()}
        output_paths = [path for path in read_files(directory) if path.parent.name != ".finished"]
        assert checksums == {path: compute_sha256(path) for path in output_paths}
        invoke_cli(*arguments)


@pytest.mark.parametrize(
    ("seed", "step_count"),
    [pytest.param(0, 10, marks=pytest.mark.slow), pytest.param(1, 40, marks=pytest.mark.exhaustive)],
)
def test_no_sequence_of_commands_and_edits_loses_a_user_file(released, seed, step_count):
    task_name = released.task
    rng = random.Random(f"{seed} {task_name}")
    weights_paths = [released.weights, write_other_weights(released.weights, Path("other.safetensors"))]
    roots = [Path(), Path("day2")]
    shutil.copytree("data", "day2/data")
    prepare_arguments = {root: create_prepare_source(task_name, root) for root in roots}
    user_files = {}
    roots_by_directory = {"predictions": set(), "result": set(), "checked": set(), "converted": set()}

    def edit_output(directory):
        """Correct an output, put an old file in its place, or add a file beside it."""
        path = rng.choice(sorted(read_files(directory)))
        action = rng.choice(["edit", "edit", "replace", "add"])
        if action == "add":
            path = path.with_stem(f"{path.stem}_mine")
        elif action == "replace":
            path.unlink()
        user_files[path] = edit_file(path, f"user text {rng.random()}")
        if action == "replace" and read_manifest(directory):
            os.utime(path, (0, 0))

    def run_command(directory, root, *, force):
        commands = get_commands(released, rng.choice(weights_paths), root)
        commands["checked"] = ["check", task_name, root / "data", "--out", "checked"]
        commands["converted"] = ["prepare", task_name, *prepare_arguments[root]]
        options = ["--force"] if force else []
        result = CliRunner().invoke(app, list(map(str, [*commands[directory.name], *options])))
        assert result.exit_code in (0, 2), result.output
        roots_by_directory[directory.name].add(root)
        has_user_files = any(path.is_relative_to(directory) for path in user_files)
        if not has_user_files and roots_by_directory[directory.name] == {root}:
            assert "--force" not in result.output
        entries = read_manifest(directory)
        for path, contents in list(user_files.items()):
            if not path.exists() or path.read_bytes() != contents:
                assert force, f"{path} is lost after {commands[directory.name]}"
                assert entries[path.relative_to(directory).as_posix()].sha256 == compute_sha256(path)
                del user_files[path]

    directories = [Path(name) for name in roots_by_directory]
    for step in range(step_count):
        directory = directories[step % len(directories)]
        is_first_call = step < len(directories)
        if directory.exists() and rng.random() < 0.8:
            edit_output(directory)
        root = roots[0] if is_first_call or rng.random() < 0.7 else roots[1]
        run_command(directory, root, force=not is_first_call and rng.random() < 0.25)
    assert user_files
    assert all(directory.exists() for directory in directories)
