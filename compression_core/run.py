"""The start of a run: every check on the user's input comes before Paddle is imported and work begins."""

from __future__ import annotations

import functools
import inspect
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from compression_core.batches import Signature
from compression_core.cascade.lineup import Member, default_length, describe_lineup, open_lineup, with_all_inputs
from compression_core.cautions import warn_of_an_idle_regulariser, warn_of_idle_options
from compression_core.data.taken_columns import noting_columns
from compression_core.job import Job
from compression_core.judging import Judge
from compression_core.machine import prepare_for_paddle, process_rank
from compression_core.models.source import Source, open_source
from compression_core.options import Options
from compression_core.overlap import without_overlap
from compression_core.preflight import check_data, check_framework, check_paths, check_teacher, exported_prefix
from compression_core.report.plan import describe_plan, save_plan, show_plan
from compression_core.results import LOG, OutputFolder
from compression_core.scored_rows import within_the_budget
from compression_core.scratch import scratch
from compression_core.sitting import Sitting, rows_digest
from compression_core.stopwatch import Stopwatch, downloading
from compression_core.task import Task
from compression_core.terminal import collected_warnings, noise_to, say
from compression_core.vocabulary.stage import plan_run_cut

if TYPE_CHECKING:
    from compression_core.models.model import Model


def run(
    build_task: Callable[[Any, Source], Task], options: Options, stopwatch: Stopwatch | None = None
) -> dict[str, Any]:
    """Run a task from its files to its report, and return the report, or a dry run's plan."""
    stopwatch = stopwatch or Stopwatch()
    check_paths(options)
    prepare_for_paddle(options.thread_count)
    with collected_warnings() as warnings, quietly():
        with downloading():
            source = open_source(
                options.model_name_or_path,
                revision=options.model_revision,
                subfolder=options.model_subfolder,
                config_file=options.config,
                lower_case=options.do_lower_case,
                with_weights=not options.input_infer_model_path,
                dry_run=options.dry_run,
            )
            length = default_length(options, source)
        options = replace(options, max_seq_length=options.max_seq_length or options.default_length(length))
        source.check_length(options.max_seq_length)
        task = build_task(options, source)
        task = replace(task, program=task.program or f"python {shlex.quote(inspect.getfile(build_task))}")
        job = Job(task, options, Signature(source.input_names, task.outputs, source.pad_token_id))
        code, rows = [Path(inspect.getfile(build_task)).parent], rows_digest(task.splits)
        if task.head.fresh:
            source = replace(source, head_kind=None)
        if members := open_lineup(job, source):
            return _run_named_stages(job, members, rows, warnings, stopwatch, code)
        untrained = source.head_kind != task.head.kind and not options.input_infer_model_path
        if untrained and not task.head.fresh:
            say(f"{source.name} has no trained head for this task, so it is fine-tuned first")

        def load() -> Model:
            from compression_core.models.loading import load_model

            return load_model(source, task.head, options.seed)

        train_first = untrained or options.do_train
        job = without_overlap(within_the_budget(job, source.shape), train_first)
        return carry_out(job, source, load, warnings, stopwatch, train_first=train_first, data_digest=rows, code=code)


