"""One try at a run: which run it is, the claim on its folder, and this process's part in it."""

from __future__ import annotations

import filecmp
import hashlib
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from compression_core.data.store import each_row
from compression_core.errors import InputError
from compression_core.formats import read_versioned
from compression_core.job import Job
from compression_core.journal import journalled
from compression_core.judging import Judge
from compression_core.machine import process_count, process_rank
from compression_core.models.source import refuse_strays
from compression_core.options import CLASSIC_STRATEGY, Options
from compression_core.report.plan import written_names
from compression_core.report.table import show_report
from compression_core.results import (
    BEST,
    LOG,
    REPORT,
    RESUME_FOLDER,
    OutputFolder,
    export_folder,
    make_folder,
    read_manifest,
)
from compression_core.serving.runtime import OnnxRunner
from compression_core.stopwatch import Stopwatch
from compression_core.task import Splits
from compression_core.terminal import say, warn

Report = dict[str, Any]


class Sitting:
    finished: Report | None = None  # the report, if this very run has been finished before

    def __init__(
        self,
        job: Job,
        made_from: str,
        warnings: list[str],
        stopwatch: Stopwatch,
        code: Sequence[Path],
        resumes: bool = True,
        train_first: bool = False,
        own_judge: Judge | None = None,
    ) -> None:
        """Check, without changing anything, that the output folder is free, or holds the very same run.

        `made_from` is a digest of the model and the rows. `own_judge` scores with a live function, which has none.
        """
        self.job, self.warnings, self.stopwatch, self.code, self.resumes = job, warnings, stopwatch, code, resumes
        self.fingerprint, options, path = _fingerprint(job, made_from), job.options, Path(job.options.output_dir)
        if process_rank():
            return
        names = [*written_names(options, train_first), RESUME_FOLDER, LOG]
        if "config.json" in names:  # the folder becomes a checkpoint
            refuse_strays(path, names)
        _spare_the_first_releases_run(self.fingerprint, options)
        self.folder = OutputFolder(path, self.fingerprint, names, options.overwrite_output_dir)
        if self.folder.finished:
            report = read_versioned(path / REPORT, "restore it, or delete it to start again")
            if (own_judge is None or self._scores_alike(own_judge, report)) and self._export_stands(report):
                self.finished = report
                say(f"this run is already finished; to start again, delete {path / REPORT}")
                return
        if options.do_export:
            make_folder(export_folder(options).path, "--export_model_dir", only_check=True)
        make_folder(path, only_check=True)

    def _scores_alike(self, judge: Judge, report: Report) -> bool:
        options, path = self.job.options, self.folder.path
        served = report["best"] and report["best"] | {"path": f"{BEST}/model.onnx"}
        for model in filter(None, (report["original"], served)):
            score = judge(OnnxRunner(path / model["path"], options.thread_count), options.serve_batch_size).score
            if math.isclose(score, model["score"], abs_tol=1e-3):
                continue
            if options.overwrite_output_dir:
                return False
            raise InputError(
                f"{path} holds a finished run in which {model['name']} scored {model['score']:.2f}, not {score:.2f}; "
                "choose another --output_dir, or pass --overwrite_output_dir to replace it"
            )
        return True

    def _export_stands(self, report: Report) -> bool:
        """An export that has since been removed or replaced is made again, but never at the cost of a winner."""
        options, path = self.job.options, self.folder.path
        export = Path(options.export_model_dir)
        if not options.do_export:
            return True
        if (export / "model.onnx").is_file() and filecmp.cmpfiles(export, path, ["model.pdiparams"], shallow=False)[0]:
            return True
        if report["best"]:
            raise InputError(
                f"{path} holds this run, finished, but its export in {export} has been removed or replaced; "
                "give --do_export alone, with another --output_dir"
            )
        return False

    def recall(self) -> Report:
        """Show and return the report of a `finished` run."""
        assert self.finished
        show_report(self.finished, self.folder.path)
        if process_count() > 1:  # the others wait to be told
            from compression_core import team

            with team.assembled(self.fingerprint):
                team.disband(self.finished)
        return self.finished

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
            with journalled(self.folder, self.code, self.stopwatch, self.warnings, resumes=self.resumes) as journal:
                report = work(replace(self.job, journal=journal), self.folder, self.stopwatch)
                if not report["best"]:
                    self.folder.remove(BEST)  # that of a run which this one has replaced
            show_report(report, self.folder.path)
            team.disband(report)
        return report


def rows_digest(splits: Splits) -> str:
    digest = hashlib.sha256()
    for split in (splits.train, splits.dev, splits.test):
        digest.update(b"split")
        for row in each_row(split.rows) if split else ():
            digest.update(repr(row).encode())
    return digest.hexdigest()


def _fingerprint(job: Job, made_from: str) -> str:
    """Return a digest of the options, the model and the rows. An option at its default has no part in it."""
    described = [_settings(job.options.changed), job.options.compresses, job.task.settings, made_from, process_count()]
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()


def _settings(options: dict[str, Any]) -> dict[str, Any]:
    """Return those that bear on the result, as JSON has them."""
    idle = ("output_dir", "overwrite_output_dir", "dry_run", "do_compress")
    return dict(json.loads(json.dumps({name: value for name, value in options.items() if name not in idle})))


def _spare_the_first_releases_run(digest: str, options: Options) -> None:
    """Its fingerprint was made in another way, so only its options show that the same command is being repeated."""
    path = Path(options.output_dir)
    stored = read_manifest(path)
    if not (stored.get("first_release") and stored["finished"] and stored.get("fingerprint") != digest):
        return
    before, now = read_versioned(path / REPORT).get("options", {}), _settings(asdict(options))
    # Those that are unset are resolved in a report, and two have had other defaults.
    compared = {name for name in before if now.get(name) is not None} - {"strategy", "max_seq_length"}
    strategies = ["+".join(options.stages), *[CLASSIC_STRATEGY] * ("strategy" not in options.changed)]
    if before.get("strategy") in strategies and all(before[name] == now[name] for name in compared):
        raise InputError(
            f"{path} holds a run with these options, which an earlier release finished; choose another "
            f"--output_dir, or to start again, delete {path / REPORT} and pass --overwrite_output_dir"
        )
