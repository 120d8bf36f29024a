"""Files and raw texts to rows, with their tags matched to the head's.

A row has a `text`, the `starts` and `ends` of its words and, if the file has them, their `tags`, or None for some.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from compression_core.data.chunks import OUTSIDE, TagSet, looks_like_tag, new_labels, translate_tags
from compression_core.data.dataset_path import as_path, card_class_names
from compression_core.data.json_rows import is_json
from compression_core.data.label_lists import LabelList, lists_beside, read_label_list
from compression_core.data.labels import (
    MAX_LABELS,
    MORE_DATA_REMEDY,
    NEW_HEAD_REMEDY,
    NO_LABEL,
    are_other_classes,
    are_placeholders,
    label_key,
    shown,
)
from compression_core.data.splits import locate_files
from compression_core.data.store import each_row, store_rows
from compression_core.data.text import check_file, read_lines
from compression_core.data.unlabelled import labelled_rows, read_partly_labelled
from compression_core.data.words import text_row, words_of
from compression_core.errors import InputError
from compression_core.task import Row, Split, Splits
from compression_core.terminal import say, warn

from .conll import read_conll
from .evaluator import tag_set
from .records import PADDLE_SEPARATOR, DataFile, Sentences, find_tag_column, paddle_table, read_records

_NAME_THEM = "list the tags, one a line in the order of their ids, in a file given as --label_names_file"


@dataclass
class Corpus:
    """A file's rows with their tags as it writes them, before they are matched to a head."""

    path: Path
    rows: Any = ()
    counts: Counter[str] = field(default_factory=Counter)  # of each tag
    places: dict[str, str] = field(default_factory=dict)  # where each first occurs, unless it means "no tag"
    label_list: LabelList | None = None  # what its tags stand for, if they are numbers
    longest: int = 0  # the most words in a sentence
    by_character: bool = True  # whether every word is one character

    @property
    def is_tagged(self) -> bool:
        return any(self.places)  # benchmarks hide their test tags by leaving them empty

    @property
    def is_numbered(self) -> bool:
        return all(label_key(tag).lstrip("-").isdecimal() for tag in self.places)

    def standard_tags(self, head: TagSet | None, earlier: Iterable[str] = ()) -> dict[str, str]:
        """Return each tag in the spelling of the head or, without one, of the `earlier` files' tags."""
        if "" in self.places:
            raise InputError(f"{self.places['']}: a word has no tag; give it one, such as O")
        names = self._names_of_numbers(head) if self.is_numbered else {tag: tag for tag in self.places}
        standard = translate_tags({name: self.places[tag] for tag, name in names.items()}, head, earlier)
        return {tag: standard[name] for tag, name in names.items()}

    def split(self, head: TagSet | None) -> Split:
        """Return the rows with standard tags, which the head must have."""
        if not self.is_tagged:
            rows = ({name: row[name] for name in row if name != "tags"} for row in each_row(self.rows))
            return Split(str(self.path), store_rows(rows) if self.counts else self.rows, labelled=False)
        if head and are_placeholders(head.labels):
            raise InputError(
                f"the model's {len(head.labels)} labels have no names, so the tags of {self.path} cannot be "
                f"matched to them; {_NAME_THEM}, or {NEW_HEAD_REMEDY}"
            )
        if untagged := sum(count for tag, count in self.counts.items() if tag not in self.places):
            say(f"{self.path}: {untagged:,} words have no tag; they count in no loss and no score.")
        standard = self.standard_tags(head)
        rows = (row | {"tags": [*map(standard.get, row["tags"])]} for row in each_row(self.rows))
        is_standard = all(standard.get(tag) == tag for tag in self.counts)
        return Split(str(self.path), self.rows if is_standard else store_rows(rows))

    def _names_of_numbers(self, head: TagSet | None) -> dict[str, str]:
        if (listed := self.label_list) is None:
            if head is None:
                raise InputError(f"{self.path}: its tags are numbers, which do not show the chunks; {_NAME_THEM}")
            listed = LabelList.numbered("the model", head.labels)
            warn(
                f"{self.path}: its tags are numbers, and were taken for the model's ids "
                f"({shown(head.labels, 5)}). If the data numbers them otherwise, {_NAME_THEM}"
            )
        for tag, place in self.places.items():
            if label_key(tag) not in listed.names:
                known = f"the {len(listed.names)} of {listed.source}"
                raise InputError(f"{place}: the tag {tag} is not among {known}; fix it, or {_NAME_THEM}")
        return {tag: listed.names[label_key(tag)] for tag in self.places}


