"""Read the mask of a sample, summarize its values, and detect masks whose encodings contradict each other."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from segwright.common.errors import UserError, format_list, report_data_error
from segwright.data.imagenet_s.benchmark import BENCHMARK_IGNORE_VALUE
from segwright.data.imagenet_s.config import MAX_CLASSES, VALUE_RANGE_SETTING, DataConfig
from segwright.data.imagenet_s.label_tables import IGNORED_VALUE
from segwright.data.imagenet_s.samples import ImageMaskPair, LabelTable
from segwright.data.imagenet_s.sizes import check_mask_size, read_image_size
from segwright.data.io.images import has_more_than_8_bits, open_image, read_image
from segwright.data.io.masks import (
    GRAY_STEP,
    WHITE,
    StoredMask,
    find_distinct_values,
    format_color,
    read_mask,
    read_stored_mask,
)

MAX_UNNAMED_GRAY_LEVELS = 128  # more levels, up to 255, indicate anti-aliased masks
WHITE_VALUES = (255, 65535)  # of 8-bit and 16-bit files
_MAX_LISTED_COLORS = 256
_COLOR_TABLE_REMEDY = (
    "Write each color on a line of label_colors.txt in the data directory, as `red green blue name`, or set "
    "data.class_file to such a table."
)
_PALETTE_REMEDY = (
    "Save the masks as grayscale images, or name their colors in a table (data.class_file). If the indices are the "
    "class ids, set data.check_palettes=false."
)


class MaskSummary(NamedTuple):
    pair: ImageMaskPair
    values: list[int]  # the distinct mask values, sorted
    palette_colors: dict[int, int]  # the color 0xRRGGBB of each of `values`; empty for a mask without a palette
    unnamed_colors: list[int]  # of a color mask without a color table, which has no `values`


def read_mask_values(pair: ImageMaskPair, config: DataConfig, apply_exif: bool) -> np.ndarray:
    """Return the uint16 mask values of a sample, of shape (height, width)."""
    if pair.shapes is not None:
        return pair.shapes.rasterize()
    if pair.label_table is not None and pair.label_table.colors:
        return _convert_colors(read_stored_mask(pair.mask_path, apply_exif), pair.label_table, config)
    return read_mask(pair.mask_path, apply_exif)


def summarize_mask(pair: ImageMaskPair, config: DataConfig, apply_exif: bool) -> MaskSummary:
    """Read a mask, and check its size and the value range of its image. The result's pair has no shapes."""
    with open_image(pair.image_path, "an image") as image:
        needs_range_check = config.value_range is None and has_more_than_8_bits(image)
    if needs_range_check:
        read_image(pair.image_path, apply_exif, None, VALUE_RANGE_SETTING)
    palette = None
    if pair.shapes is not None or (pair.label_table is not None and pair.label_table.colors):
        mask = read_mask_values(pair, config, apply_exif)
    else:
        stored_mask = read_stored_mask(pair.mask_path, apply_exif)
        ids = stored_mask.decode_ids()
        if ids is None or (pair.label_table is None and _has_colors_without_blue(stored_mask, ids, config)):
            colors = find_distinct_values(stored_mask.decode_colors())
            return MaskSummary(pair, [], {}, colors[:_MAX_LISTED_COLORS].tolist())
        mask = ids
        palette = stored_mask.palette
    check_mask_size(pair, read_image_size(pair.image_path, apply_exif), mask.shape, apply_exif)
    values = find_distinct_values(mask).tolist()
    palette_colors = {} if palette is None else {value: int(palette[value]) for value in values}
    return MaskSummary(pair._replace(shapes=None), values, palette_colors, [])


def check_encodings(summaries: Sequence[MaskSummary], config: DataConfig) -> None:
    """Report colors without a table, and palettes whose indices do not mean the same in every mask."""
    color_masks = [summary for summary in summaries if summary.unnamed_colors]
    if color_masks:
        colors = sorted({color for summary in color_masks for color in summary.unnamed_colors})
        raise UserError(
            f"{color_masks[0].pair.mask_path}: holds colours, not ids, as {len(color_masks):,} of the "
            f"{len(summaries):,} masks do, and no table names them. The colors are "
            f"{format_list(list(map(format_color, colors)), 12)}. {_COLOR_TABLE_REMEDY}"
        )
    if config.check_palettes:
        _check_palettes(summaries)
        _check_gray_palettes(summaries)


