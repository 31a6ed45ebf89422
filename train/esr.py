"""Train a model that maps the events of a low-resolution sensor to those of a higher-resolution one.

accelerate launch train/esr.py
accelerate launch train/esr.py finetune --data /path/to/recording.aedat4
accelerate launch train/esr.py esr --data /path/to/prepared/nfs
accelerate launch train/esr.py finetune --data /path/to/recording.aedat4 train.init=BMCNet_plain_nfs_x4.pth
"""

from functools import partial

from segwright.common.allocator import reuse_freed_memory
from segwright.data.esr.counts import POLARITIES
from segwright.evaluate.esr.metric import prepare_metric
from segwright.evaluate.esr.predictor import EventPredictor
from segwright.evaluate.esr.visualize import draw_tensor_panels
from segwright.evaluate.result import EvaluationResult
from segwright.models.esr.losses import compute_step_losses
from segwright.models.esr.registry import create_model
from segwright.train.engine.class_weights import compute_class_weights
from segwright.train.engine.optim import create_optimizer
from segwright.train.engine.run import Run
from segwright.train.engine.setup import RunSetup
from segwright.train.launch import launch
from segwright.train.preparation.esr import check_restored_state, create_metadata, open_datasets
from segwright.train.recipes.esr import RECIPES, ESRConfig, get_architecture_settings
from segwright.train.upstream.esr import convert_upstream_config


def train(config: ESRConfig, setup: RunSetup) -> EvaluationResult:
    """Train or resume a run, and return its last validation result."""
    accelerator = setup.accelerator
    reuse_freed_memory(accelerator.device)
    if not setup.is_resuming:
        config = setup.apply_inferred_settings(config, get_architecture_settings(config, setup.recipe_name))
    network = create_model(config.model, config.data.scale)
    if config.quick_start:
        network.init_quick_start(config.data.scale)
    optimizer = create_optimizer(network, config.optimizer)
    check_restored_state(config, setup)
    train_dataset, val_dataset, properties, record = open_datasets(config, setup)
    schedule = config.schedule.create_schedule(config.optimizer.lr, config.train.batch_size, len(train_dataset.names))
    class_weights = compute_class_weights(setup, POLARITIES, train_dataset, train_dataset.count_labels)
    metadata = create_metadata(config, val_dataset, properties, record)
    compute_losses = partial(compute_step_losses, straight_through=config.quick_start, clipped=network.clips_outputs)

    with Run(setup, network, optimizer, schedule, train_dataset, val_dataset, metadata, class_weights) as run:
        predictor = EventPredictor(run.loaded_model)
        create_metric = prepare_metric(
            predictor, val_dataset, properties.bicubic_gain, accelerator, record_samples=False
        )
        while True:
            for step in run.iterate_steps():
                for batch in step.micro_batches:
                    with accelerator.accumulate(run.model):
                        outputs, _ = run.model(batch.inputs, every_step=True, clipped=False)  # from a zero state
                        losses = compute_losses(outputs, batch.targets, class_weights, logarithmic=config.log_loss)
                        accelerator.backward(losses.sum())
                    last_mse = losses[-1]
                    if config.log_loss:
                        (last_mse,) = compute_losses(outputs[:, -1:].detach(), batch.targets[:, -1:], class_weights)
                    run.accumulate_metrics(losses.sum(), last_mse=last_mse)
                run.update_weights(clip=config.optimizer.clip)
                if step.should_log:
                    counts = {
                        "input": batch.inputs[0, train_dataset.target_slice][-1],
                        "output": outputs[0, -1].detach().relu(),
                        "truth": batch.targets[0, -1],
                    }
                    run.log_training(images={"counts": draw_tensor_panels(counts)})
            result = run.validate(predictor, create_metric())
            if not run.should_continue():
                return result


if __name__ == "__main__":
    launch("esr", RECIPES, train, convert_upstream_config)
