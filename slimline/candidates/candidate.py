"""Candidates, timing them against the original, and the rule that selects one."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from slimline.candidates.route import Route
from slimline.evaluation.drop import Drop
from slimline.evaluation.rescaling import Rescalings
from slimline.evaluation.scorer import Evaluation
from slimline.runtime.session import OnnxRunner
from slimline.runtime.timing import Speed, Workload, time_models

SPEED_TIE, SIZE_TIE = 0.05, 0.001
ROUNDS = 5
UNOPTIMISED = "unoptimised"  # the work of a candidate that runs as the original does
_ENOUGH_SECONDS = 120
_TIMED_TOGETHER = 8  # bounds the memory of the sessions that are open at once


@dataclass(frozen=True)
class Candidate:
    """A saved ONNX file, and how it scored."""

    name: str
    path: Path  # relative to the output folder
    size_bytes: int
    evaluation: Evaluation
    logit_error: float = 0.0  # relative to the original's logits on dev
    details: Mapping[str, Any] = field(default_factory=dict)
    # Equal for candidates that run the same kernels on the same shapes, and so are equally fast.
    timing_key: Hashable = field(default_factory=object)
    rounding_noise: float | None = None  # how far two runtimes may differ, where activations are rounded
    route: Route | None = None  # of a cascade
    rescalings: Rescalings = ()  # that its logits get in `best/`, and had when they were scored
    lost_classes: tuple[str, ...] = ()
    joined: Evaluation | None = None  # a tagger's, on joined rows
    joined_score: float = math.inf  # the original's score, less what this loses on those
    drop: Drop = field(default_factory=Drop)  # on new data
    score_bound: float = math.inf  # the original's score, less the upper bound on that drop

    @property
    def score(self) -> float:
        return self.evaluation.score


def within(floor: float, candidate: Candidate) -> bool:
    """Tell whether a candidate scores at least `floor` on dev, on joined rows and on new data, in every class."""
    least = min(candidate.score, candidate.joined_score, candidate.score_bound)
    return least >= floor - 1e-9 and not candidate.lost_classes


def choose(candidates: Sequence[Candidate], speeds: Mapping[str, Speed], floor: float) -> Candidate:
    """Return the fastest candidate within the floor, or else the fastest.

    Of those within 5% in speed the smallest wins, and of those within 0.1% in size the one closest to the original.
    """
    eligible = [candidate for candidate in candidates if within(floor, candidate)] or candidates
    fastest = max(speeds[candidate.name].throughput for candidate in eligible)
    quick = [c for c in eligible if speeds[c.name].throughput >= (1 - SPEED_TIE) * fastest]
    smallest = min(candidate.size_bytes for candidate in quick)
    small = [candidate for candidate in quick if candidate.size_bytes <= (1 + SIZE_TIE) * smallest]
    return min(small, key=lambda c: (c.logit_error, c.size_bytes))


def time_candidates(
    folder: Path,
    original: Candidate,
    candidates: Sequence[Candidate],
    floor: float,
    workload: Workload,
    threads: int,
    rounds: int = ROUNDS,
) -> dict[str, Speed]:
    """Return the speed of the original and of each candidate, by name.

    Of candidates that do the same work only the smallest is timed, so that noise cannot choose between
    them. Many are first timed in groups, each interleaved with the original, and the fastest are then timed
    together for longer. Times are rescaled by the original's to that last run.
    """
    timed = {c.timing_key: c for c in sorted(candidates, key=lambda candidate: -candidate.size_bytes)}
    baseline = OnnxRunner(folder / original.path, threads)
    ratios = {original.name: Speed(1.0, 1.0, 1.0)}

    def time_together(works: Sequence[Hashable], rounds: int) -> Speed:
        runners = {timed[work].name: OnnxRunner(folder / timed[work].path, threads) for work in works}
        speeds = time_models({original.name: baseline} | runners, workload, rounds, _ENOUGH_SECONDS)
        base = speeds[original.name]
        for candidate in (candidate for candidate in candidates if candidate.timing_key in works):
            ratios[candidate.name] = speeds[timed[candidate.timing_key].name] / base
        return base

    shortlist = list(timed)
    if len(timed) > _TIMED_TOGETHER:
        for start in range(0, len(timed), _TIMED_TOGETHER):
            time_together(shortlist[start : start + _TIMED_TOGETHER], rounds=1)
        shortlist = []
        for _ in range(_TIMED_TOGETHER):  # the best, then the best of the rest, and so on
            shortlist.append(choose([c for c in candidates if c.timing_key not in shortlist], ratios, floor).timing_key)
    base = time_together(shortlist, rounds)
    return {name: ratio * base for name, ratio in ratios.items()}
