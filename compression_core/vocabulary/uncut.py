"""The trained model that a run has cut. It stays the original, so that the cut's loss counts against the floor."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer

from compression_core.batches import length
from compression_core.candidates import Candidate, within
from compression_core.job import Job
from compression_core.judging import Judge
from compression_core.models.loading import load_model
from compression_core.models.source import Source
from compression_core.results import OutputFolder, write_tokenizer
from compression_core.serving.timing import Speed
from compression_core.stages import Stages
from compression_core.stopwatch import Stopwatch
from compression_core.terminal import warn
from compression_core.vocabulary.folder import UNCUT_FOLDER


@dataclass(frozen=True)
class Uncut:
    """The uncut model's export, with the job and the judge that tokenise for it."""

    original: Candidate
    job: Job
    judge: Judge
    tokenizer: Tokenizer

    def compare(self, cut: Candidate) -> dict[str, float]:
        """Return what the cut float model loses, and warn if that is already too much."""
        before, options = self.original.score, self.job.options
        if not within(before - options.max_metric_drop, cut):
            warn(
                f"the cut to {options.max_vocab_size:,} tokens alone loses {before - cut.score:.2f} points, "
                "more than --max_metric_drop allows; raise --max_vocab_size, or give more training text"
            )
        return {"score_before": before, "score_after": cut.score, "drop": before - cut.score}

    def on_own_tokens(self, speed: Speed, timed: Judge) -> Speed:
        """Return the uncut model's `speed`, which was taken on the cut tokens of `timed`, for its own shorter texts."""
        ratio = sum(map(length, timed.features)) / sum(map(length, self.judge.features))
        return Speed(speed.latency_ms / ratio, speed.throughput * ratio)


def save_uncut(source: Source, job: Job, folder: OutputFolder, stopwatch: Stopwatch) -> Uncut:
    """Export and score the uncut model in a folder of its own, beside its tokenizer."""
    judge = Judge(job.task.evaluator, job.signature, job.task.splits.dev, job.metric)
    stages = Stages(job, judge, folder, stopwatch)
    exporter = stages.exporter(load_model(source, job.task.head, job.options.seed))
    stages.save_original(exporter, "uncut", Path(UNCUT_FOLDER))
    with folder.writing(UNCUT_FOLDER) as staged:
        write_tokenizer(staged, source.tokenizer)
    return Uncut(stages.original, job, judge, source.tokenizer)
