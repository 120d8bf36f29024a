"""The problem type and the labels of the head: the trained head's if they fit the data, or else new ones."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from compression_core.data.abbreviations import match_abbreviations
from compression_core.data.headers import column_key
from compression_core.data.label_lists import LabelList
from compression_core.data.labels import (
    BOOLEANS,
    LabelMatcher,
    are_other_classes,
    are_placeholders,
    label_key,
    new_labels,
)
from compression_core.errors import InputError

from .columns import is_score
from .evaluator import MULTI_LABEL, REGRESSION, SINGLE_LABEL, sigmoid_classes
from .labels import DataFile, split_labels, to_number

POLARITY = {"-1": "negative", "0": "neutral", "1": "positive"}


def pooled(files: Sequence[DataFile]) -> DataFile:
    """Return the first file with the label counts of them all, and the first label list that any has."""
    return replace(
        files[0],
        cells=sum((file.cells for file in files), Counter()),
        parts=sum((file.parts for file in files), Counter()),
        flags=files[0].flags if len({file.flags for file in files}) == 1 else (),
        label_list=next((file.label_list for file in files if file.label_list), None),
    )


def stated_problem_type(options: Any, source: Any) -> str | None:
    """Return a trained head's problem type, from the option or the config. For one output, both may be silent."""
    if len(source.labels) == 1:
        stated = options.problem_type or source.config.get("problem_type")
        return SINGLE_LABEL if stated == MULTI_LABEL else stated
    problem_type = options.problem_type or source.problem_type or SINGLE_LABEL
    if problem_type == REGRESSION:
        raise InputError(
            f"{source.name} has {len(source.labels)} outputs, which does not suit {REGRESSION}; "
            "give the --problem_type that it was trained for"
        )
    return problem_type


def one_output_type(label: str, data: DataFile) -> str:
    """Return whether the data shows one output to be two classes or a number."""
    keys = set(map(label_key, data.counts()))
    if not keys:  # agreement on one side of 0.5 would say little of a reranker's or a regressor's scores
        return SINGLE_LABEL if _is_class_name(label) else REGRESSION
    has_numbers = any(to_number(key) is not None for key in keys)
    return SINGLE_LABEL if keys <= {"0", "1"} or keys == {"-1", "1"} or not has_numbers else REGRESSION


def sigmoid_list(label: str, data: DataFile) -> LabelList | None:
    """Return the two classes of a model with one output, if the data has -1 and 1, or names just one of them."""
    (no, yes), key, keys = sigmoid_classes(label), label_key(label), set(map(label_key, data.counts()))
    if (listed := data.label_list) is not None:
        if len(listed.names) != 2 or key not in map(label_key, listed.names.values()):
            return None
        names = {text: yes if label_key(entry[1]) == key else no for entry in listed.names.items() for text in entry}
    elif keys == {"-1", "1"}:
        names = {"-1": no, "1": yes}
    elif key in keys and len(others := keys - {key}) <= 1 and not others & {"0", "1", *BOOLEANS}:
        names = {"0": no, "1": yes, next(iter(others), ""): no, label: yes}
    else:
        return None
    return LabelList(str(data.table.path), names)


def keep_negative_labels(
    files: Sequence[DataFile], data: DataFile, labels: Sequence[str], problem_type: str | None, retrains: bool = False
) -> None:
    """Have the `files` read -1 as a label, and not as "no label", if `data` or the model shows that it is one.

    docs/data.md has the rules. With `retrains`, a head whose labels show no polarity may be replaced.
    """
    counts: Counter[str] = Counter()
    for label, count in replace(data, no_label=["-100"]).counts().items():
        counts[label_key(label)] += count
    listed = data.label_list.names if data.label_list else {}
    if any((to_number(key) or 0) < 0 for key in counts.keys() - {"-1"}):
        no_label = []
    elif "-1" in (*labels, *listed, *listed.values()):
        no_label = ["-100"]
    elif not listed and _is_polarity(counts, data, labels, problem_type):
        no_label = ["-100"]
        if len(labels) > 1:
            polarity = _polarity_list(counts, labels, str(data.table.path), retrains)
            for file in files:
                file.label_list = polarity
    else:
        return
    for file in files:
        file.no_label = no_label


def has_other_classes(train: DataFile, labels: Sequence[str], problem_type: str | None) -> bool:
    """Tell whether the training data is about other classes than a trained head with these labels."""
    if problem_type == REGRESSION or not train.cells:
        return False
    counts = train.counts(several=problem_type == MULTI_LABEL)
    listed, matcher = train.label_list, LabelMatcher(labels, train.label_list)
    if listed and matcher.only_order_links(counts) and not (listed.given and len(listed.names) == len(labels)):
        return True
    return are_other_classes(counts, [label for label in counts if matcher.find(label) is None])


