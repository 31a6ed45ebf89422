"""The streaming mapper, and its optimized operations against dense references."""

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from segwright import models
from segwright.common.errors import UserError
from segwright.metrics.boundary import count_boundary_matches
from segwright.models.ops.fourier import convolve_cells, prepare_kernel
from segwright.models.smnet import decoding
from segwright.models.smnet.config import SemanticMapNetConfig
from segwright.models.smnet.semantic_mapnet import SemanticMapNet
from support.rooms import INTRINSICS, render_frames

SEEDS = st.integers(0, 2**31)


def build_map(mapper, frames, translation=(0, 0, 0), **grid):
    mapper.reset(**grid)
    for color, depth, pose in frames:
        translated_pose = pose.copy()
        translated_pose[:3, 3] += translation
        assert mapper.add_frame(color, depth, translated_pose, INTRINSICS)
    return mapper.map()


@given(SEEDS, st.integers(1, 3), st.integers(1, 33), st.integers(1, 33), st.sampled_from([0, 0.01, 0.3, 1]))
def test_fourier_convolution_matches_conv2d(seed, batch_size, height, width, density):
    torch.manual_seed(seed)
    mask = torch.rand(batch_size, height, width, 1) < density
    weight = torch.randn(3, 2, 7, 7, requires_grad=True)
    maps = torch.randn(batch_size, height, width, 2, requires_grad=True)
    cell_indices = mask.flatten().nonzero()[:, 0]
    values = maps.flatten(0, 2)[cell_indices]
    actual = convolve_cells(values, cell_indices, (batch_size, height, width), prepare_kernel(weight))
    expected = F.conv2d((maps * mask).permute(0, 3, 1, 2), weight, padding=3)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    grad_output = torch.randn_like(actual)
    actual_gradients = torch.autograd.grad(actual, (maps, weight), grad_output)
    expected_gradients = torch.autograd.grad(expected, (maps, weight), grad_output)
    torch.testing.assert_close(actual_gradients, expected_gradients, atol=5e-4, rtol=1e-5)


@given(SEEDS, st.integers(1, 45), st.integers(1, 45), st.sampled_from([0, 0.002, 0.05]))
@torch.no_grad()
def test_tiled_decoding_matches_dense_decoding(seed, height, width, density):
    torch.manual_seed(seed)
    model = SemanticMapNet(SemanticMapNetConfig(memory_size=2), in_channels=1, num_classes=3).eval()
    for name, parameter in model.decoder.named_parameters():
        if name.endswith("bias"):
            parameter.normal_()  # without biases, the padding would not change the logits of an unobserved map
    mask = torch.rand(height, width) < density
    slots = mask.flatten().cumsum(0).view_as(mask) * mask
    states = F.pad(torch.randn(int(mask.sum()), 2), (0, 0, 1, 0))
    actual = torch.full((3, height, width), torch.nan)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "CPU_TILE_SIZE", 17)
        for tile, logits in model.decode_region(states, slots, decoding.Box(0, 0, height, width)):
            actual[:, *tile.slices] = logits
    torch.testing.assert_close(actual, model.decode_states(states[slots]), atol=1e-4, rtol=0)


