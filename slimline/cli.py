"""The command line: the `slimline` command, a task's script, and their exit statuses."""

from __future__ import annotations

import errno
import importlib
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from compression_core.errors import CheckError, InputError
from compression_core.options import Options, suggestion
from compression_core.task import Task
from slimline.arguments import parse_options
from slimline.console import noise_to, show_messages
from slimline.machine import prepare_for_paddle, process_rank, use_widest_kernels
from slimline.stopwatch import Stopwatch
from slimline.storage.layout import LOG
from slimline.storage.scratch import scratch

COMMANDS = {
    "seq-cls": ("tasks.sequence_classification.compress_seq_cls", "compress a sequence classifier"),
    "token-cls": ("tasks.token_classification.compress_token_cls", "compress a tagger"),
    "qa": ("tasks.question_answering.compress_qa", "compress an extractive question-answering model"),
    "rerank": ("tasks.reranking.compress_reranker", "compress a reranker"),
    "embed": ("tasks.embedding.compress_embedder", "compress an embedder, so that its vectors still fit your index"),
    "cascade": ("tasks.sequence_classification.compress_cascade", "make a cascade of classifiers"),
    "cut-embeddings": ("tools.cut_embeddings", "cut a model's vocabulary to a corpus"),
    "predict": ("tools.predict", "run a best/ folder on text or a file"),
    "benchmark": ("tools.benchmark", "score and time models side by side"),
    "check": ("tools.check", "test a best/ folder against its original, on any file"),
    "set-threshold": ("tools.set_threshold", "change where rows leave a cascade"),
    "export-hf": ("tools.export_hf", "write a pruned model as a transformers checkpoint"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one of the scripts that a checkout has, by its command."""
    command, *rest = (sys.argv[1:] if argv is None else argv) or [""]
    if command in COMMANDS:
        if argv is None:
            sys.argv[0] = f"slimline {command}"  # for the usage line
        return importlib.import_module(f"slimline.{COMMANDS[command][0]}").main(rest)
    lines = [f"  {name:<16}{text}" for name, (_, text) in COMMANDS.items()]
    usage = "\n".join(["usage: slimline COMMAND [options]", "", *lines, "", "Each command has its own --help."])
    if command in ("-h", "--help"):
        print(usage)
        return 0
    problem = f"unknown command {command!r}{suggestion(command, COMMANDS)}" if command else "name a command"
    print(f"error: {problem}\n{usage}", file=sys.stderr)
    return 2


def run_task(
    build_task: Callable[[Any, Any], Task], kind: type[Options], argv: Sequence[str], description: str | None
) -> int:
    """Run a task's command line and return its exit status, which is 3 if the run fell short of its goal."""
    stopwatch, report = Stopwatch(), dict[str, Any]()

    def work() -> None:
        options = parse_options(kind, argv, description)
        use_widest_kernels()
        from slimline.pipeline import run_from_files  # after parsing, so that --help and slips answer at once

        report.update(run_from_files(build_task, options, stopwatch))

    # Only the first process says so, since the launcher kills them all as soon as one ends with another status than 0.
    return exit_status(work) or (3 if report.get("shortfall") and not process_rank() else 0)


@contextmanager
def quietly_with_paddle(threads: int) -> Iterator[Path]:
    """For a tool that may import Paddle: yield a temporary folder, and keep the frameworks' noise in it."""
    prepare_for_paddle(threads)
    with scratch() as folder, noise_to(folder / LOG):
        yield folder


def exit_status(work: Callable[[], object]) -> int:
    """Run `work`, and return 0 when it is done, 2 for bad input and 1 for a failed check or write."""
    show_messages()
    try:
        work()
    except BrokenPipeError:  # the reader, such as `head`, has what it wants
        return 0
    except (InputError, CheckError, OSError) as error:
        full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = f"; free some space in {tempfile.gettempdir()} and for the outputs, or set TMPDIR" if full else ""
        print(f"error: {error}{remedy}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 1
    return 0