def carry_out(
    job: Job,
    source: Source,
    load: Callable[[], Model],
    warnings: list[str],
    stopwatch: Stopwatch,
    *,
    train_first: bool = False,
    judge: Judge | None = None,
    data_digest: str,
    code: Sequence[Path] = (),
    resumes: bool = True,
) -> dict[str, Any]:
    """Check the job, show its plan and run it.

    `judge` scores with the user's own function, and `data_digest` stands for the rows.
    `code` has the folder of the task's source.
    """
    graph_prefix = exported_prefix(job.options)
    check_data(job, train_first)
    check_teacher(source, job.options)
    warn_of_idle_options(job.options, train_first)
    warn_of_an_idle_regulariser(job.options, False)
    cut = plan_run_cut(job, source) if job.options.prune_embeddings else None
    plan = describe_plan(job, source, train_first, cut)
    show_plan(plan, in_full=job.options.dry_run)

    def sit(model_digest: str) -> Sitting:
        return Sitting(job, model_digest + data_digest, warnings, stopwatch, code, resumes, train_first, judge)

    if graph_prefix:
        check_framework(job.options)
        from compression_core.exported.graph import load_graph
        from compression_core.exported.run import open_exported, run_exported

        graph = load_graph(graph_prefix)
        sitting = sit(graph.fingerprint() + source.fingerprint(with_weights=False))
        if result := _without_work(sitting, plan):
            return result
        judge = judge or _judge(job)
        opened = open_exported(graph, source, job, judge)  # a refusal leaves an earlier run's files alone
        return sitting.hold(functools.partial(run_exported, opened, source, judge, warnings))
    sitting = sit(source.fingerprint())
    if result := _without_work(sitting, plan):
        return result
    _fetch(source)
    from compression_core.models.framework import on_device
    from compression_core.pipeline import assist, run_cut_pipeline, run_pipeline

    def work(job: Job, folder: OutputFolder, stopwatch: Stopwatch) -> dict[str, Any]:
        settings: dict[str, Any] = {"train_first": train_first, "warnings": warnings}
        if cut is not None:
            return run_cut_pipeline(cut, job, folder, stopwatch, **settings)
        assert model is not None
        return run_pipeline(model, job, judge or _judge(job), folder, stopwatch, **settings)

    with on_device("cpu"):
        model: Model | None = load()  # weights that fail to load leave an earlier run's files alone
    if cut:
        model = None  # the run loads the cut one
    return sitting.hold(work, lambda: assist(job, model, cut))


def _run_named_stages(
    job: Job, members: Sequence[Member], rows: str, warnings: list[str], stopwatch: Stopwatch, code: Sequence[Path]
) -> dict[str, Any]:
    trains = any(member.trains for member in members)
    job = without_overlap(with_all_inputs(job, members), trains)
    check_data(job, trains)
    warn_of_idle_options(job.options, trains)
    warn_of_an_idle_regulariser(job.options, members[0].trains)
    plan = describe_plan(job, members[-1].source, trains) | {"cascade": describe_lineup(members)}
    show_plan(plan, in_full=job.options.dry_run)
    models = "".join(member.source.fingerprint() for member in members)
    sitting = Sitting(job, models + rows, warnings, stopwatch, code, train_first=trains)
    if result := _without_work(sitting, plan):
        return result
    from compression_core.cascade.named import run_named_stages
    from compression_core.models.framework import on_device
    from compression_core.models.loading import load_model

    for member in members:
        _fetch(member.source)
        with on_device("cpu"):  # weights that fail to load leave an earlier run's files alone
            load_model(member.source, job.task.head)
    return sitting.hold(functools.partial(run_named_stages, members, _judge(job), warnings))


def _without_work(sitting: Sitting, plan: dict[str, Any]) -> dict[str, Any] | None:
    """Make the last checks that need no weights. Return the result of a dry run or a finished one."""
    options = sitting.job.options
    if sitting.finished and not options.dry_run:
        return sitting.recall()
    check_framework(options)
    if options.dry_run and not process_rank():
        save_plan(plan, options)
    return plan if options.dry_run else None


def _fetch(source: Source) -> None:
    """Download the weights now: a failure leaves an earlier run's files alone, and a slow line the budget."""
    if source.location:
        with downloading():
            source.weight_files()


@contextmanager
def quietly() -> Iterator[None]:
    """Give the run its own temporary folder and notes, and keep the frameworks' noise out of the terminal."""
    with scratch() as folder, noting_columns():
        try:
            with noise_to(folder / LOG):
                yield
        finally:
            (folder / LOG).unlink(missing_ok=True)


def _judge(job: Job) -> Judge:
    return Judge(job.task.evaluator, job.signature, job.task.splits.dev, job.metric)
