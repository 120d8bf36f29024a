"""Putting a model's logits on the original's scale, so that a threshold on its probabilities means what it did.

A pruned model is less confident than the original, and a cascade's first stage has a scale of its own. A rising,
piecewise linear function maps the quantiles of the one's logits to those of the other's. It needs no labels.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from compression_core.batches import Logits
from compression_core.outputs import margins
from compression_core.task import Feature, Output
from slimline.evaluation.logits import read_rows

LEAST_VALUES, VALUES_A_KNOT, MOST_KNOTS = 10, 40, 16
NEGLIGIBLE = 0.02  # a change of scale that is not worth the operators
SHOWN_THRESHOLDS = (0.9, 0.99)
DECISION_THRESHOLDS = (0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


@dataclass(frozen=True)
class Rescaling:
    """f(x) = offset + slope · x + Σ bend · relu(x − knot), of each logit.

    With `by_margin`, x is the margin between a softmax's two largest logits, and all its logits are multiplied
    by f(x) / x. That keeps their order.
    """

    slope: float
    offset: float = 0.0
    knots: tuple[float, ...] = ()
    bends: tuple[float, ...] = ()
    by_margin: bool = False

    def __call__(self, logits: np.ndarray) -> np.ndarray:
        x = margins(logits)[..., None] if self.by_margin else logits
        mapped = self.offset + self.slope * x + np.maximum(x[..., None] - self.knots, 0) @ np.array(self.bends)
        return (logits * (mapped / x) if self.by_margin else mapped).astype(np.float32)


Rescalings = tuple[Rescaling | None, ...]
"""One for each output, or None where its scale is the original's already."""


def fit_rescalings(
    found: Logits, expected: Logits, features: Sequence[Feature], outputs: Sequence[Output]
) -> Rescalings:
    """Return what takes the logits `found` to the scale of those `expected` for the same features."""
    pairs = [_read(found, expected, features, index, output) for index, output in enumerate(outputs)]
    # The logits of an answer's start and end are summed, so they share one factor.
    spans = [pair for pair, output in zip(pairs, outputs, strict=True) if output.kind.rescaling == "span"]
    span_margins = [np.array([margins(row) for pair in spans for row in pair[side]]) for side in (0, 1)]
    methods: dict[str, Callable[[Any, Any], Rescaling | None]] = {
        "margin": lambda ours, theirs: _through(_quantiles(margins(ours), margins(theirs)), by_margin=True),
        "span": lambda *_: _through(_quantiles(span_margins[0], span_margins[1], most=1)),
        "sign": _by_sign,
        "moments": _by_moments,
    }
    return tuple(
        methods[output.kind.rescaling](ours, theirs) if output.kind.rescaling and len(ours) >= LEAST_VALUES else None
        for (ours, theirs), output in zip(pairs, outputs, strict=True)
    )


def _by_moments(ours: np.ndarray, theirs: np.ndarray) -> Rescaling | None:
    return _through([(ours.mean() + s * ours.std(), theirs.mean() + s * theirs.std()) for s in (-1, 1)])


def _by_sign(ours: np.ndarray, theirs: np.ndarray) -> Rescaling | None:
    """Zero stays where it is, and so do a sigmoid's predictions at the usual threshold."""
    below, above = (_quantiles(s * ours[s * ours > 0], s * theirs[s * theirs > 0]) for s in (-1, 1))
    return _through([*((-x, -y) for x, y in below[:0:-1]), *above])


def rescaled(outputs: Sequence[np.ndarray], rescalings: Rescalings) -> tuple[np.ndarray, ...]:
    """Return the outputs of one feature, or of a batch, on the original's scale."""
    return tuple(values if f is None else f(values) for values, f in zip(outputs, rescalings, strict=True))


def describe_probabilities(
    found: Logits, expected: Logits, features: Sequence[Feature], outputs: Sequence[Output]
) -> dict[str, Any] | None:
    """Return how far the probability of each of the original's predictions has moved, or None for a regression."""
    moves: list[float] = []
    tops: list[tuple[float, float]] = []
    agree: list[bool] = []
    for index, output in enumerate(outputs):
        choices = output.kind.choices(*(read_rows(logits, features, index, output) for logits in (found, expected)))
        for rows in zip(*choices, strict=True):
            after, before = (np.exp(row - np.logaddexp.reduce(row)) for row in rows)
            moves.append(abs(after[before.argmax()] - before.max()))
            tops.append((before.max(), after.max()))
            agree.append(before.argmax() == after.argmax())
    if not moves:
        return None
    shares = {threshold: (np.array(tops) > threshold).mean(axis=0).tolist() for threshold in SHOWN_THRESHOLDS}
    return {
        "mean_change": float(np.mean(moves)),
        "p95_change": float(np.percentile(moves, 95)),
        "above": [{"threshold": threshold, "original": a, "share": b} for threshold, (a, b) in shares.items()],
        "predictions": len(tops),
        "decisions": [_decisions(np.array(tops) > t, np.array(agree)) | {"threshold": t} for t in DECISION_THRESHOLDS],
    }


def _decisions(taken: np.ndarray, agree: np.ndarray) -> dict[str, float]:
    """Count what changes for a user who acts on a prediction only where it is `taken`: [predictions, both models]."""
    before, after = taken.T
    kinds = {"dropped": before & ~after, "added": after & ~before, "relabelled": before & after & ~agree}
    counts = {name: int(flags.sum()) for name, flags in kinds.items()}
    return {"original": int(before.sum()), **counts, "changed": sum(counts.values())}


def _read(found: Logits, expected: Logits, features: Sequence[Feature], index: int, output: Output) -> Sequence[Any]:
    """Return what to fit on in one output, for both models: a row for each softmax, or else all the values."""
    sides = [read_rows(logits, features, index, output) for logits in (found, expected)]
    if output.kind.rescaling in ("margin", "span"):
        return output.kind.choices(*sides)
    return [np.vstack(side) for side in sides] if output.kind.rescaling else sides


def _quantiles(ours: np.ndarray, theirs: np.ndarray, most: int = MOST_KNOTS) -> list[tuple[float, float]]:
    """Return the origin, then the means of both samples of positive values within each of a few quantile ranges."""
    if (size := min(len(ours), len(theirs))) < LEAST_VALUES:
        return [(0.0, 0.0), (1.0, 1.0)]
    count = int(np.clip(size // VALUES_A_KNOT, 1, most))
    means = ([part.mean() for part in np.array_split(np.sort(side), count)] for side in (ours, theirs))
    return [(0.0, 0.0), *zip(*means, strict=True)]


def _through(points: Sequence[tuple[float, float]], *, by_margin: bool = False) -> Rescaling | None:
    """Return the function through the points, in rising order, or None if it would change next to nothing."""
    xs, ys = np.array(points).T
    apart = np.r_[True, np.diff(xs) > 1e-3 * np.ptp(xs)]  # a step would only magnify rounding noise
    xs, ys = xs[apart], ys[apart]
    if len(xs) < 2 or np.abs(ys - xs).sum() <= NEGLIGIBLE * np.abs(ys).sum():
        return None
    slopes = np.diff(ys) / np.diff(xs)
    knots, bends = tuple(xs[1:-1].tolist()), tuple(np.diff(slopes).tolist())
    return Rescaling(float(slopes[0]), float(ys[0] - slopes[0] * xs[0]), knots, bends, by_margin)
