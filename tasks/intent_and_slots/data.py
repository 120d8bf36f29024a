"""Utterances from a folder of three parallel files, as SNIPS and ATIS come, or from plain text.

A row has a `text`, the `starts` and `ends` of its words and, if labelled, an `intent` and `tags`, any of them None.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from compression_core.data import chunks
from compression_core.data.dataset_path import as_path
from compression_core.data.labels import MAX_LABELS, NO_LABEL, LabelMatcher, new_labels
from compression_core.data.store import column_values, store_rows
from compression_core.data.tables import read_table
from compression_core.data.text import read_lines
from compression_core.data.unlabelled import labelled_rows
from compression_core.data.words import text_row
from compression_core.errors import InputError
from compression_core.task import Row, Split
from compression_core.terminal import say

WORDS, SLOTS, INTENTS = "seq.in", "seq.out", "label"


def read_split(
    path: str | Path,
    settings: Mapping[str, Any],
    *,
    text_columns: Sequence[str] = (),
    label_column: str | None = None,
    labels: bool = True,
) -> Split:
    """Return a split's utterances, in order, for the model that `settings` describes, less any without a label."""
    if text_columns or label_column:
        raise InputError("this task's files have no columns; leave out --text_columns and --label_column")
    return labelled_rows(read_file(words_file(path), settings, labels=labels), "intent")


def row_from_text(parts: Sequence[str], settings: Mapping[str, Any]) -> Row:
    """Return the row of one raw utterance."""
    if len(parts) != 1:
        raise InputError(f"this model reads one utterance at a time, not {len(parts)} texts")
    return text_row(parts[0])


def words_file(name: str | Path) -> Path:
    """Return the file to read, given a split's folder, one of its three files, or a file of plain text."""
    path = as_path(name)
    if path.is_dir():
        return path / WORDS
    return path.with_name(WORDS) if path.name in (SLOTS, INTENTS) else path


def is_labelled(path: Path) -> bool:
    """Tell whether a file is a `seq.in` with an intent for some utterance."""
    has_files = path.name == WORDS and (path.with_name(SLOTS).exists() or path.with_name(INTENTS).exists())
    return has_files and any(row["intent"] not in NO_LABEL for _, row in _parallel_rows(path))


def read_file(path: Path, settings: Mapping[str, Any], remedy: str = "", labels: bool = True) -> Split:
    """Return a row for each utterance, with the head's labels. `remedy` is for a label that the head lacks."""
    if not (labels and is_labelled(path)):
        return Split(str(path), store_rows(_unlabelled_rows(path)), labelled=False)
    tags = chunks.translate_tags(_tag_places(path), chunks.TagSet(settings["slot_labels"], remedy=remedy), ())
    intents = LabelMatcher(settings["intent_labels"], remedy=remedy)

    def rows() -> Iterator[dict[str, Any]]:
        untagged = 0
        for number, row in _parallel_rows(path):
            intent = None
            if row["intent"] in intents.labels or row["intent"] not in NO_LABEL:
                intent = intents.labels[intents.id_of(row["intent"], f"{path.with_name(INTENTS)}, row {number}")]
            untagged += sum(tag in NO_LABEL for tag in row["tags"])
            yield row | {"intent": intent, "tags": [*map(tags.get, row["tags"])]}
        if untagged:
            say(f"{path.with_name(SLOTS)}: {untagged:,} words have no tag; they count in no loss and no score.")

    return Split(str(path), store_rows(rows()))


def new_head_labels(paths: Sequence[Path]) -> dict[str, Any]:
    """Return the intents and the slot tags of labelled files, in an order that does not depend on their rows'."""
    intents = Counter(
        row["intent"] for path in paths for _, row in _parallel_rows(path) if row["intent"] not in NO_LABEL
    )
    tags: set[str] = set()
    for path in paths:
        tags.update(chunks.translate_tags(_tag_places(path), None, tags).values())
    return {"intent_labels": [*new_labels(intents, None, str(paths[0]))], "slot_labels": [*chunks.new_labels(tags)]}


def label_counts(split: Split) -> dict[str, int]:
    """Return how many utterances have each intent."""
    intents = filter(None, column_values(split.rows, "intent")) if split.labelled else ()
    return dict(sorted(Counter(intents).items()))


def _parallel_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each line's number and its row, with the labels as they are written."""
    files = [path.with_name(name) for name in (WORDS, SLOTS, INTENTS)]
    for number, lines in enumerate(zip_longest(*map(read_lines, files), fillvalue=""), 1):
        blank = [file for file, line in zip(files, lines, strict=True) if not line.strip()]
        if len(blank) == len(files):
            continue
        if blank:
            raise InputError(f"{blank[0]}, row {number}: missing or empty; the three files must match line for line")
        row = text_row(lines[0], "space") | {"tags": lines[1].split(), "intent": lines[2].strip()}
        if (tags := len(row["tags"])) != (words := len(row["starts"])):
            raise InputError(f"{files[1]}, row {number}: {tags} tags for the {words} words in {WORDS}; give each one")
        yield number, row


def _tag_places(path: Path) -> dict[str, str]:
    """Return where each tag first occurs."""
    places: dict[str, str] = {}
    for number, row in _parallel_rows(path):
        where = f"{path.with_name(SLOTS)}, row {number}"
        places |= {tag: where for tag in row["tags"] if tag not in places and tag not in NO_LABEL}
        if len(places) > MAX_LABELS:
            raise InputError(f"{where}: over {MAX_LABELS:,} different tags; check that it holds tags")
    return places


def _unlabelled_rows(path: Path) -> Iterator[dict[str, Any]]:
    if path.name == WORDS:
        return (text_row(line, "space") for line in read_lines(path) if line.strip())
    table = read_table(path)
    if len(table.columns) > 1:
        raise InputError(
            f"{path} has {len(table.columns)} columns; give a folder with {WORDS}, {SLOTS} and {INTENTS}, "
            "or plain text with one utterance a line"
        )
    return (text_row(str(record[table.columns[0]] or "")) for _, record in table)
