"""The recipes that size themselves from the data, their crops, and the feature cache."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from accelerate import Accelerator
from PIL import Image

from segwright.common.checkpoint import write_checkpoint
from segwright.common.errors import UserError
from segwright.common.progress import OneTimeCost, ProgressBar
from segwright.data.imagenet_s.config import DataConfig
from segwright.data.imagenet_s.dataset import CropDataset
from segwright.data.imagenet_s.dataset_info import DatasetInfo
from segwright.data.imagenet_s.feature_cache import FeatureDataset, FeatureExtractor
from segwright.data.imagenet_s.preprocess import preprocess_image
from segwright.data.imagenet_s.resolution import choose_min_scale, choose_short_side, measure_thicknesses
from segwright.data.imagenet_s.samples import ImageMaskPair, Split
from segwright.data.imagenet_s.tiles import list_tiles
from segwright.models import read_checkpoint
from segwright.train.engine.config import TrainConfig
from segwright.train.engine.sampler import create_shard_sampler
from segwright.train.recipes.imagenet_s import RECIPES
from segwright.train.sizing.imagenet_s import infer_settings
from support.commands import assert_same_run, build_launch_command, read_metrics, read_outcome, run_process

SMALL_MODEL_SETTINGS = ["model.backbone=test_resnet", "model.pretrained=false", "data.crop_size=48", "train.workers=0"]


def create_line_dataset(directory, sizes, line_width=2, **settings):
    """Return images that are white on a vertical line of class 1, and black elsewhere."""
    pairs = []
    for index, size in enumerate(sizes):
        mask = np.zeros(size, np.uint8)
        mask[:, size[1] // 3 :][:, :line_width] = 1
        pairs.append(ImageMaskPair(str(index), directory / f"{index}.png", directory / f"{index}-mask.png"))
        Image.fromarray(255 * mask).convert("RGB").save(pairs[-1].image_path)
        Image.fromarray(mask).save(pairs[-1].mask_path)
    config = DataConfig(jitter=0, grey=0, blur=0, **settings)
    return CropDataset(Split("train", pairs), config, DatasetInfo(("background", "line")))


def create_cache(source, directory, computed_shapes, data_fingerprint="first"):
    """The features are the maximum of each cell's pixels."""

    def compute_features(images):
        computed_shapes.append(images.shape)
        return F.max_pool2d(images.float(), 16).permute(0, 2, 3, 1)

    extractor = FeatureExtractor(compute_features, lambda height, width: (height // 16, width // 16, 3), 16, 16)
    tiles = list_tiles(source.read_image_sizes(), source.config)
    return FeatureDataset(source, tiles, extractor, directory, 0, data_fingerprint)


def infer_finetune_config(overrides, recipe=RECIPES["finetune"]):
    overrides = overrides | {"data.short_side": 448}
    config = recipe.apply_overrides(overrides)
    setup = SimpleNamespace(recipe_name="finetune", explicit_settings=set(overrides))
    dataset = SimpleNamespace(read_image_sizes=lambda: 20 * [(360, 480)], info=DatasetInfo(("a", "b")))
    return config.apply_overrides(infer_settings(config, setup, dataset) | overrides)


def read_config(run_directory):
    return yaml.safe_load((run_directory / "config.yaml").read_text())


@pytest.mark.parametrize(
    ("size", "line_width", "expected"),
    [
        ((360, 480), 4, 448),
        ((360, 480), 100, 252),
        ((64, 64), 1, 252),
        ((1000, 1500), 3, None),
        ((1000, 1500), 400, 252),
    ],
)
def test_resolution_follows_the_thinnest_class(size, line_width, expected, tmp_path):
    dataset = create_line_dataset(tmp_path, [size], line_width)
    thickness = measure_thicknesses(dataset, Accelerator(cpu=True))[0]
    assert thickness == pytest.approx(line_width / min(size))
    assert choose_short_side(dataset.read_image_sizes(), thickness) == expected


def test_tiny_images_do_not_outweigh_the_thin_lines_of_a_large_one(tmp_path):
    dataset = create_line_dataset(tmp_path, [(1000, 1500), (8, 12), (30, 30)], line_width=3)
    thickness = measure_thicknesses(dataset, Accelerator(cpu=True))[0]
    assert choose_short_side(dataset.read_image_sizes(), thickness) is None


@pytest.mark.parametrize(("small_image_count", "expected"), [(20, None), (400, 448)])
def test_mixed_sizes_keep_their_resolution_if_large_images_have_most_pixels(small_image_count, expected):
    image_sizes = [(4000, 6000), (6000, 4000)] + small_image_count * [(360, 480)]
    assert choose_short_side(image_sizes, min_thickness=3 / 4000) == expected


def test_crops_at_the_own_resolution_keep_a_thin_line(tmp_path):
    dataset = create_line_dataset(tmp_path, [(900, 1200)], short_side=None, crop_size=64, class_crops=1)
    line_widths = set()
    for seed in range(10):
        image, labels = dataset.load_sample(0, np.random.default_rng(seed))
        assert np.array_equal(image[..., 0], 255 * labels)
        line_widths.add(labels[0].sum())
    assert max(line_widths) == 2


@pytest.mark.parametrize(
    ("thicknesses", "image_size", "expected"),
    [
        ([0.01, 0.5], (512, 512), 0.87),
        ([0.01, 0.02, 0.5], (64, 64), 1.25),
        ([0.01, 0.2, 0.5], (360, 480), 0),
        ([], (360, 480), 0),
    ],
)
def test_min_scale_is_set_only_if_all_objects_are_thin(thicknesses, image_size, expected):
    assert choose_min_scale([image_size], thicknesses, short_side=448) == expected


@pytest.mark.parametrize(("image_size", "expected"), [((300, 400), (64, 85)), ((1000, 1500), (200, 300))])
def test_min_scale_limits_the_reduction_of_large_images(image_size, expected):
    pixels = preprocess_image(np.zeros((*image_size, 3), np.uint8), short_side=64, min_scale=0.2)
    assert pixels.shape[:2] == expected


def test_scales_below_one_pad_the_crop_with_ignored_labels(tmp_path):
    dataset = create_line_dataset(tmp_path, [(64, 96)], 8, short_side=64, crop_size=64, scale_range=(0.5, 0.5), flip=0)
    image, labels = dataset.load_sample(0, np.random.default_rng(0))
    expected = np.full((64, 64), -1)
    expected[:32, :48] = 0
    expected[:32, 16:20] = 1
    assert np.array_equal(labels, expected)
    assert np.array_equal(image[..., 0] > 127, expected == 1)


def test_max_windows_selects_a_subset_by_the_seed():
    image_sizes = 10 * [(4000, 6000)]
    config = DataConfig(short_side=None, max_windows=100)
    all_tiles = list_tiles(image_sizes, DataConfig(short_side=None))
    tiles = list_tiles(image_sizes, config, seed=1)
    assert len(set(tiles)) == 100
    assert set(tiles) < set(all_tiles)
    assert {tile.image_index for tile in tiles} == set(range(10))
    assert tiles == list_tiles(image_sizes, config, seed=1)
    assert tiles != list_tiles(image_sizes, config, seed=2)


@pytest.mark.parametrize(
    ("recipe_name", "expected"),
    [
        ("finetune", {"train.steps": 25_000, "data.max_windows": 25_000}),
        ("finetune_gpu", {"train.steps": 50_000}),
    ],
)
def test_inferred_steps_are_bounded(recipe_name, expected):
    config = RECIPES[recipe_name].apply_overrides({"data.short_side": None})
    setup = SimpleNamespace(recipe_name=recipe_name, explicit_settings={"data.short_side"})
    dataset = SimpleNamespace(read_image_sizes=lambda: 20_000 * [(4000, 6000)], info=DatasetInfo(("a", "b")))
    assert infer_settings(config, setup, dataset).items() >= expected.items()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, (112, 16, 8)),
        ({"train.batch_size": 4}, (168, 4, 4)),
        ({"data.cache_gb": 0}, (168, 8, 4)),
        ({"model.pretrained": False}, (168, 8, 4)),
    ],
)
def test_only_cached_features_get_more_and_smaller_crops(overrides, expected):
    config = infer_finetune_config(overrides)
    assert (config.data.crop_size, config.train.batch_size, config.train.micro_batch) == expected


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, "vit_small_patch14_reg4_dinov2.lvd142m"),
        ({"model.pretrained": "facebook/dinov2-small"}, "vit_small_patch14_dinov2.lvd142m"),
        ({"model.head": "linear"}, "vit_small_patch14_dinov2.lvd142m"),
        ({"model.backbone": "resnet18"}, "resnet18"),
    ],
)
def test_backbone_has_registers_unless_other_weights_are_requested(overrides, expected):
    assert infer_finetune_config(overrides).model.backbone == expected


