"""CoNLL-U, the format of the Universal Dependencies treebanks."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import groupby, islice

from compression_core.data.chunks import looks_like_tag
from compression_core.data.labels import NO_LABEL
from compression_core.data.taken_columns import note_columns
from compression_core.data.text import read_lines
from compression_core.data.words import words_row
from compression_core.errors import InputError

from .conll import MAX_WORDS, chosen_column
from .sentence import Request, Sentence

COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")

_ID = re.compile(r"\d+([-.]\d+)?")  # a word's, or a multiword token's range, or an empty node's
_DECLARED = "# global.columns ="  # CoNLL-U Plus


def read_conllu(request: Request) -> Iterator[Sentence] | None:
    """Return the file's sentences, or None if it is not CoNLL-U."""
    sample = [line for line in islice(read_lines(request.path), 2000) if line.strip()]
    columns = list(COLUMNS)
    if sample and sample[0].startswith(_DECLARED):
        columns = sample[0].removeprefix(_DECLARED).lower().split()
    rows = [_fields(line) for line in sample if not line.startswith("#")]
    if not (rows and len(rows[0]) == len(columns) and _ID.fullmatch(rows[0][0]) and "form" in columns):
        return None
    word = chosen_column(request, "--text_columns", request.word_column or "form", columns, len(columns))
    tag = _tag_column(request, columns, [row for row in rows if len(row) == len(columns)]) if request.labels else None
    note_columns(request.path, [columns[word or 0]], [] if tag is None else [columns[tag]])
    return _sentences(request, columns, word or 0, tag)


def _fields(line: str) -> list[str]:
    return line.strip().split("\t") if "\t" in line else line.split()


def _tag_column(request: Request, columns: list[str], rows: Sequence[Sequence[str]]) -> int | None:
    """Return the column that is asked for, or else the first with the model's labels or chunk tags, or else UPOS."""
    if request.tag_column:
        return chosen_column(request, "--label_column", request.tag_column, columns, len(columns))
    for index in range(columns.index("form") + 1, len(columns)):
        cells = (row[index] for row in rows)
        fits = (cell.lower() in request.known if request.known else looks_like_tag(cell) for cell in cells)
        if 2 * sum(fits) > len(rows) and columns[index] != "lemma":
            return index
    return chosen_column(request, "--label_column", "upos", columns, len(columns))


def _sentences(request: Request, columns: Sequence[str], word: int, tag: int | None) -> Iterator[Sentence]:
    for filled, lines in groupby(enumerate(read_lines(request.path), 1), key=lambda entry: bool(entry[1].strip())):
        rows: dict[int, list[str]] = {}
        for number, line in lines if filled else ():
            if line.startswith("#"):
                continue
            fields = _fields(line)
            if len(fields) != len(columns) or not _ID.fullmatch(fields[0]):
                raise InputError(
                    f"{request.path}, row {number}: {line.strip()[:60]!r} is not a word's number and "
                    f"{len(columns) - 1} more columns, as CoNLL-U has them; write _ in an empty one"
                )
            if len(rows) == MAX_WORDS or (rows and fields[0] == "1"):
                raise InputError(f"{request.path}, row {number}: put a blank line between sentences")
            if fields[0].isdecimal():
                rows[number] = fields
        if not rows:
            continue
        row = words_row([fields[word] for fields in rows.values()])
        if tag is None:
            yield Sentence(row)
        else:
            missing = "_" if columns[tag] == "feats" else NO_LABEL[1]  # a word may really have no features
            yield Sentence(row, [missing if fields[tag] == "_" else fields[tag] for fields in rows.values()], [*rows])
