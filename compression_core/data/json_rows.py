"""The rows of a JSON or JSON Lines file. Arrays are streamed, so that memory does not grow with the file."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ijson

from compression_core.data.text import MAX_CHARACTERS, MAX_ROW_CHARACTERS, open_text, read_lines, read_text, too_long
from compression_core.errors import InputError

MAX_NESTING = 100

_WRAPPERS = ("data", "rows", "records", "examples", "items")  # keys under which a document may have its rows
_OPENING = re.compile(r'\ufeff?\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_HALF_A_PAIR = re.compile(r"\\ud[89ab]..(?=[^\\]|\\[^u]|\\u[^d]|\\ud[^c-f])", re.IGNORECASE)  # ijson would alter it


def is_json(path: Path) -> bool:
    """Tell whether a file is named as JSON, or starts with an object or an array of them."""
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        return True
    with open_text(path) as stream:
        return bool(_OPENING.match(stream.read(4096)))


def json_rows(path: Path, inner: str | None = None) -> Callable[[], Iterator[tuple[int, dict[str, Any]]]]:
    """Return a function that yields the numbered rows. See `read_table` for `inner`."""
    if prefix := _rows_prefix(path, inner):
        return lambda: (_row(path, *entry) for entry in enumerate(_stream(path, ijson.items_coro, prefix), 1))
    # Python's own parser takes what the standard does not, such as NaN, and can name the line of a fault.
    if _is_json_lines(path):
        return lambda: (
            _row(path, number, parse_json(line, path, number))
            for number, line in enumerate(read_lines(path), 1)
            if line.strip()
        )
    values = _document_rows(parse_json(read_text(path), path))
    return lambda: (_row(path, *entry) for entry in enumerate(values, 1))


def parse_json(text: str, path: Path, row: int = 1) -> Any:
    """Return the value of `text`, which starts on line `row` of `path`."""
    try:
        value = json.loads(text, strict=False)
        if text.count("[") + text.count("{") > MAX_NESTING and _depth(value) > MAX_NESTING:
            raise RecursionError
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, row {row + error.lineno - 1}: not valid JSON ({error.msg}, at column {error.colno}, "
            f"near {text[max(0, error.pos - 20) : error.pos + 20]!r}); fix it there"
        ) from None
    except RecursionError:
        raise InputError(f"{path}, row {row}: JSON nested over {MAX_NESTING} levels deep; flatten it") from None
    except ValueError as error:  # a number with thousands of digits
        raise InputError(f"{path}, row {row}: unreadable JSON ({error})") from None
    return value


def _depth(value: Any) -> int:
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def _row(path: Path, number: int, value: Any) -> tuple[int, dict[str, Any]]:
    if isinstance(value, dict):
        return number, value
    if isinstance(value, str):
        return number, {"text": value}
    if isinstance(value, list) and len(value) <= 100:
        return number, {str(place): cell for place, cell in enumerate(value, 1)}
    raise InputError(f'{path}, row {number}: {str(value)[:40]} is not a row; write objects, as in {{"text": "a"}}')


def _is_json_lines(path: Path) -> bool:
    lines = filter(str.strip, read_lines(path, MAX_CHARACTERS))
    first, second = next(lines, ""), next(lines, "")
    try:
        json.loads(first if second else "", strict=False)
    except (ValueError, RecursionError):
        return False  # as a document, it gets the same message about its first line
    return True


def _document_rows(document: Any) -> list[Any]:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    lists = [document[key] for key in _WRAPPERS if isinstance(document.get(key), list)]
    rows = lists[0] if len(lists) == 1 else [document]
    if isinstance(columns := document.get("columns"), list):  # pandas' "split" layout
        return [dict(zip(map(str, columns), row, strict=False)) if type(row) is list else row for row in rows]
    return rows


def _rows_prefix(path: Path, inner: str | None) -> str | None:
    """Return ijson's prefix of the rows, if the file is one standard document with one array of them."""
    entries = {"": "item"} | {key: f"{key}.item" for key in _WRAPPERS}  # the prefix of an array, and of its entries
    watched = {"columns", *entries, *entries.values(), *(f"{entry}.{inner}" for entry in entries.values())}
    arrays: Counter[str] = Counter()
    values: Counter[str] = Counter()
    try:
        for prefix, event, _ in ijson.parse(_stream(path, ijson.basic_parse_coro)):
            if prefix in watched and event not in ("map_key", "end_map", "end_array"):
                values[prefix] += 1
                arrays[prefix] += event == "start_array"
            elif event in ("start_map", "start_array") and prefix.count(".") + 1 >= MAX_NESTING:
                return None
    except (ijson.JSONError, UnicodeError):
        return None
    found = [entry for array, entry in entries.items() if arrays[array]]
    if len(found) != 1 or arrays["columns"]:
        return None
    (entry,) = found
    return f"{entry}.{inner}.item" if arrays[f"{entry}.{inner}"] == values[entry] > 0 else entry


def _stream(path: Path, coroutine: Any, *arguments: str) -> Iterator[Any]:
    """Yield what one of ijson's coroutines finds in the file."""
    found = ijson.sendable_list()
    parser = coroutine(found, *arguments, use_float=True)
    tail, unfinished = "", 0
    with open_text(path) as stream:
        # The parser scans an unfinished string again for each text that it is sent, so those grow with the string.
        while text := stream.read(max(1 << 16, unfinished // 2)):
            if _HALF_A_PAIR.search(tail + text):
                raise ijson.JSONError("half of a surrogate pair")
            parser.send((text if tail else text.lstrip("\ufeff")).encode())
            tail, unfinished = text[-10:], 0 if found else unfinished + len(text)
            if unfinished > 8 * MAX_ROW_CHARACTERS:  # an escape spells one character in six
                raise too_long(f"{path} has a row")
            yield from found
            found.clear()
    parser.close()
    yield from found
