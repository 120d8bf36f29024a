"""Saving a loaded graph, as it is or under a spec, in both formats, and checking what was saved."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import onnx

from compression_core.batches import Runner
from compression_core.errors import InputError
from compression_core.models.source import Source
from compression_core.models.tokenizer import table_rows
from compression_core.quantization.embeddings import quantize_embedding
from compression_core.quantization.sensitivity import Sensitivities
from compression_core.quantization.spec import QuantizationSpec, QuantizedEmbedding, Scales
from compression_core.task import Feature
from compression_core.terminal import warn
from slimline.data.task_data import TaskData
from slimline.export.exporter import Exporter, Saved
from slimline.export.paddle_graph import paddle_runtimes, predictor_runner
from slimline.export.parity import Parity, rounding_noise
from slimline.export.scales_file import scales_path, write_scales
from slimline.graph_ptq.binding import bind, vocabulary_size
from slimline.graph_ptq.graph import Graph, input_types, load_graph
from slimline.graph_ptq.onnx_writer import OnnxRewriter, convert
from slimline.graph_ptq.paddle_writer import PaddleWriter
from slimline.graph_ptq.quantizable import QuantizableGraph
from slimline.runtime.session import OnnxRunner, open_graph
from slimline.storage.formats import read_versioned

NOTABLE_SHARE = 0.05  # of the weights; if more than this cannot be quantised, there is a warning


class GraphExporter(Exporter):
    """Exports a loaded graph by rewriting its linear layers and embeddings."""

    def __init__(self, graph: Graph, data: TaskData, features: Sequence[Feature]) -> None:
        """Check that the graph is a model for the task, whose dev rows are `features`, and that it runs in ONNX."""
        self.graph, self.data, self.parity = graph, data, Parity(data.signature, features)
        self.binding = bind(graph, data, features)
        self.original = self.binding.runner(graph)
        self.error: float | None = None  # the relative error of the logits, if the graph is already quantised
        if graph.is_quantized:
            converted = self._load_onnx_beside()
        else:
            converted = convert(graph, self.binding, data.signature, data.options.input_dtype)
        self.writer = OnnxRewriter(graph, converted, data.options.portable)

    def require_float(self) -> None:
        if self.graph.is_quantized:
            raise InputError(f"{self.graph.prefix} is already quantised; name the float model that it came from")

    def runner(self, spec: QuantizationSpec) -> Runner:
        return OnnxRunner(self.writer.under(spec).SerializeToString(), self.data.options.thread_count)

    def predictor(self, prefix: Path) -> Runner:
        """Return a saved form of the graph in the Paddle Inference predictor."""
        return self.binding.runner(predictor_runner(prefix, input_types(prefix), self.data.options.thread_count))

    @cached_property
    def quantizable(self) -> QuantizableGraph:  # type: ignore[override]
        if (share := self.graph.unknown_share) > NOTABLE_SHARE:
            warn(f"{share:.0%} of the graph's weights are in neither a plain matmul nor an embedding; they stay float")
        return QuantizableGraph(self.writer, self.data)

    @cached_property
    def quantized_embeddings(self) -> Mapping[str, QuantizedEmbedding]:  # type: ignore[override]
        graph, kind = self.graph, self.data.options.embedding_quantize_type
        if not graph.embeddings:
            raise InputError(f"{graph.prefix} has no float embedding matrix, so there is nothing for embeddings to do")
        return {name: quantize_embedding(graph.embedding_matrix(name), kind, name) for name in graph.embeddings}

    def sensitivities(self, weights: QuantizationSpec, choices: Mapping[str, Scales]) -> Sensitivities:
        return self.quantizable.sensitivities(weights, choices)

    def save(
        self,
        prefix: Path,
        spec: QuantizationSpec,
        error: float | None = None,
        *,
        baseline: bool = False,
        onnx_only: bool = False,
    ) -> Saved:
        """Float files are checked against the graph, and quantised ones against each other."""
        options, onnx_file = self.data.options, Path(f"{prefix}.onnx")
        PaddleWriter(self.graph).write(prefix, spec, options)
        onnx_file.write_bytes(self.writer.under(spec).SerializeToString())
        served = OnnxRunner(onnx_file, options.thread_count)
        noise = rounding_noise(error or self.error or 0.0) if spec.inputs or self.error is not None else None
        expected = self.parity.run(self.predictor(prefix) if spec.inputs or spec.embeddings else self.original)
        types, what = input_types(prefix), f"the rewritten {prefix.name} in"
        differences = {
            runtime: self.parity.check(f"{what} {runtime}", self.binding.runner(load()), expected, noise)
            for runtime, load in paddle_runtimes(prefix, types, list(types), options.thread_count).items()
        }
        differences["onnxruntime"] = self.parity.check(f"{what} onnxruntime", served, expected, noise)
        if error is not None and not spec.embeddings:
            write_scales(prefix, spec, options, error)
        return Saved(served, differences, noise)

    def _load_onnx_beside(self) -> onnx.ModelProto:
        """Return the ONNX form of a quantised graph. Converting it would give float kernels."""
        prefix = self.graph.prefix
        onnx_file, scales_file = Path(f"{prefix}.onnx"), scales_path(prefix)
        for file in (onnx_file, scales_file):
            if not file.is_file():
                raise InputError(
                    f"{prefix} is quantised, but has no {file.name}; name an int8 prefix that Slimline wrote, "
                    "with all of its files, or a float model"
                )
        self.error = float(read_versioned(scales_file)["logit_error"])
        runner = open_graph(onnx_file, self.data.options.thread_count)
        self.parity.check(str(onnx_file), runner, self.parity.run(self.original), rounding_noise(self.error))
        return onnx.load(onnx_file)


def open_exported(source: Source, data: TaskData, features: Sequence[Feature]) -> GraphExporter:
    """Return the exporter of `--input_infer_model_path`, whose tokenizer is that of `source`, or refuse the graph."""
    options = data.options
    exporter = GraphExporter(load_graph(Path(str(options.input_infer_model_path)).expanduser()), data, features)
    exporter.require_float()
    if source.tokenizer is not None:
        rows, tokens = vocabulary_size(exporter.graph, exporter.binding), table_rows(source.tokenizer)
        found = f"{exporter.graph.prefix} embeds {rows:,} tokens, but the tokenizer of {source.name} has {tokens:,}"
        if tokens > rows:
            raise InputError(f"{found}; give --model_name_or_path the model that was exported")
        if rows != float("inf") and rows != source.config["vocab_size"]:
            warn(f"{found}, so it may be another model's")
    if options.compresses and "embeddings" in options.stages:
        _ = exporter.quantized_embeddings  # so that a graph without any is refused now
    return exporter
