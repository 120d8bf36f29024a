"""Reading examples for sequence classification.

A row has `text`, `text_pair` if the model takes a pair, and `label` if the file has labels:
an id, a list of ids, a number, or None for a row that has none.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from compression_core.data.dataset_path import as_path
from compression_core.data.label_lists import LabelList, read_label_list
from compression_core.data.labels import MORE_DATA_REMEDY, NEW_HEAD_REMEDY, LabelMatcher, shown
from compression_core.data.splits import locate_files
from compression_core.data.store import store_rows
from compression_core.data.tables import Table
from compression_core.data.taken_columns import note_columns
from compression_core.data.unlabelled import labelled_rows, read_partly_labelled
from compression_core.errors import InputError
from compression_core.task import Row, Split, Splits
from compression_core.terminal import say, warn

from . import targets
from .columns import Columns
from .evaluator import class_names, label_names, sigmoid_classes
from .heads import has_other_classes, named_labels, new_head, one_output_type, sigmoid_list
from .layouts import examples_file
from .minus_one import settle_minus_one
from .survey import Examples, pooled, survey
from .targets import MULTI_LABEL, REGRESSION, SINGLE_LABEL, Cell

MoreFields = Callable[[Table], Callable[[Mapping[str, Any], int], dict[str, Any]]]
"""Given the training file, returns what reads further fields from one of its rows and that row's number."""


def read_data(options: Any, source: Any, more_fields: MoreFields | None = None) -> tuple[Splits, dict[str, Any], bool]:
    """Return a run's splits, the settings that the model and the data decide, and whether the head is replaced."""
    files = locate_files(options, examples_file)
    given = read_label_list(options.label_names_file) if options.label_names_file else None
    trained = source.head_kind == "SequenceClassification"
    labels = tuple(source.labels) if trained else ()
    problem_type = _model_problem_type(options, source) if trained else options.problem_type
    look_at = partial(survey, labels=labels, problem_type=problem_type, given=given)
    surveyed = {path: look_at(path, options.text_columns, options.label_column) for path in files.paths}
    deciding = [surveyed[path] for path in files.deciding]
    settle_minus_one([*surveyed.values()], deciding, labels, problem_type, retrains=options.do_train)
    unstated = trained and problem_type is None
    if unstated:
        problem_type = one_output_type(labels[0], deciding)
    classes, implied = labels, None
    if problem_type == SINGLE_LABEL and len(labels) == 1:
        classes, implied = sigmoid_classes(labels[0]), sigmoid_list(labels[0], deciding)
        for examples in surveyed.values():
            examples.listed = implied or examples.listed
    first = pooled([surveyed[path] for path in files.train_files] or deciding)
    fresh = bool(trained and options.do_train and files.train) and has_other_classes(first, classes, problem_type)
    if fresh:
        problem_type, labels = new_head(first, options.problem_type)
        say(
            f"The data's labels ({shown(labels)}) are not the model's ({shown(source.labels)}), "
            "so its head is replaced."
        )
    elif trained:
        labels = named_labels(labels, deciding, given) if len(labels) > 1 else labels
    elif files.train is None or not first.cells:
        raise InputError(
            f"{source.name} has no trained classification head, and fine-tuning one needs labelled examples; "
            "give a --train_file with a label column, or a fine-tuned model"
        )
    else:
        problem_type, labels = new_head(first, problem_type)

    settings: dict[str, Any] = {
        "problem_type": problem_type,
        "id2label": {str(number): label for number, label in enumerate(labels)},
        "pair": len(first.columns.texts) == 2,
    }
    if unstated and problem_type == REGRESSION and not any(examples.cells for examples in deciding):
        settings["function_to_apply"] = "sigmoid"
    if problem_type == MULTI_LABEL or (problem_type == SINGLE_LABEL and len(labels) == 1):
        settings["multi_label_threshold"] = options.multi_label_threshold
    elif options.multi_label_threshold != type(options).multi_label_threshold:
        raise InputError(
            f"--multi_label_threshold has no effect on {problem_type}; leave it out, "
            f"or give --problem_type {MULTI_LABEL} if the model gives several labels"
        )
    if (listed := (None if fresh else implied) or given) is not None:
        settings["label_names"] = dict(listed.names)
    keeps_head = trained and not fresh
    remedy = NEW_HEAD_REMEDY if keeps_head else MORE_DATA_REMEDY
    rows = {
        path: _rows(examples, settings, remedy, more_fields if path in files.train_files else None)
        for path, examples in surveyed.items()
    }
    if keeps_head and problem_type == SINGLE_LABEL and not any(examples.listed for examples in deciding):
        counts = sum((examples.label_counts(several=False) for examples in deciding), Counter[str]())
        LabelMatcher(labels).check_ids(counts, " and ".join(map(str, files.deciding)))
    splits = read_partly_labelled(
        options, files, "label", lambda path: Split(str(path), store_rows(rows[path]), bool(surveyed[path].cells))
    )
    return splits, settings, fresh


def read_split(
    path: str | Path,
    settings: Mapping[str, Any],
    *,
    text_columns: Sequence[str] = (),
    label_column: str | None = None,
    labels: bool = True,
) -> Split:
    """Return a file's examples, in order, for the model that `settings` describes, less any that lack their label."""
    names = settings.get("label_names")
    examples = survey(
        examples_file(as_path(path)),
        text_columns,
        label_column,
        labels=label_names(settings),
        problem_type=settings["problem_type"],
        given=LabelList("the model's config.json", names, given=True) if names else None,
        labelled=labels,
    )
    settle_minus_one([examples], [examples], class_names(settings), settings["problem_type"])
    if len(own := label_names(settings)) == 1 and settings["problem_type"] == SINGLE_LABEL:
        examples.listed = sigmoid_list(own[0], [examples]) or examples.listed
    return labelled_rows(Split(str(path), store_rows(_rows(examples, settings)), bool(examples.cells)), "label")


