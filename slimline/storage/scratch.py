"""A run's temporary files lie in one locked folder, so that the next run can remove those of a killed one."""

from __future__ import annotations

import atexit
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

_PREFIX, _LOCK, _LOCKED = "slimline-scratch-", "slimline.lock", "slimline.locked"


@contextmanager
def scratch() -> Iterator[Path]:
    """Yield a new folder, in which `tempfile` puts everything until the block ends."""
    for marker in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_LOCKED}"):
        # A living run's, or another user's, stays.
        with suppress(OSError), filelock.FileLock(marker.with_name(_LOCK), blocking=False):
            shutil.rmtree(marker.parent)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
    lock = filelock.FileLock(folder / _LOCK, thread_local=False)
    lock.acquire()
    (folder / _LOCKED).touch()  # only now, so that no other run takes the folder for a killed run's

    def remove() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        lock.release()

    before, tempfile.tempdir = tempfile.tempdir, str(folder)
    try:
        yield folder
    finally:
        tempfile.tempdir = before
        if any(entry.name not in (_LOCK, _LOCKED) for entry in folder.glob("*")):
            atexit.register(remove)  # a library, or the user's own function, may still need what it put there
        else:
            remove()
