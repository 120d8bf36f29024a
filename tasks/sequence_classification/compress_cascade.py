"""Make a cascade of single-label classifiers, in one ONNX file: easy rows stop at a small model."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from compression_core import InputError, Task, folder_package, run_script
from compression_core.cascade.options import CascadeOptions

if not __package__:
    __package__ = folder_package(__file__)

from . import compress_seq_cls

if TYPE_CHECKING:
    from compression_core.data.tables import Table
    from compression_core.models.source import Source


@dataclass(frozen=True)
class ClassifierCascadeOptions(CascadeOptions, compress_seq_cls.ClassificationOptions):
    pass


OPTIONS = ClassifierCascadeOptions


def build_task(options: ClassifierCascadeOptions, source: Source) -> Task:
    more = partial(_difficulty_reader, options.difficulty_column) if options.stage_names else None
    return compress_seq_cls.build_task(options, source, more)


def _difficulty_reader(wanted: str | None, table: Table) -> Callable[[Mapping[str, Any], int], dict[str, Any]]:
    column = table.column(wanted, "--difficulty_column") if wanted else table.find("difficulty")

    def read(row: Mapping[str, Any], number: int) -> dict[str, Any]:
        if column is None:
            return {}
        if (word := str(row[column]).strip().lower()) not in ("easy", "hard"):
            raise InputError(
                f"{table.path}, row {number}: {column} is {row[column]!r}, not easy or hard; "
                "fix it, or remove the column to have difficulty derived"
            )
        return {"hard": word == "hard"}

    return read


def main(argv: Sequence[str] | None = None) -> int:
    return run_script(build_task, argv, description=__doc__, options=OPTIONS)


if __name__ == "__main__":
    sys.exit(main())
