"""Queries made from a corpus, since real ones are scarce."""

from __future__ import annotations

import random
import re
from collections.abc import Mapping, Sequence

LENGTHS = range(30, 150)  # in characters, where no real query shows them
_SENTENCE_START = re.compile(r"^|(?<=[.!?])\s+|(?<=[。！？\n])")
_WORD_START = re.compile(r"^|\s+|(?<=[，。])")
_REST_OF_WORD = re.compile(r"\S{0,15}(?!\S)|")


def synthetic_queries(
    passages: Mapping[str, str], count: int, real: Sequence[str], chance: random.Random
) -> list[tuple[str, str]]:
    """Return up to `count` different spans, as long as the `real` queries are, each with the id of its passage."""
    ids, lengths, made = list(passages), [*map(len, real)] or LENGTHS, dict[str, str]()
    for _ in range(3 * count if ids else 0):
        text, length = passages[id_ := chance.choice(ids)], chance.choice(lengths)
        starts = chance.choice((_SENTENCE_START, _WORD_START)).finditer(text, 0, max(len(text) - length // 2, 0))
        start = chance.choice([match.end() for match in starts])
        rest = _REST_OF_WORD.match(text, min(start + length, len(text)))
        if span := " ".join(text[start : rest.end() if rest else None].split()):
            made.setdefault(span, id_)
        if len(made) == count:
            break
    return list(made.items())
