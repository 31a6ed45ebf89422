"""Format the README.md of a repository on the Hugging Face hub."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from segwright import __version__
from segwright.common.checkpoint import ModelMetadata
from segwright.evaluate.export.card_scores import CardScores
from segwright.evaluate.export.config import CardConfig
from segwright.evaluate.export.task_card import TaskCard
from segwright.evaluate.report.tables import Table, escape_markdown

_CLASS_SCORE_NAMES = ("iou", "precision", "recall", "accuracy", "ap", "f1", "boundary_f1")


def format_model_card(
    metadata: ModelMetadata, task_card: TaskCard, parameter_count: int, scores: CardScores | None, config: CardConfig
) -> str:
    """Return the card as Markdown with a YAML header. Class names, score names and settings stay plain text."""
    header = {
        "library_name": "segwright",
        "license": config.license,
        "pipeline_tag": task_card.pipeline_tag,
        "tags": ["segwright", metadata.task, *task_card.tags],
    }
    header_text = yaml.safe_dump({key: value for key, value in header.items() if value}, sort_keys=False)
    steps = f", trained for {metadata.step:,} steps" if metadata.step else ""
    sections = [
        f"---\n{header_text}---",
        f"# {escape_markdown(config.repository or task_card.title, is_hosted=True)}",
        f"{task_card.title}: a model of the task `{metadata.task}`, with {parameter_count:,} parameters{steps}.",
        "## Usage",
        f"It needs segwright {__version__} or later. Replace the generated input with your own.",
        f"```python\n{_format_example(task_card, config.repository)}```",
        "## Scores",
        _format_scores(scores, metadata.class_names),
        "## Classes",
        _format_classes(metadata.class_names, scores.values if scores else {}),
        "## Preprocessing",
        "The weights store these `data.*` settings, and the predictor applies them.",
        _format_settings(metadata.preprocessing),
        "## Model settings",
        _format_settings(metadata.model_config),
    ]
    return "\n\n".join(sections) + "\n"


def _format_example(task_card: TaskCard, repository: str | None) -> str:
    weights = f'"hf://{repository}"' if repository else '"."  # this directory, or "hf://NAMESPACE/NAME"'
    return (
        f"import numpy as np\n\nfrom segwright import load_predictor\n\nweights = {weights}\n"
        f"predictor = load_predictor(weights{task_card.load_arguments})\n{task_card.example}"
    )


def _format_scores(scores: CardScores | None, class_names: Sequence[str]) -> str:
    if scores is None:
        return "No scores were recorded for these weights."
    class_scores = {f"{class_name}_{score_name}" for class_name in class_names for score_name in _CLASS_SCORE_NAMES}
    rows = [[name, f"{value:.4g}"] for name, value in scores.values.items() if name not in class_scores]
    return f"{scores.description}\n\n{_format_table(['Score', 'Value'], rows)}" if rows else scores.description


def _format_classes(class_names: Sequence[str], scores: Mapping[str, float]) -> str:
    if not class_names:
        return "The weights store no class names."
    rows = [[name, str(index)] for index, name in enumerate(class_names)]
    iou_values = [scores.get(f"{name}_iou") for name in class_names]
    if all(value is None for value in iou_values):
        return _format_table(["Class", "Index"], rows)
    for row, value in zip(rows, iou_values, strict=True):
        row.append("" if value is None else f"{value:.4g}")
    return _format_table(["Class", "Index", "IoU"], rows)


def _format_table(header: list[str], rows: list[list[str]]) -> str:
    return Table(header, [rows]).to_markdown(is_hosted=True).rstrip()


def _format_settings(settings: Mapping[str, Any]) -> str:
    """Each line starts with a brace or a quoted key, so no value can close the code block."""
    lines = [f"  {json.dumps(name)}: {json.dumps(value, ensure_ascii=False)}" for name, value in settings.items()]
    return "```json\n{\n" + ",\n".join(lines) + "\n}\n```"
