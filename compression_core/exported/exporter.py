"""Saving a loaded graph, as it is or under a plan, in both formats, and checking what was saved."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import onnx

from compression_core.batches import Runner
from compression_core.errors import InputError
from compression_core.export.exporter import Saved
from compression_core.export.paddle_graph import paddle_routes, predictor_runner
from compression_core.export.parity import Parity, rounding_noise
from compression_core.exported.binding import bind
from compression_core.exported.graph import Graph, input_types
from compression_core.exported.onnx_writer import OnnxRewriter, convert
from compression_core.exported.paddle_writer import PaddleWriter
from compression_core.exported.ptq import GraphQuantiser
from compression_core.formats import read_versioned
from compression_core.job import Job
from compression_core.quantization.embeddings import stored_table
from compression_core.quantization.plan import Plan
from compression_core.quantization.record import record_path, write_record
from compression_core.serving.runtime import OnnxRunner, open_graph
from compression_core.task import Feature
from compression_core.terminal import warn

NOTABLE_SHARE = 0.05


class GraphExporter:
    def __init__(self, graph: Graph, job: Job, features: Sequence[Feature]) -> None:
        """Check that the graph is a model for `job`, whose dev rows are `features`, and that it runs in ONNX."""
        self.graph, self.job, self.parity = graph, job, Parity(job.signature, features)
        self.binding = bind(graph, job, features)
        self.original = self.binding.runner(graph)
        self.error: float | None = None  # what the rounding of a graph that is already quantised leaves
        if graph.quantised:
            converted = self._written_beside()
        else:
            converted = convert(graph, self.binding, job.signature, job.options.input_dtype)
        self.writer = OnnxRewriter(graph, converted)

    def require_float(self) -> None:
        if self.graph.quantised:
            raise InputError(f"{self.graph.prefix} is already quantised; name the float model that it came from")

    def runner(self, plan: Plan) -> Runner:
        """Return the graph under `plan` as it would be served, without saving it."""
        return OnnxRunner(self.writer.under(plan).SerializeToString(), self.job.options.thread_count)

    def predictor(self, prefix: Path) -> Runner:
        """Return a saved form of the graph in the Paddle Inference predictor."""
        return self.binding.runner(predictor_runner(prefix, input_types(prefix), self.job.options.thread_count))

    def quantiser(self) -> GraphQuantiser:
        if (share := self.graph.unknown_share) > NOTABLE_SHARE:
            warn(
                f"{share:.0%} of the graph's weights are in neither a plain matrix product nor a table; they stay float"
            )
        return GraphQuantiser(self.writer, self.job)

    def tables(self) -> Plan:
        """Return a plan that stores every lookup table as bytes."""
        graph, kind = self.graph, self.job.options.embedding_quantize_type
        if not graph.tables:
            raise InputError(f"{graph.prefix} has no float embedding table, so there is nothing for embeddings to do")
        return Plan(tables={name: stored_table(graph.table(name), kind, name) for name in graph.tables})

    def save(self, prefix: Path, plan: Plan, error: float | None = None) -> Saved:
        """Write `prefix` with `.json`, `.pdiparams` and `.onnx`. `error` is what rounding leaves in the logits.

        The float files are checked against the graph, and the others, which are written apart, against each other.
        """
        options, onnx_file = self.job.options, Path(f"{prefix}.onnx")
        PaddleWriter(self.graph).write(prefix, plan, options)
        onnx_file.write_bytes(self.writer.under(plan).SerializeToString())
        served = OnnxRunner(onnx_file, options.thread_count)
        noise = rounding_noise(error or self.error or 0.0) if plan.inputs or self.error is not None else None
        expected = self.parity.run(self.predictor(prefix) if plan.inputs or plan.tables else self.original)
        types, what = input_types(prefix), f"the rewritten {prefix.name} in"
        differences = {
            route: self.parity.check(f"{what} {route}", self.binding.runner(opened()), expected, noise)
            for route, opened in paddle_routes(prefix, types, list(types), options.thread_count).items()
        }
        differences["onnxruntime"] = self.parity.check(f"{what} onnxruntime", served, expected, noise)
        if error is not None and not plan.tables:
            write_record(prefix, plan, options, error)
        return Saved(served, differences, noise)

    def _written_beside(self) -> onnx.ModelProto:
        """Return the ONNX form of a quantised graph. Converting it would give float kernels."""
        prefix = self.graph.prefix
        onnx_file, record = Path(f"{prefix}.onnx"), record_path(prefix)
        for file in (onnx_file, record):
            if not file.is_file():
                raise InputError(
                    f"{prefix} is quantised, but has no {file.name}; name an int8 prefix that Slimline wrote, "
                    "with all of its files, or a float model"
                )
        self.error = float(read_versioned(record)["logit_error"])
        runner = open_graph(onnx_file, self.job.options.thread_count)
        self.parity.check(str(onnx_file), runner, self.parity.run(self.original), rounding_noise(self.error))
        return onnx.load(onnx_file)
