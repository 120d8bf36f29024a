"""The output folder. Every result is written whole, and listed with the fingerprint of what made it."""

from __future__ import annotations

import ctypes
import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from compression_core.errors import InputError
from compression_core.formats import FORMAT_VERSION, read_versioned
from compression_core.options import Options

MANIFEST = "manifest.json"
_STAGING = ".writing-"


def write_json(path: Path, content: Any) -> None:
    """Replace `path` in one step."""
    staged = path.with_name(f"{_STAGING}{path.name}")
    staged.write_text(json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n", "utf-8")
    staged.replace(path)


def make_folder(path: Path, option: str = "--output_dir") -> None:
    """Create `path` if need be, and make sure that it can be written to."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise InputError(f"{path}: cannot write there ({error.strerror}); choose another {option}") from None


class OutputFolder:
    """One run's folder. It only ever removes files that its manifest says a run of ours wrote."""

    def __init__(
        self, path: Path, fingerprint: str, names: Iterable[str], overwrite: bool, option: str = "--output_dir"
    ) -> None:
        """Check, without changing anything, that a run that writes the top-level `names` may use `path`."""
        self.path, self.fingerprint, self.option = path, fingerprint, option
        stored = read_versioned(path / MANIFEST) if (path / MANIFEST).is_file() else {}
        self.files: set[str] = set(stored.get("files", ()))
        self._another_run = bool(self.files) and stored.get("fingerprint") != fingerprint
        ours = {Path(name).parts[0] for name in self.files}
        foreign = [name for name in names if name not in ours and os.path.lexists(path / name)]
        remedy = f"choose another {option}, or pass --overwrite_output_dir to replace"
        if self._another_run and not overwrite:
            raise InputError(f"{path} holds a run with other options, model or data; {remedy} it")
        if foreign and not overwrite:
            raise InputError(f"{path} already holds {', '.join(foreign)}, which this run would write; {remedy} them")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder against other runs, and clear away what another run left in it."""
        make_folder(self.path, self.option)
        handle = os.open(self.path, os.O_RDONLY)
        try:
            with suppress(OSError):  # some network file systems have no locks
                try:
                    fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise InputError(f"{self.path} is in use by another run; choose another {self.option}") from None
            for leftover in self.path.glob(f"{_STAGING}*/"):
                shutil.rmtree(leftover)
            if self._another_run:
                self._remove_listed()
            yield
        finally:
            os.close(handle)

    @contextmanager
    def writing(self, folder: str | Path = "", *, as_a_whole: bool = False) -> Iterator[Path]:
        """Yield an empty folder to write in. If the block succeeds, its files move into `folder`.

        With `as_a_whole`, they all appear in one step, so that a reader never mixes old and new.
        """
        staging = Path(tempfile.mkdtemp(prefix=_STAGING, dir=self.path))
        try:
            staged, target = staging / "files", self.path / folder
            staged.mkdir()
            yield staged
            names = sorted(file.name for file in staged.iterdir())
            self.files |= {str(Path(folder) / name) for name in names}
            self._save_manifest()  # first, so that no file of ours is ever unlisted
            if not as_a_whole:
                target.mkdir(parents=True, exist_ok=True)
                for name in names:
                    (staged / name).replace(target / name)
            elif not target.exists():
                staged.rename(target)
            else:
                _exchange(staged, target)
                for kept in (file for file in staged.iterdir() if file.name not in names):
                    kept.rename(target / kept.name)  # the user's own
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _save_manifest(self) -> None:
        content = {
            "format_version": FORMAT_VERSION,
            "fingerprint": self.fingerprint,
            "files": sorted(self.files),
        }
        write_json(self.path / MANIFEST, content)

    def _remove_listed(self) -> None:
        root = self.path.resolve()
        for name in sorted(self.files, key=lambda name: name != "report.json"):
            file = self.path / name
            if file.parent.resolve().is_relative_to(root):
                file.unlink(missing_ok=True)
                for parent in Path(name).parents[:-1]:
                    with suppress(OSError):
                        (self.path / parent).rmdir()
        self.files, self._another_run = set(), False
        self._save_manifest()


def export_folder(options: Options) -> OutputFolder:
    """Return the folder of `--do_export`. An earlier export gives way, since its run can make it again."""
    names = ("config.json", "tokenizer.json", "model.json", "model.pdiparams", "model.onnx")
    return OutputFolder(
        Path(options.export_model_dir), "export", names, options.overwrite_output_dir, "--export_model_dir"
    )


def _exchange(first: Path, second: Path) -> None:
    """Swap two folders: in one step where the system can, and otherwise in three renames."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    here, exchange = -100, 2  # AT_FDCWD and RENAME_EXCHANGE
    if rename is None or rename(here, bytes(first), here, bytes(second), exchange) != 0:
        aside = first.with_name("aside")
        second.rename(aside)
        first.rename(second)
        aside.rename(first)
