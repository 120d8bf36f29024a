"""Compressed files, zip archives and workbooks, unpacked into temporary files that any reader takes."""

from __future__ import annotations

import bz2
import gzip
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from compression_core.data.dataset_path import DatasetPath, card_class_names
from compression_core.data.file_names import COMPRESSED, holds_data, looks_like_data, named_splits
from compression_core.data.labels import shown
from compression_core.data.store import scratch_folder
from compression_core.errors import InputError
from compression_core.terminal import say

MEMBER = "::"  # between a file and the sheet or the member that is meant
MAX_GROWTH, FREE_BYTES = 100, 256_000_000  # a file may unpack to the larger of these; text packs to about a tenth
MAX_DEPTH = 3

_COMPRESSIONS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_REFUSED = {
    rb"\x28\xb5\x2f\xfd": "Zstandard",
    rb"7z\xbc\xaf": "7-Zip",
    rb"Rar!\x1a": "RAR",
    rb".{257}ustar[\0 ]": "tar",
}
_WORKBOOK_PARTS = {"xl/workbook.xml", "xl/workbook.bin", "META-INF/manifest.xml"}
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, RuntimeError)  # the last: a password


def unpack(path: Path, member: str | None = None) -> list[Path]:
    """Return the plain files in a file, going by its content, or else the file itself."""
    try:
        size = path.stat().st_size if path.is_file() and os.access(path, os.R_OK) else None
    except OSError:
        size = None
    return [path] if size is None else _Unpacker(max(FREE_BYTES, MAX_GROWTH * size)).files(path, member, MAX_DEPTH)


def temporary_file(name: str, stands_for: str, beside: Path | None = None) -> DatasetPath:
    """Return the path for a temporary file, in a new folder or beside another, which prints as what it stands for."""
    path = DatasetPath((beside.parent if beside else scratch_folder()) / name)
    path.shown = stands_for
    return path


class _Unpacker:
    def __init__(self, room: int) -> None:
        self.limit = self.room = room  # bytes

    def files(self, path: Path, member: str | None, depth: int) -> list[Path]:
        if depth < 0:
            raise InputError(f"{path} is packed over {MAX_DEPTH} times; unpack it")
        with path.open("rb") as stream:
            start = stream.read(300)
        for mark, opener in _COMPRESSIONS.items():
            if re.match(mark, start):
                return self.files(self._decompressed(path, opener), member, depth - 1)
        for mark, kind in _REFUSED.items():
            if re.match(mark, start, re.DOTALL):
                raise InputError(f"{path} is a {kind} file; unpack it, or pack it with gzip, bzip2, xz or zip")
        if start.startswith(b"\xd0\xcf\x11\xe0"):
            return [self._sheet(path, member)]
        if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            try:
                archive = zipfile.ZipFile(path)
            except _DAMAGE as error:
                raise _damaged(path, error) from None
            if _WORKBOOK_PARTS.isdisjoint(archive.namelist()):
                members = (self._member(path, archive, name) for name in _chosen(path, archive, member))
                return [file for found in members for file in self.files(found, None, depth - 1)]
            with archive:
                self._spend(sum(part.file_size for part in archive.infolist()), path)
            return [self._sheet(path, member)]
        if member:
            raise InputError(f"{path} is neither a zip archive nor a workbook; leave out {MEMBER}{member}")
        return [path]

    def _decompressed(self, path: Path, opener: Callable[..., Any]) -> Path:
        suffix = path.suffix if path.suffix.lower() in COMPRESSED else ""
        file = self._write(path, path.name.removesuffix(suffix), str(path), _blocks(path, partial(opener, path)))

        def beside(name: str) -> Path:
            packed = path.with_name(name + suffix)
            return unpack(packed if packed.exists() else path.with_name(name))[0]

        file.beside = beside
        return file

    def _member(self, path: Path, archive: zipfile.ZipFile, name: str) -> Path:
        place, names = PurePosixPath(name), archive.namelist()
        file = self._write(path, place.name, f"{path}{MEMBER}{name}", _blocks(path, partial(archive.open, name)))

        def beside(wanted: str) -> Path:
            other = str(place.with_name(wanted))
            return unpack(path, other)[0] if other in names else temporary_file(wanted, f"{path}{MEMBER}{other}", file)

        file.beside = beside
        return file

    def _sheet(self, path: Path, wanted: str | None) -> Path:
        from compression_core.data.workbooks import sheet_lines

        lines = (line.encode() for line in sheet_lines(path, wanted))
        file = self._write(path, f"{path.stem}.csv", f"{path}{MEMBER}{wanted}" if wanted else str(path), lines)
        file.is_sheet, file.beside = True, path.with_name
        return file

    def _write(self, packed: Path, name: str, stands_for: str, blocks: Iterable[bytes]) -> DatasetPath:
        file = temporary_file(name, stands_for)
        file.folder, file.class_names = getattr(packed, "folder", None) or packed.parent, card_class_names(packed)
        with file.open("wb") as stream:
            for block in blocks:
                self._spend(len(block), packed)
                stream.write(block)
        return file

    def _spend(self, size: int, path: Path) -> None:
        self.room -= size
        if self.room < 0:
            raise InputError(f"{path} unpacks to over {self.limit:,} bytes; if that is right, unpack it yourself")


def _chosen(path: Path, archive: zipfile.ZipFile, wanted: str | None) -> list[str]:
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


def _blocks(path: Path, opened: Callable[[], Any]) -> Iterator[bytes]:
    try:
        with opened() as stream:
            yield from iter(partial(stream.read, 1 << 20), b"")
    except _DAMAGE as error:
        raise _damaged(path, error) from None


def _damaged(path: Path, error: Exception) -> InputError:
    return InputError(f"{path} cannot be unpacked ({error}); download or save it again, without a password")
