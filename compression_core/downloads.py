"""The time that downloads take, which does not count against a run's budget."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

_seconds: list[float] = []  # of each download


@contextmanager
def downloading() -> Iterator[None]:
    start = working_time()
    try:
        yield
    finally:
        _seconds.append(working_time() - start)


def working_time() -> float:
    """Return a monotonic clock that stands still during downloads."""
    return time.monotonic() - sum(_seconds)
