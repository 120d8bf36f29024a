"""A word's later sub-words. A tagger is trained on the first alone, but some decoders read them all.

Pruning spends little or nothing on them, so the served graph gives each its first sub-word's logits.
"""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto
from tokenizers import Tokenizer, decoders, models

from compression_core.batches import read_positions
from compression_core.export.onnx_builder import Builder
from compression_core.task import Feature, Output

_WORD_STARTS = ("▁", "Ġ")  # of SentencePiece, and of byte-level BPE
_LESS_SURE = np.float32(0.99)  # so that a decoder that takes a word's surest sub-word takes its first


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

    def write(self, graph: Builder, logits: str, labels: Sequence[str]) -> str:
        """Write the copying of `logits` [batch, length, labels], in which a B- tag goes on as its I- tag."""
        ids = graph("Min", graph("Cast", "input_ids", to=TensorProto.INT64), np.int64(len(self.continues) - 1))
        after_open = graph("Pad", graph("Slice", graph("Gather", self.is_open, ids), [0], [-1], [1]), [0, 1, 0, 0])
        later = graph("Reshape", graph("And", graph("Gather", self.continues, ids), after_open), [-1])
        starts = graph("Not", later)
        words = graph("Sub", graph("CumSum", graph("Cast", starts, to=TensorProto.INT64), np.int64(0)), np.int64(1))
        firsts = graph("Gather", graph("Reshape", graph("NonZero", starts), [-1]), words)
        rows = graph("Flatten", logits, axis=2)
        copied = graph("Mul", graph("Gather", rows, firsts), _LESS_SURE)
        if (partners := _partners(labels)) != sorted(partners):
            others, inside = graph("Gather", copied, partners, axis=1), np.char.startswith(labels, "I-")
            copied = graph("Where", inside, graph("Max", copied, others), graph("Min", copied, others))
        return graph("Reshape", graph("Where", graph("Unsqueeze", later, [1]), copied, rows), graph("Shape", logits))


def find_subwords(
    tokenizer: Tokenizer | None, outputs: Sequence[Output], features: Sequence[Feature]
) -> Subwords | None:
    """Return the tokenizer's later sub-words, if the task is a tagger that reads none of them in these features."""
    if tokenizer is None or not any(output.kind == "token" for output in outputs):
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


def _partners(labels: Sequence[str]) -> list[int]:
    """Return, for each B- tag, the id of its I- tag, and the other way round. Any other label has its own."""
    ids = {label: index for index, label in enumerate(labels)}
    swaps = {"B-": "I-", "I-": "B-"}
    return [ids.get(swaps.get(label[:2], label[:2]) + label[2:], index) for index, label in enumerate(labels)]
