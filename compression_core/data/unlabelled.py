"""Files in which only some rows have a label."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from compression_core.data.splits import DataFiles, read_splits
from compression_core.data.store import column_values, each_row, store_rows
from compression_core.options import Options
from compression_core.task import Split, Splits
from compression_core.terminal import say


def labelled_rows(split: Split, field: str) -> Split:
    """Return the rows that can be scored, and say how many others there are. `field` holds a label, or tags."""
    return _parted(split, field)[0]


def read_partly_labelled(
    options: Options,
    files: DataFiles,
    field: str,
    read: Callable[[Path], Split],
    read_test: Callable[[Path], Split] | None = None,
) -> Splits:
    """As `read_splits`, but only the training split has the rows whose `field` is None, or None for every word."""
    unlabelled: dict[Path, Split] = {}

    def labelled(reader: Callable[[Path], Split], path: Path) -> Split:
        kept, unlabelled[path] = _parted(reader(path), field)
        return kept

    whole = replace(options, max_train_samples=None)
    splits = read_splits(whole, files, partial(labelled, read), read_test and partial(labelled, read_test))
    train = splits.train
    if texts := [unlabelled[path] for path in files.train_files if len(unlabelled[path])]:
        train = replace(train, rows=store_rows(chain.from_iterable(each_row(part.rows) for part in (train, *texts))))
    return replace(splits, train=train.sample(options.max_train_samples, options.seed))


def _parted(split: Split, field: str) -> tuple[Split, Split]:
    """Return the rows with a label, and those without. A file with no labels at all stays whole."""
    labels = column_values(split.rows, field) if split.labelled else ()
    missing = [index for index, label in enumerate(labels) if _is_missing(label)]
    if not missing:
        return split, replace(split, rows=[])
    say(f"{split.source}: {len(missing):,} of {len(split):,} rows have no label; they count in no loss and no score.")
    return split.subset(sorted(set(range(len(split))).difference(missing))), split.subset(missing)


def _is_missing(label: Any) -> bool:
    return label is None or (isinstance(label, list) and set(label) == {None})
