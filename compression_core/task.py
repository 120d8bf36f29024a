"""What a task hands the core: a little data and a few functions. The core never asks which task it is."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, Protocol

from compression_core.errors import InputError

if TYPE_CHECKING:
    import numpy as np

    from compression_core.outputs import OutputKind

Row = Mapping[str, Any]
"""One example, with the fields that the task's reader gave it."""

Answer = dict[str, Any]
"""What a model says about one example, or what it should say. Plain JSON."""

IGNORED = -100
"""The target of a position or a row that no loss or score looks at."""

CORPUS = "corpus"
"""Among the targets of a batch of `Splits.supervised`: the original's first output for each row of dev's corpus."""


@dataclass(frozen=True)
class Split:
    """The examples of one file."""

    source: str  # the file, for messages
    rows: Any  # a memory-mapped `datasets.Dataset`, or any sequence of rows
    labelled: bool = True
    corpus: Sequence[Row] = ()  # rows that every example is scored against, by the evaluator's `search`

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: Iterable[int] | None = None) -> list[Row]:
        """Return the rows at `indices`, or all of them."""
        return list(self.rows) if indices is None else [self.rows[int(index)] for index in indices]

    def subset(self, indices: Sequence[int]) -> Split:
        """Return the split of the rows at `indices`."""
        if hasattr(self.rows, "select"):
            return replace(self, rows=self.rows.select(indices, keep_in_memory=True))
        return replace(self, rows=self.take(indices))

    def sample(self, size: int | None, seed: int) -> Split:
        """Return a seeded random sample of at most `size` rows, in the file's order."""
        if size is None or size >= len(self):
            return self
        return self.subset(sorted(random.Random(seed).sample(range(len(self)), size)))


@dataclass(frozen=True)
class Splits:
    """Training rows fit things, dev rows choose between them, and test rows choose nothing."""

    train: Split
    dev: Split
    test: Split | None = None
    supervised: Split | None = None  # rows whose labels `auto`'s students learn by `Task.loss`, beside the teacher


@dataclass(frozen=True)
class Feature:
    """One unpadded sequence for the model. A long example gives several."""

    example: int  # index of its row, among the rows that were encoded together
    inputs: Mapping[str, Sequence[int]]  # `input_ids` and `token_type_ids`; the core adds the mask
    targets: Mapping[str, Any] = field(default_factory=dict)  # by output name; empty without labels
    notes: Any = None  # whatever the task's `decode` needs, such as character offsets
    read: Sequence[int] | None = None  # the positions whose outputs `decode` looks at, if not all


@dataclass(frozen=True, init=False)
class Output:
    """One output of the model. Its kind is an `OutputKind`, or the name of one in `outputs.KINDS`."""

    name: str
    kind: OutputKind

    def __init__(self, name: str, kind: str | OutputKind) -> None:
        from compression_core.outputs import KINDS  # only now, because it imports NumPy

        if isinstance(kind, str) and kind not in KINDS:
            raise InputError(
                f"the output {name} has the unknown kind {kind!r}; give {', '.join(KINDS)} or an OutputKind"
            )
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "kind", KINDS[kind] if isinstance(kind, str) else kind)

    @property
    def per_position(self) -> bool:
        return self.kind.per_position


@dataclass(frozen=True)
class Head:
    """What goes on top of the encoder."""

    kind: str  # the end of the model's class name, as in `SequenceClassification`, or a custom head's name
    labels: tuple[str, ...] = ()
    problem_type: str | None = None
    reads: Literal["first", "all"] = "all"  # the positions of the last layer that it looks at
    # A custom head: given the backbone, returns the whole network.
    build: Callable[[Any], Any] | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # saved with a checkpoint, for `build`
    fresh: bool = False  # train a new head even if the source has one of this kind
    pretrained: bool = False  # `build` gives it whole, so that it needs no fine-tuning
    # The sublayer that takes the last layer's tokens into the original's space: the identity, or in a student a linear
    # layer. The served graph gives its output too.
    projection: str | None = None

    def is_trained_in(self, source: Any) -> bool:
        return self.pretrained or source.head_kind == self.kind


class Evaluator(Protocol):
    """Text to features, logits to answers, and answers to scores, with NumPy alone.

    It is made from `Task.settings` and the tokenizer, so that a `best/` folder is enough to make it again.
    With a `class_scores(tallies)` that gives a score by label, the report shows how each label fared. If the metric
    rests on fewer cases than there are rows, as one label's recall does, `support(tallies)` counts those. The other
    optional members, such as those for a corpus, are in docs/new-task.md.
    """

    def encode(self, rows: Sequence[Row]) -> list[Feature]:
        """Return at least one feature for each row, in order, with targets where the row has labels."""

    def decode(
        self, rows: Sequence[Row], features: Sequence[Feature], logits: Sequence[Sequence[np.ndarray]]
    ) -> list[Answer]:
        """Return an answer for each row. `logits[i][k]` is output k of feature i, without padding."""

    def references(self, rows: Sequence[Row]) -> list[Answer]:
        """Return the gold answer of each labelled row."""

    def tally(self, answers: Sequence[Answer], references: Sequence[Answer]) -> np.ndarray:
        """Return the counts behind the scores, one row an example, so that rows can be resampled.

        The references are gold answers or, without labels, another model's answers.
        """

    def scores(self, tallies: np.ndarray) -> dict[str, float]:
        """Return every metric, on a scale of 0 to 100, from any selection of rows of a tally."""


@dataclass(frozen=True)
class Task:
    """Everything the core needs to know about a task."""

    splits: Splits
    head: Head
    outputs: tuple[Output, ...]
    evaluator: Evaluator
    metrics: tuple[str, ...]  # the scores that `--metric` may name; the first is the default
    settings: Mapping[str, Any]  # goes into `best/config.json`; `task` names the task's folder
    label_counts: Callable[[Split], dict[str, int]]  # for the plan of a dry run
    # The score of a trivial guess on a labelled split, by metric. An original near it draws a warning.
    chance: Callable[[Split], dict[str, float]] | None = None
    # Replaces the outputs' own losses: (logits by output, batch) -> a scalar tensor.
    loss: Callable[[Sequence[Any], Any], Any] | None = None
    files: Mapping[str, bytes] = field(default_factory=dict)  # further ones for a served folder, by relative path
    serving: tuple[str, str] | None = None  # for the model card: its pipeline tag, and Markdown on how to load it
    program: str = ""  # how to run the task's script, for the report; a run fills it in
    # Small models that are trained for this task already, in order of preference, with the weights in their layers.
    students: Mapping[str, float] = field(default_factory=dict)

    @property
    def can_route(self) -> bool:
        """Whether it has one output, with a confidence that a cascade can route by. A tagger's is for each token."""
        kind, *others = (output.kind for output in self.outputs)
        return kind.has_confidence and not others and (kind.per_token or self.head.reads == "first")
