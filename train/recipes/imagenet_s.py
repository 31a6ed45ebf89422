"""The settings of an image segmentation run, and its named recipes."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from segwright.common.checkpoint import ModelMetadata
from segwright.data.imagenet_s.config import DataConfig
from segwright.data.imagenet_s.mask_summary import WHITE_VALUES
from segwright.data.imagenet_s.synthetic import DEFAULT_IMAGE_COUNT
from segwright.models.imagenet_s.config import SegmenterConfig
from segwright.models.imagenet_s.parameter_groups import ParameterGroupConfig
from segwright.models.losses import LossConfig
from segwright.train.engine.config import RunConfig, TrainConfig
from segwright.train.engine.optim import Fraction, OptimizerConfig


class ImageNetSOptimizerConfig(ParameterGroupConfig, OptimizerConfig):
    """By default, AdamW with a linear warm-up from 0 and a cosine decay, as in the authors' code."""

    lr: PositiveFloat = 5e-4
    """The peak learning rate of the head."""
    schedule: Literal["cosine", "one_cycle", "constant"] = "cosine"
    """The shape of the learning rate schedule."""
    warmup: Fraction | None = 0.05
    """The fraction of the run before the peak learning rate."""
    min_lr: NonNegativeFloat = 1e-6
    """The final learning rate of the cosine schedule."""
    search_epochs: tuple[PositiveInt, ...] = (10, 20, 30)
    """The epochs after which `model.rf_mode=search` updates its dilations."""

    cosine_step_offset: ClassVar[int] = 0


class ImageNetSConfig(RunConfig):
    """All settings of train/imagenet_s.py."""

    train: TrainConfig = TrainConfig(batch_size=8, micro_batch=8, sync_batch_norm=False)
    model: SegmenterConfig = SegmenterConfig()
    data: DataConfig = DataConfig()
    optimizer: ImageNetSOptimizerConfig = ImageNetSOptimizerConfig()
    loss: LossConfig = LossConfig()

    inheriting_recipes = ("finetune", "finetune_gpu", "pets")
    inherited_settings = (
        "model.architecture",
        "model.head",
        "model.backbone",
        "model.output_stride",
        "model.sub_pixels",
        "model.decoder_width",
        "model.global_features",
        "model.global_class_token",
        "model.rf_mode",
    )
    guard_remedies: ClassVar[Mapping[str, str]] = {
        "data.values": "Set data.ignore=255 to keep its labels, state the new data.values to correct them"
    }

    def list_guard_settings(
        self, metadata: ModelMetadata, stored: Mapping[str, Any], current: Mapping[str, Any]
    ) -> list[str]:
        """Return the settings of `current` that give a run of 0.1.0 its value range, or the meaning of white masks."""
        if metadata.training_record is not None:  # every later release stores one
            return []
        white_values = {str(value) for value in WHITE_VALUES}
        names = []
        if stored.get("data.value_range") is None and current.get("data.value_range"):
            names.append("data.value_range")
        if stored.get("data.ignore") == "auto" and str(current.get("data.ignore")) in white_values:
            names.append("data.ignore")
        mask_values = set(current.get("data.values") or ())
        if stored.get("data.values") == {} and mask_values and mask_values.issubset(white_values):
            names.append("data.values")
        return names


_DEMO = ImageNetSConfig().apply_overrides(
    {
        "model": {"backbone": "test_resnet", "pretrained": False, "output_stride": 16},
        "data": {"generated_images": DEFAULT_IMAGE_COUNT, "short_side": 96, "crop_size": 96, "min_area": 0.7},
        "data.jitter": 0,
        "data.grey": 0,
        "data.blur": 0,
        "optimizer": {"lr": 6e-3},
        "train": {"steps": 600, "batch_size": 16, "micro_batch": 8, "workers": 0, "eval_every": 300},
    }
)

# `data.auto_size` completes these two; see `train/sizing/imagenet_s.py`.
_FINETUNE = (
    ImageNetSConfig()
    .apply_overrides(
        {
            "model": {"backbone": "vit_small_patch14_dinov2.lvd142m", "head": "decoder", "sub_pixels": 2},
            "model.decoder_width": 192,
            "model.global_class_token": True,
            "data": {"auto_size": True, "cache_gb": 4, "crop_size": 168, "class_crops": 0.75, "flip": 0},
            "optimizer": {
                "name": "muon",
                "lr": 8e-3,
                "weight_decay": 0.1,
                "schedule": "one_cycle",
                "trained_layers": 0,
            },
            "loss": {"cross_entropy": 0.5, "lovasz": 1},
            "train": {"micro_batch": 4, "workers": 2, "log_every": 50},
        }
    )
    .apply_overrides(
        # These take effect only if a setting makes the backbone train.
        {
            "data": {"scale_range": [0.8, 1.25], "jitter": 0.2, "grey": 0, "blur": 0},
            "optimizer": {"backbone_scale": 0.005, "layer_decay": 0.8},
        }
    )
)

