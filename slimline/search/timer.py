"""Every measurement of time that the search decides by. With a fake `Timer`, a search is deterministic."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass
from math import ceil
from pathlib import Path

import numpy as np

from compression_core.models.encoder_config import EncoderConfig
from compression_core.pruning.sublayers import Sublayer, sublayers
from slimline.candidates.candidate import Candidate
from slimline.export.onnx_encoder import sublayer_scope
from slimline.runtime.profile import kernel_times
from slimline.runtime.timing import Speed, sample_workload
from slimline.selection.selector import Selector

PROFILE_TOKENS = 2000


@dataclass(frozen=True)
class TimeShares:
    """Where a model's inference time goes, as shares of the whole."""

    units: dict[Sublayer, float]  # each sublayer's heads or neurons
    layers: np.ndarray  # each layer's norms and residual sums, which pruning units does not shorten


class Timer:
    def __init__(self, selector: Selector) -> None:
        self.selector, self.store = selector, selector.store

    def elapsed(self) -> float:
        """Return the seconds that the run has taken, including those before it was resumed."""
        return self.store.stopwatch.elapsed

    def spent_on(self, stage: str) -> float:
        return self.store.stopwatch.seconds[stage]

    def speeds(self, candidate: Candidate, baseline: Candidate | None, rounds: int, tokens: int) -> dict[str, Speed]:
        """Return the speeds of `candidate` and of `baseline`, or else of the original, by name."""
        return self.selector.time([candidate], rounds, baseline, tokens)

    def time_shares(self, candidate: Candidate, config: EncoderConfig) -> TimeShares:
        """Profile the candidate's graph in ONNX Runtime, on dev text."""
        data, dev, graph = self.store.data, self.store.scorer, self.store.folder.path / candidate.path
        batch_size = min(data.options.serve_batch_size, ceil(PROFILE_TOKENS / 2 / dev.mean_length))
        batches = sample_workload(data.signature, dev.features, batch_size, PROFILE_TOKENS).batches
        with tempfile.TemporaryDirectory() as scratch:
            kernels = kernel_times(graph, batches, data.options.thread_count, Path(scratch))
        total = sum(spent for *_, spent in kernels)

        def share(scope: str) -> float:
            return max(sum(spent for node, _, spent in kernels if node.startswith(f"{scope}/")) / total, 1e-6)

        units = {s: share(sublayer_scope(f"layers.{s.layer}", s.is_attention)) for s in sublayers(config)}
        return TimeShares(units, np.array([share(f"layers.{layer}") for layer in range(len(config.heads))]))
