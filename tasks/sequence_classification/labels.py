"""The label cells of one file: reading and counting them, and turning each into a target."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from compression_core.data.abbreviations import match_abbreviations
from compression_core.data.headers import is_placeholder
from compression_core.data.label_lists import LabelList, lists_beside
from compression_core.data.labels import (
    BOOLEANS,
    MAX_LABELS,
    NO_LABEL,
    LabelMatcher,
    label_key,
    label_text,
    list_for,
    parse_number,
)
from compression_core.data.tables import Table
from compression_core.errors import InputError
from compression_core.terminal import warn

from .columns import FLAGS, KNOWN_NAMES, Columns, are_flags, choose_columns
from .evaluator import MULTI_LABEL, REGRESSION
from .layouts import open_examples

Cell = str | tuple[str, ...]  # a label as it is written, or a list of labels

_TOTAL = re.compile(r"((grand |sub)?totals?|sum|合计|总计):?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_EMPTY = "no label, though other rows have one; add it, write -1, or give --label_column none"


@dataclass
class DataFile:
    """A table with its columns chosen and its labels counted."""

    table: Table
    columns: Columns
    model_labels: Collection[str] = ()  # as keys
    flags: tuple[str, ...] = ()  # where a row has a 0 or a 1 for each label, those labels
    cells: Counter[Cell] = field(default_factory=Counter)  # empty for an unlabelled file
    parts: Counter[str] = field(default_factory=Counter)  # the labels, if a cell may hold several
    label_list: LabelList | None = None
    no_label: Collection[str] = NO_LABEL

    def cell(self, row: Mapping[str, Any], number: int) -> Cell:
        """Return the label or labels of a row."""
        values = [row[name] for name in self.columns.labels]
        cell = _parse_cell(values[0]) if len(values) == 1 else tuple(map(label_text, values))
        if isinstance(cell, str):
            return cell
        if len(values) > 1 and not self.flags:
            cell = tuple(x for x in cell if label_key(x) in self.model_labels or (x and not is_placeholder(x)))
        keys = [label_key(label) for label in cell]
        if keys and all(key in NO_LABEL for key in keys):
            return cell[0]
        if not self.flags:
            return tuple(label for label in cell if len(values) == 1 or label not in NO_LABEL)
        if len(keys) != len(self.flags) or not set(keys) <= FLAGS.keys():
            raise InputError(f"{self.table.path}, row {number}: not a 0 or a 1 for each label; fix it")
        return tuple(name for name, key in zip(self.flags, keys, strict=True) if FLAGS[key])

    def counts(self, *, several: bool = False) -> Counter[str]:
        """Return how often each label is written. With `several`, a text such as `a,b` is two labels."""
        whole: Counter[str] = Counter()
        for cell, count in self.cells.items():
            whole.update(dict.fromkeys(cell if isinstance(cell, tuple) else filter(None, [cell]), count))
        counts = self.parts if several else whole
        return Counter({label: count for label, count in counts.items() if label_key(label) not in self.no_label})

    def target_reader(self, problem_type: str, classes: Sequence[str], remedy: str) -> Callable[[Cell, str], Any]:
        """Return the function from a cell, and its place for error messages, to its target."""
        if problem_type == REGRESSION:
            commas = (text for text in self.counts() if "," in text and to_number(text) is not None)
            return partial(_value, not all(map(_THOUSANDS.fullmatch, commas)))
        matcher = LabelMatcher(classes, self.label_list, takes_lists=True, remedy=remedy)
        matcher.check_list(self.counts(several=problem_type == MULTI_LABEL), str(self.table.path))
        return partial(_label_ids if problem_type == MULTI_LABEL else _label_id, matcher)


def scan(
    path: Path,
    text_columns: Sequence[str],
    label_column: str | None,
    labels: Sequence[str],
    problem_type: str | None,
    given: LabelList | None,
    labelled: bool = True,
) -> DataFile:
    """Choose a file's columns and count its labels. `labels` and `problem_type` are the model's, if it has any."""
    names = (*KNOWN_NAMES, *text_columns, *(label_column.split(",") if label_column else ()))
    table = open_examples(path, names, labels, label_column if labelled else "none")
    if next(iter(table), None) is None:
        raise InputError(f"{path} has no examples; name a file with at least one row of data")
    columns = choose_columns(
        table, text_columns, label_column, labelled=labelled, labels=labels, problem_type=problem_type
    )
    if not columns.labels:
        return DataFile(table, columns)
    file = DataFile(table, columns, set(map(label_key, labels)), _flag_names(table, columns, labels))
    for number, row in table:
        cell = file.cell(row, number)
        # The counts stop growing, because scores and combinations of labels need never repeat.
        if cell in file.cells or len(file.cells) < 2 * MAX_LABELS:
            file.cells[cell] += 1
        if len(file.parts) < 2 * MAX_LABELS:
            file.parts.update(split_labels(cell))
    if file.cells[cell] <= 1 and _TOTAL.fullmatch(str(row[table.columns[0]]).strip()):
        raise InputError(f"{path}, row {number}: a row of totals, not an example; remove it")
    if not (file.counts() or file.flags or ("-1" in labels and file.parts)):
        warn(f"{path}: its labels are empty or -1 throughout, so the file counts as unlabelled")
        return DataFile(table, Columns(columns.texts))
    file.label_list = given or _own_list(file) or _implied_list(file, labels, problem_type == MULTI_LABEL)
    return file


def split_labels(cell: Cell) -> tuple[str, ...]:
    """Return the labels in a cell that may hold several, or none."""
    if isinstance(cell, tuple):
        return cell
    parts = cell.split() if re.fullmatch(r"[\d ]+", cell) else re.split("[,;|，；]", cell)
    return tuple(part.strip() for part in parts if part.strip())


def to_number(text: str) -> float | None:
    """Return the number that a text spells, with a decimal point or a decimal comma."""
    return parse_number(text.replace(",", ".") if re.fullmatch(r"[-+]?\d+,\d+", text) else text)


def _parse_cell(value: Any) -> Cell:
    """Return a list as a tuple, also if it was printed into a CSV file, and anything else as text."""
    if isinstance(value, str) and value.startswith('{"choices"'):  # Label Studio's
        with suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, dict):
        value = value.get("choices", value)
    if isinstance(value, list):
        return tuple(map(label_text, value))
    text = label_text(value)
    if text.startswith("[") and text.endswith("]"):
        return tuple(map("".join, re.findall(r"""'([^']*)'|"([^"]*)"|([^\s,]+)""", text[1:-1])))
    return text


