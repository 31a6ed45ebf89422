"""The architectures that `model.architecture` selects."""

from segwright.models.bevcar.base import BevModel
from segwright.models.bevcar.config import BevModelConfig
from segwright.models.bevcar.convert import convert_upstream_checkpoint
from segwright.models.bevcar.simple_bev import SimpleBev, SimpleBevConfig
from segwright.models.bevcar.simple_lift_fuse import SimpleLiftFuse, SimpleLiftFuseConfig
from segwright.models.bevcar.transformer import BEVCar
from segwright.models.spec import ModelIO, ModelSpec, ModelTable, get_model_spec

# The config determines the input channels and the classes, so no model reads its `ModelIO`.
MODELS: ModelTable = {
    # One converter serves all three, since it infers the architecture from the keys.
    "transformer": ModelSpec(
        BevModelConfig, lambda config, _: BEVCar(config), convert_checkpoint=convert_upstream_checkpoint
    ),
    "simple_lift_fuse": ModelSpec(SimpleLiftFuseConfig, lambda config, _: SimpleLiftFuse(config)),
    "simple_bev": ModelSpec(SimpleBevConfig, lambda config, _: SimpleBev(config)),
}


def create_model(config: BevModelConfig) -> BevModel:
    """Return the model of `config.architecture` with random weights."""
    spec = get_model_spec(MODELS, config.architecture)
    model = spec.build_model(config, ModelIO(in_channels=3, num_classes=len(config.classes)))
    assert isinstance(model, BevModel)
    return model
