"""CSV, TSV and plain text: which separator, which quoting, and where the rows start."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, tee
from pathlib import Path

from compression_core.data.headers import COMMON_NAMES, MAX_TITLE_ROWS, column_key, is_numeric, named_header, stands_out
from compression_core.data.text import MAX_ROW_CHARACTERS, read_lines
from compression_core.errors import InputError
from compression_core.terminal import warn

MAX_COLUMNS = 5000

_SEPARATORS = {"\t": "tab", ";": "semicolon", "|": "bar", ",": "comma"}  # the rarest in prose first
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_SAMPLE_LINES, _SAMPLE_CHARACTERS = 300, 2 * MAX_ROW_CHARACTERS
_MAX_LINES_A_ROW = 2000
_FENCE = re.compile(r"```\w*\s*")


@dataclass(frozen=True)
class Record:
    """One row as it was split."""

    number: int
    cells: list[str]
    broken: bool = False  # its quotes are not CSV's, so they were left as they are

    def fits(self, width: int) -> bool:
        return len(self.cells) == width or (len(self.cells) > width and not "".join(self.cells[width:]).strip())


@dataclass(frozen=True)
class Layout:
    """How a file is split into rows and columns."""

    path: Path
    separator: str | None  # None for a single column
    quoted: bool  # whether quotes are CSV's, or part of the text
    start: int  # the first line that may hold a row of data
    columns: tuple[str, ...]
    header: list[str] | None = None

    def rows(self) -> Iterator[tuple[int, dict[str, str]]]:
        """Yield every row that is not blank, and raise at one with too few or too many fields."""
        for record in _records(_lines(self.path, self.start), self.separator, self.quoted):
            if self.separator is not None and record.cells == self.header:
                raise InputError(f"{self.path}, row {record.number}: the header again; remove this row")
            if not record.fits(len(self.columns)):
                name = _SEPARATORS.get(self.separator or "", "separator")
                hint = "" if self.header else ". If the file is plain text, one example a line, end its name with .txt"
                raise InputError(
                    f"{self.path}, row {record.number}: {len(record.cells)} {name}-separated field(s) in place of "
                    f"{len(self.columns)}, starting {record.cells[0][:40]!r}; put a text that holds a {name} or a "
                    f"line break in double quotes, and give every field{hint}"
                )
            yield record.number, dict(zip(self.columns, record.cells, strict=False))


def find_layout(path: Path, names: Collection[str] = ()) -> Layout:
    """Return the layout of a text file. `names` are column names that the caller expects."""
    known = COMMON_NAMES | {column_key(name) for name in names if not name.isdecimal()}
    sample = _sample(path)
    separators, quotings = ([","], [True]) if _is_sheet(path) else (list(_SEPARATORS), [True, False])
    if sample and (declared := re.fullmatch(r'"?sep=(.)"?', sample[0][1])):  # Excel's hint
        separators, sample = [declared[1]], sample[1:]
    if not sample:
        raise InputError(f"{path} has no rows; name a file with examples in it")
    # The second reading is for quotes that open a text and close, by chance, many rows later.
    readings = ((mark, list(_records(sample, mark, quoted))) for mark in separators for quoted in quotings)
    separator, records = max(readings, key=lambda reading: _fit(reading[1], known))
    if _is_table(path, separator, records, known):
        return _several_columns(path, separator, records, known)
    return _single_column(path, sample, known)


def _several_columns(path: Path, separator: str, records: Sequence[Record], known: Collection[str]) -> Layout:
    rows = [record.cells for record in records]
    named = named_header(rows, known)
    first = _first_row(records) if named is None else named
    width = _usual_width(records[first:])[0] if named is None else len(rows[first])
    if width > MAX_COLUMNS:
        raise InputError(f"{path} has over {MAX_COLUMNS:,} columns; save one example a row")
    has_header = named is not None or stands_out(rows[first], rows[first + 1 :])
    if first:
        count = f"{first} rows" if first > 1 else "a row"
        warn(f"{path}: passed over {count} above the table, starting {rows[0][0][:40]!r}")
    if has_header and named is None:
        warn(f"{path}, row {records[first].number}: taken for column names: {', '.join(rows[first])}")
    while width > 1 and not any("".join(cells[width - 1 : width]).strip() for cells in rows[first:]):
        width -= 1  # a separator at the end of every row
    header = rows[first] if has_header else None
    start = records[first].number + has_header
    columns = _column_names(header or [""] * width, width)
    return Layout(path, separator, _is_quoted(path, start, separator, width), start, columns, header)


def _sample(path: Path) -> list[tuple[int, str]]:
    sample, room = [], _SAMPLE_CHARACTERS
    for entry in islice(_lines(path, 1), _SAMPLE_LINES):
        sample.append(entry)
        if (room := room - len(entry[1])) < 0:
            break
    return sample


def _first_row(records: Sequence[Record]) -> int:
    """Return where a table without familiar column names starts, below any title."""
    width = _usual_width(records)[0]
    for index, record in enumerate(records[:MAX_TITLE_ROWS]):
        filled = sum(bool(cell.strip()) for cell in record.cells)
        if len(record.cells) == width and filled > 1:
            # What is above is a title only if a blank line or a header sets it off. Otherwise it is bad rows.
            set_off = index > 0 and record.number > records[index - 1].number + 1
            below = [other.cells for other in records[index + 1 :]]
            return index if set_off or stands_out(record.cells, below) else 0
    return 0


def _lines(path: Path, start: int) -> Iterator[tuple[int, str]]:
    """Yield the numbered lines from `start`, less a Markdown code fence around the whole file."""
    fenced = False
    for number, line in enumerate(_sheet_rows(path) if _is_sheet(path) else read_lines(path), 1):
        if (fenced or number == 1) and _FENCE.fullmatch(line):
            fenced = True
        elif number >= start:
            yield number, line


def _is_sheet(path: Path) -> bool:
    return getattr(path, "is_sheet", False)


def _sheet_rows(path: Path) -> Iterator[str]:
    """Yield each row whole, with any line breaks in its cells, so that rows have the workbook's numbers."""
    lines, quotes = [], 0
    for line in read_lines(path):
        lines.append(line)
        if not (quotes := quotes + line.count('"')) % 2:
            yield "\n".join(lines)
            lines = []


