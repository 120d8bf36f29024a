"""Compressed files, zip archives and workbooks, unpacked into temporary files that any reader takes."""

from __future__ import annotations

import atexit
import bz2
import csv
import gzip
import lzma
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import Any
from zipfile import BadZipFile, ZipFile

from python_calamine import CalamineError, CalamineWorkbook

from compression_core.data.dataset_path import DatasetPath, card_class_names
from compression_core.data.file_names import COMPRESSED, holds_data, looks_like_data, named_splits
from compression_core.data.labels import shown
from compression_core.errors import InputError
from compression_core.terminal import say

MEMBER = "::"  # between a file and the sheet or the member that is meant
MAX_GROWTH, FREE_BYTES = 100, 256_000_000  # a file may unpack to the larger of these; text packs to about a tenth
MAX_DEPTH = 3

_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\x00",
    "zip": rb"PK(\x03\x04|\x05\x06)",
    "xls": rb"\xd0\xcf\x11\xe0",
    "Zstandard": rb"\x28\xb5\x2f\xfd",
    "7-Zip": rb"7z\xbc\xaf",
    "RAR": rb"Rar!\x1a",
    "tar": rb"(?s).{257}ustar[\0 ]",
}
_OPENERS: dict[str, Callable[..., Any]] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
_WORKBOOK_PARTS = {"xl/workbook.xml", "xl/workbook.bin", "META-INF/manifest.xml"}
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, BadZipFile, RuntimeError, CalamineError)


def unpack(path: Path, member: str | None = None) -> list[Path]:
    """Return the plain files in a file, going by its content, or else the file itself."""
    if not (os.access(path, os.R_OK) and path.is_file()):
        return [path]  # its reader says what is wrong with it
    return _Unpacker(max(FREE_BYTES, MAX_GROWTH * path.stat().st_size)).files(path, member, MAX_DEPTH)


def scratch_folder() -> Path:
    """Return a new temporary folder that is removed when this process ends."""
    folder, owner = tempfile.mkdtemp(prefix="slimline-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # a forked worker must not take its parent's files away
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)


def temporary_file(name: str, stands_for: str, beside: Path | None = None) -> DatasetPath:
    """Return the path for a temporary file, in a new folder or beside another, which prints as what it stands for."""
    path = DatasetPath((beside.parent if beside else scratch_folder()) / name)
    path.shown = stands_for
    return path


