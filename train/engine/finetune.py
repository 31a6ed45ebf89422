"""Freeze modules, and load `train.init` into a new run's model and optimizer."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from torch import Tensor, nn
from torch.optim import Optimizer

from segwright.common.checkpoint import Checkpoint, ModelMetadata, format_assumed_settings
from segwright.common.config import flatten_dict, format_config_diff
from segwright.common.errors import UserError, format_list, format_suggestion
from segwright.common.logging import log
from segwright.common.state_dict import has_module_prefix, load_state_dict_checked
from segwright.models.spec import TaskModel
from segwright.train.engine.checkpointing import load_optimizer_state
from segwright.train.engine.config import TrainConfig
from segwright.train.engine.progress import TrainingProgress


def synchronize_batch_norm(model: nn.Module) -> None:
    """Replace the batch-norm layers of `model`, in place, by layers that share statistics between GPUs."""
    # PyTorch's converter drops the activation of timm's `BatchNormAct2d`. timm is slow to import.
    from timm.layers.norm_act import convert_sync_batchnorm

    convert_sync_batchnorm(model)


def freeze_modules(model: nn.Module, patterns: Sequence[str]) -> list[nn.Module]:
    """Turn off the gradients of the modules and parameters that match `train.freeze`. Return the matched modules."""
    members = dict(model.named_modules()) | dict(model.named_parameters())
    del members[""]  # the model itself
    frozen_modules = []
    for pattern in patterns:
        matches = [member for name, member in members.items() if fnmatchcase(name, pattern)]
        if not matches:
            suggestion = format_suggestion(pattern, [name for name in members if name.count(".") <= pattern.count(".")])
            raise UserError(f"train.freeze: no module or parameter matches {pattern}. {suggestion}")
        for member in matches:
            member.requires_grad_(False)
            if isinstance(member, nn.Module):
                frozen_modules.append(member)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError(
            f"train.freeze={list(patterns)} freezes every parameter. Remove at least one pattern from train.freeze."
        )
    return frozen_modules


def set_training_mode(model: nn.Module, frozen_modules: Sequence[nn.Module], config: TrainConfig) -> None:
    """Put `model` into training mode, except the norm layers whose running statistics must not change."""
    model.train()
    for root in [model] if config.freeze_batch_norm else frozen_modules:
        for module in root.modules():
            if getattr(module, "track_running_stats", False):
                module.eval()


def remap_classifier_weights(checkpoint: Checkpoint, class_names: Sequence[str], model: TaskModel) -> Checkpoint:
    """Return `checkpoint` with the head of `model` if their classes differ. A class of both keeps its weights."""
    class_axes = model.get_class_axes()
    initial_values = model.state_dict()
    stored_names = checkpoint.metadata.class_names
    if stored_names:
        is_compatible = stored_names == tuple(class_names)
    else:
        stored_keys = [key for key in class_axes if key in checkpoint.state_dict]
        is_compatible = all(checkpoint.state_dict[key].shape == initial_values[key].shape for key in stored_keys)
    if is_compatible or not class_axes:
        return checkpoint

    shared_names = [name for name in class_names if name in stored_names]
    target_indices = [class_names.index(name) for name in shared_names]
    source_indices = [stored_names.index(name) for name in shared_names]
    state_dict = dict(checkpoint.state_dict)
    for key, axis in class_axes.items():
        state_dict[key] = initial_values[key].to("cpu", copy=True)
        if shared_names and key in checkpoint.state_dict and axis is not None:
            # Views of shape (sub-pixels, classes, ...)
            target = state_dict[key].movedim(axis, 0).unflatten(0, (-1, len(class_names)))
            source = checkpoint.state_dict[key].movedim(axis, 0).unflatten(0, (-1, len(stored_names)))
            if target[:, 0].shape == source[:, 0].shape:
                target[:, target_indices] = source[:, source_indices].to(target.dtype)
    state = checkpoint.training_state
    if state:
        state = replace(state, optimizer_state=_remove_optimizer_slots(state.optimizer_state, class_axes))
    shared_name_list = format_list(shared_names, 8) or "nothing"
    log.info(f"The classes differ from those of {checkpoint.path}. The head keeps: {shared_name_list}.")
    return replace(checkpoint, state_dict=state_dict, training_state=state)


def apply_initial_weights(
    checkpoint: Checkpoint,
    metadata: ModelMetadata,
    model: TaskModel,
    optimizer: Optimizer,
    config: TrainConfig,
    progress: TrainingProgress,
    sample_count: int,
) -> None:
    """Load `train.init` into `model`, and what `train.restore` names into `optimizer` and `progress`.

    Args:
        checkpoint: The contents of `train.init`.
        metadata: Describes the new run's model.
        model: The new run's model.
        optimizer: Its optimizer.
        config: The `train.*` settings.
        progress: That of a run that has not started.
        sample_count: The number of training samples.
    """
    checkpoint = remap_classifier_weights(checkpoint, metadata.class_names, model)
    load_state_dict_checked(model, checkpoint.state_dict, checkpoint.path, config.init_skip)
    log.info(
        f"Starting from {checkpoint.path}. {format_assumed_settings(checkpoint.metadata.assumed_settings)}".strip()
    )
    if diff := format_config_diff(flatten_dict(checkpoint.metadata.model_config), flatten_dict(metadata.model_config)):
        log.warning(f"these weights come from other model settings: {diff}.")
    if "optimizer" in config.restore:
        if checkpoint.training_state is None:
            raise UserError(f"{checkpoint.path}: has no optimizer state to restore. Name a file in checkpoints/.")
        slots = _remove_optimizer_slots(checkpoint.training_state.optimizer_state, config.init_skip)
        load_optimizer_state(optimizer, model, slots)
    if "step" in config.restore or "schedule" in config.restore:
        _restore_position(checkpoint, config, progress, sample_count)


def _restore_position(
    checkpoint: Checkpoint, config: TrainConfig, progress: TrainingProgress, sample_count: int
) -> None:
    stored_progress = checkpoint.training_state.progress if checkpoint.training_state else {}
    step = checkpoint.metadata.step
    if epoch_count := stored_progress.get("finished_epochs"):  # the authors' runs continue with the next epoch
        step = config.get_last_step_of_epoch(epoch_count, sample_count)
    if step is None:
        raise UserError(f"{checkpoint.path}: does not record its step. Remove step and schedule from train.restore.")
    if "step" in config.restore:
        if step >= progress.total_steps:
            raise UserError(f"{checkpoint.path}: is at step {step} of {progress.total_steps}. Raise train.steps.")
        progress.step = step
        progress.validated_step = step
        if "upstream_best" in stored_progress:  # a run of the authors' code, whose best weights are in another file
            progress.monitor, progress.inherited_score = stored_progress["upstream_best"]
    position = step + stored_progress.get("schedule_shift", 0) if "schedule" in config.restore else 0
    progress.schedule_shift = position - progress.step


def _remove_optimizer_slots(optimizer_state: Mapping[str, Tensor], prefixes: Collection[str]) -> dict[str, Tensor]:
    return {key: slot for key, slot in optimizer_state.items() if not has_module_prefix(key.split("/")[0], prefixes)}
