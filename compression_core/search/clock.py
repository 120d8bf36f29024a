"""The time that is left, how long each kind of step should take, and so how much of each there is time for."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from compression_core.search.distillation import STEP_TOKENS

LEAST_STEPS = 15  # a shorter distillation only unsettles the weights
# Until they have been timed: the cost of a token in each step, over its cost in the original on ONNX Runtime.
_PACES = {"study": 4.5, "refit": 2.0, "distil": 7.0}
_SOLVING = 4  # the linear algebra of a study or a refit costs as much as this many tokens for each neuron of a layer


def fitting_size(tokens: int, neurons: Sequence[int], share: float) -> float:
    """Return the size of a study or a refit of a model that is `share` of the original's work."""
    return float(tokens + _SOLVING * np.mean(neurons)) * share


class Clock:
    """A step's time is taken to be its size times the rate at which its kind last went."""

    def __init__(self, started: float, budget: float) -> None:
        self.started, self.budget = started, budget
        self.rates: dict[str, float] = {}  # an "entry" is quantising, saving, scoring and timing one model
        self.closing = 0.0  # the seconds to keep for the end

    def set_pace(self, seconds_a_token: float) -> None:
        self.rates |= {step: pace * seconds_a_token for step, pace in _PACES.items()}

    @contextmanager
    def timing(self, kind: str, size: float = 1.0) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.rates[kind] = (time.monotonic() - start) / size

    @property
    def spent(self) -> float:
        return time.monotonic() - self.started

    @property
    def left(self) -> float:
        return self.budget - self.spent

    @property
    def spare(self) -> float:
        """The seconds that one more model may take to make, and still be tried and handed over in time."""
        return self.left - self.rates["entry"] - self.closing

    def study_tokens(self, neurons: Sequence[int], share: float, *, needed: bool) -> int:
        """Return the size of sample that a study and its refit have time for, or 0.

        One that is not `needed` must leave time over.
        """
        widest, fixed = max(*neurons, 256), fitting_size(0, neurons, 1)
        affordable = self.spare / ((self.rates["study"] + self.rates["refit"]) * share)
        tokens = int(np.clip(0.4 * affordable - fixed, 2 * widest, 10 * widest))
        return tokens if tokens + fixed <= affordable * (1 if needed else 0.6) else 0

    def spell(self, share: float, delay: float = 0) -> float:
        """Return how long to distil for, `delay` seconds from now, or 0 if that is too short to help.

        Some time is held back where it can be, for another spell if this one falls short.
        """
        spare, entry = self.spare - delay, self.rates["entry"]
        least = max(LEAST_STEPS * STEP_TOKENS * self.rates["distil"] * share, 0.03 * self.budget)
        seconds = min(0.6 * (spare - entry), max(self.budget / 6, least))
        seconds = seconds if min(seconds, spare - entry - seconds) >= max(least, entry) else spare
        return seconds if seconds >= least else 0
