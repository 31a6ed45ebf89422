"""Train a network on point clouds, in 3D or 4D.

accelerate launch train/minkowski.py
accelerate launch train/minkowski.py finetune --data /path/to/cloud.las
accelerate launch train/minkowski.py scannet --data /path/to/prepared/scannet
"""

import torch

from segwright.common.allocator import reuse_freed_memory
from segwright.evaluate.minkowski.metric import PointCloudMetric
from segwright.evaluate.minkowski.predictor import PointCloudPredictor
from segwright.evaluate.result import EvaluationResult
from segwright.models.losses import compute_loss
from segwright.train.engine.class_weights import compute_class_weights
from segwright.train.engine.optim import create_momentum_schedule, create_optimizer, create_schedule
from segwright.train.engine.run import Run
from segwright.train.engine.setup import RunSetup
from segwright.train.launch import launch
from segwright.train.preparation import minkowski as preparation
from segwright.train.recipes.minkowski import RECIPES, MinkowskiConfig


def train(config: MinkowskiConfig, setup: RunSetup) -> EvaluationResult:
    """Train or resume, and return the result of the last validation."""
    accelerator = setup.accelerator
    reuse_freed_memory(accelerator.device)
    config = preparation.select_settings(config, setup)
    train_dataset, val_dataset, record = preparation.open_datasets(config, setup)
    info = train_dataset.info
    config = preparation.apply_dataset_settings(config, setup, train_dataset)
    network = preparation.create_network(config, train_dataset)
    setup.initial_checkpoint = preparation.adapt_initial_checkpoint(config, setup, network)
    optimizer = create_optimizer(network, config.optimizer)
    schedule = create_schedule(config.optimizer, config.train.batch_size, len(train_dataset.names))
    momentum_schedule = create_momentum_schedule(config.optimizer)
    class_weights = compute_class_weights(setup, info.class_names, train_dataset, train_dataset.count_labels)
    metadata = preparation.create_metadata(config, info, record)

    with Run(
        setup,
        network,
        optimizer,
        schedule,
        train_dataset,
        val_dataset,
        metadata,
        class_weights,
        momentum_schedule=momentum_schedule,
    ) as run:
        predictor = PointCloudPredictor(run.loaded_model, info)
        while True:
            for step in run.iterate_steps():
                for batch in step.micro_batches:
                    with accelerator.accumulate(run.model):
                        logits = run.model(*batch.inputs)
                        loss = compute_loss(logits, batch.labels, config.loss, class_weights)
                        accelerator.backward(loss)
                    counts = torch.stack([logits.argmax(1) == batch.labels, batch.labels >= 0]).sum(1)
                    run.accumulate_metrics(loss, counts=counts)
                run.update_weights(clip=config.optimizer.clip)
                if step.should_log:
                    run.log_training(compute_training_scores(run.get_counts()))
            result = run.validate(predictor, PointCloudMetric(predictor, val_dataset, accelerator))
            if not run.should_continue():
                return result


def compute_training_scores(counts: torch.Tensor | None) -> dict[str, float]:
    """Return the voxel accuracy from the counts of correct and of labeled voxels, or nothing if it is undefined."""
    if counts is None:
        return {}
    correct_count, labeled_count = counts.tolist()
    return {"precision_at_1": 100 * correct_count / labeled_count} if labeled_count else {}


if __name__ == "__main__":
    launch("minkowski", RECIPES, train)
