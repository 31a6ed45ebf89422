"""The point cloud predictor: points in, one label for each point out."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from PIL.Image import Image
from torch import Tensor

from segwright.common.errors import UserError
from segwright.data.minkowski.cloud import ColorRangeError, PointCloud, convert_colors
from segwright.data.minkowski.config import DatasetInfo, get_class_names
from segwright.data.minkowski.coordinates import CoordinateStorage, check_not_geographic
from segwright.data.minkowski.fields import stack_fields
from segwright.data.minkowski.normals import find_normals
from segwright.data.minkowski.point_inputs import reads_normals
from segwright.data.minkowski.pointwise import PointwisePreprocessor
from segwright.data.minkowski.preprocess import ModelInputs, PointMapping, Preprocessor, Scene
from segwright.data.minkowski.readers import find_color_channels
from segwright.evaluate.minkowski.point_inference import PointInference, check_protocol
from segwright.evaluate.minkowski.tiling import iterate_tiles
from segwright.evaluate.minkowski.visualize import draw_scene
from segwright.evaluate.predictor import LoadedModel, Predictor, check_array
from segwright.models.minkowski.point_mlp import PointMLP

NON_FINITE_LABEL = 255  # the label of a point whose coordinates are not finite


@dataclass(frozen=True, eq=False, repr=False)
class PointCloudPrediction:
    """The result for one scene. The per-point arrays are in input order, and are computed on first access.

    Attributes:
        scene: The voxelized input.
        voxel_probabilities: Float32 tensor of shape (voxel_count, class_count), on the model's device.
        preprocessor: Gives the classes and the voxel size.
        point_probabilities: If the points of a voxel can differ, a row for each finite point of a 3D scene.
    """

    scene: Scene
    voxel_probabilities: Tensor
    preprocessor: Preprocessor
    point_probabilities: Tensor | None = None

    @cached_property
    def labels(self) -> np.ndarray:
        """Int32 array of shape (N,), in the dataset's label ids; 255 for a point whose coordinates are not finite."""
        return np.concatenate([self.get_frame_labels(index) for index in range(len(self.scene.point_mappings))])

    @cached_property
    def probabilities(self) -> np.ndarray:
        """Float32 array of shape (N, class_count), in the order of `class_names`; NaN for a non-finite point."""
        values = self.finest_probabilities.cpu().numpy()
        return np.concatenate([self._map_to_points(values, mapping, np.nan) for mapping in self.scene.point_mappings])

    @cached_property
    def confidence(self) -> np.ndarray:
        """Float32 array of shape (N,): the probability of each point's label; 0 for a non-finite point."""
        return np.concatenate([self.get_frame_confidence(index) for index in range(len(self.scene.point_mappings))])

    @property
    def finest_probabilities(self) -> Tensor:
        """`point_probabilities` if there are any, and otherwise `voxel_probabilities`."""
        return self.voxel_probabilities if self.point_probabilities is None else self.point_probabilities

    @cached_property
    def voxel_classes(self) -> Tensor:
        """The index into `class_names` for each voxel, of shape (voxel_count,), on the CPU."""
        return self.voxel_probabilities.argmax(1).cpu()

    def get_frame_labels(self, frame_index: int) -> np.ndarray:
        """Return the slice of `labels` that belongs to one frame of a 4D scene."""
        classes = self.finest_probabilities.argmax(1).cpu().numpy()
        labels = np.array(self.preprocessor.info.class_labels, np.int32)[classes]
        return self._map_to_points(labels, self.scene.point_mappings[frame_index], NON_FINITE_LABEL)

    def get_frame_confidence(self, frame_index: int) -> np.ndarray:
        """Return the slice of `confidence` that belongs to one frame of a 4D scene."""
        confidence = self.finest_probabilities.amax(1).cpu().numpy()
        return self._map_to_points(confidence, self.scene.point_mappings[frame_index], 0)

    def get_point_rows(self, mapping: PointMapping) -> np.ndarray:
        """Return the row of `finest_probabilities` for each finite point of one frame."""
        return mapping.voxel_indices if self.point_probabilities is None else np.arange(len(mapping.voxel_indices))

    def to_image(self) -> Image:
        """Return an oblique view of the voxels, in their input colors and in the colors of the predicted classes."""
        return draw_scene(self.scene.inputs, {"prediction": self.voxel_classes}, self.preprocessor)

    def _map_to_points(self, row_values: np.ndarray, mapping: PointMapping, fill_value: float) -> np.ndarray:
        point_values = np.full((len(mapping.finite_mask), *row_values.shape[1:]), fill_value, row_values.dtype)
        point_values[mapping.finite_mask] = row_values[self.get_point_rows(mapping)]
        return point_values


