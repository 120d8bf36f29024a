"""Matching the labels in a file to a model's: by name or by id, never by order of appearance."""

from __future__ import annotations

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from compression_core.data.abbreviations import match_abbreviations
from compression_core.data.headers import is_placeholder
from compression_core.data.label_lists import LabelList
from compression_core.errors import InputError
from compression_core.options import suggestion
from compression_core.terminal import say, warn

MAX_LABELS = 20_000
NO_LABEL = ("-1", "-100")  # as data sets mark a row or a word that has none
BOOLEANS = {"false": 0, "true": 1, "no": 0, "yes": 1}
# What else to do about an unknown label, where the head is trained and where it is new.
NEW_HEAD_REMEDY = "train a new head with --do_train and a training file in which such labels are common"
MORE_DATA_REMEDY = "add examples of it to the training file"

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_DENIAL = re.compile(r"false|no|neg(ative)?|no[nt]?[-_].+")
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
    if len(listed.labels if listed else spellings) > MAX_LABELS:
        raise InputError(f"{source} has over {MAX_LABELS:,} different labels; check --label_column")
    if listed is not None:
        return listed.labels
    numbers = sorted((key for key in spellings if parse_number(key) is not None), key=float)
    # Among numbers, "n/a" is a gap and not a class. It is left out, so its row is reported as unknown.
    if len(numbers) > 1 and all(map(is_placeholder, spellings.keys() - set(numbers))):
        totals = {key: spellings[key].total() for key in numbers}
    else:
        totals = {spellings[key].most_common(1)[0][0]: spellings[key].total() for key in sorted(spellings)}
    if lone := [label for label, total in totals.items() if total == 1]:
        warn(f"{source} has just one example of {shown(lone)}; each becomes a class, so check for typos")
    return tuple(totals)


def are_other_classes(counts: Mapping[str, int], unknown: Iterable[str]) -> bool:
    """Tell whether the `unknown` ones among the counted labels are classes of their own, and not slips."""
    new = [counts[label] for label in unknown if not is_placeholder(label) and label_key(label) != "-1"]
    total = sum(counts.values())
    return bool(new) and (2 * sum(new) > total or max(new) >= max(5, 0.1 * total / len(counts)))


def shown(labels: Sequence[str], most: int = 12) -> str:
    """Return labels for a message."""
    return ", ".join(labels[:most]) + (f" and {len(labels) - most} more" if len(labels) > most else "")


class LabelMatcher:
    """Turns a file's labels into a model's ids.

    A name matches the model's in any letter case. A number is first looked up in the file's label list.
    Without one it is an id, unless the model's own labels are numbers: then it is a name like any other.
    Of two labels, false is the one whose name says no, or else label 0; and `not spam` is the one that is not `spam`.

    For the messages, `takes_lists` says that the task has --label_names_file, and `remedy` is one more way out.
    """

    def __init__(
        self, labels: Sequence[str], listed: LabelList | None = None, *, takes_lists: bool = False, remedy: str = ""
    ) -> None:
        self._takes_lists, self._remedy = takes_lists, remedy
        self._abbreviations: dict[str, str] = {}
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
        self._implied = {key: number for key, number in self._yes_and_no().items() if key not in self._ids}
        self._ids |= self._implied

    def _yes_and_no(self) -> dict[str, int]:
        keys = list(map(label_key, self.labels))
        if len(keys) != 2:
            return {}
        denials = [number for number, key in enumerate(keys) if _DENIAL.fullmatch(key)]
        false = denials[0] if len(denials) == 1 else self._ids.get("false", self._ids.get("0", 0))
        others = {f"not_{key}": 1 - number for number, key in enumerate(keys)}
        return others | {word: abs(truth - false) for word, truth in BOOLEANS.items()}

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
        if not any(code in self._ids for code, _ in entries):
            matches = match_abbreviations([name for _, name in entries], self._ids)
            self._abbreviations = {name: full for name, full in matches.items() if name != full}
            self._ids |= {name: self._ids[full] for name, full in self._abbreviations.items()}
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
        otherwise = f", or {self._remedy}" if self._remedy else ""
        if self._takes_lists and are_placeholders(self.labels) and not is_number and len(listed) != count:
            return (
                f"the label {text[:60]!r} is a name, but the model only has {shown(self.labels, 3)}; "
                f"list its {count} names, one a line in the order of their ids, {_LIST_REMEDY}{otherwise}"
            )
        if self.listed and label_key(text) in listed:
            hint = f" ({listed[label_key(text)]} in {self.listed.source})"
        else:
            hint = "" if is_number else suggestion(text, self.labels)
        ids = f" (or 0 to {count - 1})" if self._ids.get("0") == 0 and "0" not in self.labels else ""
        if self._takes_lists:
            otherwise = f", or list the data's labels in the model's order in --label_names_file{otherwise}"
        known = f"the model's labels are {shown(self.labels)}{ids}"
        return f"unknown label {text[:60]!r}{hint}; {known}. Fix the row{otherwise}"

    def only_order_links(self, texts: Collection[str]) -> bool:
        """Tell whether a file with these labels, and its label list, share no name with the model."""
        if self.listed is None or are_placeholders(self.labels) or self._abbreviations:
            return False
        ours = {label_key(label) for label in self.labels}
        theirs = {label_key(text) for entry in self.listed.names.items() for text in entry}
        are_ids = list(self.listed.labels) == [str(number) for number in range(len(self.labels))]
        return not ours & theirs and not are_ids and not any(label_key(text) in ours for text in texts)

    def check_list(self, texts: Collection[str], source: str) -> None:
        """Show how a list without the model's names was matched, and stop if that would be a guess."""
        if names := [*self._abbreviations, *sorted(self._implied.keys() & set(map(label_key, texts)))]:
            pairs = [f"{name} as {self.labels[self._ids[name]]}" for name in names]
            say(f"{source}: reading the label {shown(pairs)}")
        if self.listed is None or not self.only_order_links(texts):
            return
        clash = f"{self.listed.source} calls the labels {shown(self.listed.labels)}, and the model {shown(self.labels)}"
        if not self.listed.given:
            raise InputError(
                f"{source}: {clash}, so they cannot be matched. In --label_names_file, give a line to each label: "
                "as the data writes it, a tab, and the model's name for it"
                + (f". Or {self._remedy}" if self._remedy else "")
            )
        warn(f"{source}: {clash}; they were matched in that order. If that is wrong, list the model's names")

    def check_ids(self, counts: Mapping[str, int], source: str) -> None:
        """Warn when bare ids form a run that is shorter than the model's, as 0 and 1 for three classes."""
        keys = set(map(label_key, counts))
        runs = [{str(number + first) for number in range(len(keys))} for first in (0, 1)]
        enough = sum(counts.values()) >= 3 * len(self.labels)  # a few rows may miss a class by chance
        if self.listed is None and keys in runs and enough and 1 < len(keys) < len(self.labels):
            ids = {key: number for key in sorted(keys, key=int) if (number := self.find(key)) is not None}
            if len(ids) == len(keys) and not keys & set(self.labels):
                pairs = [f"{key} as {self.labels[number]}" for key, number in ids.items()]
                warn(
                    f"{source}: the data has {len(keys)} classes, but the model {len(self.labels)}; reading "
                    f"{shown(pairs)}. If the data numbers them otherwise, name its labels in --label_names_file"
                )
