"""`data.auto_size`: the settings of the fine-tuning recipes that depend on the data and on the model."""

import math
from collections.abc import Sequence
from typing import Any

from segwright.data.imagenet_s.config import MAX_IMAGE_LENGTH
from segwright.data.imagenet_s.dataset import CropDataset
from segwright.data.imagenet_s.preprocess import DEFAULT_WINDOW, compute_input_size
from segwright.data.imagenet_s.resolution import (
    MAX_SHORT_SIDE,
    MIN_SHORT_SIDE,
    choose_min_scale,
    choose_short_side,
    measure_thicknesses,
)
from segwright.data.imagenet_s.tiles import measure_tiles
from segwright.train.engine.config import LENGTH_SETTINGS
from segwright.train.engine.setup import RunSetup
from segwright.train.recipes.imagenet_s import RECIPES, ImageNetSConfig

# The length of a run grows with the square root of the training pixels at the model's resolution.
STEPS_PER_ROOT_MEGAPIXEL = 130
GPU_STEPS_PER_ROOT_MEGAPIXEL = 500
MIN_STEPS = 300
MAX_STEPS = 25_000
MAX_GPU_STEPS = 50_000
GPU_VALIDATION_COUNT = 10
LINEAR_EPOCHS = 8
MIN_LINEAR_STEPS = 100

# A linear head has too little capacity for a frozen backbone, so the last four layers train with it.
_LINEAR_HEAD_SETTINGS = {
    "model.sub_pixels": 4,
    "data.crop_size": 224,
    "data.scale_range": None,
    "data.min_area": 0.35,
    "data.flip": 0.5,
    "optimizer.name": "adamw",
    "optimizer.lr": 2e-3,
    "optimizer.schedule": "cosine",
    "optimizer.weight_decay": 0.05,
    "optimizer.backbone_scale": 0.02,
    "optimizer.trained_layers": 4,
    "optimizer.clip": 1,
    "loss.cross_entropy": 1,
    "loss.lovasz": 0,
    "train.log_every": 10,
    "train.eval_epochs": [2, 4, 6],
}
# Cached features already hold the context of their whole image, so crops can be small. More crops in a micro-batch
# give its Lovász loss more classes, and its batch norms better statistics.
_CACHED_FEATURE_SETTINGS = {"data.crop_size": 112, "train.batch_size": 16, "train.micro_batch": 8}
# Its frozen features generalize better. It is inferred, so that `model.pretrained` still takes a plain DINOv2.
_REGISTER_BACKBONE = "vit_small_patch14_reg4_dinov2.lvd142m"
_RANDOM_BACKBONE_SETTINGS = {
    "optimizer.trained_layers": None,
    "optimizer.backbone_scale": 0.25,
    "optimizer.layer_decay": 1,
}


