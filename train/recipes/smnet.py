"""The settings of a Semantic MapNet run, and its named recipes."""

from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from segwright.data.smnet.config import DataConfig
from segwright.data.smnet.synthetic import DEFAULT_ROOM_COUNT, PREPARE_SETTINGS
from segwright.evaluate.smnet.config import MapEvalConfig
from segwright.models.losses import LossConfig
from segwright.models.smnet.config import SemanticMapNetConfig
from segwright.train.engine.config import RunConfig
from segwright.train.engine.optim import OptimizerConfig


class SMNetOptimizerConfig(OptimizerConfig):
    """The defaults are the published ones."""

    name: Literal["adamw", "adam", "sgd"] = "sgd"
    lr: PositiveFloat = 1e-4
    weight_decay: NonNegativeFloat = 4e-4
    schedule: Literal["step", "cosine", "one_cycle", "constant"] = "step"
    decay: PositiveFloat = 0.8
    """The factor of each decay of the schedule `step`."""
    decay_epochs: PositiveInt = 30
    """The epochs between two decays of the schedule `step`."""

    def compute_decay(self, step: int, total_steps: int, epoch: int) -> float:
        """As in the upstream code, each decay takes effect one epoch late."""
        return self.decay ** (max(epoch - 1, 0) // self.decay_epochs)


class SMNetConfig(RunConfig):
    model: SemanticMapNetConfig = SemanticMapNetConfig()
    data: DataConfig = DataConfig()
    optimizer: SMNetOptimizerConfig = SMNetOptimizerConfig()
    loss: LossConfig = LossConfig()
    eval: MapEvalConfig = MapEvalConfig()
    expected_classes: int | None = None
    """The class count that the authors' YAML files state. It is only compared with the data."""
    expected_features: int | None = None
    """The feature channels that the authors' YAML files state. They are only compared with the data."""


_PUBLISHED = SMNetConfig().apply_overrides(
    {
        "train": {"steps": None, "epochs": 200, "batch_size": 8, "micro_batch": 1, "sync_batch_norm": False},
        "train.seed": 9876,
        "train.workers": 2,
        "train.log_every": 20,
        "train.eval_every_epochs": 1,
        "eval.maps": "crops",
    }
)

_FINETUNE = SMNetConfig().apply_overrides(
    {
        "model": {"encoder.name": "resnet18.a1_in1k", "memory_size": 64, "cell": 0.04},
        "data": {"crop": 128, "frames": 10},
        "optimizer": {"name": "adam", "lr": 3e-3, "weight_decay": 0, "schedule": "cosine"},
        "train": {"steps": 1000, "batch_size": 4, "micro_batch": 4, "workers": 2, "log_every": 50, "eval_every": 250},
    }
)

_DEMO = _FINETUNE.apply_overrides(PREPARE_SETTINGS).apply_overrides(
    {
        "model.memory_size": 16,
        "data.generated_rooms": DEFAULT_ROOM_COUNT,
        "optimizer.lr": 6e-3,
        "train": {"steps": 500, "micro_batch": 2, "workers": 0},
    }
)

RECIPES = {"demo": _DEMO, "finetune": _FINETUNE, "smnet": _PUBLISHED}
