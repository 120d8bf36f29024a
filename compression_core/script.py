"""What a task's script needs: finding its own folder's files, and the door into the application."""

from __future__ import annotations

import hashlib
import sys
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from compression_core.options import Options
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
    from slimline.cli import run_task  # the only import from the application

    return run_task(build_task, options, sys.argv[1:] if argv is None else argv, description)
