"""The cases of image segmentation: the demo's linear head on a tiny ResNet, and a decoder on ViT-S."""

import json

import cv2
import numpy as np
from PIL import Image

from command_cases.case import (
    Case,
    Input,
    create_command_case,
    create_dataset_cases,
    create_demo_data,
    create_export_case,
    create_weights,
)
from segwright import load_predictor

IMAGE_SIZE = (360, 480)
FRAME_COUNT = 10
ANNOTATED_IMAGE_COUNT = 30
DECODER_SETTINGS = (
    *("model.head=decoder", "model.backbone=vit_small_patch14_dinov2", "model.sub_pixels=2"),
    *("data.short_side=98", "data.crop_size=98", "train.batch_size=2", "train.micro_batch=2"),
)
LABELS = ("box", "cone", "pole")


def generate_image(index, size=IMAGE_SIZE):
    """Return smooth colors with noise, (H, W, 3) uint8."""
    rng = np.random.default_rng(index)
    colors = cv2.resize(rng.integers(30, 220, (6, 8, 3), np.uint8), size[::-1], interpolation=cv2.INTER_LINEAR)
    return colors + rng.integers(8, size=colors.shape, dtype=np.uint8)


def generate_polygons(index):
    """Return 12 polygons of 16 vertices, (12, 16, 2) as x and y."""
    rng = np.random.default_rng(index)
    angles = np.linspace(0, 2 * np.pi, 16, endpoint=False)
    offsets = rng.uniform(15, 40, (12, 16, 1)) * np.column_stack([np.cos(angles), np.sin(angles)])
    return (rng.uniform(40, 320, (12, 1, 2)) + offsets).round(1)


def write_images(directory, image_count):
    """Return the paths of the JPEG files."""
    directory.mkdir(parents=True)
    paths = [directory / f"{index:05d}.jpg" for index in range(image_count)]
    for index, path in enumerate(paths):
        Image.fromarray(generate_image(index)).save(path)
    return paths


def write_coco(path, size_factor):
    images = []
    annotations = []
    for index, image_path in enumerate(write_images(path / "images", ANNOTATED_IMAGE_COUNT * size_factor)):
        images.append({"id": index, "file_name": image_path.name, "height": IMAGE_SIZE[0], "width": IMAGE_SIZE[1]})
        for polygon in generate_polygons(index):
            identifiers = {"id": len(annotations), "image_id": index, "category_id": 1 + len(annotations) % 3}
            annotations.append(identifiers | {"segmentation": [polygon.ravel().tolist()]})
    categories = [{"id": index, "name": name} for index, name in enumerate(LABELS, 1)]
    (path / "annotations").mkdir()
    contents = {"images": images, "annotations": annotations, "categories": categories}
    (path / "annotations/instances_default.json").write_text(json.dumps(contents))


def write_labelme(path, size_factor):
    for index, image_path in enumerate(write_images(path, ANNOTATED_IMAGE_COUNT * size_factor)):
        shapes = [
            {"label": LABELS[shape_index % 3], "shape_type": "polygon", "points": polygon.tolist()}
            for shape_index, polygon in enumerate(generate_polygons(index))
        ]
        sizes = {"imageHeight": IMAGE_SIZE[0], "imageWidth": IMAGE_SIZE[1]}
        image_path.with_suffix(".json").write_text(json.dumps({"shapes": shapes, "imagePath": image_path.name} | sizes))


def write_color_masks(path, size_factor):
    colors = {"background": (0, 0, 0), "box": (200, 0, 0), "cone": (0, 200, 0), "pole": (0, 90, 200)}
    (path / "masks").mkdir(parents=True)
    for index, image_path in enumerate(write_images(path / "images", ANNOTATED_IMAGE_COUNT * size_factor)):
        mask = np.zeros((*IMAGE_SIZE, 3), np.uint8)
        for shape_index, polygon in enumerate(generate_polygons(index)):
            cv2.fillPoly(mask, [polygon.astype(np.int32)], colors[LABELS[shape_index % 3]])
        Image.fromarray(mask).save(path / f"masks/{image_path.stem}.png")
    lines = [f"{red} {green} {blue} {name}" for name, (red, green, blue) in colors.items()]
    (path / "label_colors.txt").write_text("\n".join(lines))


