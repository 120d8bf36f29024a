"""Words: finding them in raw text, and lining them up with a tokenizer's sub-words."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tokenizers import Encoding, Regex, Tokenizer, pre_tokenizers

from compression_core.task import IGNORED, Feature, Row

_LETTER = r"[[\p{L}\p{N}\p{M}_]&&[^\p{Han}\p{Hiragana}\p{Katakana}]]"
_JOINER = r"[-.&]|['’](?![sS]\b)|(?<=\d)[,:](?=\d)"
# As tagged corpora have them: "U.S.", "Jean-Luc" and "1,000" stay whole; "'s" and punctuation stand alone.
_WORD = rf"(?:\p{{Lu}}\.){{2,}}|['’][sS]\b|{_LETTER}+(?:(?:{_JOINER}){_LETTER}+)*|\S"
_SPLITTERS = {
    "word": pre_tokenizers.Split(Regex(_WORD), "removed", invert=True),
    "character": pre_tokenizers.Split(Regex(r"\S"), "removed", invert=True),
    "space": pre_tokenizers.WhitespaceSplit(),
}


def text_row(text: str, unit: str = "word") -> dict[str, Any]:
    """Return a raw text with the character offsets of its words. Each Chinese character is a word.

    `unit` is `word`, `character` (every character is a word) or `space` (only white space parts words).
    """
    spans = [span for _, span in _SPLITTERS[unit].pre_tokenize_str(text)]
    return {"text": text, "starts": [start for start, _ in spans], "ends": [end for _, end in spans]}


def words_row(words: Sequence[str]) -> dict[str, Any]:
    """Return the text that a list of words spells, with their character offsets. Chinese gets no spaces."""
    by_character = all(len(word) == 1 for word in words) and any(map(_is_wide, words))
    text = ""
    starts: list[int] = []
    ends = []
    for word in words:
        if starts and not (by_character or (_is_wide(text[-1:]) and _is_wide(word[:1]))):
            text += " "
        starts.append(len(text))
        text += word
        ends.append(len(text))
    return {"text": text, "starts": starts, "ends": ends}


def words_of(row: Row) -> list[str]:
    text = row["text"]
    return [text[start:end] for start, end in zip(row["starts"], row["ends"], strict=True)]


@dataclass(frozen=True)
class Window:
    """One sequence for the model, and the run of a sentence's words whose tags it decides."""

    example: int
    input_ids: list[int]
    first_word: int
    positions: list[int]  # of each of those words' first sub-word

    def spread(self, word_targets: Sequence[int]) -> list[int]:
        """Return a target for each position, given one for each word of the whole sentence."""
        targets = [IGNORED] * len(self.input_ids)
        for word, position in enumerate(self.positions, self.first_word):
            targets[position] = word_targets[word]
        return targets

    def feature(self, targets: Mapping[str, Any]) -> Feature:
        inputs = {"input_ids": self.input_ids, "token_type_ids": [0] * len(self.input_ids)}
        return Feature(
            self.example, inputs, targets, notes=np.array(self.positions, dtype=np.intp), read=self.positions
        )


class WordAligner:
    """Cuts sentences into windows within the length limit, in which every word is read exactly once."""

    def __init__(self, tokenizer: Tokenizer, max_length: int) -> None:
        self._tokenizer = tokenizer
        # A word that tokenises to nothing, such as a zero-width space, still needs a position for its tag.
        stand_in = getattr(tokenizer.model, "unk_token", None) or "?"
        probe = tokenizer.encode(stand_in)
        inside = [position for position, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        self._opening, self._closing = probe.ids[: inside[0]], probe.ids[inside[-1] + 1 :]
        self._stand_in = probe.ids[inside[-1]]
        self._room = max_length - len(self._opening) - len(self._closing)

    def windows(self, rows: Sequence[Row]) -> Iterator[Window]:
        """Yield at least one window for each row, in order."""
        # Byte-level BPE marks a word's start only after a space; the other kinds take no notice of it.
        sentences = [[f" {word}" for word in words_of(row)] for row in rows]
        encodings = self._tokenizer.encode_batch(sentences, is_pretokenized=True, add_special_tokens=False)
        for example, (words, encoding) in enumerate(zip(sentences, encodings, strict=True)):
            yield from self._cut(example, *self._sub_words(encoding, len(words)))

    def _sub_words(self, encoding: Encoding, word_count: int) -> tuple[list[int], np.ndarray]:
        """Return a sentence's token ids, and the place of each word's first among them."""
        pieces: list[list[int]] = [[] for _ in range(word_count)]
        for token, word in zip(encoding.ids, encoding.word_ids, strict=True):
            pieces[word].append(token)
        ids: list[int] = []
        firsts = []
        for tokens in pieces:
            firsts.append(len(ids))
            ids += tokens or [self._stand_in]
        return ids, np.array(firsts, dtype=np.intp)

    def _cut(self, example: int, ids: list[int], firsts: np.ndarray) -> Iterator[Window]:
        # Windows overlap, so that a word beside a cut is tagged with context on both sides.
        margin = self._room // 8
        word = 0
        while True:
            start = max(0, int(firsts[word]) - margin) if word else 0
            end = start + self._room
            stop = len(firsts) if end >= len(ids) else int(np.searchsorted(firsts, end - margin))
            positions = (firsts[word:stop] - start + len(self._opening)).tolist()
            yield Window(example, self._opening + ids[start:end] + self._closing, word, positions)
            if (word := stop) == len(firsts):
                return


def best_per_word(features: Sequence[Feature], logits: Sequence[np.ndarray], count: int) -> list[list[int]]:
    """Return the likeliest label of each word of `count` sentences, from each window's [length, labels]."""
    labels: list[list[int]] = [[] for _ in range(count)]
    for feature, window_logits in zip(features, logits, strict=True):
        labels[feature.example] += window_logits[feature.notes].argmax(axis=-1).tolist()
    return labels


def _is_wide(character: str) -> bool:
    return character > "\u2e7f" and unicodedata.east_asian_width(character) in "WF"
