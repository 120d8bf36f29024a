"""From the data options to the train, dev and test splits of a run."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from compression_core.data.dataset_path import as_path
from compression_core.data.files import find_files, join_splits
from compression_core.data.folders import dataset_files
from compression_core.data.text import check_file
from compression_core.errors import InputError
from compression_core.options import Options
from compression_core.task import Split, Splits
from compression_core.terminal import say

HELD_OUT = "(held out)"  # ends the name of a dev split that was taken from the training file
DEV_SHARE = 0.1
MAX_DEV_ROWS = 5000


@dataclass(frozen=True)
class DataFiles:
    """The files of each of a run's splits, unpacked. There are training files, dev files or both."""

    train_files: Sequence[Path] = ()
    dev_files: Sequence[Path] = ()
    test_files: Sequence[Path] = ()

    @property
    def train(self) -> Path | None:
        """The first training file."""
        return next(iter(self.train_files), None)

    @property
    def paths(self) -> list[Path]:
        """The distinct files, the training files first."""
        return list(dict.fromkeys([*self.train_files, *self.dev_files, *self.test_files]))

    @property
    def deciding(self) -> list[Path]:
        """The files from which labels and settings may be taken. The test files choose nothing."""
        return replace(self, test_files=()).paths


def locate_files(options: Options, file_of: Callable[[Path], Path] = as_path) -> DataFiles:
    """Return the files that the options name, or those of `--dataset`. Each exists and is not empty.

    `file_of` gives the file to read for a path, in a task whose splits may be folders.
    """
    given = options.data_names
    if options.dataset:
        if given:
            raise InputError(f"--dataset and --{next(iter(given))} both name the data; give one of them")
        return DataFiles(**{f"{role}_files": paths for role, paths in dataset_files(options.dataset).items()})
    if not given.keys() & {"train_file", "dev_file"}:
        raise InputError("there is no data to work on; give --train_file (and --dev_file), or --dataset")
    files = {}
    for option, names in given.items():
        try:
            files[f"{option}s"] = find_files(names, file_of)
            for path in files[f"{option}s"]:
                check_file(path)
        except InputError as error:
            raise InputError(f"--{option} {error}") from None
    return DataFiles(**files)


def read_splits(
    options: Options,
    files: DataFiles,
    read: Callable[[Path], Split],
    read_test: Callable[[Path], Split] | None = None,
) -> Splits:
    """Read each file with `read`, join those of a split, hold out dev rows if need be, and take the samples.

    If `read` learns from what it reads, give `read_test`, which gets the test files after all the others.
    """
    # The small files first, so that their faults show at once.
    readers = dict.fromkeys(reversed(files.deciding if read_test else files.paths), read)
    for path in files.test_files:
        readers.setdefault(path, read_test or read)
    splits = {}
    for path, reader in readers.items():
        splits[path] = split = reader(path)
        if not len(split):
            raise InputError(f"{path} has no examples; name a file with at least one row of data")

    def joined(paths: Sequence[Path]) -> Split:
        return join_splits([splits[path] for path in paths])

    train = joined(files.train_files) if files.train else Split("no training file", [], labelled=False)
    train, dev = (train, joined(files.dev_files)) if files.dev_files else _hold_out(train, options.seed)
    test = joined(files.test_files) if files.test_files else None
    if options.dataset and test is not None and not test.labelled:
        test = None  # benchmarks hide their test labels
    return Splits(
        train.sample(options.max_train_samples, options.seed),
        dev.sample(options.max_eval_samples, options.seed),
        None if test is None else test.sample(options.max_eval_samples, options.seed),
    )


def _hold_out(whole: Split, seed: int) -> tuple[Split, Split]:
    if len(whole) < 2:
        raise InputError(f"{whole.source} has one example, too few to split; add more, or give --dev_file")
    size = max(1, min(round(DEV_SHARE * len(whole)), MAX_DEV_ROWS))
    held = set(random.Random(seed).sample(range(len(whole)), size))
    say(f"There is no dev file, so {size:,} of the {len(whole):,} training examples are held out for scoring.")
    train = whole.subset([index for index in range(len(whole)) if index not in held])
    return train, replace(whole.subset(sorted(held)), source=f"{whole.source} {HELD_OUT}")