def infer_white_values(summaries: Sequence[MaskSummary], num_classes: int) -> dict[int, int]:
    """Return {255: 1} if white can only be the second class, and {} if it can only be the ignored value.

    Masks in which it can be either are reported. `num_classes` is 0 if the classes have no names.
    """
    used_values = {value for summary in summaries for value in summary.values}
    white_values = used_values.intersection(WHITE_VALUES)
    # The value 1 of a 1-bit file is white, too.
    is_black_and_white = all(
        value in (0, *WHITE_VALUES) or (value == 1 and summary.palette_colors.get(1) == WHITE)
        for summary in summaries
        for value in summary.values
    )
    if white_values and 0 in used_values and is_black_and_white and num_classes in (0, 2):
        return dict.fromkeys(sorted(white_values), 1)

    white_masks = [summary for summary in summaries if white_values.intersection(summary.values)]
    binary_masks = [summary for summary in white_masks if len(summary.values) == 2 and summary.values[0] == 0]
    nonempty_count = sum(any(summary.values) for summary in summaries)
    # An ignored region usually occurs beside a class in some mask.
    is_beside_class = any(set(summary.values) - {0, *white_values} for summary in white_masks)
    if binary_masks and (2 * len(binary_masks) > nonempty_count or not is_beside_class):
        white = binary_masks[0].values[1]
        # `data.ignore` would replace the benchmark's ignored value.
        has_ignored_value = BENCHMARK_IGNORE_VALUE in used_values
        ignore_setting = f"'data.values={{{white}: ignore}}'" if has_ignored_value else f"data.ignore={white}"
        report_data_error(
            f"{binary_masks[0].pair.mask_path}: contains only 0 and {white}, as {len(binary_masks):,} of the "
            f"{len(summaries):,} masks do, but the dataset has the values {format_list(sorted(used_values))}. Specify "
            f"what {white} means: 'data.values={{{white}: 1}}' for a class, or {ignore_setting}."
        )
    if num_classes == 0 and len(used_values) > MAX_UNNAMED_GRAY_LEVELS and max(used_values) == 255:
        summary = max(summaries, key=lambda summary: len(summary.values))
        raise UserError(
            f"{summary.pair.mask_path}: has {len(summary.values)} gray levels, so it appears to be anti-aliased. Save "
            "the masks with exact class ids. If the levels are classes, name them in classes.txt."
        )
    return {}


def check_stored_white_class(summaries: Sequence[MaskSummary], config: DataConfig) -> None:
    """Report a mask with both 1 and 255 if the weights were trained on black-and-white masks."""
    if config.values != {255: 1}:
        return
    for summary in summaries:
        if {1, 255}.issubset(summary.values):
            raise UserError(
                f"{summary.pair.mask_path}: has both 1 and 255, but in the masks that the weights were trained on, 255 "
                "was class 1. Specify what it means here: 'data.values={255: ignore}' or 'data.values={255: 1}'."
            )


def _has_colors_without_blue(mask: StoredMask, ids: np.ndarray, config: DataConfig) -> bool:
    """Return whether red + 256 × green, as in pure green, gives values that are neither class ids nor mapped."""
    if len(mask.channels) == 1 or config.label_offset or ids.max() < MAX_CLASSES:
        return False
    large_values = {value for value in find_distinct_values(ids).tolist() if value >= MAX_CLASSES}
    return bool(large_values - {*config.values, config.ignore, *WHITE_VALUES})


def _convert_colors(mask: StoredMask, table: LabelTable, config: DataConfig) -> np.ndarray:
    """Return the value of each pixel's color. Masks consist of long runs, so each run is looked up once."""
    pixels = mask.decode_colors().ravel()
    run_starts = np.append(0, np.flatnonzero(pixels[1:] != pixels[:-1]) + 1)
    run_lengths = np.diff(run_starts, append=len(pixels))
    colors = pixels[run_starts]
    table_colors = np.array(sorted(table.colors), np.uint32)
    table_values = np.array([table.colors[color] for color in table_colors.tolist()], np.uint16)
    indices = np.searchsorted(table_colors[:-1], colors)
    is_unknown = table_colors.take(indices) != colors
    unknown_fraction = run_lengths[is_unknown].sum() / len(pixels)
    if unknown_fraction > max(config.max_unknown_colors, table.max_unknown_fraction):
        unknown_colors, counts = np.unique(colors[is_unknown].repeat(run_lengths[is_unknown]), return_counts=True)
        frequent_color = format_color(int(unknown_colors[counts.argmax()]))
        raise UserError(
            f"{mask.path}: {100 * unknown_fraction:.2g} % of its pixels have {len(counts):,} colors that are not in "
            f"{table.source}, most often {frequent_color}. Add a class's color to that table. To ignore anti-aliased "
            "edges or stray pixels, set data.max_unknown_colors to their largest fraction, such as 0.05."
        )
    values = np.where(is_unknown, np.uint16(IGNORED_VALUE), table_values.take(indices))
    return values.repeat(run_lengths).reshape(mask.channels[0].shape)


def _check_palettes(summaries: Sequence[MaskSummary]) -> None:
    """Report each palette index whose color differs between masks."""
    first_occurrences: dict[int, tuple[int, Path]] = {}
    conflicts: dict[int, list[Path]] = {}
    for summary in summaries:
        for value, color in summary.palette_colors.items():
            first_color, _ = first_occurrences.setdefault(value, (color, summary.pair.mask_path))
            if color != first_color:
                conflicts.setdefault(value, []).append(summary.pair.mask_path)
    for value, paths in conflicts.items():
        report_data_error(
            f"{format_list(paths, 1)}: palette index {value} has a different color in {first_occurrences[value][1]}, "
            f"so the palettes may have been renumbered. {_PALETTE_REMEDY}"
        )


def _check_gray_palettes(summaries: Sequence[MaskSummary]) -> None:
    """Report grayscale masks that a GIF encoder or a PNG optimizer has stored as renumbered palette indices."""
    gray_levels = {value for summary in summaries if not summary.palette_colors for value in summary.values}
    gray_colors = {level * GRAY_STEP for level in (*gray_levels, 0, 255)}
    paths = []
    for summary in summaries if gray_levels else ():
        entries = set(summary.palette_colors.items()) - {(1, WHITE)}
        is_renumbered = any(color != value * GRAY_STEP for value, color in entries)
        if is_renumbered and gray_colors.issuperset(summary.palette_colors.values()):
            paths.append(summary.pair.mask_path)
    if paths:
        report_data_error(
            f"{format_list(paths, 1)}: the palette shows the gray levels of the other masks, but under other indices. "
            f"{_PALETTE_REMEDY}"
        )