def write_cityscapes(path, size_factor):
    for index in range(ANNOTATED_IMAGE_COUNT * size_factor):
        prefix = f"train/ulm/ulm_{index:06d}" if index % 5 else f"val/bonn/bonn_{index:06d}"
        label_ids = np.full(IMAGE_SIZE, 7, np.uint8)
        for label_id, polygon in enumerate(generate_polygons(index), 17):
            cv2.fillPoly(label_ids, [polygon.astype(np.int32)], label_id)
        files = {
            f"leftImg8bit/{prefix}_000019_leftImg8bit.png": generate_image(index),
            f"gtFine/{prefix}_000019_gtFine_labelIds.png": label_ids,
        }
        for name, pixels in files.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path / name)


def write_frames(path, size_factor):
    """Write a video or a multi-page image in which a generated image scrolls."""
    frames = [np.roll(generate_image(0), 3 * index, 1) for index in range(FRAME_COUNT * size_factor)]
    if path.suffix == ".mp4":
        writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 10, IMAGE_SIZE[::-1])
        for frame in frames:
            writer.write(frame)
        writer.release()
    else:
        first_image, *other_images = map(Image.fromarray, frames)
        first_image.save(path, save_all=True, append_images=other_images)


def write_large_image(path, size_factor):
    Image.fromarray(generate_image(0, (500 * size_factor, 2000))).save(path)


def write_imagenet(path, size_factor):
    """Link the demo's files in the layout of ImageNet and of the downloaded masks."""
    root = SHAPES.create_path(size_factor)
    images = sorted(root.glob("train-semi/*/*"))
    masks = sorted(root.glob("train-semi-segmentation/*/*"))
    for index, (image, mask) in enumerate(zip(images, masks, strict=True)):
        mask_name = f"ImageNetS50/validation-segmentation/n{index % 50:08}/{index}.png"
        for link, target in ((path / f"val/{index}.JPEG", image), (path / mask_name, mask)):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(target)


def predict_images(weights, directory):
    predictor = load_predictor(weights)
    for path in directory.iterdir():
        predictor.predict(path)


SHAPES = create_demo_data("imagenet_s", "images", 60)
PHOTOS = Input("images", lambda path, size_factor: write_images(path, size_factor), "1 image")
WEIGHTS = {
    "linear head": create_weights("imagenet_s", "linear", "demo", SHAPES),
    "decoder": create_weights("imagenet_s", "decoder", "demo", SHAPES, *DECODER_SETTINGS),
}


def iterate_cases():
    tiny_weights = WEIGHTS["linear head"]
    yield from create_dataset_cases("imagenet_s", SHAPES, tiny_weights)
    writers = {"COCO": write_coco, "LabelMe": write_labelme, "color masks": write_color_masks}
    for name, write_data in (writers | {"Cityscapes": write_cityscapes}).items():
        data = Input(name, write_data, f"{ANNOTATED_IMAGE_COUNT} images")
        yield create_command_case(f"`check`, {name}", "check", "imagenet_s", data)
    imagenet = Input("imagenet", write_imagenet, "50 images")
    yield create_command_case("`prepare`", "prepare", "imagenet_s", imagenet, "prepared")
    predict_arguments = ("predict", "imagenet_s", tiny_weights, "--out", "predicted")
    for suffix in (".mp4", ".tif", ".gif"):
        frames = Input(f"frames{suffix}", write_frames, f"{FRAME_COUNT} frames")
        yield create_command_case(f"`predict`, `{suffix}`", *predict_arguments, frames)
    large_image = Input("large.jpg", write_large_image, "1 megapixel")
    window_settings = ("data.short_side=null", "data.max_res=0", "data.window=512")
    yield create_command_case("`predict`, sliding windows", *predict_arguments, large_image, *window_settings)
    for name, weights in WEIGHTS.items():
        yield create_command_case(f"`evaluate`, {name}", "evaluate", "imagenet_s", weights, SHAPES, "--out", "scored")
        yield create_command_case(f"`predict`, {name}", "predict", "imagenet_s", weights, PHOTOS, "--out", "predicted")
        yield Case(f"predictor, {name}", predict_images, (weights, PHOTOS))
        yield create_export_case(name, weights)


def iterate_startup_inputs():
    image = Input("image.jpg", lambda path, _: Image.fromarray(generate_image(0)).save(path), "one image")
    for name, weights in WEIGHTS.items():
        yield name, weights, image
