"""Public datasets, annotation formats and color masks give the same labels as a directory of class ids."""

import base64
import io
import json

import cv2
import numpy as np
import pytest
from accelerate import Accelerator
from PIL import Image

from segwright import load_predictor
from segwright.common.config import parse_assignments
from segwright.common.errors import UserError
from segwright.data.imagenet_s.config import DataConfig
from segwright.data.imagenet_s.dataset import SegmentationDataset
from segwright.data.imagenet_s.dataset_info import infer_dataset_info
from segwright.data.imagenet_s.layouts import open_split, resolve_stored_class_file
from support.commands import invoke_cli
from support.masks import create_image, create_mask, evaluate_weights, save_image, write_dataset

NAMES = ("background", "road", "car", "tree", "sky")
COLORS = np.array([[0, 0, 0], [128, 64, 128], [0, 255, 0], [170, 170, 170], [0, 120, 255]], np.uint8)


def load_splits(root, *settings, split_names=("train",)):
    """Return the class names, the labels of all images, and the settings that the weights would store."""
    config = DataConfig(root=root).apply_overrides(parse_assignments(settings))
    splits = [open_split(config, name) for name in split_names]
    info = infer_dataset_info(config, splits, Accelerator())
    datasets = [SegmentationDataset(split, config, info) for split in splits]
    labels = [dataset.load_sample(index)[1].labels for dataset in datasets for index in range(len(dataset.names))]
    return info.class_names, np.array(labels), info.get_preprocessing_metadata(config)


def write_files(root, image_pattern, mask_pattern, encode_mask=lambda mask: mask, indices=(0, 1)):
    for index in indices:
        save_image(create_image(index), root / image_pattern.format(index))
        save_image(encode_mask(create_mask(index)), root / mask_pattern.format(index))
    return np.array([create_mask(index) for index in indices], int)


def encode_palette(mask, colors):
    image = Image.fromarray(mask)
    image.putpalette(colors.tobytes())
    return image


def test_camvid_ids_are_named_and_void_is_ignored(tmp_path):
    masks = write_files(tmp_path, "train/0001TP_{}.png", "trainannot/0001TP_{}.png", lambda mask: mask + 7)
    expected = np.where(masks == 4, -1, masks + 7)
    class_names, labels, _ = load_splits(tmp_path)
    assert (len(class_names), class_names[8]) == (11, "car")
    assert np.array_equal(labels, expected)

    class_names, labels, stored = load_splits(tmp_path, "classes=a,b,c,d,e,f,g,h,i,j,k", "ignore=11")
    assert (class_names[8], stored["label_map"]["car"]) == ("i", "i")
    assert np.array_equal(labels, expected)


def test_voc_uses_segmentation_lists_and_skips_unlabeled_images(tmp_path):
    root = tmp_path / "VOCdevkit/VOC2012"
    values = np.array([0, 15, 7, 20, 255], np.uint8)
    masks = write_files(root, "JPEGImages/2007_00000{}.jpg", "SegmentationClass/2007_00000{}.png", values.take)
    save_image(create_image(5), root / "JPEGImages/2008_000005.jpg")
    expected = np.array([0, 15, 7, 20, -1])[masks]
    assert np.array_equal(load_splits(tmp_path)[1], expected)
    (root / "ImageSets/Segmentation").mkdir(parents=True)
    (root / "ImageSets/Segmentation/train.txt").write_text("2007_000001\n")
    class_names, labels, _ = load_splits(tmp_path)
    assert (len(class_names), class_names[15]) == (21, "person")
    assert np.array_equal(labels, expected[1:])


def test_cityscapes_label_ids_become_train_ids(tmp_path):
    from torchvision.datasets import Cityscapes

    label_ids = np.resize(np.arange(34, dtype=np.uint8), (40, 56))
    image_pattern = "leftImg8bit/train/ulm/ulm_{}_leftImg8bit.png"
    write_files(tmp_path, image_pattern, "gtFine/train/ulm/ulm_{}_gtFine_labelIds.png", lambda _: label_ids)
    write_files(tmp_path, image_pattern, "gtFine/train/ulm/ulm_{}_gtFine_color.png", COLORS.__getitem__)
    train_ids = np.array([-1 if entry.train_id == 255 else entry.train_id for entry in Cityscapes.classes])
    class_names, labels, _ = load_splits(tmp_path)
    assert class_names == tuple(entry.name for entry in Cityscapes.classes if not entry.ignore_in_eval)
    assert np.array_equal(labels[1], train_ids[label_ids])


