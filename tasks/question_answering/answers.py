"""Gold answers: the shapes in which files hold them, and where in the context they really are."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from compression_core.data.labels import parse_number


class Gold(NamedTuple):
    text: str
    start: int | None  # as the file gives it, right or wrong


def find_span(golds: Sequence[Gold], context: str) -> tuple[tuple[int, int], list[str]]:
    """Return the characters to train on, or (-1, -1), and `relocated` or `absent` for each misplaced answer."""
    stated, found, faults = [], [], []
    for text, start in golds:
        if start is not None and start >= 0 and context.startswith(text, start):
            end = start + len(text.rstrip())
            stated.append((end - len(text.strip()), end))
        elif span := _nearest(text, start or 0, context):
            found.append(span)
            faults += [] if start is None else ["relocated"]
        else:
            faults.append("absent")
    return (stated or found or [(-1, -1)])[0], faults


def parse_answers(value: Any, start: Any = None) -> list[Gold]:
    """Return the answers in a text, in `{"text", "answer_start"}`, or in lists of or within either.

    Raises ValueError for anything else.
    """
    if isinstance(value, Mapping):
        fields = {str(name).lower(): entry for name, entry in value.items()}
        if fields and "text" not in fields:
            raise ValueError('an answer has no "text"')
        return parse_answers(fields.get("text"), fields.get("answer_start", fields.get("start")))
    starts = iter(start if isinstance(start, list) else [start])
    if isinstance(value, list):
        return [gold for entry in value for gold in parse_answers(entry, next(starts, None))]
    if value is None or not str(value).strip():
        return []
    if (offset := next(starts, None)) in (None, ""):
        return [Gold(str(value), None)]
    number = parse_number(str(offset).replace(",", "."))
    return [Gold(str(value), int(number) if number is not None and number.is_integer() else -1)]


def parse_cell(value: Any, start: Any, context: str, typed: bool) -> list[Gold]:
    """Return the answers in a table's cell, where a text may spell a list or a mapping of them.

    A text that its context holds is one answer, whatever it looks like. So is "[12, 13]" in a `typed` table.
    """
    if (parsed := _literal(value)) is not value:
        are_numbers = isinstance(parsed, list) and {type(entry) for entry in parsed} == {int}
        is_quoted = value.strip() in context and (typed or parsed)  # in CSV, [] means no answer
        parsed = value if is_quoted or (typed and are_numbers) else parsed
    return parse_answers(parsed, _literal(start))


def _nearest(text: str, start: int, context: str) -> tuple[int, int] | None:
    """Return the occurrence nearest to `start`, as whole words and in its own letter case if possible."""
    words = r"\s+".join(map(re.escape, text.split()))
    for pattern in (rf"(?<![A-Za-z0-9]){words}(?![A-Za-z0-9])", words, f"(?i){words}"):
        if spans := [match.span() for match in re.finditer(pattern, context)]:
            return min(spans, key=lambda span: abs(span[0] - start))
    return None


def _literal(value: Any) -> Any:
    """Return the list or mapping that a CSV cell spells in JSON, or as Python and pandas print it."""
    if isinstance(value, str) and re.fullmatch(r"""\s*(\{["'].*\}|\[(["'{].*|[\d, -]*)\])\s*""", value, re.DOTALL):
        plain = re.sub(r"array\((\[.*?\])(?:,\s*dtype=\S+?)?\)(?=\s*[,}])", r"\1", value.strip(), flags=re.DOTALL)
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError):
                return parse(plain)
    return value
