"""The syntax of text tables: lines, comments, delimiters and numbers."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

WHITESPACE = " "  # as a delimiter: any run of spaces and tabs
ENCODING = "utf-8-sig"
# A byte that is not UTF-8 is an error only in a cell that is used, and a copy of the file keeps it.
ENCODING_ERRORS = "surrogateescape"
BLOCK_SIZE = 1 << 19  # characters; also the limit of a line's length
MISSING_VALUES = frozenset(("", "na", "n/a", "#n/a", "null", "none", "-"))
BOOLEAN_VALUES = {"true": "1", "false": "0"}

_DELIMITERS = (";", "\t", "|", ",", WHITESPACE)  # in order of precedence
_MAX_LINES_PER_CELL = 20
_NUMBER = re.compile(
    r"[-+\u2212]?(?:(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:e[-+]?\d+)?(?<!,)|nan|inf(?:inity)?)|true|false", re.I | re.ASCII
)
_COMMENT = re.compile(r'\s*(?:#(?![A-Z/0]+[!?]|N/A)|%|//|"# |```)')  # not a spreadsheet's #REF! or #N/A
_TRAILING_COMMENT = re.compile(r"(?<=\d) +(?:#|%|//)(?: .*|[g-z].*)?$")
_BLANK_LINE = re.compile(r'[\s,;|"\x1a]*')  # DOS programs end a file with \x1a
_QUOTED_OR_BARE_WORD = re.compile(r'"((?:[^"]|"")*)"(?!\S)|(\S+)')
_OPEN_QUOTE = re.compile(r'(?:^|[,;|\s])"(?:[^"]|"")*+$')
_UNDECODED = re.compile("[\udc80-\udcff]")


class Line(NamedTuple):
    number: int  # from 1
    text: str  # contains line breaks only inside a quoted cell


def iterate_text_blocks(path: Path) -> Iterator[Line]:
    """Yield the file in blocks of complete lines, each with the number of its first line."""
    line_number = 1
    with path.open(encoding=ENCODING, errors=ENCODING_ERRORS) as file:
        while text := file.read(BLOCK_SIZE):
            line_end = file.readline(BLOCK_SIZE)
            text += line_end
            for _ in range(_MAX_LINES_PER_CELL):
                if '"' not in text or text.count('"') % 2 == 0:
                    break
                text += file.readline(BLOCK_SIZE)
            if len(line_end) == BLOCK_SIZE:
                raise ValueError(f"it has a line of more than {BLOCK_SIZE:,} characters")
            yield Line(line_number, text)
            line_number += text.count("\n")


def iterate_lines(block: Line) -> Iterator[Line]:
    """Yield the lines of `block`. Those that a quoted cell spans are one line."""
    texts = block.text.removesuffix("\n").split("\n")
    index = 0
    while index < len(texts):
        text = texts[index]
        line_count = 1
        if text.count('"') % 2 == 1 and _OPEN_QUOTE.search(text) and not is_comment(text):
            later_texts = texts[index + 1 : index + _MAX_LINES_PER_CELL]
            line_count = next((count for count, later in enumerate(later_texts, 2) if later.count('"') % 2 == 1), 1)
            text = "\n".join(texts[index : index + line_count])
        yield Line(block.number + index, text)
        index += line_count


def check_encoding(text: str, location: str) -> None:
    """Raise ValueError if `text` has bytes that are not UTF-8, or the zero bytes of UTF-16."""
    if "\0" in text or _UNDECODED.search(text):
        raise ValueError(f"{location} is not UTF-8 text")


def is_blank(text: str) -> bool:
    """Return whether the line `text` has only delimiters and white space."""
    return _BLANK_LINE.fullmatch(text) is not None


def is_comment(text: str) -> bool:
    """Return whether the line `text` starts with #, % or //, or is a Markdown fence."""
    return _COMMENT.match(text) is not None


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number with a decimal point or comma, or a boolean."""
    return _NUMBER.fullmatch(cell) is not None


def parse_number(cell: str) -> float:
    """Return the value of a `cell` for which `is_number` is true."""
    return float(BOOLEAN_VALUES.get(cell.lower()) or cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))


def count_numbers(cells: list[str]) -> int:
    """Return how many of `cells` are numbers."""
    return len(list(filter(_NUMBER.fullmatch, cells)))


def split_comment(text: str) -> tuple[str, str]:
    """Return a row without the comment after its last number, and that comment or ""."""
    match = _TRAILING_COMMENT.search(text) if " " in text else None
    return (text[: match.start()], match[0]) if match else (text, "")


def split_cells(text: str, delimiter: str) -> list[str]:
    """Return the cells of one line, without quotes and surrounding spaces."""
    if delimiter != ";":
        text = text.rstrip(";")
    if delimiter == WHITESPACE:
        if '"' not in text:
            return text.rstrip(", ").split()
        words = _QUOTED_OR_BARE_WORD.findall(text.rstrip(", "))
        return [bare or quoted.replace('""', '"').strip() for quoted, bare in words]
    if '"' in text:
        cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
    else:
        cells = text.split(delimiter)
    return [cell.strip() for cell in cells]


def detect_delimiter(text: str) -> str:
    """Return the delimiter that splits the row `text` into the most numbers."""
    candidates = [delimiter for delimiter in _DELIMITERS if delimiter in text or delimiter == WHITESPACE]
    return max(candidates, key=lambda delimiter: count_numbers(split_cells(text, delimiter)))


def find_delimiter(text: str) -> str:
    """Return the delimiter of a line of names: the first one that occurs outside quotes and brackets."""
    text = re.sub(r'"[^"]*"|\([^()]*\)|\[[^\[\]]*\]', "_", text).strip(" ").rstrip(";,\t")
    return next((delimiter for delimiter in _DELIMITERS if delimiter in text), WHITESPACE)


def join_cells(cells: list[str], delimiter: str) -> str:
    """Return the line that `split_cells` splits into `cells`."""
    text = delimiter.join(cells)
    has_empty_word = delimiter == WHITESPACE and "" in cells
    if text.count(delimiter) == len(cells) - 1 and '"' not in text and "\n" not in text and not has_empty_word:
        return text
    return delimiter.join(_quote_cell(cell, delimiter) for cell in cells)


def _quote_cell(cell: str, delimiter: str) -> str:
    needs_quotes = any(character in cell for character in (delimiter, '"', "\n")) or (delimiter + cell == WHITESPACE)
    return '"' + cell.replace('"', '""') + '"' if needs_quotes else cell
