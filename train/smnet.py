"""Train Semantic MapNet: posed RGB-D frames to a top-down semantic map.

accelerate launch train/smnet.py
accelerate launch train/smnet.py finetune --data /path/to/tours_and_points
accelerate launch train/smnet.py smnet --data /path/to/prepared
"""

from segwright.common.allocator import reuse_freed_memory
from segwright.common.checkpoint import ModelMetadata
from segwright.data.smnet.crops import open_crop_dataset
from segwright.evaluate.result import EvaluationResult
from segwright.evaluate.smnet.floors import open_evaluation_dataset
from segwright.evaluate.smnet.metric import create_map_metric
from segwright.evaluate.smnet.predictor import MapPredictor
from segwright.metrics.confusion import ConfusionMatrix
from segwright.metrics.smnet import compute_mean_scores
from segwright.models.losses import compute_loss
from segwright.train.engine.class_weights import compute_class_weights
from segwright.train.engine.optim import create_optimizer, create_schedule
from segwright.train.engine.run import Run
from segwright.train.engine.setup import RunSetup
from segwright.train.launch import launch
from segwright.train.preparation.smnet import create_network, open_encoded_data, replace_checkpoint_encoder
from segwright.train.recipes.smnet import RECIPES, SMNetConfig
from segwright.train.upstream.smnet import convert_upstream_config


def train(config: SMNetConfig, setup: RunSetup) -> EvaluationResult:
    """Train or resume, and return the result of the last validation."""
    accelerator = setup.accelerator
    reuse_freed_memory(accelerator.device)
    data = open_encoded_data(config, setup)
    model_config = data.model_config
    class_names = data.dataset.class_names
    train_dataset = open_crop_dataset(
        data.dataset, config.data.train_split, model_config.encoder.features, ego_downsample=model_config.ego_downsample
    )
    in_channels = train_dataset.feature_channels
    val_dataset = open_evaluation_dataset(
        data.dataset, config.data.val_split, model_config, in_channels, config.eval, accelerator.device
    )

    network = create_network(config, data, in_channels)
    if setup.initial_checkpoint:
        setup.initial_checkpoint = replace_checkpoint_encoder(setup.initial_checkpoint, data, setup)
    optimizer = create_optimizer(network, config.optimizer)
    schedule = create_schedule(config.optimizer, config.train.batch_size, len(train_dataset.names))
    preprocessing = {"val_split": config.data.val_split}
    metadata = ModelMetadata(
        "smnet", model_config.get_stored_settings(), preprocessing, tuple(class_names), training_record=data.record
    )
    class_weights = compute_class_weights(setup, class_names, train_dataset, train_dataset.count_classes)

    with Run(setup, network, optimizer, schedule, train_dataset, val_dataset, metadata, class_weights) as run:
        predictor = MapPredictor(run.loaded_model)
        while True:
            for step in run.iterate_steps():
                for batch in step.micro_batches:
                    with accelerator.accumulate(run.model):
                        logits, labels = batch.select_observed(run.model(*batch.model_inputs))
                        loss = compute_loss(logits, labels, config.loss, class_weights)
                        accelerator.backward(loss)
                    confusion = ConfusionMatrix(len(class_names), len(class_names), device=accelerator.device)
                    confusion.update(labels, logits.argmax(1))
                    run.accumulate_metrics(loss, counts=confusion.counts)
                run.update_weights(clip=config.optimizer.clip)
                if step.should_log:
                    counts = run.get_counts()
                    run.log_training(None if counts is None else compute_mean_scores(counts, class_names))
            result = run.validate(predictor, create_map_metric(predictor, val_dataset, accelerator))
            if not run.should_continue():
                return result


if __name__ == "__main__":
    launch("smnet", RECIPES, train, convert_upstream_config)
