"""Output kinds. All that training, pruning and the search need to know about an output is in its kind.

A `mask` is [batch, length], and true at the positions that count. Paddle is imported only by the losses, so that a
model can be served without it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

TEMPERATURE = 2.0
"""Softens probabilities wherever two models are compared. Otherwise only a few doubtful examples would count."""
LEAST_MARGIN = np.float32(1e-6)
MASKED = -1e4
"""Added to a logit or an attention score to take it out of a softmax."""

Tensor = Any  # of Paddle
Rows = Sequence[np.ndarray]
"""One output for each of some features, with only the positions that are read."""


class OutputKind(ABC):
    """Subclass this for a kind of your own. The three abstract methods are enough for every strategy."""

    name: str
    per_position = False  # the logits have a length axis after the batch axis
    per_token = False  # so have the targets
    has_confidence = False  # the largest softmax probability may decide on a cascade's early exit
    error_tolerance = 1.0  # how many times the relative error of a classifier's logits costs it as much score
    # How a compressed model's logits are put back on the original's scale; see slimline/evaluation/rescaling.py.
    rescaling: Literal["margin", "span", "sign", "moments"] | None = None

    @abstractmethod
    def loss(self, logits: Tensor, targets: np.ndarray, mask: np.ndarray) -> Tensor:
        """Return the loss, summed over the targets that have a label."""

    @abstractmethod
    def distillation_loss(self, student: Tensor, teacher: Tensor, mask: np.ndarray, temperature: float) -> Tensor:
        """Return the mean loss against the teacher's logits."""

    @abstractmethod
    def divergence(self, found: Rows, expected: Rows) -> float:
        """Return a smooth, squared distance from the original's outputs, which is 0 for the same outputs."""

    def has_label(self, targets: np.ndarray) -> np.ndarray:
        return targets >= 0

    def pseudo_labels(self, logits: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Return targets for unlabelled text. The output itself would give no gradient, so it is off by one."""
        return logits + 1

    def fisher_probe(self, logits: np.ndarray, mask: np.ndarray, signs: np.ndarray) -> np.ndarray:
        """Turn random `signs` into a direction whose covariance is the Fisher information, here of a squared error."""
        return signs

    def saliency_unit(self, rows: Rows) -> float:
        """Return the pruning saliency, summed over `rows`, that stands for a divergence of about 1."""
        values = np.vstack(rows)
        return len(values) * max(float(values.var()), 1e-12)

    def token_risks(self, logits: Sequence[np.ndarray], masks: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return, for each batch, the error [batch, length] at each position if that token were pruned."""
        return [mask * float(self.per_position) for mask in masks]

    def choices(self, found: Rows, expected: Rows) -> tuple[Rows, Rows]:
        """Return both models' logits for each softmax whose probability a user may threshold."""
        return [], []

    def calibrated(self, rows: Rows) -> Rows:
        """Return outputs with the same predictions, on a scale at which even noise samples plausible labels."""
        return rows

    def initial_bias(self, targets: np.ndarray) -> np.ndarray | None:
        """Return the bias that a new head should start from, if not zero."""
        return None


class Regression(OutputKind):
    """Logits [batch, 1], and a number as the target. NaN is no label."""

    name, rescaling = "regression", "moments"

    def loss(self, logits: Tensor, targets: np.ndarray, mask: np.ndarray) -> Tensor:
        return _elementwise(_functional().mse_loss, logits, targets, self.has_label(targets))

    def distillation_loss(self, student: Tensor, teacher: Tensor, mask: np.ndarray, temperature: float) -> Tensor:
        return _functional().mse_loss(student, teacher)

    def divergence(self, found: Rows, expected: Rows) -> float:
        ours, theirs = np.vstack(found), np.vstack(expected)
        return float(np.mean((ours - theirs) ** 2) / max(theirs.var(), 1e-12))

    def has_label(self, targets: np.ndarray) -> np.ndarray:
        return ~np.isnan(targets)


class Class(OutputKind):
    """Logits [batch, labels] under a softmax, and a label id as the target."""

    name, has_confidence = "class", True
    rescaling: Any = "margin"

    def loss(self, logits: Tensor, targets: np.ndarray, mask: np.ndarray) -> Tensor:
        labels = _tensor(targets.reshape(-1), np.int64)
        return _functional().cross_entropy(logits.reshape([-1, logits.shape[-1]]), labels, reduction="sum")

    def distillation_loss(self, student: Tensor, teacher: Tensor, mask: np.ndarray, temperature: float) -> Tensor:
        return _soft_cross_entropy(student / temperature, teacher / temperature).mean()

    def divergence(self, found: Rows, expected: Rows) -> float:
        """Return the mean squared distance between the softened probabilities.

        Like a score, it is bounded for one example and ignores the order of unlikely labels. Logits that are only
        smaller give the same predictions, so `found` is taken at the scale that suits it best.
        """
        ours, wanted = self._matrix(found), softened(self._matrix(expected))
        scales = np.geomspace(2 / 3, 3 / 2, 17)
        return float(min(((softened(ours * scale) - wanted) ** 2).sum(axis=1).mean() for scale in scales))

    def pseudo_labels(self, logits: np.ndarray, mask: np.ndarray) -> np.ndarray:
        return logits.argmax(axis=-1)

    def fisher_probe(self, logits: np.ndarray, mask: np.ndarray, signs: np.ndarray) -> np.ndarray:
        probabilities = softened(logits)
        spread = np.sqrt(probabilities) * signs
        return spread - probabilities * spread.sum(axis=-1, keepdims=True)

    def saliency_unit(self, rows: Rows) -> float:
        return len(self._matrix(rows)) * 2 * TEMPERATURE**2

    def choices(self, found: Rows, expected: Rows) -> tuple[Any, Any]:
        return np.vstack(found), np.vstack(expected)

    def calibrated(self, rows: Rows) -> Rows:
        """Fine-tuning saturates the logits, so the margin between a softmax's two largest is replaced by its rank."""
        logits = np.vstack(rows)
        logits = logits - logits.max(axis=1, keepdims=True)
        gaps = margins(logits)
        logits *= ((1 + np.searchsorted(np.sort(gaps), gaps)) / len(gaps) / gaps)[:, None]
        parts = np.split(logits, np.cumsum([len(np.atleast_2d(row)) for row in rows[:-1]], dtype=int))
        return [part.reshape(row.shape) for part, row in zip(parts, rows, strict=True)]

    def _matrix(self, rows: Rows) -> np.ndarray:
        """Return a row for each softmax."""
        return np.vstack(rows)


class MultiLabel(Class):
    """Logits [batch, labels], each under a sigmoid, and 0 or 1 for each label as the target."""

    name, has_confidence, rescaling = "multi_label", False, "sign"
    calibrated = OutputKind.calibrated

    def loss(self, logits: Tensor, targets: np.ndarray, mask: np.ndarray) -> Tensor:
        return _elementwise(_functional().binary_cross_entropy_with_logits, logits, targets, self.has_label(targets))

    def distillation_loss(self, student: Tensor, teacher: Tensor, mask: np.ndarray, temperature: float) -> Tensor:
        soft_targets = _functional().sigmoid(teacher / temperature)
        return _functional().binary_cross_entropy_with_logits(student / temperature, soft_targets)

    def pseudo_labels(self, logits: np.ndarray, mask: np.ndarray) -> np.ndarray:
        return logits > 0

    def fisher_probe(self, logits: np.ndarray, mask: np.ndarray, signs: np.ndarray) -> np.ndarray:
        return signs / (2 * np.cosh(np.clip(logits / TEMPERATURE, -60, 60) / 2))

    def choices(self, found: Rows, expected: Rows) -> tuple[Any, Any]:
        """Each label that either model predicts is a choice between no and yes."""
        ours, theirs = np.vstack(found), np.vstack(expected)
        predicted = (ours > 0) | (theirs > 0) | (theirs.shape[1] == 1)
        return self._matrix([ours[predicted]]), self._matrix([theirs[predicted]])

    def initial_bias(self, targets: np.ndarray) -> np.ndarray:
        """Return each label's log-odds. From zero, the quickest way to learn that labels are rare ruins the pooler."""
        rates = ((targets == 1).sum(axis=0) + 0.5) / (self.has_label(targets).sum(axis=0) + 1)
        return np.log(rates / (1 - rates))

    def _matrix(self, rows: Rows) -> np.ndarray:
        return np.outer(np.vstack(rows), (0, 1))


class Token(Class):
    """Logits [batch, length, labels], and a label id for each position as the target."""

    name, per_position, per_token = "token", True, True

    def distillation_loss(self, student: Tensor, teacher: Tensor, mask: np.ndarray, temperature: float) -> Tensor:
        losses = _soft_cross_entropy(student / temperature, teacher / temperature)
        return (losses * _tensor(mask)).sum() / int(mask.sum())

    def pseudo_labels(self, logits: np.ndarray, mask: np.ndarray) -> np.ndarray:
        return np.where(mask, logits.argmax(axis=-1), -100)

    def token_risks(self, logits: Sequence[np.ndarray], masks: Sequence[np.ndarray]) -> list[np.ndarray]:
        """A pruned token gets the commonest tag, so its risk is the probability of any other."""
        pairs = [(softened(values), mask) for values, mask in zip(logits, masks, strict=True)]
        commonest = np.vstack([probabilities[mask] for probabilities, mask in pairs]).sum(axis=0).argmax()
        return [(1 - probabilities[..., commonest]) * mask for probabilities, mask in pairs]

    def choices(self, found: Rows, expected: Rows) -> tuple[Any, Any]:
        """Thresholds are for entities, so tokens to which both models give the commonest tag are left out."""
        ours, theirs = np.vstack(found), np.vstack(expected)
        commonest = np.bincount(theirs.argmax(axis=1), minlength=1).argmax()
        tagged = (ours.argmax(axis=1) != commonest) | (theirs.argmax(axis=1) != commonest)
        return ours[tagged], theirs[tagged]


class Position(Class):
    """Logits [batch, length] under a softmax over the positions, and the index of one as the target."""

    name, per_position, has_confidence, rescaling = "position", True, False, "span"
    error_tolerance = 2.0  # most of an error is at positions that are far from being chosen
    calibrated = OutputKind.calibrated

    def loss(self, logits: Tensor, targets: np.ndarray, mask: np.ndarray) -> Tensor:
        return super().loss(logits + _tensor(~mask) * MASKED, targets, mask)

    def distillation_loss(self, student: Tensor, teacher: Tensor, mask: np.ndarray, temperature: float) -> Tensor:
        padding = _tensor(~mask) * MASKED
        return super().distillation_loss(student + padding, teacher + padding, mask, temperature)

    def pseudo_labels(self, logits: np.ndarray, mask: np.ndarray) -> np.ndarray:
        return np.where(mask, logits, MASKED).argmax(axis=-1)

    def fisher_probe(self, logits: np.ndarray, mask: np.ndarray, signs: np.ndarray) -> np.ndarray:
        return super().fisher_probe(np.where(mask, logits, MASKED), mask, signs)

    def token_risks(self, logits: Sequence[np.ndarray], masks: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [softened(np.where(mask, values, MASKED)) * mask for values, mask in zip(logits, masks, strict=True)]

    def choices(self, found: Rows, expected: Rows) -> tuple[Rows, Rows]:
        return [row for row in found if len(row) > 1], [row for row in expected if len(row) > 1]

    def _matrix(self, rows: Rows) -> np.ndarray:
        width = max(map(len, rows))
        return np.stack([np.pad(row, (0, width - len(row)), constant_values=MASKED) for row in rows])


KINDS: dict[str, OutputKind] = {kind.name: kind for kind in (Class(), MultiLabel(), Regression(), Token(), Position())}


def margins(logits: np.ndarray) -> np.ndarray:
    """Return the gap between the largest logit of each softmax and the next below it."""
    top, least = logits.max(axis=-1, keepdims=True), logits.min(axis=-1, keepdims=True)
    return np.maximum(top[..., 0] - np.where(logits < top, logits, least).max(axis=-1), LEAST_MARGIN)


def softened(logits: np.ndarray) -> np.ndarray:
    scaled = logits / TEMPERATURE
    powers = np.exp(scaled - scaled.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def _soft_cross_entropy(student: Tensor, teacher: Tensor) -> Tensor:
    return -(_functional().softmax(teacher) * _functional().log_softmax(student)).sum(axis=-1)


def _elementwise(loss: Any, logits: Tensor, targets: np.ndarray, labelled: np.ndarray) -> Tensor:
    wanted, weights = (_tensor(values).reshape(logits.shape) for values in (np.where(labelled, targets, 0), labelled))
    return (loss(logits, wanted, reduction="none") * weights).sum()


def _tensor(values: np.ndarray, dtype: type = np.float32) -> Tensor:
    import paddle

    return paddle.to_tensor(values.astype(dtype))


def _functional() -> Any:
    from paddle.nn import functional

    return functional
