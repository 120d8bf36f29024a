"""Which labels the head has: the trained head's, or those of the training file."""

from __future__ import annotations

from collections.abc import Iterable

from compression_core.data.label_lists import LabelList
from compression_core.data.labels import LabelMatcher, are_other_classes, are_placeholders, new_labels
from compression_core.errors import InputError

from . import targets
from .columns import is_score_column
from .survey import Examples
from .targets import MULTI_LABEL, REGRESSION


def has_other_classes(train: Examples, labels: tuple[str, ...], problem_type: str) -> bool:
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
        named = any(matcher.find(label) is None for label in examples.label_counts(several=True))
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
