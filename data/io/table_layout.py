"""Infer a text table's layout from its first lines: the header, the first row, the delimiter and the column types."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Literal, NamedTuple

from segwright.data.io import table_syntax as syntax
from segwright.data.io.table_header import (
    ColumnTitle,
    Header,
    align_words,
    parse_header,
    parse_unit_row,
    remove_leading_prose,
)
from segwright.data.io.table_syntax import WHITESPACE, Line

MIN_NUMBERS_PER_ROW = 3
_MAX_COLUMN_COUNT = 2048
_MAX_PREAMBLE_LINES = 1000
_MAX_TITLE_LINES = 12
_SAMPLE_ROW_COUNT = 32
_RULE = re.compile(r"(?=.*[-=]{3})[-=+:|\s]+")  # below the header of a Markdown or plain-text table

type Content = Literal["numbers", "text", "mixed", "empty"]


class Column(NamedTuple):
    cell_index: int
    title: ColumnTitle
    content: Content  # of the first rows


class TableLayout(NamedTuple):
    columns: list[Column]
    delimiter: str
    sample_rows: list[list[str]]  # the cells of the first rows; empty if the table has no row
    first_row_number: int  # a line number
    header_line: Line | None = None  # the line that the titles are from
    # Whether the header has exactly one title for each column. Otherwise, names from the user's settings replace it.
    is_header_exact: bool = False
    unmatched_header: Header | None = None  # a line with known names that does not fit the columns
    unmatched_line_number: int = 0
    has_comments: bool = True  # False if the rows start with ids such as #1


def infer_layout(block: Line, known_names: re.Pattern[str]) -> TableLayout:
    """Return the layout of the table that starts with `block`. Raise ValueError if it has text but no table."""
    line_iterator = (line for line in syntax.iterate_lines(block) if not syntax.is_blank(line.text))
    lines = list(islice(line_iterator, _MAX_PREAMBLE_LINES))
    row_index = _find_first_row(lines, known_names)
    headers = [parse_header(line.text, known_names) for line in lines[:row_index]]
    header_index = _select_header(headers)
    has_plain_header = header_index is not None and not headers[header_index].is_comment

    # Below a header, a damaged row is an error. Without one, it is distinguished from a title by its numbers.
    units: list[str] = []
    if header_index is not None and has_plain_header:
        delimiter = headers[header_index].delimiter
        start_index, units = _skip_header_lines(lines, header_index + 1, row_index, delimiter)
    else:
        delimiter = WHITESPACE
        start_index = _include_damaged_rows(lines, row_index)
    row_lines = [line for line in lines[start_index:] if not syntax.is_comment(line.text)]
    has_comments = not (has_plain_header and not row_lines and _have_hash_ids(lines[start_index:]))
    if not has_comments:
        row_lines = lines[start_index:]
    if not row_lines:
        return _create_empty_layout(block, lines, headers, header_index)

    if row_index < len(lines):
        delimiter = syntax.detect_delimiter(syntax.split_comment(lines[row_index].text)[0])
    texts = [syntax.split_comment(line.text)[0] for line in row_lines[:_SAMPLE_ROW_COUNT]]
    if delimiter == "\t" and _is_aligned_with_tabs(texts, None if header_index is None else headers[header_index]):
        delimiter = WHITESPACE
    if delimiter == WHITESPACE:
        headers = [header._replace(titles=[title for title in header.titles if title.text]) for header in headers]
    rows = [syntax.split_cells(text, delimiter) for text in texts]
    layout = TableLayout([], delimiter, rows, row_lines[0].number, has_comments=has_comments)
    if header_index is None and _is_numbered_header(rows, delimiter):
        layout = layout._replace(sample_rows=rows[1:], first_row_number=row_lines[1].number)
        columns = _create_columns(layout.sample_rows, [ColumnTitle()] * len(rows[0]))
        return layout._replace(columns=columns if rows[0][0] else columns[1:])
    if not has_plain_header and start_index > 0:
        # An unknown header is the line before the rows, if it has a name for each column.
        previous = headers[start_index - 1]
        if previous.is_all_names and not previous.is_comment and len(previous.titles) == _count_columns(rows):
            header_index = start_index - 1
    if header_index is None:
        return layout._replace(columns=_create_columns(rows, [ColumnTitle()] * _count_columns(rows)))
    return _apply_header(layout, lines[header_index], _apply_units(headers[header_index], units))


def _split_row(text: str) -> list[str]:
    text = syntax.split_comment(text)[0]
    return syntax.split_cells(text, syntax.detect_delimiter(text))


def _find_first_row(lines: list[Line], known_names: re.Pattern[str]) -> int:
    """Return the index of the first row of numbers, or len(lines)."""
    indices = [index for index, line in enumerate(lines) if not syntax.is_comment(line.text)]
    has_header = False
    for position, index in enumerate(indices):
        if parse_header(lines[index].text, known_names).is_recognized:
            has_header = True
            continue
        cells = _split_row(lines[index].text)
        if syntax.count_numbers(cells) >= MIN_NUMBERS_PER_ROW:
            later_lines = [lines[later] for later in indices[position + 1 : position + _MAX_TITLE_LINES]]
            if has_header or not _is_title(cells, later_lines, known_names):
                return index
    return len(lines)


def _is_title(cells: list[str], later_lines: list[Line], known_names: re.Pattern[str]) -> bool:
    """Return whether `cells` with several numbers, such as `origin 1 2 3`, precede the table and are not its row."""
    starts_with_text = bool(cells[0]) and not syntax.is_number(cells[0])
    for line in later_lines:
        later_cells = _split_row(line.text)
        if syntax.count_numbers(later_cells) >= MIN_NUMBERS_PER_ROW:
            if not starts_with_text or syntax.is_number(later_cells[0]):
                return starts_with_text and len(cells) != len(later_cells)
        elif (header := parse_header(line.text, known_names)).is_recognized:
            return starts_with_text or syntax.count_numbers(cells) < len(header.titles)
    return False


def _select_header(headers: list[Header]) -> int | None:
    """Return the index of the recognized line that most likely names the columns."""
    indices = [index for index, header in enumerate(headers) if header.is_recognized]

    def rank_header(index: int) -> tuple[bool, bool, int, int]:
        header = headers[index]
        return not header.has_prose, not header.is_comment, sum(title.is_known for title in header.titles), index

    return max(indices, key=rank_header, default=None)


def _skip_header_lines(lines: list[Line], index: int, row_index: int, delimiter: str) -> tuple[int, list[str]]:
    """Return the index of the first line from `index` that is not a rule or a row of units, and those units."""
    units: list[str] = []
    while index < row_index:
        text = lines[index].text
        unit_row = None if syntax.is_comment(text) else parse_unit_row(syntax.split_cells(text, delimiter))
        is_title = not any(map(str.isdigit, text)) and len(syntax.split_cells(text, delimiter)) == 1
        is_row_count = text.strip().isdigit()
        if not (unit_row or _RULE.fullmatch(text) or ((is_title or is_row_count) and row_index < len(lines))):
            break
        units = unit_row or units
        index += 1
    return index, units


def _include_damaged_rows(lines: list[Line], row_index: int) -> int:
    """Return the index of the first line before `row_index` that resembles a row, or else `row_index`."""
    if row_index == len(lines):
        return row_index
    delimiter = syntax.detect_delimiter(lines[row_index].text)
    cell_count = len(syntax.split_cells(lines[row_index].text, delimiter))
    for index, line in enumerate(lines[:row_index]):
        cells = syntax.split_cells(line.text, delimiter)
        filled_cells = [cell for cell in cells if cell]
        number_count = syntax.count_numbers(cells)
        has_row_shape = len(cells) == cell_count and number_count >= 2 and 2 * number_count >= len(filled_cells)
        # A line of one or two integers is a point count or a sensor size.
        is_truncated = 1 < number_count == len(filled_cells) and not all(map(str.isdigit, filled_cells))
        is_metadata = number_count == 2 and cells[0][:1].isalpha() and delimiter == WHITESPACE
        if (has_row_shape or is_truncated) and not (is_metadata or syntax.is_comment(line.text)):
            return index
    return row_index


def _have_hash_ids(lines: list[Line]) -> bool:
    return (
        bool(lines)
        and all(re.match(r"#\w+[,;|\s]", line.text) for line in lines)
        and len(_split_row(lines[0].text)) > 3
    )


def _create_empty_layout(
    block: Line, lines: list[Line], headers: list[Header], header_index: int | None
) -> TableLayout:
    has_plain_header = header_index is not None and not headers[header_index].is_comment
    has_text = any(not (syntax.is_comment(line.text) or line.text.strip() == "0") for line in lines)
    if (has_text and not has_plain_header) or len(lines) == _MAX_PREAMBLE_LINES or len(block.text) >= syntax.BLOCK_SIZE:
        syntax.check_encoding(block.text, "it")
        raise ValueError(f"no line near its start is a row with {MIN_NUMBERS_PER_ROW} or more numbers")
    end_line_number = block.text.count("\n") + 2
    return TableLayout([], WHITESPACE, [], end_line_number)


def _is_aligned_with_tabs(texts: list[str], header: Header | None) -> bool:
    """Return whether repeated tabs are padding and not empty cells."""
    word_counts = {len(text.split()) for text in texts}
    if header is not None:
        if not header.titles[0].text:  # an unnamed index would make up for an empty cell
            return False
        word_counts.add(sum(bool(title.text) for title in header.titles))
    return len(word_counts) == 1 and any("\t\t" in text.strip() for text in texts)


def _is_numbered_header(rows: list[list[str]], delimiter: str) -> bool:
    """Return whether the first row is the header `0,1,2` that pandas writes for unnamed columns."""
    has_index = not rows[0][0]
    names = rows[0][1:] if has_index else rows[0]
    if len(rows) < 2 or delimiter == WHITESPACE or names != [str(index) for index in range(len(names))]:
        return False
    return bool(rows[1][0]) if has_index else any("." in cell for cell in rows[1])


def _iterate_filled_lengths(rows: list[list[str]]) -> Iterator[int]:
    for cells in rows:
        yield max((length for length, cell in enumerate(cells, 1) if cell), default=0)


def _count_columns(rows: list[list[str]]) -> int:
    """Return the most frequent number of cells, without columns at the end that are empty in every row."""
    lengths = [len(cells) for cells in rows]
    return min(max(lengths, key=lengths.count), max(_iterate_filled_lengths(rows)))


def _create_columns(rows: list[list[str]], titles: list[ColumnTitle]) -> list[Column]:
    """Return a column for each title, except for those at the start that have neither a name nor a value."""
    if len(titles) > _MAX_COLUMN_COUNT:
        raise ValueError(
            f"it has {len(titles):,} columns, and the limit is {_MAX_COLUMN_COUNT:,}. Transpose it if each column is "
            "one point or event"
        )
    columns: list[Column] = []
    for index, title in enumerate(titles):
        cells = [row[index] for row in rows if index < len(row) and row[index].lower() not in syntax.MISSING_VALUES]
        number_count = syntax.count_numbers(cells)
        content: Content = "mixed"
        if not cells:
            content = "empty"
        elif number_count == len(cells):
            content = "numbers"
        elif number_count == 0:
            content = "text"
        if columns or cells or title.text:
            columns.append(Column(index, title, content))
    return columns


def _apply_units(header: Header, units: list[str]) -> Header:
    if not units:
        return header
    if header.delimiter == WHITESPACE and len(units) != len(header.titles):
        raise ValueError(f"its header has {len(header.titles)} names, and the line below it has {len(units)} units")
    padded_units = [*units, *[""] * len(header.titles)]
    pairs = zip(header.titles, padded_units, strict=False)
    return header._replace(titles=[title._replace(unit=title.unit or unit) for title, unit in pairs])


def _apply_header(layout: TableLayout, line: Line, header: Header) -> TableLayout:
    """Return `layout` with its columns. They are unnamed if it is uncertain which name belongs to which."""
    rows = layout.sample_rows
    column_count = _count_columns(rows)
    titles = header.titles
    is_words = header.delimiter == WHITESPACE
    if is_words:
        titles = remove_leading_prose(titles)
    first_cells = [cells[0] for cells in rows]
    if len(titles) == column_count - 1 and _is_index(first_cells):
        # pandas and R leave the index unnamed. A leading # is either its name or a comment sign.
        titles = [ColumnTitle("index", "index", is_known=True), *titles]
        if not line.text.startswith((" ", '"')):
            return _reject_header(layout, line, header._replace(titles=titles))

    matched_titles: list[ColumnTitle] | None = None
    is_delimited = not is_words and header.delimiter == layout.delimiter
    if len(titles) == column_count:
        # `# lidar x y z` above four columns of coordinates and labels is a comment.
        starts_with_unknown_word = header.is_comment and is_words and not titles[0].is_known
        has_fractions = any(syntax.is_number(cell) and not cell.isdigit() for cell in first_cells)
        matched_titles = None if starts_with_unknown_word and has_fractions else titles
    elif len(titles) > column_count and is_delimited and not header.is_comment:
        matched_titles = titles  # the last columns are empty; each row's length is checked when it is read
    elif len(titles) > column_count and header.is_recognized:
        matched_titles = align_words(titles, column_count)
    elif not header.is_comment and all(_has_extra_text(cells, len(titles)) for cells in rows):
        matched_titles = titles
    if matched_titles is None:
        return _reject_header(layout, line, header._replace(titles=titles))
    columns = _create_columns(rows, matched_titles)
    is_exact = matched_titles is titles and not header.has_prose
    return layout._replace(columns=columns, header_line=line, is_header_exact=is_exact)


def _reject_header(layout: TableLayout, line: Line, header: Header) -> TableLayout:
    columns = _create_columns(layout.sample_rows, [ColumnTitle()] * _count_columns(layout.sample_rows))
    return layout._replace(columns=columns, unmatched_header=header, unmatched_line_number=line.number)


def _has_extra_text(cells: list[str], title_count: int) -> bool:
    """Return whether the cells beyond the header, if any, continue a note in the last column."""
    return len(cells) <= title_count or not (syntax.is_number(cells[title_count - 1]) or not cells[title_count - 1])


def _is_index(cells: list[str]) -> bool:
    return any(cells == [str(start + offset) for offset in range(len(cells))] for start in (0, 1))
