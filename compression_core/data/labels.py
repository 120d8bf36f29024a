"""Matching the labels in a file to a model's: by name or by id, never by order of appearance."""

from __future__ import annotations

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from compression_core.data.headers import is_placeholder
from compression_core.data.label_lists import LabelList
from compression_core.errors import InputError
from compression_core.options import suggestion
from compression_core.terminal import warn

MAX_LABELS = 20_000

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_LIST_REMEDY = "in a labels.txt beside the data, or in a file given as --label_names_file"


def parse_number(text: str) -> float | None:
    """Return the finite number that `text` spells, if it spells one."""
    text = unicodedata.normalize("NFKC", text).strip().replace("−", "-")
    number = float(text) if len(text) < 100 and _NUMBER.fullmatch(text) else math.nan
    return number if math.isfinite(number) else None


def label_text(value: Any) -> str:
    """Return a cell as a label is written: JSON's true as `true`, and nothing for a missing value."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return str(value).lower() if isinstance(value, bool) else str(value).strip()


def label_key(text: str) -> str:
    """Return what two spellings of one label share: `Not Spam` and `not_spam`, or `1` and `1.0`."""
    number = parse_number(text)
    if number is not None and number.is_integer():
        return str(int(number))
    return "_".join(unicodedata.normalize("NFKC", text).casefold().split())


def are_placeholders(labels: Sequence[str]) -> bool:
    """Tell whether a model's labels are only LABEL_0, LABEL_1 and so on."""
    return all(label.upper() == f"LABEL_{number}" for number, label in enumerate(labels))


def list_for(counts: Mapping[str, int], lists: Iterable[LabelList]) -> LabelList | None:
    """Return the first list that knows most of the counted labels; one about other data settles nothing."""
    for listed in lists:
        keys = {label_key(text) for entry in listed.names.items() for text in entry}
        if 2 * sum(count for text, count in counts.items() if label_key(text) in keys) > sum(counts.values()):
            return listed
    return None


def new_labels(counts: Mapping[str, int], listed: LabelList | None, source: str) -> tuple[str, ...]:
    """Return the labels of a head that is yet to be trained. The order of the rows has no effect."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for text, count in sorted(counts.items()):
        spellings[label_key(text)][text] += count
    if len(spellings) < 2:
        raise InputError(
            f"{source} has a single class ({shown(list(counts))}); training needs examples of at least two"
        )
    if listed is not None:
        return listed.labels
    if len(spellings) > MAX_LABELS:
        raise InputError(f"{source} has over {MAX_LABELS:,} different labels; check --label_column")
    numbers = sorted((key for key in spellings if parse_number(key) is not None), key=float)
    # Among numbers, "n/a" is a gap and not a class. It is left out, so its row is reported as unknown.
    if len(numbers) > 1 and all(map(is_placeholder, spellings.keys() - set(numbers))):
        totals = {key: spellings[key].total() for key in numbers}
    else:
        totals = {spellings[key].most_common(1)[0][0]: spellings[key].total() for key in sorted(spellings)}
    if lone := [label for label, total in totals.items() if total == 1]:
        warn(f"{source} has just one example of {shown(lone)}; each becomes a class, so check for typos")
    return tuple(totals)


def shown(labels: Sequence[str], most: int = 12) -> str:
    """Return labels for a message."""
    return ", ".join(labels[:most]) + (f" and {len(labels) - most} more" if len(labels) > most else "")


class LabelMatcher:
    """Turns a file's labels into a model's ids.

    A name matches the model's in any letter case. A number is first looked up in the file's label list.
    Without one it is an id, unless the model's own labels are numbers: then it is a name like any other.
    """

    def __init__(self, labels: Sequence[str], listed: LabelList | None = None) -> None:
        self.labels = tuple(labels)
        self.listed = listed
        self._exact = {label: number for number, label in enumerate(labels)}
        keys = Counter(map(label_key, labels))
        # Labels that differ only in case have to be spelled exactly.
        self._ids = {key: number for label, number in self._exact.items() if keys[key := label_key(label)] == 1}
        if listed is not None and (entries := self._listed_ids(listed)):
            self._ids |= entries
            self._exact = {label: n for label, n in self._exact.items() if parse_number(label) is None}
        elif not any(parse_number(label) is not None for label in labels):
            self._ids |= {str(number): number for number in range(len(labels))}

    def find(self, text: str) -> int | None:
        """Return the id of a label, if the model has it."""
        return self._exact[text] if text in self._exact else self._ids.get(label_key(text))

    def id_of(self, text: str, where: str) -> int:
        """Return the id of a label. `where` is its file and row, for the message if there is none."""
        found = self.find(text)
        if found is None:
            raise InputError(f"{where}: {self._unknown(text)}")
        return found

    def _listed_ids(self, listed: LabelList) -> dict[str, int]:
        entries = [(label_key(code), label_key(name)) for code, name in listed.names.items()]
        for side in (1, 0):  # the model may know the list's names, or its codes
            ids = {key: self._ids[entry[side]] for entry in entries if entry[side] in self._ids for key in entry}
            if ids:
                # A code wins over a name that is spelled like it: 1 in the list "1, 2, 3" is the second.
                return ids | {entry[0]: self._ids[entry[side]] for entry in entries if entry[side] in self._ids}
        if len(entries) == len(self.labels):  # no name in common, so the list gives the order of the ids
            return {entry[side]: number for side in (1, 0) for number, entry in enumerate(entries)}
        return {}

    def _unknown(self, text: str) -> str:
        count = len(self.labels)
        is_number = parse_number(text) is not None
        listed = self.listed.names if self.listed else {}
        if are_placeholders(self.labels) and not is_number and len(listed) != count:
            return (
                f"the label {text[:60]!r} is a name, but the model only has {shown(self.labels, 3)}; "
                f"list its {count} names, one a line in the order of their ids, {_LIST_REMEDY}"
            )
        if self.listed and label_key(text) in listed:
            hint = f" ({listed[label_key(text)]} in {self.listed.source})"
        else:
            hint = "" if is_number else suggestion(text, self.labels)
        ids = f" (or 0 to {count - 1})" if self._ids.get("0") == 0 and "0" not in self.labels else ""
        remedy = f"list the data's labels in the model's order {_LIST_REMEDY}"
        return (
            f"unknown label {text[:60]!r}{hint}; the model's labels are {shown(self.labels)}{ids}. "
            f"Fix the row, or {remedy}"
        )

    def warn_if_matched_by_order(self, texts: Collection[str], source: str) -> None:
        """Warn when a file's label list shares no name with the model, so that only the order links them."""
        if self.listed is None or are_placeholders(self.labels):
            return
        ours = {label_key(label) for label in self.labels}
        theirs = {label_key(text) for entry in self.listed.names.items() for text in entry}
        are_ids = list(self.listed.labels) == [str(number) for number in range(len(self.labels))]
        if not ours & theirs and not are_ids and not any(label_key(text) in ours for text in texts):
            warn(
                f"{source} calls its labels {shown(self.listed.labels)}, and the model {shown(self.labels)}; "
                "they were matched in that order. If that is wrong, give the model's names in --label_names_file"
            )
