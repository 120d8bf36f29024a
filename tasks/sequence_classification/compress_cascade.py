"""Make a cascade of single-label classifiers, in one ONNX file: easy rows stop at a small model."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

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
    """The options of a classifier, and those of a cascade."""


OPTIONS = ClassifierCascadeOptions


def build_task(options: ClassifierCascadeOptions, source: Source) -> Task:
    def difficulties(table: Table) -> Iterator[dict[str, bool]]:
        """Yield whether each training row is hard, if its file says so."""
        wanted = options.difficulty_column
        column = table.column(wanted, "--difficulty_column") if wanted else table.find("difficulty")
        for number, row in table:
            if column and (word := str(row[column]).strip().lower()) not in ("easy", "hard"):
                raise InputError(
                    f"{table.path}, row {number}: {column} is {row[column]!r}, not easy or hard; "
                    "fix it, or remove the column to have difficulty derived"
                )
            yield {"hard": word == "hard"} if column else {}

    return compress_seq_cls.build_task(options, source, difficulties if options.stage_names else None)


def main(argv: Sequence[str] | None = None) -> int:
    return run_script(build_task, argv, description=__doc__, options=OPTIONS)


if __name__ == "__main__":
    sys.exit(main())
