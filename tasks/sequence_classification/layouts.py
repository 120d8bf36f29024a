"""The layouts of other classifiers, annotation tools and CLUE, each as a plain table of texts and labels."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from compression_core.data.annotations import decision, unnested
from compression_core.data.containers import temporary_file
from compression_core.data.file_names import named_splits
from compression_core.data.label_lists import lists_beside
from compression_core.data.labels import label_key, parse_number
from compression_core.data.tables import NumberedRows, Table, read_table
from compression_core.data.text import read_lines, read_text
from compression_core.errors import InputError
from compression_core.task import Row

UNLABELLED = "-100"
_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__([^\s,]+)(?:\s+|$)")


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
            label = UNLABELLED if folder.name in ("unsup", "unlabeled", "unlabelled") else folder.name
            for file in _visible(folder):
                print(json.dumps({"text": read_text(file) if file.stat().st_size else "", "label": label}), file=stream)
    return rows


def open_examples(path: Path, names: Collection[str], labels: Sequence[str], label_column: str | None) -> Table:
    """Return the table in a file. `names` are the columns to expect, and `labels` the model's."""
    if _is_fasttext(path):
        prefix = "__label__" if any(label.startswith("__label__") for label in labels) else ""
        return Table(path, ("text", "label"), lambda: _fasttext_rows(path, prefix))
    table = unnested(read_table(path, names))
    first = next((row for _, row in table), {})
    if isinstance(first.get("target"), dict) and "span1_index" in first["target"] and "text" in first:  # CLUE WSC
        class_names = table.class_names or ({} if lists_beside(path) else {"label": ("true", "false")})
        return replace(_with_column(table, "text", _mark_spans, ["target"]), class_names=class_names)
    if isinstance(first.get("keyword"), list) and "abst" in first:  # CLUE CSL
        return _with_column(table, "keyword", lambda row, _: _joined(row["keyword"]))
    if (annotations := _annotations(table, label_column)) is None:
        return table
    label_of, used = annotations
    used = [name for name in table.columns if name in used or label_key(name) == "label"]
    is_free = label_column in used or label_column not in (*table.columns, "none")
    column = label_column if label_column and is_free else "label"
    return _with_column(table, column, lambda row, _: UNLABELLED if decision(row) == "ignore" else label_of(row), used)


def _with_column(table: Table, name: str, value: Callable[[Row, str], Any], without: Collection[str] = ()) -> Table:
    """Return the table with a column that is computed from each row and its place."""
    columns = (*(column for column in table.columns if column not in (name, *without)), name)

    def rows() -> NumberedRows:
        return ((number, row | {name: value(row, f"{table.path}, row {number}")}) for number, row in table)

    return replace(table, columns=table.columns if set(columns) == set(table.columns) else columns, rows=rows)


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX", "Thumbs.db")))


def _is_fasttext(path: Path) -> bool:
    try:
        lines = list(islice(filter(str.strip, read_lines(path)), 20))
    except InputError:  # it is not text, or has a fault that the table's reader will name
        return False
    marked = [bool(_FASTTEXT_LABEL.search(line)) and not line.startswith(("{", "[")) for line in lines]
    return any(marked[:1]) and 2 * sum(marked) > len(marked)


def _fasttext_rows(path: Path, prefix: str) -> NumberedRows:
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            labels = [prefix + name for name in _FASTTEXT_LABEL.findall(line)]
            yield number, {"text": _FASTTEXT_LABEL.sub("", line).strip(), "label": labels or UNLABELLED}


def _annotations(table: Table, label_column: str | None) -> tuple[Callable[[Row], Any], Collection[str]] | None:
    """Return what reads the label of an annotation tool's row, and the columns that it stands in for."""
    if controls := [name for name in table.columns if name.startswith("choices:")]:  # Label Studio
        names = [name.removeprefix("choices:") for name in controls]
        if label_column not in (*names, "none") and (label_column or len(names) > 1):
            raise InputError(f"{table.path} has choices under {' and '.join(names)}; name one with --label_column")
        control = f"choices:{label_column}" if label_column in names else controls[0]
        return (lambda row: row[control] or []), (*controls, *names)
    if label_column not in (None, "cats", "accept", "label"):
        return None
    values = table.first_values()
    if any(isinstance(cell, dict) for cell in values.get("cats", ())):  # spaCy
        return _spacy_labels, ["cats"]
    if any(isinstance(cell, list) for cell in values.get("accept", ())):  # Prodigy, choosing among options
        return (lambda row: UNLABELLED if decision(row) == "reject" else row["accept"] or []), ["accept"]
    answers = set(map(str, values.get("answer", [None])))
    if (answers == {"ignore"} or "label" in values) and answers <= {"accept", "reject", "ignore"}:
        # Prodigy, with a yes or a no. Where it asked about several labels, a no does not say which is right.
        asked = {str(row.get("label")) for _, row in table}
        rejected = f"not {asked.pop()}" if len(asked) == 1 else UNLABELLED
        return (lambda row: rejected if decision(row) == "reject" else row["label"]), []
    is_doccano = {"id", "label"} <= values.keys() and {"data", "Comments"} & values.keys()
    if is_doccano and all(isinstance(cell, str) for cell in values["label"]):
        return (lambda row: list(filter(None, re.split("#(?=[^#])", str(row["label"]))))), []
    return None


def _spacy_labels(row: Row) -> Any:
    """Return the categories that score at least 0.5. One category alone is a yes or a no."""
    if not isinstance(cats := row["cats"], dict) or not cats:
        return UNLABELLED
    given = [name for name, score in cats.items() if score is True or (parse_number(str(score)) or 0) >= 0.5]
    return given if given or len(cats) > 1 else [f"not {name}" for name in cats]


def _joined(cell: Any) -> Any:
    return " ".join(map(str, cell)) if isinstance(cell, list) else cell


def _mark_spans(row: Row, where: str) -> str:
    """Return a CLUE WSC text with its noun as `_noun_` and its pronoun as `[pronoun]`."""
    text, spans, marks = str(row["text"]), row["target"] if isinstance(row["target"], dict) else {}, []
    for span, opening, closing in (("span1", "_", "_"), ("span2", "[", "]")):
        start, words = spans.get(f"{span}_index"), spans.get(f"{span}_text")
        if not (isinstance(start, int) and isinstance(words, str) and start >= 0 and text.startswith(words, start)):
            raise InputError(f"{where}: {span}_text {words!r} is not at character {start} of the text; fix it")
        marks += [(start, 1, opening), (start + len(words), 0, closing)]
    for position, _, mark in sorted(marks, reverse=True):  # from the end, so that offsets stay true
        text = text[:position] + mark + text[position:]
    return text
