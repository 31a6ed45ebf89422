"""The recorded ImageNet-S outputs, checkpoints in the authors' format, and small datasets of images and masks."""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image

from segwright.common.checkpoint import Checkpoint, ModelMetadata, write_checkpoint
from segwright.models.imagenet_s.config import SegmenterConfig
from segwright.models.imagenet_s.linear import create_linear_segmenter
from support.commands import run_evaluate_command
from support.recorded import generate_state_dict, read_json

RECORDING_DIRECTORY = Path(__file__).parents[1] / "recorded" / "imagenet_s"
# The cases that share another case's tensor names and shapes
_MANIFEST_NAMES = {
    "resnet50_d16": "resnet50",
    "rfconvnext_tiny_rfsearch": "rfconvnext_tiny",
    "rfconvnext_tiny_rfsingle": "rfconvnext_tiny",
    "rfconvnext_tiny_rfmultiple": "rfconvnext_tiny",
}


def read_recorded_arrays(name):
    return np.load(RECORDING_DIRECTORY / f"{name}.npz")


def read_recorded_json(name):
    return read_json(RECORDING_DIRECTORY / f"{name}.json.gz")


def create_upstream_state_dict(case):
    """Return the weights from which the outputs of `case` were recorded, under the authors' keys."""
    state_dict = generate_state_dict(_MANIFEST_NAMES.get(case, case), RECORDING_DIRECTORY)
    rf_buffers = read_recorded_json("rfconvnext_tiny.rates").get(case.rpartition("_")[2], {})
    return state_dict | {name: torch.tensor(values, dtype=torch.int32) for name, values in rf_buffers.items()}


def write_upstream_checkpoint(case, directory):
    """Write the weights of `case` as the authors' training script does, and return the file's path."""
    path = Path(directory, f"{case}-99.pth")
    arguments = argparse.Namespace(model=case, patch_size=4)
    state_dict = create_upstream_state_dict(case)
    torch.save({"model": state_dict, "optimizer": {}, "epoch": 99, "scaler": {}, "args": arguments}, path)
    return path


def evaluate_weights(weights, root, *arguments):
    """Run `segwright evaluate imagenet_s`, and return its JSON result."""
    return run_evaluate_command("imagenet_s", weights, root, *arguments)


def create_mask(seed):
    """Return uint8 class ids from 0 to 4, of shape (40, 56), in blocks of 8×8 pixels."""
    return np.random.default_rng(seed).integers(5, size=(5, 7), dtype=np.uint8).repeat(8, 0).repeat(8, 1)


def create_image(seed):
    """Return the image for `create_mask(seed)`. It is grayscale, so that every color mode represents it exactly."""
    rng = np.random.default_rng(seed)
    mask = create_mask(rng)
    return Image.fromarray(mask * 50 + rng.integers(40, size=mask.shape, dtype=np.uint8))


def save_image(image, path, **options):
    """Write a Pillow image or an array, creating its directory, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image)
    image.save(path, **options)
    return path


def write_dataset(root, count=4, image_directory="images", mask_directory="masks", first_index=0):
    """Write `count` images and masks with the names `p <index>.png`, and return `root`."""
    for index in range(first_index, first_index + count):
        save_image(create_image(index).convert("RGB"), root / image_directory / f"p {index}.png")
        save_image(create_mask(index), root / mask_directory / f"p {index}.png")
    return root


def create_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def write_random_weights(path, class_names, num_classes):
    """The head's weights are large, so that the labels are sensitive to any difference in preprocessing."""
    torch.manual_seed(0)
    model = create_linear_segmenter(SegmenterConfig(backbone="test_vit", pretrained=False), num_classes)
    torch.nn.init.normal_(model.head.weight)
    metadata = ModelMetadata("imagenet_s", model.config.model_dump(mode="json"), {"short_side": 96}, class_names)
    write_checkpoint(Checkpoint(metadata, model.state_dict()), path)
    return path


def create_pixels(seed):
    """Return an RGB array of shape (40, 56, 3) whose channels differ."""
    return np.stack([create_image(seed + channel) for channel in range(3)], -1)
