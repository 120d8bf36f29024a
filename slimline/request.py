"""What a run is asked to do, and the fingerprint by which the same command is recognised."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from compression_core.data.store import each_row
from compression_core.models.source import Source
from compression_core.task import Splits
from slimline.cascade.stages import NamedStage
from slimline.data.task_data import TaskData
from slimline.evaluation.scorer import Scorer
from slimline.graph_ptq.files import graph_digest
from slimline.machine import process_count
from slimline.stopwatch import Stopwatch

if TYPE_CHECKING:
    from compression_core.models.model import Model

_WITHOUT_EFFECT = ("output_dir", "overwrite_output_dir", "dry_run", "do_compress")


@dataclass(frozen=True)
class Request:
    data: TaskData
    source: Source
    rows_digest: str
    stopwatch: Stopwatch
    warnings: list[str]  # receives every warning of the run
    fine_tunes: bool = False
    cascade_stages: Sequence[NamedStage] = ()  # if the user names them
    task_folder: Path | None = None  # an unfinished run does not resume once the code in it has changed
    times_dev: bool = False  # the run scores only as many of dev's rows as it finds that it has time for
    search_plan: dict[str, Any] = field(default_factory=dict)  # the decisions of `--plan`
    student: Source | None = None  # if the user names one
    # Only a PaddleNLP trainer sets these.
    live_model: Model | None = None
    custom_scorer: Scorer | None = None
    resumes: bool = True

    def fingerprint(self) -> str:
        """Return a digest of the options, the models and the rows. An option at its default has no part in it."""
        options = self.data.options
        if prefix := options.input_infer_model_path:
            models = graph_digest(Path(prefix).expanduser()) + self.source.fingerprint(with_weights=False)
        else:
            models = "".join(stage.source.fingerprint() for stage in self.cascade_stages) or self.source.fingerprint()
        settings = effective_options(options.changed), options.compresses, self.data.task.settings
        described = [*settings, models + self.rows_digest, process_count()]
        described += filter(
            None, [self.search_plan, self.student and self.student.fingerprint(with_weights=not options.dry_run)]
        )
        described += [hashlib.sha256(content).hexdigest() for content in self.data.task.files.values()]
        return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()


def effective_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return those that bear on the result, as JSON has them."""
    return dict(json.loads(json.dumps({name: v for name, v in options.items() if name not in _WITHOUT_EFFECT})))


def rows_digest(splits: Splits) -> str:
    digest = hashlib.sha256()
    for split in (splits.train, splits.dev, splits.test, *filter(None, [splits.supervised])):
        digest.update(b"split")
        for row in itertools.chain(each_row(split.rows), split.corpus) if split else ():
            digest.update(repr(row).encode())
    return digest.hexdigest()
