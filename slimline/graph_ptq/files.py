"""Finding an exported model's files, before Paddle is imported."""

from __future__ import annotations

import hashlib
from pathlib import Path

from compression_core.errors import InputError


def graph_files(prefix: Path) -> tuple[Path, Path]:
    """Return `prefix.json`, or else the older `prefix.pdmodel`, and `prefix.pdiparams`."""
    older = not Path(f"{prefix}.json").is_file() and Path(f"{prefix}.pdmodel").is_file()
    files = Path(f"{prefix}.{'pdmodel' if older else 'json'}"), Path(f"{prefix}.pdiparams")
    for file in files:
        if not file.is_file():
            raise InputError(
                f"{file}: no such file; export the model with paddle.jit.save, and name the files' prefix, "
                "such as export/model for export/model.json"
            )
    return files


def graph_digest(prefix: Path) -> str:
    digest = hashlib.sha256()
    for file in graph_files(prefix):
        with file.open("rb") as content:
            digest.update(hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()
