"""`compress`: a task's script, called as a function."""

from __future__ import annotations

import importlib
import os
from pathlib import Path
from types import ModuleType
from typing import Any

from compression_core.cascade.options import CascadeOptions
from compression_core.errors import InputError
from compression_core.options import Options, suggestion
from compression_core.script import folder_package
from slimline.arguments import make_options
from slimline.cli import COMMANDS
from slimline.machine import use_widest_kernels
from slimline.stopwatch import Stopwatch


def compress(task: str | os.PathLike[str], **options: Any) -> dict[str, Any]:
    """Compress a model, and return the content of `report.json`, or a dry run's plan.

    `task` is `seq-cls`, `token-cls`, `qa`, `rerank`, `embed`, `cascade`, or the path of a task's folder or script. The
    options are that script's flags. Bad input raises `InputError`.
    """
    stopwatch = Stopwatch()
    use_widest_kernels()
    from slimline.pipeline import run_from_files  # only now, so that importing `compress` loads no NumPy

    script = _find_script(task)
    return run_from_files(script.build_task, make_options(getattr(script, "OPTIONS", Options), options), stopwatch)


def _find_script(task: str | os.PathLike[str]) -> ModuleType:
    """Import the script of a command, of a shipped task folder's name, or of a path."""
    built_in = {command: module for command, (module, _) in COMMANDS.items() if module.startswith("tasks.")}
    if isinstance(task, str) and task in built_in:
        return importlib.import_module(f"slimline.{built_in[task]}")
    shipped = Path(importlib.import_module("slimline.tasks").__path__[0])
    folders = {script.parent.name: script.parent for script in shipped.glob("*/compress_*.py")}
    path = folders.get(task, Path(task)) if isinstance(task, str) else Path(task)
    if not path.exists():
        raise InputError(
            f"unknown task {str(task)!r}{suggestion(str(task), [*built_in, *folders])}; "
            f"give {', '.join(built_in)}, or the path of a task's folder or script"
        )
    scripts = sorted(path.glob("compress_*.py")) if path.is_dir() else [path]
    modules = [importlib.import_module(f"{folder_package(s)}.{s.stem}") for s in scripts if s.suffix == ".py"]
    modules = [module for module in modules if hasattr(module, "build_task")]
    if len(modules) > 1:  # a folder stands for its plain script
        modules = [module for module in modules if not issubclass(getattr(module, "OPTIONS", Options), CascadeOptions)]
    if len(modules) != 1:
        raise InputError(f"{path} has {len(modules)} compress_*.py scripts with a build_task function; name one")
    return modules[0]
