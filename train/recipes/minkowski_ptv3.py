"""The settings of the recipes for Point Transformer V3. `minkowski.py` applies them to its config class."""

from typing import Any

from segwright.data.minkowski.benchmarks import PTV3_NUSCENES, PTV3_S3DIS, PTV3_SCANNET, SONATA_SCANNET, UTONIA_SCANNET
from segwright.data.minkowski.config import DataConfig

type Overrides = dict[str, Any]

_FROZEN_BACKBONE = {"train.freeze": "backbone"}
_FROZEN_ENCODER = {"train.freeze": "backbone.embedding,backbone.enc"}


def create_optimizer_settings(lr: float, weight_decay: float, final_fraction: float = 1e-4) -> Overrides:
    """Return the published optimizer and loss, with the peak rate `lr` that ends at `final_fraction` of it."""
    return {
        "optimizer.name": "adamw",
        "optimizer.lr": lr,
        "optimizer.weight_decay": weight_decay,
        "optimizer.schedule": "cosine_cycle",
        "optimizer.min_lr": float(f"{lr * final_fraction:.3g}"),
        "optimizer.block_scale": 0.1,
        "loss.lovasz": 1,
    }


def _create_training_settings(epochs: int, validation_count: int, batch_size: int, micro_batch: int = 3) -> Overrides:
    return {
        "model.architecture": "ptv3",
        "train": {"steps": None, "epochs": epochs, "batch_size": batch_size, "micro_batch": micro_batch},
        "train.eval_every_epochs": epochs // validation_count,
        "train.sync_batch_norm": False,
        "train.monitor": "max val/point_miou",
        "train.workers": 8,
    }


ENCODER_OPTIMIZER = create_optimizer_settings(0.002, 0.02) | {"optimizer.clip": 3}
_ROOM_OPTIMIZER = create_optimizer_settings(0.006, 0.05)
_PUBLISHED_NETWORK = {"model.release": "v1.5.1"}
_S3DIS_NETWORK = _PUBLISHED_NETWORK | {"model.patch_size": 128, "model.position_bias": True}
_NUSCENES_OPTIMIZER = create_optimizer_settings(0.002, 0.005, 1e-3) | {"optimizer.warmup": 0.04}
_SCANNET_ENCODER = _create_training_settings(800, 100, 24) | ENCODER_OPTIMIZER
_SCANNET_UTONIA = _SCANNET_ENCODER | _create_training_settings(800, 100, 64, 4) | create_optimizer_settings(0.001, 0.01)

# Name → the data settings, and the others
BENCHMARK_RECIPES: dict[str, tuple[DataConfig, Overrides]] = {
    "ptv3_scannet": (PTV3_SCANNET, _create_training_settings(800, 100, 12) | _ROOM_OPTIMIZER | _PUBLISHED_NETWORK),
    "ptv3_s3dis": (PTV3_S3DIS, _create_training_settings(3000, 100, 12) | _ROOM_OPTIMIZER | _S3DIS_NETWORK),
    "ptv3_nuscenes": (PTV3_NUSCENES, _create_training_settings(50, 50, 12) | _NUSCENES_OPTIMIZER | _PUBLISHED_NETWORK),
    "scannet_linear": (SONATA_SCANNET, _SCANNET_ENCODER | _FROZEN_BACKBONE),
    "scannet_decoder": (SONATA_SCANNET, _SCANNET_ENCODER | _FROZEN_ENCODER),
    "scannet_full": (SONATA_SCANNET, _SCANNET_ENCODER),
    "scannet_full_utonia": (UTONIA_SCANNET, _SCANNET_UTONIA),
}
# Name → the settings that differ from those of `finetune`
FINETUNE_RECIPES: dict[str, Overrides] = {"finetune_linear": _FROZEN_BACKBONE, "finetune_decoder": _FROZEN_ENCODER}

LINEAR_RECIPES = ("finetune_linear", "scannet_linear")
DECODER_RECIPES = ("finetune_decoder", "scannet_decoder", "scannet_full", "scannet_full_utonia")
ENCODER_RECIPES = (*LINEAR_RECIPES, *DECODER_RECIPES)  # these need `train.init`
