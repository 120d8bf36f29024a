"""The work of a run: load the model, save the baseline, make candidates by the strategy, and select one."""

from __future__ import annotations

import functools
import tempfile
from pathlib import Path
from typing import Any

from compression_core.downloads import downloading
from compression_core.models.loading import load_model
from compression_core.models.model import Model
from compression_core.models.source import Source
from compression_core.quantization.spec import QuantizationSpec
from compression_core.terminal import say, warn
from slimline.candidates.context import RunContext
from slimline.candidates.store import CandidateStore
from slimline.data.eval_samples import affordable_rows, with_dev_rows
from slimline.data.task_data import TaskData
from slimline.evaluation.scorer import Scorer
from slimline.export.exporter import Exporter, ModelExporter
from slimline.export.served import write_served
from slimline.graph_ptq.exporter import GraphExporter, open_exported
from slimline.machine import process_count
from slimline.methods.cascade import cascade_named_stages
from slimline.methods.fine_tuning import fine_tune
from slimline.methods.strategy import run_strategy
from slimline.methods.vocabulary import compare_with_uncut, cut_vocabulary, open_cut
from slimline.request import Request
from slimline.search.auto import Search
from slimline.search.plan import Plan
from slimline.selection.selector import Selector
from slimline.storage.output_folder import export_folder
from slimline.training import distributed
from slimline.validation.warnings import warn_of_a_doubtful_baseline
from slimline.vocabulary.cut import Cut


class Compression:
    """A run's model and its scorer. They load before the folder is opened, so a refusal leaves its files alone."""

    graph: GraphExporter | None = None
    model: Model | None = None

    def __init__(self, request: Request, cut: Cut | None) -> None:
        self.request, self.data, self.options, self.cut = request, request.data, request.data.options, cut
        self.scorer = request.custom_scorer or Scorer.of(request.data)
        if self.options.input_infer_model_path:
            self.graph = open_exported(request.source, self.data, self.scorer.features)
        elif request.cascade_stages:
            for stage in request.cascade_stages:
                self._load(stage.source)  # each is loaded again when its turn comes
        elif cut:
            self._load(request.source)  # the run loads the cut one
        else:
            self.model = request.live_model or self._load(request.source)

    def _load(self, source: Source) -> Model:
        with downloading():
            source.weight_files()
        return load_model(source, self.data.task.head, self.options.seed)

    def worker_model(self) -> Model | None:
        """Return a model like those that the first process will train, for another process."""
        if self.cut is None:
            return self.model
        with tempfile.TemporaryDirectory() as folder:
            self.cut.save(Path(folder))
            return open_cut(Path(folder), self.data)[0]

    def run(self, context: RunContext) -> dict[str, Any]:
        """Do what the options ask, write `best/` and the reports, and return the report."""
        request, options, model = self.request, self.options, self.model
        plan, uncut, vocabulary = Plan(request.search_plan), None, None
        if model and request.times_dev:
            measure = functools.partial(affordable_rows, self.data, model)
            rows = plan.decide("dev rows", lambda: context.journal.once("dev rows", measure))
            self.data = with_dev_rows(self.data, int(rows))
            self.scorer = Scorer.of(self.data)
        store = CandidateStore(context, self.data, self.scorer)
        if process_count() > 1 and (request.cascade_stages or self.graph):
            warn("named stages and exported graphs run in one process, so the others only wait")
        if request.cascade_stages:
            return cascade_named_stages(store, request.cascade_stages)
        if self.cut:
            model, store, uncut, vocabulary = cut_vocabulary(store, self.cut)
        distributed.share_training_for(store.data.task)
        if model and request.fine_tunes:
            model = _fine_tuned(store, model)

        exporter: Exporter = self.graph or store.exporter(model)
        store.add_original(exporter, "cut" if uncut else "original")
        if uncut and vocabulary:
            vocabulary, uncut = compare_with_uncut(store, uncut, vocabulary, request.fine_tunes)
        warn_of_a_doubtful_baseline(store.data, (uncut or store).original.score, request.fine_tunes)
        if options.do_export and isinstance(exporter, ModelExporter):
            with context.stopwatch("export"):
                _export_float(store.data, exporter)

        selector = Selector(store, model.source if model else request.source, uncut, self.graph, request.source)
        selector.sections |= {"vocabulary": vocabulary} if vocabulary else {}
        if options.compresses and "auto" in options.stages and isinstance(exporter, ModelExporter):
            return Search(selector, exporter, plan, request.student).run()
        if options.compresses:
            run_strategy(store, exporter)
        return selector.select_by_the_floor()


def _fine_tuned(store: CandidateStore, model: Model) -> Model:
    store.try_export(model)
    (result,) = store.run_or_restore(
        "fine_tuning", model, [Path()], lambda: [fine_tune(model, store.data, store.scorer, store.journal)]
    )
    return result


def _export_float(data: TaskData, exporter: ModelExporter) -> None:
    """Write the float model, in both formats and ready to serve, to `export_model_dir`."""
    folder = export_folder(data.options)
    replacing = bool(folder.files)
    with folder.claimed(), folder.writing() as staged:
        exporter.save(staged / "model", QuantizationSpec())
        write_served(staged, data, exporter.model.source)
    say(f"exported the float model to {folder.path}{', in place of an earlier export' if replacing else ''}")
