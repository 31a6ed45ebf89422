"""The cases of `segwright compare`. Each sample is a separate group, which is the slowest case."""

import numpy as np

from command_cases.case import Input, create_command_case
from segwright.evaluate.report.sample_counts import SampleCounts

SAMPLE_COUNT = 1200


def create_result(seed, class_count, classes_per_sample):
    def write_result(path, size_factor):
        sample_count = SAMPLE_COUNT * size_factor
        sample_names = [str(index) for index in range(sample_count)]
        entry_count = sample_count * classes_per_sample
        counts = SampleCounts(
            unit="image",
            names=sample_names,
            groups=sample_names,
            columns=[f"c{index}" for index in range(class_count)],
            means={"miou": list(range(class_count))},
            protocol_settings={},
            target_checksums=sample_names,
            sample=np.arange(sample_count).repeat(classes_per_sample),
            column=np.random.default_rng(class_count).integers(class_count, size=entry_count),
            numerator=np.random.default_rng(seed).integers(1000, size=entry_count),
            denominator=np.full(entry_count, 1000),
        )
        counts.save(path)

    return Input(f"result-{class_count}-{seed}", write_result, f"{SAMPLE_COUNT:,} samples")


def iterate_cases():
    for class_count, classes_per_sample in ((40, 40), (920, 20)):
        results = [create_result(seed, class_count, classes_per_sample) for seed in range(2)]
        yield create_command_case(f"`compare`, {class_count} classes", "compare", *results)
