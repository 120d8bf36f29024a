"""What an unfinished run has done so far, so that the same command can go on from there.

A note counts only while the files that it lists keep their checksums, and only for the code that wrote it.
"""

from __future__ import annotations

import dataclasses
import hashlib
import inspect
import pickle
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from compression_core.errors import InputError
from compression_core.terminal import say, warn
from slimline.stopwatch import Stopwatch
from slimline.storage.formats import FORMAT_VERSION, NewerFormatError, read_versioned
from slimline.storage.layout import BEST, RESUME_FOLDER
from slimline.storage.output_folder import OutputFolder, write_json

_INDEX = "index.json"
_EARLIER_BEST = Path(RESUME_FOLDER, "earlier_best")
_HARMLESS = {"ndarray", "dtype", "_reconstruct", "scalar", "PosixPath", "deque"}

Value = TypeVar("Value")


class Journal:
    """The interface of a journal. This base class keeps nothing, for work that is never resumed."""

    unfinished = False  # set by a run that ends early, but well
    checkpoint = "training"  # the name of the note on the training that is under way

    @property
    def elapsed(self) -> float:
        """The seconds that the run has spent, in all its attempts."""
        return 0.0

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Give the training in the block a checkpoint of its own, which goes once the block has saved its result."""
        self.checkpoint = f"training for {name}"
        yield
        self.forget(self.checkpoint)

    def keep(self, name: str, parts: Iterable[Any], files: Iterable[Path] = ()) -> None:
        """Note `parts` under `name`, in place of an earlier note. `files` are relative to the output folder."""

    def recall(self, name: str) -> Iterator[Any] | None:
        """Return the parts of a note, one at a time, or None if there is none."""
        return None

    def forget(self, name: str) -> None:
        """Remove a note, if it is there."""

    def once(self, name: str, make: Callable[[], Value]) -> Value:
        """Return what `make` gives, or gave in an earlier attempt at the run."""
        if noted := self.recall(name):
            return next(noted)
        with self.stage(name):
            self.keep(name, [value := make()])
        return value


@contextmanager
def journalled(
    folder: OutputFolder, code: Iterable[Path], stopwatch: Stopwatch, warnings: list[str], *, resumes: bool = True
) -> Iterator[Journal]:
    """Claim the folder, and yield the run's journal, which goes when the run ends well. `code` are source folders."""
    digest = hashlib.sha256(folder.fingerprint.encode())
    packages = Path(__file__).parents[1], Path(inspect.getfile(InputError)).parent
    ours = [file for package in packages for file in sorted(package.rglob("*.py"))]
    for file in [*ours, *(file for path in code for file in sorted(path.glob("*.py")))]:
        digest.update(file.read_bytes())
    with folder.claimed():
        journal = _FolderJournal(folder, digest.hexdigest(), stopwatch, warnings)
        whole = resumes and journal.open()
        if not resumes and (folder.path / RESUME_FOLDER / _INDEX).exists():
            say("the unfinished run starts again; with resume_from_checkpoint, it would go on")
        folder.mark(finished=False)
        if not journal.notes:
            for name in [name for name in folder.files if Path(name).parent == Path(RESUME_FOLDER)]:
                folder.remove(name)
        if not whole:
            _keep_earlier_best(folder)
        with folder.logging():
            yield journal
        if not journal.unfinished:
            folder.mark(finished=True)
            folder.remove(RESUME_FOLDER)


def _keep_earlier_best(folder: OutputFolder) -> None:
    """A search that starts again saves its first, slow model, long before it has caught up with the last attempt."""
    files = [folder.path / name for name in folder.files if Path(name).parent == Path(BEST)]
    if files and all(file.is_file() for file in files) and not (folder.path / _EARLIER_BEST).exists():
        with folder.writing(_EARLIER_BEST, durably=True) as staged:
            for file in files:
                shutil.copyfile(file, staged / file.name)
        say(f"until this run has finished, a copy of the earlier {BEST}/ is in {folder.path / _EARLIER_BEST}")


class _FolderJournal(Journal):
    def __init__(self, folder: OutputFolder, key: str, stopwatch: Stopwatch, warnings: list[str]) -> None:
        self.folder, self.key, self.stopwatch, self.warnings = folder, key, stopwatch, warnings
        self.notes: dict[str, dict[str, int]] = {}  # oldest first: the checksums of its own file, then of the others

    @property
    def elapsed(self) -> float:
        return self.stopwatch.elapsed

    def open(self) -> bool:
        """Take over an earlier attempt's notes, and tell whether that was all of them.

        They end at the first whose files have changed, since later ones were built on it.
        """
        path = self.folder.path
        if not (path / RESUME_FOLDER / _INDEX).exists():
            return False
        try:
            index = read_versioned(path / RESUME_FOLDER / _INDEX)
        except NewerFormatError:
            raise
        except InputError:
            index = {}
        if index.get("key") != self.key:
            warn(f"{path / RESUME_FOLDER} is damaged, or the code has changed since, so the run starts again")
            return False
        for name, files in index["notes"].items():
            if changed := [file for file, checksum in files.items() if _checksum(path / file) != checksum]:
                warn(f"{path / changed[0]} is missing or has changed, so the run goes back to before it was made")
                break
            self.notes[name] = files
        if self.notes:
            say(f"resuming the unfinished run in {path}")
            self.stopwatch.resume_from(index["elapsed"], index["seconds"])
            self.warnings += index["warnings"]
        return self.notes == index["notes"]

    def keep(self, name: str, parts: Iterable[Any], files: Iterable[Path] = ()) -> None:
        own = Path(RESUME_FOLDER, f"{uuid.uuid4().hex[:12]}.state")
        with self.folder.writing(RESUME_FOLDER, durably=True) as staged, (staged / own.name).open("wb") as file:
            for part in parts:
                pickle.dump(part, file, protocol=4)
        self._replace(name, {str(file): _checksum(self.folder.path / file) for file in (own, *files)})

    def recall(self, name: str) -> Iterator[Any] | None:
        return _parts(self.folder.path / next(iter(self.notes[name]))) if name in self.notes else None

    def forget(self, name: str) -> None:
        if name in self.notes:
            self._replace(name, {})

    def _replace(self, name: str, files: dict[str, int]) -> None:
        before = self.notes.pop(name, {})
        self.notes |= {name: files} if files else {}
        index = {"format_version": FORMAT_VERSION, "key": self.key, "notes": self.notes, "warnings": self.warnings}
        with self.folder.writing(RESUME_FOLDER, durably=True) as staged:
            write_json(staged / _INDEX, index | {"elapsed": self.stopwatch.elapsed, "seconds": self.stopwatch.seconds})
        if before:
            self.folder.remove(next(iter(before)))


def _checksum(path: Path) -> int:
    checksum = 0
    try:
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                checksum = zlib.crc32(block, checksum)
    except OSError:
        return -1
    return checksum


def _parts(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        while file.peek(1):
            yield _Unpickler(file).load()


class _Unpickler(pickle.Unpickler):
    """Builds arrays and our own dataclasses, and calls nothing else that a file names."""

    def find_class(self, module: str, name: str) -> Any:
        package = module.split(".")[0]
        if package in ("numpy", "pathlib", "collections") and name in _HARMLESS:
            return super().find_class(module, name)
        if package in ("compression_core", "slimline") and "." not in name:
            found = super().find_class(module, name)
            if dataclasses.is_dataclass(found) and found.__module__ == module:
                return found
        raise InputError(f"the run's {RESUME_FOLDER}/ folder names {module}.{name}, which no run writes; remove it")
