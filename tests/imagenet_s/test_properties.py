"""The optimized implementations against their definitions."""

import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from segwright.data.imagenet_s.config import DataConfig
from segwright.data.imagenet_s.transforms import augment_sample
from segwright.metrics.imagenet_s import compute_boundary_mask
from segwright.models.imagenet_s.labels import full_size_labels
from segwright.models.imagenet_s.losses import compute_pixel_loss

SEEDS = st.integers(0, 2**31)


def generate_sizes(max_length, min_length=1):
    return st.tuples(st.integers(min_length, max_length), st.integers(min_length, max_length))


@given(SEEDS, st.integers(1, 300), generate_sizes(12), generate_sizes(200))
def test_labels_are_the_argmax_of_the_resized_logits(seed, num_classes, logit_size, image_size):
    logits = torch.randn(num_classes, *logit_size, generator=torch.Generator().manual_seed(seed))
    resized_logits = F.interpolate(logits[None], image_size, mode="bilinear")[0]
    selected_logits = resized_logits.gather(0, full_size_labels(logits, image_size).long()[None])[0]
    torch.testing.assert_close(selected_logits, resized_logits.amax(0), atol=1e-5, rtol=0)


@given(SEEDS, st.integers(1, 40), generate_sizes(6), generate_sizes(90))
def test_tie_selects_the_lowest_class_id(seed, num_classes, logit_size, image_size):
    logits = torch.randn(num_classes, *logit_size, generator=torch.Generator().manual_seed(seed))
    assert torch.equal(full_size_labels(logits.repeat(3, 1, 1), image_size), full_size_labels(logits, image_size))
    assert not full_size_labels(torch.ones_like(logits), image_size).any()


@given(SEEDS, generate_sizes(400), st.integers(1, 200))
def test_boundary_is_where_a_window_has_several_labels(seed, size, block_size):
    height, width = size
    blocks = np.random.default_rng(seed).integers(-1, 2, (height // block_size + 1, width // block_size + 1), np.int16)
    labels = blocks.repeat(block_size, 0).repeat(block_size, 1)[:height, :width]
    radius = max(1, round(0.03 * np.hypot(height, width)))
    window_size = 2 * radius + 1
    padded_labels = torch.from_numpy(np.pad(labels, radius, constant_values=7)).float()
    column_windows = padded_labels.unfold(0, window_size, 1)
    maxima = column_windows.amax(-1).unfold(1, window_size, 1).amax(-1)
    minima = column_windows.amin(-1).unfold(1, window_size, 1).amin(-1)
    assert np.array_equal(compute_boundary_mask(labels), maxima != minima)


@given(SEEDS, generate_sizes(300, min_length=60))
def test_augmentation_keeps_image_and_mask_aligned(seed, size):
    height, width = size
    blocks = np.random.default_rng(seed).integers(2, size=(10, 10), dtype=np.uint16)
    class_ids = blocks.repeat(30, 0).repeat(30, 1)[:height, :width]
    image = Image.fromarray((255 * class_ids).astype(np.uint8)).convert("RGB")
    crop, mask = augment_sample(image, 1000 * class_ids, DataConfig(jitter=0, blur=0), np.random.default_rng(seed))
    assert set(np.unique(mask)) <= {0, 1000}
    assert ((np.asarray(crop)[..., 0] > 127) == (mask == 1000)).mean() > 0.98


def test_loss_is_zero_without_labeled_pixels():
    logits = torch.randn(2, 3, 4, 4, requires_grad=True)
    loss = compute_pixel_loss(logits, torch.full((2, 32, 32), -1))
    loss.backward()
    assert loss.item() == 0
    assert not logits.grad.any()
