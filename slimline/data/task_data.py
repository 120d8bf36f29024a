"""A task under one set of options, and the seeded streams of its training data that methods draw on."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from compression_core.batches import Batch, Signature, length
from compression_core.errors import InputError
from compression_core.options import Options, suggestion
from compression_core.task import IGNORED, Feature, Output, Split, Task
from slimline.data.joining import can_join, joined, runs_of
from slimline.machine import process_count

JOINED_SHARE = 1 / 3  # of the tokens that a tagger is fitted to
NEIGHBOURS = 16
PROBE_TOKENS, PROBE_EXAMPLES = 3000, 24
PADDED_TOKENS = 2048  # in a batch to fit on; attention's memory grows with the square of the longest row


def in_groups(features: Sequence[Feature], size: int, padded_tokens: int) -> list[list[Feature]]:
    """Return the features, shortest first, in groups of at most `size` that pad to at most so many tokens."""
    groups: list[list[Feature]] = []
    for feature in sorted(features, key=length):
        if not groups or len(groups[-1]) >= min(size, padded_tokens // length(feature)):
            groups.append([])
        groups[-1].append(feature)
    return groups


@dataclass(frozen=True)
class TaskData:
    """What every method is given. Rows are tokenised as they are drawn, so a sample costs only its size."""

    task: Task
    options: Options
    signature: Signature

    def __post_init__(self) -> None:
        if self.metric not in self.task.metrics:
            raise InputError(
                f"--metric is {self.metric!r}{suggestion(self.metric, self.task.metrics)}; "
                f"this task has {', '.join(self.task.metrics)}"
            )

    @property
    def metric(self) -> str:
        return self.options.metric or self.task.metrics[0]

    def with_splits(self, **splits: Split) -> TaskData:
        return replace(self, task=replace(self.task, splits=replace(self.task.splits, **splits)))

    def _order(self, purpose: str) -> np.ndarray:
        random = np.random.default_rng([self.options.seed, zlib.crc32(purpose.encode())])
        return random.permutation(len(self.task.splits.train))

    def _encode(self, indices: np.ndarray) -> list[Feature]:
        return self.task.evaluator.encode(self.task.splits.train.take(indices))

    def _features(self, purpose: str) -> Iterator[Feature]:
        order = self._order(purpose)
        for start in range(0, len(order), 16):
            yield from self._encode(order[start : start + 16])

    def targets_vary(self) -> bool:
        """Tell whether the training rows hold two different targets for some output, or any that we cannot read."""
        labelled = [o for o in self.task.outputs if o.kind.per_token or not o.per_position]  # a position is no class
        seen: dict[str, set[float]] = {output.name: set() for output in labelled}
        for feature in self._features("variety") if seen else ():
            for name, values in seen.items():
                values |= {*np.ravel(feature.targets.get(name, (0, 1))).tolist()} - {IGNORED}
                if len(values) > 1:
                    return True
        return not seen

    def endless_features(self, first_epoch: int = 0) -> Iterator[Feature]:
        """Yield all the training features in random order, again and again."""
        for epoch in itertools.count(first_epoch):
            yield from self._features(f"turn {epoch}")

    @property
    def max_length(self) -> int:
        """The most tokens in a row that the served model takes."""
        return self.task.settings.get("max_seq_length") or self.options.max_seq_length or 0

    def with_joined_rows(self, features: Iterable[Feature]) -> Iterator[Feature]:
        """Yield the features and, for a tagger, runs of neighbouring training rows among them, each joined into one."""
        features = iter(features)
        first = list(itertools.islice(features, NEIGHBOURS))
        joins = self.max_length and can_join(self.task.outputs, first)
        long_rows, owed = map(joined, runs_of(self._neighbours(), self.max_length)), 0.0
        for feature in itertools.chain(first, features):
            yield feature
            owed += JOINED_SHARE / (1 - JOINED_SHARE) * length(feature)
            if joins and owed > 0:
                yield (row := next(long_rows))
                owed -= length(row)

    def _neighbours(self) -> Iterator[Feature]:
        """Yield training features without end, a few rows at a time in the file's order, as in a document."""
        count = len(self.task.splits.train)
        for start in itertools.cycle(self._order("neighbours")):
            yield from self._encode(np.arange(start, min(start + NEIGHBOURS, count)))

    def training_sample(self, purpose: str, *, tokens: int, least: int) -> list[Feature]:
        """Return random training features: at least `least`, then more until they hold `tokens` tokens."""
        sample: list[Feature] = []
        for feature in self.with_joined_rows(self._features(purpose)):
            if tokens <= 0 and len(sample) >= least:
                break
            sample.append(feature)
            tokens -= length(feature)
        return sample

    def fitting_batches(self, sample: Sequence[Feature], size: int) -> list[Batch]:
        """Return batches of at most `size` features of like length, and of fewer where they are long."""
        return [self.signature.collate(group) for group in in_groups(sample, size, PADDED_TOKENS)]

    def probe_features(self) -> list[Feature]:
        """Return the sample of training text on which quantisation is tried out. `auto` takes a third as much."""
        share = 3 if "auto" in self.options.stages else 1
        return self.training_sample("probe", tokens=PROBE_TOKENS // share, least=PROBE_EXAMPLES // share)

    def probe_batches(self) -> list[Batch]:
        return self.fitting_batches(self.probe_features(), 8)

    def calibration_batches(self, size: int, count: int) -> Iterator[Batch]:
        """Yield `count` random batches of training data, or all of it for 0. A short last batch is kept."""
        features = itertools.islice(self._features("calibration"), size * count or None)
        while group := list(itertools.islice(features, size)):
            yield self.signature.collate(group)

    @property
    def step_rows(self) -> int:
        """The global batch."""
        return self.options.per_device_train_batch_size * self.options.gradient_accumulation_steps * process_count()

    @property
    def steps_per_epoch(self) -> int:
        rows, size = len(self.task.splits.train), self.step_rows
        return rows // size if self.options.dataloader_drop_last else math.ceil(rows / size)

    @property
    def training_steps(self) -> int:
        if self.options.max_steps > 0:
            return self.options.max_steps
        return math.ceil(round(self.steps_per_epoch * self.options.num_train_epochs, 6))

    def training_batches(self, done: int = 0) -> Iterator[list[Batch]]:
        """Yield the batches of each step after the first `done`, without end. A long example gives several features."""
        size, (first_epoch, first_step) = self.step_rows, divmod(done, self.steps_per_epoch)
        for epoch in itertools.count(first_epoch):
            order = self._order(f"epoch {epoch}")
            for step in range(first_step if epoch == first_epoch else 0, self.steps_per_epoch):
                features = sorted(self._encode(order[step * size : (step + 1) * size]), key=length)
                count = math.ceil(len(features) / self.options.per_device_train_batch_size)
                # They are dealt like cards, so that the processes get equal work.
                yield as_one_step(
                    [self.signature.collate(features[at::count]) for at in range(count)], self.task.outputs
                )


def as_one_step(batches: Sequence[Batch], outputs: Sequence[Output]) -> list[Batch]:
    """Return the batches with the weights at which their losses add up to that of one batch of them all."""
    counts = {"attention_mask": [batch.real.sum() for batch in batches]}
    for output in (output for output in outputs if output.name in batches[0].targets):
        counts[output.name] = [output.kind.has_label(batch.targets[output.name]).sum() for batch in batches]
    rows = np.array([len(batch.lengths) for batch in batches])
    factors = {name: np.array(found) / max(sum(found), 1) * rows.sum() / rows for name, found in counts.items()}
    return [replace(batch, weights={n: float(f[at]) for n, f in factors.items()}) for at, batch in enumerate(batches)]
