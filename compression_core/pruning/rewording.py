"""Text with words that the training rows lack, for a model that learns from a teacher's answers."""

from __future__ import annotations

import numpy as np

RARE_SHARE = 1 / 2000  # of the text, at most, for a token to count as rare
SWAPPED_SHARE = 0.6  # of the rare tokens, in a mean row
NEIGHBOURS = 24
_AT_ONCE = 128


class Rewording:
    """Swaps rare tokens, which are mostly names and content words, for their neighbours in the word table.

    A small model's confident mistakes are on words that it has never met, and a neighbour still fits its sentence.
    """

    def __init__(self, table: np.ndarray) -> None:
        self._table, self._centre = table, table.mean(axis=0)
        squares = np.einsum("ij,ij->i", table, table) - 2 * (table @ self._centre) + self._centre @ self._centre
        self._norms = np.sqrt(np.maximum(squares, 1e-12))  # with no centred copy of a table that may be huge
        self._known: dict[int, np.ndarray] = {}

    def neighbours(self, ids: np.ndarray) -> np.ndarray:
        """Return a row of the nearest tokens for each, itself among them, by their angle around the table's centre."""
        count, new = min(NEIGHBOURS, len(self._table)), sorted({*ids.tolist()} - self._known.keys())
        for start in range(0, len(new), _AT_ONCE):
            part = new[start : start + _AT_ONCE]
            rows = self._table[part] - self._centre
            closeness = (rows @ self._table.T - (rows @ self._centre)[:, None]) / self._norms
            self._known.update(zip(part, np.argpartition(closeness, -count)[:, -count:].copy(), strict=True))
        return np.array([self._known[token] for token in ids.tolist()], np.int64).reshape(len(ids), count)

    def __call__(self, words: np.ndarray, lengths: list[int], free: np.ndarray, random: np.random.Generator) -> None:
        """Change some of the `free` ones among `words`, which are the ids of rows of those lengths, end to end."""
        rare = free & (np.bincount(words)[words] <= RARE_SHARE * len(words))
        shares = np.repeat(random.uniform(0, 2 * SWAPPED_SHARE, len(lengths)), lengths)
        swapped = rare & (random.random(len(words)) < shares)
        choices = self.neighbours(words[swapped])
        words[swapped] = choices[np.arange(len(choices)), random.integers(choices.shape[1], size=len(choices))]