def test_auto_size_keeps_the_backbone_of_another_recipe():
    overrides = {"data.auto_size": True, "model.head": "decoder", "model.pretrained": True}
    assert infer_finetune_config(overrides, RECIPES["demo"]).model.backbone == "test_resnet"


@pytest.mark.parametrize(
    ("line_width", "has_large_class", "expected"),
    [
        (4, True, {"data.short_side": 448}),
        (4, False, {"data.short_side": 448, "data.min_scale": 1.24, "data.window": 597}),
        (100, False, {"data.short_side": 252, "model.global_features": True}),
    ],
)
def test_thickness_selects_min_scale_or_global_features(line_width, has_large_class, expected, tmp_path):
    source = create_line_dataset(tmp_path, [(360, 480)], line_width)
    if has_large_class:
        mask = source.read_labels(0).astype(np.uint8)
        mask[:, 300:] = 2
        Image.fromarray(mask).save(source.split.pairs[0].mask_path)
    dataset = CropDataset(source.split, source.config, DatasetInfo(("background", "line", "area")))
    setup = SimpleNamespace(recipe_name="finetune", explicit_settings=(), accelerator=Accelerator(cpu=True))
    settings = infer_settings(RECIPES["finetune"], setup, dataset)
    assert settings.items() >= expected.items()
    optional_names = {"data.min_scale", "model.global_features"}
    assert settings.keys() & optional_names == expected.keys() & optional_names


