"""A cascade of saved stages: its file, its candidate, and its section of the report."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from compression_core.batches import length
from compression_core.cascade.options import CascadeOptions
from compression_core.models.encoder_config import EncoderConfig
from compression_core.pruning.flops import FlopCounter
from compression_core.terminal import warn
from slimline.candidates.candidate import SPEED_TIE, Candidate
from slimline.candidates.cost import CostModel, int8_cost
from slimline.candidates.route import Route, expected_acceleration
from slimline.candidates.store import CandidateStore
from slimline.cascade.graph import cascade_graph
from slimline.cascade.measurement import measure_sweep
from slimline.cascade.sweep import Sweep, log_loss
from slimline.evaluation.rescaling import VALUES_A_KNOT, Rescaling, fit_rescalings
from slimline.evaluation.scorer import Evaluation
from slimline.export.exporter import Saved
from slimline.export.parity import FLOAT_NOISE
from slimline.runtime.session import OnnxRunner
from slimline.runtime.timing import Speed

CASCADE_LOSES = "the cascade is not within the floor, so best/ is a single model"
TIMED_POINTS = 5
TIMED_TOKENS = 4000, 24_000  # the least and the most


@dataclass(frozen=True)
class Stage:
    candidate: Candidate
    evaluation: Evaluation  # with its logits, which a candidate does not keep
    config: EncoderConfig


def stage_costs(stages: Sequence[Stage], costs: CostModel) -> tuple[list[float], str]:
    """Return each stage's cost, and its unit: layers where all are alike, and otherwise operations for a token."""
    configs = [stage.config for stage in stages]
    layers = {(c.hidden_size, c.head_size, *sizes) for c in configs for sizes in zip(c.heads, c.neurons, strict=True)}
    if len(layers) == 1 and not any(config.gates or config.first_layers for config in configs):
        return [len(config.heads) for config in configs], "layers"

    def operations(stage: Stage) -> float:
        own = costs.in_float() if stage.candidate.rounding_noise is None else costs
        return own.total(stage.config, stage.candidate.details.get("tokens", ())) / costs.lengths.mean_length

    return [round(operations(stage)) for stage in stages], "operations"


