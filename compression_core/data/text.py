"""Text files in whichever encoding, and with whichever line ends, they were saved."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import TextIO

from compression_core.errors import InputError
from compression_core.terminal import warn

MAX_ROW_CHARACTERS = 10_000_000
MAX_CHARACTERS = 256_000_000  # of a file that has to be read whole

_CHUNK = 1 << 20
_MARKS = {  # UTF-32's little-endian mark starts with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV",
    b"\x1f\x8b": "compressed with gzip; unpack it",
    b"version https://git-lfs": "a Git LFS pointer, not the data; fetch it with `git lfs pull`",
}
_CONTROLS = re.compile(r"[\x00\x03-\x08\x0e-\x19]")  # \x01 and \x02 separate fields in some formats
_NON_ASCII = re.compile(r"[^\x00-\x7f]+")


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


def read_lines(path: str | Path, limit: int = MAX_ROW_CHARACTERS) -> Iterator[str]:
    """Yield the lines without their ends. Only LF, CRLF and CR end a line."""
    with _opened(Path(path)) as stream:
        for number, line in enumerate(iter(partial(stream.readline, limit + 1), ""), 1):
            line = line.removesuffix("\n")
            if len(line) > limit:
                raise too_long(f"{path}, row {number}", limit)
            yield line.lstrip("\ufeff")  # files that were joined end to end have a mark each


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
    with _opened(Path(path)) as stream:
        return stream.read(size).lstrip("\ufeff")


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    check_file(path)
    status = path.stat()
    with path.open(encoding=_encoding(path, (status.st_ino, status.st_size, status.st_ctime_ns))) as stream:
        yield stream


@lru_cache(maxsize=32)
def _encoding(path: Path, version: tuple[int, ...]) -> str:
    """Return an encoding in which the whole file decodes. `version` keeps the cache honest."""
    with path.open("rb") as stream:
        head = stream.read(1 << 16)
    for start, kind in _NOT_TEXT.items():
        if head.startswith(start):
            raise InputError(f"{path} is {kind}")
    declared = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None) or _wide(head)
    encoding = declared or "utf-8"
    text = head.decode(encoding, "replace")
    if len(_CONTROLS.findall(text)) > 1 + len(text) // 50:
        raise InputError(f"{path} is a binary file, not text; save the data as CSV, JSON Lines or Parquet")
    if len(head) < 1 << 16 and not text.strip().strip("\ufeff"):
        raise InputError(f"{path} is empty but for white space; name a file with examples in it")
    row = _first_bad_row(path, encoding)
    if row is None:
        return encoding
    if declared is None and (legacy := _legacy_encoding(path)):
        return legacy
    raise InputError(
        f"{path}, row {row}: not valid {encoding.upper()}; the file is damaged, mixes encodings, or is in "
        "none of UTF-8, UTF-16, UTF-32, GBK and Windows-1252. Save it as UTF-8"
    )


def _wide(head: bytes) -> str | None:
    """Recognise UTF-16 and UTF-32 without a byte-order mark by where their zero bytes fall."""
    zeros = [head[start::4].count(0) / max(1, len(head[start::4])) for start in range(4)]
    if zeros[3] == 1 and zeros[2] > 0.5 > zeros[0]:
        return "utf-32-le"
    if zeros[0] == 1 and zeros[1] > 0.5 > zeros[3]:
        return "utf-32-be"
    even, odd = zeros[0] + zeros[2], zeros[1] + zeros[3]
    if head.count(0) > 1 and max(even, odd) > 0.1 + 2 * min(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _first_bad_row(path: Path, encoding: str) -> int | None:
    decoder = codecs.getincrementaldecoder(encoding)()
    row = 1
    with path.open("rb") as stream:
        try:
            while chunk := stream.read(_CHUNK):
                row += decoder.decode(chunk).count("\n")
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            return row + error.object[: error.start].decode(error.encoding, "replace").count("\n")
    return None


def _legacy_encoding(path: Path) -> str | None:
    """Return GBK's or Windows-1252's codec if it gives plausible text. Almost any bytes decode in them."""
    sample = bytearray()
    with path.open("rb") as stream:
        while len(sample) < _CHUNK and (line := stream.readline(_CHUNK)):
            sample += b"" if line.isascii() else line
    as_utf8 = "".join(_NON_ASCII.findall(sample.decode("utf-8", "replace")))
    if as_utf8.count("\ufffd") < len(as_utf8) / 4:
        return None  # UTF-8 with a few damaged bytes
    for name, codec, plausible in (("GBK", "gb18030", _is_chinese), ("Windows-1252", "cp1252", _is_western)):
        text = sample.decode(codec, "replace")
        if plausible(text) and _first_bad_row(path, codec) is None:
            word = re.findall(r"\w{0,8}[^\x00-\x7f]\w{0,8}", text[:_CHUNK])[0]
            warn(f"{path} is not UTF-8, and was read as {name}; if {word!r} looks wrong, save it as UTF-8")
            return codec
    return None


def _is_chinese(text: str) -> bool:
    # Accented Latin letters misread as GBK give rare characters in the middle of Latin words.
    characters = "".join(_NON_ASCII.findall(text))
    common = len(characters.encode("gb2312", "ignore")) // 2
    in_words = len(re.findall(r"(?<=[A-Za-z])[^\x00-\x7f](?![^\x00-\x7f])", text))
    return common >= 0.7 * len(characters) and in_words < 0.5 * len(characters)


def _is_western(text: str) -> bool:
    # Other scripts misread as Windows-1252 give long runs of accented letters, and odd symbols.
    runs = _NON_ASCII.findall(text)
    odd = sum(len(run) for run in runs if len(run) > 3 or re.search("[ƒˆ‰‹‡†¤¦¨¬¯¸]", run))
    return odd <= 0.2 * sum(map(len, runs))
