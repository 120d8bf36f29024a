"""The columns that a task's readers took from each file, for the run's plan."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

_taken: dict[str, dict[str, list[str]]] = {}


def note_columns(path: Path, text: Iterable[str | None], label: Iterable[str | None]) -> None:
    """Note the names of a file's text and label columns, or their numbers from 1. None stands for no column."""
    named = {"text": text, "label": label}
    _taken[str(path)] = {role: [name for name in names if name is not None] for role, names in named.items()}


def taken_columns() -> dict[str, dict[str, list[str]]]:
    return dict(_taken)


@contextmanager
def noting_columns() -> Iterator[None]:
    """Keep one run's columns out of another's plan."""
    _taken.clear()
    try:
        yield
    finally:
        _taken.clear()
