"""Binding a graph to a task: matching its inputs to the tokenizer's, and its outputs to the task's logits."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from paddle.pir import Value

from compression_core.batches import Arrays, Runner, length
from compression_core.errors import InputError
from compression_core.task import Feature, Output
from compression_core.terminal import say
from slimline.data.task_data import TaskData
from slimline.evaluation.logits import by_output
from slimline.graph_ptq.graph import PASS_THROUGH, Graph, reason

_TOKENIZER_INPUTS = ("input_ids", "token_type_ids", "attention_mask")
_NOT_FROM_TEXT = ("position_ids", "task_type_ids")
_MOST_TOKEN_TYPES = 16


@dataclass(frozen=True)
class Binding:
    roles: Mapping[str, str]  # our name for each of the graph's inputs
    output_indices: tuple[int, ...]  # of the logits among its outputs

    def runner(self, graph: Runner) -> Runner:
        """Return a graph, which goes by its own names, as one that goes by ours."""

        def run(inputs: Arrays) -> list[np.ndarray]:
            results = graph(_feed(self.roles, inputs))
            return [results[index] for index in self.output_indices]

        return run


def bind(graph: Graph, data: TaskData, features: Sequence[Feature]) -> Binding:
    """Return the binding, after checking on the dev `features` that the graph is a model for this task."""
    roles = _roles(graph, data.signature.inputs)
    longest = Feature(0, max(features, key=length).inputs)
    pair = [longest, Feature(0, {name: ids[: max(len(ids) // 2, 1)] for name, ids in longest.inputs.items()})]
    try:
        results = graph(_feed(roles, data.signature.collate(pair).inputs))
        binding = Binding(roles, _output_indices(graph, data, results, length(longest)))
        together, alone = (data.signature.run(binding.runner(graph), pair, size) for size in (2, 1))
    except InputError:
        raise
    except Exception as error:  # Paddle's C++ errors arrive as many kinds
        raise InputError(
            f"{graph.prefix} does not run on the dev rows ({reason(error)}); check that the tokenizer is the "
            "graph's own, and that --max_seq_length is within its reach"
        ) from None
    for found, expected in zip(*(by_output(run, data.signature.outputs) for run in (together, alone)), strict=True):
        if not np.allclose(found, expected, atol=1e-3 * (1 + np.abs(expected).max())):
            raise InputError(
                f"the output of {graph.prefix} depends on a batch's padding; export it with an attention_mask "
                "that is 1 at tokens and 0 at padding, and keep padding out of any pooling"
            )
    return binding


def _feed(roles: Mapping[str, str], inputs: Arrays) -> Arrays:
    """A model whose tokenizer gives no token types gets zeros for them."""
    return {name: inputs.get(role, np.zeros_like(inputs["input_ids"])) for name, role in roles.items()}


def _roles(graph: Graph, ours: Sequence[str]) -> dict[str, str]:
    """An input with an unknown name is told by the embedding matrix that it looks up, not by its position."""
    rows = {name: max(_rows_looked_up(value), default=0) for name, value in graph.inputs.items()}
    roles: dict[str, str] = {}
    for name, value in graph.inputs.items():
        if value.shape != [-1, -1]:
            raise InputError(
                f"{graph.prefix} has the input {name} of shape {value.shape}; export it with free batch and "
                "length axes, InputSpec([None, None])"
            )
        if name in (*ours, *_TOKENIZER_INPUTS):
            role = name
        elif not rows[name]:
            role = "attention_mask"
        elif rows[name] == max(rows.values()):
            role = "input_ids"
        else:
            role = "token_type_ids" if rows[name] <= _MOST_TOKEN_TYPES else ""
        if not role or role in roles.values() or (name != role and (role in graph.inputs or name in _NOT_FROM_TEXT)):
            raise InputError(
                f"{graph.prefix} has the input {name}, for which there is nothing to feed; export it with no "
                f"inputs but {', '.join(_TOKENIZER_INPUTS)}"
            )
        roles[name] = role
    if "input_ids" not in roles.values():
        raise InputError(
            f"{graph.prefix} has no input that is looked up in an embedding matrix; name that one input_ids"
        )
    if renamed := [f"{name} is {role}" for name, role in roles.items() if name != role]:
        say(f"the graph's inputs: {', '.join(renamed)}")
    return roles


def vocabulary_size(graph: Graph, binding: Binding) -> float:
    """Return the rows of the graph's word embedding matrix, or infinity if there is none to be seen."""
    (name,) = (name for name, role in binding.roles.items() if role == "input_ids")
    return max(_rows_looked_up(graph.inputs[name]), default=math.inf)


def _rows_looked_up(ids: Value) -> Iterator[int]:
    for op in ids.all_used_ops():
        if op.name() == "pd_op.embedding":
            yield op.operand_source(1).shape[0]
        elif op.name() in PASS_THROUGH and op.operand_source(0).is_same(ids):
            yield from _rows_looked_up(op.result(0))


def _output_indices(graph: Graph, data: TaskData, results: Sequence[np.ndarray], longest: int) -> tuple[int, ...]:
    """Return, for each of the task's outputs in turn, the next of the graph's that has its shape."""
    outputs, head = data.signature.outputs, data.task.head
    labels = len(head.labels) if len(outputs) == 1 else 0

    def suits(output: Output, result: np.ndarray) -> bool:
        leading = (2, longest) if output.per_position else (2,)
        last = result.shape[len(leading) :]
        if output.per_position and not output.kind.per_token:  # one logit for each position
            sized = last == ()
        else:
            sized = last == (labels,) if labels else len(last) <= 1
        return result.dtype == np.float32 and result.shape[: len(leading)] == leading and sized

    remaining = iter(range(len(results)))
    output_indices = [next((index for index in remaining if suits(output, results[index])), -1) for output in outputs]
    if -1 in output_indices:
        given = ", ".join(f"{result.dtype} {list(result.shape)}" for result in results)
        raise InputError(
            f"for 2 rows of {longest} tokens {graph.prefix} gives {given}, but the task needs the logits of "
            f"{head.kind}{f' with {labels} labels' if labels else ''}; export the model for this task and these labels"
        )
    return tuple(output_indices)
