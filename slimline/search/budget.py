"""The time budget: what is left of it, and how long each step of the search should take.

The steps are "profile" (a sensitivity profile), "prune" (with reconstruction), "distil", and "trial" (quantising,
saving, scoring and timing one model). A model's `cost` is its inference time over the unpruned model's.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from compression_core.models.encoder_config import EncoderConfig
from slimline.search.distillation import STEP_TOKENS
from slimline.search.timer import Timer

MIN_DISTILLATION_STEPS = 15  # fewer only unsettle the weights
PROFILE_BYTES = 1e9  # the most that a profile's activation cache may take
# A step's time for a token, over the original's inference time. The first two give way to measured ones.
_RELATIVE_RATES = {"profile": 4.8, "prune": 1.8, "distil": 4.5}
_SOLVER_TOKENS = 1.5  # the linear algebra of pruning takes as long as this many tokens for each neuron of a layer
_TEACHER_COST = 0.15  # of the teacher's forward pass, relative to a training step of a student of its own size


def pruning_work(tokens: int, config: EncoderConfig, cost: float) -> float:
    """Return the work of profiling or pruning a model on `tokens` tokens, in tokens of the unpruned model."""
    return float(tokens + _SOLVER_TOKENS * np.mean(config.neurons)) * cost


class Budget:
    """A step's time is estimated as its work times that step's rate."""

    def __init__(self, timer: Timer, total: float) -> None:
        self.timer, self.total = timer, total
        # By step, the seconds for a unit of work. The first trial should take as long as the original's did.
        self.rates = {"trial": timer.spent_on("export") + timer.spent_on("scoring")}
        self.for_finishing = 0.0  # the seconds that are kept for the final timing, export and checks
        self.reserved = 0.0  # and for a later phase of the search

    def estimate_rates(self, seconds_per_token: float) -> None:
        """Fill in the rates that have not been measured, from the original's inference time."""
        self.rates = {step: rate * seconds_per_token for step, rate in _RELATIVE_RATES.items()} | self.rates

    @contextmanager
    def measuring(self, step: str, work: float = 1.0) -> Iterator[None]:
        start = self.timer.elapsed()
        yield
        self.rates[step] = (self.timer.elapsed() - start) / work

    @property
    def trial_seconds(self) -> float:
        return self.rates["trial"]

    @property
    def left(self) -> float:
        return self.total - self.timer.elapsed()

    @property
    def available(self) -> float:
        """The seconds that pruning or training one more model may take, leaving time for its trial and the finish."""
        return self.left - self.trial_seconds - self.for_finishing - self.reserved

    def profile_tokens(self, config: EncoderConfig, cost: float, *, first: bool) -> int:
        """Return how many tokens to profile and prune on, or 0 if there is no time for the fewest that will do.

        The aim is about a fifth of the available time. The `first` profile may take all of it, and a later one 60%.
        """
        widest, solver = max(*config.neurons, 2 * config.hidden_size, 256), pruning_work(0, config, 1)
        affordable = self.available / ((self.rates["profile"] + self.rates["prune"]) * cost)
        most = min(8 * widest, int(PROFILE_BYTES / (4 * config.hidden_size * (len(config.heads) + 1))))
        tokens = int(np.clip(0.22 * affordable - solver, 2 * widest, most))
        return tokens if tokens + solver <= affordable * (1 if first else 0.6) else 0

    def distillation_tokens(self, seconds: float, cost: float) -> float:
        """Return how many tokens a student gets through in `seconds`."""
        return seconds / (self.rates["distil"] * (cost + _TEACHER_COST))

    def distillation_seconds(self, cost: float, delay: float = 0) -> float:
        """Return the length of a distillation round that starts in `delay` seconds, or 0 if too short to help.

        Where time is plentiful, nearly half of it is left for more pruning or another round.
        """
        available = self.available - delay
        seconds = 0.55 * available if available > 12 * self.trial_seconds else available
        return seconds if self.distillation_tokens(seconds, cost) >= MIN_DISTILLATION_STEPS * STEP_TOKENS else 0
