"""A word's later sub-words. A tagger is trained on the first alone, but some decoders read them all.

Pruning spends little or nothing on them, so the served graph gives each its first sub-word's logits.
"""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from tokenizers import Tokenizer, decoders, models

from compression_core.batches import read_positions
from compression_core.task import Feature, Output

_WORD_STARTS = ("▁", "Ġ")  # of SentencePiece, and of byte-level BPE


@dataclass(frozen=True)
class Subwords:
    """A token continues a word if its id `continues` one, and the id before it `is_open`."""

    continues: np.ndarray
    is_open: np.ndarray
    # Whether the id alone tells. If not, a word in brackets starts with such an id, so pruning must keep them all.
    by_id: bool

    def later(self, ids: Sequence[int]) -> np.ndarray:
        """Return whether each token of a sequence continues a word."""
        tokens = np.array(ids)
        return np.r_[False, self.continues[tokens[1:]] & self.is_open[tokens[:-1]]]


def find_subwords(
    tokenizer: Tokenizer | None, outputs: Sequence[Output], features: Sequence[Feature]
) -> Subwords | None:
    """Return the tokenizer's later sub-words, if the task is a tagger that reads none of them in these features."""
    if tokenizer is None or not any(output.kind.per_token for output in outputs):
        return None
    vocabulary = tokenizer.get_vocab()
    continues, is_open = np.zeros((2, max(vocabulary.values()) + 2), bool)  # the last stands for all higher ids
    added = tokenizer.get_added_tokens_decoder()
    ordinary = {token: at for token, at in vocabulary.items() if at not in added}
    if by_id := isinstance(tokenizer.model, models.WordPiece):
        for token, at in ordinary.items():
            spaced = unicodedata.east_asian_width(token[-1:] or " ") not in "WF"  # else each character is a word
            continues[at], is_open[at] = spaced and token.startswith(tokenizer.model.continuing_subword_prefix), True
    elif mark := next((mark for mark in _WORD_STARTS if any(token.startswith(mark) for token in ordinary)), None):
        # These mark only spaces, so two letters must meet. Scripts without letter case may have no spaces at all.
        decoder = decoders.ByteLevel() if mark == "Ġ" else decoders.Fuse()
        for token, at in ordinary.items():
            text = decoder.decode([token])
            continues[at], is_open[at] = _is_cased(text[:1]), _is_cased(text[-1:])
    found = Subwords(continues, is_open, by_id)
    read = any((found.later(f.inputs["input_ids"]) & read_positions(f)).any() for f in features)
    return found if continues.any() and not read else None


def with_every_word_read(feature: Feature, subwords: Subwords | None) -> Feature:
    """Return the feature to fit on. Another decoder may read any token that keeps its own logits, as in "Jean-Luc"."""
    ids = feature.inputs["input_ids"]
    own = ~subwords.later(ids) if subwords and subwords.by_id else np.ones(len(ids), bool)
    own[[0, -1]] = False
    return replace(feature, read=np.flatnonzero(own | read_positions(feature)).tolist())


def _is_cased(character: str) -> bool:
    return character.isdigit() or character.lower() != character.upper()
