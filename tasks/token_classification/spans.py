"""Entities as character offsets into a text, as Label Studio, Prodigy, doccano and spaCy export them."""

from __future__ import annotations

import ast
import json
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from compression_core.data.annotations import verdict
from compression_core.data.chunks import OUTSIDE
from compression_core.data.labels import NO_LABEL
from compression_core.data.tables import Table
from compression_core.data.taken_columns import note_columns
from compression_core.data.words import text_row
from compression_core.errors import InputError
from compression_core.terminal import say, warn

from .sentence import Request, Sentence

_TEXT_COLUMNS = ("text", "data", "content", "sentence", "raw", "document")
_PRINTED_SPANS = re.compile(r"\s*\[\s*(\{\s*[\"']|[\[(]\s*\d)")
_OFF_EDGE = "do not fall on token edges, and were widened to whole words"
_OVERLAP = "overlap a longer or an earlier one, and were left out, since a word has one tag"
_BLANK = "hold nothing but white space, and were left out"


@dataclass(frozen=True)
class _Span:
    start: int
    end: int
    label: str
    text: str | None = None  # where the export repeats it


def span_column(request: Request, table: Table) -> str | None:
    """Return the column that holds entities as offsets, if there is one."""
    columns = [table.column(request.tag_column, "--label_column")] if request.tag_column else table.columns
    found: dict[str, None] = {}
    for _, record in table:
        found |= {name: None for name in columns if any(map(_span, _entries(record[name])[:1]))}
        if found:
            break
    if len(found) > 1 and request.labels:
        raise InputError(f"{table.path}: {' and '.join(found)} all hold entities; choose with --label_column")
    return next(iter(found), None)


def read_spans(request: Request, table: Table, column: str) -> Iterator[Sentence]:
    """Yield each row's text with a tag for each word. A rejected or skipped example has no tags."""
    text_column = _text_column(request, table, column)
    note_columns(request.path, [text_column], [column])
    faults: dict[str, list[int]] = defaultdict(list)  # the row of each entity that has one
    count = 0
    for number, record in table:
        place, text = f"{table.path}, row {number}", record[text_column]
        if not isinstance(text, str):
            raise InputError(f"{place}: {text_column!r} is not a text; give the one that the offsets count in")
        row = text_row(text, request.unit)
        if not request.labels:
            yield Sentence(row)
            continue
        if verdict(record) == "accept":
            spans = _spans(record[column], text, place)
            count += len(spans)
            row, tags, found = _tagged(row, spans)
            for fault in found:
                faults[fault].append(number)
        else:
            tags = [NO_LABEL[1]] * len(row["starts"])
        yield Sentence(row, tags, [number] * len(tags))
    for fault, rows in faults.items():
        warn(f"{table.path}: {len(rows):,} of {count:,} entities {fault}; the first is in row {rows[0]}")
    if count and _OFF_EDGE not in faults:
        say(f"{table.path}: {count:,} entities, of which 0 do not fall on token edges.")


def _text_column(request: Request, table: Table, spans: str) -> str:
    if request.word_column:
        return table.column(request.word_column, "--text_columns")
    first = table.first_values(100)
    texts = [name for name in table.columns if name not in (spans, "answer") and str in map(type, first[name])]
    named = [found for name in _TEXT_COLUMNS if (found := table.find(name)) is not None and found in texts]
    if not named and len(texts) != 1:
        raise InputError(
            f"{table.path}: cannot tell which of the columns {', '.join(table.columns)} holds the text that "
            f"the offsets in {spans!r} count in; name it with --text_columns"
        )
    return (named or texts)[0]


def _entries(cell: Any) -> list[Any]:
    """Return the list that a cell is, or spells in a CSV file."""
    if isinstance(cell, str) and _PRINTED_SPANS.match(cell):
        for parse in (json.loads, ast.literal_eval):
            try:
                cell = parse(cell)
                break
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    if isinstance(cell, dict) and "entities" in cell:
        cell = cell["entities"]
    return [] if cell in (None, "", "[]") else cell if isinstance(cell, list) else [cell]


