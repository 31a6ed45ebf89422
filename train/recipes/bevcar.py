"""BEVCar's training configuration and its named recipes."""

from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from segwright.data.bevcar.config import DataConfig
from segwright.data.bevcar.synthetic.scenes import DEFAULT_SCENE_COUNT
from segwright.evaluate.bevcar.config import BevEvalConfig
from segwright.models.bevcar.config import BevModelConfig
from segwright.models.bevcar.pretrained import PRETRAINED_BACKBONES
from segwright.train.engine.config import RunConfig
from segwright.train.engine.optim import Fraction, OptimizerConfig


class BevOptimizerConfig(OptimizerConfig):
    """The defaults are the published values."""

    lr: PositiveFloat = 3e-4
    weight_decay: NonNegativeFloat = 1e-7
    clip: PositiveFloat | None = 5
    schedule: Literal["one_cycle", "cosine", "constant"] = "one_cycle"
    warmup: Fraction | None = 0.05
    extra_steps: NonNegativeInt = 100


class BEVCarConfig(RunConfig):
    model: BevModelConfig = BevModelConfig()
    data: DataConfig = DataConfig()
    optimizer: BevOptimizerConfig = BevOptimizerConfig()
    eval: BevEvalConfig = BevEvalConfig()

    inherited_settings = ("model", "data.image_size", "data.sweeps", "data.radar_filter")
    non_inherited_settings = (
        "model.task",
        "model.class_names",
        "model.pretrained",
        "model.freeze_vit",
        "model.dropout",
        "model.flips",
        "model.learn_loss_weights",
        "model.recompute",
    )


_PUBLISHED = BEVCarConfig().apply_overrides(
    {
        "model": {"pretrained": PRETRAINED_BACKBONES["dinov2_base"], "learn_loss_weights": True},
        # The authors released step 50,000.
        "train": {"steps": 75_000, "keep_steps": [50_000], "batch_size": 40, "seed": 125, "eval_every": 5_000},
    }
)

_DEMO = BEVCarConfig().apply_overrides(
    {
        "model": {
            "grid": {"cells": 48, "reach": 24, "top": 0, "bottom": 4},
            "encoder": "resnet18",
            "resnet_width": 16,
            "voxel_rows": 256,
            "width": 32,
            "heads": 2,
            "layers": 1,
            "feed_forward_width": 64,
            "transposed_attention": False,
            "dropout": 0,
            "flips": False,
        },
        "data": {"generated_scenes": DEFAULT_SCENE_COUNT, "image_size": [64, 128], "sweeps": 2, "random_crop": False},
        "optimizer": {"lr": 2e-3, "extra_steps": 0},
        "train": {"steps": 500, "batch_size": 2, "workers": 0, "log_every": 50, "eval_every": 250},
    }
)

_RESNET = _PUBLISHED.apply_overrides(
    {"model": {"encoder": "resnet101", "pretrained": PRETRAINED_BACKBONES["resnet101"]}}
)

_FINETUNE = BEVCarConfig().apply_overrides(
    {
        "model": {"pretrained": PRETRAINED_BACKBONES["dinov2_base"], "recompute": True},
        # The published peak. The demo's model gains from more, but the authors' weights were never trained above it.
        "optimizer": {"lr": 3e-4, "extra_steps": 0},
        "train": {"steps": 2000, "batch_size": 4, "log_every": 20, "eval_every": 250},
    }
)

RECIPES = {
    "demo": _DEMO,
    "finetune": _FINETUNE,
    "bevcar": _PUBLISHED,
    "bevcar_resnet": _RESNET,
    "cam_only": _PUBLISHED.apply_overrides({"model.radar": "none"}),
    "simple_lift_fuse": _PUBLISHED.apply_overrides({"model.architecture": "simple_lift_fuse"}),
    "simple_bev": _RESNET.apply_overrides(
        {"model": {"architecture": "simple_bev", "multi_scale": False, "radar": "grid"}}
    ),
}
