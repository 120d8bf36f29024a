"""The output folder. Every result is written whole, and listed with the fingerprint of what made it."""

from __future__ import annotations

import ctypes
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from compression_core.errors import InputError, WriteError
from compression_core.options import Options
from slimline.console import noise_file
from slimline.storage.formats import FORMAT_VERSION, read_versioned
from slimline.storage.layout import BEST, LOG, MANIFEST, REPORT, RESUME_FOLDER
from slimline.storage.lock import locked

# What runs write inside their folders. A user's file of any other name may lie there too.
_MODEL_FILES = re.compile(
    r".*/(model\.onnx(\.data)?|config\.json|tokenizer\.json)"
    r"|(?!best/).*/((model|int8|quant_emb)\.(json|pdiparams|scales|onnx(\.data)?)|(model_state|best_quant)\.pdparams)"
    r"|best/(README\.md|tokenizer_config\.json|special_tokens_map\.json)"
    r"|pretrained_model/(vocab\.txt|tokenizer_config\.json)|resume/index\.json|auto/plan\.json"
)
_STAGING = ".writing-"
_WEIGHTS = (".pdiparams", ".pdparams", ".data")
_FULL = 1 << 20  # bytes; with fewer free, the disk is to blame for whatever a library raises


def write_json(path: Path, content: Any, *, durably: bool = False) -> None:
    text = json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False)
    replace_file(path, f"{text}\n".encode(), durably=durably)


def replace_file(path: Path, content: bytes, *, durably: bool = False) -> None:
    """Replace `path` in one step."""
    staged = path.with_name(f"{_STAGING}{path.name}")
    try:
        staged.write_bytes(content)
        if durably:
            _flush(staged)
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write the files, by their relative paths, into a folder that `OutputFolder.writing` gave."""
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def make_folder(path: Path, option: str = "--output_dir", *, only_check: bool = False) -> None:
    """Create `path` if need be, and make sure that it can be written to."""
    try:
        if not only_check:
            path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=next(p for p in (path, *path.parents) if os.path.lexists(p))).close()
    except OSError as error:
        raise InputError(f"{path}: cannot write there ({error.strerror}); choose another {option}") from None


class OutputFolder:
    """One run's folder. It only ever removes or replaces files that its manifest says a run of ours wrote."""

    def __init__(
        self, path: Path, fingerprint: str, names: Iterable[str], overwrite: bool, option: str = "--output_dir"
    ) -> None:
        """Check, without changing anything, that a run that writes the top-level `names` may use `path`."""
        self.path, self.fingerprint, self.option = path, fingerprint, option
        self._names, self._overwrite = list(names), overwrite
        self.written: list[Path] = []  # by the latest `writing`
        self._read_state()
        if not self.finished:
            self._refuse_foreign(self._outputs())

    def _read_state(self) -> None:
        path, stored = self.path, read_manifest(self.path)
        self.files: set[str] = set(stored["files"])
        self.another_run = bool(self.files) and stored.get("fingerprint") != self.fingerprint
        self.finished: bool = stored["finished"] and not self.another_run
        if self.another_run and not self._overwrite:
            replace = ", or pass --overwrite_output_dir to replace it" if self.option == "--output_dir" else ""
            raise InputError(
                f"{path} holds a run with other options, model or data; choose another {self.option}{replace}"
            )

    def _outputs(self) -> list[str]:
        """Return the names that the run may write: whole folders that are new to it, and files in the others."""
        ours = {Path(name).parts[0] for name in self.files}
        inside = [
            str(file.relative_to(self.path)) for top in ours & {*self._names} for file in (self.path / top).rglob("*")
        ]
        return [*(name for name in self._names if name not in ours), *sorted(filter(_MODEL_FILES.fullmatch, inside))]

    def _refuse_foreign(self, names: Iterable[str | Path]) -> None:
        if foreign := [
            name for name in map(str, names) if name not in self.files and os.path.lexists(self.path / name)
        ]:
            raise InputError(
                f"{self.path} already holds {', '.join(foreign)}, which this run would write over, but no run wrote; "
                f"move {'them' if foreign[1:] else 'it'} away, or choose another {self.option}"
            )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder against other runs, and clear away what another run left in it, but for its `best/`."""
        make_folder(self.path, self.option)
        with locked(self.path) as lock:
            if lock == "busy":
                raise InputError(f"{self.path} is in use by another run; choose another {self.option}")
            was_finished = self.finished
            self._read_state()  # another run may have come and gone
            if self.finished and not was_finished:
                raise InputError(f"another process has just finished this run; its results are in {self.path}")
            self._refuse_foreign(self._outputs())
            for leftover in self.path.glob(f"{_STAGING}*"):
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
            if self.another_run:
                self._remove({name for name in self.files if not Path(name).is_relative_to(BEST)})
            yield

    @contextmanager
    def logging(self) -> Iterator[None]:
        """When the block ends, however it does, leave what the frameworks have printed beside the results."""
        try:
            yield
        finally:
            if log := noise_file():
                with suppress(OSError, InputError), self.writing() as staged:  # it is not worth a failure of its own
                    shutil.copyfile(log, staged / LOG)

    def mark(self, *, finished: bool) -> None:
        self.finished = finished
        self._save_manifest()

    @contextmanager
    def writing(self, folder: str | Path = "", *, as_a_whole: bool = False, durably: bool = False) -> Iterator[Path]:
        """Yield an empty folder to write in. If the block succeeds, its files move into `folder`.

        With `as_a_whole`, they all appear in one step, so that a reader never mixes old and new.
        `durably` waits for them to reach the disk, as files must that replace the only copy of something.
        """
        staging, target = None, self.path / folder
        try:
            staging = Path(tempfile.mkdtemp(prefix=_STAGING, dir=self.path))
            staged = staging / "files"
            staged.mkdir()
            yield staged
            names = sorted((str(f.relative_to(staged)) for f in staged.rglob("*") if f.is_file()), key=_opening_order)
            for name in names if durably else ():
                _flush(staged / name)
            self.written = [Path(folder, name) for name in names]
            self._refuse_foreign(self.written)
            self.files |= {*map(str, self.written)}
            self._save_manifest()  # first, so that no file of ours is ever unlisted
            if not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                staged.rename(target)
            elif as_a_whole:
                self._carry_over(Path(folder), staged)
                _exchange(staged, target)
                self._remove(self._under(folder) - {*map(str, self.written)})
            else:
                _move_in(staged, names, target)
        except Exception as error:
            full = shutil.disk_usage(self.path).free < _FULL
            if not (full or (isinstance(error, OSError) and error.errno)):
                raise
            cause = "the disk is full" if full else getattr(error, "strerror", "")
            raise WriteError(
                f"{target}: cannot write there ({cause}). Earlier results are kept; "
                "free some space or mend the folder, and run the same command again"
            ) from error
        finally:
            if staging:
                shutil.rmtree(staging, ignore_errors=True)

    def _carry_over(self, folder: Path, staged: Path) -> None:
        """Copy the user's own files in `folder` to their places under `staged`."""
        staged.mkdir(exist_ok=True)
        for entry in (entry for entry in (self.path / folder).iterdir() if str(folder / entry.name) not in self.files):
            if entry.is_symlink() or not entry.is_dir():
                shutil.copy2(entry, staged / entry.name, follow_symlinks=False)
            else:
                self._carry_over(folder / entry.name, staged / entry.name)

    def remove(self, part: str | Path) -> None:
        """Remove a file that the manifest lists, or all those under a folder, with the folders that this empties."""
        self._remove(self._under(part))

    def _under(self, part: str | Path) -> set[str]:
        return {name for name in self.files if Path(name).is_relative_to(part) or not part}

    def _remove(self, names: set[str]) -> None:
        root = self.path.resolve()
        for name in sorted(names, key=lambda name: (name == REPORT, _opening_order(name)), reverse=True):
            file = self.path / name
            if file.parent.resolve().is_relative_to(root):
                file.unlink(missing_ok=True)
                for parent in Path(name).parents[:-1]:
                    with suppress(OSError):
                        (self.path / parent).rmdir()
        if names:
            self.files -= names
            self._save_manifest()

    def _save_manifest(self) -> None:
        content = {"format_version": FORMAT_VERSION, "fingerprint": self.fingerprint, "finished": self.finished}
        write_json(self.path / MANIFEST, content | {"files": sorted(self.files)}, durably=True)


