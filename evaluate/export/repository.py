"""Write a directory for `hf upload`: weights that say nothing about the user's files, and their model card."""

import shlex
from pathlib import Path
from typing import Any

from segwright.common.checkpoint import Checkpoint, write_checkpoint
from segwright.common.errors import UserError, format_list, wrap_write_errors
from segwright.common.hub import HUB_WEIGHTS_FILE
from segwright.common.io import atomic_write
from segwright.common.logging import log
from segwright.evaluate.export.card_scores import CardScores, read_result_scores, read_run_scores
from segwright.evaluate.export.config import CardConfig
from segwright.evaluate.export.model_card import format_model_card
from segwright.evaluate.export.task_card import TaskCard
from segwright.evaluate.predictor import LoadedModel
from segwright.evaluate.tasks import get_task

CARD_FILE = "README.md"
REPOSITORY_FILES = (HUB_WEIGHTS_FILE, CARD_FILE)


def write_repository(loaded: LoadedModel[Any, Any], exported: Checkpoint, directory: Path, config: CardConfig) -> str:
    """Write `REPOSITORY_FILES` for the weights `exported` of the model `loaded`, and return a summary.

    `exported` must have no private settings. The directory gets no manifest, since `hf upload` would publish its paths.
    """
    if directory.exists() and not directory.is_dir():
        raise UserError(f"{directory}: is a file. Name a directory.")
    if exported.path.exists() and exported.path.resolve().is_relative_to(directory.resolve()):
        raise UserError(
            f"{directory}: contains {exported.path}, which `hf upload` would publish with its training record. "
            "Name another directory."
        )
    scores: CardScores | None
    if config.scores:
        scores = read_result_scores(config.scores.expanduser(), loaded)
    else:  # the run's scores are not those of a model with other settings
        scores = None if loaded.overrides else read_run_scores(exported)
    metadata = exported.metadata
    parameter_count = sum(parameter.numel() for parameter in loaded.model.parameters())
    create_card = get_task(metadata.task).create_card
    task_card = create_card(loaded) if create_card else TaskCard(metadata.task)
    card = format_model_card(metadata, task_card, parameter_count, scores, config)
    with atomic_write(directory / CARD_FILE) as card_path:  # the card appears only once the weights have
        card_path.write_text(card, encoding="utf-8", errors="backslashreplace")
        write_checkpoint(Checkpoint(metadata, exported.state_dict), directory / HUB_WEIGHTS_FILE)

    with wrap_write_errors(directory):
        other_names = {path.name for path in directory.iterdir()} - {*REPOSITORY_FILES, ".git", ".gitattributes"}
    if other_names:
        log.warning(f"{directory}: also has {format_list(sorted(other_names))}, which `hf upload` would publish too.")
    if scores is None:
        log.info("The card has no scores. To add them, set card.scores to the output of `segwright evaluate --json`.")
    command = shlex.join(["hf", "upload", config.repository or "NAMESPACE/NAME", str(directory)])
    return f"Wrote {' and '.join(REPOSITORY_FILES)} in {directory}. To publish them: {command}"
