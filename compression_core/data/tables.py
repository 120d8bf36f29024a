"""One view of a table, whether it is CSV, TSV, JSON, JSON Lines, Parquet or plain text."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from compression_core.data.dataset_path import as_path, card_class_names
from compression_core.data.delimited import MAX_COLUMNS, find_layout
from compression_core.data.headers import column_key
from compression_core.data.json_rows import is_json, json_rows, parse_json
from compression_core.data.text import MAX_ROW_CHARACTERS, check_file, too_long
from compression_core.errors import InputError
from compression_core.options import suggestion

_TIGHT = 100  # times; text packs to a tenth at best

NumberedRows = Iterator[tuple[int, dict[str, Any]]]


@dataclass(frozen=True)
class Table:
    """Iterating, as often as needed, yields each row's number and its value for every column.

    The number is the line on which the row starts or, in Parquet and JSON arrays, its place from 1.
    """

    path: Path
    columns: tuple[str, ...]  # "1", "2", ... without a header; "text" alone for plain text
    rows: Callable[[], NumberedRows]
    has_header: bool = True
    class_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # what numbers stand for
    typed: bool = False  # whether a cell can be a list, so that a text which looks like one is only a text

    def __iter__(self) -> NumberedRows:
        return self.rows()

    def first_values(self, count: int = 500) -> dict[str, list[Any]]:
        """Return each column's values in the first rows."""
        rows = [row for _, row in islice(self, count)]
        return {column: [row[column] for row in rows] for column in self.columns}

    def find(self, name: str) -> str | None:
        """Return the column called `name`, whatever its letter case and punctuation, if there is one."""
        matches = [column for column in self.columns if column_key(column) == column_key(name)]
        if name in matches and f"{name}_" not in matches:  # the underscore marks a repeated name
            return name
        if len(matches) > 1:
            raise InputError(f"{self.path}: the columns {' and '.join(matches)} have one name; rename one")
        return matches[0] if matches else None

    def column(self, wanted: str, option: str) -> str:
        """Return the column that the user named, or numbered from 1, in `option`."""
        if (found := wanted if wanted in self.columns else self.find(wanted)) is not None:
            return found
        if wanted.isdecimal() and 1 <= int(wanted) <= len(self.columns):
            return self.columns[int(wanted) - 1]
        has = f"has {', '.join(self.columns)}" if self.has_header else "has no header"
        raise InputError(
            f"{self.path}: no column {wanted!r}{suggestion(wanted, self.columns)}; the file {has}. "
            f"Give {option} a name, or a number from 1 to {len(self.columns)}"
        )


def read_table(path: str | Path, names: Collection[str] = (), inner: str | None = None) -> Table:
    """Return the table in a file, going by its content more than by its name.

    `names` are column names that the caller expects. They help to tell a header from a row of data.
    If every entry of a JSON document has a list under the key `inner`, the rows are those lists' entries.
    """
    path = as_path(path)
    check_file(path)
    with path.open("rb") as stream:
        if stream.read(4) == b"PAR1" or path.suffix.lower() == ".parquet":
            return _parquet_table(path)
    if is_json(path):
        return _json_table(path, inner)
    layout = find_layout(path, names)
    return Table(path, layout.columns, layout.rows, layout.header is not None, card_class_names(path))


def _json_table(path: Path, inner: str | None) -> Table:
    records = json_rows(path, inner)
    keys: dict[str, None] = {}
    for _, record in records():
        keys |= dict.fromkeys(record)
        if len(keys) > MAX_COLUMNS:
            raise InputError(f"{path} has over {MAX_COLUMNS:,} different keys; write one object for each example")
    columns = tuple(keys)
    if not columns:
        raise InputError(f"{path} has no rows; name a file with examples in it")

    def rows() -> NumberedRows:
        for number, record in records():
            yield not_too_long(path, number, {column: record.get(column) for column in columns})

    has_header = not all(column.isdecimal() for column in columns)
    return Table(path, columns, rows, has_header, card_class_names(path), typed=True)


def not_too_long(path: Path, number: int, row: dict[str, Any]) -> tuple[int, dict[str, Any]]:
    """Return a numbered row, or raise if its texts together are over the limit."""
    if sum(map(_characters, row.values())) > MAX_ROW_CHARACTERS:
        raise too_long(f"{path}, row {number}")
    return number, row


def _characters(cell: Any) -> int:
    if isinstance(cell, list | dict):
        return len(cell) + sum(map(_characters, cell.values() if isinstance(cell, dict) else cell))
    return len(cell) if isinstance(cell, str) else 0


def _parquet_table(path: Path) -> Table:
    with _open_parquet(path) as file:
        schema = file.schema_arrow
    metadata = parse_json((schema.metadata or {}).get(b"huggingface", b"{}").decode(errors="replace"), path)
    features = metadata.get("info", {}).get("features", {})
    class_names = {column: names for column, feature in features.items() if (names := _class_names(feature))}
    class_names.update(card_class_names(path))
    return Table(path, tuple(schema.names), partial(_parquet_rows, path), class_names=class_names, typed=True)


@contextmanager
def _open_parquet(path: Path) -> Iterator[Any]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise InputError(f"{path}: reading Parquet needs pyarrow; run `pip install pyarrow`") from None
    try:
        with parquet.ParquetFile(path) as file:
            yield file
    except (ArrowException, OSError) as error:
        raise InputError(f"{path}: not a whole Parquet file ({error}); download or export it again") from None


def _parquet_rows(path: Path) -> NumberedRows:
    """A small file can unpack to any size, so a group that is packed unusually tight is read a row at a time."""
    number, most_bytes = 1, 4 * MAX_ROW_CHARACTERS  # UTF-8 takes up to four bytes a character
    with _open_parquet(path) as file:
        for index, group in enumerate(map(file.metadata.row_group, range(file.num_row_groups))):
            if group.total_byte_size > most_bytes * max(group.num_rows, 1):
                raise too_long(f"{path}, from row {number}")
            packed = sum(group.column(place).total_compressed_size for place in range(group.num_columns))
            size = 1 if group.total_byte_size > max(MAX_ROW_CHARACTERS, _TIGHT * packed) else 200
            for batch in file.iter_batches(batch_size=size, row_groups=[index], use_threads=False):
                if batch.nbytes > most_bytes * len(batch):
                    raise too_long(f"{path}, from row {number}")
                yield from (not_too_long(path, *numbered) for numbered in enumerate(batch.to_pylist(), number))
                number += len(batch)


def _class_names(feature: Any) -> tuple[str, ...]:
    """Return the names of a `datasets` ClassLabel, alone or in any of that library's kinds of list."""
    match feature:
        case {"_type": "ClassLabel", "names": names}:
            return tuple(map(str, names))
        case {"feature": inner} | [inner]:
            return _class_names(inner)
    return ()
