"""Files and raw texts to rows.

A row has `text`, `text_pair` if the model takes a pair, and `label` if the file has labels:
an id, a list of ids, a number, or None for a row that has none.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any

from compression_core.data.dataset_path import as_path
from compression_core.data.label_lists import LabelList, read_label_list
from compression_core.data.labels import MORE_DATA_REMEDY, NEW_HEAD_REMEDY, LabelMatcher, label_key, shown
from compression_core.data.splits import locate_files
from compression_core.data.store import store_rows
from compression_core.data.tables import Table
from compression_core.data.taken_columns import note_columns
from compression_core.data.unlabelled import labelled_rows, read_partly_labelled
from compression_core.errors import InputError
from compression_core.task import Row, Split, Splits
from compression_core.terminal import say, warn

from . import head
from .evaluator import MULTI_LABEL, REGRESSION, SINGLE_LABEL, class_names, label_names, sigmoid_classes
from .labels import DataFile, scan
from .layouts import examples_file

MoreFields = Callable[[Table], Iterable[Row]]  # gives further fields for each row of a training file


def read_data(options: Any, source: Any, more_fields: MoreFields | None) -> tuple[Splits, dict[str, Any], bool]:
    """Return a run's splits, the settings that the model and the data decide, and whether the head is replaced."""
    paths = locate_files(options, examples_file)
    given = read_label_list(options.label_names_file) if options.label_names_file else None
    labels = tuple(source.labels) if source.head_kind == "SequenceClassification" else ()
    stated = head.stated_problem_type(options, source) if labels else options.problem_type
    files = {p: scan(p, options.text_columns, options.label_column, labels, stated, given) for p in paths.paths}
    deciding = [files[path] for path in paths.deciding]  # a test file decides nothing
    head.keep_negative_labels([*files.values()], head.pooled(deciding), labels, stated, options.do_train)
    data = head.pooled(deciding)

    problem_type = stated or (head.one_output_type(labels[0], data) if labels else None)
    is_sigmoid = problem_type == SINGLE_LABEL and len(labels) == 1
    implied = head.sigmoid_list(labels[0], data) if is_sigmoid else None
    for file in files.values():
        file.label_list = implied or file.label_list
    train = head.pooled([files[path] for path in paths.train_files] or deciding)
    classes = sigmoid_classes(labels[0]) if is_sigmoid else labels
    fresh = bool(labels and options.do_train and paths.train) and head.has_other_classes(train, classes, problem_type)
    if keeps_head := bool(labels) and not fresh:
        labels = head.named_labels(labels, data, given)
    elif paths.train and train.cells:
        problem_type, labels = head.new_head(train, options.problem_type)
    else:
        raise InputError(
            f"{source.name} has no trained classification head, and fine-tuning one needs labelled examples; "
            "give a --train_file with a label column, or a fine-tuned model"
        )
    if fresh:
        theirs, ours = shown(labels), shown(source.labels)
        say(f"The data's labels ({theirs}) are not the model's ({ours}), so its head is replaced.")

    settings: dict[str, Any] = {
        "problem_type": problem_type,
        "id2label": {str(number): label for number, label in enumerate(labels)},
        "pair": len(train.columns.texts) == 2,
    }
    if problem_type == REGRESSION and not stated and not data.cells:  # a reranker
        settings["function_to_apply"] = "sigmoid"
        if settings["pair"]:
            say("If this is a reranker, use `slimline rerank`: a high correlation can hide changes to its rankings.")
    if problem_type == MULTI_LABEL or (is_sigmoid and keeps_head):
        settings["multi_label_threshold"] = options.multi_label_threshold
    elif options.multi_label_threshold != type(options).multi_label_threshold:
        raise InputError(
            f"--multi_label_threshold has no effect on {problem_type}; leave it out, "
            f"or give --problem_type {MULTI_LABEL} if the model gives several labels"
        )
    if label_list := (implied if keeps_head else None) or given:
        settings["label_names"] = dict(label_list.names)
    if keeps_head and problem_type == SINGLE_LABEL and not (implied or data.label_list):
        LabelMatcher(labels).check_ids(data.counts(), " and ".join(map(str, paths.deciding)))

    def read(path: Path) -> Split:
        more = more_fields(files[path].table) if more_fields and path in paths.train_files else repeat({})
        rows = _rows(files[path], settings, NEW_HEAD_REMEDY if keeps_head else MORE_DATA_REMEDY)
        stored = store_rows({**row, **fields} for row, fields in zip(rows, more, strict=False))
        return Split(str(path), stored, bool(files[path].cells))

    return read_partly_labelled(options, paths, "label", read), settings, fresh


def read_split(
    path: str | Path,
    settings: Mapping[str, Any],
    *,
    text_columns: Sequence[str] = (),
    label_column: str | None = None,
    labels: bool = True,
) -> Split:
    """Return a file's examples, in order, for the model that `settings` describes, less any that lack their label."""
    names, own, problem_type = (
        settings.get("label_names"),
        label_names(settings),
        settings["problem_type"] or REGRESSION,
    )
    given = LabelList("the model's config.json", names, given=True) if names else None
    file = scan(examples_file(as_path(path)), text_columns, label_column, own, problem_type, given, labels)
    head.keep_negative_labels([file], file, class_names(settings), problem_type)
    if len(own) == 1 and problem_type == SINGLE_LABEL:
        file.label_list = head.sigmoid_list(own[0], file) or file.label_list
    return labelled_rows(Split(str(path), store_rows(_rows(file, settings)), bool(file.cells)), "label")


def row_from_text(parts: Sequence[str], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the row for one text, or for the two texts of a pair."""
    if len(parts) != (2 if settings.get("pair") else 1):
        takes = "a pair of texts" if settings.get("pair") else "one text"
        raise InputError(f"this model takes {takes} for each example, but got {len(parts)}")
    texts = (re.sub("[\ud800-\udfff]", "\ufffd", text) for text in parts)  # no tokenizer takes a lone surrogate
    return dict(zip(("text", "text_pair"), texts, strict=False))


def _rows(file: DataFile, settings: Mapping[str, Any], remedy: str = "") -> Iterator[dict[str, Any]]:
    path, names = file.table.path, file.columns.texts
    if (len(names) == 2) != bool(settings.get("pair")):
        has, takes = ("one text", "pairs") if settings.get("pair") else ("a pair of texts", "single texts")
        raise InputError(
            f"{path} has {has} a row ({', '.join(names)}), but the model is used on {takes}; "
            "choose the columns with --text_columns"
        )
    note_columns(path, names, file.columns.labels)
    target = file.target_reader(settings["problem_type"] or REGRESSION, class_names(settings), remedy)
    empty, has_text = [], False
    for number, record in file.table:
        where = f"{path}, row {number}"
        row = row_from_text([_text(record[name], name, where) for name in names], settings)
        if all(map(str.strip, row.values())):
            has_text = True
        else:
            empty.append(number)
        if file.cells:
            cell = file.cell(record, number)
            row["label"] = None if isinstance(cell, str) and label_key(cell) in file.no_label else target(cell, where)
        yield row
    if file.cells and not has_text:
        raise InputError(f"{path}: no row has a text in {' and '.join(names)}; check --text_columns")
    if empty:
        warn(f"{path}: {len(empty):,} row(s) have an empty text and were kept; the first is row {empty[0]}")


def _text(value: Any, column: str, where: str) -> str:
    if value is None or value != value or isinstance(value, list | dict | bytes):
        fault = "is not a text" if isinstance(value, list | dict | bytes) else "is missing"
        raise InputError(f"{where}: {column!r} {fault}; fix the row, or check --text_columns")
    return str(value)
