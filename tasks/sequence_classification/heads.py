"""Which labels the head has: the trained head's, or those of the training file."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from compression_core.data.label_lists import LabelList
from compression_core.data.labels import (
    BOOLEANS,
    LabelMatcher,
    are_other_classes,
    are_placeholders,
    label_key,
    new_labels,
    parse_number,
)
from compression_core.errors import InputError

from . import targets
from .columns import is_score_column
from .evaluator import sigmoid_classes
from .survey import Examples
from .targets import MULTI_LABEL, REGRESSION, SINGLE_LABEL


def is_named(label: str) -> bool:
    """Tell whether the label of a model's one output names a class, such as `toxic`."""
    return not (are_placeholders([label]) or is_score_column(label) or parse_number(label) is not None)


def one_output_type(label: str, files: Sequence[Examples]) -> str:
    """Return whether one output is two classes or a number, where neither the config nor an option says."""
    keys = {label_key(text) for examples in files for text in examples.label_counts(several=False)}
    if not keys:  # agreement on one side of 0.5 would say little of a ranker's or a regressor's scores
        return SINGLE_LABEL if is_named(label) else REGRESSION
    has_numbers = any(parse_number(key.replace(",", ".")) is not None for key in keys)
    return SINGLE_LABEL if keys <= {"0", "1"} or keys == {"-1", "1"} or not has_numbers else REGRESSION


def sigmoid_list(label: str, files: Sequence[Examples]) -> LabelList | None:
    """Return the two classes of a model with one output, if the data has -1 and 1, or names just one of them."""
    (no, yes), key = sigmoid_classes(label), label_key(label)
    keys = {label_key(text) for examples in files for text in examples.label_counts(several=False)}
    listed = next((examples.listed for examples in files if examples.listed), None)
    if listed is not None:
        if len(listed.names) != 2 or key not in map(label_key, listed.names.values()):
            return None
        names = {text: yes if label_key(entry[1]) == key else no for entry in listed.names.items() for text in entry}
    elif keys == {"-1", "1"}:
        names = {"-1": no, "1": yes}
    elif key in keys and len(others := keys - {key}) <= 1 and not others & {"0", "1", *BOOLEANS}:
        names = {"0": no, "1": yes, next(iter(others), ""): no, label: yes}
    else:
        return None
    return LabelList(str(files[0].table.path), names)


def has_other_classes(train: Examples, labels: tuple[str, ...], problem_type: str | None) -> bool:
    """Tell whether a training file is about other classes than a trained head with these labels."""
    if problem_type == REGRESSION or not train.cells:
        return False
    counts = train.label_counts(several=problem_type == MULTI_LABEL)
    listed, matcher = train.listed, LabelMatcher(labels, train.listed)
    if listed and matcher.only_order_links(counts) and not (listed.given and len(listed.names) == len(labels)):
        return True
    return are_other_classes(counts, [label for label in counts if matcher.find(label) is None])


def named_labels(labels: tuple[str, ...], files: Iterable[Examples], given: LabelList | None) -> tuple[str, ...]:
    """Return the model's labels or, for LABEL_0 and the like, the names that the data is written in."""
    if not are_placeholders(labels):
        return labels
    if given is not None:
        if len(given.names) != len(labels):
            raise InputError(f"{given.source} lists {len(given.names)} labels, but the model has {len(labels)}")
        return given.labels
    matcher = LabelMatcher(labels)
    for examples in files:
        written = examples.label_counts(several=True)
        named = any(matcher.find(label) is None or label_key(label) in BOOLEANS for label in written)
        if named and examples.listed is not None and len(examples.listed.names) == len(labels):
            return examples.listed.labels
    return labels


def new_head(train: Examples, problem_type: str | None) -> tuple[str, tuple[str, ...]]:
    """Return the problem type and the labels of a head that is to be trained on `train`."""
    source = str(train.table.path)
    problem_type = problem_type or targets.guess_problem_type(
        train.cells, source, scores=is_score_column(train.columns.label), listed=train.listed is not None
    )
    if problem_type == REGRESSION:
        return problem_type, ("score",)
    counts = train.label_counts(several=problem_type == MULTI_LABEL)
    listed = train.listed or (LabelList.numbered(source, train.flag_names) if train.flag_names else None)
    return problem_type, new_labels(counts, listed, source)
