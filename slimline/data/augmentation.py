"""An endless supply of unlabelled text to fit on: the training rows, with some of their tokens changed."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from tokenizers import Tokenizer

from compression_core.batches import Batch, length, read_positions
from compression_core.task import Feature
from slimline.data.subwords import Subwords, find_subwords, with_every_word_read
from slimline.data.task_data import TaskData, in_groups

POOL_TOKENS = 16_000
CHANGED_SHARE = 0.05
SAMPLED_ROWS = 300
MOST_REWEIGHTING = 4  # how much more or less often a length may be drawn than it occurs


class AugmentedText:
    """A model has learnt its training rows by heart, so they alone would not show how it treats new text."""

    def __init__(self, data: TaskData, tokenizer: Tokenizer | None = None, turn: int = 0) -> None:
        """Each `turn` gives other text, whatever was drawn before."""
        self.signature, self._random, self._turn = data.signature, np.random.default_rng(data.options.seed + turn), turn
        dev = data.task.evaluator.encode(data.task.splits.dev.sample(SAMPLED_ROWS, data.options.seed).take())
        self.subwords: Subwords | None = None
        self._features = data.with_joined_rows(self._as_long_as_dev(data, dev))
        if any(output.kind.per_token for output in data.task.outputs):
            whole_dev = data.task.evaluator.encode(data.task.splits.dev.take())  # as for `best/`
            self.subwords = find_subwords(tokenizer, data.task.outputs, whole_dev)
            self._features = (with_every_word_read(feature, self.subwords) for feature in self._features)

    def _as_long_as_dev(self, data: TaskData, dev: Sequence[Feature]) -> Iterator[Feature]:
        """Yield training features, passing over some so that their lengths are spread as the dev file's are."""
        features = data.endless_features(self._turn)
        seen = list(itertools.islice(features, SAMPLED_ROWS))
        edges = np.quantile([*map(length, dev)], np.arange(1, 6) / 6)
        have, want = (np.bincount(np.searchsorted(edges, [*map(length, f)]), minlength=6) / len(f) for f in (seen, dev))
        odds = np.clip(want / np.maximum(have, 1e-9), 1 / MOST_REWEIGHTING, MOST_REWEIGHTING)
        odds /= odds[have > 0].max()
        for feature in itertools.chain(seen, features):
            if self._random.random() < odds[np.searchsorted(edges, length(feature))]:
                yield feature

    def sample(self, tokens: int, least: int = 1) -> list[Feature]:
        """Return the next features: at least `least`, then more until they hold `tokens` tokens."""
        drawn: list[Feature] = []
        while tokens > 0 or len(drawn) < least:
            drawn.append(next(self._features))
            tokens -= length(drawn[-1])
        rows = [np.array(feature.inputs["input_ids"]) for feature in drawn]
        special = list({end for row in rows for end in (row[0], row[-1])})  # such as [CLS] and [SEP]
        words, read = np.concatenate(rows), np.concatenate([read_positions(feature) for feature in drawn])
        shares = np.repeat(self._random.uniform(0, 2 * CHANGED_SHARE, len(rows)), [*map(len, rows)])
        changed, free = self._random.random(len(words)) < shares, ~np.isin(words, special)
        for like in (free & read, free & ~read):  # a word's first token is replaced by another word's first
            words[changed & like] = self._random.choice(words[like], (changed & like).sum())
        rows = np.split(words, np.cumsum([*map(len, rows)])[:-1])
        pairs = zip(drawn, rows, strict=True)
        return [Feature(0, {**f.inputs, "input_ids": row.tolist()}, read=f.read) for f, row in pairs]

    def batches(self, tokens: int) -> Iterator[Batch]:
        """Yield batches of about `tokens` tokens in random order, each of features of like length."""
        while True:
            yield from map(self.signature.collate, shuffled_groups(self.sample(POOL_TOKENS), tokens, self._random))


def by_length(features: Sequence[Feature], tokens: int) -> list[list[Feature]]:
    """Return the features in groups of like length, each of about `tokens` tokens."""
    ordered = sorted(features, key=length)
    ends = np.cumsum([*map(length, ordered)])
    numbers = (ends - 1) * max(round(ends[-1] / tokens), 1) // ends[-1]
    groups = ([ordered[index] for index in np.flatnonzero(numbers == number)] for number in np.unique(numbers))
    return [part for group in groups for part in in_groups(group, len(group), 2 * tokens)]


def shuffled_groups(features: Sequence[Feature], tokens: int, random: np.random.Generator) -> list[list[Feature]]:
    """Return the groups of `by_length` in random order."""
    groups = by_length(features, tokens)
    return [groups[index] for index in random.permutation(len(groups))]
