"""Read class lists: one name on each line, with or without ids, or a table whose header names its columns."""

import csv
import re
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from segwright.common.errors import UserError, check_size, wrap_read_errors

CLASS_FILE_NAME = "classes.txt"
_MAX_BYTES = 2**22
_MAX_LINE_LENGTH = 1000
_LABELME_IGNORE_NAME = "__ignore__"  # the first line of LabelMe's labels.txt; it has the id -1
# Column names in order of precedence
_NAME_COLUMNS = ("name", "names", "classname", "classnames", "labelname", "class", "classes", "label", "labels")
_ID_COLUMNS = ("id", "classid", "labelid", "index", "idx", "value", "pixelvalue", "label", "class", "")
_COMMENT = re.compile(r'^"?(?:#|//|```).*|\s#\s.*')
_ID_PATTERNS = (
    re.compile(r'"?(?P<id>-?\d+)"?(?:\s*[,;:|=]|\s)\s*(?P<name>\S.*)'),
    re.compile(r'(?P<name>.*?\S)(?:\s*[,;:|=]|\s)\s*"?(?P<id>-?\d+)"?'),
)


class ClassEntry(NamedTuple):
    class_id: int
    name: str
    fields: Mapping[str, str]  # all cells of the row by column name, in lowercase letters and digits; {} without header


class ClassLine(NamedTuple):
    number: int
    text: str


def find_class_file(directory: Path) -> Path | None:
    """Return the file `classes.txt` in `directory`, in any letter case, or None."""
    if (directory / CLASS_FILE_NAME).exists():
        return directory / CLASS_FILE_NAME
    return min(directory.glob(CLASS_FILE_NAME, case_sensitive=False), default=None)


def read_class_names(path: Path) -> tuple[str, ...]:
    """Return the class names by id. Raise `UserError` unless the ids start at 0 and have no gap."""
    entries = read_class_list(path)
    for expected_id, entry in enumerate(entries):
        if entry.class_id != expected_id:
            raise UserError(
                f"{path}: expected the id {expected_id}, got {entry.class_id} for {entry.name}. "
                "List every class, with ids that start at 0 and have no gap."
            )
    return tuple(entry.name for entry in entries)


def read_class_list(path: Path) -> list[ClassEntry]:
    """Return the classes sorted by id. Without ids in the file, they are numbered from 0. Names may repeat."""
    with wrap_read_errors(path, "a class list", csv.Error):
        lines = read_class_lines(path)
        content_lines = [line for line in lines if line.text]
        entries = _parse_table(content_lines) or _parse_lines_with_ids(content_lines) or _parse_names(lines)
        entries.sort(key=lambda entry: entry.class_id)
        for previous, entry in pairwise(entries):
            if previous.class_id == entry.class_id:
                raise ValueError(f"the id {entry.class_id} is given to both {previous.name} and {entry.name}")
    return entries


def read_class_lines(path: Path) -> list[ClassLine]:
    """Return the lines that are not comments, including blank ones, without trailing delimiters."""
    check_size(path.stat().st_size, _MAX_BYTES, "bytes")
    text = path.read_text(encoding="utf-8-sig")
    if "\0" in text:
        raise ValueError("it is not UTF-8 text")
    lines = []
    for number, line in enumerate(text.split("\n"), 1):
        check_size(len(line), _MAX_LINE_LENGTH, f"characters in line {number}")
        content = _COMMENT.sub("", line.strip(" ")).rstrip(",;\t \xa0")
        if content or not _COMMENT.search(line.strip(" ")):
            lines.append(ClassLine(number, content))
    return lines


