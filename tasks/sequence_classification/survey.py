"""A first pass over a file: its columns, the labels that it uses, and the list that explains them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from compression_core.data.abbreviations import match_abbreviations
from compression_core.data.headers import is_placeholder
from compression_core.data.label_lists import LabelList, lists_beside
from compression_core.data.labels import BOOLEANS, MAX_LABELS, NO_LABEL, label_key, label_text, list_for
from compression_core.data.tables import Table
from compression_core.errors import InputError
from compression_core.terminal import warn

from . import targets
from .columns import KNOWN_NAMES, Columns, choose_columns
from .layouts import open_examples
from .targets import MULTI_LABEL, Cell

_MANY_CELLS, _RARE = 50_000, 5  # enough to tell what a label column holds, in bounded memory
_TOTAL = re.compile(r"((grand |sub)?totals?|sum|合计|总计):?", re.IGNORECASE)


@dataclass
class Examples:
    """A file whose columns are chosen and whose label cells are counted."""

    table: Table
    columns: Columns
    cells: Counter[Cell] = field(default_factory=Counter)  # empty without labels
    first_rows: dict[Cell, int] = field(default_factory=dict)
    flag_names: tuple[str, ...] = ()  # what each place stands for, where labels are lists of 0s and 1s
    listed: LabelList | None = None
    set_aside: Counter[str] = field(default_factory=Counter)  # the cells that mean "no label"
    known: frozenset[str] = frozenset()  # the keys of the model's labels

    def cell(self, row: Mapping[str, Any], number: int) -> Cell:
        """Return a row's label cell."""
        if self.columns.label is not None:
            cell = targets.read_cell(row[self.columns.label])
            return cell[0] if isinstance(cell, tuple) and targets.marks_no_label(cell) else cell
        if self.columns.names:
            texts = (label_text(row[name]) for name in self.columns.names)
            cell = tuple(text for text in texts if label_key(text) in self.known or (text and not is_placeholder(text)))
            return cell[0] if targets.marks_no_label(cell) else tuple(text for text in cell if text not in NO_LABEL)
        keys = [label_key(str(row[name])) for name in self.columns.flags]
        if targets.marks_no_label(tuple(keys)):
            return keys[0]
        if not set(keys) <= {"0", "1", "true", "false"}:
            raise InputError(f"{self.table.path}, row {number}: a label's column holds neither 0 nor 1; fix it")
        return tuple("1" if key in ("1", "true") else "0" for key in keys)

    def restore(self, *, signed: bool) -> None:
        """Count -1 as a label after all and, among other negative numbers, -100 too."""
        for cell in [cell for cell in self.set_aside if label_key(cell) == "-1" or signed]:
            self.cells[cell] += self.set_aside.pop(cell)

    def unflagged(self, cell: Cell) -> Cell:
        """Return the labels that a list of 0s and 1s stands for, and any other cell as it is."""
        if not self.flag_names:
            return cell
        return tuple(name for name, flag in zip(self.flag_names, cell, strict=True) if label_key(flag) == "1")

    def label_counts(self, *, several: bool) -> Counter[str]:
        """Return how often each label is written. With `several`, a cell may hold more than one."""
        cells = {self.unflagged(cell): count for cell, count in self.cells.items()}
        return targets.count_labels(cells, several=several)


