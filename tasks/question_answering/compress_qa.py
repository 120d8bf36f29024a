"""Compress an extractive question-answering model."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from compression_core import Head, Options, Output, Task, folder_package, option, run_script

if TYPE_CHECKING:
    from compression_core.models.source import Source

WINDOW = 384  # as in the pipeline of transformers


@dataclass(frozen=True)
class QAOptions(Options):
    max_seq_length: int = option(None, f"the most tokens in one window, with the question; unset, {WINDOW}", least=4)
    doc_stride: int = option(128, "tokens from the start of one window to the start of the next", least=1)
    max_query_length: int = option(64, "the most tokens of a question", least=1)
    max_empty_windows: int | None = option(
        None, "the most windows without the answer that a training question gives; by default, all", least=1
    )
    n_best_size: int = option(20, "the best starts and ends that are paired in each window", least=1)
    max_answer_length: int = option(30, "the most tokens of an answer", least=1)
    null_score_diff_threshold: float = option(0.0, "how far 'no answer' must outscore the best answer")
    allow_no_answer: bool | None = option(
        None, "true or false; by default, whether a training or dev question lacks one"
    )
    language: str | None = option(
        None, "SQuAD's metric or CMRC's; by default, that of the questions", choices=("en", "zh")
    )

    def default_length(self, models_own: int) -> int:
        return min(WINDOW, models_own)


OPTIONS = QAOptions


def build_task(options: QAOptions, source: Source) -> Task:
    from .data import label_counts, read_data
    from .evaluator import Evaluator

    splits, detected = read_data(options)
    settings = {
        "task": Path(__file__).resolve().parent.name,
        "problem_type": "question_answering",
        "id2label": {},
        "max_seq_length": min(options.max_seq_length or WINDOW, source.max_length),
        "doc_stride": options.doc_stride,
        "max_query_length": options.max_query_length,
        "n_best_size": options.n_best_size,
        "max_answer_length": options.max_answer_length,
        "null_score_diff_threshold": options.null_score_diff_threshold,
        **detected,
    }
    return Task(
        splits=splits,
        head=Head("QuestionAnswering"),
        outputs=(Output("start_logits", "position"), Output("end_logits", "position")),
        evaluator=Evaluator(settings, source.tokenizer),
        metrics=Evaluator.metrics,
        settings=settings,
        label_counts=lambda split: dict(sorted(label_counts(split).items())),
        chance=lambda split: dict.fromkeys(Evaluator.metrics, 100 * label_counts(split)["unanswerable"] / len(split)),
    )


def main(argv: Sequence[str] | None = None) -> int:
    return run_script(build_task, argv, description=__doc__, options=OPTIONS)


if __name__ == "__main__":
    __package__ = folder_package(__file__)
    sys.exit(main())