class _Unpacker:
    """Unpacks one file, and the files in it, into at most `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0

    def files(self, path: Path, member: str | None, depth: int) -> list[Path]:
        if depth < 0:
            raise InputError(f"{path} is packed over {MAX_DEPTH} times; unpack it")
        with path.open("rb") as stream:
            start = stream.read(300)
        kind = next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, start)), None)
        if kind is None:
            if member:
                raise InputError(f"{path} is neither a zip archive nor a workbook; leave out {MEMBER}{member}")
            return [path]
        if kind not in (*_OPENERS, "zip", "xls"):
            raise InputError(f"{path} is a {kind} file; unpack it, or pack it with gzip, bzip2, xz or zip")
        try:
            if kind in _OPENERS:
                return self.files(self._decompressed(path, _OPENERS[kind]), member, depth - 1)
            if kind == "zip":
                with ZipFile(path) as archive:
                    if _WORKBOOK_PARTS.isdisjoint(archive.namelist()):
                        members = [self._member(path, archive, name) for name in _chosen(path, archive, member)]
                        return [file for found in members for file in self.files(found, None, depth - 1)]
                    self._count(sum(part.file_size for part in archive.infolist()), path)
            return [self._sheet(path, member)]
        except _DAMAGE as error:
            verb = "read as a workbook" if isinstance(error, CalamineError) else "unpacked"
            raise InputError(
                f"{path} cannot be {verb} ({error}); download or save it again, without a password"
            ) from None

    def _decompressed(self, path: Path, opener: Callable[..., Any]) -> Path:
        suffix = path.suffix if path.suffix.lower() in COMPRESSED else ""
        file = self._write(path, path.name.removesuffix(suffix), str(path), _blocks(opener(path)))

        def beside(name: str) -> Path:
            packed = path.with_name(name + suffix)
            return unpack(packed if packed.exists() else path.with_name(name))[0]

        file.beside = beside
        return file

    def _member(self, path: Path, archive: ZipFile, name: str) -> Path:
        place, names = PurePosixPath(name), archive.namelist()
        file = self._write(path, place.name, f"{path}{MEMBER}{name}", _blocks(archive.open(name)))

        def beside(wanted: str) -> Path:
            other = str(place.with_name(wanted))
            return unpack(path, other)[0] if other in names else temporary_file(wanted, f"{path}{MEMBER}{other}", file)

        file.beside = beside
        return file

    def _sheet(self, path: Path, wanted: str | None) -> Path:
        stands_for = f"{path}{MEMBER}{wanted}" if wanted else str(path)
        file = self._write(path, f"{path.stem}.csv", stands_for, _sheet_as_csv(path, wanted))
        file.is_sheet, file.beside = True, path.with_name
        return file

    def _write(self, packed: Path, name: str, stands_for: str, blocks: Iterable[bytes]) -> DatasetPath:
        file = temporary_file(name, stands_for)
        file.folder, file.class_names = getattr(packed, "folder", None) or packed.parent, card_class_names(packed)
        with file.open("wb") as stream:
            for block in blocks:
                self._count(len(block), packed)
                stream.write(block)
        return file

    def _count(self, size: int, path: Path) -> None:
        self.used += size
        if self.used > self.limit:
            raise InputError(f"{path} unpacks to over {self.limit:,} bytes; if that is right, unpack it yourself")


def _blocks(stream: Any) -> Iterator[bytes]:
    with stream:
        yield from iter(partial(stream.read, 1 << 20), b"")


def _chosen(path: Path, archive: ZipFile, wanted: str | None) -> list[str]:
    """Return the members that a name or a pattern matches or, without one, those that are clearly one split."""
    every = sorted(part.filename for part in archive.infolist() if not part.is_dir())
    data = [name for name in every if holds_data(PurePosixPath(name))]
    if wanted in every:
        return [str(wanted)]
    if wanted:
        if names := [name for name in data if fnmatchcase(name, wanted) or fnmatchcase(name, f"*/{wanted}")]:
            return names
        raise InputError(f"{path} holds no {wanted}; choose from {shown(data)}")
    names = [name for name in data if looks_like_data(name)] or data
    if not names:
        raise InputError(f"{path} holds no file of data; name an archive with examples in it")
    places = map(PurePosixPath, names)
    if len({(place.parent, place.suffix.lower(), named_splits(place.name)) for place in places}) > 1:
        raise InputError(
            f"{path} holds {shown(names)}, which may not be one split; "
            f"choose by a name or a pattern, as in '{path}{MEMBER}{names[-1]}'"
        )
    if len(data) > 1:
        say(f"{path}: reading {shown(names)}")
    return names


def _sheet_as_csv(path: Path, wanted: str | None) -> Iterator[bytes]:
    """Yield a CSV line for each row of the sheet that is `wanted`, or of the only one with anything in it."""
    with path.open("rb") as stream, CalamineWorkbook.from_filelike(stream) as book:
        names = [name for name in book.sheet_names if name.casefold() == (wanted or name).casefold()]
        if not names:
            raise InputError(f"{path} has no sheet {wanted!r}; choose from {shown(book.sheet_names)}")
        sheets = [sheet for sheet in map(book.get_sheet_by_name, names) if sheet.start is not None]
    if not sheets:
        raise InputError(f"{path}: {shown(names)} is empty; name a file with examples in it")
    if len(sheets) > 1:
        names = [sheet.name for sheet in sheets]
        raise InputError(f"{path} has the sheets {shown(names)}; name one, as in '{path}{MEMBER}{names[0]}'")
    writer = csv.writer(SimpleNamespace(write=str.encode))  # `writerow` returns what `write` does
    for row in sheets[0].iter_rows():
        yield writer.writerow(map(_cell_text, row)) if any(cell != "" for cell in row) else b"\n"


def _cell_text(cell: Any) -> str:
    """A workbook holds every number as a float, and shows 15 digits of it."""
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() else f"{cell:.15g}"
    return str(cell)
