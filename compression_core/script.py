"""What every script shares: finding its own folder's files, and turning errors into exit statuses."""

from __future__ import annotations

import errno
import hashlib
import sys
import tempfile
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from compression_core.arguments import parse_options
from compression_core.errors import CheckError, InputError
from compression_core.machine import process_rank, use_widest_kernels
from compression_core.options import Options
from compression_core.stopwatch import Stopwatch
from compression_core.task import Task


def folder_package(path: str | Path) -> str:
    """Make a folder, or a file's folder, importable as a package and return that package's name.

    This lets a task's files find each other with `from . import data` wherever the folder is copied,
    and lets several tasks, each with its own `data.py`, live in one process.
    """
    folder = Path(path).resolve()
    folder = folder if folder.is_dir() else folder.parent
    name = f"slimline_task_{hashlib.sha256(bytes(folder)).hexdigest()[:12]}"
    if name not in sys.modules:
        package = types.ModuleType(name)
        package.__path__ = [str(folder)]
        sys.modules[name] = package
    return name


def exit_status(job: Callable[[], object]) -> int:
    """Run `job`, and return 0 when it is done, 2 for bad input and 1 for a failed check or write."""
    try:
        job()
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


def run_script(
    build_task: Callable[[Any, Any], Task],
    argv: Sequence[str] | None = None,
    *,
    description: str | None = None,
    options: type[Options] = Options,
) -> int:
    """Run a task's command line and return its exit status, which is 3 if the run fell short of its goal.

    `build_task(options, source)` gets the parsed options and the model's config and tokenizer.
    """

    stopwatch, report = Stopwatch(), dict[str, Any]()

    def job() -> None:
        parsed = parse_options(options, sys.argv[1:] if argv is None else argv, description)
        use_widest_kernels()
        from compression_core.run import run  # after parsing, so that --help and slips answer at once

        report.update(run(build_task, parsed, stopwatch))

    # Only the first process says so, since the launcher kills them all as soon as one ends with another status than 0.
    return exit_status(job) or (3 if report.get("shortfall") and not process_rank() else 0)
