"""A generated lidar survey with intensity and returns, and the settings of a short `finetune` on it."""

import laspy
import numpy as np
from accelerate import Accelerator

from segwright.data.minkowski.config import DataConfig
from segwright.data.minkowski.infer import infer_dataset_info
from segwright.data.minkowski.splits import Split
from support.point_files import UTM_OFFSET, write_las

FINETUNE = ("train/minkowski.py", "finetune")
SHORT_RUN = (
    "train.steps=40",
    "train.batch_size=2",
    "train.micro_batch=1",
    "data.train_points=4000",
    "optimizer.lr=0.01",
)
SENSOR_FIELDS = ["intensity", "return_number", "number_of_returns"]


def generate_survey(seed, point_count=3000):
    """Return the points, fields and labels of a slope with roofs. Only intensity distinguishes the class 11."""
    rng = np.random.default_rng(seed)
    points = np.column_stack([rng.uniform(0, 40, (point_count, 2)), rng.normal(0, 0.03, point_count)])
    is_roof = (points[:, :2] % 10 < 4).all(1)
    points[:, 2] += 0.3 * points[:, 0] + 4 * is_roof
    labels = np.where(is_roof, 6, rng.choice([2, 11], point_count))
    return_counts = rng.integers(1, 4, point_count)
    fields = {
        "intensity": rng.integers(100, 200, point_count) + 200 * (labels == 11),
        "return_number": rng.integers(1, return_counts + 1),
        "number_of_returns": return_counts,
    }
    return (points + UTM_OFFSET).round(3), fields, labels


def write_survey(path, points, fields, labels):
    las = laspy.read(write_las(path, points, labels, point_format=8))
    for name, values in (fields | {"gps_time": np.arange(len(points)), "user_data": labels}).items():
        las[name] = values
    las.write(path)
    return path


def infer_info(paths, **settings):
    split = Split("all", paths[0].parent, [path.relative_to(path.parent) for path in paths])
    return infer_dataset_info(DataConfig(**{"fields": "auto"} | settings), split, split, Accelerator(cpu=True))
