"""Fine-tune a backbone for segmentation, on ImageNet-S or on any directory of images and masks.

accelerate launch train/imagenet_s.py
accelerate launch train/imagenet_s.py finetune --data /path/to/directory
accelerate launch train/imagenet_s.py vit_small_sere --data /path/to/ImageNetS919
"""

from segwright.common.allocator import reuse_freed_memory
from segwright.data.imagenet_s.dataset import CropDataset, SegmentationDataset
from segwright.evaluate.imagenet_s.metric import SegmentationMetric
from segwright.evaluate.imagenet_s.predictor import ImagePredictor
from segwright.evaluate.result import EvaluationResult
from segwright.models.imagenet_s.initialization import create_pretrained_model
from segwright.models.imagenet_s.losses import compute_pixel_loss, compute_sampled_pixel_loss
from segwright.models.imagenet_s.receptive_field import get_rf_layers
from segwright.train.engine.class_weights import compute_class_weights
from segwright.train.engine.optim import create_optimizer, create_schedule
from segwright.train.engine.run import Run
from segwright.train.engine.sampler import create_shard_sampler
from segwright.train.engine.setup import RunSetup
from segwright.train.launch import launch
from segwright.train.preparation.imagenet_s import create_metadata, open_datasets, open_feature_cache
from segwright.train.recipes.imagenet_s import RECIPES, ImageNetSConfig
from segwright.train.sizing.imagenet_s import infer_settings


def train(config: ImageNetSConfig, setup: RunSetup) -> EvaluationResult:
    """Train or resume a run, and return the result of its last validation."""
    accelerator = setup.accelerator
    reuse_freed_memory(accelerator.device)
    train_dataset, val_dataset, record = open_datasets(config.data, setup)
    class_names = train_dataset.info.class_names
    if config.data.auto_size and not setup.is_resuming:
        config = setup.apply_inferred_settings(config, infer_settings(config, setup, train_dataset))
        train_dataset = CropDataset(train_dataset.split, config.data, train_dataset.info)
        val_dataset = SegmentationDataset(val_dataset.split, config.data, val_dataset.info)
    with accelerator.local_main_process_first():  # so that each machine downloads the backbone once
        network = create_pretrained_model(config.model, len(class_names), setup.get_checkpoint_for_module("backbone"))
    optimizer = create_optimizer(network, config.optimizer)
    class_weights = compute_class_weights(setup, class_names, train_dataset, train_dataset.count_labels)
    metadata = create_metadata(network, config.data, train_dataset.info, record)
    cache = open_feature_cache(network, train_dataset, setup)
    dataset = cache or train_dataset
    sampler = create_shard_sampler(config.train, cache.shards) if cache else None
    sample_count = len(dataset.names)
    schedule = create_schedule(config.optimizer, config.train.batch_size, sample_count)
    compute_loss = compute_sampled_pixel_loss if config.model.head == "decoder" else compute_pixel_loss
    search_steps = [
        config.train.get_last_step_of_epoch(epoch, sample_count) for epoch in config.optimizer.search_epochs
    ]

    with Run(setup, network, optimizer, schedule, dataset, val_dataset, metadata, class_weights, sampler) as run:
        predictor = ImagePredictor(run.loaded_model)
        while True:
            for step in run.iterate_steps():
                for batch in step.micro_batches:
                    with accelerator.accumulate(run.model):
                        logits = run.model(batch.images, batch.features)
                        loss = compute_loss(logits, batch.labels, class_weights, config.loss)
                        accelerator.backward(loss)
                    run.accumulate_metrics(loss)
                run.update_weights(clip=config.optimizer.clip)
                if config.model.rf_mode == "search" and step.number in search_steps:
                    for layer in get_rf_layers(network):
                        layer.expand_branches()
                if step.should_log:
                    run.log_training()
            result = run.validate(predictor, SegmentationMetric(predictor, val_dataset, accelerator))
            if not run.should_continue():
                if cache:
                    cache.clear_cache()
                return result


if __name__ == "__main__":
    launch("imagenet_s", RECIPES, train)