def _flag_names(table: Table, columns: Columns, labels: Sequence[str]) -> tuple[str, ...]:
    """Return the labels that columns of 0s and 1s stand for, or the ids that lists such as [0, 1, 0] do."""
    if len(columns.labels) > 1:
        values = table.first_values()
        return columns.labels if all(are_flags(values[name]) for name in columns.labels) else ()
    widths = set()
    for cell in (_parse_cell(row[columns.labels[0]]) for _, row in table):
        keys = set(map(label_key, split_labels(cell)))
        if isinstance(cell, tuple) and keys <= {"0", "1"}:
            widths.add(len(cell))
        elif not keys or keys.difference(NO_LABEL):
            return ()
    if len(widths) != 1 or (width := widths.pop()) < 2:
        return ()
    if labels and width != len(labels):
        raise InputError(f"{table.path}: its labels are lists of {width} flags, but the model has {len(labels)} labels")
    return tuple(map(str, range(width)))


def _own_list(file: DataFile) -> LabelList | None:
    """Return the label list that comes with a file, in it or beside it."""
    if names := file.table.class_names.get(file.columns.labels[0]):
        return LabelList.numbered(str(file.table.path), names)
    lists = lists_beside(file.table.path)
    return list_for(file.counts(), lists) or list_for(file.counts(several=True), lists)


def _implied_list(file: DataFile, labels: Sequence[str], several: bool) -> LabelList | None:
    """Return the list for abbreviations of the model's labels, or for booleans in a column such as `is_spam`."""
    source, keys = str(file.table.path), sorted(set(map(label_key, file.counts(several=several))))
    if any(key != full for key, full in match_abbreviations(keys, file.model_labels).items()):
        return LabelList(source, {key: key for key in keys})
    name, truths = re.sub("^(is|has)_", "", label_key(",".join(file.columns.labels))), BOOLEANS | FLAGS
    if len(labels) == 2 and name in file.model_labels and set(keys) <= truths.keys():
        false_and_true = sorted(labels, key=lambda label: label_key(label) == name)
        return LabelList(source, {key: false_and_true[truth] for key, truth in truths.items()})
    return None


def _label_id(matcher: LabelMatcher, cell: Cell, where: str) -> int | None:
    """An empty list, as annotation tools leave one, is a row without a label."""
    found = matcher.find(text) if isinstance(text := cell or "", str) else None
    if found is not None or cell == ():
        return found
    parts = split_labels(cell)
    if not parts:
        raise InputError(f"{where}: {_EMPTY}")
    if len(parts) > 1 and (isinstance(cell, tuple) or None not in map(matcher.find, parts)):
        raise InputError(
            f"{where}: several labels ({', '.join(parts)}), but the model gives one; "
            f"fix the row, or give --problem_type {MULTI_LABEL}"
        )
    return matcher.id_of(cell if isinstance(cell, str) else cell[0], where)


def _label_ids(matcher: LabelMatcher, cell: Cell, where: str) -> list[int]:
    if isinstance(cell, str) and (found := matcher.find(cell)) is not None:
        return [found]
    return sorted({matcher.id_of(part, where) for part in split_labels(cell)})


def _value(has_decimal_commas: bool, cell: Cell, where: str) -> float:
    text = cell if isinstance(cell, str) else " ".join(cell)
    if not text:
        raise InputError(f"{where}: {_EMPTY}")
    if _THOUSANDS.fullmatch(text) and not has_decimal_commas:
        raise InputError(f"{where}: the comma in {text!r} may mark decimals or thousands; write it with a point")
    if (number := to_number(text)) is None or abs(number) > 1e30:
        raise InputError(
            f"{where}: the label {text[:60]!r} is not a usable number, which regression needs; "
            "fix the row, or check --label_column"
        )
    return number