def infer_settings(config: ImageNetSConfig, setup: RunSetup, dataset: CropDataset) -> dict[str, Any]:
    """Return dotted settings for `RunSetup.apply_inferred_settings`. All ranks must call this."""
    is_gpu_recipe = setup.recipe_name == "finetune_gpu"
    is_linear_recipe = config.model.head == "linear" and not is_gpu_recipe
    image_sizes = dataset.read_image_sizes()
    settings = _infer_resolution(config, setup, dataset, image_sizes, is_linear_recipe)
    explicit_names = settings.keys() & setup.explicit_settings
    data_config = config.apply_overrides({name: settings[name] for name in settings.keys() - explicit_names}).data
    short_side = data_config.short_side
    tile_count, pixel_count = measure_tiles(image_sizes, data_config)
    explicit_steps = config.train.get_total_steps(len(image_sizes)) if _has_explicit_length(setup) else None

    if config.model.head == "decoder":
        settings["data.max_res"] = 0
        settings["model.sub_pixels"] = _choose_sub_pixels(len(dataset.info.class_names), short_side)
    if is_linear_recipe:
        settings |= _LINEAR_HEAD_SETTINGS
        steps = max(config.train.get_last_step_of_epoch(LINEAR_EPOCHS, tile_count), MIN_LINEAR_STEPS)
        steps = min(steps, MAX_STEPS)
    elif is_gpu_recipe:
        steps = min(_count_steps(pixel_count, GPU_STEPS_PER_ROOT_MEGAPIXEL), MAX_GPU_STEPS)
        settings["data.crop_size"] = min(short_side or settings["data.window"], MAX_SHORT_SIDE)
        settings["train.eval_every"] = math.ceil((explicit_steps or steps) / GPU_VALIDATION_COUNT)
    else:
        has_finetune_backbone = config.model.backbone == RECIPES["finetune"].model.backbone
        if has_finetune_backbone and config.model.pretrained is True and not config.train.init:
            settings["model.backbone"] = _REGISTER_BACKBONE
        if _uses_feature_cache(config) and _CACHED_FEATURE_SETTINGS.keys().isdisjoint(setup.explicit_settings):
            settings |= _CACHED_FEATURE_SETTINGS
            config = config.apply_overrides(_CACHED_FEATURE_SETTINGS)
        steps_per_pass = math.ceil(pixel_count / (config.train.batch_size * config.data.crop_size**2))
        steps = _count_steps(pixel_count, STEPS_PER_ROOT_MEGAPIXEL)
        steps = min(max(steps, steps_per_pass), MAX_STEPS)
        # The features of a window cost more than a step, so a run computes only as many as its crops can cover.
        max_windows = max(tile_count * MAX_STEPS // steps_per_pass, len(image_sizes))
        if max_windows < tile_count:
            settings["data.max_windows"] = max_windows
    if _has_random_backbone(config):
        settings |= _RANDOM_BACKBONE_SETTINGS
    return settings | {"train.steps": steps}


def _infer_resolution(
    config: ImageNetSConfig,
    setup: RunSetup,
    dataset: CropDataset,
    image_sizes: Sequence[tuple[int, int]],
    is_linear_recipe: bool,
) -> dict[str, Any]:
    """Return the dotted settings that depend on the thickness of the objects."""
    if "data.short_side" in setup.explicit_settings:
        return _get_input_settings(config.data.short_side)
    thicknesses = measure_thicknesses(dataset, setup.accelerator)
    short_side = choose_short_side(image_sizes, min(thicknesses, default=math.inf))
    if is_linear_recipe and short_side is not None:
        short_side = config.data.short_side
    settings = _get_input_settings(short_side)
    if short_side is None or config.model.head != "decoder":
        return settings
    if min_scale := choose_min_scale(image_sizes, thicknesses, short_side):
        settings["data.min_scale"] = min_scale
        # The windows of a larger image get the size of the training inputs.
        max_length = max(max(compute_input_size(size, short_side)) for size in image_sizes)
        settings["data.window"] = min(settings["data.window"], max_length)
    elif short_side == MIN_SHORT_SIDE:
        settings["model.global_features"] = True  # the class of a large object often depends on all of it
    return settings


def _get_input_settings(short_side: int | None) -> dict[str, Any]:
    window = DEFAULT_WINDOW if short_side is None else min(2 * short_side, MAX_IMAGE_LENGTH)  # splits only a panorama
    return {"data.short_side": short_side, "data.window": window}


def _has_random_backbone(config: ImageNetSConfig) -> bool:
    return not config.model.pretrained and not config.train.init


def _uses_feature_cache(config: ImageNetSConfig) -> bool:
    return config.optimizer.trained_layers == 0 and config.data.cache_gb > 0 and not _has_random_backbone(config)


def _has_explicit_length(setup: RunSetup) -> bool:
    return any(name in setup.explicit_settings for name in LENGTH_SETTINGS)


def _count_steps(pixel_count: int, steps_per_root_megapixel: int) -> int:
    return max(round(steps_per_root_megapixel * math.sqrt(pixel_count / 1e6) / 50) * 50, MIN_STEPS)


def _choose_sub_pixels(class_count: int, short_side: int | None) -> int:
    """Return the decoder's last upscale factor. With 4 each pixel has its own logits, which suits few classes."""
    if class_count > 64:
        return 1
    return 4 if short_side is None and class_count <= 16 else 2
