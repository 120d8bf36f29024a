"""A trainer's data sets, criterion and metric, as the `TaskData` that the pipeline runs."""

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
from slimline.paddlenlp_compat.model import TrainerModel

CUSTOM = "custom"
_TOKENIZER_INPUTS = {"input_ids", "attention_mask", "token_type_ids"}
_ROWS_AT_ONCE = 256


class _FeatureEvaluator:
    """An evaluator for rows that already hold their features. All but `encode` is left to the task's own."""

    def __init__(self, evaluator: Any) -> None:
        self._evaluator = evaluator

    def encode(self, rows: Sequence[Row]) -> list[Feature]:
        return [replace(feature, example=index) for index, row in enumerate(rows) for feature in row["features"]]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._evaluator, name)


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
    trainer: Any, converted: TrainerModel, training_set: Any, options: Options, *, built_in_score: bool
) -> TaskData:
    """Return the task data. Without the built-in score, its dev rows hold features and nothing else."""
    model, collation, dev_set = converted.model, converted.collation, trainer.eval_dataset
    features = [collation.feature(dev_set, dev_set[index], converted.token_labels) for index in range(len(dev_set))]
    built_in = BUILT_IN.get(model.head.kind) if converted.built_in else None
    settings: dict[str, Any] = {
        # A task's folder makes only a tokenizer's inputs, so it could not serve a model that takes more.
        "task": built_in.folder if built_in and set(model.source.input_names) <= _TOKENIZER_INPUTS else CUSTOM,
        "id2label": {str(index): label for index, label in enumerate(model.head.labels)},
        "max_seq_length": max(model.source.default_length, *map(length, features)),
        **(built_in.settings(trainer, model, features, options) if built_in else {}),
        **({"metric": options.metric} if options.metric else {}),
    }
    rows: list[Row] = [{"features": [feature]} for feature in features]
    evaluator, labelled = None, True
    if built_in and built_in_score:
        evaluator, rows = built_in.make_evaluator(settings), built_in.rows(trainer, model, features)
        labelled = bool(rows[0].keys() & {"label", "tags", "answers"})
    rows = [{**row, "features": [replace(feature, targets={}) for feature in row["features"]]} for row in rows]

    by_criterion = trainer.criterion is not None and bool(collation.label_names)
    by_outputs = _labels_suit_outputs(converted)  # without a criterion, the outputs' own losses are used
    ignored = ignored_label(trainer)

    def training_features(indices: Sequence[int]) -> list[Feature]:
        fetch = getattr(training_set, "__getitems__", lambda indices: [training_set[index] for index in indices])
        found = collation.features(training_set, fetch(list(indices)), converted.token_labels)
        if by_criterion:
            return found
        return [replace(f, targets=_by_output(f, converted, ignored) if by_outputs else {}) for f in found]

    train = _TrainingRows(range(len(training_set)), training_features)
    task = Task(
        splits=Splits(Split("train_dataset", train, by_criterion or by_outputs), Split("eval_dataset", rows, labelled)),
        head=model.head,
        outputs=converted.outputs,
        evaluator=_FeatureEvaluator(evaluator),  # type: ignore[arg-type]
        metrics=evaluator.metrics if evaluator else (CUSTOM,),
        settings=settings,
        label_counts=lambda split: {},
        loss=_criterion_loss(trainer.criterion, converted) if by_criterion else None,
    )
    signature = Signature(model.source.input_names, converted.outputs, model.source.pad_token_id)
    if by_criterion:
        pad_values = {name: collation.pad_value(name) for name in converted.token_labels}
        signature = LabelledSignature(signature.inputs, signature.outputs, signature.pad_token_id, pad_values)
    return TaskData(task, options, signature)


def deduplicate_and_digest(data: TaskData, *, divide: bool) -> tuple[TaskData, str]:
    """Return the data `without_overlap`, and a digest of every row's inputs and labels, from one pass over them."""
    splits = data.task.splits
    digest = hashlib.sha256(f"{len(splits.train)} {len(splits.dev)}".encode())

    def digested(split: Split) -> Iterator[tuple[int, Feature]]:
        for index, row in enumerate(split.rows):
            digest.update(repr({name: value for name, value in row.items() if name != "features"}).encode())
            for feature in row["features"]:
                labels = (np.asarray(values).tolist() for values in feature.targets.values())
                digest.update(repr([feature.inputs, *labels]).encode())
                yield index, feature

    list(digested(splits.dev))
    return without_overlap(data, False, digested(splits.train), divide=divide), digest.hexdigest()


def _labels_suit_outputs(converted: TrainerModel) -> bool:
    """Return whether the label fields, in order, are targets for the outputs' own losses."""
    names = converted.collation.label_names
    if len(names) != len(converted.outputs):
        return False
    for name, output, size in zip(names, converted.outputs, converted.structure.sizes, strict=True):
        target = output.kind.pseudo_labels(np.zeros((1, size)), np.ones((1, 1), bool))  # has the size of one row's
        if (name in converted.token_labels) != output.kind.per_token:
            return False
        if not output.kind.per_token and converted.collation.probe[name][0].size != target.size:
            return False
    return True


def _by_output(feature: Feature, converted: TrainerModel, ignored: int | None) -> dict[str, Any]:
    """Return a feature's labels by output name, with `IGNORED` for those that mean no label."""
    targets = {}
    for output, labels in zip(converted.outputs, feature.targets.values(), strict=True):
        may_lack = not output.kind.has_label(np.array(IGNORED))  # a regression's labels may be negative
        targets[output.name] = np.where((labels < 0) | (labels == ignored), IGNORED, labels) if may_lack else labels
    return targets


def _criterion_loss(criterion: Any, converted: TrainerModel) -> Callable[[Sequence[Any], Batch], Any]:
    def loss(logits: Sequence[Any], batch: Batch) -> Any:
        labels = tuple(paddle.to_tensor(values) for values in batch.targets.values())
        result = converted.structure.rebuild(logits, batch.inputs)
        with unmuted():
            value = criterion(result, labels[0] if converted.collation.label_names == ("labels",) else labels)
        return as_outputs(value)[0].mean()

    return loss
