"""The path of a data set's split, with what the data set says about it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    _Path = Path
else:
    _Path = type(Path())  # before Python 3.12, only the platform's own class can be extended


class DatasetPath(_Path):
    """Readers take it as any other path. A temporary file prints as the split that it stands for."""

    shown: str | None = None
    folder: Path | None = None  # a local data set's own, which may hold a label list
    class_names: Mapping[str, tuple[str, ...]] = {}  # by column, from the data set's card

    def __str__(self) -> str:
        return self.shown or super().__str__()

    def __fspath__(self) -> str:
        return super().__str__()


def card_class_names(path: Path) -> Mapping[str, tuple[str, ...]]:
    """Return the class names, by column, that a data set's card gives a file."""
    return path.class_names if isinstance(path, DatasetPath) else {}
