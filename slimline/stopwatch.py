"""Where a run's time goes."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from compression_core.downloads import working_time
from slimline.machine import release_memory


class Stopwatch:
    """Seconds by stage. Time in a stage within another counts for the inner one alone."""

    def __init__(self) -> None:
        self._origin, self._since = working_time(), 0.0
        self._seconds: dict[str, float] = defaultdict(float)
        self._running: list[str] = []

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        release_memory()
        self._count()
        self._running.append(stage)
        try:
            yield
        finally:
            self._count()
            self._running.pop()

    @property
    def seconds(self) -> dict[str, float]:
        self._count()
        return self._seconds

    @property
    def elapsed(self) -> float:
        """The run's wall time so far, with its earlier attempts and without its downloads."""
        return working_time() - self._origin

    def resume_from(self, elapsed: float, seconds: Mapping[str, float]) -> None:
        """Add the time of an earlier attempt at the same run."""
        self._origin -= elapsed
        for stage, spent in seconds.items():
            self._seconds[stage] += spent

    def _count(self) -> None:
        before, self._since = self._since, time.perf_counter()
        if self._running:
            self._seconds[self._running[-1]] += self._since - before
