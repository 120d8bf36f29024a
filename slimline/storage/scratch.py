"""A run's temporary files lie in one locked folder, so that the next run can remove those of a killed one."""

from __future__ import annotations

import atexit
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from slimline.storage.lock import locked

_PREFIX, _MARKER = "slimline-scratch-", "slimline.owned"


@contextmanager
def scratch() -> Iterator[Path]:
    """Yield a new folder, in which `tempfile` puts everything until the block ends."""
    for marker in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_MARKER}"):
        with suppress(OSError), locked(marker.parent) as lock:  # a living run's, or another user's, stays
            if lock == "held":
                shutil.rmtree(marker.parent)
    folder, cleanup = Path(tempfile.mkdtemp(prefix=_PREFIX)), ExitStack()
    if cleanup.enter_context(locked(folder)) == "held":
        (folder / _MARKER).touch()  # only now, so that no other run takes the folder for a killed run's
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)

    before, tempfile.tempdir = tempfile.tempdir, str(folder)
    try:
        yield folder
    finally:
        tempfile.tempdir = before
        if any(entry.name != _MARKER for entry in folder.glob("*")):
            atexit.register(cleanup.close)  # a library, or the user's own function, may still need what it put there
        else:
            cleanup.close()
