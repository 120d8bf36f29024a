"""A trainer's tokenised rows as features: each goes through the trainer's collator, then loses its padding."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import datasets
import numpy as np

from compression_core.batches import Batch, Signature
from compression_core.errors import InputError
from compression_core.task import IGNORED, Feature
from slimline.console import unmuted

_USUAL_LABELS = (("labels",), ("start_positions", "end_positions"))
_DECODING_FIELDS = ("offset_mapping", "example_id")
_PROBE_ROWS = 8


class Collation:
    """The trainer's collator, with the input and label names that a probe batch of `dataset` shows."""

    def __init__(self, trainer: Any, dataset: Any, pad_token_id: int) -> None:
        self.collator, self.pad_token_id = trainer.data_collator, pad_token_id
        self.parameters = inspect.signature(type(trainer.model).forward).parameters
        self._drops_columns = trainer.args.remove_unused_columns
        given = [tuple(trainer.args.label_names)] if trainer.args.label_names else []
        self._labels = {name for names in (*given, *_USUAL_LABELS) for name in names}

        rows = [dataset[int(index)] for index in np.linspace(0, len(dataset) - 1, _PROBE_ROWS)]
        self.probe = self._collate(dataset, rows)
        self.lengths = [self._length(self.probe, index, row) for index, row in enumerate(rows)]
        self._shortest = self._collate(dataset, [rows[int(np.argmin(self.lengths))]])
        self.label_names = next((n for n in (*given, *_USUAL_LABELS) if self.probe.keys() >= set(n)), ())
        if given and self.label_names != given[0]:
            raise InputError(
                f"--label_names has {', '.join(given[0])}, but a batch has {', '.join(self.probe)}; correct the names"
            )
        self.input_names = self._input_names()
        self.probe_features = [self.feature(dataset, row) for row in rows]

    def is_per_token(self, label: str) -> bool:
        """Return whether a label field has an entry for each token."""
        return all(batch[label].shape[:2] == batch["input_ids"].shape for batch in (self.probe, self._shortest))

    def pad_value(self, label: str) -> Any:
        """Return what the collator pads a per-token label field with."""
        shortest = int(np.argmin(self.lengths))
        padding = self.probe[label][shortest, self.lengths[shortest] :]
        return padding.flat[-1] if padding.size else IGNORED if self.probe[label].dtype.kind == "i" else 0

    def feature(self, dataset: Any, row: Any, token_labels: Sequence[str] = ()) -> Feature:
        """Return a row without padding, with whatever labels it has as the targets, by their own names."""
        return self.features(dataset, [row], token_labels)[0]

    def features(self, dataset: Any, rows: Sequence[Any], token_labels: Sequence[str] = ()) -> list[Feature]:
        """Return the `feature` of each row, from one call of the collator."""
        batch, features = self._collate(dataset, rows), []
        for index, row in enumerate(rows):
            length = self._length(batch, index, row)
            inputs = {name: batch[name][index, :length].tolist() for name in self.input_names if name in batch}
            targets = {
                name: batch[name][index, :length] if name in token_labels else batch[name][index]
                for name in self.label_names
                if name in batch
            }
            features.append(Feature(0, inputs, targets))
        return features

    def _collate(self, dataset: Any, rows: Sequence[Any]) -> dict[str, np.ndarray]:
        # As in PaddleNLP's trainer, only a `datasets.Dataset` loses the columns that the model does not take.
        drops = self._drops_columns and isinstance(dataset, datasets.Dataset)
        used = {*self.parameters, *self._labels, "label", "label_ids"}

        def used_columns(row: Mapping[str, Any]) -> dict[str, Any]:
            return {k: v for k, v in row.items() if k not in _DECODING_FIELDS and (k in used or not drops)}

        with unmuted():
            batch = self.collator([used_columns(row) if isinstance(row, Mapping) else row for row in rows])
        if not isinstance(batch, Mapping) or "input_ids" not in batch:
            raise InputError(
                "the trainer's data_collator must return a dict with `input_ids`; tokenise the data sets first"
            )
        return {name: np.asarray(value) for name, value in batch.items() if name in used}

    def _length(self, batch: Mapping[str, np.ndarray], index: int, row: Any) -> int:
        """Return the number of tokens before the padding, in the row at `index` of the batch."""
        ids = batch["input_ids"][index]
        if "attention_mask" not in batch:
            own = len(row.get("input_ids", ids)) if isinstance(row, Mapping) else len(ids)
            return int(np.flatnonzero(ids[:own] != self.pad_token_id).max(initial=0)) + 1
        mask = batch["attention_mask"][index]
        length = int(np.count_nonzero(mask))
        if mask.shape != ids.shape or not length or not (mask[:length] == 1).all():
            raise InputError(
                "an attention_mask must be [batch, length], with ones for the tokens and then zeros; "
                "pad on the right, or leave the mask out"
            )
        return length

    def _input_names(self) -> tuple[str, ...]:
        names = tuple(name for name in self.parameters if name in self.probe and name not in self._labels)
        for name in names:
            values = self.probe[name]
            is_integer = values.dtype.kind in "iub" or name == "attention_mask"
            if values.shape != self.probe["input_ids"].shape or not is_integer:
                raise InputError(
                    f"the model's input `{name}` is {values.dtype} {list(values.shape)}, but only integers of shape "
                    "[batch, length] are supported; if it is a label, add it to --label_names"
                )
        if "input_ids" not in names:
            raise InputError("the model's forward has no `input_ids`; give its argument that name")
        return names


@dataclass(frozen=True)
class LabelledSignature(Signature):
    """Batches labels for the user's criterion: under their own names, and padded as their collator does."""

    pad_values: Mapping[str, Any] = field(default_factory=dict)

    def collate(self, features: Sequence[Feature]) -> Batch:
        inputs = super().collate([replace(feature, targets={}) for feature in features]).inputs
        width, targets = inputs["input_ids"].shape[1], {}
        for name in features[0].targets:
            values = [feature.targets[name] for feature in features]
            if name in self.pad_values:
                values = [_padded(value, width, self.pad_values[name]) for value in values]
            targets[name] = np.stack(values)
        return Batch(inputs, targets)


def _padded(values: np.ndarray, width: int, pad_value: Any) -> np.ndarray:
    padded = np.full((width, *values.shape[1:]), pad_value, values.dtype)
    padded[: len(values)] = values
    return padded


def check_dataset(dataset: Any, name: str) -> None:
    """Raise unless `dataset` has rows that can be drawn in any order."""
    if dataset is None:
        raise InputError(f"the trainer has no {name}, which compression needs; give it one")
    indexed = hasattr(dataset, "__getitem__") and not isinstance(dataset, Mapping)
    try:
        size = len(dataset) if indexed else 0
    except (TypeError, RuntimeError):  # Paddle's iterable data sets have a `__len__` that raises
        size = 0
    if not size:
        raise InputError(
            f"the trainer's {name} ({type(dataset).__name__}) has no rows to index; "
            "give one MapDataset, datasets.Dataset or list that is not empty"
        )
