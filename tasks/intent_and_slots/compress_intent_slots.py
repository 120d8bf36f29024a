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
    from compression_core.data import chunks, labels
    from compression_core.data.splits import locate_files
    from compression_core.data.unlabelled import read_partly_labelled
    from compression_core.data.words import add_prefix_space

    from .data import Reader, label_counts, reject_columns, words_file
    from .evaluator import Evaluator

    if options.dataset:
        raise InputError("this task reads no --dataset; name a split's folder with --train_file")
    reject_columns(options.text_columns, options.label_column)
    files = locate_files(options, words_file)

    if source.head_kind == HEAD:
        intents, slots = (source.head_settings[name] for name in ("intent_labels", "slot_labels"))
        remedy = "fine-tune from a checkpoint without this head"
    else:
        found = Reader()
        labelled = [path for path in files.deciding if found.read(path).labelled]
        if files.train not in labelled:
            raise InputError(
                f"{source.name} has no trained intent and slot head, and there are no labels to train one "
                "on; give --train_file a folder with seq.in, seq.out and label"
            )
        intents = labels.new_labels(found.intent_counts, None, str(files.train))
        slots = chunks.new_labels(found.tags)
        remedy = labels.MORE_DATA_REMEDY
        add_prefix_space(source.tokenizer)  # and it is saved so, with the new head
    head_settings = {"intent_labels": list(intents), "slot_labels": list(slots)}
    settings = {
        "task": Path(__file__).resolve().parent.name,
        "problem_type": "intent_and_slots",
        "id2label": {str(index): intent for index, intent in enumerate(intents)},
        "max_seq_length": options.max_seq_length or source.default_length,
        "whole_texts": True,
        **head_settings,
    }

    def build(backbone: Any) -> Any:
        from .model import IntentAndSlots  # only now, because it imports Paddle

        return IntentAndSlots(backbone, len(intents), len(slots))

    def commonest_intent(split: Split) -> dict[str, float]:
        share = 100 * max(label_counts(split).values()) / len(split)
        return {"mean_score": share / 2, "intent_accuracy": share, "slot_f1": 0.0, "sentence_accuracy": 0.0}

    reader = Reader(intents, chunks.TagSet(slots, remedy=remedy), remedy)
    return Task(
        splits=read_partly_labelled(options, files, "intent", reader.read),
        head=Head(HEAD, tuple(intents), build=build, settings=head_settings),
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
