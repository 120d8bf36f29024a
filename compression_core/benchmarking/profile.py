"""Where an ONNX graph's time goes, by operator."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from compression_core.batches import Batch
from compression_core.serving.runtime import OnnxRunner


def milliseconds_by_operator(graph: Path, batches: Sequence[Batch], threads: int, scratch: Path) -> dict[str, float]:
    """Return the time of one warm pass over `batches` in each kernel that the runtime chose, largest first."""
    runner = OnnxRunner(graph, threads, profile_to=scratch / "profile")
    for batch in (*batches, *batches):
        runner(batch.inputs)
    events = json.loads(Path(runner.session.end_profiling()).read_text())
    warm_from = [event["ts"] for event in events if event["name"] == "model_run"][len(batches)]
    microseconds: Counter[str] = Counter()
    for event in events:
        if event["name"].endswith("_kernel_time") and event["ts"] >= warm_from:
            microseconds[event["args"]["op_name"]] += event["dur"]
    return {operator: spent / 1000 for operator, spent in microseconds.most_common()}
