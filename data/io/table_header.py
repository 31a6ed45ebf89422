"""Parse the header of a text table, and match its names to the columns."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from segwright.data.io.table_syntax import WHITESPACE, count_numbers, find_delimiter, is_comment, split_cells
from segwright.data.io.units import ALL_UNITS, normalize_unit

_GENERIC_NAMES = frozenset(("id", "index", "idx", "name", "frame", "t", "time", "timestamp"))
_PROSE_WORDS = re.compile(
    r"(?:column|coordinate|coord|field|position|unit)s?|points|format|header|data|cloud|the|of|in"
)
_PREFIX = re.compile(r"^(?:\ufeff|[#%/ ])*(?:[^,;\t|:\[(\"]*:\s*)?")  # as in `# Columns: x y z`
_UNIT_PATTERN = "|".join(map(re.escape, sorted(ALL_UNITS)))
_WORD_WITH_UNIT = re.compile(rf'"([^"]*)"|([^\s\[(]+(?:\s*[\[(][^\[\]()]*[\])]| in (?:{_UNIT_PATTERN})(?!\S))?)')
_BRACKETED_UNIT = re.compile(r"(.*?)[\s_]*[\[(](.*)[\])]")
_MAX_TITLE_LENGTH = 200


class ColumnTitle(NamedTuple):
    """One cell of a header, in lower case."""

    text: str = ""  # as written
    name: str = ""  # without the unit if the name is known, and otherwise equal to `text`
    unit: str = ""
    is_known: bool = False


class Header(NamedTuple):
    """A line that may name the columns."""

    titles: list[ColumnTitle]
    delimiter: str
    is_comment: bool

    @property
    def is_recognized(self) -> bool:
        """Whether it has two names that the caller knows, and is not a row of numbers."""
        known_names = {title.name for title in self.titles if title.is_known} - {"id", "index", "idx", "name"}
        return len(known_names) >= 2 and 2 * count_numbers([title.text for title in self.titles]) < len(self.titles)

    @property
    def is_all_names(self) -> bool:
        """Whether it has neither prose nor a number."""
        return not self.has_prose and count_numbers([title.text for title in self.titles]) == 0

    @property
    def has_prose(self) -> bool:
        """Whether one of its words is typical of a title or a sentence."""
        return self.delimiter == WHITESPACE and any(_PROSE_WORDS.fullmatch(title.text) for title in self.titles)


def parse_header(text: str, known_names: re.Pattern[str]) -> Header:
    """Split the line `text` into titles. `known_names` matches the caller's names, with `_` for a space."""
    names_text = _PREFIX.sub("", text.lower())
    delimiter = find_delimiter(names_text)
    if delimiter == WHITESPACE:
        cells = [quoted or bare for quoted, bare in _WORD_WITH_UNIT.findall(names_text.rstrip(";,\t"))]
    else:
        cells = split_cells(names_text, delimiter)
    while cells and not cells[-1]:
        cells.pop()
    return Header([_parse_title(cell, known_names) for cell in cells], delimiter, is_comment(text))


def _parse_title(text: str, known_names: re.Pattern[str]) -> ColumnTitle:
    """Separate the unit of `x [m]`, `x (m)`, `x_m`, `x/m` or `x in m`."""
    text = " ".join(text.split())
    if len(text) > _MAX_TITLE_LENGTH:
        return ColumnTitle(text, text)
    candidates = []
    if bracketed := _BRACKETED_UNIT.fullmatch(text):
        candidates.append((bracketed[1], normalize_unit(bracketed[2])))
    for separator in re.finditer(r"[ _/]+", text):
        unit = normalize_unit(text[separator.end() :])
        if unit in ALL_UNITS:
            candidates.append((text[: separator.start()], unit))
    for name, unit in (*candidates, (text, "")):
        if name in _GENERIC_NAMES or known_names.fullmatch(name.replace(" ", "_")):
            return ColumnTitle(text, name, unit, is_known=True)
    return ColumnTitle(text, text)


def parse_unit_row(cells: Sequence[str]) -> list[str] | None:
    """Return the units in a second header line such as `m,m,m,`, or None if `cells` are something else."""
    units = [normalize_unit(cell) for cell in cells]
    has_unit = bool(ALL_UNITS.intersection(units)) or set(units) - {""} == {"-"}
    if not has_unit or count_numbers(units) > units.count("1"):
        return None
    return ["" if unit == "-" else unit for unit in units]


def align_words(titles: list[ColumnTitle], column_count: int) -> list[ColumnTitle] | None:
    """Match a header that has more words than there are columns.

    Known names at its start belong to the first columns, and those at its end to the last ones. So the columns of
    `x y z return number label` are certain without knowing which words form one name.

    Returns:
        One title for each column, or None if a known name could belong to several columns.
    """
    known_indices = [index for index, title in enumerate(titles) if title.is_known]
    if len(known_indices) == column_count == known_indices[-1] - known_indices[0] + 1:
        return [titles[index] for index in known_indices]
    first_titles = list(takewhile(lambda title: title.is_known, titles))
    last_titles = list(takewhile(lambda title: title.is_known, reversed(titles)))[::-1]
    unnamed_count = column_count - len(known_indices)
    if len(first_titles) + len(last_titles) != len(known_indices) or unnamed_count < 0:
        return None
    # `scan of site x y z` does not say that the unnamed columns come first.
    if unnamed_count > 0 and not first_titles:
        return None
    return [*first_titles, *[ColumnTitle()] * unnamed_count, *last_titles]


def remove_leading_prose(titles: list[ColumnTitle]) -> list[ColumnTitle]:
    """Return `titles` without the start of a line such as `point coordinates x y z`."""
    leading_titles = takewhile(lambda title: not title.is_known, titles)
    prose_indices = [index for index, title in enumerate(leading_titles) if _PROSE_WORDS.fullmatch(title.text)]
    return titles[prose_indices[-1] + 1 :] if prose_indices else titles