def test_ade20k_ignores_zero(tmp_path):
    root = tmp_path / "ADEChallengeData2016"
    masks = write_files(root, "images/training/ADE_train_{}.jpg", "annotations/training/ADE_train_{}.png")
    assert len(load_splits(tmp_path)[0]) == 150
    rows = "".join(f"{index + 1}\t0.1\t9\t1\t{name}, thing\n" for index, name in enumerate(NAMES))
    (root / "objectInfo150.txt").write_text(f"Idx\tRatio\tTrain\tVal\tName\n{rows}")
    class_names, labels, _ = load_splits(tmp_path)
    assert class_names == NAMES
    assert np.array_equal(labels, masks - 1)


@pytest.mark.parametrize(
    ("image_pattern", "mask_pattern", "table_name", "header", "row"),
    [
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png", "labelmap.txt", "# label:color_rgb\n", "{n}:{r},{g},{b}::"),
        ("train/{}.png", "train_labels/{}_L.png", "class_dict.csv", "name,r,g,b\n", "{n},{r}, {g}, {b}"),
        ("701_StillsRaw_full/{}.png", "LabeledApproved_full/{}_L.png", "label_colors.txt", "", "{r} {g} {b}\t\t{n}"),
        ("images/{}.png", "masks/{}.png", "label_colors.txt", "", "{r} {g} {b} {n}"),
        ("images/{}.png", "masks/{}.png", "classes.txt", "", "{n} #{r:02x}{g:02x}{b:02x}"),
    ],
)
def test_color_masks_are_read_with_their_table(image_pattern, mask_pattern, table_name, header, row, tmp_path):
    masks = write_files(tmp_path, image_pattern, mask_pattern, COLORS.__getitem__)
    save_image(encode_palette(4 - create_mask(1), COLORS[::-1]), tmp_path / mask_pattern.format(1))
    rows = [row.format(n=name, r=r, g=g, b=b) for name, (r, g, b) in zip(NAMES, COLORS.tolist(), strict=True)]
    (tmp_path / table_name).write_text(header + "\n".join([*rows[1:3], rows[0], *rows[3:]]))
    class_names, labels, _ = load_splits(tmp_path)
    assert class_names == NAMES
    assert np.array_equal(labels, masks)


def test_colors_outside_a_table_are_reported(tmp_path):
    masks = write_files(tmp_path, "images/{}.png", "masks/{}.png", COLORS.__getitem__)
    with pytest.raises(UserError, match=r"2 of the 2 masks.*\(0, 120, 255\).*label_colors\.txt"):
        load_splits(tmp_path)
    (tmp_path / "mine.txt").write_text("0 0 0 Void\n128 64 128 road\n0 255 0 car\n170 170 170 tree")
    with pytest.raises(UserError, match=r"most often \(0, 120, 255\).*data\.max_unknown_colors"):
        load_splits(tmp_path, "class_file=mine.txt")
    labels = load_splits(tmp_path, "class_file=mine.txt", "max_unknown_colors=0.5")[1]
    assert np.array_equal(labels, np.array([-1, 0, 1, 2, -1])[masks])


@pytest.mark.parametrize(
    ("image_pattern", "mask_pattern", "settings"),
    [
        ("images/{}_sat.jpg", "masks/{}_mask.png", ["image_suffix=_sat", "mask_suffix=_mask.png"]),
        ("all/{}.png", "all/{}_gt.png", ["images=all", "masks=all", "mask_suffix=_gt"]),
        ("rgb_train/{}.png", "train/gt/{}.png", ["images=rgb_{split}", "masks={split}/gt"]),
    ],
)
def test_general_settings_pair_files(image_pattern, mask_pattern, settings, tmp_path):
    masks = write_files(tmp_path, image_pattern, mask_pattern)
    assert np.array_equal(load_splits(tmp_path, *settings)[1], masks)
    assert np.array_equal(load_splits(tmp_path, *settings, "label_offset=-1")[1], masks - 1)


def test_missing_mask_suffix_is_suggested(tmp_path):
    write_files(tmp_path, "images/{}.png", "masks/{}_mask.png")
    with pytest.raises(UserError, match=r"set data\.mask_suffix=_mask"):
        load_splits(tmp_path)


