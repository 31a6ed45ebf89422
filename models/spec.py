"""The interface of every model, and the rows of each task's `MODELS` table."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from pydantic import create_model
from torch import Tensor, nn

from segwright.common.checkpoint import Checkpoint
from segwright.common.config import Config, flatten_dict
from segwright.common.errors import UserError, format_suggestion
from segwright.models.ops.compilation import CompiledForward
from segwright.models.ops.weight_cache import CachingModule


class ModelConfig(Config):
    """The `model.*` settings. A subclass gives `architecture` its key in `MODELS` as the default."""

    architecture: str
    """The network: a key of the task's `MODELS` table. It determines the other `model.*` settings."""


@dataclass(frozen=True)
class ModelIO:
    """What the data determines about a model."""

    in_channels: int
    num_classes: int
    # The tensors that will be loaded, if any. Only a model whose structure depends on their shapes reads them.
    state_dict: Mapping[str, Tensor] = field(default_factory=dict)
    scale: int = 1  # output pixels per input pixel along each axis, in super-resolution


class TaskModel(CachingModule):
    """The base class of all models. Each method has a default.

    A model whose shapes depend on the input's values splits its `forward` in two, so that it equals
    `forward_static(**(inputs | precompute_indices(**inputs)))`. `precompute_indices` marks the sizes that vary with
    `mark_dynamic_axes`; a change in any other compiles another graph.

    Attributes:
        captures_inference: Whether a predictor replays the compiled `forward_static` from CUDA graphs.
        captures_training: Whether training does. Both suit models with few input shapes and many small kernels.
    """

    captures_inference = False
    captures_training = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run `forward`. With gradients it clears the weight cache, which cannot detect a fused optimizer's step."""
        if self.weight_cache is not None and torch.is_grad_enabled():
            self.weight_cache.values.clear()
        return super().__call__(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the compiled function, which would run a copy of the model with the original's weights."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        state.pop("forward_static", None)
        return state

    @property
    def is_compiled(self) -> bool:
        """Whether `compile_static` has replaced `forward_static`."""
        return "forward_static" in vars(self)

    def precompute_indices(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Return the keyword arguments of `forward_static` whose shapes depend on values. It may synchronize."""
        return {}

    def forward_static(self, *args: Any, **kwargs: Any) -> Any:
        """Run the part of `forward` that never synchronizes with the device and compiles into one graph."""
        return self.forward(*args, **kwargs)

    def compile_static(self, **options: Any) -> None:
        """Compile `forward_static` in place with the `options` of `torch.compile`, once the model is on its device."""
        if type(self).forward_static is TaskModel.forward_static:
            self.compile(**options)
            return
        self.forward_static = CompiledForward(  # type: ignore[method-assign]
            self,
            self.forward_static,
            {"dynamic": False} | options,
            captures_inference=self.captures_inference,
            captures_training=self.captures_training,
        )

    def create_example_inputs(self, seed: int) -> dict[str, Tensor]:
        """Return small random keyword arguments for `forward`. Different seeds give different values."""
        raise UserError(f"{type(self).__name__} defines no create_example_inputs, which ONNX export needs.")

    def get_parameter_groups(self, config: Any) -> list[dict[str, Any]]:
        """Return the optimizer's parameter groups for the task's `optimizer.*` settings.

        A group's "lr_scale" multiplies the scheduled learning rate.
        """
        return [{"params": [parameter for parameter in self.parameters() if parameter.requires_grad]}]

    def get_class_axes(self) -> dict[str, int | None]:
        """Return the state-dict keys that depend on the class list, so that `train.init` can replace the head.

        Each maps to the axis along which the classes run, or to None if there is no such axis.
        """
        return {}

    def get_optimized_modules(self) -> Iterable[nn.Module]:
        """Return the modules whose layers `optimize_for_device` may replace by faster forms."""
        return [self]


def get_default_model_io(_config: Any, checkpoint: Checkpoint) -> ModelIO:
    """Return the `ModelIO` of a model that takes its input width from its config."""
    return ModelIO(0, len(checkpoint.metadata.class_names), checkpoint.state_dict)


@dataclass(frozen=True)
class ModelSpec[C: ModelConfig]:
    """One row of a task's `MODELS` table.

    Attributes:
        config_class: The settings of this architecture.
        build_model: Returns a model with random weights. It must not download anything.
        infer_model_io: Returns the `ModelIO` that a checkpoint was trained with, with the tensors to load.
        convert_checkpoint: Converts the contents of another code base's file, or returns None if it is not one.
    """

    config_class: type[C]
    build_model: Callable[[C, ModelIO], TaskModel]
    infer_model_io: Callable[[C, Checkpoint], ModelIO] = get_default_model_io
    convert_checkpoint: Callable[[Mapping[str, Any], Path], Checkpoint | None] | None = None


type ModelTable = Mapping[str, ModelSpec[Any]]


def get_model_spec(models: ModelTable, architecture: object, source: object = "settings") -> ModelSpec[Any]:
    """Return the row for `architecture`; for None, the first. An error message starts with `source`."""
    if architecture is None:
        return next(iter(models.values()))
    if str(architecture) not in models:
        suggestion = format_suggestion(str(architecture), models)
        raise UserError(f"{source}: model.architecture={architecture} is not a model of this task. {suggestion}")
    return models[str(architecture)]


def apply_overrides_with_architecture[C: Config](
    config: C, overrides: Mapping[str, Any], models: ModelTable, source: object = "settings"
) -> C:
    """Like `config.apply_overrides`, but `model.architecture` first selects the class of `config.model`.

    Settings that the previous and the new class share keep their values.
    """
    architecture = flatten_dict(overrides).get("model.architecture")
    if architecture is not None and "model" in type(config).model_fields:
        model_class = get_model_spec(models, architecture, source).config_class
        if type(config).model_fields["model"].annotation is not model_class:
            values = config.model_dump()
            values["model"] = {key: value for key, value in values["model"].items() if key in model_class.model_fields}
            values["model"]["architecture"] = architecture
            values = flatten_dict(values) | flatten_dict(overrides)
            return _create_config(type(config), model_class, values, source)
    return config.apply_overrides(overrides, source)


def _create_config[C: Config](base: type[C], model_class: type[Any], values: Mapping[str, Any], source: object) -> C:
    """Return an instance of a subclass of `base` whose field `model` has the type `model_class`."""
    if "__reduce__" in vars(base):  # itself such a subclass
        base = base.__bases__[0]
    config_class = create_model(base.__name__, __base__=base, model=(model_class, model_class()))

    def reduce_config(config: C) -> tuple[Any, ...]:
        return _create_config, (base, model_class, config.model_dump(), "settings")

    # Pickle cannot find a generated class by its name.
    config_class.__reduce__ = reduce_config  # type: ignore[method-assign,assignment]
    return config_class().apply_overrides(values, source)
