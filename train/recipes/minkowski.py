"""The training settings of point cloud segmentation, and its named recipes."""

from typing import Any, Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from segwright.data.minkowski.benchmarks import S3DIS, SCANNET, SYNTHIA
from segwright.data.minkowski.config import DataConfig
from segwright.data.minkowski.synthetic import DEFAULT_ROOM_COUNT, SYNTHETIC_CLASSES
from segwright.evaluate.minkowski.config import SceneEvalConfig
from segwright.models.losses import LossConfig
from segwright.models.minkowski.config import MinkowskiUNetConfig
from segwright.models.minkowski.registry import MODELS
from segwright.models.spec import apply_overrides_with_architecture
from segwright.train.engine.config import RunConfig
from segwright.train.engine.optim import Fraction, OptimizerConfig
from segwright.train.recipes.minkowski_ptv3 import BENCHMARK_RECIPES, ENCODER_RECIPES, FINETUNE_RECIPES


class MinkowskiOptimizerConfig(OptimizerConfig):
    """The defaults and the schedules "poly", "squared", "step" and "exp" are those of the upstream code."""

    name: Literal["adamw", "adam", "sgd"] = "sgd"
    """The optimizer."""
    lr: PositiveFloat = 0.1
    """The peak learning rate."""
    weight_decay: NonNegativeFloat = 1e-4
    """The weight decay of every parameter."""
    dampening: Fraction = 0.1
    """The dampening of SGD's momentum."""
    schedule: Literal["poly", "squared", "step", "exp", "cosine", "one_cycle", "cosine_cycle", "constant"] = "poly"
    """`poly`, `squared`, `step` and `exp` are the Minkowski authors' decays. `cosine_cycle` is Point Transformer V3's
    one-cycle schedule: along cosines, the rate goes from a tenth of `optimizer.lr` to it and to `optimizer.min_lr`, and
    the momentum from 0.95 to 0.85 and back."""
    step_size: PositiveInt = 20_000
    """The schedule `step` divides the learning rate by 10 after each interval of this many steps."""
    crf_scale: PositiveFloat = 1
    """The factor on the learning rate of the CRF."""
    block_scale: PositiveFloat = 1
    """The factor on the learning rate inside the blocks of Point Transformer V3."""

    def compute_decay(self, step: int, total_steps: int, epoch: int) -> float:
        if self.schedule == "step":
            return 0.1 ** (step // self.step_size)
        if self.schedule == "exp":
            return float(0.95 ** (step / 445))
        power = 2 if self.schedule == "squared" else 0.9
        return float((1 - step / (total_steps + 1)) ** power)


class MinkowskiConfig(RunConfig):
    model: MinkowskiUNetConfig = MinkowskiUNetConfig()
    data: DataConfig = DataConfig()
    optimizer: MinkowskiOptimizerConfig = MinkowskiOptimizerConfig()
    loss: LossConfig = LossConfig()
    eval: SceneEvalConfig = SceneEvalConfig()

    infers_batch_size = True
    inheriting_recipes = ("finetune", *ENCODER_RECIPES)
    inherited_settings = (
        *("model", "data.features", "data.normalise_colour", "data.colour_range"),
        *("data.fields", "data.field_scaling", "data.field_limit", "data.geometry"),
        *("data.sampling", "data.centre", "data.xyz_per_voxel", "data.normals"),
    )
    non_inherited_settings = ("model.decoder",)  # see `adapt_ptv3_settings`


_FINETUNE = MinkowskiConfig().apply_overrides(
    {
        "model": {"name": "Res16UNet14A", "width": 0.5},
        "data": {"unit": "auto", "class_file": "auto"},
        "data.augment": {"most_points": 40_000, "least_share": 0.05, "no_colour": 0.1},
        "optimizer": {"name": "adam", "lr": 4e-3},
        "train": {"steps": 400, "batch_size": 4, "micro_batch": 4, "workers": 2, "log_every": 50, "eval_every": 100},
    }
)

# What replaces the U-Net's values if the model is `point_mlp`; see train/sizing/minkowski.py
POINT_MLP_SETTINGS: dict[str, Any] = {
    "data.fields": ["auto"],
    "data.geometry": True,
    "data.augment.scale": 0.15,
    "data.augment.contrast": 0,
    "optimizer.name": "adamw",
    "optimizer.lr": 4e-3,
    "optimizer.weight_decay": 0.05,
    "optimizer.schedule": "cosine",
    "loss.lovasz": 2,
    "train.workers": 0,
    "train.log_every": 100,
    "train.eval_every": 0,  # one strip is too small to select among checkpoints
}

_DEMO = _FINETUNE.apply_overrides(
    {
        "model.width": 0.25,
        "data": {"generated_rooms": DEFAULT_ROOM_COUNT, "voxel": 0.1, "classes": SYNTHETIC_CLASSES},
        "data.augment.least_share": 1,
        "optimizer.lr": 1e-2,
        "train": {"steps": 200, "micro_batch": 1, "workers": 0},
    }
)


def _create_published_recipe(data: DataConfig, batch_size: int, steps: int, **model: Any) -> MinkowskiConfig:
    train = {"steps": steps, "batch_size": batch_size, "micro_batch": batch_size, "log_every": 40, "eval_every": 1000}
    return MinkowskiConfig(data=data).apply_overrides({"model": model, "train": train, "train.workers": 8})


_SYNTHIA_4D = SYNTHIA.apply_overrides({"augment.voxel_limit": 1_500_000})

RECIPES = {
    "demo": _DEMO,
    "finetune": _FINETUNE,
    "scannet": _create_published_recipe(SCANNET, 9, 120_000, name="Res16UNet34C"),
    "s3dis": _create_published_recipe(S3DIS, 6, 60_000, name="Res16UNet18", stem=5),
    "synthia": _create_published_recipe(SYNTHIA, 9, 120_000, name="Res16UNet14A"),
    "synthia_4d": _create_published_recipe(_SYNTHIA_4D, 9, 120_000, name="STRes16UNet14A"),
    **{name: _FINETUNE.apply_overrides(overrides) for name, overrides in FINETUNE_RECIPES.items()},
    **{
        name: apply_overrides_with_architecture(MinkowskiConfig(data=data), overrides, MODELS)
        for name, (data, overrides) in BENCHMARK_RECIPES.items()
    },
}
