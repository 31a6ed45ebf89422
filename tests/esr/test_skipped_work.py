"""The model of `finetune` skips empty regions and unused steps without changing its output."""

import numpy as np
import pytest
import torch

from segwright import load_predictor
from segwright.common import checkpoint
from segwright.models.esr.residual import TILE_LENGTH, ResidualConfig, ResidualNetwork
from support.events import create_moving_bar


@pytest.fixture
def model():
    torch.manual_seed(0)
    model = ResidualNetwork(ResidualConfig(basech=4), 2)
    torch.nn.init.normal_(model.tail.weight)
    return model


@pytest.mark.parametrize("rate", [0, 2e-5, 0.1])
def test_tiled_inference_matches_the_training_pass(rate, model):
    windows = torch.poisson(torch.full((1, 4, 2, 2 * TILE_LENGTH + 6, 4 * TILE_LENGTH + 31), float(rate)))
    expected, _ = model(windows, every_step=True, clipped=False)
    with torch.no_grad():
        actual, _ = model(windows, every_step=True, clipped=False)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("sensor_size", [(24, 40), (130, 130), (260, 260)])  # 64, 3 and 1 windows per pass
def test_predictor_computes_only_the_output_windows(sensor_size, model, tmp_path):
    metadata = checkpoint.ModelMetadata("esr", model.config.model_dump(), {"scale": 2})
    checkpoint.write_checkpoint(checkpoint.Checkpoint(metadata, model.state_dict()), tmp_path / "model.safetensors")
    predictor = load_predictor(tmp_path / "model.safetensors", "cpu", data={"window": 1500})
    records = np.rec.fromarrays(create_moving_bar(), names="x,y,t,p")
    image_counts = []
    predictor.model.register_forward_hook(
        lambda _model, _inputs, outputs: image_counts.append(outputs[0].shape[:-3].numel())
    )

    def predict_stream():
        return np.concatenate([predictor.predict(records, sensor_size).events, predictor.flush().events])

    actual = predict_stream()
    assert sum(image_counts) == len(records) // 1500
    predictor.model.has_independent_steps = False
    np.testing.assert_array_equal(actual, predict_stream())
