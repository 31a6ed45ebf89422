"""Average the scores of recordings, and format them as a table and as the upstream YAML files."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import yaml

from segwright.common.io import write_text
from segwright.evaluate.report.tables import Table
from segwright.evaluate.result import EvaluationResult

SUMMARY_FILE = "inference_all.yml"
FILES_DIRECTORY = "files"
_SCORE_TITLES = {
    "l1": "L1",
    "mse": "MSE",
    "rmse": "RMSE",
    "psnr": "PSNR",
    "ssim": "SSIM",
    "lpips": "LPIPS",
    "chamfer": "Chamfer",
}
# The prefix of a method's scores → its title
_MAIN_METHODS = {"": "model", "bicubic_": "bicubic"}
_ALL_METHODS = _MAIN_METHODS | {
    "scaled_bicubic_": "bicubic, scaled for training",
    "best_scaled_bicubic_": "bicubic, best scaled",
    "zeros_": "all zeros",
}


class RecordingScores(NamedTuple):
    """The scores of one recording."""

    name: str
    window_count: int
    scores: dict[str, float]  # means over the windows in which each score is defined
    undefined_counts: dict[str, int]
    seconds: float  # spent in the model

    @classmethod
    def from_windows(
        cls,
        name: str,
        window_count: int,
        window_scores: Mapping[str, list[float]],
        seconds: float,
        empty_channel_count: int,
    ) -> "RecordingScores":
        """Average `window_scores`, and add RMSE. `empty_channel_count` counts the target channels without events."""
        all_scores = dict(window_scores)
        for key, values in window_scores.items():
            if key.endswith("mse"):
                all_scores[key.removesuffix("mse") + "rmse"] = list(map(math.sqrt, values))
        means = {}
        undefined_counts = {}
        for key, values in all_scores.items():
            defined_values = [value for value in values if not math.isnan(value)]
            undefined_counts[f"{key} in windows"] = window_count - len(defined_values)
            if defined_values:
                means[key] = fmean(defined_values)
        undefined_counts["psnr in empty channels"] = empty_channel_count if "psnr" in window_scores else 0
        return cls(name, window_count, means, undefined_counts, seconds)


def summarize_recordings(recordings: Sequence[RecordingScores], protocol: Mapping[str, Any]) -> EvaluationResult:
    """Return the unweighted means over `recordings`. The result's protocol also counts the undefined values."""
    scores = _compute_means([recording.scores for recording in recordings])
    undefined_counts = sum((Counter(recording.undefined_counts) for recording in recordings), Counter[str]())
    protocol = dict(protocol)
    if undefined_counts:
        protocol["undefined_and_left_out"] = ", ".join(f"{name}: {count:,}" for name, count in undefined_counts.items())
    window_counts = {recording.name: recording.window_count for recording in recordings}
    file_scores = {recording.name: recording.scores for recording in recordings}
    table_groups = file_scores | {"mean": scores} if len(recordings) > 1 else file_scores
    return EvaluationResult(
        sum(recording.window_count for recording in recordings),
        scores,
        primary_score=-scores.get("mse", math.nan),
        counts={"windows": window_counts, "undefined": dict(undefined_counts)},
        protocol=protocol,
        table=create_score_table(table_groups) if scores else None,
        file_scores=file_scores,
    )


def create_score_table(groups: Mapping[str, Mapping[str, float]]) -> Table:
    """Return one row for each group and method. Only the last group shows all baselines."""
    keys = set[str]().union(*groups.values())
    columns = [name for name in _SCORE_TITLES if name in keys or f"bicubic_{name}" in keys]

    def create_rows(label: str, methods: Mapping[str, str]) -> list[list[str]]:
        scores = groups[label]
        rows: list[list[str]] = []
        for prefix, title in methods.items():
            if f"{prefix}mse" in scores:
                cells = [f"{scores[prefix + name]:.4g}" if prefix + name in scores else "-" for name in columns]
                rows.append(["" if rows else label, title, *cells])
        return rows

    *other_labels, last_label = groups
    other_rows = [row for label in other_labels for row in create_rows(label, _MAIN_METHODS)]
    header = ["", "", *(_SCORE_TITLES[name] for name in columns)]
    return Table(header, [other_rows, create_rows(last_label, _ALL_METHODS)])


def write_upstream_summaries(directory: Path, recordings: Sequence[RecordingScores], parameter_count: int) -> None:
    """Write the upstream YAML files, in which `time` is seconds per step and `params` is in millions."""
    records = {}
    for recording in recordings:
        record = {key if "_" in key else f"esr_{key}": value for key, value in recording.scores.items()}
        record |= {"time": recording.seconds / recording.window_count, "params": parameter_count / 1e6}
        records[recording.name] = record
        write_text(directory / FILES_DIRECTORY / recording.name / "inference.yml", yaml.safe_dump(record))
    summary = {"mean": _compute_means(list(records.values())), "files": records}
    write_text(directory / SUMMARY_FILE, yaml.safe_dump(summary, allow_unicode=True))


def _compute_means(records: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Return the mean of each key over the records that have it."""
    keys = dict.fromkeys(key for record in records for key in record)
    return {key: fmean(record[key] for record in records if key in record) for key in keys}
