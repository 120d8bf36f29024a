"""The path of a file of data, with where it came from and what its data set says about it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    _Path = Path
else:
    _Path = type(Path())  # before Python 3.12, only the platform's own class can be extended


class DatasetPath(_Path):
    """Readers take it as any other path. A temporary file prints as what it stands for."""

    shown: str | None = None
    folder: Path | None = None  # its data set's or its archive's, which may hold a label list
    class_names: Mapping[str, tuple[str, ...]] = {}  # by column, from the data set's card
    is_sheet: bool = False  # CSV that was written from a workbook
    beside: Callable[[str], Path] | None = None  # by name, the files beside the one that this was unpacked from

    def with_name(self, name: str) -> Any:
        return self.beside(name) if self.beside else super().with_name(name)

    def __str__(self) -> str:
        return self.shown or super().__str__()

    def __fspath__(self) -> str:
        return super().__str__()


def as_path(path: str | Path) -> Path:
    """Return a path as it is, since `Path` would forget what a temporary file stands for."""
    return path if isinstance(path, Path) else Path(path)


def card_class_names(path: Path) -> Mapping[str, tuple[str, ...]]:
    """Return the class names, by column, that a data set's card gives a file."""
    return path.class_names if isinstance(path, DatasetPath) else {}
