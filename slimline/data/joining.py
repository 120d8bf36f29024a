"""A tagger's rows joined into long ones.

Its data is mostly sentences, and its users also send it documents. Heads that attend to far tokens look idle on
sentences alone, so a model is fitted and checked on joined rows too.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from compression_core.batches import Logits, Runner, Signature, length, read_positions
from compression_core.task import Feature, Output

SHARES_OF_THE_LIMIT = (1, 1 / 2, 1 / 4)  # the lengths that joined rows take in turn
_JOINABLE_INPUTS = {"input_ids", "token_type_ids", "attention_mask"}
_BATCH_SIZE = 4


def can_join(outputs: Sequence[Output], features: Sequence[Feature]) -> bool:
    """Tell whether every output is a token's own, and every feature is one text between the same two special tokens."""
    return (
        all(output.kind.per_token for output in outputs)
        and all(f.inputs.keys() <= _JOINABLE_INPUTS and not any(f.inputs.get("token_type_ids", ())) for f in features)
        and all(np.shape(values) == (length(f),) for f in features for values in f.targets.values())
        and len({(f.inputs["input_ids"][0], f.inputs["input_ids"][-1]) for f in features}) == 1
        and min(map(length, features)) > 1
    )


def runs_of(features: Iterable[Feature], max_length: int) -> Iterator[list[Feature]]:
    """Yield the features in order, in runs that are within `max_length` tokens once they are joined."""
    limits = itertools.cycle(share * max_length - 2 for share in SHARES_OF_THE_LIMIT)
    run, room = list[Feature](), next(limits)
    for feature in features:
        if run and length(feature) - 2 > room:
            yield run
            run, room = [], next(limits)
        run.append(feature)
        room -= length(feature) - 2
    if run:
        yield run


def joined(run: Sequence[Feature]) -> Feature:
    """Return the run's texts as one, between one pair of special tokens."""

    def inner(parts: Sequence[Sequence[int] | np.ndarray]) -> np.ndarray:
        return np.concatenate([parts[0][:1], *(part[1:-1] for part in parts), parts[-1][-1:]]).astype(np.int64)

    ids, read = inner([f.inputs["input_ids"] for f in run]), inner([*map(read_positions, run)])
    targets = {name: inner([f.targets[name] for f in run]) for name in run[0].targets}
    return Feature(0, {"input_ids": ids.tolist()}, targets, read=np.flatnonzero(read).tolist())


def run_joined(signature: Signature, runner: Runner, runs: Sequence[Sequence[Feature]]) -> Logits:
    """Run each run as one row, and return the logits of each of its features as if that had run by itself."""
    logits: Logits = []
    for run, outputs in zip(runs, signature.run(runner, [*map(joined, runs)], _BATCH_SIZE), strict=True):
        ends = 1 + np.cumsum([length(feature) - 2 for feature in run])
        for start, end in itertools.pairwise((1, *ends)):
            logits.append(tuple(values[np.r_[0, start:end, -1]] for values in outputs))
    return logits
