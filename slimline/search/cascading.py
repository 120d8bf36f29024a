"""Choosing a cascade of two or three of a search's models, and its threshold.

Every choice is first ranked without labels, by its cost and its divergence from the original. Only the Pareto frontier
of those is tested against the floor.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from compression_core.batches import length
from compression_core.cascade.options import CascadeOptions
from compression_core.outputs import softened
from slimline.candidates.candidate import SPEED_TIE
from slimline.candidates.route import exit_stages, row_confidences
from slimline.cascade.assembly import Cascade, Stage
from slimline.cascade.sweep import Calibration, Sweep, thresholds_between
from slimline.data.subwords import find_subwords
from slimline.evaluation.rescaling import rescaled
from slimline.search import constants
from slimline.search.trials import Trial, Trials

MAX_WINDOWS = 1.1  # for a mean row; the sweep cannot score a row whose windows exit at different stages
TEMPERATURE_FACTORS = 1, 0.6, 1.6  # for a middle stage, which stand in for a threshold of its own
COST_STEP = 0.03
SWEEP_SHARE = 0.02  # of the budget, for timing other thresholds, where the command asks for a cascade


def can_cascade(trials: Trials) -> bool:
    """A cascade's threshold is chosen from the scores of single rows, which a user's own score does not give."""
    store = trials.store
    tallies, windows = store.original.evaluation.tallies, len(store.scorer.features)
    return store.data.task.can_route and tallies is not None and windows <= MAX_WINDOWS * len(tallies)


@dataclass(frozen=True)
class Choice:
    stages: tuple[Trial, ...]
    temperatures: tuple[float, ...]
    threshold: float
    cost: float
    divergence: float


class CascadeSearch:
    def __init__(self, trials: Trials) -> None:
        self.trials, self.store, self.options = trials, trials.store, trials.options
        self.requested = self.options if isinstance(self.options, CascadeOptions) else None
        features = self.store.scorer.features
        self.calibration = Calibration(self.store.scorer, self.store.original.evaluation)
        self.lengths, self.ignored_ids = np.array([*map(length, features)]), self._ignored_ids()
        self._temperature = functools.cache(lambda trial: self.calibration.temperature(_stage(trial).evaluation))
        self._confidences = functools.cache(self._measure_confidences)
        self._divergences = functools.cache(self._measure_divergences)
        self._expected = self._probabilities(self.store.original.evaluation.logits)

    def next_cascade(self) -> Trial | None:
        """Save the best cascade, if it should beat the best model so far. After one that missed, it is a safer one."""
        trials, frontier = self.trials, self._frontier()
        missed = [trial for trial in trials.all if trial.stages]
        if target := self.options.target_speedup:
            margin = constants.MIN_GAIN ** (1 + len(missed))
            choice = next((c for c in frontier if 1 / c.cost >= margin * target), frontier[-1] if frontier else None)
        else:
            safer = [c for c in frontier if all(c.cost > (1 + SPEED_TIE) * trial.cost for trial in missed)]
            to_beat = (1 - SPEED_TIE) * trials.best().cost if safer and not self.requested else math.inf
            faster = [c for c in safer if c.cost < to_beat]
            choice = next(filter(self._passes, reversed(faster)), faster[0] if faster and self.requested else None)
        return self._save(choice) if choice else None

    def _passes(self, choice: Choice) -> bool:
        return self._sweep(choice).is_within_floor(choice.threshold, _stage(choice.stages[-1]).evaluation)

    def _sweep(self, choice: Choice) -> Sweep:
        early = [_stage(trial).evaluation for trial in choice.stages[:-1]]
        return Sweep(self.store, self.calibration, early, choice.temperatures, self.ignored_ids)

    def _save(self, choice: Choice) -> Trial:
        cascade = Cascade(self.store, [*map(_stage, choice.stages)], self._sweep(choice), choice.threshold)
        section = cascade.describe(cascade.save(self.trials.next_folder / "cascade"))
        if self.requested:
            last_speed = choice.stages[-1].relative_speed * self.trials.original_speed
            section = cascade.with_sweep_timed(section, last_speed, SWEEP_SHARE * self.options.budget_seconds)
        names = tuple(trial.name for trial in choice.stages)
        return Trial(self.store.candidates[-1], ", then ".join(names), choice.cost, stages=names, section=section)

    # Ranking the choices

    def _frontier(self) -> list[Choice]:
        """Return the choices that no other beats in both cost and divergence, the dearest first.

        A third stage makes the file larger, so it counts as a little dearer.
        """
        frontier: list[Choice] = []
        choices = (choice for stages in self._stages() for choice in self._choices(stages))
        for choice in sorted(choices, key=lambda c: (c.cost * (1 + SPEED_TIE) ** len(c.stages), c.divergence)):
            if not frontier or choice.divergence < frontier[-1].divergence:
                frontier.append(choice)
        # Of those within a few per cent in cost, only the safest is tested.
        by_cost = {round(math.log(choice.cost) / COST_STEP): choice for choice in frontier}
        return sorted(by_cost.values(), key=lambda choice: -choice.cost)

    def _stages(self) -> Iterator[tuple[Trial, ...]]:
        """Yield the series of models in which each costs at least half as much again as the one before."""
        models = sorted((trial for trial in self.trials.all if trial.stage), key=lambda trial: trial.cost)
        lasts = [m for m in models if self.options.target_speedup or self.trials.meets_goal(m)] or models[-1:]
        fixed = self.requested and self.requested.fixed_route
        series = [
            stages
            for count in ((2,) if fixed else (2, 3))
            for stages in itertools.combinations(models, count)
            if stages[-1] in lasts and all(1.5 * a.cost <= b.cost for a, b in itertools.pairwise(stages))
        ]
        yield from series or [(models[0], models[-1])] * bool(self.requested)

    def _choices(self, stages: tuple[Trial, ...]) -> Iterator[Choice]:
        """Unless the command asks for a cascade, some dev row exits at every stage."""
        divergences, rows = np.stack([*map(self._divergences, stages)]), np.arange(len(self.lengths))
        paid, requested = np.cumsum([trial.cost for trial in stages]), self.requested
        for factor in TEMPERATURE_FACTORS if len(stages) > 2 else (1,):
            first, *middle = map(self._temperature, stages[:-1])
            temperatures = (first, *(round(factor * temperature, 4) for temperature in middle), 1.0)
            confidences = [*map(self._confidences, stages[:-1], temperatures)]
            thresholds = thresholds_between(confidences)
            if requested and requested.fixed_route:
                given = requested.confidence_threshold
                thresholds = [float(requested.infer_mode == "big") if given is None else given]
            for threshold in thresholds:
                exits = exit_stages(confidences, threshold)
                if np.bincount(exits, minlength=len(stages)).all() or (requested and len(stages) == 2):
                    cost = float(np.average(paid[exits], weights=self.lengths))
                    yield Choice(stages, temperatures, threshold, cost, float(divergences[exits, rows].mean()))

    def _measure_confidences(self, trial: Trial, temperature: float) -> np.ndarray:
        ids = [feature.inputs["input_ids"] for feature in self.store.scorer.features]
        return row_confidences([row for (row,) in _stage(trial).evaluation.logits], ids, temperature, self.ignored_ids)

    def _measure_divergences(self, trial: Trial) -> np.ndarray:
        """Return each feature's squared distance from the original's probabilities, as the model is served."""
        logits = np.vstack([row for (row,) in _stage(trial).evaluation.logits])
        found = self._probabilities([rescaled([logits], trial.candidate.rescalings or (None,))])
        distances = ((found - self._expected) ** 2).sum(axis=1) * self.calibration.read
        counts = self.lengths if self.store.data.task.outputs[0].per_position else np.ones_like(self.lengths)
        return np.add.reduceat(distances, np.cumsum(counts) - counts)

    @staticmethod
    def _probabilities(logits: list[tuple[np.ndarray, ...]]) -> np.ndarray:
        return softened(np.vstack([row for (row,) in logits]))

    def _ignored_ids(self) -> tuple[int, ...]:
        """Return the ids of a tagger's special tokens and later sub-words, whose confidence does not matter."""
        outputs, features = self.store.data.task.outputs, self.store.scorer.features
        if not outputs[0].per_position:
            return ()
        ids, subwords = (
            features[0].inputs["input_ids"],
            find_subwords(self.trials.selector.source.tokenizer, outputs, features),
        )
        return ids[0], ids[-1], *(np.flatnonzero(subwords.continues).tolist() if subwords and subwords.by_id else ())


def _stage(trial: Trial) -> Stage:
    assert trial.stage is not None
    return trial.stage
