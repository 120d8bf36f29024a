"""The arrays of a JSON document, an entry at a time, so that memory does not grow with the file."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import ijson

from compression_core.data.text import MAX_ROW_CHARACTERS, read_pieces, too_long

_MOST_WRITTEN = 8 * MAX_ROW_CHARACTERS  # an escape spells one character in six
_HALF_A_PAIR = re.compile(r"\\ud[89ab]..(?=[^\\]|\\[^u]|\\u[^d]|\\ud[^c-f])", re.IGNORECASE)  # ijson would alter it


@dataclass
class Arrays:
    """The arrays at one place in a document, such as `data.item.paragraphs`."""

    count: int = 0
    entries: int = 0


def count_arrays(path: Path, keys: Collection[str | None], most_levels: int) -> dict[str, Arrays]:
    """Return the arrays that `keys` lead to, by ijson's prefix, or none if the file is not one standard document."""
    arrays: dict[str, Arrays] = defaultdict(Arrays)
    trail: list[Any] = []  # for each level that is open, an array's tally or an object's latest key
    try:
        for event, value in _parsed(path, ijson.basic_parse_coro):
            if event == "map_key":
                trail[-1] = value
            elif event in ("end_map", "end_array"):
                trail.pop()
            else:
                if trail and isinstance(trail[-1], Arrays):
                    trail[-1].entries += 1
                if event == "start_map":
                    trail.append("")
                elif event == "start_array":
                    steps = ["item" if isinstance(step, Arrays) else step for step in trail]
                    trail.append(arrays[".".join(steps)] if all(step in keys for step in steps) else Arrays())
                    trail[-1].count += 1
                if len(trail) > most_levels:
                    return defaultdict(Arrays)
    except (ijson.JSONError, UnicodeError):
        return defaultdict(Arrays)
    return arrays


def stream_values(path: Path, prefix: str) -> Iterator[Any]:
    """Yield the values at a prefix of a document in which `count_arrays` found arrays."""
    return _parsed(path, ijson.items_coro, prefix)


def _parsed(path: Path, coroutine: Any, *arguments: str) -> Iterator[Any]:
    found = ijson.sendable_list()
    parser = coroutine(found, *arguments, use_float=True)
    pieces, tail, waiting = read_pieces(path), "", 0
    # The parser scans an unfinished string again for each text that it is sent, so those grow with the string.
    while text := "".join(islice(pieces, 1 + (waiting >> 17))):
        if _HALF_A_PAIR.search(tail + text):
            raise ijson.JSONError("half of a surrogate pair")
        parser.send(text.encode())
        tail, waiting = text[-10:], 0 if found else waiting + len(text)
        if waiting > _MOST_WRITTEN:
            raise too_long(f"{path} has a row", MAX_ROW_CHARACTERS)
        yield from found
        found.clear()
    parser.close()
    yield from found
