"""A sheet of an Excel or OpenDocument workbook, as the CSV that a spreadsheet would save."""

from __future__ import annotations

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook

from compression_core.data.labels import shown
from compression_core.errors import InputError


def sheet_lines(path: Path, wanted: str | None) -> Iterator[str]:
    """Yield a CSV line for each row of the sheet that is `wanted`, or of the only one with anything in it."""
    try:
        with path.open("rb") as stream, CalamineWorkbook.from_filelike(stream) as book:
            names = [name for name in book.sheet_names if name.casefold() == (wanted or name).casefold()]
            sheets = {name: sheet for name in names if (sheet := book.get_sheet_by_name(name)).start is not None}
            if not names:
                raise InputError(f"{path} has no sheet {wanted!r}; choose from {shown(book.sheet_names)}")
    except CalamineError as error:
        raise InputError(
            f"{path}: cannot be read as a workbook ({error}); save it again, without a password, or as CSV UTF-8"
        ) from None
    if not sheets:
        raise InputError(f"{path}: {shown(names)} is empty; name a file with examples in it")
    if len(sheets) > 1:
        raise InputError(f"{path} has the sheets {shown(list(sheets))}; name one, as in '{path}::{next(iter(sheets))}'")
    (sheet,) = sheets.values()
    writer = csv.writer(_Echo(), quoting=csv.QUOTE_MINIMAL)
    for row in sheet.iter_rows():
        yield writer.writerow(map(_written, row)) if any(cell != "" for cell in row) else "\n"


class _Echo:
    def write(self, line: str) -> str:
        return line


def _written(cell: Any) -> str:
    """Return a cell's value as text. A workbook holds every number as a float, and shows 15 digits of it."""
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() else f"{cell:.15g}"
    return str(cell)
