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
from compression_core.terminal import warn
from slimline.candidates.candidate import Candidate
from slimline.candidates.route import Route, expected_acceleration
from slimline.candidates.store import CandidateStore
from slimline.cascade.graph import cascade_graph
from slimline.cascade.measurement import measure_latencies, measure_sweep
from slimline.cascade.sweep import OperatingPoint, Sweep, log_loss
from slimline.evaluation.rescaling import VALUES_A_KNOT, Rescaling, fit_rescalings
from slimline.evaluation.scorer import Evaluation
from slimline.export.exporter import Saved
from slimline.export.parity import FLOAT_NOISE
from slimline.runtime.session import OnnxRunner
from slimline.runtime.timing import Speed

CASCADE_LOSES = "the cascade is not within the floor, so best/ is a single model"
TIMED_POINTS = 5
TIMED_TOKENS = 4000, 24_000  # the least and the most
ELEMENTWISE_COST = {True: 400, False: 200}
"""For each value of a token's state, a sublayer's norms, sums and scales take as long as so many multiplications.

The key says whether those are in INT8. They were timed on AVX2.
"""


@dataclass(frozen=True)
class Stage:
    candidate: Candidate
    evaluation: Evaluation  # with its logits, which a candidate does not keep
    config: EncoderConfig


def stage_costs(stages: Sequence[Stage], *, head_reads_cls: bool = True) -> tuple[list[float], str]:
    """Return each stage's cost, and its unit: layers where all are alike, and otherwise operations for a token."""
    configs = [stage.config for stage in stages]
    layers = {(c.hidden_size, c.head_size, *sizes) for c in configs for sizes in zip(c.heads, c.neurons, strict=True)}
    if len(layers) == 1 and not any(config.gates or config.first_layers for config in configs):
        return [len(config.heads) for config in configs], "layers"

    def operations(stage: Stage) -> float:
        config, details = stage.config, stage.candidate.details
        shares = details.get("tokens", [1] * len(config.heads))[: config.cls_only_from(head_reads_cls)]
        passes = 1 + 2 * sum(shares)  # the embeddings make one
        return (
            details["flops"] / 2
            + passes * config.hidden_size * ELEMENTWISE_COST[stage.candidate.rounding_noise is not None]
        )

    return [round(operations(stage)) for stage in stages], "operations"


@dataclass(frozen=True)
class Cascade:
    store: CandidateStore
    stages: Sequence[Stage]
    sweep: Sweep
    point: OperatingPoint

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
        """A threshold that the run chose was tested on dev, so a row that is longer than dev's never exits early."""
        paths = tuple(stage.candidate.path for stage in self.stages)
        route = Route(paths, self.sweep.temperatures, self.point.threshold, self.mode, self.sweep.ignored_ids)
        exits = route.exits(self.sweep.confidences)
        rescalings = tuple(self._rescaling(stage, exits == index) for index, stage in enumerate(self.stages))
        max_length = None if self.options and self.options.fixed_route else max(map(length, self.store.scorer.features))
        return replace(route, rescalings=rescalings, max_length=max_length)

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
        costs, unit = stage_costs(self.stages, head_reads_cls=self.store.data.task.head.reads == "first")
        paid = [costs[index] if self.mode == "big" else sum(costs[: index + 1]) for index in range(count)]
        counts = np.bincount(route.exits(sweep.confidences), minlength=count)
        acceleration = expected_acceleration(paid, counts, costs[-1])
        points = sorted({p.threshold: p for p in (*sweep.points, self.point)}.values(), key=lambda p: -p.threshold)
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
            "eval_loss": log_loss(sweep.logits_of(evaluation), sweep.labels),
            **{f"eval_{metric}": score for metric, score in evaluation.scores.items()},
            "sweep": [
                {
                    "threshold": point.threshold,
                    "score": sweep.score(point, self.stages[-1].evaluation),
                    "early_exits": float(np.mean(point.exits < count - 1)),
                    "expected_acceleration": expected_acceleration(
                        np.cumsum(costs).tolist(), np.bincount(point.exits, minlength=count), costs[-1]
                    ),
                }
                for point in points
            ],
        }

    def with_timings(
        self, section: dict[str, Any], candidate: Candidate, original: Candidate, last: Speed, seconds: float
    ) -> dict[str, Any]:
        """Return `section` with measured speeds, taking about `seconds`, given the speed of the `last` stage."""
        tokens_per_second = last.throughput * self.store.scorer.mean_length
        tokens = int(np.clip(seconds * tokens_per_second / (TIMED_POINTS + 2), *TIMED_TOKENS))
        rows = section["sweep"]
        timed = {rows[index]["threshold"] for index in np.linspace(0, len(rows) - 1, TIMED_POINTS).astype(int)}
        with self.store.stopwatch("timing"):
            gain, gains = measure_sweep(self.store, self.route, candidate, timed - {self.point.threshold}, tokens)
            models = {"original": original, "last_stage": self.stages[-1].candidate, "cascade": candidate}
            latencies = measure_latencies(self.store, models, tokens // 4)
        if self.mode == "cascade":
            gains[self.point.threshold] = gain
            if gain < 1:
                path = self.stages[-1].candidate.path
                warn(f"so few rows exit early that the cascade is slower than its last stage, {path}, alone")
        sweep = [row | {"measured_acceleration": gains.get(row["threshold"])} for row in rows]
        return section | {"measured_acceleration": gain, "batch_1_ms": latencies, "sweep": sweep}
