"""Rows kept on disk, so that memory does not grow with the data."""

from __future__ import annotations

import atexit
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

from compression_core.errors import InputError

Rows = Any
"""A memory-mapped `datasets.Dataset`, or a list of dicts."""

_BATCH = 2000


def scratch_folder() -> Path:
    """Return a new temporary folder that is removed when this process ends."""
    folder = Path(tempfile.mkdtemp(prefix="slimline-"))
    atexit.register(_remove, folder, os.getpid())
    return folder


def store_rows(rows: Iterable[dict[str, Any]]) -> Rows:
    """Return the rows as a memory-mapped data set, or as a list where `datasets` is not installed."""
    if find_spec("datasets") is None:
        return list(rows)
    folder = scratch_folder()
    try:
        parts, schema = _write_parts(iter(rows), folder)
    except UnicodeEncodeError as error:
        text = error.object[max(0, error.start - 30) : error.end]
        raise InputError(f"the text {text!a} has half of a surrogate pair; remove or complete it") from None
    if not parts:
        return []
    import datasets  # last, because it takes a second that a bad row should not wait for

    mapped = datasets.Dataset.from_file(str(parts[0] if len(parts) == 1 else _join(parts, schema, folder)))
    _remove(folder, os.getpid())  # the mapping outlives its file, so a run that is killed leaves nothing behind
    return mapped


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


def _write_parts(rows: Iterator[dict[str, Any]], folder: Path) -> tuple[list[Path], Any]:
    """Write Arrow files and return them with the last one's schema, which holds every row.

    A new file starts whenever the types widen, as when a list that had always been empty gets an entry.
    """
    import pyarrow

    parts: list[Path] = []
    schema = pyarrow.schema([])
    writer: Any = None
    try:
        while chunk := list(islice(rows, _BATCH)):
            batch = pyarrow.RecordBatch.from_struct_array(pyarrow.array(chunk))
            wider = pyarrow.unify_schemas([schema, batch.schema], promote_options="permissive")
            if writer is None or wider != schema:
                if writer is not None:
                    writer.close()
                schema = wider
                parts.append(folder / f"{len(parts)}.arrow")
                writer = pyarrow.ipc.new_stream(str(parts[-1]), schema)
            writer.write(batch if batch.schema == schema else pyarrow.RecordBatch.from_pylist(chunk, schema))
    finally:
        if writer is not None:
            writer.close()
    return parts, schema


def _join(parts: list[Path], schema: Any, folder: Path) -> Path:
    import pyarrow

    whole = folder / "whole.arrow"
    with pyarrow.ipc.new_stream(str(whole), schema) as writer:
        for part in parts:
            with pyarrow.OSFile(str(part)) as source:
                for batch in pyarrow.ipc.open_stream(source):
                    writer.write(pyarrow.RecordBatch.from_pylist(batch.to_pylist(), schema))
            part.unlink()
    return whole


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked worker must not take its parent's rows away
        shutil.rmtree(folder, ignore_errors=True)
