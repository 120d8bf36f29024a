"""Reading passages, queries and judgements, a row at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from compression_core.data.tables import Table, read_table
from compression_core.data.taken_columns import note_columns
from compression_core.errors import InputError

Judgements = dict[str, dict[str, int]]
"""By query id, the relevance of each judged passage."""

QUERY_NAMES = ("query", "question", "query_text", "anchor")
PASSAGE_NAMES = ("passage", "document", "doc", "text", "contents", "content", "body", "abstract", "sentence")
QUERY_IDS, PASSAGE_IDS = ("query_id", "qid"), ("corpus_id", "doc_id", "passage_id", "document_id", "pid", "docno")
_IDS, _RELEVANCE = ("_id", "id"), ("score", "relevance", "rel", "label")


def first_of(table: Table, names: Sequence[str]) -> str | None:
    return next(filter(None, map(table.find, names)), None)


def as_id(value: Any) -> str:
    """A number is the same id in JSON, in a spreadsheet and in text."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def as_text(value: Any, where: str) -> str:
    if isinstance(value, list | dict):
        raise InputError(f"{where}: a text is a list or an object, {str(value)[:40]}; give one text in each cell")
    return "" if value is None else str(value)


def as_relevance(value: Any, where: str) -> int:
    spelt = str(value).strip().lower()
    try:
        if not (number := float({"true": "1", "false": "0"}.get(spelt, spelt))).is_integer():
            raise ValueError(value)
    except ValueError:
        raise InputError(f"{where}: the relevance is {value!r}; make it a whole number, with 0 for none") from None
    return int(number)


def read_passages(paths: Sequence[Path], columns: Sequence[str] = ()) -> Iterator[tuple[str | None, str]]:
    """Yield each passage's id, if it has one, and its text, after its title if it has one."""
    return _texts(paths, columns, "--text_columns", PASSAGE_NAMES, PASSAGE_IDS, titled=True)


def read_queries(paths: Sequence[Path], column: str | None = None) -> Iterator[tuple[str | None, str]]:
    return _texts(paths, [*filter(None, [column])], "--query_column", (*QUERY_NAMES, "text"), QUERY_IDS)


def text_columns(
    table: Table, given: Sequence[str], flag: str, names: Sequence[str], ids: Sequence[str], *, titled: bool
) -> list[str]:
    """Return the columns that the user named, or the one with a known name, or else the only one beside the ids.

    Unless the user named them, a `titled` text comes after its title.
    """
    if given:
        return [table.column(name, flag) for name in given]
    known, id_column = first_of(table, names), _id_column(table, ids)
    if len(columns := [known] if known else [column for column in table.columns if column != id_column]) != 1:
        raise InputError(f"{table.path}: cannot tell which of {', '.join(table.columns)} is the text; give {flag}")
    return [title, *columns] if titled and (title := table.find("title")) and title not in columns else columns


def joined_text(row: Mapping[str, Any], columns: Sequence[str], where: str) -> str:
    return " ".join(filter(None, (as_text(row[column], where) for column in columns)))


def _id_column(table: Table, ids: Sequence[str]) -> str | None:
    """Without a header, it is the first of two if it holds no spaces, as in MS MARCO's files."""
    if table.has_header or len(table.columns) != 2:
        return first_of(table, (*_IDS, *ids))
    first = table.columns[0]
    return first if all(len(str(value).split()) == 1 for value in table.first_values()[first]) else None


def _texts(
    paths: Sequence[Path],
    given: Sequence[str],
    flag: str,
    names: Sequence[str],
    ids: Sequence[str],
    titled: bool = False,
) -> Iterator[tuple[str | None, str]]:
    for path in paths:
        table = read_table(path, (*names, *_IDS, *ids, *given))
        id_column, columns = _id_column(table, ids), text_columns(table, given, flag, names, ids, titled=titled)
        note_columns(path, columns, ())
        for number, row in table:
            text = joined_text(row, columns, f"{path}, row {number}")
            if id_column and row[id_column] in (None, ""):
                raise InputError(f"{path}, row {number}: its {id_column} is empty; give every row one")
            yield as_id(row[id_column]) if id_column else None, text


def read_judgements(paths: Sequence[Path]) -> Judgements:
    """Return the judgements in BEIR's three columns, or in TREC's four."""
    judgements: Judgements = {}
    for path in paths:
        table = read_table(path, (*QUERY_IDS, *PASSAGE_IDS, *_RELEVANCE))
        named = [first_of(table, names) for names in (QUERY_IDS, PASSAGE_IDS, _RELEVANCE)]
        for number, row in table:
            cells: list[Any] = [row[name] for name in named if name] if all(named[:2]) else [*row.values()]
            cells = str(cells[0]).split() if len(cells) == 1 else cells
            if len(cells) not in (2, 3, 4) or any(cell in (None, "") for cell in cells):
                raise InputError(f"{path}, row {number}: not a judgement; give it a query-id, a corpus-id and a score")
            query, *rest = cells
            passage, relevance = rest[-2:] if rest[1:] else (rest[0], "1")
            judgements.setdefault(as_id(query), {})[as_id(passage)] = as_relevance(relevance, f"{path}, row {number}")
    if not judgements:
        raise InputError(f"{paths[0]} has no judgements; name a file with some, or remove it")
    return judgements
