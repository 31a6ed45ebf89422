"""The `data.*` settings of splits, which all tasks have."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from segwright.common.config import Config

ValidationFraction = Annotated[float, Field(gt=0, lt=1)]
# Weights do not store these in their preprocessing. The training record has replaced all but the first.
UNSTORED_SPLIT_SETTINGS = ("duplicates", "held_out", "held_out_end", "held_out_strip")


class SplitConfig(Config):
    """The base class of each task's `DataConfig`."""

    val_share: ValidationFraction = 0.2
    """The fraction to hold out, if the data has no validation split."""
    split_seed: NonNegativeInt = 0
    """The seed that selects the held-out groups, and the position of each held-out block."""
    duplicates: Literal["error", "drop"] = "error"
    """What to do with validation samples that are also training samples."""
