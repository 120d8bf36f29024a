"""Each query's best passages by BM25."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import bm25s
import numpy as np
import regex

_TERM = regex.compile(r"\p{Ideographic}|[^\W\p{Ideographic}]+")  # no stemmer or stop list, so any language will do


def top_passages(passages: Mapping[str, str], queries: Sequence[str], count: int) -> list[list[str]]:
    """Return the ids of each query's `count` best passages, the best first."""
    ids, index = list(passages), bm25s.BM25()
    index.index([*map(_terms, passages.values())], show_progress=False)
    rankings = (np.argsort(-index.get_scores(_terms(query)), kind="stable")[:count] for query in queries)
    return [[ids[place] for place in ranking] for ranking in rankings]


def _terms(text: str) -> list[str]:
    return _TERM.findall(text.casefold()) or ["-"]
