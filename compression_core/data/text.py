"""Text files: UTF-8, or UTF-16 with a byte-order mark, with any line ends."""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import webencodings

from compression_core.data.dataset_path import as_path
from compression_core.errors import InputError

MAX_ROW_CHARACTERS = 10_000_000
MAX_CHARACTERS = 256_000_000  # of a file that has to be read whole

_CHUNK = 1 << 16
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


def read_pieces(path: str | Path) -> Iterator[str]:
    """Yield the text a piece at a time, with LF for every line end."""
    check_file(path := as_path(path))
    line_ends, row = io.IncrementalNewlineDecoder(None, translate=True), 1
    with path.open("rb") as stream:
        pieces, encoding = webencodings.iter_decode(iter(partial(stream.read, _CHUNK), b""), "utf-8", "slimline-mark")
        for index, piece in enumerate(map(line_ends.decode, chain(pieces, [""]))):
            if not index:
                _check_start(path, piece)
            good, fault, _ = piece.partition(_UNDECODED)
            row += good.count("\n")
            if fault:
                near = good.rpartition("\n")[2][-30:]
                raise InputError(
                    f"{path}, row {row}: not valid {encoding.name.upper()}{f' after {near!r}' if near else ''}; save "
                    'it as UTF-8 ("CSV UTF-8" in Excel), or convert it from its own encoding, as in '
                    "`iconv -f GBK -t UTF-8` or `iconv -f WINDOWS-1252 -t UTF-8`"
                )
            yield piece
    yield line_ends.decode("", final=True)


def read_lines(path: str | Path, limit: int = MAX_ROW_CHARACTERS) -> Iterator[str]:
    """Yield the lines without their ends. Only LF, CRLF and CR end a line."""
    number, rest = 1, ""
    for piece in read_pieces(path):
        lines = piece.split("\n")
        lines[0] = rest + lines[0]
        rest = lines.pop()
        for line in lines:
            if len(line) > limit:
                raise too_long(f"{path}, row {number}", limit)
            yield line.lstrip("\ufeff")  # files that were joined end to end have a mark each
            number += 1
        if len(rest) > limit:
            raise too_long(f"{path}, row {number}", limit)
    if rest:
        yield rest.lstrip("\ufeff")


def too_long(where: str, limit: int) -> InputError:
    return InputError(f"{where}: longer than {limit:,} characters; split it up")


def read_text(path: str | Path) -> str:
    """Return the whole text, with LF for every line end."""
    text = read_start(path, MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{path} has over {MAX_CHARACTERS:,} characters; save it as JSON Lines or Parquet")
    return text


def read_start(path: str | Path, size: int) -> str:
    """Return at most the first `size` characters."""
    pieces = []
    for piece in read_pieces(path):
        pieces.append(piece[:size])
        if (size := size - len(piece)) <= 0:
            break
    return "".join(pieces).lstrip("\ufeff")


def _check_start(path: Path, start: str) -> None:
    if start.startswith("version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the data; fetch it with `git lfs pull`")
    if len(_CONTROLS.findall(start)) > 1 + len(start) // 50:
        raise InputError(
            f"{path} is a binary file, or text in neither UTF-8 nor UTF-16 with a byte-order mark; "
            "save the data as CSV or JSON Lines in UTF-8, or as Parquet"
        )
    if not start.strip() and path.stat().st_size < _CHUNK:
        raise InputError(f"{path} is empty but for white space; name a file with examples in it")
