"""One sentence as a file has it, before its tags are matched to the model's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

WORD_COLUMNS = ("tokens", "words", "token", "word", "form", "chars", "text", "sentence", "text_a")
TAG_COLUMNS = ("ner_tags", "ner", "tags", "tag", "labels", "label", "ner_tag", "ner_labels", "bio", "slots")


@dataclass(frozen=True)
class Sentence:
    row: dict[str, Any]  # its text, and where its words start and end
    tags: Sequence[str] | None = None
    numbers: Sequence[int] = ()  # the row of the file that holds each tag


@dataclass(frozen=True)
class Request:
    """What the user said about a file, and what the model says."""

    path: Path
    word_column: str | None = None
    tag_column: str | None = None
    labels: bool = True  # whether to read tags at all
    known: frozenset[str] = frozenset()  # the model's labels, in lower case
    unit: str = "word"  # how raw text is split