@dataclass(frozen=True)
class Reader:
    """How to read files: the trained head's tags if there is one, and the options."""

    model: TagSet | None
    text_columns: Sequence[str] = ()
    label_column: str | None = None
    label_list: LabelList | None = None  # --label_names_file
    labels: bool = True  # whether to read tags at all
    word_unit: str = "word"

    def read(self, path: Path) -> Split:
        """Return one row for each sentence of a file."""
        return self.scan(path).split(self.model)

    def scan(self, path: Path) -> Corpus:
        """Store a file's rows, and count its tags."""
        corpus, no_tag = Corpus(path), set(NO_LABEL).difference(self.label_list.names if self.label_list else ())

        def rows() -> Iterator[dict[str, Any]]:
            for row, numbers in _sentences(self._file(path)):
                for tag, number in zip(row.get("tags", ()), numbers, strict=False):
                    if tag not in corpus.counts and label_key(tag) not in no_tag:
                        corpus.places[tag] = f"{path}, row {number}"
                    corpus.counts[tag] += 1
                if len(corpus.places) > MAX_LABELS:
                    raise InputError(f"{path}, row {number}: over {MAX_LABELS:,} different tags; check --label_column")
                corpus.longest = max(corpus.longest, len(row["starts"]))
                corpus.by_character &= not row.get("raw") and max(map(len, words_of(row)), default=0) <= 1
                yield row

        corpus.rows = store_rows(rows())
        if not corpus.is_tagged:
            return corpus
        if corpus.is_numbered and (lists := self.label_lists(path)):
            corpus.label_list = lists[0]
            if not lists[0].given and lists[0].source != str(path):
                say(f"{path}: its tags are numbers, named by {lists[0].source}")
        remedy = "put a blank line between sentences, or give each row a sentence's list of words"
        if corpus.longest == 1 and len(corpus.rows) > 5:
            warn(f"{path}: every sentence is a single word; {remedy}")
        elif corpus.longest > 500 and len(corpus.rows) == 1:
            warn(f"{path} is a single sentence of {corpus.longest:,} words; {remedy}")
        return corpus

    def label_lists(self, path: Path) -> list[LabelList]:
        """Return the lists that may say what a file's numbers stand for, the most trusted first."""
        lists = [self.label_list] if self.label_list else []
        if _is_parquet(path) or (card_class_names(path) and is_json(path)):
            table = self._file(path).table()
            if names := table.class_names.get(find_tag_column(self._file(path), table) or ""):
                lists.append(LabelList.numbered(str(path), names))
        return lists + lists_beside(path)

    def _file(self, path: Path) -> DataFile:
        if len(self.text_columns) > 1:
            raise InputError("--text_columns names several columns, but tagging reads one: that of the words")
        known = {label.lower() for label in (self.model.labels if self.model else ())}
        return DataFile(
            path, next(iter(self.text_columns), None), self.label_column, self.labels, known, self.word_unit
        )


