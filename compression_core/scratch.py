"""A run's temporary files lie in one locked folder, so that the next run can remove those of a killed one."""

from __future__ import annotations

import atexit
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX, _LOCK = "slimline-scratch-", "slimline.lock"


@contextmanager
def scratch() -> Iterator[Path]:
    """Yield a new folder, in which `tempfile` puts everything until the block ends."""
    for lock in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_LOCK}"):
        with suppress(OSError), lock.open("r+b") as file:  # a living run's, or another user's, stays
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(lock.parent)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
    lock = folder / "unlocked"
    handle = os.open(lock, os.O_CREAT | os.O_RDWR, 0o600)
    with suppress(OSError):  # some network file systems have no locks
        fcntl.flock(handle, fcntl.LOCK_EX)
        lock = lock.rename(folder / _LOCK)  # only now, so that no other run finds it unlocked

    def remove() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(handle)

    before, tempfile.tempdir = tempfile.tempdir, str(folder)
    try:
        yield folder
    finally:
        tempfile.tempdir = before
        if any(entry != lock for entry in folder.glob("*")):
            atexit.register(remove)  # a library, or the user's own function, may still need what it put there
        else:
            remove()
