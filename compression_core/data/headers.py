"""Telling a row of column names from a title above it, and from a row of data."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Sequence

Cells = Sequence[str]

COMMON_NAMES = frozenset(
    {"id", "idx", "index", "text", "sentence", "label", "labels", "word", "words", "token", "tokens"}
    | {"tag", "tags", "title", "context", "question", "answer", "answers", "score"}
)
MAX_TITLE_ROWS = 20

_NUMERIC = re.compile(r"\s*[-+]?[\d.,]*\d[\d.,; ]*(e[-+]?\d+)?\s*", re.IGNORECASE)
_PLACEHOLDER = re.compile(r"n/?a|nan|null|none|-?inf(inity)?|-+|\?|#\w+(/\w)?[!?]|#n/a", re.IGNORECASE)


def column_key(name: str) -> str:
    """Return what is left of a column's name without letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold()) or name


def is_numeric(cell: str) -> bool:
    """Tell whether a cell holds a number, or several."""
    return len(cell) < 200 and _NUMERIC.fullmatch(cell) is not None


def named_header(rows: Sequence[Cells], known: Collection[str]) -> int | None:
    """Return the index of the early row that has the most `known` column keys, if any has one."""
    best, most = None, 0
    for index, cells in enumerate(rows[:MAX_TITLE_ROWS]):
        count = sum(column_key(cell) in known for cell in cells if len(cell) < 100)
        if count <= most or len(cells) < 2 or (count == 1 and not _could_be_names(cells, rows[index + 1 :])):
            continue
        # One known word under rows just as full is data, such as an example whose label is "question".
        if count > 1 or all(_filled(above) < _filled(cells) for above in rows[:index]):
            best, most = index, count
    return best


def stands_out(cells: Cells, below: Sequence[Cells]) -> bool:
    """Tell whether a row of unfamiliar words differs from the rows below it as a header would."""
    if not below or not _could_be_names(cells, below) or not all(map(is_terse, cells)):
        return False
    for place, cell in enumerate(cells):
        values = [row[place].strip() for row in below if place < len(row) and row[place].strip()]
        if not values or not cell.strip() or is_placeholder(cell):
            continue
        if all(map(is_numeric, values)) or len(set(values)) <= len(values) / 2:
            return True
    return False


def is_terse(cell: str) -> bool:
    """Tell whether a cell is as short as a column's name usually is."""
    return len(cell.split()) <= 3 and len(cell.encode()) <= 24


def is_placeholder(cell: str) -> bool:
    """Tell whether a cell is what programs write in place of a number."""
    return _PLACEHOLDER.fullmatch(cell.strip()) is not None


def _could_be_names(cells: Cells, below: Sequence[Cells]) -> bool:
    for place, cell in enumerate(cells):
        name = cell.strip().casefold()
        if len(name) > 60 or len(name.split()) > 5 or is_numeric(name) or name.endswith((".", "!", "。", "！")):
            return False
        if name and any(row[place].strip().casefold() == name for row in below if place < len(row) and row != cells):
            return False
    return True


def _filled(cells: Cells) -> int:
    return sum(bool(cell.strip()) for cell in cells)
