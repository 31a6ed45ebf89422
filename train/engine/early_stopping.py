"""Select the best validation by `train.monitor`, and end a run by `train.early_stop`."""

import math
from collections.abc import Mapping

from segwright.common.errors import format_suggestion
from segwright.common.logging import log
from segwright.train.engine.config import TrainConfig
from segwright.train.engine.progress import TrainingProgress


class ScoreMonitor:
    """Tracks the monitored value. Its state is kept in `progress`, so that checkpoints store it.

    Attributes:
        monitors_training: Whether the value is a `train/` one, which counts as its mean since the last validation.
    """

    def __init__(self, config: TrainConfig, progress: TrainingProgress) -> None:
        self._config = config
        self._progress = progress
        self._direction, _, self._name = (config.monitor or "").partition(" ")
        self.monitors_training = self._name.startswith("train/")
        self._training_names: list[str] = []  # of the latest row
        if progress.monitor != config.monitor:
            if progress.best_score is not None:
                log.warning(
                    f"train.monitor was {progress.monitor} and is now {config.monitor}, so the best score is reset."
                )
            progress.monitor = config.monitor
            progress.best_score = None
            progress.inherited_score = None
            progress.stale_validations = 0
            progress.monitored_totals = [0, 0]

    @property
    def should_stop_early(self) -> bool:
        """Whether more than `train.early_stop` consecutive validations were worse than the best."""
        limit = self._config.early_stop
        return limit is not None and self._progress.stale_validations > limit

    def add_training_row(self, values: Mapping[str, float]) -> None:
        """Record a logged row, whose names have no "train/" prefix. Call it before the row's sums are reset."""
        self._training_names = [f"train/{name}" for name in values]
        if self._name in self._training_names:
            value_sum, step_count = self._progress.monitored_totals
            value_sum += self._progress.summed_steps * values[self._name.removeprefix("train/")]
            self._progress.monitored_totals = [value_sum, step_count + self._progress.summed_steps]

    def check_monitored_name(self, scores: Mapping[str, float]) -> str:
        """Return an error message if the monitored name has never been logged and so is probably misspelled, or ""."""
        names = [*(f"val/{name}" for name in scores), *self._training_names]
        _, step_count = self._progress.monitored_totals
        is_pending = self.monitors_training and (step_count > 0 or not self._training_names)
        if not self._name or self._name in names or is_pending or self._progress.best_score is not None:
            return ""
        return f"train.monitor: {self._name} is not logged. {format_suggestion(self._name, names)} The run is saved."

    def update_best_score(self, scores: Mapping[str, float], primary_score: float) -> bool:
        """Record a validation. A tie counts as better, and a missing value changes no score.

        Args:
            scores: The validation's scores, without the "val/" prefix.
            primary_score: The value to monitor if `train.monitor` names none.

        Returns:
            Whether the current weights are the best so far.
        """
        progress = self._progress
        value = self._collect_monitored_value(scores, primary_score)
        if value is None:
            if progress.best_step is not None:
                return False
            self._set_best_score(None)
            return True

        score = -value if self._direction == "min" else value
        if math.isnan(score):
            score = -math.inf
        is_best = self._config.monitor == "off" or progress.best_score is None or score >= progress.best_score
        has_improved = is_best and (progress.inherited_score is None or score >= progress.inherited_score)
        progress.stale_validations = 0 if has_improved else progress.stale_validations + 1
        suffix = ", the best so far" if is_best else ""
        log.info(f"step {progress.step}  {self._name or 'validation score'} {value:.4g}{suffix}")
        if self.should_stop_early:
            log.info(f"Stopping early: {progress.stale_validations} consecutive validations were worse than the best.")
        if is_best:
            self._set_best_score(score)
        return is_best

    def _set_best_score(self, score: float | None) -> None:
        self._progress.best_step = self._progress.step
        self._progress.best_score = score

    def _collect_monitored_value(self, scores: Mapping[str, float], primary_score: float) -> float | None:
        if not self.monitors_training:
            return scores.get(self._name.removeprefix("val/")) if self._name else primary_score
        value_sum, step_count = self._progress.monitored_totals
        self._progress.monitored_totals = [0, 0]
        return value_sum / step_count if step_count else None
