"""Compress a token classifier, such as a named-entity tagger."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from compression_core import Head, InputError, Options, Output, Task, folder_package, option, run_script

if TYPE_CHECKING:
    from compression_core.models.source import Source

HEAD = "TokenClassification"


@dataclass(frozen=True)
class TaggingOptions(Options):
    tag_scheme: str | None = option(
        None,
        "the scheme that the model tags in; by default, what its labels suggest",
        choices=("IOB1", "IOB2", "BIOES"),
    )
    label_names_file: str | None = option(None, "tag names in the order of their ids, for numbered tags")


OPTIONS = TaggingOptions


def build_task(options: TaggingOptions, source: Source) -> Task:
    from compression_core.data.chunks import TagSet, new_labels
    from compression_core.data.label_lists import read_label_list
    from compression_core.data.splits import locate_files, read_splits

    from .data import Reader, label_counts
    from .evaluator import Evaluator

    files = locate_files(options)
    listed = read_label_list(options.label_names_file) if options.label_names_file else None
    reader = Reader(None, options.text_columns, options.label_column, listed)
    if source.head_kind == HEAD:
        reader.model = TagSet(reader.named_labels(source.labels, files.paths), options.tag_scheme)
    splits = read_splits(options, files, reader.read)
    if reader.model is None and not splits.train.labelled:
        raise InputError(
            f"{source.name} has no trained tagging head, and there are no tags to train one on; "
            "give a tagged --train_file, or a fine-tuned model"
        )
    tags = reader.model or TagSet(new_labels(reader.tags, options.tag_scheme), options.tag_scheme)
    settings = {
        "task": Path(__file__).resolve().parent.name,
        "problem_type": "token_classification",
        "id2label": {str(index): label for index, label in enumerate(tags.labels)},
        "max_seq_length": min(options.max_seq_length, source.max_length),
        "tag_scheme": tags.scheme,
        "word_unit": "character" if reader.by_character == {True} else "word",
    }
    return Task(
        splits=splits,
        head=Head(HEAD, tags.labels),
        outputs=(Output("logits", "token"),),
        evaluator=Evaluator(settings, source.tokenizer),
        metrics=Evaluator.metrics,
        settings=settings,
        label_counts=lambda split: label_counts(split, tags),
        chance=lambda split: dict.fromkeys(Evaluator.metrics, 0.0),  # guessing finds next to no chunks
    )


def main(argv: Sequence[str] | None = None) -> int:
    return run_script(build_task, argv, description=__doc__, options=OPTIONS)


if __name__ == "__main__":
    __package__ = folder_package(__file__)
    sys.exit(main())
