"""Every measurement of time that the search takes."""

from __future__ import annotations

from collections.abc import Sequence

from slimline.candidates.candidate import Candidate
from slimline.runtime.timing import Speed
from slimline.selection.selector import Selector


class Timer:
    def __init__(self, selector: Selector) -> None:
        self.selector, self.store = selector, selector.store

    def elapsed(self) -> float:
        """Return the seconds that the run has taken, including those before it was resumed."""
        return self.store.stopwatch.elapsed

    def spent_on(self, stage: str) -> float:
        return self.store.stopwatch.seconds[stage]

    def speeds(
        self, candidates: Sequence[Candidate], baseline: Candidate | None, rounds: int, tokens: int
    ) -> dict[str, Speed]:
        """Return the speeds of the candidates and of `baseline`, or else of the original, by name."""
        return self.selector.time(candidates, rounds, baseline, tokens)
