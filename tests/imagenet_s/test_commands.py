"""Training, evaluation and prediction through the command line."""

import json
import shutil
import sys
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

from segwright.data.imagenet_s.benchmark import read_subset_classes
from segwright.data.io.images import encode_rgb_mask
from segwright.data.io.masks import read_mask
from segwright.models import load, read_checkpoint
from segwright.models.imagenet_s.receptive_field import get_rf_layers
from support.commands import (
    assert_same_run,
    build_launch_command,
    invoke_cli,
    read_metrics,
    run_expecting_error,
    run_process,
)
from support.masks import (
    create_exif,
    create_image,
    create_mask,
    evaluate_weights,
    save_image,
    write_dataset,
    write_upstream_checkpoint,
)
from support.recorded import get_external_test_file

TRAIN_COMMAND = (sys.executable, "train/imagenet_s.py")


def test_evaluate_reproduces_the_validation_score(run_directory):
    validation_rows = [row for row in read_metrics(run_directory) if "val/miou" in row]
    assert [row["step"] for row in validation_rows] == [7, 30]  # the end of epoch 2, and of the run
    result = evaluate_weights(run_directory, run_directory / "data")
    assert result["samples"] == 10
    assert result["scores"]["miou"] == max(row["val/miou"] for row in validation_rows)
    assert result["counts"]["classes"] == ["background", "disc", "triangle", "square", "star"]


def test_binary_masks_without_splits_train_and_evaluate(tmp_path):
    root = write_dataset(tmp_path / "data", 20)
    for seed in range(20):
        save_image(np.where(create_mask(seed) > 2, 255, 0).astype(np.uint8), root / f"masks/p {seed}.png")
    output_directory = tmp_path / "run"
    arguments = ("--data", root, "--out", output_directory, "train.steps=2", "data.val_share=0.25")
    run_process(*TRAIN_COMMAND, *arguments)
    extended_root = shutil.copytree(root, tmp_path / "moved")
    write_dataset(extended_root, 3, "images/new", "masks/new", first_index=20)
    result = evaluate_weights(output_directory, extended_root)
    val_counts = result["counts"]["target"]
    assert result["samples"] == 5
    assert len(val_counts) == 2
    assert all(val_counts)
    assert result["scores"]["miou"] == read_metrics(output_directory)[-1]["val/miou"]
    train_counts = evaluate_weights(output_directory, root, "--split", "train")["counts"]["target"]
    total_counts = evaluate_weights(output_directory, root, "--split", "all")["counts"]["target"]
    mask_counts = [np.bincount((create_mask(seed) > 2).ravel()).tolist() for seed in range(20)]
    assert (total_counts - np.add(train_counts, val_counts)).tolist() in mask_counts  # the gap has one image
    (root / "classes.txt").write_text("dog\nhorse")
    assert "the class list was" in run_expecting_error(*TRAIN_COMMAND, *arguments)


@pytest.mark.parametrize(
    ("mask", "message"),
    [(np.full((40, 56), 77, np.uint8), "p 3.png: has the id 77"), (np.zeros((8, 8), np.uint8), "p 3.png: is 8×8")],
    ids=["invalid id", "size"],
)
def test_invalid_mask_is_reported_before_training(mask, message, tmp_path):
    root = write_dataset(tmp_path / "data")
    save_image(mask, root / "masks/p 3.png")
    assert message in run_expecting_error(*TRAIN_COMMAND, "--data", root, "--out", tmp_path / "run")
    assert not (tmp_path / "run/config.yaml").exists()


@pytest.mark.slow
def test_rf_stages_train_in_sequence_and_resume(run_directory, tmp_path):
    common_settings = [
        *("model.backbone=test_convnext", "model.pretrained=false", "data.crop_size=64", "data.short_side=64"),
        *("train.workers=0", "train.epochs=3", "train.batch_size=25", "train.micro_batch=25"),
        *("optimizer.search_epochs=1,2", "optimizer.lr=0.5"),
    ]

    def train_stage(recipe, name, *settings):
        """Return the dilations of each RF layer after training."""
        arguments = ("--data", run_directory / "data", "--out", tmp_path / name)
        run_process(*TRAIN_COMMAND, recipe, *arguments, *common_settings, *settings)
        return [layer.dilations for layer in get_rf_layers(load(tmp_path / name / "last.safetensors"))]

    search_dilations = train_stage("rfsearch", "search", "train.save_every=2", "train.keep=9")
    assert any(len(dilations) == 3 for dilations in search_dilations)
    resumed_directory = shutil.copytree(tmp_path / "search", tmp_path / "resumed")
    for path in sorted(resumed_directory.glob("checkpoints/*"))[1:]:
        path.unlink()
    train_stage("rfsearch", "resumed")
    assert_same_run(resumed_directory, tmp_path / "search")
    train_stage("rfmultiple", "multiple", f"model.rf_source={tmp_path / 'search'}")
    merged_dilations = train_stage("rfmerge", "merge", f"model.rf_source={tmp_path / 'multiple/last.safetensors'}")
    assert all(dilations == [(1, 1)] for dilations in merged_dilations)
    source_state = read_checkpoint(tmp_path / "multiple/last.safetensors").state_dict
    merged_state = read_checkpoint(tmp_path / "merge/last.safetensors").state_dict
    assert torch.equal(source_state["backbone.stem.0.weight"], merged_state["backbone.stem.0.weight"])


