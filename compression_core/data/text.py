"""Text files: UTF-8, or UTF-16 with a byte-order mark, with any line ends."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TextIO

import webencodings

from compression_core.data.dataset_path import as_path
from compression_core.errors import InputError

MAX_ROW_CHARACTERS = 10_000_000
MAX_CHARACTERS = 256_000_000  # of a file that has to be read whole

_START_BYTES = 1 << 16
_CONTROLS = re.compile(r"[\x00\x03-\x08\x0e-\x19]")  # \x01 and \x02 separate fields in some formats
_UNDECODED = "\udfff"  # no valid text decodes to this, so it marks the place of the fault
codecs.register_error("slimline-mark", lambda error: (_UNDECODED, error.end))  # type: ignore[attr-defined]


def check_file(path: Path) -> None:
    """Raise unless `path` is a regular file that can be read and has something in it."""
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder; name a file in it")
        if not path.exists():
            raise InputError(f"{path}: no such file; check the path")
        if not path.is_file():
            raise InputError(f"{path} is a pipe or a device, which cannot be read twice; save it to a file")
        with path.open("rb") as stream:
            if not stream.read(1):
                raise InputError(f"{path} is empty; name a file with examples in it")
    except OSError as error:
        raise InputError(f"{path}: cannot read it ({error.strerror}); check the path and its rights") from None


def open_text(path: str | Path) -> TextIO:
    """Open a text file. Every line end reads as LF, and bytes that are not valid as half of a surrogate pair."""
    check_file(path := as_path(path))
    with path.open("rb") as stream:
        start, encoding = webencodings.decode(stream.read(_START_BYTES), "utf-8")
    if start.startswith("version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the data; fetch it with `git lfs pull`")
    if len(_CONTROLS.findall(start)) > 1 + len(start) // 50:
        raise InputError(
            f"{path} is a binary file, or text in neither UTF-8 nor UTF-16 with a byte-order mark; "
            "save the data as CSV or JSON Lines in UTF-8, or as Parquet"
        )
    if not start.strip() and path.stat().st_size < _START_BYTES:
        raise InputError(f"{path} is empty but for white space; name a file with examples in it")
    return path.open(encoding=encoding.name, errors="slimline-mark")


def read_lines(path: str | Path, limit: int = MAX_ROW_CHARACTERS) -> Iterator[str]:
    """Yield the lines without their ends. Only LF, CRLF and CR end a line."""
    with open_text(path) as stream:
        for number, line in enumerate(iter(partial(stream.readline, limit + 2), ""), 1):
            text = line.removesuffix("\n").removeprefix("\ufeff")  # files that were joined have a mark each
            if len(text) > limit:
                raise too_long(f"{path}, row {number}", limit)
            if _UNDECODED in text:
                raise _undecodable(path, number, text, stream.encoding)
            yield text.lstrip("\ufeff")


def read_text(path: str | Path) -> str:
    """Return the whole text, with LF for every line end."""
    with open_text(path) as stream:
        text = stream.read(min(MAX_CHARACTERS, as_path(path).stat().st_size) + 1).lstrip("\ufeff")
        if stream.read(1):
            raise InputError(f"{path} has over {MAX_CHARACTERS:,} characters; save it as JSON Lines or Parquet")
    if _UNDECODED in text:
        raise _undecodable(path, 1, text, stream.encoding)
    return text


def too_long(where: str, limit: int = MAX_ROW_CHARACTERS) -> InputError:
    return InputError(f"{where}: longer than {limit:,} characters; split it up")


def _undecodable(path: str | Path, first_row: int, text: str, encoding: str) -> InputError:
    *above, near = text.partition(_UNDECODED)[0].split("\n")
    return InputError(
        f"{path}, row {first_row + len(above)}: not valid {encoding.upper()}"
        f"{f' after {near[-30:]!r}' if near else ''}; "
        'save it as UTF-8 ("CSV UTF-8" in Excel), or convert it from its own encoding, as in '
        "`iconv -f GBK -t UTF-8` or `iconv -f WINDOWS-1252 -t UTF-8`"
    )
