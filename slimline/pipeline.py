"""The one run driver, for scripts, exported graphs, cascades and the trainer.

Every check on the user's input comes before Paddle is imported, and all loading before the output folder is touched.
"""

from __future__ import annotations

import inspect
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from compression_core.batches import Signature
from compression_core.data.taken_columns import noting_columns
from compression_core.downloads import downloading
from compression_core.models.source import Source, open_source
from compression_core.options import Options
from compression_core.task import Task
from compression_core.terminal import say
from slimline.cascade.stages import default_length, open_stages, with_all_inputs
from slimline.console import collected_warnings, noise_to, show_messages
from slimline.data.eval_samples import within_the_budget
from slimline.data.overlap import without_overlap
from slimline.data.task_data import TaskData
from slimline.machine import prepare_for_paddle, process_count, process_rank
from slimline.report.plan import describe_plan, save_plan, show_plan
from slimline.report.table import show_report
from slimline.request import Request, rows_digest
from slimline.run_folder import RunFolder
from slimline.search.plan import read_plan
from slimline.search.pretrained import open_named_student
from slimline.stopwatch import Stopwatch
from slimline.storage.layout import LOG
from slimline.storage.scratch import scratch
from slimline.validation.errors import check_data, check_exported_graph, check_framework, check_paths, check_teacher
from slimline.validation.warnings import warn_of_an_idle_regulariser, warn_of_idle_options
from slimline.vocabulary.cut import plan_cut_for

Report = dict[str, Any]


def run_from_files(build_task: Callable[[Any, Source], Task], options: Options, stopwatch: Stopwatch) -> Report:
    """Open the model, have the task read its files, and `run`."""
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
        task, script = build_task(options, source), inspect.getfile(build_task)
        task = replace(task, program=task.program or f"python {shlex.quote(script)}")
        data = TaskData(task, options, Signature(source.input_names, task.outputs, source.pad_token_id))
        source = replace(source, head_kind=None) if task.head.fresh else source

        if stages := open_stages(data, source):
            data, fine_tunes, times_dev = with_all_inputs(data, stages), any(stage.trains for stage in stages), False
        else:
            untrained = not task.head.is_trained_in(source) and not options.input_infer_model_path
            if untrained and not task.head.fresh:
                say(f"{source.name} has no trained head for this task, so it is fine-tuned first")
            fine_tunes = untrained or options.do_train
            data, times_dev = within_the_budget(data, source.encoder_config, fine_tunes)
        data, digest = without_overlap(data, fine_tunes), rows_digest(task.splits)
        request = Request(data, source, digest, stopwatch, warnings, fine_tunes, stages, Path(script).parent, times_dev)
        return run(request)


def run(request: Request) -> Report:
    """Check the request, show its plan and carry it out. Return the report, or a dry run's plan."""
    data, options = request.data, request.data.options
    check_exported_graph(options)
    check_data(data, request.fine_tunes)
    check_teacher(request.source, options)
    student = open_named_student(options, request.source)
    request = replace(request, search_plan=read_plan(options, request.fine_tunes), student=student)
    warn_of_idle_options(options, request.fine_tunes)
    warn_of_an_idle_regulariser(options, bool(request.cascade_stages) and request.cascade_stages[0].trains)
    cut = plan_cut_for(data, request.source) if options.prune_embeddings else None
    cascade = [{"name": s.source.name, "layers": s.layers, "trains": s.trains} for s in request.cascade_stages]
    plan = describe_plan(data, request.source, request.fine_tunes, cut, cascade)
    show_plan(plan, in_full=options.dry_run)

    folder = RunFolder(request)
    if folder.finished_report and not options.dry_run and process_count() == 1:
        show_report(folder.finished_report, Path(options.output_dir))
        return folder.finished_report
    check_framework(options)
    if options.dry_run:
        if not process_rank():
            save_plan(plan, options)
        return plan

    from slimline.compression import Compression  # these import Paddle
    from slimline.framework import copying_kernels, on_device
    from slimline.training import distributed
    from slimline.training.loop import worker_loop

    with on_device("cpu"), copying_kernels():
        compression = Compression(request, cut)
        with distributed.process_group(folder.fingerprint) as group:
            if process_rank():
                return worker_loop(group, compression.worker_model(), data)
            if not (report := folder.finished_report):
                with folder.open() as context:
                    report = compression.run(context)
            show_report(report, Path(options.output_dir))
            return group.broadcast(report)


@contextmanager
def quietly() -> Iterator[None]:
    """Give the run its own temporary folder, and keep the frameworks' noise out of the terminal."""
    show_messages()
    with scratch() as folder, noting_columns():
        try:
            with noise_to(folder / LOG):
                yield
        finally:
            (folder / LOG).unlink(missing_ok=True)
