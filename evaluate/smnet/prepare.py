"""`segwright prepare smnet`: compute ground-truth maps and encoder features from sequences and labeled points."""

import json
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor

from segwright.common.checkpoint import Checkpoint, ModelMetadata, write_checkpoint
from segwright.common.errors import UserError, format_list, wrap_read_errors
from segwright.common.fingerprint import compute_state_dict_checksum
from segwright.common.legacy_outputs import select_files_written_together, select_unchanged_files
from segwright.common.logging import log
from segwright.common.output_directory import Origin, OutputDirectory
from segwright.common.progress import ProgressBar
from segwright.common.state_dict import load_state_dict_checked
from segwright.data.io.class_list import CLASS_FILE_NAME
from segwright.data.io.hdf5 import read_hdf5, write_hdf5
from segwright.data.listing import PREPARATION_RECORD
from segwright.data.preparation import initialize_prepared_directory, read_unrecorded_settings
from segwright.data.smnet.dataset import GRIDS_FILE, SPLITS_FILE, FloorDataset, PreparationRecord
from segwright.data.smnet.ground_truth import write_ground_truth
from segwright.data.smnet.prepare import CropWriter, compute_floor_stamp, select_start_frames
from segwright.data.smnet.sequences import open_sequence
from segwright.data.smnet.splits import CONTENT_HASHES_FILE, FloorSource
from segwright.data.splits import SplitContext, resolve_splits
from segwright.data.splits.cache import load_hashes
from segwright.data.splits.draw import SplitRole
from segwright.evaluate.smnet.sequence_encoding import encode_sequence
from segwright.models.smnet.config import MapperConfig
from segwright.models.smnet.encoders import FrameEncoder

PREPARE_COMMAND = "prepare smnet"
ENCODER_FILE = "encoder.safetensors"
DRAWN_SPLITS_FILE = "drawn_splits.json"
_OUTPUT_SUBDIRECTORIES = ("semmap", "crops", "floors")
_METADATA_FILES = (
    PREPARATION_RECORD,
    CLASS_FILE_NAME,
    ENCODER_FILE,
    DRAWN_SPLITS_FILE,
    GRIDS_FILE,
    SPLITS_FILE,
    CONTENT_HASHES_FILE,
)


def prepare_dataset(
    source: FloorDataset,
    outputs: OutputDirectory,
    origin: Origin,
    config: MapperConfig,
    encoder_state_dict: Mapping[str, Tensor],
    accelerator: Accelerator,
    source_splits: dict[str, list[str]] | None = None,
) -> str:
    """Write a prepared dataset. The ranks divide the floors, and finished floors with unchanged inputs are kept.

    Args:
        source: A dataset with sequences and labels.
        outputs: A new directory, or one that an earlier call wrote with the same settings.
        origin: `PREPARE_COMMAND`, and the source unless the directory may follow its data to another path.
        config: The encoder's and the grid's settings.
        encoder_state_dict: The weights of the `FrameEncoder`.
        accelerator: All of its ranks must make this call.
        source_splits: The floors of each split, if a run has resolved them.

    Returns:
        A one-line summary.
    """
    if not source.sequence_paths:
        raise UserError(f"{source.root}: has no tours/ to prepare. See docs/smnet.md for the layout.")
    output_directory = outputs.path
    if source.root.resolve() == output_directory.resolve():
        raise UserError(f"{output_directory}: is the source, and is not empty. Name a new directory.")
    drawn_splits_path = output_directory / DRAWN_SPLITS_FILE
    source_splits = source_splits or _resolve_source_splits(source, drawn_splits_path, accelerator)
    accelerator.wait_for_everyone()  # all ranks must read that file before the main rank rewrites it
    splits = _restrict_to_sequences(source, source_splits)
    floors = sorted(set().union(*splits.values()))
    hashes = load_hashes(FloorSource(source), floors, accelerator)
    content_hashes = dict(zip(floors, hashes, strict=True))

    encoder, record = _load_encoder(source, config, encoder_state_dict, output_directory)
    feature_outputs = {floor: _select_feature_outputs(floor, splits, source.config.train_split) for floor in floors}
    floor_paths = [
        path for floor in floors for path in _get_floor_paths(outputs, floor, feature_outputs[floor]).values()
    ]
    if accelerator.is_main_process:
        _adopt_legacy_files(source, outputs, origin)
        _initialize_output(outputs, origin, record, encoder_state_dict, floor_paths)
        if _needs_drawn_split(source):
            outputs.write_text(drawn_splits_path, json.dumps(source_splits, indent=1), origin)
    outputs.synchronize(accelerator)

    summaries = _prepare_floors(source, feature_outputs, outputs, origin, config, encoder, accelerator)
    if accelerator.is_main_process:
        _finalize_output(outputs, origin, floor_paths, summaries, content_hashes, splits)
    accelerator.wait_for_everyone()

    floor_counts = ", ".join(f"{len(split_floors)} {split}" for split, split_floors in splits.items())
    sample_count = sum(summary["samples"] for summary in summaries.values())
    byte_count = sum(path.stat().st_size for path in floor_paths)
    return f"Floors: {floor_counts}. {sample_count:,} samples, {byte_count / 1e6:,.0f} MB in {output_directory}"


