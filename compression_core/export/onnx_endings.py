"""The last nodes of `best/model.onnx`, which make the winner's logits stand in for the original's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from compression_core.candidates import Candidate
from compression_core.export.onnx_builder import Builder
from compression_core.subwords import Subwords
from compression_core.task import Task

Ending = Callable[[Builder, str], str]


def endings_of(winner: Candidate, original: Candidate, task: Task, subwords: Subwords | None) -> dict[str, Ending]:
    """Return what each output has to pass through, by name. Only pruning leaves later sub-words meaningless."""
    cut = any(winner.details.get(key) != original.details.get(key) for key in ("heads", "neurons"))
    pruned = cut or "tokens" in winner.details
    endings: dict[str, Ending] = {}
    for index, output in enumerate(task.outputs):
        steps: list[Ending] = [rescaling.write for rescaling in winner.rescalings[index : index + 1] if rescaling]
        if subwords and pruned and output.kind == "token":
            named = len(task.head.labels) == original.verdict.logits[0][index].shape[-1]
            steps.append(functools.partial(subwords.write, labels=task.head.labels if named else ()))
        if steps:
            endings[output.name] = functools.partial(_in_turn, steps)
    return endings


def _in_turn(steps: Sequence[Ending], graph: Builder, logits: str) -> str:
    for step in steps:
        logits = step(graph, logits)
    return logits
