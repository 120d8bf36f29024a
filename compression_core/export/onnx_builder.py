"""Writing ONNX nodes as function calls."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from compression_core.quantization.plan import Integers

RUNTIME_DOMAIN = "com.microsoft"
_RUNTIME_OPERATORS = {"FastGelu", "FusedMatMul", "Gelu", "MatMulIntegerToFloat", "MultiHeadAttention"}
_LARGE = 1024

Operand = str | np.ndarray | np.generic | list[int]
"""The name of a value, or a constant. A list is a constant of int64."""


class Builder:
    """Collects nodes and constants. Each is named after the current scope, so that profiles read well."""

    def __init__(self, scope: str, large: dict[str, np.ndarray] | None = None) -> None:
        """If it is given, `large` gets the large constants as they are, in place of `constants`."""
        self.scope, self.large = scope, large
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self._used: Counter[str] = Counter()

    def __call__(self, operator: str, *operands: Operand, **attributes: Any) -> str:
        """Add a node and return the name of its output."""
        inputs = [operand if isinstance(operand, str) else self.constant(operand) for operand in operands]
        name = self._name(operator)
        domain = RUNTIME_DOMAIN if operator in _RUNTIME_OPERATORS else None
        self.nodes.append(helper.make_node(operator, inputs, [name], name, domain=domain, **attributes))
        return name

    def constant(self, value: np.ndarray | np.generic | list[int]) -> str:
        array = np.asarray(value, dtype=np.int64 if isinstance(value, list) else None)
        name = self._name("constant")
        if self.large is not None and array.size >= _LARGE:
            self.large[name] = array
        else:
            self.constants.append(numpy_helper.from_array(array, name))
        return name

    def decoded(self, matrix: Integers) -> str:
        """Return a float matrix that is stored as bytes. The runtime decodes it once, on loading."""
        return self("Mul", self("Cast", matrix.codes, to=TensorProto.FLOAT), matrix.steps)

    def _name(self, kind: str) -> str:
        stem = f"{self.scope}/{kind}"
        self._used[stem] += 1
        return f"{stem}_{self._used[stem]}"
