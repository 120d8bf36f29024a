"""Choosing the tokens that a cut keeps."""

from __future__ import annotations

import string
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cache

from compression_core.errors import InputError
from slimline.vocabulary.pieces import Pieces

ASCII_SHARE = 0.1
"""The rest of ASCII goes before the corpus's rarest tokens if it takes no more of the room than this."""

SCRIPT_SHARE = 0.01
"""A script with less of the corpus's letters than this gets none of the room that is left."""


def choose_tokens(pieces: Pieces, counts: Mapping[int, int], size: int, required: Iterable[int] = ()) -> list[int]:
    """Return the ids of at most `size` tokens, in their old order.

    First come the special tokens and the corpus's alphabet, then its tokens by `counts`, and then the
    tokenizer's own commonest.
    """
    special = pieces.special | set(required)
    counts = {index: count for index, count in counts.items() if index not in special}
    alphabet = {character for index in counts for character in pieces.stripped(index)}
    kept = special | pieces.byte_tokens | pieces.character_tokens(alphabet)
    if len(kept) > size:
        raise InputError(
            f"--max_vocab_size is {size:,}, but the {len(special):,} special tokens and the "
            f"{len(kept - special):,} that spell the training text's alphabet must stay; give at least {len(kept):,}"
        )
    # Text that is served has capitals, digits and signs that a tidy corpus may lack.
    ascii_tokens = sorted(pieces.character_tokens(string.printable) - kept)
    first = ascii_tokens if len(ascii_tokens) <= ASCII_SHARE * (size - len(kept)) else []
    seen = sorted(counts, key=lambda index: (-counts[index], index))
    for candidates in (first, seen, ascii_tokens, _unseen(pieces, counts)):
        for index in candidates:
            if len(kept) == size:
                break
            if len(needed := pieces.with_parts(index) - kept) <= size - len(kept):
                kept |= needed
    return sorted(kept)


def _unseen(pieces: Pieces, counts: Mapping[int, int]) -> Iterator[int]:
    """Yield the tokens that other text in the corpus's scripts is likeliest to need."""
    yield from pieces.added
    letters: Counter[str] = Counter()
    for index, count in counts.items():
        for script in _scripts(pieces.text(index)):
            letters[script] += count
    scripts = {script for script, count in letters.items() if count >= SCRIPT_SHARE * letters.total()}
    for index in pieces.by_frequency():
        if scripts.issuperset(_scripts(pieces.text(index))) and pieces.can_occur(index):
            yield index


def _scripts(text: str) -> list[str]:
    return [script for character in text if (script := _script(character))]


@cache
def _script(character: str) -> str | None:
    """Return a letter's script, such as LATIN or CJK, with which its name starts. Other characters have none."""
    is_letter = unicodedata.category(character) in ("Lu", "Ll", "Lt", "Lo", "Mc", "Mn")
    return unicodedata.name(character, "?").split()[0] if is_letter else None