def read_manifest(folder: Path) -> dict[str, Any]:
    """Return a folder's manifest, or an empty one. A run is `finished` only while its report and `best/` are there."""
    path, remedy = folder / MANIFEST, "choose another folder, or empty this one"
    if not os.path.lexists(path):
        return {"files": [], "finished": False}
    stored = read_versioned(path, remedy)
    if not (isinstance(files := stored.get("files"), list) and all(isinstance(name, str) and name for name in files)):
        raise InputError(f"{path}: its list of files is damaged; {remedy}")
    tops = {name.split("/")[0] for name in files}
    if "finished" not in stored:  # the first release neither said so nor listed the log
        stored |= {"first_release": True, "finished": RESUME_FOLDER not in tops, "files": [*files, LOG]}
    whole = REPORT in files and all((folder / name).exists() for name in tops & {REPORT, BEST})
    return stored | {"finished": bool(stored["finished"]) and whole}


def _opening_order(name: str) -> tuple[int, str]:
    """A model is opened by its graph or its config, so those come after what they refer to, and go before it."""
    return 3 if name.endswith("config.json") else {".json": 2, ".onnx": 1}.get(Path(name).suffix, 0), name


def _move_in(staged: Path, names: list[str], target: Path) -> None:
    if any(name.endswith(_WEIGHTS) for name in names):  # an old graph must never meet new weights
        for name in reversed([name for name in names if _opening_order(name)[0]]):
            (target / name).unlink(missing_ok=True)
    for name in names:
        (target / name).parent.mkdir(exist_ok=True)
        (staged / name).replace(target / name)


def _flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def export_folder(options: Options) -> OutputFolder:
    """Return the folder of `--do_export`. An earlier export gives way, since its run can make it again."""
    names = ["config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
    names += ["model.json", "model.pdiparams", "model.onnx"]
    return OutputFolder(Path(options.export_model_dir), "export", names, False, "--export_model_dir")


def _exchange(first: Path, second: Path) -> None:
    """Swap two folders: in one step where the system can, and otherwise in three renames."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    here, exchange = -100, 2  # AT_FDCWD and RENAME_EXCHANGE
    if rename is None or rename(here, bytes(first), here, bytes(second), exchange) != 0:
        aside = first.with_name("aside")
        second.rename(aside)
        first.rename(second)
        aside.rename(first)
