"""Words: finding them in raw text, and lining them up with a tokenizer's sub-words."""

from __future__ import annotations

import json
import unicodedata
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import regex
from tokenizers import Encoding, Tokenizer, pre_tokenizers, processors

from compression_core.task import IGNORED, Feature, Row

# In place of a word's position or label.
SKIPPED = -1  # the tokenizer drops it, or it has no gold tag: it starts, ends and breaks no entity
JOINED = -2  # the tokenizer reads it as the rest of the word before it

_LETTER = r"[[\p{L}\p{N}\p{M}_]&&[^\p{Han}\p{Hiragana}\p{Katakana}]]"
_JOINER = r"[\-.\&\xad\u200c\u200d\u2060]|['’](?![sS]\b)|(?<=\d)[,:](?=\d)"
# As tagged corpora have them: "U.S.", "Jean-Luc" and "1,000" stay whole; "'s" and punctuation stand alone.
# Nor does a soft hyphen or a zero-width joiner part a word.
_WORD = rf"(?:\p{{Lu}}\.){{2,}}|['’][sS]\b|{_LETTER}+(?:(?:{_JOINER}){_LETTER}+)*|\S"
_UNITS = {"word": regex.compile(_WORD, regex.V1), "character": regex.compile(r"\S"), "space": regex.compile(r"\S+")}


def text_row(text: str, unit: str = "word") -> dict[str, Any]:
    """Return a raw text with the character offsets of its words. Each Chinese character is a word.

    `unit` is `word`, `character` (every character is a word) or `space` (only white space parts words). The last two
    give a list of words, which are tokenised one by one. With the first the row is `raw`, and is tokenised whole.
    """
    spans = [match.span() for match in _UNITS[unit].finditer(text)]
    row = {"text": text, "starts": [start for start, _ in spans], "ends": [end for _, end in spans]}
    return row | {"raw": True} if unit == "word" else row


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


def add_prefix_space(tokenizer: Tokenizer) -> None:
    """Have byte-level BPE, which marks a word's start only after a space, read a first word like any other.

    A list of words needs that. So does raw text, for a head that is trained on such lists.
    """
    if isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel):
        tokenizer.pre_tokenizer.add_prefix_space = True
        if isinstance(tokenizer.post_processor, processors.RobertaProcessing):
            tokenizer.post_processor.add_prefix_space = True


@dataclass(frozen=True)
class Window:
    """One sequence for the model, and the run of a sentence's words whose tags it decides."""

    example: int
    input_ids: list[int]
    first_word: int
    positions: list[int]  # of each of those words' first sub-word, or SKIPPED or JOINED

    def spread(self, word_targets: Sequence[int]) -> list[int]:
        """Return a target for each position, given one for each word of the whole sentence."""
        targets = [IGNORED] * len(self.input_ids)
        for word, position in enumerate(self.positions, self.first_word):
            if position >= 0:
                targets[position] = word_targets[word]
        return targets

    def feature(self, targets: Mapping[str, Any]) -> Feature:
        inputs = {"input_ids": self.input_ids, "token_type_ids": [0] * len(self.input_ids)}
        read = [position for position in self.positions if position >= 0]
        return Feature(self.example, inputs, targets, notes=np.array(self.positions, dtype=np.intp), read=read)


