"""The version that a run's stored files carry."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from compression_core.errors import InputError

FORMAT_VERSION = 1
"""Of `best/config.json`, `report.json`, `plan.json` and `manifest.json`."""


def read_versioned(path: Path) -> dict[str, Any]:
    """Return one of our JSON files, refusing one that a later release wrote."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: cannot be read ({error}); restore it, or run the compression again") from None
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path}: has no format_version, so Slimline did not write it; check the folder")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path}: format_version {version} is newer than the {FORMAT_VERSION} that this release reads; "
            "upgrade Slimline"
        )
    return content
