"""Post-training quantisation of a graph: the plans that `quantization.ptq` makes for a model with a source."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from compression_core.batches import Arrays, Runner, relative_error
from compression_core.errors import InputError
from compression_core.exported.onnx_writer import CHOSEN, OnnxRewriter
from compression_core.job import Job
from compression_core.options import RUN_TIME
from compression_core.quantization.plan import Plan, Scaling
from compression_core.quantization.ptq import (
    PROBE_EXAMPLES,
    ROUNDING_TOKENS,
    Choice,
    Quantised,
    probe_features,
    spared_plans,
)
from compression_core.quantization.rounding import Moments, needs_moments, round_weights
from compression_core.quantization.sensitivity import Harms
from compression_core.quantization.smoothing import balance
from compression_core.quantization.thresholds import Extremes, Histogram, choose_scaling
from compression_core.serving.runtime import OnnxRunner
from compression_core.task import Feature
from compression_core.terminal import progress, warn

RANKING_TOKENS, RANKING_EXAMPLES = 300, 8


class GraphQuantiser:
    """Watches the graph on one example at a time, so that there is no padding to see, whatever its layout."""

    def __init__(self, writer: OnnxRewriter, job: Job) -> None:
        self.writer, self.graph, self.job = writer, writer.graph, job
        self.products = {
            product: used
            for product, names in self.graph.products.items()
            if (used := tuple(filter(writer.is_used, names)))
        }
        if not self.products:
            raise InputError(
                f"{self.graph.prefix} has no matrix product with constant float32 weights, so ptq has nothing to "
                "quantise; export the model in float32, without fused operators"
            )
        watched, self._watched_products = writer.watched(self.products)
        self._watcher = OnnxRunner(watched.SerializeToString(), job.options.thread_count)
        self._probe = probe_features(job)
        self.factors: dict[str, np.ndarray] = {}
        if job.options.smooth_outliers:
            self.factors = self._smoothing_factors()
        self._rounded = self._rounded_weights()

    def plans(self) -> Iterator[Quantised]:
        """Yield the run-time plan, then the grid's."""
        options, run_time = self.job.options, self._run_time_scalings()
        choices: dict[str, Choice] = {RUN_TIME: run_time}
        calibrated = functools.cache(self._calibrated)
        for name, (algorithm, size, count) in options.grid.items():
            stored = options.activation_quantize_type != "abs_max"
            choices[name] = calibrated(size, count)[algorithm] if stored else run_time
        harms = functools.partial(self._harms, run_time, choices.values())
        yield from spared_plans(self.job, self.products, self._rounded, choices, harms, self._runner)

    def _runner(self, plan: Plan, *, one_at_a_time: bool = False) -> Runner:
        model = self.writer.under(plan, one_at_a_time=one_at_a_time)
        return OnnxRunner(model.SerializeToString(), self.job.options.thread_count)

    def _seen(self, examples: Iterable[Arrays]) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each product with its input [tokens, features], after smoothing, for one example after another."""
        for inputs in examples:
            for product, values in zip(self._watched_products, self._watcher(inputs), strict=True):
                if values.size:
                    yield product, values.reshape(-1, values.shape[-1]) * self.factors.get(product, np.float32(1))

    def _alone(self, features: Iterable[Feature]) -> Iterator[Arrays]:
        return (self.job.signature.collate([feature]).inputs for feature in features)

    def _weight(self, product: str) -> np.ndarray:
        """Return the float weights of a product's layers side by side, as they are after smoothing."""
        weight = np.hstack([self.graph.weight_and_bias(name)[0] for name in self.products[product]])
        return weight / self.factors[product][:, None] if product in self.factors else weight

    def _smoothing_factors(self) -> dict[str, np.ndarray]:
        normed = set(filter(self.graph.reads_a_norm, self.products))
        if not normed:
            warn("no product of the graph reads a layer norm, so --smooth_outliers has nothing to smooth")
        largest: dict[str, np.ndarray] = {}
        for product, tokens in self._seen(self._alone(self._probe if normed else ())):
            if product in normed:
                largest[product] = np.maximum(np.abs(tokens).max(axis=0), largest.get(product, 0))
        return {name: balance(inputs, np.abs(self._weight(name)).max(axis=1)) for name, inputs in largest.items()}

    def _rounded_weights(self) -> Plan:
        options, moments = self.job.options, dict[str, Moments]()
        if needs_moments(options):
            sample = self.job.training_sample("rounding", tokens=ROUNDING_TOKENS, least=PROBE_EXAMPLES)
            # Outer products of a few rows at a time are bound by memory, so examples are taken in together.
            for start in progress(range(0, len(sample), 16), "calibration"):
                for product, tokens in self._together(sample[start : start + 16]).items():
                    if product not in moments:
                        moments[product] = Moments(tokens.shape[1], options.round_type == "adaround")
                    moments[product].add(tokens)
        weights, biases = {}, {}
        for product in progress(list(self.products), "rounding") if moments else self.products:
            seen = moments.pop(product, None)
            for name in self.products[product]:
                weight, bias = self.graph.weight_and_bias(name)
                weight = weight / self.factors[product][:, None] if product in self.factors else weight
                weights[name], biases[name] = round_weights(weight, bias, seen, options)
        return Plan(weights=weights, biases=biases, factors=self.factors)

    def _together(self, features: Iterable[Feature]) -> dict[str, np.ndarray]:
        parts = defaultdict(list)
        for product, tokens in self._seen(self._alone(features)):
            parts[product].append(tokens)
        return {product: np.concatenate(rows) for product, rows in parts.items()}

    def _run_time_scalings(self) -> Choice:
        """Return scalings without a threshold, each with zero where its tokens usually have it."""
        shares = defaultdict(list)
        for product, tokens in self._seen(self._alone(self._probe)):
            low, high = tokens.min(axis=1, initial=0), tokens.max(axis=1, initial=0)
            shares[product].append(-low / np.maximum(high - low, 1e-12))
        zeros = {product: round(255 * np.concatenate(found).mean()) for product, found in shares.items()}
        return {product: Scaling(None, min(max(zero, 1), 254)) for product, zero in zeros.items()}

    def _calibrated(self, size: int, count: int) -> dict[str, Choice]:
        """Return each algorithm's scalings, from two passes that all of them share."""

        def examples() -> Iterator[Arrays]:
            for batch in self.job.calibration_batches(size, count):
                for row, length in enumerate(batch.inputs["attention_mask"].sum(axis=1)):
                    yield {name: values[row : row + 1, :length] for name, values in batch.inputs.items()}

        extremes: dict[str, Extremes] = defaultdict(Extremes)
        for product, tokens in self._seen(examples()):
            extremes[product].add([tokens])
        histograms = {product: Histogram(found) for product, found in extremes.items()}
        for product, tokens in self._seen(examples()):
            histograms[product].add(tokens)
        algorithms = self.job.options.algo_list
        return {name: {p: choose_scaling(name, seen) for p, seen in histograms.items()} for name in algorithms}

    def _harms(self, run_time: Choice, choices: Iterable[Choice]) -> Harms:
        """Return the squared error that rounding each product alone leaves in the logits.

        An inference graph has no gradients, so this is measured for the run-time scalings. Another scaling's
        harm is taken to be greater by as much as the error of the product's own output is.
        """
        signature, pairs = self.job.signature, {pair for choice in choices for pair in choice.items()}
        sample = self.job.training_sample("probe", tokens=RANKING_TOKENS, least=RANKING_EXAMPLES)
        runner, inputs = (
            self._runner(replace(self._rounded, inputs=run_time), one_at_a_time=True),
            self._together(sample),
        )

        def rounding(place: int) -> Runner:
            return lambda given: runner({**given, CHOSEN: np.array(place)})

        expected = signature.run(rounding(-1), sample, 4)
        harms: dict[tuple[str, Scaling], float] = {}
        for place, product in enumerate(progress(list(run_time), "sensitivity")):
            harm = relative_error(signature.run(rounding(place), sample, 4), expected, signature.outputs) ** 2
            tokens, decoded = inputs[product], [self._rounded.weights[n].decode() for n in self.products[product]]
            exact, weight = tokens @ self._weight(product), np.hstack(decoded)
            errors = {s: np.square(s.rounded(tokens) @ weight - exact).sum() for p, s in pairs if p == product}
            harms |= {(product, s): harm * e / max(errors[run_time[product]], 1e-20) for s, e in errors.items()}
        return harms
