"""Tagged or plain sentences from any supported file, with their tags matched to the model's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from compression_core.data.chunks import TagSet, UnknownTagError, looks_like_tag, translate_tags
from compression_core.data.dataset_path import as_path, card_class_names
from compression_core.data.json_rows import is_json
from compression_core.data.label_lists import LabelList, lists_beside
from compression_core.data.labels import MAX_LABELS, NEW_HEAD_REMEDY, NO_LABEL, are_placeholders, label_key, shown
from compression_core.data.store import column_values, each_row, store_rows
from compression_core.data.text import check_file, read_lines
from compression_core.data.unlabelled import labelled_rows
from compression_core.data.words import text_row
from compression_core.errors import InputError
from compression_core.task import IGNORED, Row, Split
from compression_core.terminal import say, warn

from .conll import read_conll
from .conllu import read_conllu
from .evaluator import tag_set
from .records import PADDLE_SEPARATOR, find_tag_column, open_table, paddle_table, read_records
from .sentence import Request, Sentence

_NAME_THEM = "list the tags, one a line in the order of their ids, in a file given as --label_names_file"


@dataclass
class Reader:
    """Reads the files of one run, and remembers what a new head and `predict` need to know of them."""

    model: TagSet | None  # None where the head is yet to be trained
    text_columns: Sequence[str] = ()
    label_column: str | None = None
    listed: LabelList | None = None  # the user's own list of what numbers stand for
    labels: bool = True
    unit: str = "word"
    former_labels: Sequence[str] = ()  # of a head that is being replaced; they still show the column of tags
    tags: set[str] = field(default_factory=set)  # every standard tag that was read
    by_character: set[bool] = field(default_factory=set)  # of each labelled file

    def read(self, path: Path) -> Split:
        """Return one row for each sentence of a file."""
        seen = _Seen(path, {*NO_LABEL}.difference(self.listed.names if self.listed else ()))
        rows = store_rows(map(seen.note, self._sentences(self._request(path))))
        if seen.places.keys() <= {""}:  # benchmarks hide their test labels so
            bare = ({name: value for name, value in row.items() if name != "tags"} for row in each_row(rows))
            return Split(str(path), store_rows(bare) if seen.places or seen.untagged else rows, labelled=False)
        seen.check_lengths(len(rows))
        names = self._names(path, seen.places)
        standard = translate_tags({names[tag]: place for tag, place in seen.places.items()}, self.model, self.tags)
        self.tags.update(standard.values())
        self.by_character.add(seen.by_character)
        renamed = {tag: standard[name] for tag, name in names.items()}
        if any(tag != name for tag, name in renamed.items()):
            rows = store_rows(row | {"tags": [*map(renamed.get, row["tags"])]} for row in each_row(rows))
        if seen.untagged:
            say(f"{path}: {seen.untagged:,} words have no tag; they count in no loss and no score.")
        return Split(str(path), rows)

    def named_labels(self, labels: Sequence[str], paths: Sequence[Path]) -> Sequence[str]:
        """Return a model's labels or, where those are only `LABEL_0` and so on, a list of as many names."""
        if are_placeholders(labels):
            for listed in (listed for path in paths for listed in self._label_lists(path)):
                if len(listed.names) == len(labels):
                    say(f"The model's labels have no names, so they take those of {listed.source}, in order.")
                    return list(listed.names.values())
        return labels

    def _label_lists(self, path: Path) -> list[LabelList]:
        """Return the lists that may say what a file's numbers stand for, the most trusted first."""
        lists = [self.listed] if self.listed else []
        if _is_parquet(path) or (card_class_names(path) and is_json(path)):
            table = open_table(request := self._request(path))
            if names := table.class_names.get(find_tag_column(request, table) or ""):
                lists.append(LabelList.numbered(str(path), names))
        return lists + lists_beside(path)

    def _request(self, path: Path) -> Request:
        if len(self.text_columns) > 1:
            raise InputError("--text_columns names several columns, but tagging reads one: that of the words")
        known = frozenset(label.lower() for label in (self.model.labels if self.model else self.former_labels))
        return Request(path, next(iter(self.text_columns), None), self.label_column, self.labels, known, self.unit)

    def _sentences(self, request: Request) -> Iterator[Sentence]:
        path = request.path
        if _is_parquet(path) or is_json(path):
            return read_records(request, open_table(request))
        if any(PADDLE_SEPARATOR in line for line in read_lines(path)):
            return read_records(request, paddle_table(request))
        if (sentences := read_conllu(request) or read_conll(request)) is not None:
            return sentences
        table = open_table(request)
        is_plain = not table.has_header and len(table.columns) == 1
        if is_plain and self.labels:
            ends = Counter(looks_like_tag(line.split()[-1]) for line in read_lines(path) if line.strip())
            if ends[True] > ends[False]:
                raise InputError(
                    f"{path}: its lines end in tags, but do not form columns; write a word and its tag on "
                    "each line, or a sentence, a tab and its tags"
                )
        return read_records(request, table)

    def _names(self, path: Path, places: Mapping[str, str]) -> dict[str, str]:
        """Return the name of each tag of a file, which may give numbers in their place."""
        if "" in places:
            raise InputError(f"{places['']}: a word has no tag; give it one, such as O")
        if self.model and are_placeholders(self.model.labels):
            raise UnknownTagError(
                f"the model's {len(self.model.labels)} labels have no names, so the tags of {path} cannot be "
                f"matched to them; {_NAME_THEM}, or {NEW_HEAD_REMEDY}"
            )
        if not all(label_key(tag).lstrip("-").isdecimal() for tag in places):
            return {tag: tag for tag in places}
        if lists := self._label_lists(path):
            listed = lists[0]
            if listed is not self.listed and listed.source != str(path):
                say(f"{path}: its tags are numbers, named by {listed.source}")
        elif self.model:
            listed = LabelList.numbered("the model", self.model.labels)
            warn(
                f"{path}: its tags are numbers, and were taken for the model's ids "
                f"({shown(self.model.labels, 5)}). If the data numbers them otherwise, {_NAME_THEM}"
            )
        else:
            raise InputError(f"{path}: its tags are numbers, which do not show the chunks; {_NAME_THEM}")
        for tag, place in places.items():
            if label_key(tag) not in listed.names:
                raise InputError(
                    f"{place}: the tag {tag} is not among the {len(listed.names)} of {listed.source}; "
                    f"fix it, or {_NAME_THEM}"
                )
        return {tag: listed.names[label_key(tag)] for tag in places}


