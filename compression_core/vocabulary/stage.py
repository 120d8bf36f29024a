"""`--prune_embeddings`: the cut as the first stage of a run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from compression_core.job import Job
from compression_core.models.source import Source, open_source
from compression_core.results import OutputFolder
from compression_core.terminal import progress
from compression_core.vocabulary.cut import Cut, plan_cut
from compression_core.vocabulary.effect import describe_effect, show_effect
from compression_core.vocabulary.folder import CUT_FOLDER, check_folder

_ROWS_AT_ONCE = 500


def plan_run_cut(job: Job, source: Source) -> Cut:
    """Choose the tokens from the training text alone. Nothing is written, and no weights are read."""
    limits = job.options.max_vocab_size, job.options.max_seq_length
    return plan_cut(source, _training_ids(job), *limits, job.task.splits.train.source)


def apply_cut(cut: Cut, job: Job, folder: OutputFolder) -> tuple[Source, Job, dict[str, Any]]:
    """Write the cut model. Return it as it reloads, the job that tokenises for it, and the effect on dev."""
    dev = job.task.splits.dev
    check_folder(folder.path / CUT_FOLDER)
    with folder.writing(CUT_FOLDER, as_a_whole=True) as staged:
        cut.save(staged)
    source, cut_job = open_cut(folder.path / CUT_FOLDER, job)
    effect = describe_effect(cut.pieces, cut.kept, zip(_dev_ids(job), _dev_ids(cut_job), strict=True), dev.source)
    show_effect(effect)
    return source, cut_job, effect


def open_cut(path: Path, job: Job) -> tuple[Source, Job]:
    """Return a saved cut, and the job that tokenises for it."""
    source, task = open_source(str(path)), job.task
    evaluator = type(task.evaluator)(task.settings, source.tokenizer)  # type: ignore[call-arg]
    signature = replace(job.signature, pad_token_id=source.pad_token_id)
    return source, replace(job, task=replace(task, evaluator=evaluator), signature=signature)


def _training_ids(job: Job) -> Iterator[Sequence[int]]:
    """Yield the token ids of the training text, exactly as the task gives them to the model."""
    train = job.task.splits.train
    for start in progress(range(0, len(train), _ROWS_AT_ONCE), "counting tokens"):
        rows = train.subset(range(start, min(start + _ROWS_AT_ONCE, len(train)))).take()
        yield from (feature.inputs["input_ids"] for feature in job.task.evaluator.encode(rows))


def _dev_ids(job: Job) -> list[list[int]]:
    rows = job.task.splits.dev.take()
    ids: list[list[int]] = [[] for _ in rows]
    for feature in job.task.evaluator.encode(rows):
        ids[feature.example] += feature.inputs["input_ids"]
    return ids
