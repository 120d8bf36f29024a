"""Telling that `pos` and `neg` are `positive` and `negative`."""

from __future__ import annotations

from collections.abc import Collection


def match_abbreviations(theirs: Collection[str], ours: Collection[str]) -> dict[str, str]:
    """Return which of our names each of theirs stands for, or nothing unless every one has its own."""
    matches = {}
    for name in theirs:
        for fits in (str.__eq__, _is_prefix, _is_contraction):
            if found := [other for other in ours if fits(*sorted((name, other), key=len))]:
                break
        if len(found) != 1:
            return {}
        matches[name] = found[0]
    return matches if len(set(matches.values())) == len(matches) > 1 else {}


def _is_prefix(short: str, full: str) -> bool:
    return short[:1].isalpha() and not short[-1].isdigit() and full.startswith(short)


def _is_contraction(short: str, full: str) -> bool:
    """Tell whether `short` is the first letter of `full` and some of its consonants, as in `ntrl`."""
    rest = iter(full[1:])
    return _is_prefix(short[:1], full) and all(
        letter in "bcdfghjklmnpqrstvwxyz" and letter in rest for letter in short[1:]
    )
