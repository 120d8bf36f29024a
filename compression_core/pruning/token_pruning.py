"""Token pruning: which tokens the later layers need, and the linear gates that tell them from the rest."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import paddle

from compression_core.batches import Batch
from compression_core.models.model import Model
from compression_core.pruning.activations import CachedBatch, hidden_states
from compression_core.pruning.gram import Gram, with_intercept
from compression_core.pruning.sublayers import Sublayer
from compression_core.task import Output

SHARES = np.geomspace(1, 0.1, 25)
"""The shares of the tokens that a gate may keep."""
MOST_GATES = 5
RISK_WEIGHT = 0.5  # of a token's own prediction, beside what it gives to the others
SPECIAL_TOKEN_IMPORTANCE = 10.0  # idle heads attend to [SEP], and no gradient shows what losing it would do
GRADIENT_SALIENCY, RISK_SALIENCY = 2.0, 8.0
RIDGE, NEWTON_STEPS = 300.0, 5


class TokenImportance:
    """How much a model needs each token of an activation cache that has gradient norms.

    A token matters to the others by the gradient at its hidden state. Where an output has a length axis, it also has a
    risk: the error in its own prediction if it were pruned.
    """

    def __init__(self, model: Model, outputs: Sequence[Output], cache: Sequence[CachedBatch]) -> None:
        self.model, self.cache = model, cache
        self._pools_all = not (model.head_reads_cls or any(output.per_position for output in outputs))
        batches = [cached.batch for cached in cache]
        self.risks = [np.zeros(len(cached.embedded)) for cached in cache]
        for index, output in enumerate(outputs):
            found = output.kind.token_risks([cached.logits[index] for cached in cache], [b.read for b in batches])
            for risks, values, batch in zip(self.risks, found, batches, strict=True):
                risks += values[batch.real]
        ids = [batch.inputs["input_ids"][batch.real] for batch in batches]
        self._is_special = [np.isin(part, ids[0][[0, batches[0].lengths[0] - 1]]) for part in ids]

    def gate_layers(self) -> list[int]:
        """Return the layers that may have a gate. After one layer, too little of a token has reached the others."""
        if self._pools_all:  # every token's own output counts, and nothing here measures by how much
            return list(self.model.config.gates)
        end = self.model.config.cls_only_from(self.model.head_reads_cls)
        spaced = {round(end * n / (MOST_GATES + 1)) for n in range(1, MOST_GATES + 1)}
        return sorted((spaced - {0, 1, end}) | {*self.model.config.gates})

    def before(self, layer: int) -> list[np.ndarray]:
        """Return, for each batch, the importance of each real token on its way into `layer`. The mean is about 1."""
        norms = self._gradient_norms(layer)
        for values, cached in zip(norms, self.cache, strict=True):  # or a few doubtful sequences would decide it all
            lengths = cached.batch.lengths
            values /= np.repeat(np.add.reduceat(values, cached.batch.starts) / lengths, lengths) ** 0.5 + 1e-20
        mean_norm, mean_risk = np.concatenate(norms).mean() + 1e-20, np.concatenate(self.risks).mean() + 1e-12
        return [
            np.where(special, SPECIAL_TOKEN_IMPORTANCE, norm / mean_norm + RISK_WEIGHT * risks / mean_risk)
            for norm, risks, special in zip(norms, self.risks, self._is_special, strict=True)
        ]

    def saliencies(self, layer: int) -> np.ndarray:
        """Return the saliency, in the units of OBS, of what a gate before `layer` drops at each of `SHARES`."""
        previous, risks = Sublayer(layer - 1, False), np.concatenate(self.risks)
        if risks.any():  # a pruned token's prediction is not certain either
            risks = np.maximum(risks - min(np.median(risks[risks > 0]), 0.1), 0)
        sums = np.vstack([cached.residuals[previous].sums for cached in self.cache[::4]]).astype(np.float32)
        each = GRADIENT_SALIENCY * np.median(sums.var(axis=0)) * np.concatenate(self._gradient_norms(layer)) ** 2
        each += RISK_SALIENCY * risks**2
        each[np.concatenate(self._is_special)] += each.mean() * SPECIAL_TOKEN_IMPORTANCE
        dropped = np.r_[0, np.cumsum(each[np.argsort(self._held_out_scores(layer))])]
        return dropped[np.round((1 - SHARES) * len(each)).astype(int)]

    def filler(self, survivors: Sequence[np.ndarray]) -> np.ndarray | None:
        """Return the hidden state that best stands for the tokens that are read but pruned, if there are any."""
        last, rows, weights = Sublayer(len(self.model.config.heads) - 1, False), [], []
        for cached, states, risks, alive in zip(self.cache, self._states(last), self.risks, survivors, strict=True):
            indices = cached.residuals[last].token_indices
            pruned = ~np.isin(indices, alive) & (risks[indices] > 0)
            rows.append(states[pruned])
            weights.append(np.sqrt(risks[indices][pruned]))  # so that its probability is about the mean of theirs
        if not len(tilt := np.concatenate(weights)):
            return None
        return np.average(np.vstack(rows), 0, np.minimum(tilt, np.quantile(tilt, 0.9))).astype(np.float32)

    def _held_out_scores(self, layer: int) -> np.ndarray:
        """Return every token's score from a gate before `layer` that was fitted to the other half of the batches."""
        previous = Sublayer(layer - 1, False)
        importance, states = self.before(layer), self._states(previous)
        indices = [cached.residuals[previous].token_indices for cached in self.cache]
        scores = [np.full(len(cached.embedded), -np.inf) for cached in self.cache]
        halves = [range(start, len(states), 2) for start in (0, 1)] if len(states) > 1 else [range(1)] * 2
        for fitted, held_out in (halves, halves[::-1]):
            targets = np.concatenate([importance[i][indices[i]] for i in fitted])
            gate = fit_gate(np.vstack([states[i] for i in fitted]), targets)
            for i in held_out:
                scores[i][indices[i]] = states[i] @ gate[:-1] + gate[-1]
        return np.concatenate(scores)

    def _gradient_norms(self, layer: int) -> list[np.ndarray]:
        norms = [np.zeros(len(cached.embedded)) for cached in self.cache]
        for values, cached in zip(norms, self.cache, strict=True):
            residuals = cached.residuals[Sublayer(layer - 1, False)]
            values[residuals.token_indices] = residuals.gradient_norms
        return norms

    def _states(self, sublayer: Sublayer) -> list[np.ndarray]:
        """Return the hidden states that leave a sublayer, for each batch. The last pass through any final norm."""
        states, encoder = [hidden_states(self.model, cached, sublayer) for cached in self.cache], self.model.encoder
        if encoder.norm is None or sublayer != Sublayer(len(encoder.layers) - 1, False):
            return states
        return [encoder.norm(paddle.to_tensor(rows)).numpy() for rows in states]