def _load_encoder(
    source: FloorDataset, config: MapperConfig, state_dict: Mapping[str, Tensor], output_directory: Path
) -> tuple[FrameEncoder, PreparationRecord]:
    """Return the encoder, and the record of the features that it computes for `source`."""
    with torch.device("meta"):
        encoder = FrameEncoder(config.encoder, state_dict)
    load_state_dict_checked(encoder, state_dict, config.encoder.weights or output_directory / ENCODER_FILE)
    record = PreparationRecord(
        model_settings=config.get_feature_settings(),
        data_settings=source.config.get_preparation_settings(),
        encoder_checksum=compute_state_dict_checksum(state_dict),
        feature_channels=encoder.out_channels,
        class_names=source.class_names,
    )
    return encoder, record


def _resolve_source_splits(
    source: FloorDataset, drawn_splits_path: Path, accelerator: Accelerator
) -> dict[str, list[str]]:
    """Return the floors of each split. Those of an earlier draw stay in their split."""
    previous_roles: dict[str, SplitRole] = {}
    if drawn_splits_path.exists():
        with wrap_read_errors(drawn_splits_path, "the splits that were drawn", KeyError, TypeError):
            previous_splits = json.loads(drawn_splits_path.read_bytes())
            previous_roles |= dict.fromkeys(previous_splits["train"], "train")
            previous_roles |= dict.fromkeys(previous_splits["val"], "val")
    floor_source = FloorSource(source)
    if not _needs_drawn_split(source):
        return source.read_split_file()  # a run checks them for duplicates
    return floor_source.get_floor_lists(
        resolve_splits(floor_source, source.config, SplitContext(accelerator), previous_roles)
    )


def _needs_drawn_split(source: FloorDataset) -> bool:
    """Validation floors get other feature files than training floors, so a run cannot draw them afterwards."""
    splits = source.read_split_file()
    return not splits or ("train" in splits and splits.keys() <= {"train", "test"})


def _restrict_to_sequences(source: FloorDataset, source_splits: dict[str, list[str]]) -> dict[str, list[str]]:
    """Return the splits without the floors that have no sequence, and warn about everything that is not prepared."""
    splits = {}
    for split, split_floors in source_splits.items():
        splits[split] = [floor for floor in split_floors if floor in source.sequence_paths]
    floors = set().union(*splits.values())
    unlabeled_floors = sorted(floor for floor in floors if not source.has_ground_truth(floor))
    if unlabeled_floors:
        raise UserError(
            f"{source.root}: has no object_point_clouds/ or meshes/ file for {format_list(unlabeled_floors)}."
        )
    if not floors:
        raise UserError(
            f"{source.root / SPLITS_FILE}: lists none of the tours {format_list([*source.sequence_paths])}."
        )
    unused_floors = sorted(set(source.sequence_paths).union(*source_splits.values()) - floors)
    if unused_floors:
        log.warning(f"skipped, since they lack a tour, labels or a split: {format_list(unused_floors)}.")
    used_paths = {*source.sequence_paths.values(), *(path.parent for path in source.sequence_paths.values())}
    empty_directories = [path.name for path in source.root.glob("tours/[!.]*/") if path not in used_paths]
    if empty_directories:
        log.warning(f"skipped, since these directories in tours/ contain no frames: {format_list(empty_directories)}.")
    return splits


