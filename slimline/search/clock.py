"""The time that is left, how long each kind of step should take, and so how much of each there is time for."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from compression_core.models.encoder_config import EncoderConfig
from slimline.search.distillation import STEP_TOKENS

LEAST_STEPS = 15  # a shorter distillation only unsettles the weights
STUDY_BYTES = 1e9
# Until they have been timed: the cost of a token in each step, over its cost in the original on ONNX Runtime.
_PACES = {"study": 4.8, "refit": 1.8, "distil": 4.5}
_SOLVING = 1.5  # the linear algebra of a study or a refit costs as much as this many tokens for each neuron of a layer
_TEACHING = 0.15  # the teacher's cost in distillation, beside that of a student of its own size


def fitting_size(tokens: int, config: EncoderConfig, share: float) -> float:
    """Return the size of a study or a refit of a model that is `share` of the original's work."""
    return float(tokens + _SOLVING * np.mean(config.neurons)) * share


class Clock:
    """A step's time is taken to be its size times the rate at which its kind last went."""

    def __init__(self, started: float, budget: float) -> None:
        self.started, self.budget = started, budget
        self.rates: dict[str, float] = {}  # an "entry" is quantising, saving, scoring and timing one model
        self.closing = 0.0  # the seconds to keep for the end
        self.kept_back = 0.0  # and for a later part of the search

    def set_pace(self, seconds_a_token: float) -> None:
        self.rates = {step: pace * seconds_a_token for step, pace in _PACES.items()} | self.rates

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
        return self.left - self.rates["entry"] - self.closing - self.kept_back

    def study_tokens(self, config: EncoderConfig, share: float, *, needed: bool) -> int:
        """Return the size of sample that a study and its refit have time for, or 0.

        One that is not `needed` must leave time over.
        """
        widest, fixed = max(*config.neurons, 2 * config.hidden_size, 256), fitting_size(0, config, 1)
        affordable = self.spare / ((self.rates["study"] + self.rates["refit"]) * share)
        most = min(8 * widest, int(STUDY_BYTES / (4 * config.hidden_size * (len(config.heads) + 1))))
        tokens = int(np.clip(0.22 * affordable - fixed, 2 * widest, most))
        return tokens if tokens + fixed <= affordable * (1 if needed else 0.6) else 0

    def distilled_tokens(self, seconds: float, share: float) -> float:
        return seconds / (self.rates["distil"] * (share + _TEACHING))

    def spell(self, share: float, delay: float = 0) -> float:
        """Return how long to distil for, `delay` seconds from now, or 0 if that is too short to help.

        Some time is held back where there is enough, for another cut or for another spell.
        """
        spare = self.spare - delay
        seconds = 0.55 * spare if spare > 12 * self.rates["entry"] else spare
        return seconds if self.distilled_tokens(seconds, share) >= LEAST_STEPS * STEP_TOKENS else 0
