"""The content of `report.json`."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from compression_core.candidates import Candidate
from compression_core.formats import FORMAT_VERSION
from compression_core.job import Job
from compression_core.machine import describe_hardware, describe_versions
from compression_core.models.framework import training_device
from compression_core.overlap import overlap_of
from compression_core.serving.timing import Speed


def describe_run(job: Job, seconds: Mapping[str, float], warnings: list[str]) -> dict[str, Any]:
    splits = job.task.splits
    resolved = {
        "metric": job.metric,
        "device": training_device(job.options),
        "threads": job.options.thread_count,
        "strategy": "+".join(job.options.stages),
    }
    options = {name: list(v) if isinstance(v, tuple) else v for name, v in asdict(job.options).items()}
    return {
        "format_version": FORMAT_VERSION,
        "task": job.task.settings["task"],
        "metric": job.metric,
        "scored_against": "labels" if splits.dev.labelled else "agreement with the original",
        "rows": {"train": len(splits.train), "dev": len(splits.dev)},
        "overlap": overlap_of(job),
        "options": options | resolved,
        "command": _command(job),
        "versions": describe_versions(),
        "hardware": describe_hardware(),
        "seconds": {stage: round(spent, 1) for stage, spent in seconds.items()},
        "warnings": list(dict.fromkeys(warnings)),
    }


def _command(job: Job) -> str | None:
    """Return the command line with every option that is not at its default, or None for a trainer's live model."""
    options = job.options
    if not options.model_name_or_path:
        return None
    words = ["--strategy", "+".join(options.stages)] if options.compresses and options.stages else []
    for name, value in options.changed.items():
        if name not in ("strategy", "do_compress"):
            words += [f"--{name}", *map(str, value if isinstance(value, tuple) else (value,))]
    return f"{job.task.program or 'python compress_task.py'} {shlex.join(words)}"


def describe_candidate(candidate: Candidate, original: Candidate, speeds: Mapping[str, Speed]) -> dict[str, Any]:
    speed = speeds[candidate.name]
    return {
        "name": candidate.name,
        "path": str(candidate.path),
        "score": candidate.score,
        "drop": original.score - candidate.score,
        "size_bytes": candidate.size_bytes,
        "latency_ms": speed.latency_ms,
        "throughput": speed.throughput,
        "speedup": speed.throughput / speeds[original.name].throughput,
        "logit_error": candidate.logit_error,
        "scores": candidate.verdict.scores,
        **candidate.details,
    }
