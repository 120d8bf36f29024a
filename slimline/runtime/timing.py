"""Timing models against each other. They take turns on each batch, so that drift hits all alike."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass

import numpy as np

from compression_core.batches import Batch, Runner, Signature, length
from compression_core.task import Feature
from slimline.console import progress

ROWS_A_TURN = 16  # the least that a model runs on end, as a server would, with its weights in the cache


@dataclass(frozen=True)
class Speed:
    latency_ms: float  # the mean for one sequence at batch 1
    throughput: float  # sequences a second, at the serving batch size
    p95_ms: float  # the 95th percentile at batch 1

    def __truediv__(self, base: Speed) -> Speed:
        """Return the figures as ratios, which hold from one run to the next."""
        return Speed(*(ours / theirs for ours, theirs in zip(astuple(self), astuple(base), strict=True)))

    def __mul__(self, base: Speed) -> Speed:
        return Speed(*(ours * theirs for ours, theirs in zip(astuple(self), astuple(base), strict=True)))


@dataclass(frozen=True)
class Workload:
    """A fixed sample of length-sorted batches, and of single sequences."""

    batches: Sequence[Batch]
    singles: Sequence[Batch]


def sample_workload(signature: Signature, features: Sequence[Feature], batch_size: int, tokens: int | None) -> Workload:
    """Return batches of about `tokens` tokens and single rows of half as many, spread over the lengths.

    None takes them all. Batches of one row are the single rows too, so that batch 1 has one figure.
    """
    ordered = sorted(features, key=length)

    def spread(size: int, budget: int | None, least: int) -> list[Batch]:
        # A short batch would flatter or punish the throughput, so the shortest rows that make one are left out.
        groups = [ordered[i : i + size] for i in range(len(ordered) % size, len(ordered), size)] or [ordered]
        share = 1.0 if budget is None else budget / sum(map(length, ordered))
        count = min(len(groups), max(least, round(share * len(groups))))
        return [signature.collate(groups[(2 * i + 1) * len(groups) // (2 * count)]) for i in range(count)]

    if batch_size == 1:
        return Workload(spread(1, tokens and tokens * 3 // 2, 8), ())
    return Workload(spread(batch_size, tokens, 2), spread(1, tokens and tokens // 2, 8))


def time_models(
    runners: Mapping[str, Runner], workload: Workload, rounds: int, enough: float = math.inf
) -> dict[str, Speed]:
    """Return each model's speed, from the median over the rounds of each batch's time.

    After three rounds, no more start once `enough` seconds have been measured.
    """
    batches, count = [*workload.batches, *workload.singles], len(workload.batches)
    sequences = sum(len(batch.inputs["input_ids"]) for batch in workload.batches)
    batches_a_turn, singles = math.ceil(ROWS_A_TURN * count / sequences), slice(count if workload.singles else 0, None)
    starts = [*range(0, count, batches_a_turn), *range(count, len(batches), ROWS_A_TURN), len(batches)]
    turns, names = [range(*ends) for ends in itertools.pairwise(starts)], list(runners)
    seconds = np.zeros((len(names), rounds, len(batches)))
    for runner in runners.values():
        runner(workload.batches[-1].inputs)  # the longest batch makes the runtime set its memory aside
    for index in progress(range(rounds * len(turns)), "timing"):
        round_index, turn = divmod(index, len(turns))
        if round_index >= 3 and not turn and seconds.sum() >= enough:
            seconds = seconds[:, :round_index]
            break
        for model in np.roll(range(len(names)), -index):
            for batch in turns[turn]:
                start = time.perf_counter()
                runners[names[model]](batches[batch].inputs)
                seconds[model, round_index, batch] = time.perf_counter() - start
    # Each time is first set against the others' in the same round, which removes the machine's drift.
    drift = np.exp(np.log(seconds).mean(axis=0))
    medians = np.median(seconds / drift, axis=1) * np.median(drift, axis=0)
    return {
        name: Speed(
            float(ms[singles].mean()), float(1000 * sequences / ms[:count].sum()), float(np.percentile(ms[singles], 95))
        )
        for name, ms in zip(names, 1000 * medians, strict=True)
    }
