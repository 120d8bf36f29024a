"""Reading a run's files for the trained head or, where that cannot serve, for a new one."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from compression_core.data.chunks import OUTSIDE, TagSet, UnknownTagError, new_labels, scheme_of, standard_tags
from compression_core.data.label_lists import read_label_list
from compression_core.data.labels import MORE_DATA_REMEDY, NEW_HEAD_REMEDY, are_other_classes, shown
from compression_core.data.splits import DataFiles, locate_files
from compression_core.data.store import column_values
from compression_core.data.unlabelled import read_partly_labelled
from compression_core.errors import InputError
from compression_core.task import Split, Splits
from compression_core.terminal import say

from .data import Reader

HEAD = "TokenClassification"


@dataclass(frozen=True)
class Tagging:
    """A run's splits, and what the model and the training and dev files decide."""

    splits: Splits
    tags: TagSet
    word_unit: str
    fresh: bool = False  # a trained head is replaced


def read_data(options: Any, source: Any) -> Tagging:
    """Return the splits of a run, with the tags of the head that it will use."""
    files = locate_files(options)
    listed = read_label_list(options.label_names_file) if options.label_names_file else None
    reader = partial(Reader, text_columns=options.text_columns, label_column=options.label_column, listed=listed)
    if source.head_kind != HEAD:
        return _read(options, source, files, reader(None))
    labels = reader(None).named_labels(source.labels, files.deciding)
    trained = TagSet(labels, options.tag_scheme, NEW_HEAD_REMEDY)
    try:
        tagging = _read(options, source, files, reader(trained))
    except UnknownTagError:
        if not (options.do_train and files.train):
            raise
        if not _has_other_types([*map(reader(None, former_labels=labels).read, files.train_files)], trained):
            raise
        tagging = _read(options, source, files, reader(None, former_labels=labels))
        say(
            f"The data's types ({shown(tagging.tags.types)}) are not the model's ({shown(trained.types)}), "
            "so its head is replaced."
        )
        return tagging
    if options.tag_scheme == "BIOES" and scheme_of(standard_tags(labels).values()) != "BIOES":
        raise InputError(
            f"--tag_scheme is BIOES, but {source.name} has no E- or S- labels; leave it out. "
            "It names the model's scheme, and data in any scheme is converted"
        )
    return tagging


def _read(options: Any, source: Any, files: DataFiles, reader: Reader) -> Tagging:
    def tags() -> TagSet:
        if reader.model is None and not reader.tags:
            raise _no_tags(source)
        return reader.model or TagSet(new_labels(reader.tags, options.tag_scheme), options.tag_scheme, MORE_DATA_REMEDY)

    def read_test(path: Path) -> Split:
        return Reader(tags(), reader.text_columns, reader.label_column, reader.listed).read(path)

    splits = read_partly_labelled(options, files, "tags", reader.read, read_test)
    if reader.model is None and not splits.train.labelled:
        raise _no_tags(source)
    unit = "character" if reader.by_character == {True} else "word"
    return Tagging(splits, tags(), unit, fresh=reader.model is None and source.head_kind == HEAD)


def _has_other_types(train: list[Split], trained: TagSet) -> bool:
    sentences = (tags for part in train if part.labelled for tags in column_values(part.rows, "tags"))
    counts = Counter(tag[2:].casefold() for tags in sentences for tag in tags if tag not in (OUTSIDE, None))
    return are_other_classes(counts, counts.keys() - {kind.casefold() for kind in trained.types})


def _no_tags(source: Any) -> InputError:
    return InputError(
        f"{source.name} has no trained tagging head, and there are no tags to train one on; "
        "give a tagged --train_file, or a fine-tuned model"
    )
