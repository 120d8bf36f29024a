"""What a cut does to text."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from compression_core.terminal import say, warn
from slimline.vocabulary.pieces import Pieces

MANY_UNKNOWN = 0.01
"""A rise in the share of unknown tokens that draws a warning."""


def describe_effect(
    pieces: Pieces, kept: Sequence[int], texts: Iterable[tuple[Sequence[int], Sequence[int]]], source: str
) -> dict[str, Any]:
    """Return the summary of a cut, from the ids of each text of `source` before and after it."""
    count = changed = 0
    tokens, unknown = [0, 0], [0, 0]
    for before, after in texts:
        sides = list(before), [kept[index] for index in after]
        count += 1
        changed += sides[0] != sides[1]
        for side, ids in enumerate(sides):
            tokens[side] += sum(index not in pieces.markers for index in ids)
            unknown[side] += sum(index == pieces.unknown for index in ids)
    return {
        "size_before": len(pieces.tokens),
        "size_after": len(kept),
        "measured_on": source,
        "texts": count,
        "unknown_rate_before": unknown[0] / max(tokens[0], 1),
        "unknown_rate_after": unknown[1] / max(tokens[1], 1),
        "changed_texts": changed / max(count, 1),
        "length_ratio": tokens[1] / tokens[0] if tokens[0] else 1.0,
    }


def show_effect(effect: Mapping[str, Any]) -> None:
    before, after, source = effect["unknown_rate_before"], effect["unknown_rate_after"], effect["measured_on"]
    say(f"vocabulary: {effect['size_after']:,} of {effect['size_before']:,} tokens kept")
    say(f"  on {effect['texts']:,} texts of {source}:")
    say(f"  unknown tokens: {before:.3%} before, {after:.3%} after")
    changed, growth = effect["changed_texts"], effect["length_ratio"] - 1
    say(f"  {changed:.1%} of the texts change tokens; length changes by {growth:+.1%}")
    if after - before > MANY_UNKNOWN:
        warn(
            f"the cut makes {after - before:.1%} of the tokens of {source} unknown; "
            "give more training text like it, or raise --max_vocab_size"
        )
