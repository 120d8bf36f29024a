"""Where an ONNX graph's time goes, by operator."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from compression_core.batches import Batch
from slimline.runtime.session import OnnxRunner


def milliseconds_by_operator(graph: Path, batches: Sequence[Batch], threads: int, scratch: Path) -> dict[str, float]:
    """Return the time of one warm pass over `batches` in each kernel that the runtime chose, largest first."""
    runner = OnnxRunner(graph, threads, profile_to=scratch / "profile")
    for batch in (*batches, *batches):
        runner(batch.inputs)
    events = json.loads(Path(runner.session.end_profiling()).read_text())
    warm_from = [event["ts"] for event in events if event["name"] == "model_run"][len(batches)]
    totals: dict[str, float] = defaultdict(float)
    for event in (event for event in events if event["name"].endswith("_kernel_time") and event["ts"] >= warm_from):
        totals[event["args"]["op_name"]] += event["dur"] / 1000
    for operator in "If", "Loop":  # their time is that of the kernels inside them
        totals.pop(operator, None)
    return dict(sorted(totals.items(), key=lambda item: -item[1]))
