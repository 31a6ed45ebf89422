"""The settings of an ESR run, and its named recipes."""

from typing import Any

from segwright.data.esr.config import DataConfig
from segwright.data.esr.streams import StreamConfig
from segwright.data.esr.synthetic import DEFAULT_SCENE_COUNT
from segwright.evaluate.esr.config import ESREvalConfig
from segwright.models.esr.bmcnet.convert import DATA_SETTINGS as BMCNET_DATA_SETTINGS
from segwright.models.esr.config import ESRModelConfig
from segwright.models.esr.registry import MODELS
from segwright.models.spec import apply_overrides_with_architecture
from segwright.train.engine.config import RunConfig
from segwright.train.engine.torch_optim import ScheduleConfig, TorchOptimizerConfig


class ESRConfig(RunConfig):
    """All settings of a run."""

    model: ESRModelConfig = ESRModelConfig()
    data: DataConfig = DataConfig()
    val_data: dict[str, Any] = {}  # noqa: RUF012
    """Overrides of `data` for validation, such as `val_data.window=1024`."""
    stream: StreamConfig = StreamConfig()
    optimizer: TorchOptimizerConfig = TorchOptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    eval: ESREvalConfig = ESREvalConfig(scores=("mse",))
    quick_start: bool = False
    """Pass gradients straight through the last ReLU, and start the architecture `esr` as a blur of its input."""
    log_loss: bool = False
    """Minimize the logarithm of each sample's MSE, so that sparse and dense samples count the same."""

    inherited_settings = ("model", "model.architecture", "data.scale")


_PUBLISHED = ESRConfig().apply_overrides(
    {
        "model.basech": 8,
        "data": {"level": "down16", "window": 2048, "overlap": 1024},
        "optimizer.args": {"weight_decay": 1e-4, "amsgrad": True},
        "schedule": {"name": "ExponentialLR", "args": {"gamma": 0.95}, "every": 4000, "floor": 1e-4},
        "train": {"steps": 10**10, "batch_size": 2, "micro_batch": 2, "seed": 123, "log_every": 50, "eval_every": 1000},
        "train.monitor": "min val/loss",
        "eval.protocol": "sequences",
    }
)

_BMCNET = apply_overrides_with_architecture(
    _PUBLISHED,
    {
        "model": {"architecture": "bmcnet", "flip_rows": True},
        "data.scale": 4,
        "optimizer": {"lr": 1e-4, "args.weight_decay": 1e-5},
        "schedule.floor": 1e-5,
        "train": {"steps": 100_000, "seed": 3407, "save_every": 5000},
    },
    MODELS,
)

_SHORT_RUN = ESRConfig().apply_overrides(
    {
        "quick_start": True,
        "data": {"step": 1, "augment.crop": 64},
        "optimizer.clip": 1,
        "train": {"steps": 1500, "batch_size": 4, "micro_batch": 4, "workers": 0, "log_every": 100, "eval_every": 500},
        "train.monitor": "min val/mse",
    }
)

_FINETUNE = apply_overrides_with_architecture(
    _SHORT_RUN,
    {
        "model.architecture": "residual",
        "log_loss": True,
        "data": {"density": 0.12, "local_density": 0.5, "length": 3},
        "data.augment": {"on_events": 0.75, "stretch": 8, "synthetic": 0.4},
        "optimizer.lr": 3e-3,
        "train.eval_first": True,
    },
    MODELS,
)

_DEMO = _SHORT_RUN.apply_overrides(
    {
        "model.basech": 4,
        "data": {"generated_scenes": DEFAULT_SCENE_COUNT, "length": 5},
        "optimizer.lr": 5e-3,
        "train": {"steps": 400, "micro_batch": 2, "eval_every": 0},
    }
)

RECIPES = {"demo": _DEMO, "finetune": _FINETUNE, "esr": _PUBLISHED, "bmcnet": _BMCNET}

# A recurrent model learns from longer sequences, and from the recorded events alone.
_RECURRENT_FINETUNE_SETTINGS = {
    "log_loss": False,
    "data.length": 5,
    "data.augment.on_events": 0,
    "data.augment.stretch": 1,
    "data.augment.synthetic": 0,
    "data.local_density": None,
}

# By recipe and architecture: replacements for values that were chosen for the recipe's own model
_ARCHITECTURE_SETTINGS: dict[tuple[str | None, str], dict[str, Any]] = {
    ("demo", "bmcnet"): {"optimizer.lr": 5e-4},
    ("finetune", "esr"): {
        **_RECURRENT_FINETUNE_SETTINGS,
        "model.basech": 4,
        "data.density": 0.03,
        "data.augment.mix": 16,
    },
    ("finetune", "bmcnet"): {
        **_RECURRENT_FINETUNE_SETTINGS,
        **{f"data.{name}": value for name, value in BMCNET_DATA_SETTINGS.items()},
        "data.augment.crop": 96,
        "data.augment.on_events": 0.75,
        "train.batch_size": 2,
        "train.micro_batch": 2,
        "optimizer.lr": 5e-5,
        "train.steps": 200,
        "train.eval_every": 100,
        "train.log_every": 20,
    },
}


def get_architecture_settings(config: ESRConfig, recipe_name: str | None) -> dict[str, Any]:
    """Return the dotted settings that a new run of the recipe needs for `model.architecture`, if any."""
    return _ARCHITECTURE_SETTINGS.get((recipe_name, config.model.architecture), {})
