"""Every supported file format and layout gives the same counts, and an invalid file is named in the error."""

import shutil
import zipfile

import numpy as np
import pytest
from PIL import Image

from segwright.common.errors import UserError
from segwright.data.imagenet_s.benchmark import read_subset_classes
from segwright.data.imagenet_s.config import DataConfig
from segwright.data.imagenet_s.splits import resolve_training_splits
from segwright.data.io.images import encode_rgb_mask
from support.commands import invoke_cli
from support.masks import create_exif, create_image, create_mask, evaluate_weights, save_image, write_dataset


@pytest.fixture(scope="module")
def expected_counts(run_directory, tmp_path_factory):
    """The evaluation counts on the unmodified result of `write_dataset`."""
    counts = evaluate_weights(run_directory, write_dataset(tmp_path_factory.mktemp("reference")))["counts"]
    assert counts["target"] == np.bincount(np.ravel([create_mask(seed) for seed in range(4)])).tolist()
    return counts


def encode_with_palette(mask):
    image = Image.fromarray(mask)
    image.putpalette(bytes(range(255, 0, -17)))
    return image


MASK_FORMATS = {
    "palette": (encode_with_palette, "png"),
    "16 bits": (lambda mask: mask.astype(np.uint16), "PNG"),
    "32 bits": (lambda mask: mask.astype(np.int32), "tif"),
    "red and green": (lambda mask: encode_rgb_mask(mask.astype(np.uint16)), "png"),
    "gray as RGB": (lambda mask: Image.fromarray(mask).convert("RGB"), "bmp"),
    "gray with alpha": (lambda mask: Image.fromarray(mask).convert("LA"), "png"),
    "RGBA": (lambda mask: Image.fromarray(mask).convert("RGBA"), "png"),
}
IMAGE_FORMATS = {
    "gray": (lambda image: image, "PNG", {}),
    "CMYK": (lambda image: image.convert("CMYK"), "TIF", {}),
    "alpha with a JPEG suffix": (lambda image: image.convert("RGBA"), "JPG", {"format": "PNG"}),
    "16 bits": (lambda image: np.asarray(image).astype(np.uint16) * 257, "png", {}),
    "rotated": (lambda image: image.transpose(Image.Transpose.ROTATE_90), "png", {"exif": create_exif(6)}),
    "rotated TIFF": (lambda image: image.transpose(Image.Transpose.ROTATE_270), "tiff", {"exif": create_exif(8)}),
    "upside down": (lambda image: image.rotate(180), "webp", {"exif": create_exif(3), "lossless": True}),
    "invalid orientation": (lambda image: image, "png", {"exif": create_exif(0)}),
}


@pytest.mark.parametrize("format_name", MASK_FORMATS)
def test_mask_format_is_decoded(format_name, run_directory, expected_counts, tmp_path):
    encode_mask, suffix = MASK_FORMATS[format_name]
    (write_dataset(tmp_path) / "masks/p 1.png").unlink()
    save_image(encode_mask(create_mask(1)), tmp_path / f"masks/p 1.{suffix}")
    assert evaluate_weights(run_directory, tmp_path)["counts"] == expected_counts


@pytest.mark.parametrize("format_name", IMAGE_FORMATS)
def test_image_format_is_decoded(format_name, run_directory, expected_counts, tmp_path):
    encode_image, suffix, options = IMAGE_FORMATS[format_name]
    (write_dataset(tmp_path) / "images/p 1.png").unlink()
    save_image(encode_image(create_image(1)), tmp_path / f"images/p 1.{suffix}", **options)
    assert evaluate_weights(run_directory, tmp_path)["counts"] == expected_counts


@pytest.mark.parametrize(
    ("image_directory", "mask_directory"),
    [
        ("val/images", "val/masks"),
        ("images/validation/a", "masks/validation"),
        ("validation/a", "validation-segmentation/b"),
    ],
)
def test_layout_is_detected(image_directory, mask_directory, run_directory, expected_counts, tmp_path):
    root = write_dataset(tmp_path / "dätä [1]", 4, image_directory, mask_directory)
    for name in (".DS_Store", "._p 1.png", "Thumbs.db"):
        (root / image_directory / name).write_bytes(b"not an image")
    assert evaluate_weights(run_directory, root)["counts"] == expected_counts


