"""A strategy on a graph, from `--input_infer_model_path` to `best/`."""

from __future__ import annotations

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

from compression_core.cautions import warn_of_a_doubtful_baseline
from compression_core.conclusion import Conclusion
from compression_core.errors import InputError
from compression_core.exported.binding import vocabulary_size
from compression_core.exported.exporter import GraphExporter
from compression_core.exported.graph import Graph
from compression_core.job import Job
from compression_core.judging import Judge
from compression_core.models.framework import copying_kernels, on_device
from compression_core.models.source import Source
from compression_core.models.tokenizer import table_rows
from compression_core.quantization.plan import Plan
from compression_core.results import OutputFolder
from compression_core.roster import Roster, describe_products, kernels
from compression_core.stopwatch import Stopwatch
from compression_core.terminal import progress, warn


@copying_kernels()
def open_exported(graph: Graph, source: Source, job: Job, judge: Judge) -> tuple[GraphExporter, Plan]:
    """Return the exporter of `graph`, and the plan of its tables. A graph that will not do is refused here."""
    with on_device("cpu"):
        exporter = GraphExporter(graph, job, judge.features)
        exporter.require_float()
        _check_tokenizer(vocabulary_size(graph, exporter.binding), graph, source)
        return exporter, exporter.tables() if job.options.compresses and "embeddings" in job.options.stages else Plan()


@copying_kernels()
def run_exported(
    opened: tuple[GraphExporter, Plan],
    source: Source,
    judge: Judge,
    warnings: list[str],
    job: Job,
    folder: OutputFolder,
    watch: Stopwatch,
) -> dict[str, Any]:
    """Quantise an `opened` graph, whose tokenizer and labels are those of `source`, and return the report."""
    (exporter, tables), options, roster = opened, job.options, Roster(job, judge, folder, watch)

    def enter(prefix: Path, plan: Plan, error: float | None = None, baseline: str = "") -> None:
        details = {} if error is None else describe_products(list(exporter.graph.products), plan)
        write = functools.partial(exporter.save, plan=plan, error=error)
        roster.enter(prefix, write, details, kernels(plan), baseline=baseline)

    enter(Path("model"), Plan(), baseline="original")
    warn_of_a_doubtful_baseline(job, roster.original.score, just_trained=False)
    if options.compresses and "ptq" in options.stages:
        with watch("ptq"):
            for result in progress(exporter.quantiser().plans(), "ptq", 1 + len(options.grid)):
                enter(Path(result.name, "int8"), result.plan, result.error)
                if tables.tables:
                    enter(Path(result.name, "quant_emb"), replace(result.plan, tables=tables.tables), result.error)
    elif tables.tables:
        enter(Path("quant_emb"), tables)
    return Conclusion(roster, source.tokenizer, exporter.predictor, warnings).by_the_floor()


def _check_tokenizer(rows: float, graph: Graph, source: Source) -> None:
    if source.tokenizer is None:
        return
    tokens = table_rows(source.tokenizer)
    found = f"{graph.prefix} has a table of {rows:,} words, but the tokenizer of {source.name} has {tokens:,}"
    if tokens > rows:
        raise InputError(f"{found}; give --model_name_or_path the model that was exported")
    if rows != float("inf") and rows != source.config["vocab_size"]:
        warn(f"{found}, so it may be another model's")
