"""Read the scores for a model card, without the paths and the sample names that results also contain."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from segwright.common.checkpoint import Checkpoint
from segwright.common.errors import UserError, wrap_read_errors
from segwright.common.hub import is_hub_path
from segwright.data.splits.names import SPLIT_NAMES
from segwright.evaluate.predictor import LoadedModel
from segwright.evaluate.report.result_directory import RESULT_FILE
from segwright.evaluate.scored_model import ScoredModel

_RUN_WEIGHTS_PATTERN = re.compile(r"(best|last|step-\d+)\.safetensors")
_VALIDATION_PREFIX = "val/"
_PUBLIC_SETTING_PATTERN = re.compile(r"(model|data|eval|stream)\.[a-z_]+")  # a further component may be the user's text


class CardScores(NamedTuple):
    values: dict[str, float]
    description: str  # a sentence on how they were measured


def read_run_scores(checkpoint: Checkpoint) -> CardScores | None:
    """Return the validation scores that the run of `checkpoint` logged at its step, if it is in a run that has them."""
    directory = checkpoint.path.parent
    if directory.name == "checkpoints":
        directory = directory.parent
    elif not _RUN_WEIGHTS_PATTERN.fullmatch(checkpoint.path.name):
        return None
    path = directory / "metrics.jsonl"
    if not path.is_file():
        return None
    step = checkpoint.metadata.step
    values = {}
    with wrap_read_errors(path, "a run's metrics", TypeError, AttributeError), path.open("rb") as file:
        for line in file:
            row = json.loads(line) if line.endswith(b"\n") else {}  # a live run may be writing the last line
            for name, value in row.items():
                if row.get("step") == step and name.startswith(_VALIDATION_PREFIX) and value is not None:
                    values[name.removeprefix(_VALIDATION_PREFIX)] = float(value)
    description = (
        f"Scores on the validation split of the training run, at step {step}. "
        "A run selects its best weights on that split, so these are not test scores."
    )
    return CardScores(values, description) if values else None


def read_result_scores(path: Path, loaded: LoadedModel[Any, Any]) -> CardScores:
    """Return the scores that `evaluate` wrote to `path`.

    Raise `UserError` unless they are those of `loaded`, with each of its overrides, which the export stores.
    """
    if path.is_dir():
        path /= RESULT_FILE
    expected = ScoredModel.from_loaded_model(loaded)
    with wrap_read_errors(path, "a result of `segwright evaluate`", KeyError, TypeError, AttributeError):
        result = json.loads(path.read_bytes())
        values = {name: float(value) for name, value in result["scores"].items()}
        sample_count = int(result["samples"])
        protocol = result["protocol"]
        if "model" in result:
            scored = ScoredModel(**result["model"])
            if scored.fingerprint != expected.fingerprint:
                raise UserError(
                    f"{path}: has the scores of another model, read from {protocol['weights']}. "
                    f"Run `segwright evaluate` on {loaded.path}."
                )
            scored_settings = dict(scored.settings)
        else:
            _check_legacy_weights(path, protocol, loaded)
            scored_settings = _parse_legacy_settings(protocol)
    for name, value in expected.settings.items():
        if scored_settings.get(name) != value:
            raise UserError(
                f"{path}: was not scored with {name}={value}, which this export stores. "
                "Run `segwright evaluate` with the same settings."
            )

    description = f"Scores from `segwright evaluate` on {sample_count:,} samples"
    if protocol.get("split") in SPLIT_NAMES:  # another name may be a path
        description += f" of the split `{protocol['split']}`"
    public_names = {match[0] for match in map(_PUBLIC_SETTING_PATTERN.match, scored_settings) if match}
    if changed_names := sorted(public_names - {"data.root"}):
        description += f", with given values of `{'`, `'.join(changed_names)}`"
    return CardScores(values, f"{description}.")


def _check_legacy_weights(path: Path, protocol: Mapping[str, Any], loaded: LoadedModel[Any, Any]) -> None:
    """A result without the key `model` names a file and its step. That file must not have been written since."""
    assert loaded.path is not None, "`export` loads the model from a file"
    step = loaded.metadata.step
    step_suffix = f", step {step}" if step else ""
    scored_weights = protocol.get("weights", "stored predictions")
    scored_path = Path(scored_weights.removesuffix(step_suffix))
    if is_hub_path(loaded.path):  # it names a commit
        is_same_file = scored_path.parts == loaded.path.parts
    else:
        is_same_file = scored_path.is_file() and scored_path.samefile(loaded.path)
        is_same_file = is_same_file and scored_path.stat().st_mtime_ns <= path.stat().st_mtime_ns
    if not (is_same_file and scored_weights.endswith(step_suffix)):
        raise UserError(
            f"{path}: has the scores of {scored_weights}, without a fingerprint, and that is another file or was "
            f"written later. Run `segwright evaluate` on {loaded.path}."
        )


def _parse_legacy_settings(protocol: Mapping[str, Any]) -> dict[str, str]:
    """A result without the key `model` has its overrides only as `name=value` pairs, joined by spaces."""
    _, *tokens = re.split(r"(?:^| )([a-z_]+\.[^\s=]+)=", protocol.get("changed_settings", ""))
    return dict(zip(tokens[::2], tokens[1::2], strict=True))
