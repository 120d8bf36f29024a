"""The version that a run's stored files carry."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from compression_core.errors import InputError

FORMAT_VERSION = 1
"""Of `best/config.json`, `report.json`, `plan.json` and `manifest.json`."""


class NewerFormatError(InputError):
    """A later release wrote the file, which may be sound, and must be left alone."""


def read_versioned(path: Path, remedy: str = "restore it, or run the compression again") -> dict[str, Any]:
    """Return one of our JSON files, refusing one that a later release wrote."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: cannot be read ({error}); {remedy}") from None
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path}: has no format_version, so Slimline did not write it; {remedy}")
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path}: format_version {version} is newer than the {FORMAT_VERSION} that this release reads; "
            "upgrade Slimline"
        )
    return content
