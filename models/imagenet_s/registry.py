"""The `MODELS` table of image segmentation."""

import torch

from segwright.common.checkpoint import Checkpoint
from segwright.common.errors import UserError
from segwright.models.imagenet_s.config import SegmenterConfig
from segwright.models.imagenet_s.convert import convert_upstream_checkpoint
from segwright.models.imagenet_s.receptive_field import insert_rf_layers
from segwright.models.spec import ModelIO, ModelSpec, ModelTable, TaskModel

IMAGE_CHANNELS = 3


def build_segmenter(config: SegmenterConfig, model_io: ModelIO) -> TaskModel:
    """Return the model with random weights. RF layers take their shapes from `model_io.state_dict`."""
    # timm is slow to import.
    from segwright.models.imagenet_s.decoder import DecoderSegmenter
    from segwright.models.imagenet_s.linear import create_linear_segmenter

    create_model = DecoderSegmenter if config.head == "decoder" else create_linear_segmenter
    model = create_model(config, model_io.num_classes)
    stored_names = model.state_dict().keys()
    if any(buffer.is_meta and name not in stored_names for name, buffer in model.named_buffers()):
        # Some backbones compute constant buffers that no checkpoint stores, so they need a real device.
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            model = create_model(config, model_io.num_classes)
    if config.rf_mode:
        insert_rf_layers(model, model_io.state_dict)
    return model


def infer_model_io(config: SegmenterConfig, checkpoint: Checkpoint) -> ModelIO:
    """Return the `ModelIO` from the shape of the head, since an authors' file has no class names."""
    state_dict = checkpoint.state_dict
    key = "head.coarse_classifier.weight" if config.head == "decoder" else "head.weight"
    if key not in state_dict:
        raise UserError(
            f"{checkpoint.path}: has no tensor {key}. Check that it is the right file, for model.head={config.head}."
        )
    num_classes = len(state_dict[key])
    is_convnext = any(name.startswith("backbone.stages.") for name in state_dict)
    if is_convnext and config.head == "linear":
        num_classes //= config.sub_pixels**2
    return ModelIO(IMAGE_CHANNELS, max(num_classes, 1), state_dict)


MODELS: ModelTable = {
    "linear": ModelSpec(SegmenterConfig, build_segmenter, infer_model_io, convert_upstream_checkpoint),
}
