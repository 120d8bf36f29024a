"""Saving one float model, as it is or under a quantisation spec, in both formats, and checking what was saved."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
from paddle import Tensor

from compression_core.batches import Batch, Runner, length
from compression_core.errors import InputError
from compression_core.models.model import Model, hooked
from compression_core.pruning.flops import FlopCounter
from compression_core.pruning.token_pruning import token_shares
from compression_core.quantization.embeddings import quantize_embeddings
from compression_core.quantization.quantizable import Quantizable, QuantizableEncoder
from compression_core.quantization.sensitivity import Sensitivities, estimate_sensitivities
from compression_core.quantization.spec import MixedPrecision, QuantizationSpec, QuantizedEmbedding, Scales
from compression_core.task import Feature
from slimline.data.task_data import TaskData
from slimline.export.onnx_graph import OnnxWriter
from slimline.export.paddle_graph import paddle_runtimes, save_paddle_graph
from slimline.export.parity import Parity, rounding_noise
from slimline.export.quantized_layers import apply_spec
from slimline.export.scales_file import write_scales
from slimline.runtime.session import OnnxRunner

COUNTED_TOKENS = 1500  # on which the shares of token pruning and of routed FFNs are measured


@dataclass(frozen=True)
class Saved:
    """An export that has passed its parity checks."""

    runner: Runner  # the saved ONNX file, in the runtime that will serve it
    differences: dict[str, float]  # by runtime: the largest difference of a logit from the eager model's
    rounding_noise: float | None  # what the check allowed, where activations are quantised


class Exporter(ABC):
    """A float model that can be quantised, run and saved: a network, or a graph whose source is not at hand."""

    quantizable: Quantizable
    quantized_embeddings: Mapping[str, QuantizedEmbedding]

    @abstractmethod
    def runner(self, spec: QuantizationSpec) -> Runner:
        """Return the model under `spec` in ONNX Runtime, without saving it."""

    @abstractmethod
    def sensitivities(self, weights: QuantizationSpec, choices: Mapping[str, Scales]) -> Sensitivities:
        """Return the sensitivity of each matmul, with these weights and each of the scales that it may get."""

    @abstractmethod
    def save(
        self,
        prefix: Path,
        spec: QuantizationSpec,
        error: float | None = None,
        *,
        baseline: bool = False,
        onnx_only: bool = False,
    ) -> Saved:
        """Write `prefix` with `.onnx`, `.json` and `.pdiparams`, and check them in every runtime.

        `error` is the relative error that the spec leaves in the logits. A `baseline` is saved as an ordinary exporter
        would save it.
        """

    def describe(self, spec: QuantizationSpec, *, quantized: bool = False) -> tuple[dict[str, Any], Hashable]:
        """Return the report's details of the model under `spec`, and a key that equally fast models share."""
        details: dict[str, Any] = {}
        if quantized:
            details["float_products"] = [name for name in self.quantizable.matmuls if name not in spec.inputs]
            details["run_time_products"] = [name for name, scale in spec.inputs.items() if not scale.is_static]
        return details, frozenset((name, scale.is_static) for name, scale in spec.inputs.items())


