"""A model's folder, whose weights may still be on a hub."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from compression_core.errors import InputError
from compression_core.models.weights import WEIGHT_FILES, Shapes, read_shapes, weight_files


@dataclass(frozen=True)
class Location:
    """A folder with a model's config and tokenizer. The other fields are for a hub's model."""

    folder: Path
    revision: str | None = None  # names the weights, whether or not they are here yet
    listed: Collection[str] = ()  # the files that the hub has for the folder
    download: Callable[[str], None] | None = None  # brings one of those into the folder
    remote_shapes: Callable[[str], Shapes | None] | None = None  # None where that takes the whole file

    def weight_files(self, names: Sequence[str] = WEIGHT_FILES) -> list[Path]:
        """Return the files that hold the weights, after downloading them if need be."""
        return [self._fetched(path) for path in self._weight_paths(names)]

    def shapes(self, names: Sequence[str] = WEIGHT_FILES, *, may_download: bool) -> Shapes:
        """Return the weights' shapes. Those that only a download would show are left out, unless `may_download`."""
        shapes: Shapes = {}
        for path in self._weight_paths(names):
            remote = None if path.is_file() or not self.remote_shapes else self.remote_shapes(path.name)
            if remote is not None:
                shapes |= remote
            elif path.is_file() or may_download:
                shapes |= read_shapes(self._fetched(path))
        return shapes

    def _weight_paths(self, names: Sequence[str]) -> list[Path]:
        if self.download and not any((self.folder / name).is_file() for name in names):
            best = self.folder / next((name for name in names if name in self.listed), "")
            if best.name in names and best.suffix != ".json":
                return [best]
            if best.name in names:
                self._fetched(best)  # it lists the shards
        return weight_files(self.folder, names)

    def _fetched(self, path: Path) -> Path:
        if self.download and not path.is_file():
            self.download(path.name)
        if not path.is_file():
            raise InputError(f"{path} is missing; copy or download the model again")
        return path
