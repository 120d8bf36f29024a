"""The content of `report.json`."""

from __future__ import annotations

import math
import shlex
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from slimline.candidates.candidate import Candidate
from slimline.data.overlap import overlap_of
from slimline.data.task_data import TaskData
from slimline.framework import training_device
from slimline.machine import describe_hardware, describe_versions
from slimline.runtime.timing import Speed
from slimline.storage.formats import FORMAT_VERSION


def describe_run(data: TaskData, seconds: Mapping[str, float], warnings: list[str]) -> dict[str, Any]:
    """Return the keys of the report that are about the run, not about its models."""
    splits = data.task.splits
    resolved = {
        "metric": data.metric,
        "device": training_device(data.options),
        "threads": data.options.thread_count,
        "strategy": "+".join(data.options.stages),
    }
    options = {name: list(v) if isinstance(v, tuple) else v for name, v in asdict(data.options).items()}
    return {
        "format_version": FORMAT_VERSION,
        "task": data.task.settings["task"],
        "metric": data.metric,
        "scored_against": "labels" if splits.dev.labelled else "agreement with the original",
        "rows": {"train": len(splits.train), "dev": len(splits.dev)},
        "overlap": overlap_of(data),
        "options": options | resolved,
        "command": _command(data),
        "versions": describe_versions(),
        "hardware": describe_hardware(),
        "seconds": {stage: round(spent, 1) for stage, spent in seconds.items()},
        "warnings": list(dict.fromkeys(warnings)),
    }


def _command(data: TaskData) -> str | None:
    """Return the command line with every option that is not at its default, or None for a trainer's live model."""
    options = data.options
    if not options.model_name_or_path:
        return None
    words = ["--strategy", "+".join(options.stages)] if options.compresses and options.stages else []
    for name, value in options.changed.items():
        if name not in ("strategy", "do_compress"):
            words += [f"--{name}", *map(str, value if isinstance(value, tuple) else (value,))]
    return f"{data.task.program or 'python compress_task.py'} {shlex.join(words)}"


def describe_candidate(candidate: Candidate, original: Candidate, speeds: Mapping[str, Speed]) -> dict[str, Any]:
    """Return a model's entry in the report."""
    speed = speeds[candidate.name]
    joined = {"joined_drop": original.score - candidate.joined_score} if candidate.joined_score < math.inf else {}
    on_new_data = {"expected_drop": candidate.drop.expected, "drop_bound": candidate.drop.bound}
    return {
        "name": candidate.name,
        "path": str(candidate.path),
        "score": candidate.score,
        "drop": original.score - candidate.score,
        "size_bytes": candidate.size_bytes,
        "latency_ms": speed.latency_ms,
        "latency_p95_ms": speed.p95_ms,
        "throughput": speed.throughput,
        "speedup": speed.throughput / speeds[original.name].throughput,
        "speedup_at_1": speeds[original.name].latency_ms / speed.latency_ms,
        "logit_error": candidate.logit_error,
        "scores": candidate.evaluation.scores,
        **candidate.details,
        **joined,
        **(on_new_data | {"divergence": candidate.drop.divergence} if candidate.score_bound < math.inf else {}),
        "lost_classes": list(candidate.lost_classes),
    }
