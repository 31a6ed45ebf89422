"""`segwright export`: any weights as safetensors with metadata, as a repository for the hub, or as ONNX."""

import json
import os
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from segwright.common.checkpoint import Checkpoint, ModelMetadata, get_stored_fields, write_checkpoint
from segwright.common.config import flatten_dict
from segwright.common.errors import UserError
from segwright.common.hub import is_hub_path
from segwright.common.io import atomic_write
from segwright.common.logging import log, show_result
from segwright.common.progress import ProgressBar
from segwright.evaluate.export.config import RepositoryConfig
from segwright.evaluate.export.privacy import remove_private_settings
from segwright.evaluate.export.repository import REPOSITORY_FILES, write_repository
from segwright.evaluate.export.spec import get_default_onnx_specs
from segwright.evaluate.model_loading import load_model_for_inference, read_task_checkpoint, warn_about_assumed_settings
from segwright.evaluate.predictor import LoadedModel
from segwright.evaluate.tasks import Overrides, get_task


def export_weights(weights: Path, output: str, overrides: Overrides, *, force: bool) -> None:
    """Write `weights` in the format that `output` names.

    Args:
        weights: Any supported weights file, a run directory, or an `hf://` path.
        output: A .safetensors or .onnx file; or a directory, which exists, ends in a slash or has no suffix.
        overrides: Settings to store in place of the file's, `onnx.*` and `card.*` options, and `training_record`.
        force: Whether to replace an existing file.
    """
    output_path = Path(output).expanduser()
    if is_hub_path(output_path):
        raise UserError(f"{output}: export does not upload. Name a directory, and then run `hf upload` on it.")
    is_directory = output.endswith("/") or output_path.is_dir() or not output_path.suffix
    if not is_directory and output_path.suffix.lower() not in (".safetensors", ".onnx"):
        raise UserError(f"{output_path}: must end in .safetensors or .onnx, or in / for a directory.")
    is_onnx = not is_directory and output_path.suffix.lower() == ".onnx"
    if is_onnx and not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise UserError(f"{output_path}: ONNX needs an extra. Run `pip install 'segwright[onnx]'`.")
    overrides = flatten_dict(overrides)
    onnx_options = {name: overrides.pop(name) for name in list(overrides) if is_onnx and name.startswith("onnx.")}
    card_options = {name: overrides.pop(name) for name in list(overrides) if is_directory and name.startswith("card.")}
    card_config = RepositoryConfig().apply_overrides(card_options).card
    keeps_record = overrides.pop("training_record", not is_directory)
    if not isinstance(keeps_record, bool):
        raise UserError(f"training_record={keeps_record}: expected true or false.")
    if keeps_record and is_directory:
        raise UserError("training_record=true: a directory never has the record. Export a .safetensors file instead.")
    source = read_task_checkpoint(weights)
    if not keeps_record:
        source = source.replace_metadata(training_record=None)
    config_class = get_task(source.metadata.task).config_class
    loaded = load_model_for_inference(source, config_class, overrides, torch.device("cpu"))
    warn_about_assumed_settings(loaded)
    metadata = _get_exported_metadata(loaded)
    if is_onnx or not keeps_record:
        metadata = remove_private_settings(metadata)
    exported = Checkpoint(metadata, loaded.model.state_dict(), path=source.path)
    if is_onnx:
        _export_onnx(loaded, exported, output_path, onnx_options, force)
        return
    if is_directory:
        for name in REPOSITORY_FILES:
            _check_output_path(output_path / name, source.path, force)
        show_result(write_repository(loaded, exported, output_path, card_config))
        return
    _check_output_path(output_path, source.path, force)
    write_checkpoint(exported, output_path)
    show_result(f"Wrote {output_path}: {metadata.task}, {len(metadata.class_names) or 'unnamed'} classes.")


def _export_onnx(
    loaded: LoadedModel[Any, Any], exported: Checkpoint, output_path: Path, options: Overrides, force: bool
) -> None:
    """All files appear together, once each has been verified."""
    from segwright.evaluate.export.onnx_writer import write_verified_onnx

    get_onnx_specs = get_task(loaded.metadata.task).get_onnx_specs or get_default_onnx_specs
    specs = {}
    for spec in get_onnx_specs(loaded, options):
        path = output_path.with_stem(f"{output_path.stem}-{spec.name}") if spec.name else output_path
        _check_output_path(path, exported.path, force)
        specs[path] = spec
    fields = get_stored_fields(exported) | {"task": loaded.metadata.task}
    properties = {name: json.dumps(fields[name]) for name in ("task", "model", "preprocessing", "classes")}
    lines = []
    with ExitStack() as stack, ProgressBar("exporting", len(specs)) as progress_bar:
        for path, spec in specs.items():
            log.info(f"Tracing and checking {path.name}. A large model takes some minutes.")
            temporary_path = stack.enter_context(atomic_write(path))
            summary = write_verified_onnx(spec, loaded.model, properties, temporary_path, exported.path)
            lines.append(f"Wrote {path}: {summary}")
            progress_bar.advance()
    show_result("\n".join(lines))


def _get_exported_metadata(loaded: LoadedModel[Any, Any]) -> ModelMetadata:
    """Return the metadata with the user's settings, and without the paths that the weights were read from."""
    config = loaded.config
    predictor = get_task(loaded.metadata.task).create_predictor(loaded)
    model_config = type(config.model)().apply_overrides(config.model.flatten(exclude_resume_mutable=True))
    overridden_fields = {name.split(".")[1] for name in loaded.overrides if name.startswith("data.")}
    data_fields = set(loaded.metadata.preprocessing) | (overridden_fields - set(config.data.resume_mutable_fields))
    return replace(
        loaded.metadata,
        model_config=model_config.model_dump(mode="json"),
        preprocessing=config.data.model_dump(mode="json", include=data_fields) | predictor.get_exported_settings(),
        class_names=loaded.metadata.class_names if predictor.has_placeholder_names else tuple(predictor.class_names),
    )


def _check_output_path(output_path: Path, source_path: Path, force: bool) -> None:
    if output_path.exists() and source_path.exists() and output_path.samefile(source_path):
        raise UserError(f"{output_path}: is the file to be exported. Name another.")
    if os.path.lexists(output_path) and not force:
        raise UserError(f"{output_path}: exists. Name another output, or add --force.")
