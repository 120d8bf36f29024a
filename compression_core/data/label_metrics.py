"""The recall or the precision of one label, as in `--metric recall:spam`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from compression_core.data.labels import label_key, shown
from compression_core.errors import InputError

LABEL_METRICS = "recall:LABEL", "precision:LABEL"


@dataclass(frozen=True)
class LabelMetric:
    """Its methods take, for every label, how often it was predicted, was true, and was both."""

    name: str
    index: int

    def support(self, predicted: np.ndarray, true: np.ndarray, both: np.ndarray) -> int:
        return int((true if self.name.startswith("recall") else predicted)[self.index])

    def score(self, predicted: np.ndarray, true: np.ndarray, both: np.ndarray) -> float:
        return float(100 * both[self.index] / max(self.support(predicted, true, both), 1))


def label_metric(metric: str | None, labels: Sequence[str]) -> LabelMetric | None:
    """Return the metric if it is one of a label, which must then be among `labels`."""
    kind, colon, label = (metric or "").partition(":")
    if not (metric and colon and f"{kind}:LABEL" in LABEL_METRICS):
        return None
    for names, wanted in (labels, label), ([*map(label_key, labels)], label_key(label)):
        if wanted in names:
            return LabelMetric(metric, names.index(wanted))
    raise InputError(f"--metric is {metric!r}, but the model has no such label; name one of {shown(labels)}")
