"""The time budget: what is left of it, and how long each step of the search should take.

The steps are "profile" (a sensitivity profile), "prune" (with reconstruction), and "trial" (quantising, saving, scoring
and timing one model). A model's `cost` is its inference time over the unpruned model's. Only the plan reads this.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from compression_core.models.encoder_config import EncoderConfig
from slimline.search import constants
from slimline.search.timer import Timer

PROFILE_BYTES = 1e9  # the most that a profile's activation cache may take
# A step's time for a token, over the original's inference time. The first two give way to measured ones.
_RELATIVE_RATES = {"profile": 3.5, "prune": 1.2, "distil": 4.0}
_SOLVER_TOKENS = 1.5  # the linear algebra of pruning takes as long as this many tokens for each neuron of a layer
_EXPORT_SHARE = 0.25  # of a trial of the unpruned model, which a smaller model's takes too


class Budget:
    """A step's time is estimated as its work times that step's rate."""

    def __init__(self, timer: Timer, total: float, test_share: float) -> None:
        """`test_share` is the time that a model takes on the test file, over that of the original's first scoring."""
        self.timer, self.total = timer, total
        exporting, scoring = timer.spent_on("export"), timer.spent_on("scoring")
        self.rates = {"trial": exporting + scoring}  # by step, the seconds for a unit of work
        # At the end the best model is timed, exported in full and checked, and two models are scored on the test file.
        shares = constants.FINAL_TIMING_SHARE + constants.SLACK
        self.for_finishing = 2 * exporting + 1.4 * test_share * scoring + shares * total

    def estimate_rates(self, seconds_per_token: float) -> None:
        """Fill in the rates that have not been measured, from the original's inference time."""
        self.rates = {step: rate * seconds_per_token for step, rate in _RELATIVE_RATES.items()} | self.rates

    @property
    def left(self) -> float:
        return self.total - self.timer.elapsed()

    @property
    def available(self) -> float:
        return self.left - self.for_finishing

    def seconds(self, step: str, work: float) -> float:
        return self.rates[step] * work

    @contextmanager
    def measuring(self, step: str, work: float) -> Iterator[None]:
        start = self.timer.elapsed()
        yield
        self.rates[step] = (self.timer.elapsed() - start) / work

    def trial_seconds(self, cost: float) -> float:
        return self.seconds("trial", trial_work(cost))

    def profile_tokens(self, config: EncoderConfig) -> int:
        """Return how many tokens to profile and prune on."""
        widest = max(*config.neurons, 2 * config.hidden_size, 256)
        affordable = constants.PROFILE_SHARE * self.available / self.rates["profile"]
        most = min(12 * widest, int(PROFILE_BYTES / (4 * config.hidden_size * (len(config.heads) + 1))))
        return int(np.clip(affordable - pruning_work(0, config, 1), 2 * widest, most))


def pruning_work(tokens: int, config: EncoderConfig, cost: float) -> float:
    """Return the work of profiling or pruning a model on `tokens` tokens, in tokens of the unpruned model."""
    return float(tokens + _SOLVER_TOKENS * np.mean(config.neurons)) * cost


def trial_work(cost: float) -> float:
    return _EXPORT_SHARE + (1 - _EXPORT_SHARE) * cost