_FINETUNE_GPU = ImageNetSConfig().apply_overrides(
    {
        "model": _FINETUNE.model.model_dump() | {"drop_path": 0.1},
        "data": {
            "auto_size": True,
            "scale_range": [0.5, 2],
            "class_crops": 0.5,
            "jitter": 0.4,
            "grey": 0.05,
            "blur": 0.2,
        },
        "optimizer": {"lr": 2e-3, "backbone_scale": 0.02, "layer_decay": 0.9, "clip": 1},
        "loss": _FINETUNE.loss.model_dump(),
        "train": {"batch_size": 16, "micro_batch": 4, "workers": 8, "log_every": 50},
    }
)

_PETS_DATA_OVERRIDES = {
    "masks": "annotations/trimaps",
    "train_split": "annotations/trainval.txt",
    "values": {1: "from_name", 2: 0, 3: "ignore"},
}


def _create_published_recipe(
    backbone: str, pretrained: str | bool, lr: float, layer_decay: float, **model_overrides: Any
) -> ImageNetSConfig:
    """Return the recipe for one row of the authors' results table."""
    is_resnet = backbone == "resnet50"
    weight_decay = 5e-4 if is_resnet else 0.05
    drop_path = 0 if is_resnet else 0.1
    model = {"backbone": backbone, "pretrained": pretrained, "keep_final_norm": False, "drop_path": drop_path}
    return ImageNetSConfig().apply_overrides(
        {
            "model": model | model_overrides,
            "optimizer": {"lr": lr, "lr_batch": 256, "layer_decay": layer_decay, "weight_decay": weight_decay},
            "train": {"steps": None, "epochs": 100, "batch_size": 256, "micro_batch": 32, "log_every": 20},
            "train.eval_epochs": [1, 20, 40, 60, 80],
            "train.workers": 8,
        }
    )


_VIT_B = "vit_base_patch16_224"
_VIT_S = "vit_small_patch16_224"
_CONVNEXT_T = "convnext_tiny"
_MAE_URL = "https://dl.fbaipublicfiles.com/mae"
_SERE_URL = "https://github.com/LUSSeg/ImageNetSegModel/releases/download/vit"
_PASS_URL = "https://github.com/LUSSeg/PASS/releases/download/pass/pass919_pretrained.pth.tar"
_CONVNEXT_URL = "https://dl.fbaipublicfiles.com/convnext/convnext_tiny_1k_224_ema.pth"

RECIPES = {
    "demo": _DEMO,
    "finetune": _FINETUNE,
    "finetune_gpu": _FINETUNE_GPU,
    "pets": _FINETUNE.apply_overrides({"data": _PETS_DATA_OVERRIDES}),
    "vit_base_mae": _create_published_recipe(_VIT_B, f"{_MAE_URL}/pretrain/mae_pretrain_vit_base.pth", 5e-4, 0.6),
    "vit_base_mae_supervised": _create_published_recipe(
        _VIT_B, f"{_MAE_URL}/finetune/mae_finetuned_vit_base.pth", 1e-4, 0.4
    ),
    "vit_small_sere": _create_published_recipe(_VIT_S, f"{_SERE_URL}/sere_pretrained_vit_small_ep100.pth", 5e-4, 0.5),
    "vit_small_sere_supervised": _create_published_recipe(
        _VIT_S, f"{_SERE_URL}/sere_finetuned_vit_small_ep100.pth", 5e-4, 0.5
    ),
    "resnet50_d32": _create_published_recipe("resnet50", _PASS_URL, 5e-4, 0.4),
    "resnet50_d16": _create_published_recipe("resnet50", _PASS_URL, 5e-4, 0.45, output_stride=16),
    "convnext_tiny": _create_published_recipe(_CONVNEXT_T, _CONVNEXT_URL, 2.5e-4, 0.6, drop_path=0.2),
    "rfsearch": _create_published_recipe(_CONVNEXT_T, _CONVNEXT_URL, 2.5e-4, 0.6, drop_path=0.2, rf_mode="search"),
    "rfsingle": _create_published_recipe(_CONVNEXT_T, _CONVNEXT_URL, 2.5e-4, 0.6, drop_path=0.2, rf_mode="single"),
    "rfmultiple": _create_published_recipe(_CONVNEXT_T, _CONVNEXT_URL, 2.5e-4, 0.55, rf_mode="multiple"),
    "rfmerge": _create_published_recipe(
        _CONVNEXT_T, False, 2.5e-4, 0.55, drop_path=0.2, rf_mode="merge"
    ).apply_overrides({"optimizer.rf_layer_decay": 1}),
}