def named_labels(labels: tuple[str, ...], data: DataFile, given: LabelList | None) -> tuple[str, ...]:
    """Return a trained head's labels or, for LABEL_0, LABEL_1 and so on, the names that the data is written in."""
    if len(labels) == 1 or not are_placeholders(labels):
        return labels
    if given is not None:
        if len(given.names) != len(labels):
            raise InputError(f"{given.source} lists {len(given.names)} labels, but the model has {len(labels)}")
        return given.labels
    matcher, listed = LabelMatcher(labels), data.label_list
    has_names = any(matcher.find(text) is None or label_key(text) in BOOLEANS for text in data.counts(several=True))
    return listed.labels if has_names and listed and len(listed.names) == len(labels) else labels


def new_head(train: DataFile, problem_type: str | None) -> tuple[str, tuple[str, ...]]:
    """Return the problem type and the labels of a head that is to be trained on `train`."""
    source, problem_type = str(train.table.path), problem_type or _infer_problem_type(train)
    if problem_type == REGRESSION:
        return problem_type, ("score",)
    listed = train.label_list or (LabelList.numbered(source, train.flags) if train.flags else None)
    return problem_type, new_labels(train.counts(several=problem_type == MULTI_LABEL), listed, source)


def _infer_problem_type(train: DataFile) -> str:
    if train.flags or any(isinstance(cell, tuple) and len(cell) != 1 for cell in train.cells):
        return MULTI_LABEL
    texts = {text: count for text, count in train.counts().items() if text in train.cells}
    numbers = {text: number for text in texts if (number := to_number(text)) is not None}
    commas, are_scores = [text for text in texts if "," in text], any(map(is_score, train.columns.labels))
    # Most, not all, so that a stray "n/a" is reported as a bad number and does not become a class.
    if 2 * sum(texts[text] for text in numbers) > sum(texts.values()):
        if commas and not are_scores and not train.label_list and numbers.keys() >= set(commas):
            raise InputError(
                f"{train.table.path}: the label {commas[0]!r} may be a decimal number or two labels; "
                f"give --problem_type {REGRESSION} or --problem_type {MULTI_LABEL}"
            )
        if any(not number.is_integer() for text, number in numbers.items() if are_scores or "," not in text):
            return REGRESSION
        if are_scores and not train.label_list and len(set(numbers.values())) > 11:
            raise InputError(
                f"{train.table.path}: the labels are {len(numbers)} whole numbers, which may be scores or classes; "
                f"give --problem_type {REGRESSION} or --problem_type {SINGLE_LABEL}"
            )
    # Labels recur in different combinations, unlike the halves of "Arts, Crafts".
    combinations = {frozenset(map(label_key, split_labels(text))) for text in texts}
    return MULTI_LABEL if sum(map(len, combinations)) > len(frozenset().union(*combinations)) else SINGLE_LABEL


def _is_class_name(label: str) -> bool:
    return not (are_placeholders([label]) or is_score(label) or to_number(label) is not None)


def _is_polarity(counts: Counter[str], data: DataFile, labels: Sequence[str], problem_type: str | None) -> bool:
    if counts.keys() != POLARITY.keys():
        return counts.keys() == {"-1", "1"}
    if len(labels) > 1:
        return len(labels) == 3
    if problem_type == REGRESSION or {"sentiment", "polarity", "stance"} & set(map(column_key, data.columns.labels)):
        return True
    if 2 * counts["-1"] <= min(counts["0"], counts["1"]) or any(map(_is_class_name, labels)):
        return False
    raise InputError(
        f"{data.table.path}: the labels are -1, 0 and 1, and -1 may be a label or mark the {counts['-1']:,} rows that "
        "have none; give --label_names_file a file with the lines -1, 0 and 1 if it is one, or with 0 and 1 if not"
    )


def _polarity_list(counts: Counter[str], labels: Sequence[str], source: str, retrains: bool) -> LabelList:
    names = {code: name for code, name in POLARITY.items() if code in counts}
    if match_abbreviations(names.values(), set(map(label_key, labels))):
        return LabelList(source, names)
    if retrains:
        return LabelList(source, {code: code for code in names})
    raise InputError(
        f"{source}: the labels {', '.join(names)} look like polarity, but the model's are {', '.join(labels)}; "
        "in --label_names_file, list the data's labels in the model's order, one a line. "
        "A -1 that is not in that list means no label"
    )
