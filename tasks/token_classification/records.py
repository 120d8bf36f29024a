"""Files with a sentence a row: lists of words and tags, texts with entities as offsets, and plain text."""

import ast
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from compression_core.data.annotations import decision, unnested
from compression_core.data.chunks import looks_like_tag
from compression_core.data.labels import NO_LABEL, label_text
from compression_core.data.tables import NumberedRows, Table, read_table
from compression_core.data.taken_columns import note_columns
from compression_core.data.text import read_lines
from compression_core.data.words import text_row, words_row
from compression_core.errors import InputError
from compression_core.terminal import say, warn

from .spans import OFF_EDGE, parse_span, read_spans, tag_words

WORD_COLUMNS = ("tokens", "words", "token", "word", "form", "chars", "text", "sentence", "text_a")
TAG_COLUMNS = ("ner_tags", "ner", "tags", "tag", "labels", "label", "ner_tag", "ner_labels", "bio", "slots")
TEXT_COLUMNS = ("text", "data", "content", "sentence", "raw", "document")  # beside offsets
PADDLE_SEPARATOR = "\002"
UNTAGGED = "-100"

_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_FLAT_LIST = re.compile(rf"\[\s*(?:(?:{_STRING})[,\s]*)*\]|\[[-\d,\s]+\]")
_NESTED_LIST = re.compile(r"\[\s*(\{\s*[\"']|[\[(]\s*\d).*", re.DOTALL)

Sentences = Iterator[tuple[dict[str, Any], Sequence[int]]]
"""Each sentence's row, with any `tags` as the file writes them, and the number of the file's row for each tag."""


@dataclass(frozen=True)
class DataFile:
    """A file, and what the options and the model say about how to read it."""

    path: Path
    word_column: str | None
    tag_column: str | None
    reads_tags: bool
    model_tags: Collection[str]  # in lower case
    word_unit: str  # how raw text is split

    def table(self) -> Table:
        asked = filter(None, (self.word_column, self.tag_column))
        return unnested(read_table(self.path, (*WORD_COLUMNS, *TAG_COLUMNS, *asked)))


def paddle_table(path: Path) -> Table:
    """Return PaddleNLP's lines of words, a tab and their tags. Quotes in them are only ever text."""

    def lines() -> Iterator[tuple[int, list[str]]]:
        return ((n, line.rstrip("\t").split("\t")) for n, line in enumerate(read_lines(path), 1) if line.strip())

    first, width = [cell.strip() for cell in next(lines())[1]], max(len(cells) for _, cells in lines())
    is_data = any(PADDLE_SEPARATOR in cell or looks_like_tag(cell) for cell in first)
    header = first if not is_data and any(cell.lower() in WORD_COLUMNS for cell in first) else []
    columns = (*header, *map(str, range(len(header) + 1, width + 1)))

    def rows() -> NumberedRows:
        for number, cells in islice(lines(), bool(header), None):
            lists = (cell.split(PADDLE_SEPARATOR) for cell in cells)
            yield number, dict.fromkeys(columns) | dict(zip(columns, lists, strict=False))

    return Table(path, columns, rows, bool(header))


def read_records(file: DataFile, table: Table) -> Sentences:
    """Return a sentence for each row of a table."""
    column = _span_column(file, table)
    return _from_spans(file, table, column) if column else _from_tags(file, table, find_tag_column(file, table))


def find_tag_column(file: DataFile, table: Table) -> str | None:
    """Return the column with a tag for each word, going by the option, then by names, then by contents."""
    if file.tag_column:
        return table.column(file.tag_column, "--label_column")
    if named := next(filter(None, map(table.find, TAG_COLUMNS)), None):
        return named
    found = []
    for column, cells in table.first_values(100).items():
        tags = [label_text(tag) for cell in cells for tag in _entries(cell)]
        fitting = sum(looks_like_tag(tag) or tag.lower() in file.model_tags for tag in tags)
        if len(table.columns) > 1 and (fitting > len(tags) / 2 or column in table.class_names):
            found.append(column)
    return _only_column(file, found)


def _span_column(file: DataFile, table: Table) -> str | None:
    """Return the column of entities as offsets, unless a column with a usual name has a tag for each word too."""
    named = None if file.tag_column else next(filter(None, map(table.find, TAG_COLUMNS)), None)
    lists = map(_parsed, table.first_values(100)[named]) if named else ()
    if any(isinstance(tags, list) and tags and not isinstance(tags[0], list | tuple | dict) for tags in lists):
        return None
    columns = [table.column(file.tag_column, "--label_column")] if file.tag_column else table.columns
    found = ([name for name in columns if any(map(parse_span, _entries(row[name])[:1]))] for _, row in table)
    return _only_column(file, next(filter(None, found), []))


def _only_column(file: DataFile, found: Sequence[str]) -> str | None:
    if len(found) > 1 and file.reads_tags:
        raise InputError(f"{file.path}: {' and '.join(found)} all hold tags or entities; choose with --label_column")
    return next(iter(found), None)