class PointCloudPredictor(Predictor[Scene, PointCloudPrediction]):
    """Labels point clouds. It keeps no state between calls.

    Args:
        loaded: The model, with the settings of `InferenceConfig`.
        info: In training, the properties inferred from the dataset. By default they are the `data.*` settings.
    """

    def __init__(self, loaded: LoadedModel[Any, Any], info: DatasetInfo | None = None) -> None:
        super().__init__(loaded)
        self._info = info
        data = self.config.data
        self.class_names = tuple(info.class_names if info else get_class_names(data.classes, data.class_order))

    @cached_property
    def preprocessor(self) -> Preprocessor:
        """Checked on first use, since weights of an unknown dataset can be exported without any `data.*` setting."""
        data = self.config.data
        if not self.model.num_classes:
            raise UserError(
                f"{self.loaded.path}: is an encoder without a classifier. Name its head file instead, such as "
                "sonata_linear_prob_head_sc.pth, or train a head with the recipe finetune_linear."
            )
        check_protocol(self.config.eval, data)
        info = self._info or (DatasetInfo.from_config(data) if data.voxel else None)
        expected_sizes = (self.model.in_channels, self.model.num_classes)
        if info is None or (info.in_channels, len(info.class_names)) != expected_sizes:
            raise UserError(
                f"{self.loaded.path}: takes {self.model.in_channels} channels and predicts {self.model.num_classes} "
                f"classes, but data.features={list(data.features)}, data.classes has {len(self.class_names)} classes "
                f"and data.voxel={data.voxel}. Set all three to the values that it was trained with, and also "
                f"data.fields={list(data.fields)} and data.geometry={data.geometry}."
            )
        known_names = {*info.fields, *self.loaded.metadata.preprocessing.get("field_scaling", ())}
        if self._info is None and (unknown_names := [name for name in data.field_scaling if name not in known_names]):
            raise UserError(
                f"data.field_scaling.{unknown_names[0]}: {self.loaded.path} has no such input. Use one of the names in "
                f"data.fields={list(info.fields)}."
            )
        preprocessor_class = PointwisePreprocessor if isinstance(self.model, PointMLP) else Preprocessor
        return preprocessor_class(data, info, self.config.model.is_4d)

    @property
    def class_labels(self) -> tuple[int, ...]:
        """The label id that results use for each of `class_names`."""
        return tuple(self.preprocessor.info.class_labels)

    def preprocess(
        self,
        points: np.ndarray,
        colors: np.ndarray | None = None,
        normals: np.ndarray | None = None,
        **fields: np.ndarray,
    ) -> Scene:
        """Check and voxelize one cloud. `predict` takes the same arguments.

        Args:
            points: Float coordinates of shape (N, 3), with the up axis of the training data, and in its unit unless
                `data.input_unit` is set.
            colors: RGB of shape (N, 3): 8-bit or 16-bit values, or floats from 0 to 1. The default is gray.
            normals: Floats of shape (N, 3), for a model that takes them. The fields `nx`, `ny` and `nz` can replace
                them. Without either, `data.normals` applies.
            fields: Further per-point values of shape (N,). Those in `data.fields` are required, in the range of the
                training files. `red`, `green` and `blue` can replace `colors`. For a 4D model, non-decreasing
                integers `frame` divide the points into frames. Other fields are ignored.

        Returns:
            The model inputs, and the mapping from the points to their voxels.
        """
        points = check_array("points", points, ("N", 3), np.floating)
        storage = CoordinateStorage(dtypes=(points.dtype,) * 3)
        points = np.ascontiguousarray(points, np.float64)
        if self.config.data.check_coordinates:
            check_not_geographic(points, storage, "points")
        point_count = len(points)
        for name, values in fields.items():
            # laspy returns bit fields, such as `return_number`, as views that are not arrays.
            fields[name] = check_array(name, np.asarray(values), (point_count,), np.number, np.bool_)
        columns = {name.lower(): values for name, values in fields.items()}
        if colors is None:
            color_channels = find_color_channels(columns)
        else:
            color_channels = list(check_array("colors", colors, (point_count, 3), np.integer, np.floating).T)
        preprocessor = self.preprocessor
        if normals is not None:
            columns["normals"] = check_array("normals", normals, (point_count, 3), np.floating)
        normals = find_normals(columns, point_count) if reads_normals(self.config.data, preprocessor.info) else None
        field_values = stack_fields(columns, preprocessor.info.fields, point_count, "the input of predict")
        try:
            frames = []
            for rows in self._get_frame_slices(fields, point_count):
                frame_colors = None
                if color_channels is not None and preprocessor.info.uses_color:
                    frame_colors = convert_colors(
                        [channel[rows] for channel in color_channels], self.config.data.colour_bits
                    )
                labels = np.full(rows.stop - rows.start, -1, np.int32)
                cloud = PointCloud(points[rows], frame_colors, labels, storage, normals, field_values[rows])
                preprocessor.check_cloud(cloud, "points")
                frames.append(preprocessor.create_frame(preprocessor.convert_units(cloud)))
            return preprocessor.create_scene(frames, self.config.eval.votes)
        except ColorRangeError as error:
            raise UserError(f"colors: {error}. Pass 8-bit or 16-bit values, or floats from 0 to 1.") from None
        except ValueError as error:
            raise UserError(f"points: cannot be voxelized: {error}. Check their unit, and remove outliers.") from None

    def run_model(self, batch: Scene) -> Tensor:
        """Return probabilities of shape (voxel_count, class_count), averaged over the scene's rotations.

        With `point_mlp`, or an `eval.protocol` other than "single", there is a row for each finite point instead.
        """
        if batch.cloud is not None:
            point_count = len(batch.point_mappings[0].labels)
            probabilities = torch.zeros(point_count, len(self.class_names), device=self.device)
            for indices, feats in self.iterate_point_features(batch):
                rows = torch.from_numpy(indices).to(self.device)
                probabilities[rows] += self.call_model(None, torch.from_numpy(feats)).softmax(1)
            return probabilities.div_(probabilities.sum(1, keepdim=True))
        if batch.point_inputs is not None:
            inference = PointInference(batch, self.preprocessor, self.config.eval, self.call_model)
            return inference.compute_probabilities()
        probabilities = self._predict_voxel_probabilities(batch.inputs)
        for view in batch.rotated_views:
            view_probabilities = self._predict_voxel_probabilities(view.inputs)
            probabilities += view_probabilities.index_select(0, view.voxel_indices.to(self.device))
        return probabilities.div_(1 + len(batch.rotated_views))

    def postprocess(self, output: Tensor, batch: Scene) -> list[PointCloudPrediction]:
        if batch.cloud is not None:
            voxel_indices = torch.from_numpy(batch.point_mappings[0].voxel_indices)
            sums = torch.zeros(len(batch.labels), output.shape[1]).index_add_(0, voxel_indices, output.cpu())
            voxel_probabilities = sums.div_(sums.sum(1, keepdim=True)).to(self.device)
            return [PointCloudPrediction(batch, voxel_probabilities, self.preprocessor, output)]
        if batch.point_inputs is not None and self.config.eval.protocol != "single":
            voxel_probabilities = output[torch.from_numpy(batch.point_inputs.grid.first_point_indices)]
            return [PointCloudPrediction(batch, voxel_probabilities, self.preprocessor, output)]
        return [PointCloudPrediction(batch, output, self.preprocessor)]

    def iterate_point_features(self, scene: Scene) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the inputs of a `point_mlp` model, or of its ONNX graph, for the result of `preprocess`.

        Yields:
            Indices (T,) into the finite points, and their float32 `feats` (T, in_channels). Each point occurs once for
            each orientation of the geometric features' grids. The prediction is the mean of its probabilities.
        """
        if not isinstance(self.preprocessor, PointwisePreprocessor):
            raise UserError(f"{self.loaded.path}: is not a point_mlp model. Its inputs are `scene.inputs`.")
        return self.preprocessor.iterate_tiles(scene, self.config.eval.votes)

    def _get_frame_slices(self, fields: Mapping[str, np.ndarray], point_count: int) -> list[slice]:
        if not self.preprocessor.is_4d or "frame" not in fields:
            return [slice(0, point_count)]
        frame_ids = check_array("frame", fields["frame"], (point_count,), np.integer)
        if (frame_ids[1:] < frame_ids[:-1]).any():
            raise UserError("frame: expected non-decreasing values. Concatenate the frames in temporal order.")
        frame_starts = np.flatnonzero(np.diff(frame_ids)) + 1
        return [slice(start, stop) for start, stop in pairwise([0, *frame_starts.tolist(), point_count])]

    def _predict_voxel_probabilities(self, inputs: ModelInputs) -> Tensor:
        config = self.config.eval
        if len(inputs.feats) <= config.tile:
            return self.call_model(*inputs).softmax(1)
        inputs = send_to_device(inputs, self.device)
        probabilities = inputs.feats.new_empty(len(inputs.feats), len(self.class_names))
        for voxel_indices, core_mask in iterate_tiles(inputs.coords[:, 1:4], config.tile, config.overlap):
            logits = self.call_model(*(tensor[voxel_indices] for tensor in inputs))
            probabilities[voxel_indices[core_mask]] = logits[core_mask].softmax(1)
        return probabilities
