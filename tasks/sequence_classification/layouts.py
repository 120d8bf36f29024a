"""The layouts that other classifiers train from, each as a table with a `label` column."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from compression_core.data.annotations import unnested, verdict
from compression_core.data.containers import temporary_file
from compression_core.data.file_names import named_splits
from compression_core.data.labels import NO_LABEL, label_key, parse_number
from compression_core.data.tables import NumberedRows, Table, read_table
from compression_core.data.text import read_lines, read_text
from compression_core.errors import InputError

_PREFIX = "__label__"
_FASTTEXT_LABEL = re.compile(rf"(?<!\S){_PREFIX}([^\s,]+)(?:\s+|$)")
_UNLABELLED_FOLDERS = ("unsup", "unlabeled", "unlabelled")

Labeller = Callable[[Mapping[str, Any]], Any]


def examples_file(path: Path) -> Path:
    """Return a file as it is or, for a folder with a subfolder of texts for each class, a file of their rows."""
    if not path.is_dir():
        return path
    classes = [folder for folder in _visible(path) if folder.is_dir()]
    if not classes or any(named_splits(folder.name) == {folder.name} for folder in classes):
        raise InputError(
            f"{path} is a folder, but not one with a subfolder of text files for each class; "
            "name one split's file or folder in it, or give it as --dataset"
        )
    rows = temporary_file("classes.jsonl", str(path))
    with rows.open("w", encoding="utf-8") as stream:
        for folder in classes:
            label = NO_LABEL[1] if folder.name in _UNLABELLED_FOLDERS else folder.name
            for file in _visible(folder):
                text = read_text(file) if file.stat().st_size else ""
                print(json.dumps({"text": text, "label": label}), file=stream)
    return rows


def open_examples(path: Path, names: Collection[str], labels: Sequence[str], label_column: str | None) -> Table:
    """Return the table in a file. `names` are the columns to expect, and `labels` the model's."""
    if _is_fasttext(path):
        return _fasttext(path, _PREFIX if any(label.startswith(_PREFIX) for label in labels) else "")
    table = unnested(read_table(path, names))
    if (found := _labeller(table, label_column)) is None:
        return table
    label_of, used = found
    kept = [name for name in table.columns if name not in used and label_key(name) != "label"]
    column = label_column if label_column and label_column not in (*kept, "none") else "label"

    def rows() -> NumberedRows:
        for number, row in table:
            label = NO_LABEL[1] if verdict(row) == "ignore" else label_of(row)
            yield number, {name: row[name] for name in kept} | {column: label}

    return replace(table, columns=(*kept, column), rows=rows)


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX", "Thumbs.db")))


def _is_fasttext(path: Path) -> bool:
    try:
        lines = list(islice(filter(str.strip, read_lines(path)), 20))
    except InputError:  # it is not text, or has a fault that the table's reader will name
        return False
    marked = [bool(_FASTTEXT_LABEL.search(line)) and not line.startswith(("{", "[")) for line in lines]
    return any(marked[:1]) and 2 * sum(marked) > len(marked)


def _fasttext(path: Path, prefix: str) -> Table:
    def rows() -> NumberedRows:
        for number, line in enumerate(read_lines(path), 1):
            if line.strip():
                labels = [prefix + name for name in _FASTTEXT_LABEL.findall(line)]
                yield number, {"text": _FASTTEXT_LABEL.sub("", line).strip(), "label": labels or NO_LABEL[1]}

    return Table(path, ("text", "label"), rows)


def _labeller(table: Table, label_column: str | None) -> tuple[Labeller, Collection[str]] | None:
    """Return what reads the label of an annotation tool's row, and the columns that it stands in for."""
    values = table.first_values()
    if controls := [name for name in table.columns if name.startswith("choices:")]:  # Label Studio
        names = [name.removeprefix("choices:") for name in controls]
        if label_column not in (*names, "none", *([None] if len(names) == 1 else [])):
            raise InputError(f"{table.path} has choices under {' and '.join(names)}; name one with --label_column")
        control = controls[names.index(label_column) if label_column in names else 0]
        return (lambda row: row[control] or []), (*controls, *names)
    if label_column not in (None, "cats", "accept", "label"):
        return None
    if any(isinstance(cell, dict) for cell in values.get("cats", ())):  # spaCy
        return (lambda row: _categories(row["cats"])), ("cats",)
    if any(isinstance(cell, list) for cell in values.get("accept", ())):  # Prodigy, choosing among options
        return (lambda row: NO_LABEL[1] if verdict(row) == "reject" else row["accept"] or []), ("accept",)
    answers = {*map(str, values.get("answer", [None]))}
    if (answers == {"ignore"} or "label" in values) and answers <= {"accept", "reject", "ignore"}:
        # Prodigy, with a yes or a no. Where it asked about several labels, a no does not say which is right.
        asked = {str(row.get("label")) for _, row in table}
        rejected = f"not {asked.pop()}" if len(asked) == 1 else NO_LABEL[1]
        return (lambda row: rejected if verdict(row) == "reject" else row["label"]), ()
    is_doccano = {"id", "label"} <= values.keys() and bool({"data", "Comments"} & values.keys())
    if is_doccano and all(isinstance(cell, str) for cell in values["label"]):
        return (lambda row: list(filter(None, re.split("#(?=[^#])", str(row["label"]))))), ()
    return None


def _categories(cats: Any) -> Any:
    """Return the labels that spaCy's scores give. One category alone is a yes or a no."""
    if not isinstance(cats, dict) or not cats:
        return NO_LABEL[1]
    given = [name for name, score in cats.items() if score is True or (parse_number(str(score)) or 0) >= 0.5]
    return given if given or len(cats) > 1 else [f"not {name}" for name in cats]
