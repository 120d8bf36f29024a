"""Saving one float model, as it is or under a plan, in both formats, and checking what was saved."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from compression_core.batches import Runner
from compression_core.export.onnx_graph import OnnxWriter
from compression_core.export.paddle_graph import paddle_routes, save_paddle_graph
from compression_core.export.parity import Parity, rounding_noise
from compression_core.job import Job
from compression_core.models.model import Model
from compression_core.quantization.layers import apply_plan
from compression_core.quantization.plan import Plan
from compression_core.quantization.record import write_record
from compression_core.serving.runtime import OnnxRunner


@dataclass(frozen=True)
class Saved:
    runner: Runner  # the saved ONNX file, in the runtime that will serve it
    differences: dict[str, float]  # by route: the largest difference of a logit from the eager model's
    rounding_noise: float | None  # what the check allowed, where activations are rounded


class Exporter:
    def __init__(self, model: Model, job: Job, parity: Parity) -> None:
        self.model, self.job, self.parity = model, job, parity
        self.writer = OnnxWriter(model, job.signature, job.options.input_dtype)

    def runner(self, plan: Plan) -> Runner:
        """Return the model under `plan` in ONNX Runtime, without saving it."""
        return self.writer.fast(plan).runner(self.job.options.thread_count)

    def save(self, prefix: Path, plan: Plan, *, error: float = 0.0, plain: bool = False, paddle: bool = True) -> Saved:
        """Write `prefix` with `.onnx`, `.json` and `.pdiparams`, and check every route against the eager model.

        `error` is the relative error that the plan's rounding leaves in the logits. `plain` saves the
        float model as an ordinary exporter would, to serve as the baseline. Without `paddle`, only the ONNX file.
        """
        options, onnx_file = self.job.options, Path(f"{prefix}.onnx")
        eager = apply_plan(self.model, plan, options.onnx_format)
        (self.writer.plain() if plain else self.writer.fast(plan)).save(onnx_file)
        expected = self.parity.run(eager if plan.inputs else eager.at_every_position)
        if plain and eager.head.reads == "first":
            self.parity.check('the model cut to the first position, as reads="first" allows,', eager, expected)
        noise, what = rounding_noise(error) if plan.inputs else None, f"the exported {prefix.name} in"
        differences = {}
        if paddle:
            save_paddle_graph(eager, self.job.signature, options.input_dtype, prefix, whole=plain)
            routes = paddle_routes(prefix, options.input_dtype, self.job.signature.inputs, options.thread_count)
            for route, opened in routes.items():  # one at a time, so that one copy of the weights is held
                differences[route] = self.parity.check(f"{what} {route}", opened(), expected, noise, self.model)
        served = OnnxRunner(onnx_file, options.thread_count)
        differences["onnxruntime"] = self.parity.check(f"{what} onnxruntime", served, expected, noise, self.model)
        if paddle and plan.inputs and not plan.tables:
            write_record(prefix, plan, options, error)
        return Saved(served, differences, noise)