def _records(numbered: Iterable[tuple[int, str]], separator: str | None, quoted: bool) -> Iterator[Record]:
    """Yield the rows that are not blank, each with at most enough cells to show that it has too many."""
    (lines,) = tee(numbered, 1)  # so that a copy can look ahead for a closing quote
    for number, line in lines:
        cells, broken = line.split(separator, MAX_COLUMNS) if separator else [line], False
        if quoted and '"' in line:
            try:
                cells, line_count = _csv_row(line, tee(lines)[1], separator)
                for _ in range(line_count - 1):
                    next(lines)
            except csv.Error:
                broken = True
        if "".join(cells).strip():
            yield Record(number, cells[: MAX_COLUMNS + 1], broken)


def _csv_row(first: str, following: Iterator[tuple[int, str]], separator: str | None) -> tuple[list[str], int]:
    """Return the cells of the CSV row that starts with a line, and how many lines it takes."""
    lines = chain([f"{first}\n"], (f"{line}\n" for _, line in islice(following, _MAX_LINES_A_ROW)))
    reader = csv.reader(lines, delimiter=separator or "\x1f", skipinitialspace=True, strict=True)
    limit = csv.field_size_limit(MAX_ROW_CHARACTERS)
    try:
        return next(reader), reader.line_num
    finally:
        csv.field_size_limit(limit)


def _usual_width(records: Sequence[Record]) -> tuple[int, int]:
    """Return the commonest number of fields above one, and how many rows have it."""
    widths = Counter(len(record.cells) for record in records if len(record.cells) > 1)
    return widths.most_common(1)[0] if widths else (1, 0)


def _fit(records: Sequence[Record], known: Collection[str]) -> tuple[bool, float]:
    """Rank a reading: one that shows a header wins, and then the one with the most even rows."""
    header = named_header([record.cells for record in records], known)
    return header is not None, _usual_width(records)[1] / max(1, len(records))


def _is_table(path: Path, separator: str, records: Sequence[Record], known: Collection[str]) -> bool:
    """Tell a table from sentences that happen to hold its separator."""
    has_header, evenness = _fit(records, known)
    rows = [record.cells for record in records if len(record.cells) > 1]
    if has_header and (evenness > 0.5 or path.suffix.lower() in _TABLE_SUFFIXES):
        return True
    if len(rows) <= len(records) / 2 or (len(records[0].cells) == 1 and column_key(records[0].cells[0]) in known):
        return False
    if separator == "\t" or _is_sheet(path):
        return True
    if path.suffix.lower() in _TABLE_SUFFIXES:
        return len(rows) >= 0.9 * len(records) or evenness > 0.6
    # Under another name, it takes a first or last column of numbers or of a few repeated values.
    edges = [[cells[place].strip() for cells in rows] for place in (0, -1)]
    return (
        evenness >= 0.9
        and len(rows) > 2
        and any(all(map(is_numeric, edge)) or 1 < len(set(edge)) <= len(edge) / 3 for edge in edges)
    )


def _single_column(path: Path, sample: Sequence[tuple[int, str]], known: Collection[str]) -> Layout:
    (number, first), *rest = [(number, line) for number, line in sample if line.strip()] or sample
    name = first.strip().strip('"')
    is_table = path.suffix.lower() in _TABLE_SUFFIXES
    quoted = is_table and _is_quoted(path, number, None, 1)
    if not (is_table and column_key(name) in known):
        # In plain text, a first line such as "question" or "Wonderful" is an example like any other.
        lone_word = name.isascii() and name.isidentifier() and rest and all(" " in line for _, line in rest[:20])
        if name.lower() not in ("text", "sentence") and not (is_table and lone_word):
            return Layout(path, None, quoted, number, ("text",))
        warn(f"{path}, row {number}: taken for a column name: {name}")
    return Layout(path, None, quoted, number + 1, (name,), [name])


def _is_quoted(path: Path, start: int, separator: str | None, width: int) -> bool:
    """Tell whether quotes are CSV's, by which reading of the whole file has fewer faults."""
    if not any('"' in line for _, line in _lines(path, start)):
        return False

    def count(quoted: bool) -> tuple[int, int]:
        faults = rows = 0
        for record in _records(_lines(path, start), separator, quoted):
            faults += record.broken or not record.fits(width)
            rows += 1
        return faults, rows

    (faults, rows), (bare_faults, bare_rows) = count(True), count(False)
    if faults != bare_faults or rows == bare_rows or separator is None:
        return faults <= bare_faults
    # Quotes span lines that would also pass as rows. Files with tabs seldom quote; the others usually do.
    if separator != "\t":
        warn(f"{path}: quotes join {bare_rows:,} lines into {rows:,} rows; if they are text, double them")
    return separator != "\t"


def _column_names(header: Sequence[str], width: int) -> tuple[str, ...]:
    """Return distinct names. A column without one goes by its number, and a repeat gains an underscore."""
    names = [cell.strip() or str(place) for place, cell in enumerate(header[:width], 1)]
    return tuple(name + "_" * names[:place].count(name) for place, name in enumerate(names))
