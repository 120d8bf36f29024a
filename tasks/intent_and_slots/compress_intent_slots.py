"""Compress a model that finds an utterance's intent and fills its slots."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from compression_core import Head, InputError, Options, Output, Split, Task, folder_package, run_script

if TYPE_CHECKING:
    from compression_core.models.source import Source

HEAD = "IntentAndSlots"
OPTIONS = Options


def build_task(options: Options, source: Source) -> Task:
    from compression_core.data.labels import MORE_DATA_REMEDY
    from compression_core.data.splits import locate_files
    from compression_core.data.unlabelled import read_partly_labelled
    from compression_core.data.words import add_prefix_space

    from .data import is_labelled, label_counts, new_head_labels, read_file, words_file
    from .evaluator import Evaluator

    if options.dataset or options.text_columns or options.label_column:
        raise InputError("this task takes no --dataset, --text_columns or --label_column; give --train_file a folder")
    files = locate_files(options, words_file)
    if source.head_kind == HEAD:
        labels, remedy = dict(source.head_settings), "fine-tune from a checkpoint without this head"
    elif files.train and is_labelled(files.train):
        labels, remedy = new_head_labels([*filter(is_labelled, files.deciding)]), MORE_DATA_REMEDY
        add_prefix_space(source.tokenizer)  # and it is saved so, with the new head
    else:
        raise InputError(
            f"{source.name} has no trained intent and slot head, and there are no labels to train one "
            "on; give --train_file a folder with seq.in, seq.out and label"
        )
    intents, slots = labels["intent_labels"], labels["slot_labels"]
    settings = {
        "task": Path(__file__).resolve().parent.name,
        "problem_type": "intent_and_slots",
        "id2label": {str(index): intent for index, intent in enumerate(intents)},
        "max_seq_length": options.max_seq_length or source.default_length,
        "whole_texts": True,
        **labels,
    }

    def build(backbone: Any) -> Any:
        from .model import IntentAndSlots  # only now, because it imports Paddle

        return IntentAndSlots(backbone, len(intents), len(slots))

    def commonest_intent(split: Split) -> dict[str, float]:
        share = 100 * max(label_counts(split).values()) / len(split)
        return {"mean_score": share / 2, "intent_accuracy": share, "slot_f1": 0.0, "sentence_accuracy": 0.0}

    return Task(
        splits=read_partly_labelled(options, files, "intent", lambda path: read_file(path, labels, remedy)),
        head=Head(HEAD, tuple(intents), build=build, settings=labels),
        outputs=(Output("intent_logits", "class"), Output("slot_logits", "token")),
        evaluator=Evaluator(settings, source.tokenizer),
        metrics=Evaluator.metrics,
        settings=settings,
        label_counts=label_counts,
        chance=commonest_intent,
    )


def main(argv: Sequence[str] | None = None) -> int:
    return run_script(build_task, argv, description=__doc__, options=OPTIONS)


if __name__ == "__main__":
    __package__ = folder_package(__file__)
    sys.exit(main())
