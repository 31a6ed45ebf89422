"""Compare the operators with the recorded upstream outputs and gradients, on any device."""

import torch
from torch.testing import assert_close

from segwright.models.ops.deformable import multi_scale_deformable_attention
from segwright.models.ops.sparse import SparseConv, SparseConvTranspose, SparseTensor, cross, cube, hybrid
from support.clouds import RECORDING_DIRECTORY, load_tensors
from support.recorded import generate_state_dict, load_recording, read_json

LAYERS = read_json(RECORDING_DIRECTORY / "layers.json.gz")
KERNEL_SHAPES = {
    "cube": cube,
    "cross": cross,
    "hybrid": lambda *sizes: hybrid(len(sizes)),
    "legacy_even": lambda *sizes: cube(*sizes, last_axis_fastest=True),
}


def check_recorded_attention(device):
    recorded = {name: torch.from_numpy(array).to(device) for name, array in load_recording("sampler").items()}
    values, locations, weights = (recorded[name].requires_grad_() for name in ("value", "locations", "weights"))
    offsets = locations.flatten(0, 1) * recorded["shapes"].flip(1)[:, None]
    sources = torch.arange(2, device=device).repeat_interleave(17)
    reference = values.new_zeros(34, 1, 1, 2)
    output = multi_scale_deformable_attention(
        values, recorded["shapes"].tolist(), sources, reference, offsets, weights.flatten(0, 1)
    )
    output.backward(recorded["grad_output"].flatten(0, 1))
    assert_close(output, recorded["output"].flatten(0, 1), atol=1e-4, rtol=0)
    for name in ("value", "locations", "weights"):
        assert_close(recorded[name].grad, recorded[f"grad_{name}"], atol=1e-4, rtol=0)


def find_permutation(coords, source_coords):
    """Return the indices for which `source_coords[indices]` equals `coords`."""
    index_by_row = {tuple(row): index for index, row in enumerate(source_coords.tolist())}
    assert len(index_by_row) == len(coords)
    return torch.tensor([index_by_row[tuple(row)] for row in coords.tolist()])


def check_recorded_layer(name, device):
    case = LAYERS[name]
    state_dict = generate_state_dict("layers", RECORDING_DIRECTORY)
    all_tensors = {key: value.to(device, copy=True) for key, value in load_tensors("layers").items()}
    recorded = {key.removeprefix(f"{name}."): value for key, value in all_tensors.items()}
    layer_class = SparseConvTranspose if case["transposed"] else SparseConv
    offsets = KERNEL_SHAPES[case["region"]](*case["kernel_size"])
    layer = layer_class(
        recorded["x"].shape[1], recorded["y"].shape[1], offsets, case["stride"], case["dilation"], bias=case["bias"]
    )
    layer.to(device).load_state_dict({key: state_dict[f"{name}.{key}"] for key in layer.state_dict()})

    is_downsampled = max(case["in_tensor_stride"]) > 1
    finest_coords = all_tensors[f"coords{case['dim']}d"] if is_downsampled else recorded["in_coords"]
    voxels = SparseTensor.from_rows(finest_coords, finest_coords)[0].voxels
    while list(voxels.stride) != case["in_tensor_stride"]:
        voxels = voxels.downsample((2, 2, 2, 1)[: case["dim"]])
    x = recorded["x"].requires_grad_()
    y = layer(SparseTensor(x[find_permutation(voxels.coords, recorded["in_coords"])], voxels))
    output = y.features[find_permutation(recorded["out_coords"], y.coords)]
    assert_close(output, recorded["y"], atol=1e-5, rtol=0)
    output.backward(recorded["grad_y"])
    assert_close(x.grad, recorded["grad_x"], atol=1e-5, rtol=0)
    for key, parameter in layer.named_parameters():
        assert_close(parameter.grad, recorded[f"grad_{key}"], atol=2e-4, rtol=0)