def _select_feature_outputs(floor: str, splits: dict[str, list[str]], train_split: str) -> list[str]:
    """Return the subdirectories in which `floor` needs a feature file."""
    floor_splits = {split for split, split_floors in splits.items() if floor in split_floors}
    subdirectories = []
    if floor_splits != {"test"} or train_split == "test":
        subdirectories.append("crops")
    if floor_splits != {train_split}:
        subdirectories.append("floors")
    return subdirectories


def _get_floor_paths(outputs: OutputDirectory, floor: str, feature_subdirectories: list[str]) -> dict[str, Path]:
    return {name: outputs.path / name / f"{floor}.h5" for name in (*feature_subdirectories, "semmap")}


def _adopt_legacy_files(source: FloorDataset, outputs: OutputDirectory, origin: Origin) -> None:
    """Format version 1 did not record the source, so one floor's stamp must match it. It wrote `SPLITS_FILE` last."""
    if read_unrecorded_settings(outputs).get("task") != "smnet":
        return

    def has_current_stamp(path: Path) -> bool:
        if path.parent.name == "semmap" or path.stem not in source.sequence_paths:
            return False
        sequence = open_sequence(source.sequence_paths[path.stem], source.config)
        stored_stamps: list[object] = _read_floor_summary(path).get("source", [])
        return stored_stamps[:1] == [compute_floor_stamp(source, path.stem, sequence)]

    paths = [path for name in _OUTPUT_SUBDIRECTORIES for path in outputs.path.glob(f"{name}/[!.]*.h5")]
    if origin.input and paths and not any(map(has_current_stamp, paths)):
        return
    paths += [path for name in _METADATA_FILES if (path := outputs.path / name).is_file()]
    splits_path = outputs.path / SPLITS_FILE
    # A run's own directory has no `origin.input`. It must resume also after a copy that changed all timestamps.
    if origin.input and splits_path.exists():
        paths = select_unchanged_files(paths, splits_path)
        if splits_path not in select_files_written_together([outputs.path / GRIDS_FILE, splits_path]):
            paths.remove(splits_path)
    outputs.adopt(paths, origin)


def _initialize_output(
    outputs: OutputDirectory,
    origin: Origin,
    record: PreparationRecord,
    encoder_state_dict: Mapping[str, Tensor],
    floor_paths: list[Path],
) -> None:
    directory = outputs.path
    initialize_prepared_directory(outputs, record.to_json(), origin, SPLITS_FILE)
    outputs.check_no_conflicts([*(directory / name for name in _METADATA_FILES), *floor_paths], origin)
    # This file is written last, and marks the dataset as finished. With --force it may be of any origin.
    (directory / SPLITS_FILE).unlink(missing_ok=True)
    outputs.write_text(directory / CLASS_FILE_NAME, "\n".join(record.class_names) + "\n", origin)
    encoder_path = directory / ENCODER_FILE
    if not outputs.is_up_to_date([encoder_path], origin):
        with outputs.write(origin) as staging:
            metadata = ModelMetadata("smnet encoder", record.model_settings)
            write_checkpoint(Checkpoint(metadata, encoder_state_dict), staging.get_path(encoder_path))


def _finalize_output(
    outputs: OutputDirectory,
    origin: Origin,
    floor_paths: list[Path],
    summaries: Mapping[str, Mapping[str, Any]],
    content_hashes: Mapping[str, int],
    splits: dict[str, list[str]],
) -> None:
    """Remove the files that only an earlier assignment of splits needed, and write the indexes, `SPLITS_FILE` last."""
    metadata_paths = [outputs.path / name for name in _METADATA_FILES]
    outputs.remove(set(outputs.list_outputs(origin)) - {*floor_paths, *metadata_paths}, origin)
    indexes = {
        GRIDS_FILE: {floor: summary["grid"] for floor, summary in summaries.items()},
        CONTENT_HASHES_FILE: {floor: f"{content_hash:016x}" for floor, content_hash in content_hashes.items()},
        SPLITS_FILE: {f"{split}_envs": floors for split, floors in splits.items()},
    }
    for name, index in indexes.items():
        outputs.write_text(outputs.path / name, json.dumps(index, indent=1), origin)


