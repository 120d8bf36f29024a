"""Where an ONNX graph's time goes, by operator."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from compression_core.batches import Batch
from slimline.runtime.session import OnnxRunner


def kernel_times(graph: Path, batches: Sequence[Batch], threads: int, scratch: Path) -> list[tuple[str, str, float]]:
    """Return the node, the operator and the milliseconds of each kernel call in one warm pass over `batches`."""
    runner = OnnxRunner(graph, threads, profile_to=scratch / "profile")
    for batch in (*batches, *batches):
        runner(batch.inputs)
    events = json.loads(Path(runner.session.end_profiling()).read_text())
    runner(batches[0].inputs, then_release=True)  # the search needs the memory for its sensitivity profile
    warm_from = [event["ts"] for event in events if event["name"] == "model_run"][len(batches)]
    return [
        (event["name"], event["args"]["op_name"], event["dur"] / 1000)
        for event in events
        if event["name"].endswith("_kernel_time") and event["ts"] >= warm_from
    ]


def milliseconds_by_operator(graph: Path, batches: Sequence[Batch], threads: int, scratch: Path) -> dict[str, float]:
    """Return the time in each kernel that the runtime chose, largest first."""
    totals: dict[str, float] = defaultdict(float)
    for _, operator, spent in kernel_times(graph, batches, threads, scratch):
        if operator != "If":  # its time is that of the kernels inside it
            totals[operator] += spent
    return dict(sorted(totals.items(), key=lambda item: -item[1]))
