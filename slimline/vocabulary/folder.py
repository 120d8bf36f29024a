"""The folder of a cut model, which appears whole or not at all."""

from __future__ import annotations

import pickle
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from compression_core.errors import InputError
from compression_core.models.source import refuse_strays
from compression_core.models.weights import PADDLE_WEIGHTS
from slimline.storage.output_folder import OutputFolder, make_folder

FILES = (PADDLE_WEIGHTS, "vocab.txt", "tokenizer.json", "tokenizer_config.json", "config.json")


def check_folder(path: Path, source: Path | None = None) -> None:
    """Raise unless a cut of the model in `source` may be written to `path`."""
    if source is not None and path.resolve().is_relative_to(source.resolve()):
        raise InputError(f"--output_dir lies in the model's folder {source}, which is never written to; choose another")
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file; give --output_dir the name of a folder")
    refuse_strays(path, FILES)


def listed_folder(path: Path, *, overwrite: bool) -> OutputFolder:
    """Return the folder of the command's cut, which replaces only what a manifest lists, and only on request."""
    folder = OutputFolder(path, "cut-embeddings", FILES, overwrite)
    if folder.files and not overwrite:
        raise InputError(f"{path} already holds a cut; choose another --output_dir, or pass --overwrite_output_dir")
    return folder


@contextmanager
def writing_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder to write `FILES` in. If the block succeeds, they move to `path`."""
    existed = path.is_dir()
    make_folder(place := path if existed else path.parent)
    with tempfile.TemporaryDirectory(prefix=".writing-", dir=place) as staging:
        (staged := Path(staging) / "files").mkdir()
        yield staged
        if not existed:
            staged.rename(path)
            return
        # The config goes first and comes back last, so that a mixture of old and new never opens as a model.
        (path / FILES[-1]).unlink(missing_ok=True)
        for name in FILES:
            (staged / name).replace(path / name)


def save_weights(weights: Mapping[str, np.ndarray], folder: Path) -> None:
    with (folder / PADDLE_WEIGHTS).open("wb") as file:
        pickle.dump(dict(weights), file, protocol=4)  # Paddle's own format
