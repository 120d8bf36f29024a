"""One try at a run: which run it is, the claim on its folder, and this process's part in it."""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from compression_core.data.store import each_row
from compression_core.job import Job
from compression_core.journal import RESUME_FOLDER, journalled
from compression_core.machine import process_count, process_rank
from compression_core.models.source import Source, refuse_strays
from compression_core.report.plan import written_names
from compression_core.report.table import show_report
from compression_core.results import OutputFolder, export_folder, make_folder
from compression_core.stopwatch import Stopwatch
from compression_core.terminal import warn

Report = dict[str, Any]


class Sitting:
    def __init__(
        self,
        job: Job,
        model_digest: str,
        warnings: list[str],
        started: float,
        code: Sequence[Path],
        resumes: bool = True,
        train_first: bool = False,
    ) -> None:
        """Check that the output folder is free, or holds an earlier try at the very same run."""
        self.job, self.warnings, self.started, self.code, self.resumes = job, warnings, started, code, resumes
        self.fingerprint, options = fingerprint(job, model_digest), job.options
        if process_rank():
            return
        if options.do_export:
            make_folder(export_folder(options).path, "--export_model_dir")
        names = [*written_names(options, train_first), RESUME_FOLDER]
        if "config.json" in names:  # the folder becomes a checkpoint
            refuse_strays(Path(options.output_dir), names)
        self.folder = OutputFolder(Path(options.output_dir), self.fingerprint, names, options.overwrite_output_dir)
        make_folder(self.folder.path)

    def fetch(self, source: Source) -> None:
        """Download the weights now: a failure leaves an earlier run's files alone, and a slow line the budget."""
        if source.location:
            fetching = time.monotonic()
            source.weight_files()
            self.started += time.monotonic() - fetching

    def hold(
        self, work: Callable[[Job, OutputFolder, Stopwatch], Report], assist: Callable[[], Report] | None = None
    ) -> Report:
        """Return the report. The first process does the `work` and all the writing, and any others `assist`."""
        from compression_core import team
        from compression_core.models.framework import on_device

        with on_device("cpu"), team.assembled(self.fingerprint):
            if process_rank():
                return assist() if assist else team.assist(None, self.job)
            if process_count() > 1 and not assist:
                warn("named stages and exported graphs do not share their work, so the other processes only wait")
            stopwatch = Stopwatch(self.started)
            with journalled(self.folder, self.code, stopwatch, self.warnings, resumes=self.resumes) as journal:
                report = work(replace(self.job, journal=journal), self.folder, stopwatch)
                show_report(report, self.folder.path)
            team.disband(report)
        return report


def fingerprint(job: Job, model_digest: str) -> str:
    """Return a digest of the options, the model and the data. An option at its default has no part in it."""
    options, splits = job.options, job.task.splits
    settings = {name: value for name, value in options.changed.items() if "output_dir" not in name}
    described = [settings, job.task.settings, model_digest, process_count()]
    digest = hashlib.sha256(json.dumps(described, sort_keys=True).encode())
    for path in options.data_paths.values():
        for file in sorted(path.iterdir()) if path.is_dir() else [path]:
            if file.is_file():
                with file.open("rb") as content:
                    digest.update(hashlib.file_digest(content, "sha256").digest())
    for split in filter(None, (splits.train, splits.dev, splits.test)) if options.model_name_or_path else ():
        # Rows also depend on the files beside the data, such as a list of labels.
        for row in each_row(split.rows):
            digest.update(repr(row).encode())
    return digest.hexdigest()