def test_predicted_masks_match_the_evaluated_counts(run_directory, tmp_path):
    root = write_dataset(tmp_path / "data")
    output_directory = root / "images/out"
    expected = evaluate_weights(run_directory, root)["counts"]["predicted"]
    for _ in range(2):  # in the second call, the input directory contains the outputs of the first
        assert "4 images" in invoke_cli(
            "predict", "imagenet_s", run_directory, root / "images", "--out", output_directory
        )
    masks = [np.asarray(Image.open(output_directory / f"masks/p {index}.png")) for index in range(4)]
    assert np.bincount(np.ravel(masks), minlength=5).tolist() == expected
    assert json.loads((output_directory / "prediction.json").read_text())["classes"][1] == "disc"


def test_predict_does_not_overwrite_dataset_masks(run_directory, tmp_path):
    write_dataset(tmp_path)
    output = invoke_cli("predict", "imagenet_s", run_directory, tmp_path / "images", "--out", tmp_path, status=2)
    assert "holds no earlier prediction" in output
    assert np.array_equal(Image.open(tmp_path / "masks/p 0.png"), create_mask(0))


def test_predict_handles_exif_rotation_and_equal_stems(run_directory, tmp_path):
    image = Image.open(min(run_directory.glob("data/validation/*/*"))).resize((96, 128))
    rotated_path = save_image(image.transpose(Image.Transpose.ROTATE_90), tmp_path / "b/x.png", exif=create_exif(6))
    paths = [save_image(image, tmp_path / "a/x.png"), save_image(image, tmp_path / "a/x.bmp"), rotated_path]
    invoke_cli("predict", "imagenet_s", run_directory, *paths, "--out", tmp_path / "out")
    mask_names = ("a/x.png.png", "a/x.bmp.png", "b/x.png")
    masks = [np.asarray(Image.open(tmp_path / "out/masks" / name)) for name in mask_names]
    assert all(np.array_equal(mask, masks[0]) for mask in masks)
    invoke_cli("predict", "imagenet_s", run_directory, rotated_path, "data.exif=false", "--out", tmp_path / "stored")
    assert Image.open(tmp_path / "stored/masks/x.png").size == (128, 96)
    assert Image.open(tmp_path / "stored/overlays/x.jpg").width == Image.open(tmp_path / "out/overlays/b/x.jpg").width


def test_upstream_checkpoint_evaluates_and_writes_a_submission(tmp_path):
    weights = write_upstream_checkpoint("vit_small", tmp_path)
    root = tmp_path / "ImageNetS919"
    wordnet_ids = list(read_subset_classes(919))[-2:]
    for split in ("test", "validation"):
        for seed, wordnet_id in enumerate(wordnet_ids):
            save_image(create_image(seed), root / split / wordnet_id / f"v{seed}.JPEG", exif=create_exif(6))
    invoke_cli("predict", "imagenet_s", weights, root / "test", "--out", tmp_path / "out", "method.name=My method")
    with zipfile.ZipFile(tmp_path / "out/submission.zip") as archive:
        assert set(archive.namelist()) == {"method.txt", f"{wordnet_ids[0]}/v0.png", f"{wordnet_ids[1]}/v1.png"}
        method_lines = archive.read("method.txt").decode().splitlines()
        archive.extractall(root / "validation-segmentation")
    assert len(method_lines) == 6
    assert method_lines[0] == "Method name: My method"
    assert evaluate_weights(weights, root)["scores"]["miou"] == 100

    mask_path = root / f"validation-segmentation/{wordnet_ids[0]}/v0.png"
    mask = read_mask(mask_path, False)
    mask[0] = 1000  # ignored
    mask[1] = 255  # a class
    save_image(encode_rgb_mask(mask), mask_path)
    counts = evaluate_weights(weights, root)["counts"]
    assert sum(counts["target"]) == 2 * 40 * 56 - 56
    assert counts["classes"][1] == "tench"


@pytest.mark.exhaustive
def test_demo_reaches_miou_60_on_unseen_data(tmp_path):
    run_process(*build_launch_command(1), "train/imagenet_s.py", "--out", tmp_path)
    invoke_cli("demo-data", "imagenet_s", tmp_path / "unseen", "--seed", 5, "images=600")
    assert evaluate_weights(tmp_path / "best.safetensors", tmp_path / "unseen")["scores"]["miou"] >= 60


@pytest.mark.exhaustive
def test_finetune_on_oxford_pets_reaches_miou_85(tmp_path):
    root = get_external_test_file("samples/images/oxford-iiit-pet")
    run_process(*TRAIN_COMMAND, "pets", "--data", root, "--out", tmp_path / "run", "train.steps=40")
    result = evaluate_weights(tmp_path / "run", root, "--split", "annotations/test.txt")
    assert result["counts"]["classes"] == ["background", "Abyssinian", "Bengal", "american_bulldog"]
    assert result["samples"] == 72
    assert result["scores"]["miou"] >= 85


@pytest.mark.exhaustive
def test_training_with_bf16_and_compilation(run_directory, tmp_path):
    launcher_options = ("--mixed_precision", "bf16", "--dynamo_backend", "aot_eager")
    arguments = (
        "--data",
        run_directory / "data",
        "--out",
        tmp_path / "run",
        "model.backbone=test_vit",
        "train.steps=2",
    )
    run_process(*build_launch_command(1, *launcher_options), "train/imagenet_s.py", *arguments)
    assert read_metrics(tmp_path / "run")[0]["train/skipped_steps"] == 0
    assert evaluate_weights(tmp_path / "run", run_directory / "data")["samples"] == 10
