"""Point Transformer V3 against recorded outputs of the upstream code, and without its faults."""

from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from segwright.common.errors import UserError
from segwright.models import load
from segwright.models.losses import compute_cross_entropy, compute_lovasz_loss
from segwright.models.minkowski.ptv3.config import CURVES, PointTransformerConfig
from segwright.models.minkowski.ptv3.curves import MAX_DEPTH, compute_curve_codes
from segwright.models.minkowski.ptv3.indices import compute_indices, split_into_patches
from segwright.models.minkowski.ptv3.network import PointTransformer
from support.clouds import RECORDING_DIRECTORY, load_arrays, load_tensors
from support.pointcept import write_encoder_files, write_model_file
from support.recorded import generate_state_dict

LOGIT_STEP = 16  # the recordings keep every sixteenth row
SMALL_SETTINGS = {"width": 0.0625, "encoder_depths": (4, 1, 1, 1, 1), "decoder_depths": (1,) * 4, "patch_size": 128}
FORMS = {
    "v1.5.1": {"release": "v1.5.1"},
    "bias": {"position_bias": True},
    "sonata": {"variant": "sonata", "decoder": False},
    "utonia": {"variant": "utonia"},
}


def create_small_model(class_count=5, **settings):
    torch.manual_seed(0)
    model = PointTransformer(PointTransformerConfig(**SMALL_SETTINGS | settings), 4, class_count)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model.eval()


def create_cloud(voxel_count, extent, batch_index=0):
    generator = torch.Generator().manual_seed(voxel_count)
    cells = torch.randint(extent, (voxel_count, 3), generator=generator)
    return torch.nn.functional.pad(cells, (1, 0), value=batch_index), torch.randn(voxel_count, 4, generator=generator)


def test_curve_codes_equal_the_recorded_ones_with_all_depths_in_one_call():
    recording = load_tensors("ptv3_codes")
    depths = [1, 2, 3, 7, 8, 9, 16]
    cells = [recording[f"depth{depth}.xyz"] for depth in depths]
    row_depths = torch.tensor(depths).repeat_interleave(torch.tensor([len(rows) for rows in cells]))
    expected = torch.cat([recording[f"depth{depth}.codes"] for depth in depths], 1)
    assert torch.equal(compute_curve_codes(torch.cat(cells), row_depths, 16), expected)


def test_a_parents_code_is_the_prefix_of_its_childs_at_the_largest_depth():
    cells = torch.randint(2**MAX_DEPTH, (100, 3), generator=torch.Generator().manual_seed(0))
    codes = compute_curve_codes(cells, torch.full((100,), MAX_DEPTH), MAX_DEPTH)
    assert torch.equal(codes >> 15, compute_curve_codes(cells >> 5, torch.full((100,), 16), 16))


def test_each_row_attends_to_the_recorded_patch():
    recording = load_tensors("ptv3_codes")
    patches, slots, mask = split_into_patches(recording["patch4.counts"].tolist(), 4, torch.device("cpu"))
    assert patches.flatten()[slots].tolist() == list(range(30))
    bounds = recording["patch4.bounds"].long()
    for slot, recorded_slot in zip(slots, recording["patch4.slot_of"], strict=True):
        index = torch.searchsorted(bounds, recorded_slot, right=True)
        expected = recording["patch4.slots"][bounds[index - 1] : bounds[index]]
        assert patches[slot // 4][mask[slot // 4]].tolist() == sorted(expected.tolist())


@pytest.mark.parametrize(
    ("case", "variant"),
    [
        pytest.param("ptv3_scannet", "ptv3", marks=pytest.mark.slow),
        ("ptv3_s3dis", "ptv3"),
        pytest.param("ptv3_sonata", "sonata", marks=pytest.mark.exhaustive),
        pytest.param("ptv3_utonia", "utonia", marks=pytest.mark.slow),
    ],
)
@torch.no_grad()
def test_published_layouts_give_the_recorded_logits(case, variant, tmp_path):
    recording = load_tensors(case)
    coords = recording["coords"]
    feats = recording["feats"]
    if variant == "ptv3":
        path = write_model_file(case, tmp_path / "model_best.pth")
    else:
        _, path = write_encoder_files(generate_state_dict(case, RECORDING_DIRECTORY), tmp_path, variant)
    model = load(path)
    assert (model.config.variant, model.config.encoder_channels) == (variant, ())
    assert_close(model(coords, feats)[::LOGIT_STEP], recording["logits"], rtol=0, atol=1e-4)
    if "orders" in recording:
        level_curves = [[CURVES[index] for index in order] for order in recording["orders"]]
        logits = model.forward_static(feats, **compute_indices(model.config, coords, level_curves))
        assert_close(logits[::LOGIT_STEP], recording["logits_orders"], rtol=0, atol=1e-4)
    if "logits_later" in recording:
        logits = load(path, release="v1.6.0")(coords, feats)
        assert_close(logits[::LOGIT_STEP], recording["logits_later"], rtol=0, atol=1e-4)


@pytest.mark.parametrize(("case", "recompute"), [("ptv3_tiny", False), ("ptv3_tiny_sonata", True)])
def test_training_step_gives_the_recorded_losses_and_gradients(case, recompute, tmp_path):
    recording = load_tensors(case)
    path = write_model_file(case, tmp_path / "model_last.pth")
    model = load(path, patch_size=64, shuffle_curves=False, drop_path=0, recompute=recompute).train()
    logits = model(recording["coords"], recording["feats"])
    labels = recording["labels"].long().masked_fill(recording["labels"] == 255, -1)
    losses = {"cross_entropy": compute_cross_entropy(logits, labels), "lovasz": compute_lovasz_loss(logits, labels)}
    sum(losses.values()).backward()

    assert_close(logits, recording["logits"], rtol=0, atol=2e-4)
    for name, loss in losses.items():
        assert loss.item() == pytest.approx(recording[name].item(), abs=1e-5)
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    norms = dict(zip(load_arrays(case)["grad_names"].tolist(), recording["grad_norms"].tolist(), strict=True))
    assert gradients.keys() == norms.keys()
    for name, norm in norms.items():
        assert gradients[name].norm().item() == pytest.approx(norm, rel=1e-3, abs=1e-5), name
    for key, expected in recording.items():
        prefix, _, name = key.partition(".")
        if prefix == "grad":
            assert (gradients[name] - expected).norm() <= 1e-3 * expected.norm(), name
        elif prefix == "after":
            assert_close(model.state_dict()[name], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "in_channels", "class_count", "expected"),
    [
        ({}, 6, 20, 46_167_572),
        # The published counts include the mask token, which only pre-training uses.
        ({"variant": "sonata", "decoder": False}, 9, 20, 108_486_036 - 48),
        ({"variant": "utonia", "decoder": False}, 9, 20, 137_281_484 - 54),
        ({"variant": "sonata_small", "decoder": False}, 9, 0, pytest.approx(38.6e6, abs=1e5)),
        ({"variant": "concerto_large", "decoder": False}, 9, 0, pytest.approx(207.7e6, abs=1e5)),
        ({"variant": "utonia_small", "decoder": False}, 9, 0, pytest.approx(37.2e6, abs=1e5)),
        ({"variant": "utonia_tiny", "decoder": False}, 9, 0, pytest.approx(9.3e6, abs=1e5)),
    ],
)
def test_variants_have_the_published_parameter_counts(settings, in_channels, class_count, expected):
    with torch.device("meta"):
        model = PointTransformer(PointTransformerConfig(**settings), in_channels, class_count)
    assert sum(parameter.numel() for parameter in model.parameters()) == expected


