"""Timing a cascade. Its time depends on the text, so more text comes before more rounds."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from compression_core.batches import Runner, length
from slimline.candidates.candidate import ROUNDS, Candidate
from slimline.candidates.route import Route
from slimline.candidates.store import CandidateStore
from slimline.cascade.graph import THRESHOLD_INPUT, cascade_graph
from slimline.runtime.session import OnnxRunner
from slimline.runtime.timing import row_times, sample_workload, time_models

MIN_ROWS = 20


def measure_sweep(
    store: CandidateStore, route: Route, saved: Candidate, thresholds: Iterable[float], tokens: int
) -> tuple[float, dict[float, float]]:
    """Return how many times as fast as its last stage the saved cascade is, and would be at other thresholds."""
    data, features, folder = store.data, store.scorer.features, store.folder.path
    threads, graph = data.options.thread_count, cascade_graph(replace(route, mode="cascade"), folder, tunable=True)
    tunable = OnnxRunner(graph.SerializeToString(), threads)
    del graph

    def at(threshold: float) -> Runner:
        return lambda inputs: tunable({**inputs, THRESHOLD_INPUT: np.array(threshold)})

    runners = {str(threshold): at(threshold) for threshold in thresholds}
    files = {"last": OnnxRunner(folder / route.paths[-1], threads), "saved": OnnxRunner(folder / saved.path, threads)}
    workload = sample_workload(data.signature, features, data.options.serve_batch_size, tokens)
    rounds = int(np.clip(tokens // sum(map(length, features)), 1, ROUNDS))
    speeds = time_models(runners | files, replace(workload, singles=workload.singles[:1]), rounds)
    gains = {name: speed.throughput / speeds["last"].throughput for name, speed in speeds.items()}
    return gains["saved"], {float(name): gains[name] for name in runners}


def measure_latencies(
    store: CandidateStore, models: Mapping[str, Candidate], tokens: int
) -> dict[str, dict[str, float]]:
    """Return each model's mean and 95th percentile at batch 1, in milliseconds."""
    data, scorer = store.data, store.scorer
    count = min(len(scorer.features), max(MIN_ROWS, round(tokens / scorer.mean_length)))
    rows = np.random.default_rng(data.options.seed).choice(len(scorer.features), count, replace=False)
    runners = {name: OnnxRunner(store.folder.path / c.path, data.options.thread_count) for name, c in models.items()}
    times = row_times(runners, [data.signature.collate([scorer.features[row]]) for row in rows])
    return {name: {"mean": float(ms.mean()), "p95": float(np.percentile(ms, 95))} for name, ms in times.items()}