def _word_column(file: DataFile, table: Table, names: Sequence[str], usable: Sequence[str]) -> str:
    """Return the column that the option names, or else the `usable` one with one of the `names`, or the only one."""
    if file.word_column:
        return table.column(file.word_column, "--text_columns")
    if named := [column for column in filter(None, map(table.find, names)) if column in usable]:
        return named[0]
    if len(usable) > 1:
        usable = [name for name in usable if not all(str(cell).isdigit() for cell in table.first_values(100)[name])]
    if len(usable) != 1:
        raise InputError(
            f"{file.path}: cannot tell which of the columns {', '.join(table.columns)} holds the text; "
            "name it with --text_columns"
        )
    return usable[0]


def _from_tags(file: DataFile, table: Table, tag_column: str | None) -> Sentences:
    # Prodigy's and spaCy's `tokens` are objects, which only point into the text.
    objects = {name for _, row in islice(table, 100) for name in row if dict in map(type, _entries(row[name]))}
    usable = [name for name in table.columns if name != tag_column and name not in objects]
    word_column = _word_column(file, table, WORD_COLUMNS, usable)
    has_tags = tag_column is not None and any(_entries(record[tag_column]) for _, record in table)
    note_columns(file.path, [word_column], [tag_column] if has_tags else [])
    if file.reads_tags and not has_tags and len(table.columns) > 1:
        warn(
            f"{file.path}: no tags were found among {', '.join(table.columns)}, so it is read as "
            "unlabelled; --label_column names a column with one tag for each word"
        )
    for number, record in table:
        place, words = f"{file.path}, row {number}", _parsed(record[word_column])
        tags = _entries(record[tag_column]) if tag_column else []
        if words is None or isinstance(words, dict):
            raise InputError(f"{place}: {word_column!r} has no words; give a text or a list of words")
        if isinstance(words, list):
            row = words_row(["" if word is None else str(word) for word in words])
        else:  # a text beside tags has been split already: at spaces or, as Chinese is, into characters
            splits = [text_row(str(words), unit) for unit in (("space", "character") if tags else [file.word_unit])]
            row = next((split for split in splits if len(split["starts"]) == len(tags)), splits[0])
        if file.reads_tags and has_tags:
            if any(isinstance(tag, list | tuple | dict) for tag in tags):
                raise InputError(f"{place}: {tag_column!r} holds neither a tag for each word, nor entities' offsets")
            if len(tags) == 1 and label_text(tags[0]) in NO_LABEL:  # for the whole row
                tags = [UNTAGGED] * len(row["starts"])
            if len(tags) != len(row["starts"]):
                raise InputError(f"{place}: {len(row['starts'])} words but {len(tags)} tags; give each word one")
            row["tags"] = list(map(label_text, tags))
        yield row, [number] * len(tags)


def _from_spans(file: DataFile, table: Table, column: str) -> Sentences:
    first = table.first_values(100)
    usable = [name for name in table.columns if name not in (column, "answer") and str in map(type, first[name])]
    text_column = _word_column(file, table, TEXT_COLUMNS, usable)
    note_columns(file.path, [text_column], [column])
    count, faulty_rows = 0, defaultdict(list)
    for number, record in table:
        place, text = f"{file.path}, row {number}", record[text_column]
        if not isinstance(text, str):
            raise InputError(f"{place}: {text_column!r} is not a text; give the one that the offsets count in")
        row = text_row(text, file.word_unit)
        if file.reads_tags and decision(record) != "accept":
            row["tags"] = [UNTAGGED] * len(row["starts"])
        elif file.reads_tags:
            spans = read_spans(_entries(record[column]), text, place)
            count += len(spans)
            row, faults = tag_words(row, spans)
            for fault in faults:
                faulty_rows[fault].append(number)
        yield row, [number] * len(row["starts"])
    for fault, rows in faulty_rows.items():
        warn(f"{file.path}: {len(rows):,} of {count:,} entities {fault}; the first is in row {rows[0]}")
    if count and OFF_EDGE not in faulty_rows:
        say(f"{file.path}: {count:,} entities, of which 0 do not fall on token edges.")


def _parsed(cell: Any) -> Any:
    """Return the list that a text spells as JSON, Python, NumPy or PaddleNLP write one, and any other cell as it is."""
    if not isinstance(cell, str):
        return cell
    if PADDLE_SEPARATOR in cell:
        return cell.split(PADDLE_SEPARATOR)
    if (is_flat := _FLAT_LIST.fullmatch(cell.strip())) or _NESTED_LIST.match(cell.strip()):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if is_flat:  # item by item, because NumPy puts no commas between them
                return [ast.literal_eval(item) for item in re.findall(rf"{_STRING}|-?\d+", cell)]
            return ast.literal_eval(cell.strip())
    return cell


def _entries(cell: Any) -> list[Any]:
    """Return the tags or the entities in a cell."""
    cell = _parsed(cell.get("entities", cell) if isinstance(cell, dict) else cell)
    if isinstance(cell, list | dict):
        return cell if isinstance(cell, list) else [cell]
    return re.findall(r"[^\s,]+|(?<!\S),(?!\S)", label_text(cell))
