"""Gold answers: the shapes in which files hold them, and where in the context they really are."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from compression_core.data.labels import parse_number
from compression_core.terminal import warn

NOWHERE = (-1, -1)


@dataclass(frozen=True)
class Gold:
    text: str
    start: int | None  # as the file gives it, right or wrong


def parse_answers(value: Any, start: Any = None) -> list[Gold]:
    """Return the answers in a value: a text, `{"text", "answer_start"}`, or lists of or within either.

    Raises ValueError for anything else.
    """
    if isinstance(value, Mapping):
        fields = {str(name).lower(): entry for name, entry in value.items()}
        if fields and "text" not in fields:
            raise ValueError('an answer has no "text"')
        return parse_answers(fields.get("text"), fields.get("answer_start", fields.get("start")))
    starts = start if isinstance(start, list) else [start]
    if isinstance(value, list):
        padded = [*starts, *[None] * len(value)]
        return [gold for pair in zip(value, padded, strict=False) for gold in parse_answers(*pair)]
    if value is None or not str(value).strip():
        return []
    return [Gold(str(value), _offset(starts[0] if starts else None))]


def parse_cell(value: Any, start: Any, context: str, typed: bool) -> list[Gold]:
    """Return the answers in a table's cell, where a text may spell a list or a mapping of them.

    A text that its context holds is one answer, whatever it looks like. So is "[12, 13]" in a `typed` table.
    """
    if (spelt := _unquoted(value)) is not value:
        are_numbers = isinstance(spelt, list) and {type(entry) for entry in spelt} == {int}
        is_quoted = value.strip() in context and (typed or spelt)  # in CSV, [] means no answer
        spelt = value if is_quoted or (typed and are_numbers) else spelt
    return parse_answers(spelt, _unquoted(start))


def _unquoted(value: Any) -> Any:
    """Return the list or mapping that a CSV cell spells in JSON, or as Python and pandas print it."""
    if not isinstance(value, str) or not re.fullmatch(r"""\s*(\{["'].*\}|\[(["'{].*|[\d, -]*)\])\s*""", value, re.S):
        return value
    plain = re.sub(r"array\((\[.*?\])(?:,\s*dtype=\S+?)?\)(?=\s*[,}])", r"\1", value.strip(), flags=re.S)
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(plain)
        except (ValueError, SyntaxError):
            continue
    return value


def _offset(value: Any) -> int | None:
    if value is None or value == "":
        return None
    number = parse_number(str(value).replace(",", "."))
    return int(number) if number is not None and number.is_integer() else -1  # just another wrong offset


@dataclass
class Locator:
    """Finds a file's answers in their contexts, and counts those that are not where it says."""

    relocated: int = 0
    absent: int = 0
    lost_questions: int = 0
    places: list[str] = field(default_factory=list)

    def span(self, context: str, golds: Sequence[Gold], place: str) -> tuple[int, int]:
        """Return the characters to train on: an answer at its stated place, or else one found elsewhere."""
        stated, found = [], []
        for gold in golds:
            if gold.start is not None and gold.start >= 0 and context.startswith(gold.text, gold.start):
                end = gold.start + len(gold.text.rstrip())
                stated.append((end - len(gold.text.strip()), end))
                continue
            span = _search(context, gold)
            if span:
                found.append(span)
            if not span or gold.start is not None:
                self.relocated += bool(span)
                self.absent += not span
                self.places.append(place)
        self.lost_questions += bool(golds and not stated and not found)
        return (stated or found or [NOWHERE])[0]

    def report(self, path: Path) -> None:
        if self.places:
            warn(
                f"{path}: {len(self.places):,} answers are not at their offsets, the first in "
                f"{self.places[0]}: {self.relocated:,} relocated, {self.absent:,} nowhere in the context. "
                f"Training skips the {self.lost_questions:,} questions left without one; scores count all"
            )


def _search(context: str, gold: Gold) -> tuple[int, int] | None:
    """Return the occurrence nearest to the stated offset, as whole words and in its own case if possible."""
    text = r"\s+".join(map(re.escape, gold.text.split()))
    for pattern in (rf"(?<![A-Za-z0-9]){text}(?![A-Za-z0-9])", text, f"(?i){text}"):
        if spans := [match.span() for match in re.finditer(pattern, context)]:
            return min(spans, key=lambda span: abs(span[0] - (gold.start or 0)))
    return None
