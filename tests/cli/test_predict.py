"""`segwright predict` on many inputs, for every task."""

import json
import os
import shutil

import pytest

from segwright.common.checkpoint import Checkpoint, ModelMetadata, write_checkpoint
from segwright.models import read_checkpoint
from support.commands import build_launch_command, invoke_cli, run_process
from support.tasks import TASK_CASES


def get_input_arguments(task_name, root):
    return [root, "split=val"] if task_name == "bevcar" else sorted(root.glob(TASK_CASES[task_name].input_pattern))


def get_file_to_corrupt(task_name, root):
    return min(root.glob(TASK_CASES[task_name].corruptible_patterns[0]))


def get_modification_times(output_directory):
    """Return the modification time of each predicted file, by its relative path."""
    paths = [path for path in output_directory.glob("[!.]*/**/*") if path.is_file()]
    return {path.relative_to(output_directory): path.stat().st_mtime_ns for path in paths}


def test_corrupt_input_stops_no_other_and_rerun_skips_finished_inputs(task, trained_run_directory, tmp_path):
    name, demo_root = task
    root = shutil.copytree(demo_root, tmp_path / "data")
    output_directory = tmp_path / "out"
    arguments = ["predict", name, trained_run_directory, *get_input_arguments(name, root), "--out", output_directory]
    corrupt_path = get_file_to_corrupt(name, root)
    valid_bytes = corrupt_path.read_bytes()
    corrupt_path.write_bytes(valid_bytes[: len(valid_bytes) // 3])
    missing_inputs = [] if name == "bevcar" else [tmp_path / "absent"]  # BEVCar takes only one input
    message = invoke_cli(*arguments, *missing_inputs, status=2).partition("error: ")[2]
    assert str(corrupt_path) in message
    for path in missing_inputs:
        assert f"{path}: no such file" in message
    shutil.rmtree(output_directory)

    invoke_cli(*arguments, status=2)
    partial_times = get_modification_times(output_directory)
    assert partial_times
    assert not list(output_directory.rglob(".segwright-draft-*"))
    corrupt_path.write_bytes(valid_bytes)
    assert "were finished before" in invoke_cli(*arguments)
    complete_times = get_modification_times(output_directory)
    assert complete_times.keys() > partial_times.keys()
    rewritten_paths = [path for path in partial_times if complete_times[path] != partial_times[path]]
    assert {path.suffix for path in rewritten_paths} <= {".mp4"}  # a video gains a frame

    neutral_settings = [] if name == "esr" else ["eval.workers=0"]  # they do not affect the outputs
    invoke_cli(*arguments, *neutral_settings)
    assert get_modification_times(output_directory) == complete_times
    deleted_path = output_directory / max(complete_times)
    deleted_path.unlink()
    invoke_cli(*arguments)
    assert deleted_path.exists()
    final_times = get_modification_times(output_directory)
    rewritten_paths = [path for path in final_times if final_times[path] != complete_times[path]]
    assert 0 < len(rewritten_paths) < len(complete_times)


@pytest.mark.parametrize("change", ["weights", "setting", "input"])
def test_finished_input_is_predicted_again_after_change(change, demo_artifacts, tmp_path):
    weights = shutil.copy(
        demo_artifacts.get_run_directory("imagenet_s") / "best.safetensors", tmp_path / "best.safetensors"
    )
    first_image, second_image, *_ = sorted(demo_artifacts.get_data_root("imagenet_s").glob("validation/*/*"))
    image_path = shutil.copy(first_image, tmp_path / "a.jpg")
    arguments = ["predict", "imagenet_s", weights, image_path, "--out", tmp_path / "out"]
    invoke_cli(*arguments)
    assert "1 were finished" in invoke_cli(*arguments)
    if change == "weights":
        checkpoint = read_checkpoint(weights)
        state_dict = {**checkpoint.state_dict, "head.bias": checkpoint.state_dict["head.bias"] + 1}
        write_checkpoint(Checkpoint(checkpoint.metadata, state_dict), weights)
    elif change == "setting":
        arguments.append("data.short_side=64")
    else:  # keep the modification time, as extracting an archive does
        status = image_path.stat()
        image_path.write_bytes(second_image.read_bytes().ljust(status.st_size, b"\0"))
        os.utime(image_path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "were finished" not in invoke_cli(*arguments)


def test_record_of_check_does_not_allow_overwriting_other_directories(demo_artifacts, tmp_path):
    root = demo_artifacts.get_data_root("imagenet_s")
    (tmp_path / "masks").mkdir()
    invoke_cli("check", "imagenet_s", root, "--out", tmp_path)
    arguments = [
        "predict",
        "imagenet_s",
        demo_artifacts.get_run_directory("imagenet_s"),
        root / "validation",
        "--out",
        tmp_path,
    ]
    assert "holds no earlier prediction" in invoke_cli(*arguments, status=2)


@pytest.mark.exhaustive
def test_two_processes_match_one_offline_with_empty_cache(task, trained_run_directory, tmp_path):
    name, demo_root = task
    root = shutil.copytree(demo_root, tmp_path / "data")
    weights = shutil.copy(trained_run_directory / "best.safetensors", tmp_path)
    corrupt_path = get_file_to_corrupt(name, root)
    corrupt_path.write_bytes(b"corrupt")
    arguments = ["predict", name, weights, *get_input_arguments(name, root), "--out"]
    variables = dict.fromkeys(("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME"), tmp_path / "empty")
    process = run_process(
        *build_launch_command(2),
        "-m",
        "segwright",
        *arguments,
        tmp_path / "two",
        status=None,
        HF_HUB_OFFLINE=1,
        **variables,
    )
    assert process.returncode != 0
    assert process.stderr.count(f"error: {corrupt_path}") == 1
    assert "were finished before" in invoke_cli(*arguments, tmp_path / "two", status=2)
    invoke_cli(*arguments, tmp_path / "one", status=2)
    expected_paths = get_modification_times(tmp_path / "one").keys()
    assert get_modification_times(tmp_path / "two").keys() == expected_paths
    for path in expected_paths:
        if path.suffix != ".h5":  # HDF5 files contain timestamps
            assert (tmp_path / "one" / path).read_bytes() == (tmp_path / "two" / path).read_bytes(), path


def test_rerun_depends_on_the_nuscenes_tables_and_not_on_their_cache(demo_artifacts, tmp_path, monkeypatch):
    root = shutil.copytree(demo_artifacts.get_data_root("bevcar"), tmp_path / "data")
    weights = demo_artifacts.get_run_directory("bevcar")
    arguments = ["predict", "bevcar", weights, root, "split=val_rain", "--out", tmp_path / "out"]
    invoke_cli(*arguments)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other_cache"))
    assert "were finished before" in invoke_cli(*arguments)
    (table_path,) = root.glob("*/calibrated_sensor.json")
    table_path.write_text(table_path.read_text() + "\n")
    assert "were finished before" not in invoke_cli(*arguments)


def test_weights_that_name_a_pretrained_backbone_need_no_download(demo_artifacts, tmp_path, monkeypatch):
    import timm

    from segwright.models.imagenet_s.config import SegmenterConfig
    from segwright.models.imagenet_s.linear import create_linear_segmenter
    from segwright.models.smnet.config import SemanticMapNetConfig
    from segwright.models.smnet.encoders import FrameEncoder
    from segwright.models.smnet.semantic_mapnet import SemanticMapNet

    image_config = SegmenterConfig(backbone="test_vit.r160_in1k", pretrained=True)
    map_settings = {"encoder.name": "test_resnet.r160_in1k", "cell": 0.1, "memory_size": 4}
    map_config = SemanticMapNetConfig().apply_overrides(map_settings)
    encoder = FrameEncoder(map_config.encoder, {})
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    with pytest.raises(Exception, match=r"(?i)cache|offline"):
        timm.create_model(image_config.backbone, pretrained=True)
    for name, config, model in [
        ("imagenet_s", image_config, create_linear_segmenter(image_config, 3)),
        ("smnet", map_config, SemanticMapNet(map_config, encoder.out_channels, 3, encoder)),
    ]:
        weights = tmp_path / f"{name}.safetensors"
        write_checkpoint(Checkpoint(ModelMetadata(name, config.model_dump(mode="json")), model.state_dict()), weights)
        invoke_cli(
            "predict",
            name,
            weights,
            get_input_arguments(name, demo_artifacts.get_data_root(name))[0],
            "--out",
            tmp_path / name,
        )
        assert json.loads((tmp_path / name / "prediction.json").read_text())["weights"] == str(weights)
