"""From the names and glob patterns of one split to its files, and from those files' rows to one split."""

from __future__ import annotations

import glob
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from compression_core.data.containers import MEMBER, temporary_file, unpack
from compression_core.data.dataset_path import as_path
from compression_core.data.file_names import holds_data
from compression_core.data.store import each_row, store_rows
from compression_core.errors import InputError
from compression_core.task import Split


def matching_paths(name: str) -> list[tuple[Path, str | None]]:
    """Return the paths that a name or a pattern stands for, each with the sheet or member that is named after it."""
    name = os.path.expanduser(name)  # noqa: PTH111, as `Path` raises for an unknown user
    if os.path.exists(name):  # noqa: PTH110, likewise for a name that is too long
        return [(Path(name), None)]
    pattern, _, member = name.partition(MEMBER)
    if os.path.exists(pattern):  # noqa: PTH110
        return [(Path(pattern), member or None)]
    paths = map(Path, sorted(glob.glob(pattern, recursive=True)))  # noqa: PTH207, as the pattern may be absolute
    return [(path, member or None) for path in paths if holds_data(path) and path.exists() and not _is_empty(path)]


def find_files(names: Sequence[str], file_of: Callable[[Path], Path] = as_path) -> list[Path]:
    """Return the distinct files that the names and patterns stand for, in order and unpacked."""
    files: dict[str, Path] = {}
    for name in names:
        if not (paths := matching_paths(name)):
            raise InputError(f"{name}: no such file; check the path")
        for path, member in paths:
            for file in unpack(file_of(path), member):
                files.setdefault(os.path.realpath(str(file)), file)  # by what it was unpacked from
    return list(files.values())


def read_files(names: Sequence[str], read: Callable[[Path], Split]) -> Split:
    """Return the rows of all the files that a tool was given. These may be pipes, and `-` is standard input."""
    splits = []
    for name in names:
        for path in _piped(name) or find_files([name]):
            try:
                splits.append(replace(read(path), source=str(path)))
            except InputError as error:  # a task's `Path(path)` forgets what a temporary file stands for
                raise InputError(str(error).replace(os.fspath(path), str(path))) from None
    return join_splits(splits)


def join_splits(splits: Sequence[Split]) -> Split:
    """Return the rows of one split's files, in order."""
    first, *others = splits
    if not others:
        return first
    if odd := next((split for split in others if split.labelled != first.labelled), None):
        labelled, bare = (first, odd) if first.labelled else (odd, first)
        raise InputError(
            f"{labelled.source} has labels, but {bare.source} has none; label it, or leave one of them out"
        )
    rest = others[0].source if len(others) == 1 else f"{len(others):,} more files"
    rows = store_rows(row for split in splits for row in each_row(split.rows))
    return replace(first, source=f"{first.source} and {rest}", rows=rows)


def _is_empty(path: Path) -> bool:
    return path.is_file() and not path.stat().st_size


def _piped(name: str) -> list[Path]:
    """Return what comes down a pipe as files, since readers go through their input more than once."""
    if name != "-" and not Path(name).is_fifo():
        return []
    path = temporary_file("input", "standard input" if name == "-" else name)
    with nullcontext(sys.stdin.buffer) if name == "-" else Path(name).open("rb") as pipe, path.open("wb") as copy:
        shutil.copyfileobj(pipe, copy)
    return unpack(path)
