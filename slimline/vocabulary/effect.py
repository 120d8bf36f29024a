"""How a cut changes the tokenisation of a corpus: its unknown tokens and its length."""

from __future__ import annotations

from collections import Counter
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
    before: Counter[int | None] = Counter()
    after: Counter[int | None] = Counter()
    for old_ids, new_ids in texts:
        as_old_ids = [kept[index] for index in new_ids]
        count += 1
        changed += list(old_ids) != as_old_ids
        before.update(index for index in old_ids if index not in pieces.markers)
        after.update(index for index in as_old_ids if index not in pieces.markers)
    return {
        "size_before": len(pieces.tokens),
        "size_after": len(kept),
        "measured_on": source,
        "texts": count,
        "unknown_rate_before": before[pieces.unknown] / max(before.total(), 1),
        "unknown_rate_after": after[pieces.unknown] / max(after.total(), 1),
        "changed_texts": changed / max(count, 1),
        "length_ratio": after.total() / before.total() if before else 1.0,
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
