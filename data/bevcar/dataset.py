"""The batch type and the base class of the nuScenes and rig datasets."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from segwright.common.errors import UserError, format_list
from segwright.common.loader import Dataset
from segwright.data.bevcar.calibration import ALL_CAMERAS, ALL_RADARS
from segwright.data.bevcar.config import DataConfig
from segwright.data.bevcar.preprocess import BevInputs, ModelInputSpec, collate_inputs, preprocess_radar
from segwright.data.bevcar.transforms import ResizeCrop, drop_sensors, sample_resize_crop


class BevBatch(NamedTuple):
    """A batch, or a single sample without the batch dimension."""

    inputs: dict[str, Tensor]  # the model's keyword arguments; images are uint8
    labels: Tensor  # (B, class_count, Z, X) bool
    valid: Tensor  # (B, Z, X) bool: false under vehicles that are at most 40 % visible
    condition: Tensor  # (B,) index into `BevDataset.conditions`
    labeled: Tensor  # (B, Z, X) bool: false where no class is known

    def select_sample(self, index: int) -> "BevBatch":
        """Return a batch that contains only sample `index`."""
        selection = slice(index, index + 1)
        inputs = {name: tensor[selection] for name, tensor in self.inputs.items()}
        return BevBatch(inputs, *(tensor[selection] for tensor in self[1:]))


class BevTargets(NamedTuple):
    """What the metric and the writer receive with the outputs of one model pass."""

    indices: list[int]  # of the batch's samples in the dataset
    batch: BevBatch
    failure_name: str | None  # the simulated sensor failure, or None for the pass with all sensors


class SensorFailure(NamedTuple):
    camera_indices: list[int]
    includes_radar: bool


class BevDataset(Dataset[BevBatch]):
    """One split. The constructor of a subclass checks everything that does not require reading a sample."""

    scene_frame_ids: Sequence[tuple[str, str]]  # scene name and frame name of each sample, in chronological order
    cameras: Sequence[str]  # in the order of a sample without augmentation
    classes: Sequence[str]  # the classes that have labels
    box_classes: Sequence[str]  # those that boxes label
    conditions: Sequence[str] = ()
    condition_indices: np.ndarray  # one for each sample
    grid_origin: str  # describes the center of the grid in the evaluation protocol
    skipped_count = 0  # incomplete samples
    needs_inputs = True  # if false, the input files are validated, but the inputs of a sample are meaningless

    def __init__(self, config: DataConfig, spec: ModelInputSpec) -> None:
        self.config = config
        self.spec = spec
        self.grid = spec.grid
        self.uses_radar = spec.radar != "none"
        self.sensor_failures: Mapping[str, SensorFailure] = {}

    def load_sample(self, index: int, rng: np.random.Generator | None = None) -> BevBatch:
        """Load sample `index`, augmented with draws from `rng` if it is given."""
        config = self.config
        height, width = config.image_size
        if rng is not None and config.random_crop:
            resize_crops = [sample_resize_crop(height, width, rng) for _ in self.cameras]
        else:
            resize_crops = [ResizeCrop((width, height))] * len(self.cameras)
        reference_index = self.select_reference_camera(rng if config.random_reference else None)
        sample = self.load_transformed_sample(index, reference_index, resize_crops, rng)
        if rng is None or not (config.drop_camera or config.drop_radar):
            return sample
        dropped_cameras = np.flatnonzero(rng.random(len(self.cameras)) < config.drop_camera).tolist()
        drop_radar = rng.random() < config.drop_radar
        return sample._replace(inputs=drop_sensors(sample.inputs, dropped_cameras, drop_radar=drop_radar))

    def copy_with_image_size(self, image_size: tuple[int, int]) -> Self:
        """Return a shallow copy whose samples have images of `image_size` (height, width)."""
        dataset = copy(self)
        dataset.config = self.config.model_copy(update={"image_size": image_size})
        return dataset

    def copy_without_inputs(self) -> Self:
        """Return a shallow copy that gives the same labels and errors, but spends no time on the model's inputs."""
        dataset = self.copy_with_image_size((1, 1))
        dataset.needs_inputs = False
        return dataset

    def collate(self, samples: list[BevBatch]) -> BevBatch:
        """Stack samples into a batch."""
        inputs, *targets = zip(*samples, strict=True)
        return BevBatch(collate_inputs(inputs), *map(torch.stack, targets))

    def set_sensor_failures(self, names: Sequence[str]) -> None:
        """Score each batch again under each of these values of `eval.drop`. Raise `UserError` for an unknown sensor."""
        self.sensor_failures = {name: _parse_sensor_failure(name, self.cameras) for name in names}

    def iterate_passes(self, indices: list[int], batch: BevBatch) -> Iterator[tuple[BevInputs, BevTargets]]:
        """Yield the pass with all sensors, and then one for each sensor failure."""
        ego_from_ref = [self.get_ego_from_ref(index) for index in indices]
        yield BevInputs(batch.inputs, ego_from_ref), BevTargets(indices, batch, None)
        for name, failure in self.sensor_failures.items():
            tensors = drop_sensors(batch.inputs, failure.camera_indices, drop_radar=failure.includes_radar)
            yield BevInputs(tensors, ego_from_ref), BevTargets(indices, batch, name)

    def count_passes(self, indices: list[int]) -> int:
        return 1 + len(self.sensor_failures)

    def count_labels(self, batch: BevBatch) -> Tensor:
        """Return the number of positive labeled cells of each class."""
        return (batch.labels & batch.labeled[:, None]).sum((0, 2, 3))

    def count_cells(self, batch: BevBatch) -> Tensor:
        """Return the number of labeled cells, as a scalar."""
        return batch.labeled.sum()

    @abstractmethod
    def get_source_files(self, index: int) -> list[Path]:
        """Return every file that sample `index` is read from, except for the tables of `get_table_fingerprint`."""

    def get_table_fingerprint(self) -> str:
        """Return a hash of the contents of the tables that all samples share, if there are any."""
        return ""

    @abstractmethod
    def select_reference_camera(self, rng: np.random.Generator | None) -> int:
        """Return the index of the camera that the grid faces: random with `rng`, and otherwise the default."""

    @abstractmethod
    def load_transformed_sample(
        self,
        index: int,
        reference_index: int,
        resize_crops: Sequence[ResizeCrop],
        rng: np.random.Generator | None = None,
    ) -> BevBatch:
        """Load a sample with the given reference camera and image transforms. `rng` shuffles the radar points."""

    @abstractmethod
    def load_radar_points(self, index: int) -> np.ndarray:
        """Return the merged sweeps (N, 19): x, y, z in the ego frame, then the 16 nuScenes fields."""

    @abstractmethod
    def get_ego_from_ref(self, index: int) -> np.ndarray:
        """Return the transform (4, 4) from the grid's frame, without augmentation, to the ego frame."""

    @abstractmethod
    def describe_protocol(self) -> dict[str, str]:
        """Return the descriptions `data` and `radar` for the evaluation protocol."""

    def _load_radar_inputs(
        self, index: int, ref_from_ego: np.ndarray, rng: np.random.Generator | None
    ) -> dict[str, Tensor]:
        if not self.uses_radar:
            return {}
        points = self.load_radar_points(index)
        if not self.needs_inputs:
            return {}
        if rng is not None:
            points = points[rng.permutation(len(points))]
        return preprocess_radar(points, ref_from_ego, self.spec)

    def _create_sample(
        self, index: int, inputs: dict[str, Tensor], labels: np.ndarray, valid: np.ndarray, labeled: np.ndarray
    ) -> BevBatch:
        condition = torch.tensor(int(self.condition_indices[index]))
        return BevBatch(inputs, torch.from_numpy(labels), torch.from_numpy(valid), condition, torch.from_numpy(labeled))


def _parse_sensor_failure(text: str, cameras: Sequence[str]) -> SensorFailure:
    """Parse sensor names joined by "+". Case does not matter, and the prefix CAM_ of nuScenes is optional."""
    sensor_names = {name.strip().lower() for name in text.split("+")}
    camera_indices = []
    for sensor_name in sensor_names - {ALL_RADARS}:
        matches = [
            index
            for index, camera in enumerate(cameras)
            if sensor_name in (camera.lower(), camera.lower().removeprefix("cam_"), ALL_CAMERAS)
        ]
        if not matches:
            choices = format_list([ALL_RADARS, ALL_CAMERAS, *cameras], 70)
            raise UserError(f"eval.drop: there is no sensor {sensor_name}. Choose from {choices}.")
        camera_indices.extend(matches)
    return SensorFailure(camera_indices, ALL_RADARS in sensor_names)
