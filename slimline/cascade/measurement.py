"""Timing a cascade at other thresholds. Its time depends on the text, so more text comes before more rounds."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from compression_core.batches import Runner, length
from slimline.candidates.candidate import ROUNDS
from slimline.candidates.route import Route
from slimline.candidates.store import CandidateStore
from slimline.cascade.graph import THRESHOLD_INPUT, cascade_graph
from slimline.runtime.session import OnnxRunner
from slimline.runtime.timing import sample_workload, time_models


def measure_sweep(store: CandidateStore, route: Route, thresholds: Iterable[float], tokens: int) -> dict[float, float]:
    """Return how many times as fast as its last stage the cascade would be at each threshold."""
    data, features, folder = store.data, store.scorer.features, store.folder.path
    threads, graph = (
        data.options.thread_count,
        cascade_graph(replace(route, mode="cascade", dropped=()), folder, tunable=True),
    )
    tunable = OnnxRunner(graph.SerializeToString(), threads)
    del graph

    def at(threshold: float) -> Runner:
        return lambda inputs: tunable({**inputs, THRESHOLD_INPUT: np.array(threshold)})

    runners = {str(threshold): at(threshold) for threshold in thresholds}
    files = {"last": OnnxRunner(folder / route.paths[-1], threads)}
    workload = sample_workload(data.signature, features, data.options.serve_batch_size, tokens)
    rounds = int(np.clip(tokens // sum(map(length, features)), 1, ROUNDS))
    speeds = time_models(runners | files, replace(workload, singles=workload.singles[:1]), rounds)
    gains = {name: speed.throughput / speeds["last"].throughput for name, speed in speeds.items()}
    return {float(name): gains[name] for name in runners}