@pytest.mark.parametrize(("images", "masks"), [("a b", "c"), ("images", "masks")])
def test_two_column_list_pairs_files_of_any_name(images, masks, tmp_path):
    expected = write_files(tmp_path, images + "/x {}.png", masks + "/y{}.png")
    lines = f'image,mask\n/old/root/{images}/x 0.png /old/root/{masks}/y0.png\n"{images}\\x 1.png",{masks}/y1.png'
    (tmp_path / "train.txt").write_text(lines)
    assert np.array_equal(load_splits(tmp_path)[1], expected)


def test_class_file_may_have_gaps_in_its_ids(tmp_path):
    masks = write_files(tmp_path, "images/{}.png", "masks/{}.png", np.array([0, 9, 30, 200, 255], np.uint8).take)
    (tmp_path / "classes.txt").write_text("0 a\n9 b\n30 c\n200 d\n255 void")
    class_names, labels, _ = load_splits(tmp_path)
    assert class_names == ("a", "b", "c", "d")
    assert np.array_equal(labels, np.where(masks == 4, -1, masks))


def write_coco(path, image_directory, categories, annotations):
    save_image(create_image(len(path.name)), image_directory / "a.jpg")
    contents = {
        "images": [{"id": 9, "file_name": "a.jpg", "height": 40, "width": 56}],
        "categories": categories,
        "annotations": [{"image_id": 9, "iscrowd": 0, **annotation} for annotation in annotations],
    }
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(contents))


def create_box_annotation(category_id, left, top, right, bottom):
    return {"category_id": category_id, "segmentation": [[left, top, right, top, right, bottom, left, bottom]]}


@pytest.mark.parametrize(
    ("file_pattern", "image_pattern"),
    [
        ("annotations/instances_{}2017.json", "{}2017"),
        ("{}/_annotations.coco.json", "{}"),
        ("annotations/instances_{}.json", "images/{}"),
    ],
)
def test_coco_splits_share_class_ids(file_pattern, image_pattern, tmp_path):
    coco_mask = pytest.importorskip("pycocotools.mask")
    bitmap = np.zeros((40, 56), np.uint8, order="F")
    bitmap[30:, 50:] = 1
    compressed = {"size": [40, 56], "counts": coco_mask.encode(bitmap)["counts"].decode()}
    annotations = [
        create_box_annotation(90, 4, 4, 8, 8),
        create_box_annotation(3, 2, 2, 20, 10),
        {"category_id": 90, "iscrowd": 1, "segmentation": {"size": [40, 56], "counts": [0, 120, 40 * 53]}},
        {"category_id": 3, "segmentation": compressed},
        {"category_id": 3, "segmentation": [], "bbox": [30, 20, 4, 5]},
    ]
    parent = {"id": 0, "name": "car", "supercategory": "none"}
    categories = [{"id": 90, "name": "tree", "supercategory": "car"}, {"id": 3, "name": "car"}, parent]
    write_coco(
        tmp_path / file_pattern.format("train"), tmp_path / image_pattern.format("train"), categories, annotations
    )
    val_files = (tmp_path / file_pattern.format("val"), tmp_path / image_pattern.format("val"))
    write_coco(*val_files, [{"id": 3, "name": "tree"}], [create_box_annotation(3, 0, 0, 5, 6)])

    expected = np.zeros((2, 40, 56), int)
    expected[0, :, :3] = 2
    expected[0, 2:10, 2:20] = 1
    expected[0, 4:8, 4:8] = 2
    expected[0, 30:, 50:] = 1
    expected[0, 20:25, 30:34] = -1
    expected[1, :6, :5] = 2
    class_names, labels, _ = load_splits(tmp_path, split_names=("train", "val"))
    assert class_names == ("background", "car", "tree")
    assert np.array_equal(labels, expected)

    class_names, labels, _ = load_splits(tmp_path, "classes=tree", 'label_map={"*": background}')
    assert class_names == ("background", "tree")
    assert np.array_equal(labels[0], np.array([0, 0, 1, -1])[expected[0]])
    with pytest.raises(UserError, match=r"has the label car, but the classes are background, tree"):
        load_splits(tmp_path, "classes=tree")
    with pytest.raises(UserError, match=r"none of the annotated labels \(car, tree\) maps to a class"):
        load_splits(tmp_path, "classes=vehicle", 'label_map={"*": background}')


