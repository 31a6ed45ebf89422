"""The datasets and the metadata of an event super-resolution run, and the check of what it restores."""

from dataclasses import replace
from functools import partial

from segwright.common.checkpoint import ModelMetadata
from segwright.common.errors import UserError
from segwright.common.logging import log
from segwright.common.training_record import TrainingRecord
from segwright.data.esr.config import InferredProperties, serialize_preprocessing
from segwright.data.esr.counts import POLARITIES
from segwright.data.esr.dataset import SequenceDataset
from segwright.data.esr.splits import RecordingSource, create_split
from segwright.data.esr.synthetic import write_demo_data
from segwright.evaluate.esr.baseline import fit_bicubic_gain
from segwright.evaluate.esr.datasets import EvaluationDataset, create_evaluation_dataset
from segwright.train.engine.setup import RunSetup
from segwright.train.recipes.esr import ESRConfig


def open_datasets(
    config: ESRConfig, setup: RunSetup
) -> tuple[SequenceDataset, EvaluationDataset, InferredProperties, TrainingRecord]:
    """Return the training set, the validation set, the properties inferred from the data, and the record."""
    data_config = config.data
    if data_config.root is None and data_config.generated_scenes:
        root = setup.generate_data(partial(write_demo_data, scene_count=data_config.generated_scenes))
        data_config = data_config.apply_overrides({"root": root})
    val_config = data_config.apply_overrides(config.val_data, "val_data")
    if not (data_config.truth and val_config.truth) or config.model.channel_count != len(POLARITIES):
        raise UserError("Training needs the target level and two channels. Set data.truth=true and model.inch=2.")
    cache_directory = setup.output_directory / "twins"
    source = RecordingSource(data_config, config.stream, cache_directory)
    splits = setup.resolve_splits(source, data_config)
    train_split = create_split(splits.train)
    val_split = create_split(splits.val)
    with setup.accelerator.main_process_first():
        train_recordings = train_split.open_recordings(data_config, config.stream, cache_directory)
        val_recordings = val_split.open_recordings(val_config, config.stream, cache_directory)

    layout = config.model.step_layout
    train_dataset = SequenceDataset(train_recordings, data_config, layout, "to train on")
    if min(config.train.micro_batch, config.train.batch_size) > 1:
        train_dataset.check_equal_sizes()
    density = train_dataset.measure_density()
    properties = InferredProperties(
        bicubic_gain=fit_bicubic_gain(train_dataset.recordings),
        density=density if data_config.window else None,
    )
    if setup.is_resuming and setup.initial_checkpoint:  # a repaired file or another machine would change the fit
        stored = setup.initial_checkpoint.metadata.preprocessing
        properties = replace(properties, bicubic_gain=stored["bicubic_gain"], density=stored["density"])
    log.info(f"Windows have up to {density:.3g} events per input pixel. Validating on {val_split.label}.")
    device = setup.accelerator.device
    val_dataset = create_evaluation_dataset(val_recordings, val_config, config.eval, layout, device)
    return train_dataset, val_dataset, properties, splits.record


def create_metadata(
    config: ESRConfig, val_dataset: EvaluationDataset, properties: InferredProperties, record: TrainingRecord
) -> ModelMetadata:
    """Return the metadata of the run's weights files. Scoring repeats the preprocessing of `val_dataset`."""
    preprocessing = serialize_preprocessing(val_dataset.config, properties)
    return ModelMetadata("esr", config.model.model_dump(), preprocessing, POLARITIES, training_record=record)


def check_restored_state(config: ESRConfig, setup: RunSetup) -> None:
    """Raise UserError if `train.restore` would load the state of another optimizer or schedule."""
    checkpoint = setup.initial_checkpoint
    if checkpoint is None or checkpoint.training_state is None:
        return
    progress = checkpoint.training_state.progress
    for section, name in (("optimizer", config.optimizer.name), ("schedule", config.schedule.name)):
        stored_name = progress.get(section) or progress.get("settings", {}).get(f"{section}.name", name)
        if section in config.train.restore and stored_name != name:
            raise UserError(
                f"{checkpoint.path}: its {section} is {stored_name}, not {name}. Remove {section} from train.restore."
            )
