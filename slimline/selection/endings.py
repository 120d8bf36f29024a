"""Which of the last nodes in `export/onnx_endings.py` the selected model needs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from compression_core.task import Task
from slimline.candidates.candidate import Candidate
from slimline.data.subwords import Subwords
from slimline.export.onnx_builder import Builder
from slimline.export.onnx_endings import write_rescaling, write_subword_copy

Ending = Callable[[Builder, str], str]


def endings_of(selected: Candidate, original: Candidate, task: Task, subwords: Subwords | None) -> dict[str, Ending]:
    """Return what each output has to pass through, by name. Only pruning leaves later sub-words meaningless."""
    narrower = any(
        selected.details.get(key) != original.details.get(key) for key in ("heads", "neurons", "hidden_size")
    )
    pruned = narrower or "tokens" in selected.details
    endings: dict[str, Ending] = {}
    for index, output in enumerate(task.outputs):
        steps: list[Ending] = [
            functools.partial(write_rescaling, rescaling)
            for rescaling in selected.rescalings[index : index + 1]
            if rescaling
        ]
        if subwords and pruned and output.kind.per_token:
            named = len(task.head.labels) == original.evaluation.logits[0][index].shape[-1]
            steps.append(functools.partial(write_subword_copy, subwords, labels=task.head.labels if named else ()))
        if steps:
            endings[output.name] = functools.partial(_in_turn, steps)
    return endings


def _in_turn(steps: Sequence[Ending], graph: Builder, logits: str) -> str:
    for step in steps:
        logits = step(graph, logits)
    return logits
