"""The train/validation logic of all tasks. A task describes its samples in a subclass of `SplitSource`."""

from segwright.data.splits.config import UNSTORED_SPLIT_SETTINGS, SplitConfig
from segwright.data.splits.evaluation import select_evaluation_subset
from segwright.data.splits.names import SPLIT_NAMES, get_split_aliases
from segwright.data.splits.source import SplitContext, Splits, SplitSource, Subset
from segwright.data.splits.training import resolve_splits

__all__ = [
    "SPLIT_NAMES",
    "UNSTORED_SPLIT_SETTINGS",
    "SplitConfig",
    "SplitContext",
    "SplitSource",
    "Splits",
    "Subset",
    "get_split_aliases",
    "resolve_splits",
    "select_evaluation_subset",
]