def _parse_table(lines: list[ClassLine]) -> list[ClassEntry]:
    """Return the rows below a header of several columns, or [] if none of the first lines is such a header."""
    for index, line in enumerate(lines[:5]):
        delimiter = next((character for character in "\t;|," if character in line.text), "\n")
        columns = [_normalize_column_name(cell) for cell in line.text.split(delimiter)]
        name_column = next((name for name in _NAME_COLUMNS if name in columns), None)
        has_number = any(map(str.isdecimal, columns))
        if name_column and len(columns) > 1 and not has_number:
            if index == len(lines) - 1 and set(columns) <= {*_NAME_COLUMNS, *_ID_COLUMNS}:
                raise ValueError("it has a header and no class")
            return _parse_rows(lines[index + 1 :], delimiter, columns, name_column)
    return []


def _parse_rows(lines: list[ClassLine], delimiter: str, columns: list[str], name_column: str) -> list[ClassEntry]:
    id_column = next((name for name in _ID_COLUMNS if name in columns and name != name_column), None)
    entries = []
    for index, line in enumerate(lines):
        cells = next(csv.reader([line.text], delimiter=delimiter, skipinitialspace=True))
        fields = dict(zip(columns, map(str.strip, cells), strict=False))
        id_text = str(index) if id_column is None else fields.get(id_column, "").removesuffix(".0")
        name = fields.get(name_column, "")
        if name.isdecimal() and not id_text.isdecimal():  # a header such as `class,label` allows either order
            id_text, name = name, id_text
        if len(cells) > len(columns) or not name or not re.fullmatch(r"-?\d+", id_text):
            raise ValueError(f"line {line.number} does not match the header {', '.join(columns)}: {line.text!r}")
        entries.append(ClassEntry(int(id_text), name, fields))
    return entries


def _parse_lines_with_ids(lines: list[ClassLine]) -> list[ClassEntry]:
    """Return the classes of lines such as `0 road` or `road,0`, or [] if the lines have no ids."""
    for pattern in _ID_PATTERNS:
        matches = [pattern.fullmatch(line.text.strip()) for line in lines]
        entries = [ClassEntry(int(match["id"]), _unquote(match["name"]), {}) for match in matches if match]
        # In `zone 1` and `zone 2`, the number is a part of the name.
        if 2 * len({entry.name for entry in entries}) <= max(len(lines), 2):
            continue
        class_ids = {entry.class_id for entry in entries}
        has_title = not matches[0] and (0 in class_ids or _is_header(lines[0].text))
        for index, line in enumerate(lines):
            if not matches[index] and not (index == 0 and has_title):
                raise ValueError(
                    f"line {line.number} ({line.text!r}) has no id, unlike most lines. Start every line with its id"
                )
        return entries
    return []


def _parse_names(lines: list[ClassLine]) -> list[ClassEntry]:
    """Number the non-blank `lines`. Raise ValueError for a blank line that may stand for an id."""
    name_lines = [line for line in lines if line.text]
    if name_lines and (_is_header(name_lines[0].text) or name_lines[0].text == _LABELME_IGNORE_NAME):
        del name_lines[0]
    blank_numbers = {line.number for line in lines if not line.text}
    gaps = [range(previous.number + 1, line.number) for previous, line in pairwise(name_lines)]
    is_double_spaced = len(gaps) > 1 and len(set(map(len, gaps))) == 1
    for gap in gaps:
        # A blank line beside a comment only separates sections.
        if gap and blank_numbers.issuperset(gap) and not is_double_spaced:
            raise ValueError(
                f"line {gap[0]} is blank, so the ids of the later classes are ambiguous. "
                "Delete that line, or write the name of its class there"
            )
    names = [line.text for line in name_lines]
    if len(names) == 1:
        names = re.split(r"[,;\t]", names[0])
    return [ClassEntry(class_id, _unquote(name), {}) for class_id, name in enumerate(names)]


def _is_header(text: str) -> bool:
    words = [_normalize_column_name(word) for word in text.split()]
    return bool(words) and words[-1] in _NAME_COLUMNS and set(words) <= {*_NAME_COLUMNS, *_ID_COLUMNS}


def _normalize_column_name(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())


def _unquote(text: str) -> str:
    return re.sub(r"""^(["'])(.*)\1$""", r"\2", text.strip()).strip()
