"""A model's folder, and the files in it that hold the weights."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from compression_core.errors import InputError
from compression_core.models.config import read_json
from compression_core.models.weights import WEIGHT_FILES, Shapes, read_shapes


@dataclass(frozen=True)
class Location:
    """A folder with a model's config and tokenizer. A hub's subclass downloads the weights when they are needed."""

    folder: Path
    revision: str | None = None  # on a hub; names the weights, whether or not they are here yet
    listed: Collection[str] = ()  # the files that the hub has for the folder
    weight_names: Sequence[str] = WEIGHT_FILES

    def download(self, file: str) -> None:
        """Bring a file into the folder, if it has somewhere to come from."""

    def remote_shapes(self, file: str) -> Shapes | None:
        """Return the shapes in a weight file that is not here yet, or None where that takes the whole file."""
        return None

    def has_any(self, files: Collection[str]) -> bool:
        return any((self.folder / file).is_file() for file in files)

    def fetched(self, file: str) -> Path | None:
        """Return any file of the model's, by its relative path, after downloading it if need be."""
        return self._fetched(file) if file in self.listed or (self.folder / file).is_file() else None

    def weight_files(self) -> list[Path]:
        """Return the file or the shards that hold the weights, after downloading them if need be."""
        return [self._fetched(file) for file in self._shards()]

    def shapes(self, *, may_download: bool) -> Shapes:
        """Return the weights' shapes. Those that only a download would show are left out, unless `may_download`."""
        shapes: Shapes = {}
        for file in self._shards():
            is_here = (self.folder / file).is_file()
            if not is_here and (remote := self.remote_shapes(file)):
                shapes |= remote
            elif is_here or may_download:
                shapes |= read_shapes(self._fetched(file))
        return shapes

    def fingerprint(self, *, with_weights: bool) -> bytes:
        """Return a hub's revision, or else the digests of the weight files."""
        if self.revision:
            return self.revision.encode()
        digests = b""
        for path in self.weight_files() if with_weights else ():
            with path.open("rb") as file:
                digests += hashlib.file_digest(file, "sha256").digest()
        return digests

    def _shards(self) -> list[str]:
        here = [name for name in self.weight_names if (self.folder / name).is_file()]
        names = here or [name for name in self.weight_names if name in self.listed]
        if not names:
            wanted = " or ".join(name for name in self.weight_names if not name.endswith(".json"))
            raise InputError(
                f"{self.folder} has no weights ({wanted}); pass the folder that the trained model was saved to"
            )
        if not names[0].endswith(".json"):
            return names[:1]
        index = self._fetched(names[0])
        shards = sorted(set(read_json(index).get("weight_map", {}).values()))
        if not shards or any(Path(shard).name != shard for shard in shards):
            raise InputError(f"{index} does not list shards in its own folder; copy or download the model again")
        return shards

    def _fetched(self, file: str) -> Path:
        path = self.folder / file
        if not path.is_file():
            self.download(file)
        if not path.is_file():
            raise InputError(f"{path} is missing; copy or download the model again")
        return path
