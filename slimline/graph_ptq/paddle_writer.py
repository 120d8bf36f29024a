"""Writing a loaded graph, under a spec, as a Paddle inference graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle.base import core
from paddle.pir import Operation, Value

from compression_core.options import Options
from compression_core.quantization.spec import QuantizationSpec
from slimline.export.paddle_graph import static_mode
from slimline.export.paddle_layouts import dequantize_weight, fake_quantize_input, quantized_lookup
from slimline.graph_ptq.binding import Binding
from slimline.graph_ptq.graph import (
    Graph,
    Use,
    dtype_of,
    embedding_of,
    feeds,
    fetches,
    find_uses,
    operations,
    parameter_of,
)


class PaddleWriter:
    """Edits a clone of a graph. Parameters that nothing uses any more are not saved."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.program = graph, graph.program.clone()
        self._added: dict[str, tuple[Value, np.ndarray]] = {}
        self._replaced: list[Operation] = []

    def write(self, prefix: Path, spec: QuantizationSpec, options: Options) -> None:
        """Save the graph with its own inputs and outputs, so that it can take the original's place."""
        with self._editing(spec, options.onnx_format):
            for feed in reversed(feeds(self.program)):  # each new input goes to the top
                dtype = dtype_of(feed.result(0))
                narrowed = "int32" if dtype == "int64" and options.input_dtype == "int32" else dtype
                self._input(feed, feed.attrs()["name"], narrowed)
        self._save(prefix)

    def write_for_conversion(self, prefix: Path, binding: Binding, input_dtype: str) -> None:
        """Save the float graph with our names for its inputs, and with no outputs but its logits."""
        with self._editing(QuantizationSpec(), onnx_format=True):
            for feed in reversed(feeds(self.program)):
                self._input(feed, binding.roles[feed.attrs()["name"]], input_dtype)
            paddle.pir.reset_insertion_point_to_end()
            former = fetches(self.program)
            for column, index in enumerate(binding.output_indices):
                fetch = former[index]
                paddle._pir_ops.fetch(fetch.operand_source(0), fetch.attrs()["name"], column).persistable = True
            self._replaced += former
        self._save(prefix)

    @contextmanager
    def _editing(self, spec: QuantizationSpec, onnx_format: bool) -> Iterator[None]:
        """Rewrite the linear layers and embeddings, then let the caller edit the rest.

        A float layer is rewritten too, as x·`NAME.weight` + `NAME.bias`, so that however it was written,
        it can be found after conversion to ONNX.
        """
        names = {linear: name for name, linear in self.graph.linears.items()}
        with static_mode(), paddle.static.program_guard(self.program, paddle.static.Program()):
            for use in list(find_uses(self.program)):
                self._linear(use, names[use.linear], spec, onnx_format)
            for lookup in operations(self.program, "pd_op.embedding"):
                if embedding := embedding_of(lookup):
                    self._lookup(lookup, embedding[0], spec)
            yield

    def _linear(self, use: Use, name: str, spec: QuantizationSpec, onnx_format: bool) -> None:
        weight, bias = self.graph.weight_and_bias(name)
        before, matmul, stored = use.operations[0], self.graph.matmul_of[name], spec.weights.get(name)
        (offset,) = self._parameters(name, before, bias=spec.biases.get(name, bias))
        tokens = _flipped(use.tokens) if use.transposed_tokens else use.tokens
        if stored is None:
            (matrix,) = self._parameters(name, before, weight=weight)
        else:
            if matmul in spec.factors:
                tokens = tokens * self._parameters(matmul, before, factors=spec.factors[matmul])[0]
            tokens = fake_quantize_input(tokens, spec.inputs[matmul], onnx_format)
            codes, scales = self._parameters(name, before, codes=stored.codes, scales=stored.scales)
            matrix = dequantize_weight(codes, scales, onnx_format)
        result = paddle.add(paddle.matmul(tokens, matrix), offset)
        self._replace(use.operations, _flipped(result) if use.side else result)

    def _lookup(self, lookup: Operation, name: str, spec: QuantizationSpec) -> None:
        ids = lookup.operand_source(0)
        if name in spec.embeddings:
            arrays = vars(spec.embeddings[name])
            rows = quantized_lookup(ids, **dict(zip(arrays, self._parameters(name, lookup, **arrays), strict=True)))
        else:
            (matrix,) = self._parameters(name, lookup, rows=self.graph.embedding_matrix(name))
            rows = paddle.nn.functional.embedding(ids, matrix)
        self._replace([lookup], rows)

    def _input(self, feed: Operation, name: str, input_dtype: str) -> None:
        dtype = dtype_of(feed.result(0))
        given = paddle.static.data(name, feed.result(0).shape, input_dtype)
        paddle.pir.set_insertion_point(feed)
        self._replace([feed], given if dtype_of(given) == dtype else given.astype(dtype))

    def _parameters(self, layer: str, before: Operation, **arrays: np.ndarray) -> list[Value]:
        """Return a layer's arrays as parameters, and have the next operators written just `before`."""
        for kind, array in arrays.items():
            if (name := f"{layer}.{kind}") not in self._added:
                unused = paddle.nn.initializer.Constant()
                value = paddle.pir.core.create_parameter(array.dtype, array.shape, name, initializer=unused)
                self._added[name] = value, array
        paddle.pir.set_insertion_point(before)
        return [self._added[f"{layer}.{kind}"][0] for kind in arrays]

    def _replace(self, old: Sequence[Operation], result: Value) -> None:
        old[-1].result(0).replace_all_uses_with(result)
        self._replaced += old

    def _save(self, prefix: Path) -> None:
        block = self.program.global_block()
        for op in reversed(self._replaced):
            block.remove_op(op)
        for kind in ("pd_op.transpose", "builtin.parameter"):
            for op in reversed(operations(self.program, kind)):
                if op.result(0).use_empty():
                    block.remove_op(op)
        core.serialize_pir_program(self.program, f"{prefix}.json", True, False, True)
        names = sorted({str(parameter_of(op.result(0))) for op in operations(self.program, "builtin.parameter")})
        core.save_combine_func(list(map(self._tensor, names)), names, f"{prefix}.pdiparams", True, False, False)

    def _tensor(self, name: str) -> Any:
        if name not in self._added:
            return self.graph.tensor(name)
        tensor = core.DenseTensor()
        tensor.set(self._added[name][1], paddle.CPUPlace())
        return tensor


def _flipped(matrices: Value) -> Value:
    *leading, rows, columns = range(matrices.ndim)
    return paddle.transpose(matrices, [*leading, columns, rows])
