"""How far to prune a model next: a search for the gain at which its bound on the drop meets the floor."""

from __future__ import annotations

import math

from slimline.search import constants
from slimline.search.sensitivity import PruningConfig, SensitivityProfile
from slimline.search.trials import Trial, Trials


class Bisection:
    """The next gain lies between the highest that has passed and the lowest above it, which has failed."""

    def __init__(self, trials: Trials, base: Trial, aim: float, is_unpruned: bool) -> None:
        """It aims at that share of the allowed drop."""
        self.trials, self.base, self.is_unpruned, self.target = trials, base, is_unpruned, trials.options.target_speedup
        self.allowed = aim * trials.options.max_metric_drop
        self.tried = [trial for trial in trials.all if trial.pruned_from == base.name]
        self.latest = [base, *self.tried][-1]
        self.bounds = {1.0: base.candidate.drop.bound} | {t.gain: t.candidate.drop.bound for t in self.tried}
        self.passed = max((trial.gain for trial in self.tried if self.target or self._passes(trial)), default=1.0)
        self.failed = min((trial.gain for trial in self.tried if trial.gain > self.passed), default=math.inf)

    @property
    def is_over(self) -> bool:
        """A model that is below the floor itself is pruned once, to be a first stage."""
        meets_goal = self.trials.meets_goal
        return meets_goal(self.latest) if self.target else bool(self.tried) and not meets_goal(self.base)

    def next_config(self, profile: SensitivityProfile, least: float) -> PruningConfig | None:
        """Return the next config, if it has at `least` that gain over the fastest that has passed."""
        gain = self._next_gain(profile)
        config = profile.least_divergent(gain)
        return config if gain > self.passed and least * self.passed <= config.gain < self.failed else None

    def _next_gain(self, profile: SensitivityProfile) -> float:
        passed, failed, bound = self.passed, self.failed, max(self.bounds[self.passed], 1e-6)
        if self.target:
            return constants.MIN_GAIN * passed * self.target * self.latest.cost
        if not self.trials.meets_goal(self.base) or (self.is_unpruned and not self.tried):
            return min(constants.FIRST_GAIN ** math.sqrt(self.trials.options.max_metric_drop), constants.MAX_GAIN)
        if failed < math.inf:  # interpolate, but stay off both ends, since the bounds are noisy
            rise = math.log(max(self.bounds[failed], 1e-6) / bound)
            share = math.log(self.allowed / bound) / rise if rise > 0 else 0.5
            return passed * (failed / passed) ** min(max(share, 1 / 3), 2 / 3)
        divergence = self.latest.divergence * (self.allowed / bound) ** constants.BOUND_EXPONENT
        factor = self.latest.saliency_factor if self.tried else constants.SALIENCY_FACTOR
        return min(profile.max_gain((divergence - self.base.divergence) / factor), constants.MAX_GAIN * passed)

    def _passes(self, trial: Trial) -> bool:
        return self.trials.meets_goal(trial) and trial.candidate.drop.bound <= self.allowed / constants.AIM + 1e-9