def survey(
    path: Path,
    text_columns: Sequence[str],
    label_column: str | None,
    *,
    labels: Sequence[str],
    problem_type: str | None,
    given: LabelList | None,
    labelled: bool = True,
) -> Examples:
    """Return what a file holds. `labels` and `problem_type` are the model's, as far as it has them yet."""
    names = (*KNOWN_NAMES, *text_columns, *(label_column.split(",") if label_column else ()))
    table = open_examples(path, names, labels, label_column if labelled else "none")
    if next(iter(table), None) is None:
        raise InputError(f"{path} has no examples; name a file with at least one row of data")
    several = problem_type == MULTI_LABEL
    columns = choose_columns(
        table, text_columns, label_column, labelled=labelled, labels=labels, problem_type=problem_type
    )
    examples = Examples(table, columns, known=frozenset(map(label_key, labels)))
    if columns.label is None and not columns.flags and not columns.names:
        return examples
    rare: Counter[str] | None = None  # once the cells are many, a new one is kept only for a label that is still rare
    for number, row in table:
        cell = examples.cell(row, number)
        if isinstance(cell, str) and targets.marks_no_label(cell):
            examples.set_aside[cell] += 1
            examples.first_rows.setdefault(cell, number)
            continue
        if rare is not None and cell not in examples.cells:
            rare.update(parts := targets.parts_of(cell))
            if all(rare[part] > _RARE for part in parts):
                continue
        examples.cells[cell] += 1
        examples.first_rows.setdefault(cell, number)
        if rare is None and len(examples.cells) >= _MANY_CELLS:
            rare = targets.count_labels(examples.cells, several=True)
        if rare is not None and len(rare) > MAX_LABELS:  # these are numbers, or too many
            break
    else:
        if examples.cells[cell] == 1 and _TOTAL.fullmatch(str(row[table.columns[0]]).strip()):
            raise InputError(f"{path}, row {number}: a row of totals, not an example; remove it")
    if examples.cells.keys() <= {"", ()} and not ("-1" in labels and examples.set_aside):
        warn(f"{path}: its labels are empty or -1 throughout, so the file counts as unlabelled")
        return Examples(table, columns)
    if targets.are_flag_lists(examples.cells) and not columns.names:
        width = len(next(iter(examples.cells)))
        if labels and not columns.flags and width != len(labels):
            raise InputError(f"{path}: its labels are lists of {width} flags, but the model has {len(labels)} labels")
        examples.flag_names = columns.flags or tuple(map(str, range(width)))
    examples.listed = given or _own_list(examples) or _abbreviated(examples, labels, several)
    examples.listed = examples.listed or _named_by_column(examples, labels)
    return examples


def pooled(files: Sequence[Examples]) -> Examples:
    """Return the first file with the label cells of them all. Each may have its flags in its own order."""
    alike = len({examples.flag_names for examples in files}) == 1
    cells: Counter[Cell] = Counter()
    for examples in files:
        cells.update({cell if alike else examples.unflagged(cell): count for cell, count in examples.cells.items()})
    return replace(files[0], cells=cells, flag_names=files[0].flag_names if alike else ())


def _own_list(examples: Examples) -> LabelList | None:
    """Return the label list that comes with a file, in it or beside it."""
    table, columns = examples.table, examples.columns
    if names := table.class_names.get(columns.label or ""):
        return LabelList.numbered(str(table.path), names)
    lists = lists_beside(table.path)
    if polar := [listed for listed in lists if "-1" in listed.names and examples.set_aside]:
        return polar[0]
    if columns.spans:
        lists.append(LabelList.numbered("CLUE WSC", ("true", "false")))
    return list_for(examples.label_counts(several=False), lists) or list_for(examples.label_counts(several=True), lists)


def _named_by_column(examples: Examples, labels: Sequence[str]) -> LabelList | None:
    """Return what true and false are, in a column such as `is_spam` for a model with `spam` and one other label."""
    name = re.sub("^(is|has)_", "", label_key(examples.columns.label or ""))
    ordered = sorted(labels, key=lambda label: label_key(label) == name)
    keys = set(map(label_key, examples.label_counts(several=False)))
    truths = BOOLEANS | {"0": 0, "1": 1}
    if len(labels) != 2 or label_key(ordered[1]) != name or not keys <= truths.keys():
        return None
    return LabelList(str(examples.table.path), {key: ordered[truth] for key, truth in truths.items()})


def _abbreviated(examples: Examples, labels: Sequence[str], several: bool) -> LabelList | None:
    """Return a file's own labels as a list, if they are the model's in short or in full."""
    keys = sorted(set(map(label_key, examples.label_counts(several=several))))
    matches = match_abbreviations(keys, set(map(label_key, labels)))
    differ = any(key != full for key, full in matches.items())
    return LabelList(str(examples.table.path), {key: key for key in keys}) if differ else None
