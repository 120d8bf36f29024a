"""Writing ONNX nodes as function calls, and making a model of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from compression_core.errors import CheckError
from compression_core.quantization.spec import Codebook, MixedPrecision, QuantizedEmbedding

OPSET = 17
RUNTIME_DOMAIN = "com.microsoft"
_RUNTIME_OPERATORS = {"FastGelu", "FusedMatMul", "Gelu", "MatMulIntegerToFloat", "MultiHeadAttention"}
_LARGE = 1024  # values in a constant

Operand = str | np.ndarray | np.generic | list[int]
"""The name of a value, or a constant. A list is a constant of int64."""


class Builder:
    """Collects nodes and constants. Each is named after the current scope, so that profiles read well."""

    def __init__(self, scope: str, large: dict[str, np.ndarray] | None = None, *, portable: bool = False) -> None:
        """If it is given, `large` gets the large constants as they are, in place of `constants`.

        Writers keep to standard operators in a `portable` graph.
        """
        self.scope, self.large, self.portable = scope, large, portable
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self._used: Counter[str] = Counter()
        self._shared: dict[int, str] = {}

    def __call__(self, operator: str, *operands: Operand, **attributes: Any) -> str:
        """Add a node and return the name of its output."""
        return self.with_outputs(1, operator, *operands, **attributes)[0]

    def with_outputs(self, count: int, operator: str, *operands: Operand, **attributes: Any) -> list[str]:
        """Add a node and return the names of its outputs."""
        inputs = [operand if isinstance(operand, str) else self.constant(operand) for operand in operands]
        name = self._name(operator)
        domain = RUNTIME_DOMAIN if operator in _RUNTIME_OPERATORS else None
        outputs = [name, *(f"{name}_{number}" for number in range(1, count))]
        self.nodes.append(helper.make_node(operator, inputs, outputs, name, domain=domain, **attributes))
        return outputs

    def constant(self, value: np.ndarray | np.generic | list[int]) -> str:
        array = np.asarray(value, dtype=np.int64 if isinstance(value, list) else None)
        name = self._name("constant")
        if self.large is not None and array.size >= _LARGE:
            self.large[name] = array
        else:
            self.constants.append(numpy_helper.from_array(array, name))
        return name

    def shared(self, array: np.ndarray) -> str:
        """Return a constant that is written once, however often it is asked for. `array` must outlive the builder."""
        if id(array) not in self._shared:
            self._shared[id(array)] = self.constant(array)
        return self._shared[id(array)]

    def copy(self, source: str, target: str) -> None:
        """Give a value the name that other nodes know it by."""
        self.nodes.append(helper.make_node("Identity", [source], [target]))

    def lookup(self, embedding: QuantizedEmbedding, ids: str) -> str:
        """Return the float rows of a quantised embedding matrix."""

        def rows(array: np.ndarray, indices: str = ids) -> str:
            return self("Gather", self.shared(array), indices)

        if isinstance(embedding, Codebook):
            return self("Gather", embedding.signed_book, self("Cast", rows(embedding.codes), to=TensorProto.INT32))
        own = rows(embedding.rows) if isinstance(embedding, MixedPrecision) else ids
        in_int8 = self("Cast", rows(embedding.codes, own), to=TensorProto.FLOAT)
        values = self("Mul", in_int8, rows(embedding.scales, own))
        if not isinstance(embedding, MixedPrecision):
            return values
        pairs = self("Cast", rows(embedding.pairs), to=TensorProto.FLOAT)  # a codebook takes thrice as long
        high = self("Floor", self("Mul", pairs, np.float32(1 / 16)))
        codes = self("Concat", high, self("Sub", pairs, self("Mul", high, np.float32(16))), axis=-1)
        offsets = self("Mul", self("Sub", codes, embedding.zero_points), embedding.feature_scales)
        return self("Add", values, self("Mul", offsets, rows(embedding.token_scales)))

    def _name(self, kind: str) -> str:
        stem = f"{self.scope}/{kind}"
        self._used[stem] += 1
        return f"{stem}_{self._used[stem]}"


def token_inputs(names: Iterable[str], input_dtype: str) -> list[ValueInfoProto]:
    kind = TensorProto.INT32 if input_dtype == "int32" else TensorProto.INT64
    return [helper.make_tensor_value_info(name, kind, ["batch", "length"]) for name in names]


def make_model(
    nodes: Sequence[NodeProto],
    inputs: Iterable[ValueInfoProto],
    outputs: Sequence[ValueInfoProto],
    constants: Iterable[TensorProto],
) -> ModelProto:
    """Return a model with only the nodes and constants that `outputs` need."""
    nodes = needed_nodes(nodes, [output.name for output in outputs])
    domains = {"", *(node.domain for node in nested(nodes))}
    model = helper.make_model(
        helper.make_graph(nodes, "slimline", list(inputs), outputs),
        opset_imports=[helper.make_opsetid(domain, 1 if domain else OPSET) for domain in sorted(domains)],
        ir_version=8,
        producer_name="slimline",
    )
    needed = read_by(nodes)
    model.graph.initializer.extend(constant for constant in constants if constant.name in needed)
    return model


def needed_nodes(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> list[NodeProto]:
    """Return the nodes that the `outputs` need, each after those that feed it."""
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    if len(producers) != sum(bool(name) for node in nodes for name in node.output):
        raise CheckError("two nodes of the ONNX graph have an output of the same name")
    placed: dict[int, None] = {}
    pending = [producers[name] for name in outputs]
    while pending:
        sources = (producers[name] for name in read_by([nodes[pending[-1]]]) if name in producers)
        if waiting := [index for index in sources if index not in placed]:
            pending.extend(waiting)
        else:
            placed[pending.pop()] = None
    return [nodes[index] for index in placed]


def nested(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Yield the nodes, with those in the bodies of their branches and loops."""
    for node in nodes:
        yield node
        yield from nested(inner for given in node.attribute for inner in given.g.node)


def read_by(nodes: Iterable[NodeProto]) -> dict[str, None]:
    """Return the names that the nodes read, in order."""
    return dict.fromkeys(name for node in nested(nodes) for name in node.input)