@given(SEEDS, st.integers(1, 12), st.integers(1, 12))
def test_boundary_weight_equals_the_contour_length(seed, height, width):
    labels = np.random.default_rng(seed).integers(0, 3, (height, width), np.uint8)
    counts = count_boundary_matches(labels, labels, np.ones_like(labels, bool), 3)
    for label in (1, 2):
        contours, _ = cv2.findContours(np.uint8(labels == label), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
        assert counts[:, label].tolist() == [sum(map(len, contours))] * 4


def test_incremental_decoding_matches_decoding_once(color_weights):
    mapper = models.load(color_weights, cell=0.04)
    _, frames = render_frames(6)
    expected = build_map(mapper, frames)
    mapper.reset()
    observed_counts = []
    for frame in frames:
        mapper.add_frame(*frame, INTRINSICS)
        actual = mapper.map()
        observed_counts.append(actual.observed.sum())
    assert observed_counts == sorted(set(observed_counts))
    assert len(np.unique(expected.labels)) > 1
    np.testing.assert_equal(vars(actual), vars(expected))

    origin = np.subtract(expected.origin, 0.4)
    fixed_grid_map = build_map(mapper, frames, origin=origin, shape=np.add(expected.labels.shape, 20).tolist())
    assert (fixed_grid_map.labels[10:-10, 10:-10] == expected.labels)[expected.observed].mean() > 0.99


def test_a_growing_map_decodes_only_what_changed(color_weights, monkeypatch):
    mapper = models.load(color_weights, cell=0.2)
    _, [(color, depth, pose)] = render_frames(1)
    frames = []
    for x, z in [(0, 0), (40, 0), (-40, 0), (0, 40), (45, -40), (90, 0)]:  # each is beyond the grid
        frames.append((color, depth, pose.copy()))
        frames[-1][2][[0, 2], 3] += (x, z)
    expected = build_map(mapper, frames)
    decode_region = mapper.decode_region
    decoded_areas = []

    def record_region(states, slots, region):
        decoded_areas.append(np.prod(region.shape) / slots.numel())
        return decode_region(states, slots, region)

    monkeypatch.setattr(mapper, "decode_region", record_region)
    mapper.reset()
    for frame in frames:
        decoded_areas.clear()
        mapper.add_frame(*frame, INTRINSICS)
        actual = mapper.map()
    np.testing.assert_equal(vars(actual), vars(expected))
    assert 0 < sum(decoded_areas) < 0.5


def test_heights_and_positions_match_the_room(color_weights):
    room, frames = render_frames()
    result = build_map(models.load(color_weights), frames)
    z, x = np.indices(result.labels.shape) * result.cell + np.reshape(result.origin[::-1], (2, 1, 1))
    beds = room.boxes[room.labels == 1]
    assert len(beds) > 0
    for (min_x, _, min_z), (max_x, top, max_z) in beds:
        is_on_bed = result.observed & (x > min_x + 0.1) & (x < max_x - 0.1) & (z > min_z + 0.1) & (z < max_z - 0.1)
        assert is_on_bed.sum() > 30
        np.testing.assert_allclose(result.heights[is_on_bed], top, atol=0.002)
    assert np.nanmax(result.heights) == pytest.approx(1.4 + 0.5, abs=0.05)  # the camera's height plus the clearance


def test_georeferenced_coordinates_keep_their_precision(color_weights):
    mapper = models.load(color_weights)
    _, frames = render_frames(4)
    local_map = build_map(mapper, frames)
    translated_map = build_map(mapper, frames, translation=(640_000, 0, 5_200_000))
    origin_offset = np.subtract(translated_map.origin, local_map.origin)
    np.testing.assert_allclose(origin_offset, (640_000, 5_200_000), atol=1e-6, rtol=0)
    assert (translated_map.height_keys == local_map.height_keys).mean() > 0.999


def test_invalid_frames_leave_the_map_unchanged(color_weights):
    mapper = models.load(color_weights)
    _, [(color, depth, pose)] = render_frames(1)
    assert not mapper.add_frame(color, depth, pose * np.nan, INTRINSICS)
    assert not mapper.add_frame(color, depth * np.inf, pose, INTRINSICS)
    assert mapper.map().labels.shape == (0, 0)
    with pytest.raises(ValueError, match="float meters"):
        mapper.add_frame(color, depth.astype(np.uint16), pose, INTRINSICS)
    with pytest.raises(UserError, match="limit is 100,000,000"):
        mapper.add_frame(color, 1000 * depth, pose, INTRINSICS)
    assert mapper.add_frame(color, depth, pose, INTRINSICS)
    assert mapper.map().observed.any()
