"""Compress a token classifier, such as a named-entity tagger."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from compression_core import Head, Options, Output, Task, folder_package, option, run_script

if TYPE_CHECKING:
    from compression_core.models.source import Source


@dataclass(frozen=True)
class TaggingOptions(Options):
    tag_scheme: str | None = option(
        None,
        "the scheme that the model tags in; by default, what its labels suggest",
        choices=("IOB1", "IOB2", "BIOES"),
    )
    label_names_file: str | None = option(None, "tag names in the order of their ids, for numbered tags")


HEAD = "TokenClassification"
OPTIONS = TaggingOptions


def build_task(options: TaggingOptions, source: Source) -> Task:
    from compression_core.data.words import add_prefix_space

    from .data import read_data
    from .evaluator import Evaluator

    splits, tags, word_unit, is_new = read_data(options, source)
    if is_new:
        add_prefix_space(source.tokenizer)  # and it is saved so, with the new head
    settings = {
        "task": Path(__file__).resolve().parent.name,
        "problem_type": "token_classification",
        "id2label": {str(index): label for index, label in enumerate(tags.labels)},
        "max_seq_length": options.max_seq_length or source.default_length,
        "tag_scheme": tags.scheme,
        "word_unit": word_unit,
        "whole_texts": True,
        **({"metric": options.metric} if options.metric else {}),
    }
    evaluator = Evaluator(settings, source.tokenizer)
    return Task(
        splits=splits,
        head=Head(HEAD, tags.labels, fresh=is_new and source.head_kind == HEAD),
        outputs=(Output("logits", "token"),),
        evaluator=evaluator,
        metrics=evaluator.metrics,
        settings=settings,
        label_counts=evaluator.label_counts,
        chance=lambda split: dict.fromkeys(evaluator.metrics, 0.0),  # guessing finds next to no chunks
    )


def main(argv: Sequence[str] | None = None) -> int:
    return run_script(build_task, argv, description=__doc__, options=OPTIONS)


if __name__ == "__main__":
    __package__ = folder_package(__file__)
    sys.exit(main())
