"""What the tools read in a model card, and add to it. Its front matter has one line of JSON for them."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from compression_core.errors import InputError
from slimline.storage.output_folder import replace_file

CARD = "README.md"
_NOTE = "\n**The cascade's threshold has since been set to {:g}**, which the figures above do not reflect.\n"


def read_metadata(folder: Path) -> dict[str, Any]:
    """Return what the card records of the original and the floor; nothing for a folder that has no card of ours."""
    path = folder / CARD
    line = re.search(rb"^slimline: (\{.*\})\s*$", path.read_bytes(), re.MULTILINE) if path.is_file() else None
    try:
        return json.loads(line[1]) if line else {}
    except ValueError as error:
        raise InputError(f"{path}: its slimline line is not JSON ({error}); restore it, or remove it") from None


def note_threshold(folder: Path, threshold: float) -> None:
    if read_metadata(folder):
        earlier = re.escape(_NOTE.partition("{")[0].encode()) + rb".*\n"
        replace_file(
            folder / CARD, re.sub(earlier, b"", (folder / CARD).read_bytes()) + _NOTE.format(threshold).encode()
        )