def test_coco_detection_dataset_is_rejected(tmp_path):
    pytest.importorskip("pycocotools")
    annotations = [{"category_id": 1, "segmentation": [], "bbox": [1, 1, 4, 5]}]
    write_coco(tmp_path / "annotations.json", tmp_path, [{"id": 1, "name": "car"}], annotations)
    with pytest.raises(UserError, match="no polygon or RLE"):
        load_splits(tmp_path)


def encode_png(image):
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def write_labelme(path, shapes, **fields):
    contents = {"shapes": shapes, "imagePath": f"{path.stem}.png", "imageHeight": 40, "imageWidth": 56, **fields}
    path.write_text(json.dumps(contents))
    if "imageData" not in fields:
        save_image(create_image(0), path.with_suffix(".png"))


def test_labelme_shape_types_are_drawn(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    # Each shape covers row 20, column 30, and not row 20, column 45.
    points = {
        "circle": [[30, 20], [36, 28]],
        "line": [[28, 0], [28, 39]],
        "linestrip": [[0, 0], [28, 0], [28, 39]],
        "mask": [[29, 19], [46, 21]],
        "oriented_rectangle": [[30, 10], [40, 20], [30, 30], [20, 20]],
        "point": [[27, 20]],
        "polygon": [[0, 0], [40, 20], [0, 39]],
        "rectangle": [[44, 30], [10, 10]],
    }
    bitmap = np.zeros((3, 18), np.uint8)
    bitmap[1, 1] = 1
    ignored_shape = {"label": "__ignore__", "shape_type": "rectangle", "points": [[0, 0], [1, 1]]}
    for name, shape_points in points.items():
        shape = {"label": name, "shape_type": name, "points": shape_points, "mask": encode_png(Image.fromarray(bitmap))}
        fields = {"imageData": encode_png(create_image(1))} if name == "line" else {}
        write_labelme(tmp_path / f"{name}.json", [shape, ignored_shape], **fields)
    class_names, labels, _ = load_splits(tmp_path)
    assert class_names == ("background", *points)
    assert labels[:, 20, 30].tolist() == list(range(1, 9))
    assert not labels[:, 20, 45].any()
    assert (labels[:, :2, :2] == -1).all()


def test_evaluation_matches_labels_with_the_weights_by_name(run_directory, tmp_path):
    class_names = evaluate_weights(run_directory, write_dataset(tmp_path / "ids", 1))["counts"]["classes"]
    root = tmp_path / "shapes"
    root.mkdir()
    shape = {"label": class_names[3].upper(), "shape_type": "rectangle", "points": [[0, 0], [9, 4]]}
    write_labelme(root / "a.json", [shape])
    setting = f"data.label_map={{background: {class_names[0]}}}"
    assert evaluate_weights(run_directory, root, setting)["counts"]["target"] == [40 * 56 - 50, 0, 0, 50, 0]
    write_labelme(root / "a.json", [shape | {"label": "giraffe"}])
    output = invoke_cli("evaluate", "imagenet_s", run_directory, root, setting, status=2)
    assert "none of the annotated labels (giraffe)" in output


def test_cityscapes_test_split_without_labels_is_rejected(tmp_path):
    patterns = ("leftImg8bit/test/a/{}_leftImg8bit.png", "gtFine/test/a/{}_gtFine_labelIds.png")
    write_files(tmp_path, *patterns)
    with pytest.raises(UserError, match="every pixel of the 2 masks is ignored"):
        load_splits(tmp_path, split_names=["test"])


BINARY_ENCODINGS = {
    "1 bit": lambda mask: Image.fromarray(mask > 2),
    "8 bits": lambda mask: (mask > 2).astype(np.uint8) * 255,
    "16 bits": lambda mask: (mask > 2).astype(np.uint16) * 65535,
    "palette": lambda mask: encode_palette((mask > 2).astype(np.uint8), np.array([[0] * 3, [255] * 3], np.uint8)),
    "RGB": lambda mask: Image.fromarray(mask > 2).convert("RGB"),
}


@pytest.mark.parametrize("encoding", BINARY_ENCODINGS)
def test_black_and_white_masks_may_mix_encodings(encoding, tmp_path):
    masks = write_files(tmp_path, "images/{}.png", "masks/{}.png", BINARY_ENCODINGS[encoding], range(4))
    save_image(BINARY_ENCODINGS["8 bits"](create_mask(0)), tmp_path / "masks/0.png")
    assert np.array_equal(load_splits(tmp_path)[1], masks > 2)


@pytest.mark.parametrize(
    ("message", "encode_mask"),
    [
        ("what 255 means", BINARY_ENCODINGS["8 bits"]),
        ("under other indices", lambda mask: encode_palette(mask % 2, np.array([[1] * 3, [0] * 3], np.uint8))),
        ("only in the alpha channel", lambda mask: np.dstack([mask * 0] * 3 + [mask % 2 * 255])),
    ],
)
def test_one_ambiguous_mask_among_class_ids_is_reported(message, encode_mask, tmp_path):
    write_files(tmp_path, "images/{}.png", "masks/{}.png", lambda mask: mask % 2, range(4))
    save_image(encode_mask(create_mask(0)), tmp_path / "masks/0.png")
    with pytest.raises(UserError, match=message):
        load_splits(tmp_path)


def test_stored_settings_read_the_training_data_again(run_directory, tmp_path):
    """The weights keep the path of a color table, which a dataset with its own classes does not use."""
    counts = evaluate_weights(run_directory, write_dataset(tmp_path / "ids", 2))["counts"]
    rows = [f"{r} {g} {b} {name}" for name, (r, g, b) in zip(counts["classes"], COLORS.tolist(), strict=True)]
    (tmp_path / "colors.txt").write_text("\n".join(rows))
    root = tmp_path / "colors"
    write_files(root, "images/{}.png", "masks/{}.png", COLORS.__getitem__)
    stored = load_splits(root, f"class_file={tmp_path / 'colors.txt'}")[2]
    config = DataConfig(root=root).apply_overrides(stored)
    assert resolve_stored_class_file(config).class_file == tmp_path / "colors.txt"
    assert evaluate_weights(run_directory, root, f"data.class_file={config.class_file}")["counts"] == counts
    (root / "label_colors.txt").write_text("\n".join(rows))
    assert resolve_stored_class_file(config).class_file is None


def test_predict_scales_12_bit_images_and_skips_masks(run_directory, tmp_path):
    root = tmp_path / "data"
    write_files(root, "train/{}.png", "trainannot/{}.png")
    pixels = np.asarray(create_image(0).convert("RGB"))
    cv2.imwrite(str(root / "train/1.png"), pixels.astype(np.uint16) * 16)
    arguments = ("predict", "imagenet_s", run_directory, root, "--out")
    assert "Set data.value_range" in invoke_cli(*arguments, tmp_path / "rejected", status=2)
    invoke_cli(*arguments, tmp_path / "out", "data.value_range=[0, 4095]")
    first_mask, second_mask = (np.asarray(Image.open(path)) for path in (tmp_path / "out/masks").rglob("*.png"))
    assert np.array_equal(first_mask, second_mask)

    image = Image.open(root / "train/1.png")
    image.load()  # Pillow keeps only the high bytes
    with pytest.raises(UserError, match=r"data\.value_range"):
        load_predictor(run_directory).predict(image)
    predictor = load_predictor(run_directory, data={"value_range": [0, 4095]})
    assert np.array_equal(predictor.predict(image).labels, first_mask)


def test_check_accepts_a_dataset_with_only_a_validation_split(tmp_path):
    patterns = ("leftImg8bit/val/a/{}_leftImg8bit.png", "gtFine/val/a/{}_gtFine_labelIds.png")
    write_files(tmp_path / "data", *patterns, lambda mask: mask + 7)
    assert "no training split" in invoke_cli("check", "imagenet_s", tmp_path / "data", "--out", tmp_path / "out")


def test_red_and_green_masks_are_called_colors(tmp_path):
    colors = np.array([[0, 0, 0], [255, 0, 0], [0, 255, 0], [128, 0, 0], [0, 128, 0]], np.uint8)
    write_files(tmp_path, "images/{}.png", "masks/{}.png", lambda mask: colors[mask])
    with pytest.raises(UserError, match=r"holds colours, not ids.*\(0, 255, 0\).*label_colors\.txt"):
        load_splits(tmp_path)
