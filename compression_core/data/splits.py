"""From the data options to the train, dev and test splits of a run."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from compression_core.data.hub import dataset_files
from compression_core.data.text import check_file
from compression_core.errors import InputError
from compression_core.options import Options
from compression_core.task import Split, Splits
from compression_core.terminal import say, warn

DEV_SHARE = 0.1
MAX_DEV_ROWS = 5000


@dataclass(frozen=True)
class DataFiles:
    """The files of a run. At least one of `train` and `dev` is there."""

    train: Path | None = None
    dev: Path | None = None
    test: Path | None = None

    @property
    def paths(self) -> list[Path]:
        """The distinct files, the training file first."""
        return list(dict.fromkeys(path for path in (self.train, self.dev, self.test) if path is not None))

    @property
    def deciding(self) -> list[Path]:
        """The files from which labels and settings may be taken. The test file chooses nothing."""
        return replace(self, test=None).paths


def locate_files(options: Options) -> DataFiles:
    """Return the files that the options name, or those of `--dataset`. Each exists and is not empty."""
    given = {"train": options.train_file, "dev": options.dev_file, "test": options.test_file}
    paths = {role: Path(name).expanduser() for role, name in given.items() if name}
    if options.dataset:
        if paths:
            raise InputError(f"--dataset and --{next(iter(paths))}_file both name the data; give one of them")
        return DataFiles(**dataset_files(options.dataset))
    if not paths.keys() & {"train", "dev"}:
        raise InputError("there is no data to work on; give --train_file (and --dev_file), or --dataset")
    for role, path in paths.items():
        try:
            check_file(path)
        except InputError as error:
            raise InputError(f"--{role}_file {error}") from None
    return DataFiles(**paths)


def read_splits(
    options: Options,
    files: DataFiles,
    read: Callable[[Path], Split],
    read_test: Callable[[Path], Split] | None = None,
) -> Splits:
    """Read the files with `read`, hold out dev rows if there is no dev file, and take the samples.

    If `read` learns from what it reads, give `read_test`, which gets the test file after all the others.
    """
    # The small files first, so that their faults show at once.
    readers = dict.fromkeys(reversed(files.deciding if read_test else files.paths), read)
    if read_test and files.test:
        readers.setdefault(files.test, read_test)
    splits = {}
    for path, reader in readers.items():
        splits[path] = split = reader(path)
        if not len(split):
            raise InputError(f"{path} has no examples; name a file with at least one row of data")

    train = splits[files.train] if files.train else Split("no training file", [], labelled=False)
    if files.dev is None:
        train, dev = _hold_out(train, options.seed)
    else:
        dev = splits[files.dev]
        if files.train and files.train.samefile(files.dev):
            warn(f"{files.dev} is both the training and the dev file, so scores after training will flatter")
    test = splits[files.test] if files.test else None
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
    return train, replace(whole.subset(sorted(held)), source=f"{whole.source} (held out)")