def read_split(
    path: str | Path,
    settings: Mapping[str, Any],
    *,
    text_columns: Sequence[str] = (),
    label_column: str | None = None,
    labels: bool = True,
) -> Split:
    """Return a file's sentences, in order, for the model that `settings` describes, less any without a label."""
    reader = Reader(tag_set(settings), text_columns, label_column, labels=labels, unit=settings["word_unit"])
    return labelled_rows(reader.read(as_path(path)), "tags")


def row_from_text(parts: Sequence[str], settings: Mapping[str, Any]) -> Row:
    """Return the row of one raw text."""
    if len(parts) != 1:
        raise InputError(f"a tagger reads one text at a time, not {len(parts)}")
    return text_row(parts[0], settings["word_unit"])


def label_counts(split: Split, tags: TagSet) -> dict[str, int]:
    """Return how many words have each of the model's labels."""
    sentences = column_values(split.rows, "tags") if split.labelled else ()
    counts = Counter(index for sentence in sentences for index in tags.label_ids(sentence))
    return {tags.labels[index]: counts[index] for index in sorted(counts) if index != IGNORED}


@dataclass
class _Seen:
    """What a file's sentences show as they stream past."""

    path: Path
    no_label: set[str]  # the tags that say so
    places: dict[str, str] = field(default_factory=dict)  # where each tag first occurs
    untagged: int = 0  # words
    longest: int = 0
    by_character: bool = True

    def note(self, sentence: Sentence) -> dict[str, Any]:
        """Return the sentence's row, with its tags as the file has them, and None for "no label"."""
        tags = [None if tag[:1] == "-" and label_key(tag) in self.no_label else tag for tag in sentence.tags or ()]
        self.untagged += tags.count(None)
        for tag, number in zip(tags, sentence.numbers, strict=True):
            if tag is not None and tag not in self.places:
                self.places[tag] = f"{self.path}, row {number}"
                if len(self.places) > MAX_LABELS:
                    raise InputError(f"{self.places[tag]}: over {MAX_LABELS:,} different tags; check --label_column")
        self.longest = max(self.longest, len(sentence.row["starts"]))
        self.by_character = self.by_character and _is_by_character(sentence)
        return sentence.row if sentence.tags is None else sentence.row | {"tags": tags}

    def check_lengths(self, count: int) -> None:
        """Warn of the two signs that the breaks between a file's `count` sentences were lost."""
        remedy = "put a blank line between sentences, or give each row a sentence's list of words"
        if self.longest == 1 and count > 5:
            warn(f"{self.path}: every sentence is a single word; {remedy}")
        elif self.longest > 500 and count == 1:
            warn(f"{self.path} is a single sentence of {self.longest:,} words; {remedy}")


def _is_parquet(path: Path) -> bool:
    check_file(path)
    with path.open("rb") as stream:
        return stream.read(4) == b"PAR1" or path.suffix.lower() == ".parquet"


def _is_by_character(sentence: Sentence) -> bool:
    spans = zip(sentence.row["starts"], sentence.row["ends"], strict=True)
    return not sentence.row.get("raw") and all(end - start <= 1 for start, end in spans)
