"""The conversion that `train.sync_batch_norm` applies on several GPUs."""

import timm
import torch
from torch import nn

from segwright.train.engine.finetune import synchronize_batch_norm


def test_conversion_keeps_the_activations_inside_timms_norm_layers():
    torch.manual_seed(0)
    model = timm.create_model("test_efficientnet").eval()
    assert isinstance(model.bn1, timm.layers.BatchNormAct2d)
    images = torch.randn(2, 3, 32, 32)
    expected = model(images)
    parameters = dict(model.named_parameters())

    synchronize_batch_norm(model)

    assert isinstance(model.bn1, nn.SyncBatchNorm)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in model.modules())
    assert all(parameter is parameters[name] for name, parameter in model.named_parameters())  # the optimizer's
    assert torch.equal(model(images), expected)
