"""Where each row leaves a cascade, and what that should save."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from compression_core.batches import Arrays, Runner


def confidence(logits: np.ndarray, temperature: float) -> np.ndarray:
    """Return each row's largest probability, in the precision that the graph has."""
    scaled = logits.astype(np.float32) / np.float32(temperature)
    return 1 / np.exp(scaled - scaled.max(axis=1, keepdims=True)).sum(axis=1)


def exits(confidences: Sequence[np.ndarray], threshold: float) -> np.ndarray:
    """Return the first stage at which each row is strictly above `threshold`, or else the stage after all these."""
    sure = [values > np.float32(threshold) for values in confidences]
    return np.argmax([*sure, np.ones_like(sure[0])], axis=0)


def by_exit(arrays: Sequence[np.ndarray], places: np.ndarray) -> np.ndarray:
    """Return each row from the array of the stage that it left at."""
    return np.stack(arrays)[places, np.arange(len(places))]


def expected_acceleration(cumulative: Sequence[float], counts: Sequence[int] | np.ndarray, baseline: float) -> float:
    """Return the baseline's cost over the mean cost of a row, given what leaving at each stage has cost."""
    return float(baseline / np.average(cumulative, weights=counts))


@dataclass(frozen=True)
class Route:
    """Saved stages, and the rule between them."""

    paths: tuple[Path, ...]
    temperatures: tuple[float, ...]  # that each stage's logits are divided by; the last one's is 1
    threshold: float
    mode: str = "cascade"

    @property
    def used(self) -> Sequence[int]:
        """The stages that can run."""
        every = range(len(self.paths))
        return {"small": every[:1], "big": every[-1:]}.get(self.mode, every)

    def places(self, logits: Sequence[np.ndarray]) -> np.ndarray:
        """Return where each row leaves, given every stage's logits for all of them."""
        if self.mode != "cascade":
            return np.full(len(logits[0]), self.used[0])
        return exits([*map(confidence, logits[:-1], self.temperatures)], self.threshold)

    def answer(self, logits: Sequence[np.ndarray]) -> np.ndarray:
        calibrated = [part / np.float32(by) for part, by in zip(logits, self.temperatures, strict=True)]
        return by_exit(calibrated, self.places(logits))

    def reference(self, opened: Callable[[Path], Runner]) -> Runner:
        """Return what the cascade should give, worked out the slow way: every stage runs on every row."""
        runners = [*map(opened, self.paths)]

        def run(inputs: Arrays) -> list[np.ndarray]:
            return [self.answer([runner(inputs)[0] for runner in runners])]

        return run
