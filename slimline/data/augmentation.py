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
# For distillation, half of the rows are changed far more, since it is the doubtful ones that teach.
MOST_SIMILAR_SHARE = 0.4  # of such a row's tokens, that similar ones replace
CANDIDATES = 2000  # random tokens of the vocabulary, of which the most similar is taken
MOST_REWEIGHTING = 4  # how much more or less often a length may be drawn than it occurs


class AugmentedText:
    """A model has learnt its training rows by heart, so they alone would not show how it treats new text."""

    def __init__(self, data: TaskData, tokenizer: Tokenizer | None = None, stream: int = 0) -> None:
        """Each `stream` gives other text, whatever was drawn before."""
        self.signature, self._stream, self._tokenizer = data.signature, stream, tokenizer
        self._random = np.random.default_rng(data.options.seed + stream)
        dev = data.task.evaluator.encode(data.task.splits.dev.sample(SAMPLED_ROWS, data.options.seed).take())
        self.subwords: Subwords | None = None
        self._features = data.with_joined_rows(self._as_long_as_dev(data, dev))
        if any(output.kind.per_token for output in data.task.outputs):
            whole_dev = data.task.evaluator.encode(data.task.splits.dev.take())  # as for `best/`
            self.subwords = find_subwords(tokenizer, data.task.outputs, whole_dev)
            self._features = (with_every_word_read(feature, self.subwords) for feature in self._features)

    def _as_long_as_dev(self, data: TaskData, dev: Sequence[Feature]) -> Iterator[Feature]:
        """Yield training features, passing over some so that their lengths are spread as the dev file's are."""
        features = data.endless_features(self._stream)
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
        return _with_ids(drawn, words)

    def batches(self, tokens: int, embeddings: np.ndarray | None = None) -> Iterator[Batch]:
        """Yield batches of about `tokens` tokens in random order, each of features of like length.

        With the model's `embeddings`, they also have tokens that the training text lacks.
        """
        while True:
            pool = self.sample(POOL_TOKENS)
            if embeddings is not None and self._tokenizer:
                pool[::2] = self._perturbed(pool[::2], embeddings, self._tokenizer)
            yield from map(self.signature.collate, shuffled_groups(pool, tokens, self._random))

    def _perturbed(self, features: Sequence[Feature], embeddings: np.ndarray, tokenizer: Tokenizer) -> list[Feature]:
        """Splice spans of other rows in, unless outputs go by position, and replace tokens with similar ones."""
        random, rows = self._random, [np.array(feature.inputs["input_ids"]) for feature in features]
        special = [*tokenizer.get_added_tokens_decoder(), *{end for row in rows for end in (row[0], row[-1])}]
        for row in () if any(output.per_position for output in self.signature.outputs) else rows[::2]:
            other = rows[random.integers(len(rows))]
            size = random.integers(min(len(row), len(other)))
            ours, theirs = (ids[random.integers(len(ids) - size) :][:size] for ids in (row, other))
            ours[:] = np.where(np.isin(ours, special) | np.isin(theirs, special), ours, theirs)
        words, lengths = np.concatenate(rows), [*map(len, rows)]
        shares = np.repeat(random.uniform(0, MOST_SIMILAR_SHARE, len(rows)), lengths)
        changed = (random.random(len(words)) < shares) & ~np.isin(words, special)
        candidates = np.setdiff1d(random.integers(tokenizer.get_vocab_size(), size=CANDIDATES), special)
        centre = embeddings[candidates].mean(axis=0)
        directions = embeddings[candidates] - centre
        directions /= np.linalg.norm(directions, axis=1, keepdims=True) + 1e-12
        similarities = (embeddings[words[changed]] - centre) @ directions.T
        words[changed] = candidates[np.where(words[changed, None] == candidates, -np.inf, similarities).argmax(axis=1)]
        return _with_ids(features, words)


def _with_ids(features: Sequence[Feature], ids: np.ndarray) -> list[Feature]:
    """Return the features without their labels, and with these `ids`, which follow each other."""
    pairs = zip(features, np.split(ids, np.cumsum([*map(length, features)])[:-1]), strict=True)
    return [Feature(0, {**f.inputs, "input_ids": row.tolist()}, read=f.read) for f, row in pairs]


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
