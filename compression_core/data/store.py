"""Rows kept on disk, so that memory does not grow with the data."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from itertools import islice
from typing import Any
from uuid import uuid4

from compression_core.errors import InputError

Rows = Any
"""A memory-mapped `datasets.Dataset`, or a list of dicts."""

_BATCH = 2000


def store_rows(rows: Iterable[dict[str, Any]]) -> Rows:
    """Return the rows as a memory-mapped data set, or as a list where `datasets` is not installed."""
    if find_spec("datasets") is None:
        return list(rows)
    import pyarrow

    # The mapping outlives its file, so a run that is killed leaves nothing behind.
    with tempfile.NamedTemporaryFile(prefix="slimline-") as file:
        # Each batch has its own schema: a list that has always been empty may yet get an entry.
        for batch in _batches(iter(rows)):
            with pyarrow.ipc.new_stream(file, batch.schema) as writer:
                writer.write(batch)
        file.flush()
        mapped = pyarrow.memory_map(file.name)
    parts = []
    while mapped.tell() < mapped.size():
        parts.append(pyarrow.ipc.open_stream(mapped).read_all())
    if not parts:
        return []
    import datasets  # last, because it takes a second that a bad row should not wait for

    # Without a fingerprint, `datasets` would copy every row into memory to hash it.
    return datasets.Dataset(pyarrow.concat_tables(parts, promote_options="permissive"), fingerprint=uuid4().hex)


def column_values(rows: Rows, name: str) -> Iterator[Any]:
    """Yield one field of every row, much faster than iterating over a data set's rows."""
    if hasattr(rows, "select_columns"):
        for batch in rows.select_columns([name]).iter(_BATCH):
            yield from batch[name]
    else:
        yield from (row[name] for row in rows)


def each_row(rows: Rows) -> Iterator[dict[str, Any]]:
    """Yield every row, likewise."""
    if hasattr(rows, "select_columns"):
        for batch in rows.with_format("arrow").iter(_BATCH):
            yield from batch.to_pylist()
    else:
        yield from rows


def _batches(rows: Iterator[dict[str, Any]]) -> Iterator[Any]:
    import pyarrow

    try:
        while chunk := list(islice(rows, _BATCH)):
            yield pyarrow.RecordBatch.from_struct_array(pyarrow.array(chunk))
    except UnicodeEncodeError as error:
        text = error.object[max(0, error.start - 30) : error.end]
        raise InputError(f"the text {text!a} has half of a surrogate pair; remove or complete it") from None