def test_benchmark_layout_ignores_exif_orientation(run_directory, expected_counts, tmp_path):
    write_dataset(tmp_path, 4, "validation/a", "validation-segmentation/a")
    save_image(create_image(1), tmp_path / "validation/a/p 1.png", exif=create_exif(6))
    assert evaluate_weights(run_directory, tmp_path)["counts"] == expected_counts


def test_list_file_selects_images(run_directory, expected_counts, tmp_path):
    write_dataset(tmp_path, 6)
    contents = '\ufeff# name\r\np 3\r\n\r\nimages\\p 0.PNG\r\n"p 2",7\r\np 1.png\t1\t2\r\np 3'
    (tmp_path / "val.txt").write_bytes(contents.encode())
    assert evaluate_weights(run_directory, tmp_path)["counts"] == expected_counts


def test_mask_values_are_mapped_and_ignored(run_directory, expected_counts, tmp_path):
    write_dataset(tmp_path)
    for seed in range(4):
        save_image(np.array([0, 1, 77, 255, 9], np.uint8)[create_mask(seed)], tmp_path / f"masks/p {seed}.png")
    counts = evaluate_weights(run_directory, tmp_path, "data.values={77: 2, 9: ignore}")["counts"]
    assert counts["target"] == [*expected_counts["target"][:3], 0, 0]
    counts = evaluate_weights(run_directory, tmp_path, "data.values={77: 2, 255: 3, 9: 4}", "data.ignore=0")["counts"]
    assert counts["target"] == [0, *expected_counts["target"][1:]]


def truncate_image(root):
    path = root / "images/p 2.png"
    path.write_bytes(path.read_bytes()[:300])


