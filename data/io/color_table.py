"""Read the tables that name the colors of masks."""

import re
from pathlib import Path
from typing import NamedTuple

from segwright.common.errors import UserError, wrap_read_errors
from segwright.data.io.class_list import read_class_lines, read_class_list

_RGB = r"[(\[\"]*(?P<r>\d{1,3})[,;\s]+(?P<g>\d{1,3})[,;\s]+(?P<b>\d{1,3})[)\]\"]*"
_COLOR = rf"(?:{_RGB}|\"?#(?P<hex>[0-9a-fA-F]{{6}})\"?)"
_COLOR_CELL = re.compile(_COLOR)
_ROW_PATTERNS = (
    re.compile(rf"(?P<name>[^:]+):{_COLOR}:.*"),  # CVAT's labelmap.txt: name, color, parts, actions
    re.compile(rf"(?:(?P<id>\d+)[,;:\s]+)?{_COLOR}[,;\s]+(?P<name>\D.*)"),  # CamVid's label_colors.txt
    re.compile(rf"(?:(?P<id>\d+)[,;:\s]+)?(?P<name>\D.*?)[,;:=\s]+{_COLOR}"),
)
_CHANNEL_COLUMNS = (("r", "g", "b"), ("red", "green", "blue"))
_COLOR_COLUMNS = ("color", "colour", "rgb", "hex", "colorrgb")


class ColorEntry(NamedTuple):
    value: int  # the row's id, or else its index
    name: str
    color: int  # 0xRRGGBB


def read_color_table(path: Path) -> list[ColorEntry]:
    """Return the rows of a color table, or [] for a class list without colors."""
    with wrap_read_errors(path, "a class list"):
        return _parse_rows(path) or _parse_table(path)


def _parse_rows(path: Path) -> list[ColorEntry]:
    """Parse a table without a header."""
    lines = [line for line in read_class_lines(path) if line.text]
    for pattern in _ROW_PATTERNS:
        if not (lines and pattern.fullmatch(lines[0].text)):
            continue
        entries = []
        for index, line in enumerate(lines):
            match = pattern.fullmatch(line.text)
            if match is None:
                raise UserError(
                    f"{path}: line {line.number} ({line.text!r}) has no name and color like those of the first row. "
                    "Correct the line."
                )
            value = int(match.groupdict().get("id") or index)
            entries.append(ColorEntry(value, match["name"].strip('" '), _parse_color(match)))
        return entries
    return []


def _parse_table(path: Path) -> list[ColorEntry]:
    entries = []
    for entry in read_class_list(path):
        cells = [entry.fields[column] for column in _COLOR_COLUMNS if column in entry.fields]
        for columns in _CHANNEL_COLUMNS:
            if all(column in entry.fields for column in columns):
                cells.append(" ".join(entry.fields[column] for column in columns))
        match = next(filter(None, map(_COLOR_CELL.fullmatch, cells)), None)
        if match is None:
            return []
        entries.append(ColorEntry(entry.class_id, entry.name, _parse_color(match)))
    return entries


def _parse_color(match: re.Match[str]) -> int:
    if match["hex"]:
        return int(match["hex"], 16)
    channels = [int(match[channel]) for channel in "rgb"]
    if max(channels) > 255:
        raise ValueError(f"the color in {match[0]!r} has a value above 255")
    return int.from_bytes(channels)
