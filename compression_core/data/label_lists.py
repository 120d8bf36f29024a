"""Lists that say what the labels in a file stand for, such as a `labels.txt` beside it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from compression_core.data.dataset_path import DatasetPath, as_path
from compression_core.data.json_rows import json_rows
from compression_core.data.text import read_lines
from compression_core.errors import InputError

LIST_STEMS = ("labels", "label_names", "label_list", "classes", "categories", "label", "class")


@dataclass(frozen=True)
class LabelList:
    """Each label as a file writes it, in order, with the name that it stands for."""

    source: str  # for messages
    names: Mapping[str, str]
    given: bool = False  # named by the user, who so vouches for its order

    @classmethod
    def numbered(cls, source: str, names: Iterable[str]) -> LabelList:
        """Return the list in which the first name is label 0."""
        return cls(source, {str(number): name for number, name in enumerate(names)})

    @property
    def labels(self) -> tuple[str, ...]:
        """What to call a new head's labels: the names of ids, and otherwise the file's own codes."""
        are_ids = list(self.names) == [str(number) for number in range(len(self.names))]
        return tuple(self.names.values() if are_ids else self.names)


def lists_beside(path: Path) -> list[LabelList]:
    """Return the label lists in a data file's folder. A file that only has such a name is passed over."""
    found = []
    names = [f"{stem}{suffix}" for stem in LIST_STEMS for suffix in (".txt", ".json")]
    candidates = [path.with_name(name) for name in names]  # in its archive, if it was unpacked
    if isinstance(path, DatasetPath) and path.folder:
        candidates += [path.folder / name for name in names]
    for candidate in dict.fromkeys(candidates):
        if candidate.is_file() and not candidate.samefile(path):
            try:
                found.append(replace(read_label_list(candidate), given=False))
            except InputError:
                continue
    return found


def read_label_list(path: str | Path) -> LabelList:
    """Read names one a line or in a JSON array, or pairs of a code and a name in JSON or with tabs."""
    path = as_path(path)
    if path.suffix.lower() in (".json", ".jsonl"):
        entries = _json_entries([record for _, record in json_rows(path)()])
    else:
        entries = [line.split("\t") for line in read_lines(path) if line.strip()]
    entries = [[str(part).strip() for part in entry] for entry in entries]
    if not entries or {len(entry) for entry in entries} not in ({1}, {2}):
        raise InputError(f"{path} is not a list of labels; write one name a line, starting with label 0")
    ids = [str(number) for number in range(len(entries))]
    firsts, lasts = [entry[0] for entry in entries], [entry[-1] for entry in entries]
    if len(entries[0]) == 1:
        # A list such as 1 to 5 holds the labels as the data writes them; it does not say that 0 means 1.
        as_written = all(name.isdecimal() for name in firsts) or not set(ids).isdisjoint(firsts)
        entries = [list(pair) for pair in zip(firsts if as_written else ids, firsts, strict=True)]
    elif set(firsts) == set(ids):
        entries.sort(key=lambda entry: int(entry[0]))
    elif set(lasts) == set(ids):  # label2id
        entries = sorted((entry[::-1] for entry in entries), key=lambda entry: int(entry[0]))
    names = {entry[0]: entry[1] for entry in entries}
    if len(set(names.values())) < len(entries):
        raise InputError(f"{path} lists a label twice; give each label one line")
    return LabelList(str(path), names, given=True)


def _json_entries(records: list[dict[str, Any]]) -> list[list[Any]]:
    if len(records) == 1:
        mapping = records[0].get("id2label", records[0])
        return [list(pair) for pair in mapping.items()] if isinstance(mapping, dict) else []
    return [[record[key] for key in sorted(records[0]) if key in record] for record in records]
