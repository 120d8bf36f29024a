"""Running a fixed strategy. Each method runs on every output of the one before, and every result is a candidate."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from compression_core.models.model import Model
from compression_core.options import DYNAMIC, width_folder
from compression_core.quantization.spec import QuantizationSpec
from slimline.candidates.store import CandidateStore
from slimline.console import progress
from slimline.export.exporter import Exporter, ModelExporter
from slimline.methods.dynabert import dynabert
from slimline.methods.prune import prune_on_training_text
from slimline.methods.ptq import logit_error_meter, ptq
from slimline.methods.qat import qat


def run_strategy(store: CandidateStore, exporter: Exporter) -> None:
    """Add to the store what `--strategy` makes of the exporter's model."""
    options, base = store.options, Path()
    methods = options.stages
    if not (isinstance(exporter, ModelExporter) and {"prune", "dynabert"} & {*methods}):
        _quantize(store, exporter, base)
        if "qat" in methods and "ptq" not in methods:
            _ptq(store, exporter, base, with_grid=False)
        return

    _quantize_unpruned(store, exporter, base)
    if "prune" in methods:
        model, base = exporter.model, Path(options.prune_folder)
        (pruned,) = store.run_or_restore("prune", model, [base], lambda: [prune_on_training_text(model, store.data)])
        exporter = _add_float(store, pruned, base)
        if "dynabert" not in methods:
            _quantize(store, exporter, base)
            return
        _quantize_unpruned(store, exporter, base)
    teacher, folders = exporter.model, [base / width_folder(width) for width in options.widths]
    students = store.run_or_restore(
        "dynabert", teacher, folders, lambda: dynabert(teacher, store.data, store.scorer, store.journal)
    )
    for folder in folders:
        _quantize(store, _add_float(store, next(students), folder), folder)


def _quantize_unpruned(store: CandidateStore, exporter: Exporter, base: Path) -> None:
    """Quantise a model that is about to be pruned, in case every pruned one loses too much. It needs no grid."""
    if {"ptq", "qat"} & {*store.options.stages}:
        _ptq(store, exporter, base, with_grid=False)
    else:
        _quantize(store, exporter, base)


def _add_float(store: CandidateStore, model: Model, base: Path) -> ModelExporter:
    exporter = store.exporter(model)
    store.add(exporter, base / "model", QuantizationSpec())
    return exporter


def _quantize(store: CandidateStore, exporter: Exporter, base: Path) -> None:
    """Run the strategy's quantising methods. PTQ and QAT are separate branches from the same float model."""
    methods = store.options.stages
    if "ptq" in methods:
        _ptq(store, exporter, base, with_grid=True)
    if "qat" in methods and isinstance(exporter, ModelExporter):
        _qat(store, exporter.model, base)
    if "embeddings" in methods and not {"ptq", "qat"} & {*methods}:
        store.add(exporter, base / "quant_emb", QuantizationSpec(embeddings=exporter.quantized_embeddings))


def _ptq(store: CandidateStore, exporter: Exporter, base: Path, *, with_grid: bool) -> None:
    names = [DYNAMIC, *(store.options.grid if with_grid else ())]
    if not _recall_int8(store, (base / name for name in names)):
        with store.stopwatch("ptq"):
            for result in progress(ptq(exporter, store.data, with_grid=with_grid), "ptq", len(names)):
                _add_int8(store, exporter, base / result.name, result.spec, result.error)


def _qat(store: CandidateStore, model: Model, base: Path) -> None:
    if _recall_int8(store, [base]):
        return
    with store.stopwatch("qat"), store.journal.stage(f"qat in {base}"):
        trained = qat(model, store.data, store.scorer, store.journal)
        with store.folder.writing(base) as staged:
            trained.save(staged)
        store.journal.keep(f"qat in {base}", (), store.folder.written)
        exporter = store.exporter(trained.model)
        _add_int8(store, exporter, base, trained.spec, logit_error_meter(exporter, store.data)(trained.spec))


def _recall_int8(store: CandidateStore, folders: Iterable[Path]) -> bool:
    names = ["int8", *["quant_emb"] * ("embeddings" in store.options.stages)]
    return store.recall(folder / name for folder in folders for name in names)


def _add_int8(store: CandidateStore, exporter: Exporter, folder: Path, spec: QuantizationSpec, error: float) -> None:
    store.add(exporter, folder / "int8", spec, error)
    if "embeddings" in store.options.stages:
        store.add(exporter, folder / "quant_emb", replace(spec, embeddings=exporter.quantized_embeddings), error)
