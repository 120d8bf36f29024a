"""A run's claim on its output folder: free, finished by the same command, or to be resumed."""

from __future__ import annotations

import filecmp
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from compression_core.errors import InputError
from compression_core.models.source import refuse_strays
from compression_core.options import CLASSIC_STRATEGY
from compression_core.terminal import say
from slimline.candidates.context import RunContext
from slimline.evaluation.scorer import Scorer
from slimline.machine import process_rank
from slimline.request import Request, effective_options
from slimline.runtime.session import OnnxRunner
from slimline.storage.formats import read_versioned
from slimline.storage.journal import journalled
from slimline.storage.layout import BEST, LOG, REPORT, RESUME_FOLDER, written_names
from slimline.storage.output_folder import OutputFolder, export_folder, make_folder, read_manifest


class RunFolder:
    finished_report: dict[str, Any] | None = None  # if this very run has been finished before

    def __init__(self, request: Request) -> None:
        """Check, without changing anything, that the output folder is free, or holds the very same run."""
        self.request, self.options, self.fingerprint = request, request.data.options, request.fingerprint()
        self.path = Path(self.options.output_dir)
        if process_rank():  # only the first process has the folder
            return
        names = [*written_names(self.options, request.fine_tunes), RESUME_FOLDER, LOG]
        if "config.json" in names:  # the folder becomes a checkpoint
            refuse_strays(self.path, names)
        self._protect_a_first_release_run()
        self.folder = OutputFolder(self.path, self.fingerprint, names, self.options.overwrite_output_dir)
        if self.folder.finished:
            report = read_versioned(self.path / REPORT, "restore it, or delete it to start again")
            scorer = request.custom_scorer
            if (scorer is None or self._has_same_scores(scorer, report)) and self._export_is_intact(report):
                self.finished_report = report
                say(f"this run is already finished; to start again, delete {self.path / REPORT}")
                return
        if self.options.do_export:
            make_folder(export_folder(self.options).path, "--export_model_dir", only_check=True)
        make_folder(self.path, only_check=True)

    @contextmanager
    def open(self) -> Iterator[RunContext]:
        """Lock the folder, and resume any earlier attempt. The run is finished if the block ends well."""
        request = self.request
        code = [request.task_folder] if request.task_folder else []
        with journalled(self.folder, code, request.stopwatch, request.warnings, resumes=request.resumes) as journal:
            yield RunContext(self.folder, journal, request.stopwatch, request.warnings)
            if not self.options.compresses:
                self.folder.remove(BEST)  # that of a run which this one has replaced

    def _has_same_scores(self, scorer: Scorer, report: dict[str, Any]) -> bool:
        """A user's own function has no digest, so it counts as the same if it still gives the saved scores."""
        options = self.options
        served = report["best"] and report["best"] | {"path": f"{BEST}/model.onnx"}
        for model in filter(None, (report["original"], served)):
            score = scorer(OnnxRunner(self.path / model["path"], options.thread_count), options.serve_batch_size).score
            if math.isclose(score, model["score"], abs_tol=1e-3):
                continue
            if options.overwrite_output_dir:
                return False
            raise InputError(
                f"{self.path} holds a finished run in which {model['name']} scored {model['score']:.2f}, not "
                f"{score:.2f}; choose another --output_dir, or pass --overwrite_output_dir to replace it"
            )
        return True

    def _export_is_intact(self, report: dict[str, Any]) -> bool:
        """An export that has since been removed or replaced is made again, but never at the cost of `best/`."""
        export = Path(self.options.export_model_dir)
        if not self.options.do_export:
            return True
        same_weights = filecmp.cmpfiles(export, self.path, ["model.pdiparams"], shallow=False)[0]
        if (export / "model.onnx").is_file() and same_weights:
            return True
        if report["best"]:
            raise InputError(
                f"{self.path} holds this run, finished, but its export in {export} has been removed or replaced; "
                "give --do_export alone, with another --output_dir"
            )
        return False

    def _protect_a_first_release_run(self) -> None:
        """Its fingerprint was made in another way, so only its options show that the same command is being repeated."""
        options, stored = self.options, read_manifest(self.path)
        if not (stored.get("first_release") and stored["finished"] and stored.get("fingerprint") != self.fingerprint):
            return
        before, now = read_versioned(self.path / REPORT).get("options", {}), effective_options(asdict(options))
        # Those that are unset are resolved in a report, and three have had other defaults.
        compared = {name for name in before if now.get(name) is not None} - {"strategy", "max_seq_length", "dar_weight"}
        strategies = ["+".join(options.stages), *[CLASSIC_STRATEGY] * ("strategy" not in options.changed)]
        if before.get("strategy") in strategies and all(before[name] == now[name] for name in compared):
            raise InputError(
                f"{self.path} holds a run with these options, which an earlier release finished; choose another "
                f"--output_dir, or to start again, delete {self.path / REPORT} and pass --overwrite_output_dir"
            )
