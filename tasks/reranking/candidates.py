"""Tables of queries with their candidates: a list in each row, lists of positives and negatives, or a pair a row."""

from __future__ import annotations

import ast
import heapq
import json
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from compression_core.data.tables import Table, read_table
from compression_core.data.taken_columns import note_columns
from compression_core.errors import InputError
from compression_core.retrieval.collection import MOST_QUERIES, Query
from compression_core.retrieval.files import (
    PASSAGE_IDS,
    PASSAGE_NAMES,
    QUERY_IDS,
    QUERY_NAMES,
    as_id,
    as_relevance,
    as_text,
    first_of,
)

_LISTS = ("candidates", "passages", "documents", "docs", "texts")
_JUDGED = {1: ("positive", "positives", "pos"), 0: ("negative", "negatives", "neg")}
_LABELS = ("labels", "label", "relevance")  # a score is as often a retriever's


@dataclass(frozen=True)
class Candidates(Query):
    candidates: dict[str, str] = field(default_factory=dict)  # texts by id


def read_grouped(
    paths: Sequence[Path], cut: slice, columns: Sequence[str], query: str | None, label: str | None, seed: int | None
) -> list[Candidates]:
    """Return the queries, each with the candidates of all its rows. With a `seed`, a large file is sampled."""
    groups, drawn = dict[str, Candidates](), list[tuple[int, str]]()
    for row in (row for path in paths for row in read_candidates(path, cut, columns, query, label, distinct=True)):
        if known := groups.get(row.text):
            known.candidates.update(row.candidates)
            if row.judgements is not None:
                groups[row.text] = replace(known, judgements=(known.judgements or {}) | row.judgements)
            continue
        groups[row.text] = row
        heapq.heappush(drawn, (zlib.crc32(row.text.encode(errors="replace"), seed or 0), row.text))
        if seed is not None and len(drawn) > MOST_QUERIES:  # a query's later rows draw the same number
            del groups[heapq.heappop(drawn)[1]]
    if all(len(group.candidates) < 2 for group in groups.values()):
        raise InputError(f"{paths[0]}: no query has two candidates, so there is no ranking to score; add more")
    return list(groups.values())


def read_candidates(
    path: Path,
    cut: slice,
    columns: Sequence[str],
    query: str | None = None,
    label: str | None = None,
    *,
    with_labels: bool = True,
    distinct: bool = False,
) -> Iterator[Candidates]:
    """Yield each row. A candidate without an id is known by its place or, to be `distinct` across rows, its text."""
    known = (*QUERY_NAMES, *_LISTS, *PASSAGE_NAMES, *_LABELS, *_JUDGED[0], *_JUDGED[1], *columns)
    table = read_table(path, (*known, *filter(None, [query])))
    query_column, passage_columns = _columns(table, columns, query)
    label_column = table.column(label, "--label_column") if label else first_of(table, _LABELS)
    query_id, passage_id = first_of(table, QUERY_IDS), first_of(table, PASSAGE_IDS)
    note_columns(path, [query_column, *passage_columns], [label_column])
    for number, row in table:
        where, texts, judgements = f"{path}, row {number}", dict[str, str](), dict[str, int]()
        entries = [(entry, gain) for name, gain in passage_columns.items() for entry in _entries(row[name], table)]
        if not (entries and (text := as_text(row[query_column], where)).strip()):
            raise InputError(f"{where}: it has no {'query' if entries else 'candidate'}; fill it in, or remove the row")
        ids = _one_each(row[passage_id] if passage_id else None, table, len(entries), where)
        labels = _one_each(row[label_column] if label_column and with_labels else None, table, len(entries), where)
        for place, ((entry, gain), id_, given) in enumerate(zip(entries, ids, labels, strict=True)):
            if isinstance(entry, dict):
                id_, given = _field(entry, ("_id", "id", *PASSAGE_IDS), id_), _field(entry, _LABELS, given)
                entry = " ".join(
                    filter(None, [entry.get("title"), as_text(_field(entry, PASSAGE_NAMES, entry), where)])
                )
            passage = as_text(entry, where)[cut]
            unnamed = f"{zlib.crc32(passage.encode(errors='replace')):08x}" if distinct else str(place)
            texts[name := unnamed if id_ is None else as_id(id_)] = passage
            if with_labels and (relevance := gain if given in (None, "") else given) is not None:
                judgements[name] = as_relevance(relevance, where)
        yield Candidates(as_id(row[query_id]) if query_id else str(number), text, judgements or None, texts)


def _columns(table: Table, named: Sequence[str], query: str | None) -> tuple[str, dict[str, int | None]]:
    """Return the query's column, and the candidates' columns with the relevance that each one's name gives them."""
    given = [table.column(name, "--text_columns") for name in named]
    found = table.column(query, "--query_column") if query else given.pop(0) if given[1:] else None
    passages: dict[str, int | None] = dict.fromkeys(given or filter(None, [first_of(table, _LISTS)]))
    passages = passages or {name: gain for gain, names in _JUDGED.items() if (name := first_of(table, names))}
    passages = passages or dict.fromkeys(filter(None, [first_of(table, PASSAGE_NAMES)]))
    if not (passages or table.has_header) and len(table.columns) == 2:
        return table.columns[0], {table.columns[1]: None}
    if not (passages and (found := found or first_of(table, QUERY_NAMES))):
        raise InputError(
            f"{table.path}: cannot tell the query and its candidates among {', '.join(table.columns)}; "
            "name them query and candidates, or give --text_columns QUERY CANDIDATES"
        )
    return found, passages


def _entries(cell: Any, table: Table) -> list[Any]:
    """Return a cell's list, which a CSV file spells as JSON or Python does, or else the cell as the only entry."""
    if isinstance(cell, str) and cell.startswith("[") and cell.endswith("]") and not table.typed:
        for parse in json.loads, ast.literal_eval:
            with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
                return list(parse(cell))
    return cell if isinstance(cell, list) else [] if cell in (None, "") else [cell]


def _one_each(cell: Any, table: Table, count: int, where: str) -> list[Any]:
    if len(values := _entries(cell, table) or [None] * count) != count:
        raise InputError(f"{where}: it has {count} candidates, but {len(values)} labels or ids; give one for each")
    return values


def _field(entry: dict[str, Any], names: Sequence[str], default: Any) -> Any:
    return next((entry[name] for name in names if entry.get(name) is not None), default)
