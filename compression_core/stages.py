"""Running a strategy. Each stage runs on every output of the one before, and every result is a candidate."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from compression_core.errors import InputError
from compression_core.export.exporter import Exporter
from compression_core.judging import Verdict
from compression_core.models.checkpoint import restore_checkpoint, save_checkpoint
from compression_core.models.loading import load_model
from compression_core.models.model import Model
from compression_core.models.shape import StackShape
from compression_core.models.source import open_source
from compression_core.options import RUN_TIME, width_folder
from compression_core.pruning.dynabert import dynabert
from compression_core.pruning.tokens import token_shares
from compression_core.pruning.uneven import prune
from compression_core.quantization.embeddings import integer_tables
from compression_core.quantization.plan import Plan, products
from compression_core.quantization.ptq import error_meter, quantise
from compression_core.quantization.qat import qat, save_state
from compression_core.roster import Roster, describe_products, kernels
from compression_core.terminal import progress, say


class Stages(Roster):
    """Makes the models of one run."""

    def exporter(self, model: Model) -> Exporter:
        with self.stopwatch("export"):
            return Exporter(model, self.job, self.parity)

    def try_export(self, model: Model) -> None:
        """An export that fails should fail before any training."""
        with tempfile.TemporaryDirectory() as trial:
            self.exporter(model).save(Path(trial) / "model", Plan())

    def save_original(self, exporter: Exporter, name: str = "original", base: Path = Path()) -> None:
        """Save and score the baseline. It comes before any stage, so a model that cannot export fails early."""
        self.add(exporter, base / "model", Plan(), baseline=name)

    def save_trainable(self, model: Model, base: Path) -> None:
        """Save a checkpoint, and check that it reloads as the same model."""
        with self.stopwatch("export"), self.folder.writing(base) as staged:
            save_checkpoint(model, staged)
            live = model.source.folder is None  # its class may be the user's own, and it may have no tokenizer
            reloaded = restore_checkpoint(model, staged) if live else load_model(open_source(str(staged)), model.head)
            self.parity.check(f"the checkpoint in {self.folder.path / base}", reloaded, self.parity.run(model))

    def made(self, stage: str, like: Model, bases: Sequence[Path], make: Callable[[], list[Model]]) -> Iterator[Model]:
        """Yield the model for each of `bases`. Unless an earlier try did, `make` them first, and save them there."""
        journal, name, models = self.job.journal, f"{stage} in {bases[0]}", list[Model]()
        if journal.recall(name):
            say(f"{stage.replace('_', '-')} was finished before")
        else:
            with self.stopwatch(stage), journal.stage(name):
                models, files = make(), []
                for place, base in enumerate(bases):
                    self.save_trainable(models[place], base)
                    files += self.folder.written
                journal.keep(name, (), files)
        for base in bases:
            yield models.pop(0) if models else restore_checkpoint(like, self.folder.path / base)

    def run(self, exporter: Exporter) -> None:
        """Run the strategy on the exporter's model."""
        options, base = self.job.options, Path()
        stages = options.stages
        if not {"prune", "dynabert"} & {*stages}:
            self._quantise(exporter, base)
            if "qat" in stages and "ptq" not in stages:
                self._ptq(exporter, base, with_grid=False)
            return
        self._fall_back_on(exporter, base)
        if "prune" in stages:
            model, base = exporter.model, Path(options.prune_folder)
            (pruned,) = self.made("prune", model, [base], lambda: [prune(model, self.job)])
            exporter = self._add_smaller(pruned, base)
            if "dynabert" not in stages:
                self._quantise(exporter, base)
                return
            self._fall_back_on(exporter, base)
        teacher, folders = exporter.model, [base / width_folder(width) for width in options.widths]
        narrow = self.made("dynabert", teacher, folders, lambda: [*dynabert(teacher, self.job, self.judge).values()])
        for folder in folders:
            self._quantise(self._add_smaller(next(narrow), folder), folder)

    def _fall_back_on(self, exporter: Exporter, base: Path) -> None:
        """Quantise a model that is about to be cut, in case every cut loses too much. It needs no grid."""
        if {"ptq", "qat"} & {*self.job.options.stages}:
            self._ptq(exporter, base, with_grid=False)
        else:
            self._quantise(exporter, base)

    def _add_smaller(self, model: Model, base: Path) -> Exporter:
        say(f"{base}: keeps {describe_sizes(model.shape)}")
        exporter = self.exporter(model)
        self.add(exporter, base / "model", Plan())
        return exporter

    def _quantise(self, exporter: Exporter, base: Path) -> None:
        """Run the strategy's quantising stages. PTQ and QAT are separate branches from the same float model."""
        stages = self.job.options.stages
        if "ptq" in stages:
            self._ptq(exporter, base, with_grid=True)
        if "qat" in stages:
            self._qat(exporter.model, base)
        if "embeddings" in stages and "ptq" not in stages and "qat" not in stages:
            self.add(exporter, base / "quant_emb", self._tables(exporter.model))

    def _ptq(self, exporter: Exporter, base: Path, *, with_grid: bool) -> None:
        names = [RUN_TIME, *(self.job.options.grid if with_grid else ())]
        if self._recall_integers(base / name for name in names):
            return
        with self.stopwatch("ptq"):
            tables = self._tables(exporter.model)
            results = quantise(exporter.model, self.job, exporter.runner, with_grid=with_grid)
            for result in progress(results, "ptq", len(names)):
                self._add_integers(exporter, base / result.name, result.plan, tables, result.error)

    def _qat(self, model: Model, base: Path) -> None:
        if self._recall_integers([base]):
            return
        with self.stopwatch("qat"), self.job.journal.stage(f"qat in {base}"):
            trained = qat(model, self.job, self.judge)
            with self.folder.writing(base) as staged:
                save_state(trained, staged)
            self.job.journal.keep(f"qat in {base}", (), self.folder.written)
            exporter = self.exporter(trained.model)
            error = error_meter(self.job, exporter.runner)(trained.plan)
            self._add_integers(exporter, base, trained.plan, self._tables(trained.model), error)

    def _recall_integers(self, folders: Iterable[Path]) -> bool:
        kinds = ["int8", *["quant_emb"] * ("embeddings" in self.job.options.stages)]
        return self.recall(folder / kind for folder in folders for kind in kinds)

    def _tables(self, model: Model) -> Plan:
        """Return a plan with the tables that the strategy stores as bytes, if any."""
        if "embeddings" not in self.job.options.stages:
            return Plan()
        if not (tables := integer_tables(model, self.job.options.embedding_quantize_type)):
            raise InputError("the model has no embedding table; leave embeddings out of --strategy")
        return Plan(tables=tables)

    def _add_integers(self, exporter: Exporter, folder: Path, plan: Plan, tables: Plan, error: float) -> None:
        self.add(exporter, folder / "int8", plan, error)
        if tables.tables:
            self.add(exporter, folder / "quant_emb", replace(plan, tables=tables.tables), error)

    def add(
        self,
        exporter: Exporter,
        prefix: Path,
        plan: Plan,
        error: float | None = None,
        baseline: str = "",
        *,
        trial: bool = False,
    ) -> Verdict:
        """Save the exporter's model under `plan`, check it and score it. A search's `trial` gets no Paddle graph."""
        shape = exporter.model.shape
        details: dict[str, Any] = {"heads": list(shape.heads), "neurons": list(shape.neurons)}
        if shape.first_layers:
            details["first_layers"] = shape.first_layers
        if shape.gates or shape.forks:
            details["tokens"], wide = token_shares(exporter.model, self.job.signature, self.judge.features)
            if shape.forks:
                details |= {"wide_neurons": list(shape.forks), "wide_tokens": wide}
        if error is not None:
            details |= describe_products(list(products(shape)), plan)
        write = functools.partial(exporter.save, plan=plan, error=error or 0.0, plain=bool(baseline), paddle=not trial)
        work = shape, kernels(plan), tuple(details.get("tokens", ()))
        return self.enter(prefix, write, details, work, baseline=baseline, once=not trial)


def describe_sizes(shape: StackShape) -> str:
    def span(sizes: tuple[int, ...]) -> str:
        return str(sizes[0]) if len(set(sizes)) == 1 else f"{min(sizes)} to {max(sizes)}"

    first = f", with only the first token in the last {shape.first_layers}" if shape.first_layers else ""
    gates = f", dropping tokens before layer {', '.join(map(str, shape.gates))}" if shape.gates else ""
    forked = [str(layer) for layer, wide in enumerate(shape.forks) if wide]
    forks = f", forked in layer {', '.join(forked)}" if forked else ""
    widest = tuple(shape.fork_at(layer) or size for layer, size in enumerate(shape.neurons))
    return f"{span(shape.heads)} heads and {span(widest)} FFN neurons a layer{forks}{gates}{first}"
