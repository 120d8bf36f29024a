"""The rows of a JSON or JSON Lines file."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from compression_core.data.json_stream import count_arrays, stream_values
from compression_core.data.text import MAX_ROW_CHARACTERS, read_lines, read_start, read_text, too_long
from compression_core.errors import InputError

MAX_NESTING = 100

Records = Iterator[tuple[int, dict[str, Any]]]

_SUFFIXES = (".json", ".jsonl", ".ndjson")
_WRAPPERS = ("data", "rows", "records", "examples", "items")
_OPENING = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')


def is_json(path: Path) -> bool:
    """Tell whether a file is named as JSON, or starts with an object or an array of them."""
    return path.suffix.lower() in _SUFFIXES or bool(_OPENING.match(read_start(path, 4096)))


def parse_json(text: str, path: Path, row: int = 1) -> Any:
    """Return the value of `text`, which starts on line `row` of `path`."""
    try:
        value = json.loads(text, strict=False)
        if text.count("[") + text.count("{") > MAX_NESTING and _is_too_deep(value):
            raise RecursionError
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and text.find("\n") > MAX_ROW_CHARACTERS:  # JSON Lines, taken for a document
            raise too_long(f"{path}, row {row}", MAX_ROW_CHARACTERS) from None
        raise InputError(
            f"{path}, row {row + error.lineno - 1}: not valid JSON ({error.msg}, at column {error.colno}, "
            f"near {text[max(0, error.pos - 20) : error.pos + 20]!r}); fix it there"
        ) from None
    except RecursionError:
        raise InputError(f"{path}, row {row}: JSON nested over {MAX_NESTING} levels deep; flatten it") from None
    except ValueError as error:  # a number with thousands of digits
        raise InputError(f"{path}, row {row}: unreadable JSON ({error})") from None
    return value


def _is_too_deep(value: Any) -> bool:
    level: list[Any] = [[value]]
    for _ in range(MAX_NESTING + 1):
        inside = (entry for part in level for entry in (part.values() if type(part) is dict else part))
        level = [entry for entry in inside if type(entry) in (dict, list)]
    return bool(level)


def json_rows(path: Path, inner: str | None = None) -> Callable[[], Records]:
    """Return a function that yields the numbered rows. See `read_table` for `inner`."""
    arrays = count_arrays(path, (*_WRAPPERS, "columns", "item", inner), MAX_NESTING)
    if len(outer := [prefix for prefix in ("", *_WRAPPERS) if prefix in arrays]) == 1 and "columns" not in arrays:
        prefix = f"{outer[0]}.item".lstrip(".")
        if arrays[f"{prefix}.{inner}"].count == arrays[outer[0]].entries > 0:
            prefix += f".{inner}.item"
        return lambda: (
            (number, _record(value, path, number)) for number, value in enumerate(stream_values(path, prefix), 1)
        )
    # Python's own parser takes what the standard does not, such as NaN, and can name the line of a fault.
    if _has_a_value_a_line(path):
        return lambda: (
            (number, _record(parse_json(line, path, number), path, number))
            for number, line in enumerate(read_lines(path), 1)
            if line.strip()
        )
    document = parse_json(read_text(path), path)
    if isinstance(document, dict):
        lists = [document[key] for key in _WRAPPERS if isinstance(document.get(key), list)]
        rows = lists[0] if len(lists) == 1 else [document]
        if isinstance(columns := document.get("columns"), list):  # pandas' "split" layout
            rows = [dict(zip(map(str, columns), row, strict=False)) if type(row) is list else row for row in rows]
    else:
        rows = document if isinstance(document, list) else [document]
    return lambda: ((number, _record(value, path, number)) for number, value in enumerate(rows, 1))


def _has_a_value_a_line(path: Path) -> bool:
    first, _, rest = read_start(path, MAX_ROW_CHARACTERS).strip().partition("\n")
    if not rest:
        return False
    try:
        json.loads(first, strict=False)
    except (ValueError, RecursionError):
        return False  # as a document, it gets the same message about its first line
    return True


def _record(value: Any, path: Path, number: int) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, str):
        return {"text": value}
    if isinstance(value, list) and len(value) <= 100:
        return {str(place): cell for place, cell in enumerate(value, 1)}
    raise InputError(f'{path}, row {number}: {str(value)[:40]} is not a row; write objects, as in {{"text": "a"}}')
