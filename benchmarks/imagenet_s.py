"""Time ImageNet-S with 920 classes, and optionally a peer implementation on the same files.

    python benchmarks/imagenet_s.py [CASE ...] [--peer COMMAND] [--data LOGITS.safetensors]

An evaluation case scores 4 generated image files with ViT-S. `predictor` labels one 375×500 array, and `network` is the
model call alone. The time of the argmax depends on the logits, and generated weights give unrealistic ones. So after
the model has run, its output is replaced by the tensor `logits` (920, h, w) from --data, or by white noise.
"""

from functools import partial

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from side_by_side import run_benchmark_cases

from segwright import load_predictor
from segwright.common.allocator import reuse_freed_memory
from segwright.data.imagenet_s.benchmark import get_subset_class_names
from segwright.data.imagenet_s.config import DataConfig
from segwright.data.imagenet_s.dataset import SegmentationDataset
from segwright.data.imagenet_s.dataset_info import DatasetInfo
from segwright.data.imagenet_s.splits import resolve_evaluation_split
from segwright.data.io.images import encode_rgb_mask, read_image
from segwright.data.io.masks import read_mask
from segwright.metrics.imagenet_s import MaskCounts
from segwright.models import load
from segwright.models.imagenet_s.losses import compute_pixel_loss
from segwright.train.engine.optim import create_optimizer
from segwright.train.recipes.imagenet_s import ImageNetSOptimizerConfig
from support.masks import save_image, write_upstream_checkpoint

NUM_CLASSES = 920
IMAGE_COUNT = 4
BATCH_SIZE = 8
REPEAT_COUNTS = {
    "evaluate": 6,
    "evaluate-noise": 6,
    "evaluate-large": 4,
    "scorer": 21,
    "predictor": 21,
    "network": 21,
    "train-vit_small": 5,
    "train-resnet50": 5,
    "train-convnext_tiny": 5,
}


def generate_mask(rng, height, width):
    """Return a mask with smooth regions of background, two classes and an ignored border."""
    noise = Image.fromarray(rng.normal(size=(4, 5)).astype(np.float32))
    smooth_noise = np.asarray(noise.resize((width, height), Image.Resampling.BICUBIC))
    return encode_rgb_mask(np.array([5, 0, 1000, 300])[np.digitize(smooth_noise, [-0.8, 0.5, 0.55])])


def write_case_files(case, directory, logits_path):
    write_upstream_checkpoint(case.removeprefix("train-") if case.startswith("train") else "vit_small", directory)
    rng = np.random.default_rng(0)
    height, width = (1200, 1600) if case == "evaluate-large" else (375, 500)
    for index in range(IMAGE_COUNT):
        image = Image.fromarray(rng.integers(256, size=(height // 8, width // 8, 3), dtype=np.uint8))
        save_image(image.resize((width, height)), directory / f"validation/a/{index}.JPEG", quality=90)
        save_image(generate_mask(rng, height, width), directory / f"validation-segmentation/a/{index}.png")
        save_image(generate_mask(rng, height, width), directory / f"predicted/a/{index}.png")
    torch.manual_seed(0)
    uses_real_logits = case in ("evaluate", "evaluate-large", "predictor")
    inputs = {
        "logits": load_file(logits_path)["logits"].float() if uses_real_logits else torch.randn(NUM_CLASSES, 16, 21),
        "images": torch.randn(BATCH_SIZE, 3, 224, 224),
        "labels": torch.randint(NUM_CLASSES, (BATCH_SIZE, 224, 224)),
    }
    torch.save(inputs, directory / "inputs.pt")


def create_workload(case, directory, _logits_path):
    """Return the function to time."""
    weights = next(directory.glob("*.pth"))
    inputs = torch.load(directory / "inputs.pt")
    if case in ("predictor", "network"):
        predictor = load_predictor_with_logits(weights, inputs["logits"])
        pixels = np.asarray(read_image(directory / "validation/a/0.JPEG", False))
        if case == "predictor":
            return partial(predictor.predict, pixels)
        return partial(torch.no_grad()(predictor.model), predictor.preprocess(pixels).images)

    reuse_freed_memory(torch.device("cpu"))  # as every command does
    if case.startswith("train"):
        model = load(weights).train()
        optimizer = create_optimizer(model, ImageNetSOptimizerConfig(lr=1e-5, layer_decay=0.5))
        return partial(run_training_step, model, optimizer, inputs)
    config = DataConfig(root=directory)
    dataset = SegmentationDataset(
        resolve_evaluation_split(config, None), config, DatasetInfo(get_subset_class_names(919))
    )
    if case == "scorer":
        return partial(score_stored_masks, dataset, directory / "predicted", MaskCounts(NUM_CLASSES))
    return partial(
        score_images, load_predictor_with_logits(weights, inputs["logits"]), dataset, MaskCounts(NUM_CLASSES)
    )


def load_predictor_with_logits(weights, logits):
    predictor = load_predictor(weights, device="cpu")
    predictor.model.register_forward_hook(lambda *_: logits[None])
    return predictor


def score_stored_masks(dataset, prediction_directory, counts):
    converter = dataset.info.create_label_converter(dataset.config, is_benchmark=True)
    for pair in dataset.split.pairs:
        target = converter.convert_values(read_mask(pair.mask_path, False), pair)
        prediction = converter.convert_values(read_mask(prediction_directory / f"{pair.name}.png", False), pair)
        counts.update(target, prediction.clip(0))


def score_images(predictor, dataset, counts):
    for index in range(len(dataset.names)):
        (batch,) = dataset.collate([dataset.load_sample(index)])
        (result,) = predictor.predict_batch(batch)
        counts.update(batch.records[0].labels, result.labels)


def run_training_step(model, optimizer, inputs):
    compute_pixel_loss(model(inputs["images"]), inputs["labels"]).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), torch.inf)  # a run checks that the gradient norm is finite
    optimizer.step()
    optimizer.zero_grad()


if __name__ == "__main__":
    run_benchmark_cases(__doc__, REPEAT_COUNTS, write_case_files, create_workload)