def row_from_text(parts: Sequence[str], settings: Mapping[str, Any]) -> Row:
    """Return the row for one text, or for the two texts of a pair."""
    if len(parts) != (2 if settings.get("pair") else 1):
        takes = "a pair of texts" if settings.get("pair") else "one text"
        raise InputError(f"this model takes {takes} for each example, but got {len(parts)}")
    return dict(zip(("text", "text_pair"), map(_tidy, parts), strict=False))


def _model_problem_type(options: Any, source: Any) -> str | None:
    """Return what the option or the config says. For one output, if both are silent, the labels will decide."""
    count = len(source.labels)
    if count == 1:
        stated = options.problem_type or source.config.get("problem_type")
        return SINGLE_LABEL if stated == MULTI_LABEL else stated
    problem_type = options.problem_type or source.problem_type or SINGLE_LABEL
    if problem_type == REGRESSION:
        raise InputError(
            f"{source.name} has {count} outputs, which does not suit {problem_type}; "
            "give the --problem_type that it was trained for"
        )
    return str(problem_type)


def _rows(
    examples: Examples, settings: Mapping[str, Any], remedy: str = "", more_fields: MoreFields | None = None
) -> Iterator[dict[str, Any]]:
    """Check a file against the settings at once, and return its rows to come."""
    path, columns = examples.table.path, examples.columns
    if (len(columns.texts) == 2) != bool(settings.get("pair")):
        has, takes = ("one text", "pairs") if settings.get("pair") else ("a pair of texts", "single texts")
        raise InputError(
            f"{path} has {has} a row ({', '.join(columns.texts)}), but the model is used on {takes}; "
            "choose the columns with --text_columns"
        )
    note_columns(path, columns.texts, [columns.label, *columns.flags, *columns.names] if examples.cells else [])
    target = _target_reader(examples, settings, remedy)
    known = {
        cell: None if cell in examples.set_aside else target(cell, f"{path}, row {number}")
        for cell, number in examples.first_rows.items()
    }
    more = more_fields(examples.table) if more_fields else lambda row, number: {}

    def rows() -> Iterator[dict[str, Any]]:
        count = empty = first_empty = 0
        for number, row in examples.table:
            texts = _texts(row, columns, path, number)
            example: dict[str, Any] = dict(zip(("text", "text_pair"), texts, strict=False)) | more(row, number)
            if known:
                cell = examples.cell(row, number)
                example["label"] = known[cell] if cell in known else target(cell, f"{path}, row {number}")
            count += 1
            if not all(map(str.strip, texts)):
                empty, first_empty = empty + 1, first_empty or number
            yield example
        if empty == count and known:
            raise InputError(f"{path}: no row has a text in {' and '.join(columns.texts)}; check --text_columns")
        if empty:
            warn(f"{path}: {empty:,} row(s) have an empty text and were kept; the first is row {first_empty}")

    return rows()


def _target_reader(examples: Examples, settings: Mapping[str, Any], remedy: str) -> Callable[[Cell, str], Any]:
    if settings["problem_type"] == REGRESSION:
        return partial(targets.number_target, decimal_commas=targets.have_decimal_commas(examples.cells))
    several = settings["problem_type"] == MULTI_LABEL
    matcher = LabelMatcher(class_names(settings), examples.listed, takes_lists=True, remedy=remedy)
    matcher.check_list(examples.label_counts(several=several), str(examples.table.path))
    read = targets.classes_target if several else targets.class_target
    return lambda cell, where: read(examples.unflagged(cell), matcher, where)


def _texts(row: Mapping[str, Any], columns: Columns, path: Path, number: int) -> list[str]:
    texts = []
    for name in columns.texts:
        value = row[name]
        if name.lower() == "keyword" and isinstance(value, list):  # CLUE's CSL
            value = " ".join(map(str, value))
        if value is None or value != value or isinstance(value, list | dict | bytes):
            fault = "is not a text" if isinstance(value, list | dict | bytes) else "is missing"
            raise InputError(f"{path}, row {number}: {name!r} {fault}; fix the row, or check --text_columns")
        texts.append(str(value))
    if columns.spans is not None:
        texts[0] = _mark_spans(texts[0], row[columns.spans], f"{path}, row {number}")
    return [_tidy(text) for text in texts]


def _mark_spans(text: str, spans: Any, where: str) -> str:
    """Return a CLUE WSC text with its noun as `_noun_` and its pronoun as `[pronoun]`."""
    marks = []
    for span, opening, closing in (("span1", "_", "_"), ("span2", "[", "]")):
        start, words = (spans.get(f"{span}_{key}") if isinstance(spans, dict) else None for key in ("index", "text"))
        if not (isinstance(start, int) and isinstance(words, str) and start >= 0 and text.startswith(words, start)):
            raise InputError(f"{where}: {span}_text {words!r} is not at character {start} of the text; fix it")
        marks += [(start, 1, opening), (start + len(words), 0, closing)]
    for position, _, mark in sorted(marks, reverse=True):  # from the end, so that offsets stay true
        text = text[:position] + mark + text[position:]
    return text


def _tidy(text: str) -> str:
    """Return the text as it is, but for half of a surrogate pair, which no tokenizer takes."""
    return text if text.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", text)