def test_remaining_time_excludes_the_warm_up_and_counts_cached_work_once(monkeypatch):
    clock = SimpleNamespace(seconds=0, cost=OneTimeCost())
    monkeypatch.setattr("segwright.common.progress.time", SimpleNamespace(monotonic=lambda: clock.seconds))
    progress_bar = ProgressBar("training", 102, estimate_cost=lambda: clock.cost)
    clock.seconds = 30
    clock.cost = OneTimeCost(spent_seconds=10, remaining_seconds=30)
    progress_bar.restart_estimate()
    progress_bar.advance()
    assert progress_bar.format_remaining_time() == ""
    clock.seconds = 41
    clock.cost = OneTimeCost(spent_seconds=20, remaining_seconds=20)
    progress_bar.advance()
    assert progress_bar.format_remaining_time() == "0:02:00 left"


def test_cache_computes_each_tile_once_within_its_size_and_keeps_crops_aligned(tmp_path):
    settings = {"short_side": None, "window": 96, "crop_size": 64, "class_crops": 0.5, "cache_gb": 4e-4}
    source = create_line_dataset(tmp_path, [(190, 250), (96, 192), (32, 48)], **settings)
    computed_shapes = []
    cache = create_cache(source, tmp_path / "cache", computed_shapes)
    assert len(cache.names) == 6 + 2 + 1
    assert len(cache.shards) > 1
    sampler = create_shard_sampler(TrainConfig(steps=12, batch_size=4, micro_batch=4), cache.shards)
    line_pixel_count = 0
    for step in range(12):
        batch = cache.collate(
            [cache.load_sample(index, np.random.default_rng(seed)) for index, seed in sampler(step, 0)]
        )
        assert torch.equal(batch.images[:, 0].long(), 255 * batch.labels.clamp(min=0).long())
        assert torch.equal(F.max_pool2d(batch.images.float(), 16), batch.features.permute(0, 3, 1, 2).float())
        assert sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*.safetensors")) <= 4e5
        line_pixel_count += (batch.labels == 1).sum()
    assert line_pixel_count > 0
    assert len(computed_shapes) == len(cache.names)
    assert cache.cache_statistics.missing_count == cache.cache_statistics.computed_count == len(cache.names)


def test_cache_of_other_files_is_replaced(tmp_path):
    for line_width in (2, 5):
        source = create_line_dataset(tmp_path, [(64, 64)], line_width, short_side=None, crop_size=64, cache_gb=1)
        cache = create_cache(source, tmp_path / "cache", [], data_fingerprint=str(line_width))
        _, labels, _ = cache.load_sample(0, np.random.default_rng(0))
        assert labels[0].sum() == line_width
        assert len(list((tmp_path / "cache").iterdir())) == 1


def test_cached_crops_of_small_images_have_no_padding(tmp_path):
    source = create_line_dataset(tmp_path, [(48, 64)], short_side=None, crop_size=168, cache_gb=1)
    _, labels, features = create_cache(source, tmp_path / "cache", []).load_sample(0, np.random.default_rng(0))
    assert features.shape == (3, 3, 3)
    assert labels.min() == 0


def test_cache_smaller_than_one_image_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"data\.cache_gb=0 to train without"):
        create_cache(create_line_dataset(tmp_path, [(64, 64)], cache_gb=1e-5), tmp_path / "cache", [])


