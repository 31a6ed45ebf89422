"""The result of scoring, for any task, and how it is shown and stored."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from PIL.Image import Image

from segwright.common.checkpoint import format_assumed_settings
from segwright.common.io import atomic_write, write_text
from segwright.data.listing import OVERVIEW_FILE
from segwright.evaluate.predictor import LoadedModel
from segwright.evaluate.report.sample_recorder import SampleRecorder
from segwright.evaluate.report.tables import Table
from segwright.evaluate.scored_model import ScoredModel
from segwright.models.ops.kernel_selection import get_kernel_selector


@dataclass(frozen=True)
class EvaluationResult:
    """What `Metric.compute` returns."""

    sample_count: int
    scores: dict[str, float]  # a score that is undefined on this data is absent
    primary_score: float  # selects a run's best weights; higher is better
    counts: dict[str, Any] = field(default_factory=dict)  # the integers behind the scores
    protocol: dict[str, Any] = field(default_factory=dict)
    table: Table | None = None  # default: one row for each score
    report_table: Table | None = None  # if the report shows more rows than `table`
    images: dict[str, Image] = field(default_factory=dict)  # on the main rank; "overview" is written to a file
    file_scores: dict[str, dict[str, float]] = field(default_factory=dict)  # where the mean is over files
    sample_recorder: SampleRecorder | None = None  # for the report and `segwright compare`
    assumed_settings: dict[str, Any] = field(default_factory=dict)
    model: ScoredModel | None = None  # None for stored predictions

    def add_checkpoint_info(self, loaded: LoadedModel[Any, Any]) -> Self:
        """Return a copy that records which weights were scored, the kernels that ran, and the user's settings."""
        step = loaded.metadata.step
        protocol = self.protocol | {"weights": f"{loaded.path}, step {step}" if step else str(loaded.path)}
        protocol["kernels"] = get_kernel_selector().describe_kernels()
        if loaded.overrides:
            protocol["changed_settings"] = " ".join(f"{name}={value}" for name, value in loaded.overrides.items())
        return replace(
            self,
            protocol=protocol,
            assumed_settings=dict(loaded.metadata.assumed_settings),
            model=ScoredModel.from_loaded_model(loaded),
        )

    def get_table(self) -> Table | None:
        """Return the table of scores, or None if there is no score."""
        if self.table is None and self.scores:
            return Table(["score", "value"], [[[name, f"{value:.4g}"] for name, value in self.scores.items()]])
        return self.table

    def to_text(self) -> str:
        """Return the table and the protocol, for a terminal."""
        table = self.get_table()
        lines = [table.to_text() if table else "No truth, so no scores.\n"]
        lines += [f"{name.replace('_', ' ').capitalize()}: {value}" for name, value in self.protocol.items()]
        lines.append(format_assumed_settings(self.assumed_settings))
        return "\n".join(lines).rstrip()

    def write_json(self, path: Path) -> None:
        """Write the file of `evaluate --json`."""
        contents = {
            "samples": self.sample_count,
            "scores": self.scores,
            "counts": self.counts,
            "protocol": self.protocol,
            "assumed": self.assumed_settings,
        }
        if self.file_scores:
            contents["files"] = self.file_scores
        if self.model:
            contents["model"] = self.model._asdict()
        write_text(path, json.dumps(contents, indent=1) + "\n")

    def write_overview(self, directory: Path) -> Path:
        """Write the image "overview" into `directory`, and return its path."""
        with atomic_write(directory / OVERVIEW_FILE) as temporary_path:
            self.images["overview"].save(temporary_path)
        return directory / OVERVIEW_FILE
