"""Whether the label -1 is a class or a value like any other, or marks a row that has no label."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from compression_core.data.abbreviations import match_abbreviations
from compression_core.data.headers import column_key
from compression_core.data.label_lists import LabelList
from compression_core.data.labels import label_key, parse_number
from compression_core.errors import InputError

from .heads import is_named
from .survey import Examples
from .targets import REGRESSION

_POLARITY = {"-1": "negative", "0": "neutral", "1": "positive"}


def settle_minus_one(
    files: Sequence[Examples],
    deciding: Sequence[Examples],
    labels: Sequence[str],
    problem_type: str | None,
    *,
    retrains: bool = False,
) -> None:
    """Count -1 among the labels of all the `files`, if the model or the `deciding` ones show that it is one.

    With `retrains`, a head whose labels cannot be matched to a polarity may be replaced.
    """
    if not any(examples.set_aside for examples in files):
        return
    counts: Counter[str] = Counter()
    for examples in deciding:
        for label, count in (examples.label_counts(several=False) + examples.set_aside).items():
            counts[label_key(label)] += count
    lists = [examples.listed for examples in deciding if examples.listed]
    known = {*labels, *(text for listed in lists for entry in listed.names.items() for text in entry)}
    numbers = (parse_number(key.replace(",", ".")) for key in counts.keys() - {"-1", "-100"})
    polar = not lists and "-1" not in known and _is_polarity(counts, deciding[0], labels, problem_type)
    signed = any(number is not None and number < 0 for number in numbers)
    if polar or signed or "-1" in known:
        for examples in files:
            examples.restore(signed=signed)
            if polar and len(labels) > 1:
                examples.listed = _polarity_list(counts, labels, str(examples.table.path), retrains)


def _is_polarity(counts: Counter[str], first: Examples, labels: Sequence[str], problem_type: str | None) -> bool:
    keys = counts.keys() - {"-100"}
    if keys == {"-1", "1"}:
        return True
    if keys != {"-1", "0", "1"}:
        return False
    if labels and len(labels) != 1:
        return len(labels) == 3
    if problem_type == REGRESSION or column_key(first.columns.label or "") in ("sentiment", "polarity", "stance"):
        return True
    if 2 * counts["-1"] <= min(counts["0"], counts["1"]) or (labels and is_named(labels[0])):
        return False
    remedy = "give --label_names_file a file with the lines -1, 0 and 1 if it is one, or with 0 and 1 if not"
    raise InputError(
        f"{first.table.path}: the labels are -1, 0 and 1, and -1 may be a label or mark the {counts['-1']:,} rows "
        f"that have none; {remedy}"
    )


def _polarity_list(counts: Counter[str], labels: Sequence[str], source: str, retrains: bool) -> LabelList:
    """Return which of a trained head's labels each number is."""
    names = {code: name for code, name in _POLARITY.items() if code in counts}
    if not match_abbreviations(names.values(), set(map(label_key, labels))):
        if retrains:
            return LabelList(source, {code: code for code in names})
        raise InputError(
            f"{source}: the labels {', '.join(names)} look like polarity, but the model's are {', '.join(labels)}; "
            "in --label_names_file, list the data's labels in the model's order, one a line. "
            "A -1 that is not in that list means no label"
        )
    return LabelList(source, names)
