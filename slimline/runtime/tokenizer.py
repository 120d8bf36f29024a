"""A served folder's tokenizer. Evaluators are written for `tokenizers` 0.x, whose interface 1.x is given here."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import tokenizers

from slimline.runtime.offsets import token_offsets


def tokenizer_from_str(text: str) -> Any:
    kind = TokenizerAdapter if hasattr(tokenizers, "CompiledTokenizer") else tokenizers.Tokenizer
    return kind.from_str(text)


class TokenizerAdapter:
    """As much of 0.x's `Tokenizer` as serving needs, on 1.x's `CompiledTokenizer`."""

    def __init__(self, text: str) -> None:
        content = json.loads(text)
        self._text, self.compiled, self._truncation = text, tokenizers.Tokenizer.from_str(text).compile(), None
        self.model = SimpleNamespace(
            **{key: value for key, value in content["model"].items() if isinstance(value, str)}
        )
        self.is_byte_level = "ByteLevel" in json.dumps(content["pre_tokenizer"])
        self.unknown_id = content["model"].get("unk_id") or self.compiled.token_to_id(
            getattr(self.model, "unk_token", "")
        )
        self.opening = self.compiled.encode("a").ids.index(self._ids("a")[0])  # how many special tokens come first

    @classmethod
    def from_str(cls, text: str) -> TokenizerAdapter:
        return cls(text)

    def to_str(self) -> str:
        return self._text

    def no_padding(self) -> None:
        """Nothing is ever padded."""

    def enable_truncation(self, max_length: int, strategy: str = "longest_first", direction: str = "right") -> None:
        self._truncation = tokenizers.Truncation(max_length, strategy, direction)

    def num_special_tokens_to_add(self, is_pair: bool) -> int:
        return len(self.compiled.encode(("", "") if is_pair else ""))

    def encode(self, text: Any, **settings: bool) -> Encoding:
        return self.encode_batch([text], **settings)[0]

    def encode_batch(
        self, inputs: Sequence[Any], is_pretokenized: bool = False, add_special_tokens: bool = True
    ) -> list[Any]:
        if is_pretokenized:
            assert not add_special_tokens
            by_word = ([*map(self._ids, words)] for words in inputs)
            return [
                SimpleNamespace(
                    ids=[id_ for ids in row for id_ in ids], word_ids=[at for at, ids in enumerate(row) for _ in ids]
                )
                for row in by_word
            ]
        settings = {"add_special_tokens": add_special_tokens, "padding": None, "truncation": self._truncation}
        found = zip(self.compiled.encode_batch(inputs, **settings), inputs, strict=True)
        return [Encoding(self, encoding, given, add_special_tokens) for encoding, given in found]

    def _ids(self, text: str) -> list[int]:
        return self.compiled.encode(text, add_special_tokens=False, padding=None, truncation=None).ids


class Encoding:
    """1.x gives only ids. Where each token came from is worked out on demand, for a text that is not truncated."""

    def __init__(
        self, tokenizer: TokenizerAdapter, encoding: Any, given: str | Sequence[str], has_special: bool
    ) -> None:
        self._tokenizer, self.ids, self.type_ids = tokenizer, encoding.ids, encoding.type_ids
        self._texts, self._has_special = [given] if isinstance(given, str) else given, has_special

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def tokens(self) -> list[str]:
        return [self._tokenizer.compiled.id_to_token(id_) for id_ in self.ids]

    @cached_property
    def sequence_ids(self) -> list[int | None]:
        """A pair is closed by as many special tokens as one text is, and has the rest between its texts."""
        tokenizer, counts = self._tokenizer, [len(self._tokenizer._ids(text)) for text in self._texts]
        opening = tokenizer.opening * self._has_special
        closing = (tokenizer.num_special_tokens_to_add(False) - opening) * self._has_special
        sides: list[int | None] = [None] * len(self)
        sides[opening : opening + counts[0]] = [0] * counts[0]
        if counts[1:]:
            sides[len(self) - closing - counts[1] : len(self) - closing] = [1] * counts[1]
        return sides

    @cached_property
    def offsets(self) -> list[tuple[int, int]]:
        tokenizer, offsets = self._tokenizer, [(0, 0)] * len(self)
        prefix = getattr(tokenizer.model, "continuing_subword_prefix", "")
        for side, text in enumerate(self._texts):
            places = [place for place, found in enumerate(self.sequence_ids) if found == side]
            tokens = [None if self.ids[place] == tokenizer.unknown_id else self.tokens[place] for place in places]
            for place, span in zip(places, token_offsets(text, tokens, prefix, tokenizer.is_byte_level), strict=True):
                offsets[place] = span
        return offsets

    def token_to_chars(self, index: int) -> tuple[int, int]:
        return self.offsets[index]
