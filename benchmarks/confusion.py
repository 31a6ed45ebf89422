"""Time one confusion-matrix update of a million labels, against torchmetrics without its argument validation.

python benchmarks/confusion.py
"""

import statistics
import timeit
from itertools import product

import torch
from torchmetrics.classification import MulticlassConfusionMatrix

from segwright.metrics.confusion import ConfusionMatrix

LABEL_COUNT = 1_000_000


def measure_median_milliseconds(function):
    return 1e3 * statistics.median(timeit.repeat(function, number=1, repeat=101))


def benchmark_update(class_count, ignored_fraction):
    targets, predictions = torch.randint(class_count, (2, LABEL_COUNT))
    targets[torch.rand(LABEL_COUNT) < ignored_fraction] = -1
    matrix = ConfusionMatrix(class_count, class_count)
    ignore_index = -1 if ignored_fraction else None
    reference = MulticlassConfusionMatrix(class_count, ignore_index=ignore_index, validate_args=False)
    milliseconds = measure_median_milliseconds(lambda: matrix.update(targets, predictions))
    reference_milliseconds = measure_median_milliseconds(lambda: reference.update(predictions, targets))
    assert torch.equal(matrix.counts, reference.compute())
    print(
        f"{class_count} classes, {ignored_fraction:.0%} ignored: {milliseconds:.2f} ms, "
        f"torchmetrics {reference_milliseconds:.2f} ms, {reference_milliseconds / milliseconds:.1f}×"
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    for class_count, ignored_fraction in product((2, 20, 920), (0, 0.1)):
        benchmark_update(class_count, ignored_fraction)
