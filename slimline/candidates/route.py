"""A cascade's exit rule: the stage at which each row exits, and what that should save."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from compression_core.batches import Arrays, Runner
from slimline.evaluation.rescaling import Rescalings, rescaled


def confidence(logits: np.ndarray, temperature: float) -> np.ndarray:
    """Return each row's largest probability, in the precision that the graph has."""
    scaled = logits.astype(np.float32) / np.float32(temperature)
    return 1 / np.exp(scaled - scaled.max(axis=1, keepdims=True)).sum(axis=1)


def row_confidences(
    rows: Sequence[np.ndarray], ids: Sequence[Any], temperature: float, ignored_ids: Sequence[int] = ()
) -> np.ndarray:
    """Return the confidence of each row, given its logits and its token ids without padding.

    A tagger's is the mean over its tokens, in which `ignored_ids` count as 1. What a row gains from a later stage
    grows with the sum of its tokens' uncertainties, and what it costs there with its length.
    """
    confidences = confidence(np.vstack(rows), temperature)
    if rows[0].ndim == 1:
        return confidences
    lengths = np.array([*map(len, rows)])
    uncertainty = np.where(np.isin(np.concatenate(ids), ignored_ids), np.float32(0), 1 - confidences)
    return 1 - np.add.reduceat(uncertainty, np.cumsum(lengths) - lengths) / lengths.astype(np.float32)


def exit_stages(confidences: Sequence[np.ndarray], threshold: float) -> np.ndarray:
    """Return the first stage at which each row is strictly above `threshold`, or else the stage after all these."""
    confident = [values > np.float32(threshold) for values in confidences]
    return np.argmax([*confident, np.ones_like(confident[0])], axis=0)


def by_exit(arrays: Sequence[np.ndarray], exits: np.ndarray) -> np.ndarray:
    """Return each row from the array of the stage that it exits at."""
    return np.stack(arrays)[exits, np.arange(len(exits))]


def expected_acceleration(cumulative: Sequence[float], counts: Sequence[int] | np.ndarray, baseline: float) -> float:
    """Return the baseline's cost over the mean cost of a row, given what exiting at each stage has cost."""
    return float(baseline / np.average(cumulative, weights=counts))


@dataclass(frozen=True)
class Route:
    """Saved stages, and the rule between them."""

    paths: tuple[Path, ...]
    temperatures: tuple[float, ...]  # that each stage's logits are divided by for its confidence; the last one's is 1
    threshold: float
    mode: str = "cascade"
    ignored_ids: tuple[int, ...] = ()  # of tokens whose tags are no part of a prediction
    rescalings: Rescalings = ()  # what takes each stage's logits to the original's scale
    max_length: int | None = None  # the most tokens of a row that may exit early
    dropped: tuple[int, ...] = ()  # the stages that are left out, because no dev row exits there

    @property
    def used(self) -> Sequence[int]:
        """The stages that can run."""
        every = range(len(self.paths))
        return {"small": every[:1], "big": every[-1:]}.get(self.mode, [i for i in every if i not in self.dropped])

    @property
    def settings(self) -> dict[str, Any]:
        """The `cascade` of `best/config.json`."""
        rule = {"confidence_threshold": self.threshold} if self.mode == "cascade" else {}
        return {"infer_mode": self.mode, **rule, "temperatures": list(self.temperatures)}

    def exits(self, confidences: Sequence[np.ndarray]) -> np.ndarray:
        """Return the stage at which each row exits, given its confidence at each early stage."""
        *early, last = used = self.used
        if not early:
            return np.full(len(confidences[0]), last)
        return np.array(used)[exit_stages([confidences[index] for index in early], self.threshold)]

    def _routed(self, logits: Sequence[np.ndarray], inputs: Arrays) -> np.ndarray:
        """Return each row's logits from the stage at which it exits, given those of every stage."""

        def unpadded(rows: np.ndarray) -> list[np.ndarray]:
            return [row[real > 0] for row, real in zip(rows, inputs["attention_mask"], strict=True)]

        ids = unpadded(inputs["input_ids"])
        confidences = [
            row_confidences(unpadded(part) if part.ndim > 2 else [*part], ids, temperature, self.ignored_ids)
            for part, temperature in zip(logits[:-1], self.temperatures, strict=False)
        ]
        short = np.array([*map(len, ids)]) <= (self.max_length or np.inf)
        exits = self.exits([values * short for values in confidences])
        return by_exit(rescaled(logits, self.rescalings or (None,) * len(logits)), exits)

    def reference(self, opened: Callable[[Path], Runner]) -> Runner:
        """Return what the cascade should give, worked out the slow way: every stage runs on every row."""
        runners = [*map(opened, self.paths)]

        def run(inputs: Arrays) -> list[np.ndarray]:
            return [self._routed([runner(inputs)[0] for runner in runners], inputs)]

        return run