def _span(entry: Any) -> _Span | None:
    text = None
    if isinstance(entry, dict):
        text = entry.get("text")
        fields = (("start", "start_offset"), ("end", "end_offset"), ("label", "labels", "type", "entity", "tag"))
        entry = [next((entry[key] for key in keys if entry.get(key) is not None), None) for keys in fields]
    if not isinstance(entry, list | tuple) or len(entry) < 3 or not type(entry[0]) is type(entry[1]) is int:
        return None
    label = entry[2][0] if isinstance(entry[2], list) and entry[2] else entry[2]
    if not (isinstance(label, str) and label.strip()):
        return None
    return _Span(entry[0], entry[1], label.strip(), text if isinstance(text, str) else None)


def _spans(cell: Any, text: str, place: str) -> list[_Span]:
    """Return a row's distinct entities, after checking them against its text."""
    spans = []
    for entry in _entries(cell):
        if isinstance(entry, dict) and verdict(entry) != "accept":
            continue
        if (span := _span(entry)) is None:
            raise InputError(f"{place}: {str(entry)[:60]} is not an entity; give its start, its end and its label")
        if span.text is not None and not _matches(span, text):  # JavaScript counts an emoji as two characters
            units = text.encode("utf-16-le", "surrogatepass")
            start, end = (len(units[: 2 * at].decode("utf-16-le", "replace")) for at in (span.start, span.end))
            if not _matches(moved := replace(span, start=start, end=end), text):
                raise InputError(
                    f"{place}: characters {span.start} to {span.end} are {text[span.start : span.end][:60]!r}, "
                    f"not {span.text[:60]!r}; correct the offsets, or export the text as it was annotated"
                )
            span = moved
        if not 0 <= span.start <= span.end <= len(text):
            raise InputError(
                f"{place}: an entity runs from {span.start} to {span.end}, but the text has {len(text)} "
                "characters; count characters from 0, and end an entity after its last"
            )
        spans.append(span)
    return list(dict.fromkeys(spans))


def _matches(span: _Span, text: str) -> bool:
    """Label Studio writes a line break in an entity as a backslash and an n."""
    ours, theirs = (part.replace("\\n", "\n").split() for part in (text[span.start : span.end], span.text or ""))
    return ours == theirs


def _tagged(row: dict[str, Any], spans: list[_Span]) -> tuple[dict[str, Any], list[str], list[str]]:
    """Return the row, a tag for each of its words, and a fault for each entity that could not be kept as it is."""
    text = row["text"]
    trimmed = []
    for span in spans:
        if inner := (part := text[span.start : span.end]).strip():
            start = span.start + part.index(inner)
            trimmed.append(replace(span, start=start, end=start + len(inner)))
    faults = [_BLANK] * (len(spans) - len(trimmed))

    # Tokenizers also part a word at its punctuation, so the `Oslo` of `Oslo-based` can be an entity.
    starts, ends = list(row["starts"]), list(row["ends"])
    for edge in {edge for span in trimmed for edge in (span.start, span.end)}:
        word = bisect_right(ends, edge)
        if word < len(ends) and starts[word] < edge and re.search(r"[-.&'’,:_]", text[edge - 1 : edge + 1]):
            starts.insert(word + 1, edge)
            ends.insert(word, edge)

    tags = [OUTSIDE] * len(starts)
    for span in sorted(trimmed, key=lambda span: (span.start - span.end, span.start)):
        first, stop = bisect_right(ends, span.start), bisect_left(starts, span.end)
        if first >= stop:
            faults.append(_BLANK)
            continue
        if (starts[first], ends[stop - 1]) != (span.start, span.end):
            faults.append(_OFF_EDGE)
        if set(tags[first:stop]) == {OUTSIDE}:
            tags[first:stop] = [f"B-{span.label}", *[f"I-{span.label}"] * (stop - first - 1)]
        else:
            faults.append(_OVERLAP)
    return row | {"starts": starts, "ends": ends}, tags, faults
