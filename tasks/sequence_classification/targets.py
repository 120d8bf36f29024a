"""What the label cells of a file mean: one class, several classes, or a number."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

from compression_core.data.labels import NO_LABEL, LabelMatcher, label_key, label_text, parse_number
from compression_core.errors import InputError

SINGLE_LABEL = "single_label_classification"
MULTI_LABEL = "multi_label_classification"
REGRESSION = "regression"

Cell = str | tuple[str, ...]
"""A label cell as text, or a list of labels."""

_SEPARATOR = re.compile(r"[,;|，；]")
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def read_cell(value: Any) -> Cell:
    """Return a cell in one form, whether it is a JSON list or a list that was printed into a CSV file."""
    if isinstance(value, str) and value.startswith('{"choices"'):  # Label Studio's
        with suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, dict) and "choices" in value:
        value = value["choices"]
    if isinstance(value, list):
        return tuple(map(label_text, value))
    text = label_text(value)
    if text.startswith("[") and text.endswith("]"):
        parts = re.findall(r"""'([^']*)'|"([^"]*)"|([^\s,]+)""", text[1:-1])
        return tuple("".join(part) for part in parts)
    return text


def marks_no_label(cell: Cell) -> bool:
    """Tell whether a cell holds nothing but -1 or -100."""
    return bool(cell) and all(label_key(part) in NO_LABEL for part in (cell if isinstance(cell, tuple) else [cell]))


def are_flag_lists(cells: Collection[Cell]) -> bool:
    """Tell whether every cell is a list with a 0 or 1 for each label, rather than a list of ids."""
    return (
        all(isinstance(cell, tuple) and set(map(label_key, cell)) <= {"0", "1"} for cell in cells)
        and len({len(cell) for cell in cells}) == 1
        and len(next(iter(cells))) > 1
    )


def parts_of(cell: Cell) -> tuple[str, ...]:
    """Return the labels in a cell that may hold several, or none."""
    if isinstance(cell, tuple):
        return cell
    parts = cell.split() if re.fullmatch(r"[\d ]+", cell) else _SEPARATOR.split(cell)
    return tuple(part.strip() for part in parts if part.strip())


def count_labels(cells: Mapping[Cell, int], *, several: bool) -> Counter[str]:
    """Return how often each label occurs."""
    counts: Counter[str] = Counter()
    for cell, count in cells.items():
        for label in parts_of(cell) if several or isinstance(cell, tuple) else filter(None, [cell]):
            counts[label] += count
    return counts


def guess_problem_type(cells: Mapping[Cell, int], source: str, *, scores: bool, listed: bool) -> str:
    """Return the problem type that a training file shows.

    `scores` says that the column's name suggests a measurement, and `listed` that a label list fits it.
    """
    if any(isinstance(cell, tuple) and len(cell) != 1 for cell in cells):
        return MULTI_LABEL
    texts = {cell: count for cell, count in cells.items() if isinstance(cell, str) and cell}
    numbers = {text: number for text in texts if (number := _number(text)) is not None}
    commas = [text for text in texts if "," in text]
    # Most, not all, so that a stray "n/a" is reported as a bad number and does not become a class.
    if 2 * sum(texts[text] for text in numbers) > sum(texts.values()):
        if commas and not scores and not listed and all(text in numbers for text in commas):
            raise InputError(
                f"{source}: the label {commas[0]!r} may be a decimal number or two labels; "
                f"give --problem_type {REGRESSION} or --problem_type {MULTI_LABEL}"
            )
        if any(not number.is_integer() for text, number in numbers.items() if scores or "," not in text):
            return REGRESSION
        if scores and not listed and len(set(numbers.values())) > 11:
            raise InputError(
                f"{source}: the labels are {len(numbers)} whole numbers, which may be scores or classes; "
                f"give --problem_type {REGRESSION} or --problem_type {SINGLE_LABEL}"
            )
    return MULTI_LABEL if _combine(texts) else SINGLE_LABEL


def _combine(texts: Iterable[str]) -> bool:
    """Tell whether labels recur in different company, unlike the halves of "Arts, Crafts"."""
    combinations = {frozenset(map(label_key, parts_of(text))) for text in texts}
    return any(count > 1 for count in Counter(key for keys in combinations for key in keys).values())


def class_target(cell: Cell, matcher: LabelMatcher, where: str) -> int | None:
    """Return the id of the one label in a cell. An empty list, as annotation tools leave one, has none."""
    if isinstance(text := cell or "", str) and (found := matcher.find(text)) is not None:
        return found
    if cell == ():
        return None
    parts = parts_of(cell)
    if not parts:
        raise _no_label(where)
    if len(parts) > 1 and (isinstance(cell, tuple) or all(matcher.find(part) is not None for part in parts)):
        raise InputError(
            f"{where}: several labels ({', '.join(parts)}), but the model gives one; "
            f"fix the row, or give --problem_type {MULTI_LABEL}"
        )
    return matcher.id_of(cell if isinstance(cell, str) else cell[0], where)


def classes_target(cell: Cell, matcher: LabelMatcher, where: str) -> list[int]:
    """Return the ids of the labels in a cell, in ascending order."""
    if isinstance(cell, str) and (found := matcher.find(cell)) is not None:
        return [found]
    return sorted({matcher.id_of(part, where) for part in parts_of(cell)})


def number_target(cell: Cell, where: str, *, decimal_commas: bool) -> float:
    """Return the number in a cell. `decimal_commas` says that the file's other cells have them."""
    text = cell if isinstance(cell, str) else " ".join(cell)
    if not text:
        raise _no_label(where)
    if _THOUSANDS.fullmatch(text) and not decimal_commas:
        raise InputError(f"{where}: the comma in {text!r} may mark decimals or thousands; write it with a point")
    if (number := _number(text)) is None or abs(number) > 1e30:
        raise InputError(
            f"{where}: the label {text[:60]!r} is not a usable number, which regression needs; "
            "fix the row, or check --label_column"
        )
    return number


def have_decimal_commas(cells: Iterable[Cell]) -> bool:
    """Tell whether some cell has a comma that cannot be one between thousands."""
    texts = (cell for cell in cells if isinstance(cell, str))
    return any(_DECIMAL_COMMA.fullmatch(text) and not _THOUSANDS.fullmatch(text) for text in texts)


def _number(text: str) -> float | None:
    return parse_number(text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text)


def _no_label(where: str) -> InputError:
    return InputError(f"{where}: no label, though other rows have one; add it, write -1, or give --label_column none")
