"""Where each token lies in its text, found from the tokens alone, since `tokenizers` 1.x does not say."""

from __future__ import annotations

import functools
import unicodedata
from collections.abc import Sequence

import regex

from compression_core.errors import InputError

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + n): byte for n, byte in enumerate(_OTHERS)}
"""The byte that each character of a byte-level BPE's token stands for."""
_ALONE = r"\p{P}\p{Ideographic}!-/:-@\[-`{-~"
_WORD = regex.compile(rf"\[UNK\]|[{_ALONE}]|[^\s{_ALONE}]+")  # as BERT splits them


def token_offsets(text: str, tokens: Sequence[str | None], prefix: str, is_byte_level: bool) -> list[tuple[int, int]]:
    """Return each token's characters, without white space. None is the unknown token.

    Text and tokens are both reduced to what every normaliser leaves, and then read side by side. `prefix` marks a
    WordPiece that continues a word.
    """
    reduce = _bytes_of if is_byte_level else _folded
    parts = [*map(reduce, text)]
    stream, owners = b"".join(parts), [place for place, part in enumerate(parts) for _ in part]
    keys = [_key(token, prefix, is_byte_level) for token in tokens]
    offsets, cursor = [], 0
    for index, key in enumerate(keys):
        place = owners[cursor] if cursor < len(owners) else len(text)
        if key is None and prefix:  # a whole word
            word = _WORD.search(text, place)
            key = b"".join(parts[slice(*word.span())]) if word else b""
        elif key is None:  # a run of characters, up to the next token that is known
            following = next(filter(None, keys[index + 1 :]), b"")
            end = stream.find(following, cursor + 1) if following else len(stream)
            key = stream[cursor:end].split(b" ")[0] or stream[cursor : cursor + 1]
        start = stream.find(key, cursor)
        if start < 0:
            raise InputError(
                f"tokenizers 1.x gives no offsets, and those of {text[place : place + 40]!r} cannot be worked out; "
                'pip install "tokenizers<1"'
            )
        cursor = start + len(key)
        cursor += stream[cursor : cursor + 1] == b" " and not is_byte_level
        offsets.append((owners[start], owners[start + len(key) - 1] + 1) if key else (place, place))
    return offsets


def _key(token: str | None, prefix: str, is_byte_level: bool) -> bytes | None:
    if token is None:
        return None
    if is_byte_level:
        return b"".join(bytes([_BYTES[c]]) if c in _BYTES else c.encode() for c in token).lstrip(b" ")
    return b"".join(map(_folded, token.removeprefix(prefix) or token)).strip()


def _bytes_of(character: str) -> bytes:
    return character.encode()


@functools.cache
def _folded(character: str) -> bytes:
    """Return a character without its case and accents, with any white space as one space."""
    if character.isspace() or character == "▁":
        return b" "
    letters = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())
    return "".join(c for c in letters if unicodedata.category(c) not in ("Mn", "Cc", "Cf") and c != " ").encode()