@dataclass(frozen=True)
class Cascade:
    store: CandidateStore
    stages: Sequence[Stage]
    sweep: Sweep
    threshold: float

    @property
    def options(self) -> CascadeOptions | None:
        """The cascade command's options, or None in `auto`."""
        return self.store.options if isinstance(self.store.options, CascadeOptions) else None

    @property
    def mode(self) -> str:
        return self.options.infer_mode if self.options else "cascade"

    @property
    def with_exits(self) -> bool:
        return self.options.require_exit_distribution if self.options else True

    @functools.cached_property
    def route(self) -> Route:
        """A threshold that the run chose was tested on dev. So it serves only dev's lengths, and only dev's exits."""
        paths, given = tuple(stage.candidate.path for stage in self.stages), self.options and self.options.fixed_route
        route = Route(paths, self.sweep.temperatures, self.threshold, self.mode, self.sweep.ignored_ids)
        exits = route.exits(self.sweep.confidences)
        rescalings = tuple(self._rescaling(stage, exits == index) for index, stage in enumerate(self.stages))
        if given:
            return replace(route, rescalings=rescalings)
        dropped = tuple(index for index in range(len(paths)) if index not in exits)
        longest = max(map(length, self.store.scorer.features))
        return replace(route, rescalings=rescalings, max_length=longest, dropped=dropped)

    def _rescaling(self, stage: Stage, exited: np.ndarray) -> Rescaling | None:
        """Fit a stage's logits to the original's on the dev rows that exit there or, if those are few, on all."""
        rows = np.flatnonzero(exited | (exited.sum() < VALUES_A_KNOT))
        parts = stage.evaluation.logits, self.store.expected_logits, self.store.scorer.features
        found, expected, features = ([part[row] for row in rows] for part in parts)
        return fit_rescalings(found, expected, features, self.store.data.task.outputs)[0]  # type: ignore[arg-type]

    def save(self, prefix: Path) -> Evaluation:
        """Save the cascade, check it against its stages' own files, and score it."""
        store, route = self.store, self.route
        folder, threads = store.folder.path, store.data.options.thread_count
        noise = max(stage.candidate.rounding_noise or FLOAT_NOISE for stage in self.stages)

        def write(staged: Path) -> Saved:
            file = staged.with_suffix(".onnx")
            with_exits = self.with_exits and not store.data.task.outputs[0].per_position  # a tagger has one output
            file.write_bytes(cascade_graph(route, folder, with_exits=with_exits).SerializeToString())
            served = OnnxRunner(file, threads)
            expected = store.parity.run(route.reference(lambda path: OnnxRunner(folder / path, threads)))
            return Saved(served, {"onnxruntime": store.parity.check("the cascade", served, expected, noise)}, noise)

        details = {"stages": [stage.candidate.name for stage in self.stages], "confidence_threshold": route.threshold}
        evaluation = store.add_file(prefix, write, details, route)
        store.candidates[-1] = replace(store.candidates[-1], route=route)
        return evaluation

    def describe(self, evaluation: Evaluation) -> dict[str, Any]:
        """Return the report's `cascade`, but for what has to be timed."""
        route, sweep, count = self.route, self.sweep, len(self.stages)
        lengths = np.array([*map(length, self.store.scorer.features)])
        flops = FlopCounter.for_lengths(lengths, self.store.data.task.head.reads == "first")
        costs, unit = stage_costs(self.stages, CostModel(flops, self.store.options.serve_batch_size, int8_cost()))

        def expected(paid: Sequence[float], exits: np.ndarray) -> float:
            """Operations are paid by the token, and the rows that go on to a later stage are often the long ones."""
            weights = np.bincount(exits, None if unit == "layers" else lengths, minlength=count)
            return expected_acceleration(paid, weights, costs[-1])

        chosen = route.exits(sweep.confidences)
        acceleration = expected([sum(costs[s] for s in route.used if s <= index) for index in range(count)], chosen)
        counts = np.bincount(chosen, minlength=count)
        exits = {value: sweep.exits(value) for value in sorted({*sweep.thresholds, self.threshold}, reverse=True)}
        return {
            "infer_mode": self.mode,
            "confidence_threshold": route.threshold if self.mode == "cascade" else None,
            "stages": [
                {
                    "name": stage.candidate.name,
                    "score": stage.evaluation.score,
                    "temperature": temperature,
                    "cost": cost,
                }
                for stage, temperature, cost in zip(self.stages, route.temperatures, costs, strict=True)
            ],
            "cost_unit": unit,
            "model_layer_num": np.cumsum([len(stage.config.heads) for stage in self.stages]).tolist(),
            **({"eval_exit_distribution": counts.tolist()} if self.with_exits else {}),
            "eval_expected_acceleration": acceleration,
            "eval_expected_saving": 1 - 1 / acceleration,
            "eval_loss": log_loss(*sweep.calibration.predictions(evaluation)),
            **{f"eval_{metric}": score for metric, score in evaluation.scores.items()},
            "sweep": [
                {
                    "threshold": threshold,
                    "score": sweep.score(threshold, self.stages[-1].evaluation),
                    "early_exits": float(np.mean(exits[threshold] < count - 1)),
                    "expected_acceleration": expected(np.cumsum(costs).tolist(), exits[threshold]),
                }
                for threshold in exits
            ],
        }

    def with_sweep_timed(self, section: dict[str, Any], last: Speed, seconds: float) -> dict[str, Any]:
        """Return `section` with a few thresholds timed, in about `seconds`, given the speed of the `last` stage."""
        tokens_per_second, rows = last.throughput * self.store.scorer.mean_length, section["sweep"]
        tokens = int(np.clip(seconds * tokens_per_second / (TIMED_POINTS + 1), *TIMED_TOKENS))
        timed = {rows[index]["threshold"] for index in np.linspace(0, len(rows) - 1, TIMED_POINTS).astype(int)}
        with self.store.stopwatch("timing"):
            gains = measure_sweep(self.store, self.route, timed, tokens)
        return section | {"sweep": [row | {"measured_acceleration": gains.get(row["threshold"])} for row in rows]}


def with_speeds(section: dict[str, Any], original: Speed, last_stage: Speed, cascade: Speed) -> dict[str, Any]:
    """Return the report's `cascade` with those speeds, which were taken together."""
    gain, threshold = cascade.throughput / last_stage.throughput, section["confidence_threshold"]
    if threshold is not None and gain < 1 - SPEED_TIE:
        warn(f"so few rows exit early that the cascade is slower than its last stage, {section['stages'][-1]['name']}")
    speeds = {"original": original, "last_stage": last_stage, "cascade": cascade}
    return section | {
        "measured_acceleration": gain,
        "batch_1_ms": {name: {"mean": speed.latency_ms, "p95": speed.p95_ms} for name, speed in speeds.items()},
        "sweep": [
            row | {"measured_acceleration": gain if row["threshold"] == threshold else row.get("measured_acceleration")}
            for row in section["sweep"]
        ],
    }