def fit_gate(states: np.ndarray, importance: np.ndarray) -> np.ndarray:
    """Return the weights, then the bias, of a score whose exponential predicts each state's importance.

    This is logistic regression between the tokens weighted by their importance and the tokens as they are.
    """
    centre, spread = states.mean(axis=0), states.std(axis=0) + 1e-6
    rows = with_intercept((states - centre) / spread)
    ridge, weights = np.r_[np.full(len(centre), RIDGE), 1e-3], np.zeros(rows.shape[1])
    for _ in range(NEWTON_STEPS):
        probabilities = (1 + np.tanh(rows @ weights.astype(np.float32) / 2)) / 2
        hessian = Gram(rows.shape[1])
        hessian.add(rows, (importance + 1) * probabilities * (1 - probabilities))
        gradient = (importance - (importance + 1) * probabilities).astype(np.float32) @ rows - ridge * weights
        weights += np.linalg.solve(hessian.total() + np.diag(ridge), gradient)
    scaled = weights[:-1] / spread
    return np.r_[scaled, weights[-1] - scaled @ centre].astype(np.float32)


def token_shares(model: Model, batches: Iterable[Batch]) -> list[float]:
    """Return the share of the tokens that reach each layer."""
    counts = np.zeros(len(model.config.heads) + 1)
    with model.tracing() as trace:
        for batch in batches:
            model(batch.inputs)
            counts += [len(packing.rows) for packing in trace.packings]
    return (counts[1:] / counts[0]).round(2).tolist()
