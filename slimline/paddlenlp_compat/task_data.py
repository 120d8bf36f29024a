"""A trainer's model, data, criterion and score, as the data that the core runs."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import paddle

from compression_core.batches import Batch, Signature, length
from compression_core.models.model import as_outputs
from compression_core.options import Options
from compression_core.task import IGNORED, Feature, Row, Split, Splits, Task
from slimline.console import unmuted
from slimline.data.overlap import without_overlap
from slimline.data.task_data import TaskData
from slimline.paddlenlp_compat.collation import LabelledSignature
from slimline.paddlenlp_compat.metrics import BUILT_IN, ignored_label
from slimline.paddlenlp_compat.model import LiveModel

CUSTOM = "custom"
_TOKENIZER_INPUTS = {"input_ids", "attention_mask", "token_type_ids"}
_ROWS_AT_ONCE = 256


class _Tokenised:
    """An evaluator whose rows already hold their features. All but `encode` is the task's own."""

    def __init__(self, scorer: Any) -> None:
        self._scorer = scorer

    def encode(self, rows: Sequence[Row]) -> list[Feature]:
        return [replace(feature, example=index) for index, row in enumerate(rows) for feature in row["features"]]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._scorer, name)


@dataclass(frozen=True)
class _TrainingRows:
    """Rows that are collated as they are drawn."""

    indices: Sequence[int]
    features: Callable[[Sequence[int]], list[Feature]]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Row:
        return {"features": self.features([self.indices[index]])}

    def __iter__(self) -> Iterator[Row]:
        for start in range(0, len(self), _ROWS_AT_ONCE):
            yield from ({"features": [one]} for one in self.features(self.indices[start : start + _ROWS_AT_ONCE]))

    def select(self, indices: Sequence[int], **_: Any) -> _TrainingRows:
        return replace(self, indices=[self.indices[index] for index in indices])


def make_task_data(
    trainer: Any, live: LiveModel, training_set: Any, options: Options, *, built_in_score: bool
) -> TaskData:
    """Return the data. Without the built-in score, its dev rows hold features and nothing else."""
    model, collation, dev_set = live.model, live.collation, trainer.eval_dataset
    features = [collation.feature(dev_set, dev_set[index], live.per_position) for index in range(len(dev_set))]
    built_in = BUILT_IN.get(model.head.kind) if live.built_in else None
    settings: dict[str, Any] = {
        # A task's folder makes only a tokenizer's inputs, so it could not serve a model that takes more.
        "task": built_in.folder if built_in and set(model.source.input_names) <= _TOKENIZER_INPUTS else CUSTOM,
        "id2label": {str(index): label for index, label in enumerate(model.head.labels)},
        "max_seq_length": max(model.source.default_length, *map(length, features)),
        **(built_in.settings(trainer, model, features, options) if built_in else {}),
    }
    rows: list[Row] = [{"features": [feature]} for feature in features]
    scorer, labelled = None, True
    if built_in and built_in_score:
        scorer, rows = built_in.scorer(settings), built_in.rows(trainer, model, features)
        labelled = bool(rows[0].keys() & {"label", "tags", "answers"})
    rows = [{**row, "features": [replace(feature, targets={}) for feature in row["features"]]} for row in rows]

    by_criterion = trainer.criterion is not None and bool(collation.label_names)
    paired = _labels_suit_outputs(live)

    def training_features(indices: Sequence[int]) -> list[Feature]:
        fetch = getattr(training_set, "__getitems__", lambda indices: [training_set[index] for index in indices])
        found = collation.features(training_set, fetch(list(indices)), live.per_position)
        if by_criterion:
            return found
        return [replace(f, targets=_by_output(f, live, ignored_label(trainer)) if paired else {}) for f in found]

    evaluator: Any = _Tokenised(scorer)
    task = Task(
        splits=Splits(
            Split("train_dataset", _TrainingRows(range(len(training_set)), training_features), by_criterion or paired),
            Split("eval_dataset", rows, labelled),
        ),
        head=model.head,
        outputs=live.outputs,
        evaluator=evaluator,
        metrics=scorer.metrics if scorer else (CUSTOM,),
        settings=settings,
        label_counts=lambda split: {},
        loss=_criterion_loss(trainer.criterion, live) if by_criterion else None,
    )
    signature = Signature(model.source.input_names, live.outputs, model.source.pad_token_id)
    if by_criterion:
        fillers = {name: collation.filler(name) for name in live.per_position}
        signature = LabelledSignature(signature.inputs, signature.outputs, signature.pad_token_id, fillers)
    return TaskData(task, options, signature)


def checked_data(data: TaskData, *, divide: bool) -> tuple[TaskData, str]:
    """Return the data `without_overlap`, and a digest of every row's inputs and labels, from one pass over them."""
    splits = data.task.splits
    digest = hashlib.sha256(f"{len(splits.train)} {len(splits.dev)}".encode())

    def digested(split: Split) -> Iterator[tuple[int, Feature]]:
        for index, row in enumerate(split.rows):
            digest.update(repr({name: value for name, value in row.items() if name != "features"}).encode())
            for feature in row["features"]:
                digest.update(
                    repr([feature.inputs, *(np.asarray(v).tolist() for v in feature.targets.values())]).encode()
                )
                yield index, feature

    list(digested(splits.dev))
    return without_overlap(data, False, digested(splits.train), divide=divide), digest.hexdigest()


def _labels_suit_outputs(live: LiveModel) -> bool:
    """Return whether the label fields, in order, are targets for the outputs' own losses."""
    names = live.collation.label_names
    if len(names) != len(live.outputs):
        return False
    for name, output, size in zip(names, live.outputs, live.returned.sizes, strict=True):
        entries = size if output.kind.name in ("multi_label", "regression") else 1
        if (name in live.per_position) != output.kind.per_token:
            return False
        if not output.kind.per_token and live.collation.probe[name][0].size != entries:
            return False
    return True


def _by_output(feature: Feature, live: LiveModel, ignored: int | None) -> dict[str, Any]:
    targets = {}
    for output, labels in zip(live.outputs, feature.targets.values(), strict=True):
        may_lack = output.kind.name in ("token", "class", "multi_label")
        targets[output.name] = np.where((labels < 0) | (labels == ignored), IGNORED, labels) if may_lack else labels
    return targets


def _criterion_loss(criterion: Any, live: LiveModel) -> Callable[[Sequence[Any], Batch], Any]:
    def loss(logits: Sequence[Any], batch: Batch) -> Any:
        labels = tuple(paddle.to_tensor(values) for values in batch.targets.values())
        result = live.returned.rebuild(logits, batch.inputs)
        with unmuted():
            value = criterion(result, labels[0] if live.collation.label_names == ("labels",) else labels)
        return as_outputs(value)[0].mean()

    return loss
