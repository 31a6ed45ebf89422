"""Train BEVCar.

accelerate launch train/bevcar.py
accelerate launch train/bevcar.py bevcar --data /path/to/nuscenes
accelerate launch train/bevcar.py finetune --data /path/to/rig train.init=BEVCar_model-000050000.pth
"""

import torch

from segwright.common.allocator import reuse_freed_memory
from segwright.evaluate.bevcar.metric import BevMetric
from segwright.evaluate.bevcar.predictor import BevPredictor
from segwright.evaluate.result import EvaluationResult
from segwright.metrics.bevcar import BevSegmentationMetric
from segwright.models.bevcar.finetune import adapt_checkpoint
from segwright.models.bevcar.losses import compute_unweighted_losses
from segwright.train.engine.class_weights import compute_class_weights
from segwright.train.engine.optim import create_optimizer, create_schedule
from segwright.train.engine.run import Run
from segwright.train.engine.setup import RunSetup
from segwright.train.launch import launch
from segwright.train.preparation.bevcar import create_metadata, create_network, open_training_data
from segwright.train.recipes.bevcar import RECIPES, BEVCarConfig
from segwright.train.upstream.bevcar import convert_training_config


def train(config: BEVCarConfig, setup: RunSetup) -> EvaluationResult:
    """Train or resume, and return the last validation result."""
    accelerator = setup.accelerator
    if not config.model.recompute:
        reuse_freed_memory(accelerator.device)

    data = open_training_data(config, setup)
    train_dataset = data.train_dataset
    val_dataset = data.val_dataset
    network = create_network(data.model_config, setup)
    if setup.initial_checkpoint and not setup.is_resuming:
        setup.initial_checkpoint = adapt_checkpoint(setup.initial_checkpoint, network)
    classes = network.classes
    metadata = create_metadata(data, classes)
    optimizer = create_optimizer(network, config.optimizer)
    schedule = create_schedule(config.optimizer, config.train.batch_size, len(train_dataset.names))
    class_weights = compute_class_weights(
        setup, classes, train_dataset, train_dataset.count_labels, train_dataset.count_cells
    )
    train_metric = BevSegmentationMetric(classes, train_dataset.conditions, data.model_config.grid, accelerator.device)

    with Run(setup, network, optimizer, schedule, train_dataset, val_dataset, metadata, class_weights) as run:
        predictor = BevPredictor(run.loaded_model)
        while True:
            for step in run.iterate_steps():
                for batch in step.micro_batches:
                    with accelerator.accumulate(run.model):
                        logits = run.model(**batch.inputs)
                        losses = compute_unweighted_losses(
                            logits, batch.labels, batch.valid, classes, batch.labeled, class_weights
                        )
                        loss_weights = network.loss_weights()
                        loss = torch.stack([loss_weights[name] * losses[name] for name in losses]).sum()
                        accelerator.backward(loss)
                    run.accumulate_metrics(
                        loss,
                        counts=train_metric.count_batch(
                            logits, batch.labels, batch.valid, batch.condition, batch.labeled
                        ),
                        **{f"{name}_loss": value for name, value in losses.items()},
                        **{f"{name}_weight": value for name, value in loss_weights.items()},
                    )
                run.update_weights(clip=config.optimizer.clip)
                if step.should_log:
                    run.log_training(train_metric.compute_class_ious(run.get_counts()))
            result = run.validate(predictor, BevMetric(predictor, val_dataset, accelerator))
            if not run.should_continue():
                return result


if __name__ == "__main__":
    launch("bevcar", RECIPES, train, convert_training_config)
