"""Timing models against each other. They take turns on each batch, so that drift hits all alike."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from compression_core.batches import Batch, Runner, Signature, length
from compression_core.task import Feature
from slimline.console import progress


@dataclass(frozen=True)
class Speed:
    latency_ms: float  # the mean for one sequence at batch 1
    throughput: float  # sequences a second, at the serving batch size

    def __truediv__(self, base: Speed) -> Speed:
        """Return both figures as ratios, which hold from one run to the next."""
        return Speed(self.latency_ms / base.latency_ms, self.throughput / base.throughput)

    def __mul__(self, base: Speed) -> Speed:
        return Speed(self.latency_ms * base.latency_ms, self.throughput * base.throughput)


@dataclass(frozen=True)
class Workload:
    """A fixed sample of length-sorted batches, and of single sequences."""

    batches: Sequence[Batch]
    singles: Sequence[Batch]


def sample_workload(signature: Signature, features: Sequence[Feature], batch_size: int, tokens: int | None) -> Workload:
    """Return batches of about `tokens` tokens in all, spread evenly over the lengths. None takes them all."""
    ordered = sorted(features, key=length)

    def spread(size: int, budget: int | None, least: int) -> list[Batch]:
        # A short batch would flatter or punish the throughput, so the shortest rows that make one are left out.
        groups = [ordered[i : i + size] for i in range(len(ordered) % size, len(ordered), size)] or [ordered]
        share = 1.0 if budget is None else budget / sum(map(length, ordered))
        count = min(len(groups), max(least, round(share * len(groups))))
        return [signature.collate(groups[(2 * i + 1) * len(groups) // (2 * count)]) for i in range(count)]

    return Workload(spread(batch_size, tokens, 2), spread(1, (tokens or 16_000) // 8, 8))


def time_models(
    runners: Mapping[str, Runner], workload: Workload, rounds: int, enough: float = math.inf
) -> dict[str, Speed]:
    """Return each model's speed, from the median over the rounds of each batch's time.

    After three rounds, no more start once `enough` seconds have been measured.
    """
    # At batch 1 a model runs all its sequences in a row, as a server would, with its weights in the cache.
    turns = [*([batch] for batch in workload.batches), workload.singles]
    seconds = {name: np.zeros((rounds, len(turns))) for name in runners}
    for runner in runners.values():
        runner(workload.batches[-1].inputs)  # the longest batch makes the runtime set its memory aside
    names = list(runners)
    for index in progress(range(rounds * len(turns)), "timing"):
        round_index, turn = divmod(index, len(turns))
        if round_index >= 3 and not turn and sum(times.sum() for times in seconds.values()) >= enough:
            seconds = {name: times[:round_index] for name, times in seconds.items()}
            break
        shift = index % len(names)
        for name in names[shift:] + names[:shift]:
            start = time.perf_counter()
            for batch in turns[turn]:
                runners[name](batch.inputs)
            seconds[name][round_index, turn] = time.perf_counter() - start
    sequences = sum(len(batch.inputs["input_ids"]) for batch in workload.batches)
    # Each time is first set against the others' in the same turn, which removes the machine's drift.
    drift = np.exp(np.mean(np.log(list(seconds.values())), axis=0))
    medians = {name: np.median(times / drift, axis=0) * np.median(drift, axis=0) for name, times in seconds.items()}
    return {
        name: Speed(float(1000 * times[-1] / len(workload.singles)), float(sequences / times[:-1].sum()))
        for name, times in medians.items()
    }


def row_times(runners: Mapping[str, Runner], singles: Sequence[Batch], turn: int = 16) -> dict[str, np.ndarray]:
    """Return each model's milliseconds for each sequence. The models take turns, with a few sequences at a time."""
    times = {name: np.zeros(len(singles)) for name in runners}
    for first in range(0, len(singles), turn):
        for name, runner in runners.items():
            runner(singles[first].inputs)  # brings its weights back into the cache
            for index in range(first, min(first + turn, len(singles))):
                start = time.perf_counter()
                runner(singles[index].inputs)
                times[name][index] = 1000 * (time.perf_counter() - start)
    return times
