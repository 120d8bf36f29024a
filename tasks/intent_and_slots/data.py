"""Utterances from a folder of three parallel files, as SNIPS and ATIS come, or from plain text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import starmap, zip_longest
from pathlib import Path
from typing import Any

from compression_core.data.chunks import TagSet, translate_tags
from compression_core.data.dataset_path import as_path
from compression_core.data.labels import MAX_LABELS, NO_LABEL, LabelMatcher
from compression_core.data.store import column_values, store_rows
from compression_core.data.tables import read_table
from compression_core.data.text import read_lines
from compression_core.data.unlabelled import labelled_rows
from compression_core.data.words import text_row
from compression_core.errors import InputError
from compression_core.task import Row, Split
from compression_core.terminal import say

WORDS, SLOTS, INTENTS = "seq.in", "seq.out", "label"


@dataclass
class Reader:
    """Reads the files of one run. Without a trained head's labels, it gathers those for a new one."""

    intents: Sequence[str] = ()
    slots: TagSet | None = None
    remedy: str = ""  # for an intent that the head lacks
    intent_counts: Counter[str] = field(default_factory=Counter)
    tags: set[str] = field(default_factory=set)

    def read(self, path: Path, labels: bool = True) -> Split:
        """Return one row for each utterance of a `seq.in`, or of any other file as unlabelled text."""
        if path.name != WORDS:
            return _plain_text(path)
        no_intent = set(NO_LABEL).difference(self.intents)
        labels = labels and (path.with_name(SLOTS).exists() or path.with_name(INTENTS).exists())
        if not labels or all(row["intent"] in no_intent for _, row in _parallel_rows(path)):
            texts = (text_row(line, "space") for line in read_lines(path) if line.strip())
            return Split(str(path), store_rows(texts), labelled=False)
        places: dict[str, str] = {}
        untagged = 0
        for number, row in _parallel_rows(path):
            untagged += row["tags"].count(None)
            for tag in filter(None, row["tags"]):
                places.setdefault(tag, f"{path.with_name(SLOTS)}, row {number}")
                if len(places) > MAX_LABELS:
                    raise InputError(f"{places[tag]}: over {MAX_LABELS:,} different tags; check that it holds tags")
        if untagged:
            say(f"{path.with_name(SLOTS)}: {untagged:,} words have no tag; they count in no loss and no score.")
        standard = translate_tags(places, self.slots, self.tags)
        matcher = LabelMatcher(self.intents, remedy=self.remedy)

        def matched(number: int, row: dict[str, Any]) -> dict[str, Any]:
            row["tags"] = [*map(standard.get, row["tags"])]
            if row["intent"] in no_intent:
                return row | {"intent": None}
            if self.intents:
                row["intent"] = self.intents[matcher.id_of(row["intent"], f"{path.with_name(INTENTS)}, row {number}")]
            self.intent_counts[row["intent"]] += 1
            return row

        self.tags.update(standard.values())
        return Split(str(path), store_rows(starmap(matched, _parallel_rows(path))))


def words_file(name: str | Path) -> Path:
    """Return the file to read, given a split's folder, one of its three files, or a file of plain text."""
    path = as_path(name)
    if path.is_dir():
        return path / WORDS
    return path.with_name(WORDS) if path.name in (SLOTS, INTENTS) else path


def reject_columns(text_columns: Sequence[str], label_column: str | None) -> None:
    if text_columns or label_column:
        raise InputError("this task's files have no columns; leave out --text_columns and --label_column")


def read_split(
    path: str | Path,
    settings: Mapping[str, Any],
    *,
    text_columns: Sequence[str] = (),
    label_column: str | None = None,
    labels: bool = True,
) -> Split:
    """Return a split's utterances, in order, for the model that `settings` describes, less any without a label."""
    reject_columns(text_columns, label_column)
    reader = Reader(settings["intent_labels"], TagSet(settings["slot_labels"]))
    return labelled_rows(reader.read(words_file(path), labels), "intent")


def row_from_text(parts: Sequence[str], settings: Mapping[str, Any]) -> Row:
    """Return the row of one raw utterance."""
    if len(parts) != 1:
        raise InputError(f"this model reads one utterance at a time, not {len(parts)} texts")
    return text_row(parts[0])


def label_counts(split: Split) -> dict[str, int]:
    """Return how many utterances have each intent."""
    intents = filter(None, column_values(split.rows, "intent")) if split.labelled else ()
    return dict(sorted(Counter(intents).items()))


def _parallel_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the labelled rows with their line numbers."""
    files = [path.with_name(name) for name in (WORDS, SLOTS, INTENTS)]
    for number, lines in enumerate(zip_longest(*map(read_lines, files), fillvalue=""), 1):
        blank = [file for file, line in zip(files, lines, strict=True) if not line.strip()]
        if len(blank) == len(files):
            continue
        if blank:
            raise InputError(
                f"{blank[0]}, row {number}: missing or empty; {WORDS}, {SLOTS} and {INTENTS} must match line for line"
            )
        tags = [None if tag in NO_LABEL else tag for tag in lines[1].split()]
        row = text_row(lines[0], "space") | {"tags": tags, "intent": lines[2].strip()}
        if len(row["tags"]) != len(row["starts"]):
            raise InputError(
                f"{files[1]}, row {number}: {len(row['tags'])} tags for the {len(row['starts'])} words in "
                f"{WORDS}; give each word one tag"
            )
        yield number, row


def _plain_text(path: Path) -> Split:
    table = read_table(path)
    if len(table.columns) > 1:
        raise InputError(
            f"{path} has {len(table.columns)} columns; give a folder with {WORDS}, {SLOTS} and {INTENTS}, "
            "or plain text with one utterance a line"
        )
    rows = (text_row(str(record[table.columns[0]] or "")) for _, record in table)
    return Split(str(path), store_rows(rows), labelled=False)