def read_data(options: Any, source: Any) -> tuple[Splits, TagSet, str, bool]:
    """Return a run's splits, its head's tags, how raw text is split into words, and whether the head is new."""
    files = locate_files(options)
    given = read_label_list(options.label_names_file) if options.label_names_file else None
    reader = Reader(None, options.text_columns, options.label_column, given)
    if source.head_kind == "TokenClassification":
        lists = (listed for path in files.deciding for listed in reader.label_lists(path))
        reader = replace(reader, model=TagSet(_named_labels(source.labels, lists), options.tag_scheme, NEW_HEAD_REMEDY))
    corpora = {path: reader.scan(path) for path in reversed(files.paths)}  # small files first, for quick errors
    deciding = [corpora[path] for path in reversed(files.deciding) if corpora[path].is_tagged]
    train = [corpora[path] for path in files.train_files if corpora[path].is_tagged]
    if reader.model and not (options.do_train and _has_other_types(train, reader.model)):
        tags = reader.model
        if options.tag_scheme == "BIOES" and TagSet(tags.labels).scheme != "BIOES":
            raise InputError(
                f"--tag_scheme is BIOES, but {source.name} has no E- or S- labels; leave it out. "
                "It names the model's scheme, and data in any scheme is converted"
            )
    elif train:
        found: set[str] = set()
        for corpus in deciding:
            found.update(corpus.standard_tags(None, found).values())
        tags = TagSet(new_labels(found, options.tag_scheme), options.tag_scheme, MORE_DATA_REMEDY)
        if reader.model:
            theirs, ours = shown(tags.types), shown(reader.model.types)
            say(f"The data's types ({theirs}) are not the model's ({ours}), so its head is replaced.")
    else:
        raise InputError(
            f"{source.name} has no trained tagging head, and {files.train or 'the run'} has no tags to train one on; "
            "give a tagged --train_file, or a fine-tuned model"
        )
    splits = read_partly_labelled(options, files, "tags", lambda path: corpora[path].split(tags))
    word_unit = "character" if {corpus.by_character for corpus in deciding} == {True} else "word"
    return splits, tags, word_unit, tags is not reader.model


def read_split(
    path: str | Path,
    settings: Mapping[str, Any],
    *,
    text_columns: Sequence[str] = (),
    label_column: str | None = None,
    labels: bool = True,
) -> Split:
    """Return a file's sentences, in order, for the model that `settings` describes, less any without a label."""
    reader = Reader(tag_set(settings), text_columns, label_column, labels=labels, word_unit=settings["word_unit"])
    return labelled_rows(reader.read(as_path(path)), "tags")


def row_from_text(parts: Sequence[str], settings: Mapping[str, Any]) -> Row:
    """Return the row of one raw text, with the words of tagged corpora, or of characters if the data had those.

    Punctuation, `'s` and Chinese characters stand alone, and `U.S.` and `Jean-Luc` stay whole. Words that share a
    token share its tag.
    """
    if len(parts) != 1:
        raise InputError(f"a tagger reads one text at a time, not {len(parts)}")
    return text_row(parts[0], settings["word_unit"])


def _named_labels(labels: Sequence[str], lists: Iterable[LabelList]) -> Sequence[str]:
    """Return a model's labels or, where those are only `LABEL_0` and so on, the first list of as many names."""
    if are_placeholders(labels) and (listed := next((one for one in lists if len(one.names) == len(labels)), None)):
        say(f"The model's labels have no names, so they take those of {listed.source}, in order.")
        return list(listed.names.values())
    return labels


def _has_other_types(train: Sequence[Corpus], trained: TagSet) -> bool:
    counts: Counter[str] = Counter()
    for corpus in train:
        if corpus.is_numbered and not corpus.label_list:  # these are the trained head's ids
            continue
        for written, tag in corpus.standard_tags(None).items():
            if tag != OUTSIDE:
                counts[tag[2:].casefold()] += corpus.counts[written]
    return are_other_classes(counts, counts.keys() - {kind.casefold() for kind in trained.types})


def _sentences(file: DataFile) -> Sentences:
    """Return the sentences of a file in any layout."""
    if _is_parquet(file.path) or is_json(file.path):
        return read_records(file, file.table())
    if any(PADDLE_SEPARATOR in line for line in read_lines(file.path)):
        return read_records(file, paddle_table(file.path))
    if sentences := read_conll(file):
        return sentences
    table = file.table()
    if file.reads_tags and not table.has_header and len(table.columns) == 1:
        ends = Counter(looks_like_tag(line.split()[-1]) for line in read_lines(file.path) if line.strip())
        if ends[True] > ends[False]:
            raise InputError(
                f"{file.path}: its lines end in tags, but do not form columns; write a word and its tag on "
                "each line, or a sentence, a tab and its tags"
            )
    return read_records(file, table)


def _is_parquet(path: Path) -> bool:
    check_file(path)
    with path.open("rb") as stream:
        return stream.read(4) == b"PAR1" or path.suffix.lower() == ".parquet"