def write_inconsistent_palettes(root):
    """The GIF encoder renumbers the gray levels that occur, and these differ between the two masks."""
    for index in (1, 2):
        step = index + 1
        save_image(create_mask(index) // step * step, root / f"masks/p {index}.png", format="GIF")


def write_some_binary_masks(root):
    for index in range(3):
        save_image(np.where(create_mask(index) > 1, 255, 0).astype(np.uint8), root / f"masks/p {index}.png")


# A substring of the expected error message, and the function that corrupts the dataset
CORRUPTIONS = {
    "masks/p 2.png: has the value 5,": lambda root: save_image(create_mask(2) + 1, root / "masks/p 2.png"),
    "masks/p 2.png: is 56×32, but": lambda root: save_image(create_mask(2)[8:], root / "masks/p 2.png"),
    "data.exif=false": lambda root: save_image(create_image(2), root / "images/p 2.png", exif=create_exif(6)),
    "images/p 2.png: has no mask": lambda root: (root / "masks/p 2.png").unlink(),
    "masks/p 2.png: matches both": lambda root: save_image(create_image(2), root / "images/p 2.jpg"),
    "p 2.bmp, p 2.png have the same stem": lambda root: save_image(create_mask(2), root / "masks/p 2.bmp"),
    "does not hold exact ids": lambda root: save_image(create_mask(2), root / "masks/p 2.png", format="JPEG"),
    "colours, not ids": lambda root: save_image(Image.new("RGB", (56, 40), "blue"), root / "masks/p 2.png"),
    "images/p 2.png: cannot be read": truncate_image,
    "past the limits": lambda root: save_image(Image.new("1", (9000, 9000)), root / "images/p 2.png"),
    "no image for the line `q`": lambda root: (root / "val.txt").write_text("p 1\nq"),
    "predicts 5 classes": lambda root: (root / "classes.txt").write_text("a\nb\nc\nd\ne"),
    "has a different color in": write_inconsistent_palettes,
    "what 255 means": write_some_binary_masks,
    "not over 8 or 16 bits": lambda root: save_image(create_mask(2).astype(np.uint16) * 900, root / "images/p 2.png"),
    "has no split": lambda root: shutil.rmtree(root / "masks"),
}


@pytest.mark.parametrize("message", CORRUPTIONS)
def test_invalid_dataset_is_reported(message, run_directory, tmp_path):
    CORRUPTIONS[message](write_dataset(tmp_path))
    assert message in invoke_cli("evaluate", "imagenet_s", run_directory, tmp_path, status=2)


@pytest.mark.parametrize(
    ("subdirectories", "list_files", "expected_indices"),
    [
        ([""] * 4, {"val.txt": "p 0"}, {1, 2, 3}),
        ([""] * 4, {"val.txt": "p 0", "test.txt": "p 1"}, {2, 3}),
        ([""] * 4, {"trainval.txt": "p 2\np 3", "test.txt": "p 0\np 1"}, {2}),
        (["Val", "Test", "Train", "Train"], {}, {2, 3}),
    ],
)
def test_training_split_excludes_other_splits(subdirectories, list_files, expected_indices, tmp_path):
    for index, subdirectory in enumerate(subdirectories):
        write_dataset(tmp_path, 1, f"images/{subdirectory}", first_index=index)
    for name, contents in list_files.items():
        (tmp_path / name).write_text(contents)
    train_split, _ = resolve_training_splits(DataConfig(root=tmp_path))
    assert set(train_split.names) == {f"p {index}" for index in expected_indices}


def test_overlapping_lists_and_a_mask_of_another_directory_are_rejected(tmp_path):
    write_dataset(tmp_path, 2, "images/a", "masks/a")
    write_dataset(tmp_path, 2, "images/b", "masks/b")
    (tmp_path / "train.txt").write_text("images/a/p 0.png\na/p 1")
    (tmp_path / "val.txt").write_text("a/p 1")
    with pytest.raises(UserError, match=r"p 1\.png: in both"):
        resolve_training_splits(DataConfig(root=tmp_path))
    (tmp_path / "masks/a/p 0.png").unlink()
    with pytest.raises(UserError, match="has no mask"):
        resolve_training_splits(DataConfig(root=tmp_path))


@pytest.fixture
def imagenet_root(tmp_path):
    """ImageNet with a flat `val`, and the downloads of ImageNet-S-50, which assign the images to other classes."""
    root = tmp_path / "imagenet"
    root.mkdir()
    test_lines = []
    with zipfile.ZipFile(root / "ImageNetS50-abc.zip", "w") as archive:
        for index, wordnet_id in enumerate(read_subset_classes(50)):
            image = create_image(index)
            mask = encode_rgb_mask(np.where(create_mask(index) > 1, index + 1, 0))
            mask_path = save_image(mask, tmp_path / "mask.png")
            stems = {"train-semi": f"n0000000{index % 2}_{index}", "validation": f"ILSVRC2012_val_{index}"}
            for split, stem in stems.items():
                directory = "val" if split == "validation" else f"train/{stem[:9]}"
                save_image(image, root / directory / f"{stem}.JPEG")
                archive.write(mask_path, f"ImageNetS50/{split}-segmentation/{wordnet_id}/{stem}.png")
            test_name = f"ILSVRC2012_val_{index + 50}.JPEG"
            save_image(image, root / "val" / test_name)
            test_lines.append(f"n00000000/{test_name} {wordnet_id}/{test_name}")
        archive.writestr("../validation-segmentation/../../outside.png", "")
    (root / "ImageNetS_im50_mapping_test.txt").write_text("\n".join(test_lines))
    return root


def test_prepare_writes_nothing_if_an_image_is_missing(imagenet_root, tmp_path):
    (imagenet_root / "val/ILSVRC2012_val_7.JPEG").unlink()
    output = invoke_cli("prepare", "imagenet_s", imagenet_root, tmp_path / "out", status=2)
    assert "lacks 1 images: ILSVRC2012_val_7" in output
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("link", [False, True])
def test_prepare_writes_all_splits(link, imagenet_root, run_directory, tmp_path):
    output_directory = tmp_path / "out"
    for _ in range(2):
        output = invoke_cli("prepare", "imagenet_s", imagenet_root, output_directory, f"link={link}")
        assert "50 train-semi, 50 validation, 50 test" in output
    assert len([path for path in output_directory.rglob("[!.]*") if path.is_file()]) == 250
    image_path = output_directory / "ImageNetS50/train-semi/n01443537/n00000000_0.JPEG"
    assert image_path.is_symlink() == link
    assert image_path.read_bytes() == (imagenet_root / "train/n00000000" / image_path.name).read_bytes()
    assert "has 51 (other, goldfish" in invoke_cli("evaluate", "imagenet_s", run_directory, output_directory, status=2)