def _prepare_floors(
    source: FloorDataset,
    feature_outputs: Mapping[str, list[str]],
    outputs: OutputDirectory,
    origin: Origin,
    config: MapperConfig,
    encoder: FrameEncoder,
    accelerator: Accelerator,
) -> dict[str, dict[str, Any]]:
    """Write this rank's shard of the floors in `feature_outputs`, and return the summaries of all ranks by floor."""
    encoder.to(accelerator.device)
    local_floors = list(feature_outputs)[accelerator.process_index :: accelerator.num_processes]
    local_summaries = []
    with ProgressBar("preparing", len(local_floors)) as progress_bar:
        for floor in local_floors:
            summary = _prepare_floor(
                source, floor, feature_outputs[floor], outputs, origin, config, encoder, accelerator
            )
            local_summaries.append((floor, summary))
            progress_bar.advance()
    summaries = dict(sorted(gather_object(local_summaries)))
    for floor, summary in summaries.items():
        if summary["skipped"]:
            log.warning(f"{source.sequence_paths[floor]}: {summary['skipped']}.")
    return summaries


def _prepare_floor(
    source: FloorDataset,
    floor: str,
    subdirectories: list[str],
    outputs: OutputDirectory,
    origin: Origin,
    config: MapperConfig,
    encoder: FrameEncoder,
    accelerator: Accelerator,
) -> dict[str, Any]:
    """Write the floor's files unless they are up to date, and return the summary that they store as `facts`."""
    sequence = open_sequence(source.sequence_paths[floor], source.config)
    start_frames = select_start_frames(source, floor, len(sequence))
    source_stamp = [compute_floor_stamp(source, floor, sequence), start_frames]
    paths = _get_floor_paths(outputs, floor, subdirectories)
    stored_summaries = [_read_floor_summary(paths[subdirectory]) for subdirectory in subdirectories]
    has_same_source = all(stored.get("source") == source_stamp for stored in stored_summaries)
    if has_same_source and all(outputs.is_up_to_date([path], origin) for path in paths.values()):
        return stored_summaries[0] if "crops" in paths else stored_summaries[0] | {"samples": 0}

    grid, ground_truth = source.load_ground_truth(floor, sequence, config.cell)
    with outputs.write(origin) as staging, ExitStack() as stack, accelerator.autocast():
        files = {name: stack.enter_context(write_hdf5(staging.get_path(paths[name]))) for name in subdirectories}
        crop_writer = None
        if "crops" in files:
            crop_writer = CropWriter(files["crops"], start_frames, ground_truth.labels, source.config, len(sequence))
        encode_sequence(sequence, grid, config, encoder, crop_writer, files.get("floors"), accelerator.device)

        sample_count = crop_writer.close() if crop_writer else 0
        skip_message = ""
        if crop_writer and sample_count < len(start_frames):
            skip_message = f"{sequence.format_summary()}; {len(start_frames) - sample_count} samples observe no cell"
        elif sequence.skip_counts.total():
            skip_message = sequence.format_summary()
        summary = {
            "source": source_stamp,
            "grid": grid.to_json() | {"y_min_value": ground_truth.min_height, "cell": config.cell},
            "samples": sample_count,
            "skipped": skip_message,
        }
        for file in files.values():
            file["facts"] = json.dumps(summary)
        write_ground_truth(staging.get_path(paths["semmap"]), ground_truth)
    return summary


def _read_floor_summary(path: Path) -> dict[str, Any]:
    """Return an empty dict for a missing or corrupt file, so that it is written again."""
    try:
        with read_hdf5(path, "prepared data") as file:
            return dict(json.loads(file["facts"][()]))
    except UserError:
        return {}
