"""An exported graph, as PTQ sees it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from compression_core.batches import Batch, Runner
from compression_core.errors import InputError
from compression_core.options import DYNAMIC
from compression_core.quantization.quantizable import Observer, Quantizable
from compression_core.quantization.sensitivity import Sensitivities
from compression_core.quantization.spec import ActivationScale, QuantizationSpec, Scales
from compression_core.terminal import warn
from slimline.console import progress
from slimline.data.task_data import TaskData
from slimline.evaluation.logits import relative_error
from slimline.graph_ptq.onnx_writer import CHOSEN, OnnxRewriter
from slimline.runtime.session import OnnxRunner

RANKING_TOKENS, RANKING_EXAMPLES = 300, 8
_CHUNK_TOKENS = 500  # that the observer gets at once; statistics of a few rows at a time are slow


class QuantizableGraph(Quantizable):
    def __init__(self, writer: OnnxRewriter, data: TaskData) -> None:
        self.writer, self.graph, self.data = writer, writer.graph, data
        self.matmuls = {
            matmul: used
            for matmul, names in self.graph.matmuls.items()
            if (used := tuple(filter(writer.is_used, names)))
        }
        if not self.matmuls:
            raise InputError(
                f"{self.graph.prefix} has no matmul with constant float32 weights, so ptq has nothing to "
                "quantise; export the model in float32, without fused operators"
            )
        if data.options.smooth_outliers and not any(map(self.follows_a_norm, self.matmuls)):
            warn("no matmul of the graph reads a layer norm, so --smooth_outliers has nothing to smooth")
        observed, self._observed_matmuls = writer.with_matmul_inputs(self.matmuls)
        self._runner = OnnxRunner(observed.SerializeToString(), data.options.thread_count)

    def run(self, batches: Iterable[Batch], observer: Observer) -> None:
        """Run one example at a time, so that there is no padding to see, whatever the graph's layout."""
        for batch in batches:
            held: dict[str, list[np.ndarray]] = defaultdict(list)
            chunks = [*batch.starts // _CHUNK_TOKENS, -1]
            for row, length in enumerate(batch.lengths):
                inputs = {name: values[row : row + 1, :length] for name, values in batch.inputs.items()}
                for matmul, values in zip(self._observed_matmuls, self._runner(inputs), strict=True):
                    if values.size:
                        held[matmul].append(values.reshape(-1, values.shape[-1]))
                if chunks[row] != chunks[row + 1]:
                    for matmul, parts in held.items():
                        observer(matmul, np.concatenate(parts), np.array([*map(len, parts)]))
                    held.clear()

    def weight_and_bias(self, linear: str) -> tuple[np.ndarray, np.ndarray]:
        return self.graph.weight_and_bias(linear)

    def follows_a_norm(self, matmul: str) -> bool:
        return self.graph.follows_a_norm(matmul)

    def sensitivities(self, weights: QuantizationSpec, choices: Mapping[str, Scales]) -> Sensitivities:
        """Return the squared error that quantising each matmul alone leaves in the logits.

        An inference graph has no gradients, so this is measured for the dynamic scales. Another scale's
        error is taken to be greater by as much as the error of the matmul's own output is.
        """
        signature = self.data.signature
        sample = self.data.training_sample("probe", tokens=RANKING_TOKENS, least=RANKING_EXAMPLES)
        dynamic, inputs = choices[DYNAMIC], defaultdict(list)
        self.observe([signature.collate(sample)], lambda name, tokens, _: inputs[name].append(tokens), weights.factors)
        model = self.writer.under(replace(weights, inputs=dynamic), one_at_a_time=True)
        runner = OnnxRunner(model.SerializeToString(), self.data.options.thread_count)

        def quantizing(index: int) -> Runner:
            return lambda given: runner({**given, CHOSEN: np.array(index)})

        expected = signature.run(quantizing(-1), sample, 4)
        found: dict[tuple[str, ActivationScale], float] = {}
        for index, matmul in enumerate(progress(list(dynamic), "sensitivity")):
            error = relative_error(signature.run(quantizing(index), sample, 4), expected, signature.outputs) ** 2
            tokens = np.concatenate(inputs[matmul])
            exact = (tokens / weights.factors.get(matmul, np.float32(1))) @ self.weight(matmul)
            weight = np.hstack([weights.weights[name].dequantize() for name in self.matmuls[matmul]])
            scales = {choice[matmul] for choice in choices.values()}
            errors = {scale: np.square(scale.fake_quantize(tokens) @ weight - exact).sum() for scale in scales}
            found |= {(matmul, s): error * e / max(errors[dynamic[matmul]], 1e-20) for s, e in errors.items()}
        return found
