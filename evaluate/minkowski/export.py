"""ONNX graphs for any number of rows. Those of the sparse networks also take the tables of `neighbour_maps`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from segwright.common.config import Config
from segwright.evaluate.export.spec import OnnxExportSpec, get_default_onnx_specs
from segwright.evaluate.predictor import LoadedModel
from segwright.models.minkowski.maps import compute_index_tables, compute_logits_from_tables
from segwright.models.minkowski.point_mlp import PointMLP
from segwright.models.minkowski.ptv3.network import PointTransformer, get_dynamic_axes
from segwright.models.minkowski.unet import MinkowskiUNet


@torch.no_grad()
def get_onnx_specs(loaded: LoadedModel[Any, Any], options: Mapping[str, Any]) -> list[OnnxExportSpec]:
    """Return the model's only graph. There are no `onnx.*` options."""
    model = loaded.model
    if isinstance(model, PointMLP):
        Config().apply_overrides(options)
        return [_create_point_mlp_spec(model)]
    if not isinstance(model, MinkowskiUNet | PointTransformer):
        return get_default_onnx_specs(loaded, options)
    Config().apply_overrides(options)
    example_inputs = _convert_to_graph_inputs(model, model.create_example_inputs(0))
    verification_inputs = model.create_example_inputs(1)
    dynamic_axes = {
        name: dict(zip(get_dynamic_axes(name, tensor), (f"{name}_count", f"{name}_length"), strict=False))
        for name, tensor in example_inputs.items()
    }
    dynamic_axes["feats"] = {0: "rows_count"}
    spec = OnnxExportSpec(
        name="",
        function=lambda **inputs: [compute_logits_from_tables(model, **inputs)],
        example_inputs=example_inputs,
        verification_inputs=_convert_to_graph_inputs(model, verification_inputs),
        expected_outputs={"logits" if model.num_classes else "features": model(**verification_inputs)},
        dynamic_axes=dynamic_axes,
    )
    return [spec]


def _create_point_mlp_spec(model: PointMLP) -> OnnxExportSpec:
    verification_feats = model.create_example_inputs(1)["feats"]
    return OnnxExportSpec(
        name="",
        function=lambda feats: [model(None, feats)],
        example_inputs={"feats": model.create_example_inputs(0)["feats"]},
        verification_inputs={"feats": verification_feats},
        expected_outputs={"logits": model(None, verification_feats)},
        dynamic_axes={"feats": {0: "rows_count"}},
    )


def _convert_to_graph_inputs(
    model: MinkowskiUNet | PointTransformer, inputs: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    return {"feats": inputs["feats"], **compute_index_tables(model.config, inputs["coords"], inputs.get("colors"))}
