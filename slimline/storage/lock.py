"""Locking a folder against other runs."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import filelock


@contextmanager
def locked(folder: Path) -> Iterator[Literal["held", "busy", "unsupported"]]:
    """Try to lock `folder` for the block, and yield the outcome.

    The lock is on the folder itself, so there is no lock file to clean up, and it ends with a killed process.
    """
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield _lock(descriptor)
    finally:
        os.close(descriptor)


def _lock(descriptor: int) -> Literal["held", "busy", "unsupported"]:
    try:
        return "held" if filelock.lock_descriptor(descriptor, blocking=False) else "busy"
    except OSError:  # some network file systems have no locks
        return "unsupported"