class ModelExporter(Exporter):
    """Exports a `Model`, and checks each file against its eager form."""

    def __init__(self, model: Model, data: TaskData, dev_features: Sequence[Feature]) -> None:
        self.model, self.data, self.features = model, data, dev_features
        self.quantizable, self.parity = QuantizableEncoder(model), Parity(data.signature, dev_features)
        options, mean_length = data.options, float(np.mean([*map(length, dev_features)]))
        self.writer = OnnxWriter(model, data.signature, options.input_dtype, mean_length, portable=options.portable)

    @cached_property
    def quantized_embeddings(self) -> Mapping[str, QuantizedEmbedding]:  # type: ignore[override]
        if not (found := quantize_embeddings(self.model, self.data.options.embedding_quantize_type)):
            raise InputError("the model has no embedding matrix; leave embeddings out of --strategy")
        return found

    def runner(self, spec: QuantizationSpec) -> Runner:
        return self.writer.optimized(spec).runner(self.data.options.thread_count)

    def sensitivities(self, weights: QuantizationSpec, choices: Mapping[str, Scales]) -> Sensitivities:
        data = self.data
        return estimate_sensitivities(self.model, data.task.outputs, data.probe_batches(), weights, choices.values())

    def describe(self, spec: QuantizationSpec, *, quantized: bool = False) -> tuple[dict[str, Any], Hashable]:
        config, features, shares = self.model.config, self.features, list[float]()
        sizes: dict[str, Any] = {"heads": list(config.heads), "neurons": list(config.neurons)}
        sizes["hidden_size"] = config.hidden_size
        if config.first_layers:
            sizes["first_layers"] = config.first_layers
        if any(config.forks):
            sizes["wide_neurons"] = list(config.forks)
            sizes["wide_tokens"] = _routed_shares(self.model, self._counted_batches())
        if any(isinstance(embedding, MixedPrecision) for embedding in spec.embeddings.values()):
            sizes["int4_embeddings"] = True
        if config.gates:
            sizes["tokens"] = shares = token_shares(self.model, self._counted_batches())
        counter = FlopCounter.for_lengths(np.array([*map(length, features)]), self.model.head_reads_cls)
        sizes["flops"] = round(2 * counter.total(config, shares))
        details, kernels = super().describe(spec, quantized=quantized)
        return sizes | details, (config, kernels, tuple(shares))

    def _counted_batches(self) -> list[Batch]:
        sample = self.features[:: ceil(sum(map(length, self.features)) / COUNTED_TOKENS)]
        return [batch for _, batch in self.data.signature.sorted_batches(sample, 16)]

    def save(
        self,
        prefix: Path,
        spec: QuantizationSpec,
        error: float | None = None,
        *,
        baseline: bool = False,
        onnx_only: bool = False,
    ) -> Saved:
        options, signature, onnx_file = self.data.options, self.data.signature, Path(f"{prefix}.onnx")
        eager = apply_spec(self.model, spec, options.onnx_format)
        (self.writer.baseline() if baseline else self.writer.optimized(spec)).save(onnx_file)

        expected = self.parity.run(eager if spec.inputs else eager.at_every_position)
        if baseline and eager.head_reads_cls:
            self.parity.check('the model run at the first position only, as reads="first" allows,', eager, expected)
        noise, what = rounding_noise(error or 0.0) if spec.inputs else None, f"the exported {prefix.name} in"
        differences = {}
        if not onnx_only:
            save_paddle_graph(eager, signature, options.input_dtype, prefix, baseline=baseline)
            runtimes = paddle_runtimes(prefix, options.input_dtype, signature.inputs, options.thread_count)
            for runtime, load in runtimes.items():  # one at a time, so that one copy of the weights is held
                differences[runtime] = self.parity.check(f"{what} {runtime}", load(), expected, noise, self.model)
        served = OnnxRunner(onnx_file, options.thread_count)
        differences["onnxruntime"] = self.parity.check(f"{what} onnxruntime", served, expected, noise, self.model)
        if spec.inputs and not (onnx_only or spec.embeddings):
            write_scales(prefix, spec, options, error or 0.0)
        return Saved(served, differences, noise)


def _routed_shares(model: Model, batches: Sequence[Batch]) -> list[float]:
    """Return, for each layer, the share of all tokens that take the first branch of its routed FFN, or 0."""
    counts = np.zeros(len(model.config.forks))

    def count(layer: int, _: Tensor, picked: Tensor) -> None:
        counts[layer] += picked.numpy().sum()

    hooks = {f"layers.{layer}.fork": partial(count, layer) for layer, size in enumerate(model.config.forks) if size}
    with hooked(model.encoder, hooks):
        for batch in batches:
            model(batch.inputs)
    return (counts / sum(batch.real.sum() for batch in batches)).round(2).tolist()
