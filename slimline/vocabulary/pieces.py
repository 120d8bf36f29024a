"""A tokenizer's vocabulary as data: its special tokens, its single characters, and what each token is built from."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer, decoders, pre_tokenizers

from compression_core.errors import InputError

KINDS = ("WordPiece", "BPE", "Unigram")


class Pieces:
    """The tokens of a WordPiece, BPE or unigram tokenizer, by id."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.content: dict[str, Any] = json.loads(tokenizer.to_str())  # of `tokenizer.json`
        self.model = model = self.content["model"]
        self.kind = model["type"]
        if self.kind not in KINDS:
            raise InputError(f"a {self.kind} tokenizer cannot be cut; use a model with one of {', '.join(KINDS)}")
        if self.kind == "Unigram":
            self.ids = {token: index for index, (token, _) in enumerate(model["vocab"])}
            self.unknown: int | None = model["unk_id"]
        else:
            self.ids = dict(model["vocab"])
            self.unknown = self.ids.get(model["unk_token"])
        self.added = {token["id"]: token for token in self.content["added_tokens"]}
        self.tokens = {index: token for token, index in self.ids.items()}
        self.tokens |= {index: token["content"] for index, token in self.added.items()}
        self.prefix = model.get("continuing_subword_prefix") or ""
        self.suffix = model.get("end_of_word_suffix") or ""
        steps = [*steps_of(self.content["pre_tokenizer"]), *steps_of(self.content["normalizer"])]
        self.byte_level = any(step["type"] == "ByteLevel" for step in steps)

    @cached_property
    def markers(self) -> set[int]:
        """The tokens that the post-processor puts around a text or a pair, such as `[CLS]`."""
        found = set()
        for step in steps_of(self.content["post_processor"]):
            found |= {step[role][1] for role in ("cls", "sep") if role in step}
            found |= {index for entry in step.get("special_tokens", {}).values() for index in entry["ids"]}
        return found

    @property
    def special(self) -> set[int]:
        declared = {index for index, token in self.added.items() if token["special"]}
        return declared | self.markers | ({self.unknown} if self.unknown is not None else set())

    @property
    def byte_tokens(self) -> set[int]:
        """The tokens for single bytes. Such a tokenizer has no unknown token, so a missing one would just vanish."""
        names = pre_tokenizers.ByteLevel.alphabet() if self.byte_level else []
        fallbacks = [f"<0x{byte:02X}>" for byte in range(256)] if self.model.get("byte_fallback") else []
        return self.character_tokens(names) | {self.ids[name] for name in fallbacks if name in self.ids}

    def stripped(self, index: int) -> str:
        """Return a token without a sub-word prefix or suffix, such as `##`."""
        token = self.tokens[index]
        return token.removeprefix(self.prefix).removesuffix(self.suffix) or token

    def text(self, index: int) -> str:
        """Return the characters that a token stands for."""
        return decoders.ByteLevel().decode([self.stripped(index)]) if self.byte_level else self.stripped(index)

    def character_tokens(self, characters: Iterable[str]) -> set[int]:
        """Return the tokens that spell any word of these characters, one character at a time."""
        forms = {f"{a}{one}{b}" for one in characters for a in ("", self.prefix) for b in ("", self.suffix)}
        return {self.ids[form] for form in forms if form in self.ids and self.can_occur(self.ids[form])}

    def can_occur(self, index: int) -> bool:
        """Tell whether any text gives this token. BERT has many that none does, such as `[unused1]` and `##中`."""
        if self.kind != "WordPiece" or index in self.added:
            return True
        text = self.stripped(index)
        text = text if text == self.tokens[index] else text[0] + text
        normalizer, splitter = self.tokenizer.normalizer, self.tokenizer.pre_tokenizer
        normal = normalizer.normalize_str(text) if normalizer else text
        return ([word for word, _ in splitter.pre_tokenize_str(normal)] if splitter else [normal]) == [text]

    def merges(self) -> Iterator[tuple[str, str, str]]:
        """Yield BPE's merges, first to last, each with the token that it makes."""
        for merge in self.model.get("merges", ()):
            left, right = merge.split(" ") if isinstance(merge, str) else merge
            yield left, right, left + right[len(self.prefix) :]

    def with_parts(self, index: int) -> set[int]:
        """Return a token with all those that the tokenizer needs in order to arrive at it."""
        if self.kind == "Unigram" and index not in self.added:
            # Without its characters, an unknown one could change which segmentation is the likeliest.
            return {index} | self.character_tokens(self.tokens[index])
        found, waiting = set(), [index]
        while waiting:
            if (part := waiting.pop()) not in found:
                found.add(part)
                waiting += self._parents.get(part, ())
        return found

    def by_frequency(self) -> list[int]:
        """Return the tokens, the most frequent in the tokenizer's training text first."""
        if self.kind == "Unigram":
            return sorted(self.ids.values(), key=lambda index: -self.model["vocab"][index][1])
        merged = [self.ids[token] for _, _, token in self.merges()]
        # WordPiece records no counts, but its vocabularies list the commoner words first.
        return list(dict.fromkeys([*sorted(set(self.ids.values()) - set(merged)), *merged]))

    @cached_property
    def _parents(self) -> dict[int, list[int]]:
        parents: dict[int, list[int]] = defaultdict(list)
        for left, right, token in self.merges():
            parents[self.ids[token]] += self.ids[left], self.ids[right]
        return parents


def steps_of(stage: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """Yield the steps of a normaliser, pre-tokenizer or post-processor, which may be a sequence of them."""
    if stage and stage["type"] == "Sequence":
        for key in ("normalizers", "pretokenizers", "processors"):
            for step in stage.get(key, ()):
                yield from steps_of(step)
    elif stage:
        yield stage
