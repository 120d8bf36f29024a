"""A graph as the subject of `quantization.ptq`."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from compression_core.batches import Batch, Runner, relative_error
from compression_core.errors import InputError
from compression_core.exported.onnx_writer import CHOSEN, OnnxRewriter
from compression_core.job import Job
from compression_core.options import RUN_TIME
from compression_core.quantization.calibration import observe
from compression_core.quantization.plan import Plan, Scaling
from compression_core.quantization.ptq import Choice, Quantised, rounded_weights, scaling_choices, spared_plans
from compression_core.quantization.sensitivity import Harms
from compression_core.quantization.subject import See, Subject, weight_of
from compression_core.serving.runtime import OnnxRunner
from compression_core.terminal import progress, warn

RANKING_TOKENS, RANKING_EXAMPLES = 300, 8
_SHOWN_TOKENS = 500  # at once, or a little more; statistics of a few rows at a time are slow


class GraphQuantiser(Subject):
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
        if job.options.smooth_outliers and not any(map(self.reads_a_norm, self.products)):
            warn("no product of the graph reads a layer norm, so --smooth_outliers has nothing to smooth")
        watched, self._watched_products = writer.watched(self.products)
        self._watcher = OnnxRunner(watched.SerializeToString(), job.options.thread_count)

    def watch(self, batches: Iterable[Batch], see: See) -> None:
        """Run one example at a time, so that there is no padding to see, whatever the graph's layout."""
        for batch in batches:
            held: dict[str, list[np.ndarray]] = defaultdict(list)
            turns = [*batch.starts // _SHOWN_TOKENS, -1]
            for row, length in enumerate(batch.lengths):
                inputs = {name: values[row : row + 1, :length] for name, values in batch.inputs.items()}
                for product, values in zip(self._watched_products, self._watcher(inputs), strict=True):
                    if values.size:
                        held[product].append(values.reshape(-1, values.shape[-1]))
                for product in [*held] if turns[row] != turns[row + 1] else ():
                    parts = held.pop(product)
                    see(product, np.concatenate(parts), np.array([*map(len, parts)]))

    def weight_and_bias(self, linear: str) -> tuple[np.ndarray, np.ndarray]:
        return self.graph.weight_and_bias(linear)

    def reads_a_norm(self, product: str) -> bool:
        return self.graph.reads_a_norm(product)

    def plans(self) -> Iterator[Quantised]:
        """Yield the run-time plan, then the grid's."""
        rounded = rounded_weights(self, self.job)
        choices = scaling_choices(self, self.job, rounded)
        harms = functools.partial(self._harms, rounded, choices)
        yield from spared_plans(self.job, self.products, rounded, choices, harms, self._runner)

    def _runner(self, plan: Plan, *, one_at_a_time: bool = False) -> Runner:
        model = self.writer.under(plan, one_at_a_time=one_at_a_time)
        return OnnxRunner(model.SerializeToString(), self.job.options.thread_count)

    def _harms(self, rounded: Plan, choices: Mapping[str, Choice]) -> Harms:
        """Return the squared error that rounding each product alone leaves in the logits.

        An inference graph has no gradients, so this is measured for the run-time scalings. Another scaling's
        harm is taken to be greater by as much as the error of the product's own output is.
        """
        signature, pairs = self.job.signature, {pair for choice in choices.values() for pair in choice.items()}
        sample = self.job.training_sample("probe", tokens=RANKING_TOKENS, least=RANKING_EXAMPLES)
        run_time, inputs = choices[RUN_TIME], defaultdict(list)
        observe(self, [signature.collate(sample)], lambda name, tokens, _: inputs[name].append(tokens), rounded.factors)
        runner = self._runner(replace(rounded, inputs=run_time), one_at_a_time=True)

        def rounding(place: int) -> Runner:
            return lambda given: runner({**given, CHOSEN: np.array(place)})

        expected = signature.run(rounding(-1), sample, 4)
        harms: dict[tuple[str, Scaling], float] = {}
        for place, product in enumerate(progress(list(run_time), "sensitivity")):
            harm = relative_error(signature.run(rounding(place), sample, 4), expected, signature.outputs) ** 2
            tokens = np.concatenate(inputs[product])
            exact = (tokens / rounded.factors.get(product, np.float32(1))) @ weight_of(self, product)
            weight = np.hstack([rounded.weights[name].decode() for name in self.products[product]])
            errors = {s: np.square(s.rounded(tokens) @ weight - exact).sum() for p, s in pairs if p == product}
            harms |= {(product, s): harm * e / max(errors[run_time[product]], 1e-20) for s, e in errors.items()}
        return harms
