"""Compress a sequence classifier: one label, several labels or a number, for one text or a pair."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from compression_core import Head, Options, Output, Task, folder_package, option, run_script

if TYPE_CHECKING:
    from compression_core.models.source import Source

    from .data import MoreFields


@dataclass(frozen=True)
class ClassificationOptions(Options):
    problem_type: str | None = option(
        None,
        "needed only where neither the model nor the labels show it",
        choices=("single_label_classification", "multi_label_classification", "regression"),
    )
    label_names_file: str | None = option(None, "the labels' names, one a line, starting with label 0")
    multi_label_threshold: float = option(0.5, "the probability at which a label is given", above=0, below=1)


OPTIONS = ClassificationOptions


def build_task(options: ClassificationOptions, source: Source, more_fields: MoreFields | None = None) -> Task:
    """Return the task. `more_fields` lets the cascade script read its own columns of the training files."""
    from compression_core.terminal import say, warn

    from .data import read_data
    from .evaluator import MULTI_LABEL, REGRESSION, SINGLE_LABEL, Evaluator, label_names

    splits, problem, fresh = read_data(options, source, more_fields)
    length = options.max_seq_length or source.default_length
    settings = {
        "task": Path(__file__).resolve().parent.name,
        **problem,
        "max_seq_length": length,
        "truncation_side": source.truncation_side,
        **({"metric": options.metric} if options.metric else {}),
    }
    evaluator = Evaluator(settings, source.tokenizer)
    sample = splits.dev.sample(1000, options.seed).take()
    if cut := evaluator.count_truncated(sample):
        over = f"{cut / len(sample):.1%} of the dev rows ({cut:,} of {len(sample):,} looked at) are over"
        if length < source.default_length:
            warn(
                f"{over} --max_seq_length {length}, and lose their ends; "
                f"leave it out to read {source.default_length} tokens, as the model does"
            )
        else:
            say(f"{over} the model's {length} tokens, so they are truncated on the {source.truncation_side}.")
    # One output is trained with binary cross-entropy, which a checkpoint's config can only say in this way.
    problem_type = MULTI_LABEL if evaluator.is_sigmoid else evaluator.problem_type
    kinds: dict[str, Any] = {SINGLE_LABEL: "class", MULTI_LABEL: "multi_label", REGRESSION: "regression"}
    return Task(
        splits=splits,
        head=Head("SequenceClassification", label_names(settings), problem_type, reads="first", fresh=fresh),
        outputs=(Output("logits", kinds[problem_type]),),
        evaluator=evaluator,
        metrics=evaluator.metrics,
        settings=settings,
        label_counts=evaluator.label_counts,
        chance=evaluator.chance,
    )


def main(argv: Sequence[str] | None = None) -> int:
    return run_script(build_task, argv, description=__doc__, options=OPTIONS)


if __name__ == "__main__":
    __package__ = folder_package(__file__)
    sys.exit(main())
