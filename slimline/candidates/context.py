"""Where a run writes, and what it keeps track of."""

from __future__ import annotations

from dataclasses import dataclass

from slimline.stopwatch import Stopwatch
from slimline.storage.journal import Journal
from slimline.storage.output_folder import OutputFolder


@dataclass(frozen=True)
class RunContext:
    folder: OutputFolder
    journal: Journal  # what is finished, for resuming
    stopwatch: Stopwatch
    warnings: list[str]
