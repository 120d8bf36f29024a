"""Reading a Paddle inference graph, and finding its linear layers and embedding matrices."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle.base import core
from paddle.pir import Operation, Program, Value

from compression_core.batches import Arrays
from compression_core.errors import InputError
from slimline.export.paddle_graph import static_mode
from slimline.graph_ptq.files import graph_files

PASS_THROUGH = frozenset(
    f"pd_op.{name}"
    for name in "assign cast dropout flatten gather index_select reshape slice squeeze unsqueeze".split()  # noqa: SIM905
)
"""The operators that, in inference, only hand on values of their first operand."""


@dataclass(frozen=True)
class Linear:
    """The parameters of y = xW + b. Places that share them, as ALBERT's layers do, are one linear layer."""

    weight: str
    transposed: bool  # stored as [out, in]
    bias: str | None


@dataclass(frozen=True)
class Use:
    """One place where a linear layer is applied."""

    linear: Linear
    operations: tuple[Operation, ...]  # the matmul, then the addition of its bias
    side: int  # which operand the tokens are; at 1 the result is transposed too, since Wx = (xᵀWᵀ)ᵀ
    transposed_tokens: bool

    @property
    def tokens(self) -> Value:
        return self.operations[0].operand_source(self.side)


@dataclass(frozen=True)
class Graph:
    """A loaded graph. Its program is only ever changed on a clone."""

    files: tuple[Path, Path]
    program: Program
    scope: paddle.static.Scope

    @property
    def prefix(self) -> Path:
        return self.files[0].with_suffix("")

    @cached_property
    def inputs(self) -> dict[str, Value]:
        return {op.attrs()["name"]: op.result(0) for op in feeds(self.program)}

    @cached_property
    def linears(self) -> dict[str, Linear]:
        """The linear layers in running order, each named after its weight."""
        named: dict[str, Linear] = {}
        for linear in dict.fromkeys(use.linear for use in find_uses(self.program)):
            named[f"{linear.weight}.{len(named)}" if linear.weight in named else linear.weight] = linear
        return named

    @cached_property
    def uses(self) -> dict[str, list[Use]]:
        found = list(find_uses(self.program))
        return {name: [use for use in found if use.linear == linear] for name, linear in self.linears.items()}

    @cached_property
    def matmuls(self) -> dict[str, tuple[str, ...]]:
        """The linear layers, grouped where they share an input as Q, K and V do. A group is named after its first."""
        groups: dict[tuple[Any, ...], list[str]] = {}
        for name, uses in self.uses.items():
            groups.setdefault(tuple((use.tokens.hash(), use.transposed_tokens) for use in uses), []).append(name)
        return {names[0]: tuple(names) for names in groups.values()}

    @cached_property
    def matmul_of(self) -> dict[str, str]:
        """The matmul that each linear layer is in."""
        return {name: matmul for matmul, names in self.matmuls.items() for name in names}

    def follows_a_norm(self, name: str) -> bool:
        return all(_is_normed(use.tokens) and not use.transposed_tokens for use in self.uses[name])

    @property
    def unknown_share(self) -> float:
        """The share of the parameters that lie in matrices of neither a linear layer nor an embedding."""
        known = {linear.weight for linear in self.linears.values()} | {name for name, _ in self.embeddings.values()}
        values = [op.result(0) for op in operations(self.program, "builtin.parameter")]
        unknown = [value for value in values if value.ndim > 1 and parameter_of(value) not in known]
        return sum(math.prod(v.shape) for v in unknown) / max(sum(math.prod(v.shape) for v in values), 1)

    @cached_property
    def embeddings(self) -> dict[str, tuple[str, int]]:
        """The float embedding matrices, each with its parameter and its padding row, or -1."""
        return dict(filter(None, map(embedding_of, operations(self.program, "pd_op.embedding"))))

    @property
    def is_quantized(self) -> bool:
        ops = self.program.global_block().ops
        kinds = {dtype_of(op.result(0)) for op in operations(self.program, "builtin.parameter")}
        return bool(kinds & {"int8", "uint8"}) or any("quantize" in op.name() for op in ops)

    def tensor(self, parameter: str) -> Any:
        return self.scope.find_var(parameter).get_tensor()

    def weight_and_bias(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return a linear layer's weight as [in, out], and its bias or zeros."""
        linear = self.linears[name]
        weight = np.array(self.tensor(linear.weight))
        weight = np.ascontiguousarray(weight.T) if linear.transposed else weight
        return weight, np.array(self.tensor(linear.bias)) if linear.bias else np.zeros(weight.shape[1], np.float32)

    def embedding_matrix(self, name: str) -> np.ndarray:
        """Return an embedding matrix as lookups see it, with zeros in its padding row."""
        parameter, padding = self.embeddings[name]
        matrix = np.array(self.tensor(parameter))
        if padding >= 0:
            matrix[padding] = 0
        return matrix

    def __call__(self, inputs: Arrays) -> list[np.ndarray]:
        """Run the graph on inputs that go by its own names."""
        feed = {name: inputs[name].astype(dtype_of(value)) for name, value in self.inputs.items()}
        with static_mode():
            return self._run(feed=feed)

    @cached_property
    def _run(self) -> Callable[..., list[np.ndarray]]:
        program = self.program.clone()  # the executor edits what it runs
        outputs = [op.operand_source(0) for op in fetches(program)]
        return partial(paddle.static.Executor(paddle.CPUPlace()).run, program, fetch_list=outputs, scope=self.scope)


def load_graph(prefix: Path) -> Graph:
    """Read the graph and the weights that are saved under `prefix`."""
    files = graph_files(prefix)
    try:
        if files[0].suffix == ".pdmodel":
            program = paddle.pir.translate_to_pir(core.ProgramDesc(files[0].read_bytes()))
        else:
            core.deserialize_pir_program(str(files[0]), program := Program())
        graph = Graph(files, program, paddle.static.Scope())
        _load_parameters(graph)
        if not (graph.inputs and fetches(program)):
            raise ValueError("it has no inputs or no outputs")
    except Exception as error:  # Paddle's C++ errors arrive as many kinds
        raise InputError(f"{prefix}: Paddle cannot load it ({reason(error)}); copy or export the model again") from None
    return graph


def input_types(prefix: Path) -> dict[str, str]:
    """Return the type of each input of `prefix.json`, without reading its weights."""
    core.deserialize_pir_program(f"{prefix}.json", program := Program())
    return {op.attrs()["name"]: dtype_of(op.result(0)) for op in feeds(program)}


def _load_parameters(graph: Graph) -> None:
    shapes = {parameter_of(op.result(0)): op.result(0).shape for op in operations(graph.program, "builtin.parameter")}
    names = sorted(filter(None, shapes))
    tensors = [graph.scope.var(name).get_tensor() for name in names]
    for tensor in tensors:
        tensor.set(np.zeros(1, np.float32), paddle.CPUPlace())
    place = core.Place()
    place.set_place(paddle.CPUPlace())
    core.load_combine_func(str(graph.files[1]), names, tensors, False, place)
    for name, tensor in zip(names, tensors, strict=True):
        if tensor.shape() != shapes[name]:
            raise ValueError(f"{graph.files[1].name} holds another model's weights")


def find_uses(program: Program) -> Iterator[Use]:
    """Yield the matmuls in which one operand is a constant float matrix."""
    for op in operations(program, "pd_op.matmul"):
        flips = op.attrs()["transpose_x"], op.attrs()["transpose_y"]
        matrices = [_matrix_of(operand) for operand in op.operands_source()]
        side = int(matrices[1] is None)
        if (matrix := matrices[1 - side]) is None or matrices[side] or op.operand_source(side).ndim < 2:
            continue
        ops, bias, result = [op], None, op.result(0)
        if not side and result.has_one_use() and (user := result.all_used_ops()[0]).name() == "pd_op.add":
            addend = user.operand_source(1)
            if addend.shape == result.shape[-1:] and (bias := parameter_of(addend)):
                ops.append(user)
        linear = Linear(matrix[0], matrix[1] ^ flips[1 - side] ^ bool(side), bias)
        yield Use(linear, tuple(ops), side, flips[side] ^ bool(side))


def _matrix_of(value: Value) -> tuple[str, bool] | None:
    """Return the float matrix parameter that `value` is, and whether it has been transposed."""
    if value.ndim != 2 or dtype_of(value) != "float32":
        return None
    op = value.get_defining_op()
    if op.name() == "pd_op.transpose" and (inner := _matrix_of(op.operand_source(0))):
        return inner[0], inner[1] ^ (op.attrs()["perm"][0] % 2 == 1)
    return (name, False) if (name := parameter_of(value)) else None


def _is_normed(value: Value) -> bool:
    while (op := value.get_defining_op()).name() in PASS_THROUGH:
        value = op.operand_source(0)
    return op.name() == "pd_op.layer_norm"


def embedding_of(lookup: Operation) -> tuple[str, tuple[str, int]] | None:
    """Return the name of the matrix that an embedding operator reads, with its entry in `Graph.embeddings`."""
    matrix, padding = lookup.operand_source(1), lookup.attrs()["padding_idx"]
    if not (parameter := parameter_of(matrix)) or dtype_of(matrix) != "float32":
        return None
    return f"{parameter}.table{padding if padding >= 0 else ''}", (parameter, padding)


def operations(program: Program, kind: str) -> list[Operation]:
    return [op for op in program.global_block().ops if op.name() == kind]


def feeds(program: Program) -> list[Operation]:
    older = sorted(operations(program, "pd_op.feed"), key=lambda op: op.attrs()["col"])
    return operations(program, "pd_op.data") or older


def fetches(program: Program) -> list[Operation]:
    return sorted(operations(program, "pd_op.fetch"), key=lambda op: op.attrs()["col"])


def parameter_of(value: Value) -> str | None:
    op = value.get_defining_op()
    return op.attrs()["parameter_name"] if op.name() == "builtin.parameter" else None


def dtype_of(value: Value) -> str:
    return value.dtype.name.lower()


def reason(error: Exception) -> str:
    """Return the gist of an error, which from Paddle's C++ comes after a long traceback."""
    lines = [line.strip() for line in str(error).split("Error Message Summary:")[-1].splitlines()]
    lines.sort(key=lambda line: "Error:" not in line)
    return next((line for line in lines if line.strip("-")), type(error).__name__)[:300]
