"""The surveyor's classifier: gradient boosting on multi-scale geometric features, intensity and returns.

python benchmarks/survey_baseline.py split CLOUD.laz DIRECTORY   # train.laz and test.laz, at the 70th percentile of x
python benchmarks/survey_baseline.py score TRAIN TEST [IGNORED_LABEL]...   # prints the point mIoU on TEST
"""

import sys
import time
from pathlib import Path

import laspy
import numpy as np
from scipy.spatial import KDTree
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import jaccard_score

from segwright.data.minkowski.config import DataConfig
from segwright.data.minkowski.readers import read_cloud, read_table

NEIGHBOR_COUNTS = (10, 30, 100)
COLUMN_SIZES = (4, 16, 64)  # in median distances between neighbors
FIELDS = ("intensity", "return_number", "number_of_returns")
CHUNK_SIZE = 20_000


def describe_neighborhoods(points, neighbors):
    """Return the eigenvalue and height features of Weinmann et al. for `neighbors` (N, k, 3), nearest first."""
    offsets = neighbors - neighbors.mean(1, keepdims=True)
    variances, axes = np.linalg.eigh(offsets.transpose(0, 2, 1) @ offsets / neighbors.shape[1])
    variances = variances.clip(1e-12)
    fractions = variances / variances.sum(1, keepdims=True)
    small, medium, large = fractions.T
    heights = neighbors[:, :, 2] - points[:, 2:]
    return [
        *((large - medium) / large, (medium - small) / large, small / large, small),
        *(np.cbrt(fractions.prod(1)), -(fractions * np.log(fractions)).sum(1), variances.sum(1)),
        *(np.abs(axes[:, 2, 0]), np.linalg.norm(neighbors[:, -1] - points, axis=1)),
        *(heights.min(1), heights.max(1), heights.mean(1), heights.std(1)),
    ]


def describe_columns(points, size):
    """Return each point's height above the lowest point, and below the highest, of the 3 × 3 columns around it."""
    cells, indices = np.unique(points[:, :2] // size, axis=0, return_inverse=True)
    lowest = np.full(len(cells) + 1, np.inf)  # the last entry is for a missing neighbor
    highest = -lowest
    np.minimum.at(lowest, indices, points[:, 2])
    np.maximum.at(highest, indices, points[:, 2])
    neighbors = KDTree(cells).query(cells, 9, distance_upper_bound=1.5)[1]
    return [points[:, 2] - lowest[neighbors].min(1)[indices], highest[neighbors].max(1)[indices] - points[:, 2]]


def measure_spacing(points):
    points = np.unique(points, axis=0)
    return np.median(KDTree(points).query(points, 2)[0][:, 1])


def compute_features(points, fields, spacing):
    tree = KDTree(points)
    chunks = []
    for start in range(0, len(points), CHUNK_SIZE):
        chunk = points[start : start + CHUNK_SIZE]
        neighbors = points[tree.query(chunk, max(NEIGHBOR_COUNTS))[1]]
        scales = [describe_neighborhoods(chunk, neighbors[:, :count]) for count in NEIGHBOR_COUNTS]
        chunks.append(np.concatenate(scales).T)
    columns = [column for size in COLUMN_SIZES for column in describe_columns(points, size * spacing)]
    return np.column_stack([np.concatenate(chunks), *columns, *fields])


def predict_labels(train_points, train_fields, train_labels, test_points, test_fields):
    """Fit to the points whose label is not negative, and return the labels of `test_points`."""
    spacing = measure_spacing(train_points)
    is_labeled = train_labels >= 0
    # Without the L2 term, the leaves of rare classes diverge. Early stopping fails on a class of one point.
    classifier = HistGradientBoostingClassifier(l2_regularization=1, early_stopping=False, random_state=0)
    classifier.fit(compute_features(train_points, train_fields, spacing)[is_labeled], train_labels[is_labeled])
    return classifier.predict(compute_features(test_points, test_fields, spacing))


def read_survey(path, ignored_labels):
    cloud = read_cloud(path, DataConfig(), with_labels=True, with_colors=False)
    columns = read_table(path, DataConfig()).columns
    fields = [np.asarray(columns[name]) for name in FIELDS if name in columns]
    return cloud.points, fields, np.where(np.isin(cloud.labels, ignored_labels), -1, cloud.labels)


def score_baseline(train_path, test_path, *ignored_labels):
    """Print the mean IoU as `segwright evaluate` defines it: labels that the training file lacks are left out."""
    start_time = time.process_time()
    ignored_labels = list(map(int, ignored_labels))
    train_points, train_fields, train_labels = read_survey(Path(train_path), ignored_labels)
    test_points, test_fields, test_labels = read_survey(Path(test_path), ignored_labels)
    predictions = predict_labels(train_points, train_fields, train_labels, test_points, test_fields)
    is_scored = np.isin(test_labels, train_labels[train_labels >= 0])
    ious = 100 * jaccard_score(test_labels[is_scored], predictions[is_scored], average=None)
    print(f"point mIoU {ious.mean():.1f} of {ious.round(1)}, in {time.process_time() - start_time:.0f} CPU seconds")


def split_survey(path, output_directory):
    las = laspy.read(path)
    is_train = np.asarray(las.x) < np.percentile(las.x, 70)
    Path(output_directory).mkdir(parents=True, exist_ok=True)
    las[is_train].write(Path(output_directory, "train.laz"))
    las[~is_train].write(Path(output_directory, "test.laz"))


if __name__ == "__main__":
    {"split": split_survey, "score": score_baseline}[sys.argv[1]](*sys.argv[2:])
