"""Reads CSV and TSV, as spreadsheets and scripts save them."""

import csv
import itertools
import re
import statistics
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from cpsbs_jax.data.fields import Cell, no_such_field, same_name

# With one column there is no delimiter, so a comma in a cell is text.
_NONE = "\x1f"
_MOST_TITLES = 10
_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')


class _Header(NamedTuple):
    delimiter: str
    names: list[str]
    end: int  # the lines up to here are titles and the header
    fits_next_row: bool


def read_delimited(
    text: str, name: str, is_tsv: bool, wanted: Collection[str], columns: Sequence[str] = ()
) -> list[dict]:
    """The rows below the header. The `wanted` fields show which line that is.

    `columns` stands for a header that the file lacks.
    """
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # `check_segment` sets the limit
    lines = [line + "\n" for line in re.split("\r\n?|\n", text.lstrip("\r\n"))]
    delimiters = ["\t", _NONE] if is_tsv and "\t" in text else [",", ";", "\t", _NONE]
    # Excel may name the delimiter in a line above the header.
    if stated := re.fullmatch(r'"?sep=(.)"?[,;\t]*\n', lines[0], re.IGNORECASE):
        lines, delimiters = lines[1:], [stated[1]]
    if columns:
        header: _Header | None = _given_header(lines, delimiters, name, list(columns))
    else:
        header = _header(lines, delimiters, name, wanted)
    if header is None:
        return []
    for field, count in Counter(header.names).items():
        if field and count > 1:
            raise ValueError(f"{name} has {count} columns named {field!r}")
    width, body = len(header.names), lines[header.end :]
    delimiter = header.delimiter if width > 1 else _NONE
    is_tabbed = delimiter == "\t" or (is_tsv and width == 1)
    table = (is_tabbed and _line_by_line(body, width)) or list(_records(body, delimiter, name))
    # An empty line is a row only where a row has one cell. Spreadsheets save rows once used.
    table = [cells for cells in table if width == 1 or len(cells) > 1 or "".join(cells).strip()]
    while table and not "".join(table[-1]).strip():
        table.pop()
    return [_row(cells, header.names, f"{name}, row {n},") for n, cells in enumerate(table, 1)]


def _header(
    lines: list[str], delimiters: list[str], name: str, wanted: Collection[str]
) -> _Header | None:
    """Of the lines that could be it under some delimiter, the one that fits the table best."""
    candidates = [each for delimiter in delimiters for each in _first_rows(lines, delimiter)]

    def has(header: _Header, field: str) -> bool:
        outer = field.partition(".")[0]  # a dot reaches into a cell's list
        return any(same_name(field, each) or same_name(outer, each) for each in header.names)

    holding = [each for each in candidates if all(has(each, field) for field in wanted)]
    if holding or not candidates:
        return max(holding, key=lambda h: (len(h.names), h.fits_next_row, -h.end), default=None)
    closest = max(candidates, key=lambda h: (sum(has(h, f) for f in wanted), len(h.names), -h.end))
    missing = next(field for field in wanted if not has(closest, field))
    raise ValueError(
        f"{no_such_field(name, missing, closest.names)}; with no header, give --columns"
    )


def _given_header(lines: list[str], delimiters: list[str], name: str, names: list[str]) -> _Header:
    """The delimiter that gives the most rows a cell for each name."""

    def rows_under(delimiter: str) -> list[tuple[list[str], int]]:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        return [(cells, reader.line_num) for cells in reader if "".join(cells).strip()]

    def fits_names(cells: list[str]) -> bool:
        return len(cells) >= len(names) and not "".join(cells[len(names) :]).strip()

    tables = {each: rows_under(each) for each in (delimiters if len(names) > 1 else [_NONE])}
    fits = {each: sum(fits_names(row) for row, _ in tables[each]) for each in tables}
    delimiter, *rivals = (each for each in fits if fits[each] == max(fits.values()))
    if not fits[delimiter]:
        raise ValueError(f"{name} has no row with the {len(names)} cells that --columns names")
    if rivals:
        raise ValueError(
            f"{name} has {len(names)} columns both at {delimiter!r} and at {rivals[0]!r}; "
            "name the separator in a first line, such as sep=;"
        )
    first_rows = tables[delimiter][:_MOST_TITLES]
    for cells, end in first_rows:
        if fits_names(cells) and all(map(same_name, names, cells)):
            return _Header(delimiter, names, end, True)  # it has that header after all
    _refuse_a_heading([cells for cells, _ in first_rows], name, names)
    return _Header(delimiter, names, 0, True)


def _refuse_a_heading(rows: list[list[str]], name: str, names: list[str]) -> None:
    """With no header to show where the table starts, its first row must look like the others."""
    words = [column for column in names if len(column) > 1]  # a letter may be a gold answer
    if any(same_name(word, cell) for word in words for cell in rows[0]):
        raise ValueError(f"{name} seems to have a header of its own; leave out --columns")
    first, *later = (sum(bool(cell.strip()) for cell in cells) for cells in rows)
    if later and first < statistics.median_low(later):
        raise ValueError(
            f"{name} begins with a short row, which may be a title; delete it, or put a header "
            "above the first row of the table"
        )


def _first_rows(lines: list[str], delimiter: str) -> Iterator[_Header]:
    """The first row, and each next one while those above it could be titles."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = ((cells, reader.line_num) for cells in reader if "".join(cells).strip())
    first = [*itertools.islice(rows, _MOST_TITLES), ([], 0)]
    most_above = 0
    for (cells, end), (below, _) in itertools.pairwise(first):
        names = [cell.strip() for cell in cells]
        filled = len(names) - names.count("")
        if filled > most_above or len(names) == most_above == 1:
            yield _Header(delimiter, names, end, len(below) in (0, len(cells)))
        most_above = max(most_above, filled)


def _line_by_line(lines: list[str], width: int) -> list[list[str]] | None:
    """A TSV's rows, if each line is one. Its quotes are text, unless a spreadsheet put them."""
    table = [line[:-1].split("\t") for line in lines]
    if any(len(cells) != width and "".join(cells).strip() for cells in table):
        return None
    opened = (cell for cells in table for cell in cells if cell.startswith('"'))
    # Where every quote that opens a cell also closes it, they are a spreadsheet's.
    return None if all(map(_QUOTED.fullmatch, opened)) else table


def _records(lines: list[str], delimiter: str, name: str) -> Iterator[list[str]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    row = 1
    try:
        for cells in reader:
            yield cells
            row += bool(cells)
    except csv.Error as error:
        raise ValueError(f"{name}, row {row}, has a stray or unclosed quote: {error}") from None


def _row(cells: list[str], names: list[str], where: str) -> dict[str, Cell]:
    if not "".join(cells).strip():
        cells = [""] * len(names)
    if len(cells) < len(names) or "".join(cells[len(names) :]).strip():
        raise ValueError(f"{where} has {len(cells)} cells, and the header has {len(names)}")
    # Blanks at a cell's ends are not seen, and some tokenizers count them.
    return {name: Cell(cell.strip(" \t")) for name, cell in zip(names, cells, strict=False)}