class WordAligner:
    """Cuts sentences into windows within the length limit, in which no word is read twice.

    The ids are those of `transformers`: for a raw text as it stands, and for a list with `is_split_into_words`.
    """

    def __init__(self, tokenizer: Tokenizer, max_length: int, whole_texts: bool = False) -> None:
        """Without `whole_texts`, a raw text is tokenised as a list of its words too."""
        self._for_text = self._for_words = tokenizer
        self._whole_texts = whole_texts
        content = json.loads(tokenizer.to_str())
        if (content["pre_tokenizer"] or {}).get("type") == "ByteLevel":  # see `add_prefix_space`
            content["pre_tokenizer"]["add_prefix_space"] = True
            self._for_words = tokenizer.from_str(json.dumps(content))
        self._continuation = getattr(tokenizer.model, "continuing_subword_prefix", None)
        probe = tokenizer.encode(getattr(tokenizer.model, "unk_token", None) or "?")
        inside = [position for position, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        self._opening, self._closing = probe.ids[: inside[0]], probe.ids[inside[-1] + 1 :]
        self._room = max_length - len(self._opening) - len(self._closing)

    def windows(self, rows: Sequence[Row]) -> Iterator[Window]:
        """Yield at least one window for each row, in order."""
        whole = [self._whole_texts and row.get("raw") for row in rows]
        texts = [row["text"] for row, raw in zip(rows, whole, strict=True) if raw]
        lists = [words_of(row) for row, raw in zip(rows, whole, strict=True) if not raw]
        of_texts = iter(self._for_text.encode_batch(texts, add_special_tokens=False))
        of_lists = iter(self._for_words.encode_batch(lists, is_pretokenized=True, add_special_tokens=False))
        for example, row in enumerate(rows):
            encoding = next(of_texts if whole[example] else of_lists)
            firsts = self._firsts_in_text(row, encoding) if whole[example] else self._firsts_in_list(row, encoding)
            yield from self._cut(example, encoding.ids, np.fromiter(firsts, np.intp))

    def gold_tags(self, row: Row) -> list[str | None]:
        """Return a row's standard tags, with None for each word that has none or that the tokenizer drops."""
        tags = list(row["tags"])
        for index, word in enumerate(words_of(row)):
            if (tag := tags[index]) and self._is_dropped(word):
                tags[index] = None
                if tag[0] == "B" and tags[index + 1 : index + 2] in ([f"I{tag[1:]}"], [f"E{tag[1:]}"]):
                    tags[index + 1] = tag  # the entity starts at its next word
        return tags

    def _is_dropped(self, word: str) -> bool:
        """Tell whether a word gives no token, or only SentencePiece's mark for a space."""
        if word.isalnum():
            return False
        return not "".join(self._for_words.encode(word, add_special_tokens=False).tokens).strip("▁")

    def _firsts_in_list(self, row: Row, encoding: Encoding) -> Iterator[int]:
        """Yield the place of each word's first token."""
        firsts = {word: place for place, word in reversed([*enumerate(encoding.word_ids)])}
        for index, word in enumerate(words_of(row)):
            yield SKIPPED if self._is_dropped(word) else firsts.get(index, SKIPPED)

    def _firsts_in_text(self, row: Row, encoding: Encoding) -> Iterator[int]:
        """Yield the same for a raw text, whose tokens need not start and end where its words do."""
        text, offsets, tokens = row["text"], encoding.offsets, encoding.tokens
        ends = [end for _, end in offsets]
        reached = 0  # the end of the last word that has tokens
        for start, end in zip(row["starts"], row["ends"], strict=True):
            place = bisect_right(ends, start)
            is_passed = place == len(ends) or (offsets[place][0] >= end and ends[place] > end)
            if is_passed or self._is_dropped(text[start:end]):
                yield SKIPPED
                continue
            continues = self._continuation and tokens[place].startswith(self._continuation)
            if offsets[place][0] < reached or (continues and not _is_wide(text[start])):
                yield JOINED if continues or any(map(str.isalnum, text[start:end])) else SKIPPED
            else:  # a word's leading space may be a token of its own, and is then its first
                yield place - (place > 0 and tokens[place - 1] in ("▁", "Ġ") and tokens[place][0] not in "▁Ġ")
            reached = end

    def _cut(self, example: int, ids: list[int], firsts: np.ndarray) -> Iterator[Window]:
        # Windows overlap, so that a word beside a cut is tagged with context on both sides.
        margin = self._room // 8
        places = np.maximum.accumulate(np.maximum(firsts, 0))  # a word without tokens goes with the one before it
        word = 0
        while True:
            start = max(0, int(places[word]) - margin) if len(ids) > self._room and len(places) else 0
            end = start + self._room
            stop = len(places) if end >= len(ids) else int(np.searchsorted(places, end - margin))
            own = firsts[word:stop]
            positions = np.where(own < 0, own, own - start + len(self._opening)).tolist()
            yield Window(example, self._opening + ids[start:end] + self._closing, word, positions)
            if (word := stop) == len(places):
                return


def best_per_word(features: Sequence[Feature], logits: Sequence[np.ndarray], count: int) -> list[list[int]]:
    """Return the likeliest label of each word of `count` sentences, from each window's [length, labels].

    A word without a position of its own stays SKIPPED or JOINED.
    """
    labels: list[list[int]] = [[] for _ in range(count)]
    for feature, window_logits in zip(features, logits, strict=True):
        best = window_logits[np.maximum(feature.notes, 0)].argmax(axis=-1)
        labels[feature.example] += np.where(feature.notes < 0, feature.notes, best).tolist()
    return labels


def _is_wide(character: str) -> bool:
    return character > "\u2e7f" and unicodedata.east_asian_width(character) in "WF"
