"""Checks that a BEVCar model uses both sensors: scores it unchanged, with other samples' images, and without radar.

python benchmarks/fusion.py runs/bevcar/demo runs/bevcar/demo/data
"""

import json
import sys

import torch

from segwright import load_predictor
from segwright.data.bevcar.preprocess import BevInputs
from segwright.evaluate.bevcar.datasets import open_split
from segwright.metrics.bevcar import BevSegmentationMetric


def compute_scores(predictor, dataset, get_replaced_inputs):
    metric = BevSegmentationMetric(predictor.class_names, dataset.conditions, dataset.grid, predictor.device)
    for index in range(len(dataset.names)):
        batch = dataset.collate([dataset.load_sample(index)])
        inputs = BevInputs(batch.inputs | get_replaced_inputs(index), [dataset.get_ego_from_ref(index)])
        (prediction,) = predictor.predict_batch(inputs)
        metric.update(prediction.logits[None], batch.labels, batch.valid, batch.condition)
    scores, _ = metric.compute()
    return {name: scores[name] for name in ("vehicle_iou", "drivable_area_iou")}


def main():
    weights_path, data_root = sys.argv[1:]
    predictor = load_predictor(weights_path, device="cpu", data={"root": data_root})
    dataset = open_split(predictor.config.data, "val", predictor.config.model)
    sample_count = len(dataset.names)

    def load_other_images(index):
        return {"images": dataset.load_sample((index + sample_count // 2) % sample_count).inputs["images"][None]}

    scores = {
        "unchanged": compute_scores(predictor, dataset, lambda _: {}),
        "images shuffled": compute_scores(predictor, dataset, load_other_images),
        "no radar": compute_scores(predictor, dataset, lambda _: {"voxel_count": torch.tensor([0])}),
    }
    print(json.dumps(scores, indent=1))


if __name__ == "__main__":
    main()