@pytest.mark.parametrize("form", FORMS)
def test_a_clouds_logits_depend_on_neither_its_batch_nor_its_origin_nor_the_seed(form):
    """The other clouds are larger and smaller than a patch, and have deeper curves. Rows are shuffled and repeat."""
    model = create_small_model(**FORMS[form])
    clouds = [create_cloud(250, 7), create_cloud(300, 100, 3), create_cloud(9, 3, 4), create_cloud(1, 1, 9)]
    with torch.no_grad():
        expected = torch.cat([model(*cloud) for cloud in clouds])
    coords, feats = map(torch.cat, zip(*clouds, strict=True))
    coords[:, 1:] -= 1001 * coords[:, :1] + 5
    order = (-coords[:, 0]).argsort(stable=True)
    for has_gradients in (False, True):
        with torch.set_grad_enabled(has_gradients):
            assert_close(model(coords[order], feats[order]), expected[order], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [{"drop_path": 0}, {"shuffle_curves": False}, {"variant": "utonia", "drop_path": 0, "shuffle_curves": False}],
    ids=["curves", "drop_path", "rotary_jitter"],
)
def test_each_random_draw_of_training_follows_the_seed(settings):
    model = create_small_model(**settings).train()
    outputs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        outputs.append(model(*create_cloud(200, 20)))
    assert torch.equal(outputs[0], outputs[1])
    assert not torch.allclose(outputs[0], outputs[2], atol=1e-4)


def test_one_voxel_trains_and_no_voxel_gives_no_logits():
    model = create_small_model().train()
    coords, feats = create_cloud(1, 1)
    model(coords, feats).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert model(coords[:0], feats[:0]).shape == (0, 5)


def test_a_cloud_beyond_the_deepest_curve_is_rejected():
    model = create_small_model()
    coords, feats = create_cloud(2, 1)
    coords[1, 1] = 2**20
    assert model(coords, feats).isfinite().all()
    coords[1, 1] = 2**21
    with pytest.raises(UserError, match=r"spans 2,097,153 voxels .* data\.voxel"):
        model(coords, feats)


def test_only_the_blocks_get_the_scaled_learning_rate():
    model = create_small_model()
    outer_group, block_group = model.get_parameter_groups(SimpleNamespace(block_scale=0.1))
    assert (outer_group.get("lr_scale"), block_group["lr_scale"]) == (None, 0.1)
    assert len(block_group["params"]) == 12 * 18
    assert {*outer_group["params"]} == {*model.parameters()} - {*block_group["params"]}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"variant": "sonnata"}, "sonata"),
        ({"encoder_depths": "1,1"}, "encoder_depths must have 5 values"),
        ({"encoder_channels": "16,32", "encoder_depths": "1,1"}, "decoder_depths must have 1 values"),
        ({"head_channels": 24}, "multiples of model.head_channels=24"),
        ({"variant": "utonia", "head_channels": 9}, "multiple of 6"),
    ],
)
def test_inconsistent_settings_are_named(settings, message):
    with pytest.raises(UserError, match=message):
        PointTransformerConfig().apply_overrides(settings)
