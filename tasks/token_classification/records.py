"""Files with one sentence a row: tables with lists of words and tags, PaddleNLP's layout, and plain text."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from compression_core.data.annotations import unnested
from compression_core.data.chunks import looks_like_tag
from compression_core.data.labels import NO_LABEL, label_text
from compression_core.data.tables import Table, read_table
from compression_core.data.taken_columns import note_columns
from compression_core.data.text import read_lines
from compression_core.data.words import text_row, words_row
from compression_core.errors import InputError
from compression_core.terminal import warn

from .sentence import TAG_COLUMNS, WORD_COLUMNS, Request, Sentence
from .spans import read_spans, span_column

PADDLE_SEPARATOR = "\002"
_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_PRINTED_LIST = re.compile(rf"\[\s*(?:(?:{_STRING})[,\s]*)*\]|\[[-\d,\s]+\]")


def open_table(request: Request) -> Table:
    asked = filter(None, (request.word_column, request.tag_column))
    return unnested(read_table(request.path, (*WORD_COLUMNS, *TAG_COLUMNS, *asked)))


def paddle_table(request: Request) -> Table:
    """Return lines of `\\002`-separated words, a tab and their tags. Quotes in them are only ever text."""

    def numbered() -> Iterator[tuple[int, list[str]]]:
        lines = enumerate(read_lines(request.path), 1)
        return ((number, line.rstrip("\t").split("\t")) for number, line in lines if line.strip())

    width, (_, first) = max(len(cells) for _, cells in numbered()), next(numbered())
    has_header = any(cell.strip().lower() in WORD_COLUMNS for cell in first) and not any(
        PADDLE_SEPARATOR in cell or looks_like_tag(cell) for cell in first
    )
    names = [cell.strip() for cell in first] if has_header else []
    columns = (*names, *map(str, range(len(names) + 1, width + 1)))

    def rows() -> Iterator[tuple[int, dict[str, Any]]]:
        for number, cells in islice(numbered(), has_header, None):
            lists = (cell.split(PADDLE_SEPARATOR) for cell in cells)
            yield number, dict.fromkeys(columns) | dict(zip(columns, lists, strict=False))

    return Table(request.path, columns, rows, has_header)


def read_records(request: Request, table: Table) -> Iterator[Sentence]:
    """Yield a sentence for each row."""
    if not _has_tag_lists(request, table) and (spans := span_column(request, table)):
        yield from read_spans(request, table, spans)
        return
    tag_column = find_tag_column(request, table)
    word_column = _word_column(request, table, tag_column)
    has_tags = tag_column is not None and any(_entries(record[tag_column]) for _, record in table)
    note_columns(request.path, [word_column], [tag_column] if has_tags else [])
    if request.labels and not has_tags and len(table.columns) > 1:
        warn(
            f"{table.path}: no tags were found among {', '.join(table.columns)}, so it is read as "
            "unlabelled; --label_column names a column with one tag for each word"
        )
    for number, record in table:
        place = f"{table.path}, row {number}"
        if record[word_column] is None or isinstance(record[word_column], dict):
            raise InputError(f"{place}: {word_column!r} has no words; give a text or a list of words")
        tags = _entries(record[tag_column]) if tag_column else []
        row = _row(record[word_column], len(tags), request.unit)
        if not (request.labels and has_tags):
            yield Sentence(row)
        elif any(isinstance(tag, list | dict) for tag in tags):
            raise InputError(f"{place}: {tag_column!r} holds neither a tag for each word, nor entities with offsets")
        elif len(tags) == 1 and label_text(tags[0]) in NO_LABEL:  # for the whole row
            yield Sentence(row, [NO_LABEL[1]] * len(row["starts"]), [number] * len(row["starts"]))
        elif len(tags) != len(row["starts"]):
            raise InputError(f"{place}: {len(row['starts'])} words but {len(tags)} tags; give each word one")
        else:
            yield Sentence(row, [label_text(tag) for tag in tags], [number] * len(tags))


def _has_tag_lists(request: Request, table: Table) -> bool:
    """Tell whether a column with a usual name has a tag for each word, which some data sets give beside offsets."""
    column = None if request.tag_column else next(filter(None, map(table.find, TAG_COLUMNS)), None)
    lists = map(_listed, table.first_values(100)[column]) if column else ()
    return any(tags and not isinstance(tags[0], list | dict) for tags in lists)


def _row(cell: Any, tag_count: int, unit: str) -> dict[str, Any]:
    if (words := _listed(cell)) is not None:
        return words_row(["" if word is None else str(word) for word in words])
    if not tag_count:
        return text_row(str(cell), unit)
    # A text beside tags has been split already: at spaces or, as Chinese is, into characters.
    splits = [text_row(str(cell), unit) for unit in ("space", "character")]
    return next((row for row in splits if len(row["starts"]) == tag_count), splits[0])


def find_tag_column(request: Request, table: Table) -> str | None:
    if request.tag_column:
        return table.column(request.tag_column, "--label_column")
    if named := next(filter(None, map(table.find, TAG_COLUMNS)), None):
        return named
    found = []
    for column, cells in table.first_values(100).items():
        tags = [label_text(tag) for cell in cells for tag in _entries(cell)] or ["?"]
        fitting = sum(looks_like_tag(tag) or tag.lower() in request.known for tag in tags)
        if len(table.columns) > 1 and (fitting > len(tags) / 2 or column in table.class_names):
            found.append(column)
    if len(found) > 1 and request.labels:
        raise InputError(f"{table.path}: {' and '.join(found)} all hold tags; choose with --label_column")
    return found[0] if found else None


def _word_column(request: Request, table: Table, tag_column: str | None) -> str:
    if request.word_column:
        return table.column(request.word_column, "--text_columns")
    first = table.first_values(100)
    for named in filter(None, map(table.find, WORD_COLUMNS)):
        # Prodigy's and spaCy's `tokens` only point into the text.
        if not any(isinstance(cell, list) and cell and isinstance(cell[0], dict) for cell in first[named]):
            return named
    others = [column for column in table.columns if column != tag_column]
    if len(others) > 1:
        others = [name for name in others if not all(str(cell).isdigit() for cell in first[name])]
    if len(others) != 1:
        raise InputError(
            f"{table.path}: cannot tell which of the columns {', '.join(table.columns)} holds the words; "
            "name it with --text_columns"
        )
    return others[0]


def _listed(cell: Any) -> list[Any] | None:
    """Return the list that a cell is, or spells as JSON, Python, NumPy or PaddleNLP write one."""
    if not isinstance(cell, str):
        return cell if isinstance(cell, list) else None
    if PADDLE_SEPARATOR in cell:
        return cell.split(PADDLE_SEPARATOR)
    if not _PRINTED_LIST.fullmatch(cell.strip()):
        return None
    try:
        return list(json.loads(cell))
    except ValueError:
        pass
    try:  # item by item, because NumPy puts no commas between them
        return [ast.literal_eval(item) for item in re.findall(rf"{_STRING}|-?\d+", cell)]
    except (ValueError, SyntaxError):
        return None


def _entries(cell: Any) -> list[Any]:
    if isinstance(cell, dict):
        return [cell]
    listed = _listed(cell)
    return re.findall(r"[^\s,]+|(?<!\S),(?!\S)", label_text(cell)) if listed is None else listed
