"""What happens around a training script's loop. The names that every script needs are exported here."""

from segwright.train.engine.config import RunConfig
from segwright.train.engine.optim import OptimizerConfig, create_optimizer, create_schedule
from segwright.train.engine.run import Run
from segwright.train.engine.setup import RunSetup

__all__ = ["OptimizerConfig", "Run", "RunConfig", "RunSetup", "create_optimizer", "create_schedule"]