@pytest.mark.parametrize("process_count", [0, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_cached_run_resumes_exactly_with_its_inferred_settings(process_count, run_directory, tmp_path):
    command = [
        *build_launch_command(process_count),
        "train/imagenet_s.py",
        "finetune",
        "--data",
        run_directory / "data",
    ]
    command += [*SMALL_MODEL_SETTINGS, "train.freeze=backbone", "data.short_side=64", "data.cache_gb=0.001"]
    command += ["train.steps=6", "train.log_every=1"]
    run_process(*command, "--out", tmp_path / "reference")
    run_process(*command, "--out", tmp_path / "resumed", "train.max_minutes=1e-9")
    assert read_outcome(tmp_path / "resumed")["outcome"] == "stopped"
    feature_paths = sorted((tmp_path / "resumed/feature_cache").rglob("*-features.safetensors"))
    for path in feature_paths[::2]:
        path.unlink()
    assert len(feature_paths) >= 8
    run_process(*command, "--out", tmp_path / "resumed")
    assert_same_run(tmp_path / "resumed", tmp_path / "reference")
    assert not (tmp_path / "resumed/feature_cache").exists()
    preprocessing = read_checkpoint(tmp_path / "resumed").metadata.preprocessing
    assert (preprocessing["short_side"], preprocessing["window"]) == (64, 128)


def test_initial_weights_without_a_head_setting_keep_their_linear_head(run_directory, tmp_path):
    initial = read_checkpoint(run_directory)
    model_config = {name: value for name, value in initial.metadata.model_config.items() if name != "head"}
    write_checkpoint(initial.replace_metadata(model_config=model_config), tmp_path / "initial.safetensors")
    command = [sys.executable, "train/imagenet_s.py", "finetune", "--data", run_directory / "data"]
    command += ["--out", tmp_path / "run", f"train.init={tmp_path / 'initial.safetensors'}", "train.workers=0"]
    run_process(*command, "train.max_minutes=1e-9")
    config = read_config(tmp_path / "run")
    assert (config["model"]["head"], config["optimizer"]["trained_layers"]) == ("linear", 4)
    assert config["train"]["steps"] == 100


@pytest.mark.slow
def test_inferred_steps_replace_the_epochs_of_a_published_recipe(run_directory, tmp_path):
    command = [sys.executable, "train/imagenet_s.py", "resnet50_d32", "--data", run_directory / "data"]
    command += ["--out", tmp_path, *SMALL_MODEL_SETTINGS, "train.batch_size=8", "train.micro_batch=8"]
    run_process(*command, "data.auto_size=true", "train.max_minutes=1e-9")
    train_settings = read_config(tmp_path)["train"]
    assert train_settings["epochs"] is None
    assert train_settings["steps"] >= 100


@pytest.mark.exhaustive
def test_initial_decoder_without_a_width_setting_keeps_its_width(run_directory, tmp_path):
    command = [sys.executable, "train/imagenet_s.py", "finetune", "--data", run_directory / "data"]
    command += ["train.steps=1", "data.short_side=64", *SMALL_MODEL_SETTINGS]
    run_process(*command, "--out", tmp_path / "first", "model.decoder_width=128")
    initial = read_checkpoint(tmp_path / "first")
    model_config = {name: value for name, value in initial.metadata.model_config.items() if name != "decoder_width"}
    write_checkpoint(initial.replace_metadata(model_config=model_config), tmp_path / "initial.safetensors")
    run_process(*command, "--out", tmp_path / "second", f"train.init={tmp_path / 'initial.safetensors'}")
    assert read_config(tmp_path / "second")["model"]["decoder_width"] == 128


@pytest.mark.exhaustive
def test_gpu_recipe_trains_the_backbone_of_its_initial_decoder(run_directory, tmp_path):
    script = [sys.executable, "train/imagenet_s.py"]
    settings = ["--data", run_directory / "data", "train.steps=3", "data.short_side=64"]
    run_process(*script, "finetune", "--out", tmp_path / "first", *settings, *SMALL_MODEL_SETTINGS)
    run_process(*script, "finetune_gpu", "--out", tmp_path / "second", *settings, f"train.init={tmp_path / 'first'}")
    assert read_metrics(tmp_path / "second")[0]["val/miou"] > 0
    first = read_checkpoint(tmp_path / "first").state_dict
    second = read_checkpoint(tmp_path / "second/last.safetensors").state_dict
    assert not torch.equal(first["backbone.conv1.0.weight"], second["backbone.conv1.0.weight"])
