"""An endless supply of unlabelled text to fit on: the training rows, with some of their tokens changed."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from compression_core.batches import Batch, length
from compression_core.job import Job
from compression_core.task import Feature

POOL_TOKENS = 16_000
CHANGED_SHARE = 0.1


class Text:
    """A model has learnt its training rows by heart, so they alone would not show how it treats new text."""

    def __init__(self, job: Job) -> None:
        self.signature, self._random = job.signature, np.random.default_rng(job.options.seed)
        self._features = job.endless_features()

    def sample(self, tokens: int, least: int = 1) -> list[Feature]:
        """Return the next features: at least `least`, then more until they hold `tokens` tokens."""
        drawn: list[Feature] = []
        while tokens > 0 or len(drawn) < least:
            drawn.append(next(self._features))
            tokens -= length(drawn[-1])
        rows = [np.array(feature.inputs["input_ids"]) for feature in drawn]
        markers = list({end for row in rows for end in (row[0], row[-1])})  # such as [CLS] and [SEP]
        words = np.concatenate(rows)
        words = words[~np.isin(words, markers)]
        for row in rows if len(words) else ():
            share = self._random.uniform(0, 2 * CHANGED_SHARE)
            changed = (self._random.random(len(row)) < share) & ~np.isin(row, markers)
            row[changed] = self._random.choice(words, changed.sum())
        return [Feature(0, {**f.inputs, "input_ids": row.tolist()}) for f, row in zip(drawn, rows, strict=True)]

    def batches(self, tokens: int) -> Iterator[Batch]:
        """Yield batches of about `tokens` tokens in random order, each of features of like length."""
        while True:
            groups: list[list[Feature]] = [[]]
            for feature in sorted(self.sample(POOL_TOKENS), key=length):
                if sum(map(length, groups[-1])) >= tokens:
                    groups.append([])
                groups[-1].append(feature)
            yield from (self.signature.collate(groups[index]) for index in self._random.permutation(len(groups)))
