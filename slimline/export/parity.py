"""Checking a saved model against the model that it came from."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from compression_core.batches import Logits, Runner, Signature, length
from compression_core.errors import CheckError
from compression_core.models.model import Model
from compression_core.task import Feature
from slimline.evaluation.logits import by_output

TOLERANCE = 1e-5
"""Relative to the largest logit, and absolute as well, since logits pass through zero."""

FLOAT_NOISE = 1e-4
"""In place of `rounding_noise`, for a float model on long rows."""

PERTURBATIONS, LEEWAY = 4, 4.0
"""A float model may also differ by `LEEWAY` times the most that perturbing its weights' last bits moves it."""

_LENGTHS = ((11,), (4, 19, 7), (33, 12, 40, 26))


def rounding_noise(error: float) -> float:
    """Return how far two runtimes may differ on a spec that leaves the relative `error` in the logits."""
    return max(2 * error, 0.02)


class Parity:
    """Compares runners on three small batches of different sizes and lengths, two of them padded."""

    def __init__(self, signature: Signature, features: Sequence[Feature]) -> None:
        self.signature = signature
        longest = itertools.cycle(sorted(features, key=length, reverse=True)[:8])
        self.groups = [[_truncated(next(longest), size) for size in sizes] for sizes in _LENGTHS]

    def run(self, runner: Runner) -> Logits:
        return [logits for group in self.groups for logits in self.signature.run(runner, group, len(group))]

    def check(
        self,
        what: str,
        runner: Runner,
        expected: Logits,
        rounding_noise: float | None = None,
        source: Model | None = None,
    ) -> float:
        """Run the three batches, and compare the result with `expected`.

        Training can leave a row so ill-conditioned that no two runtimes agree on it. A float `source` shows which.
        """
        try:
            found = self.run(runner)
        except Exception as error:
            raise CheckError(f"{what} does not run as the model that it came from does: {error}") from error
        try:
            return self.compare(what, found, expected, rounding_noise)
        except CheckError:
            if source is None or rounding_noise is not None:
                raise
        return self.compare(what, found, expected, None, self._leeway(source))

    def _leeway(self, model: Model) -> list[np.ndarray]:
        """Return, for each output, a column of what its rows may differ by beyond the tolerance."""
        perturbed, random, found = model.copy(), np.random.default_rng(0), [self.run(model.at_every_position)]
        for _ in range(PERTURBATIONS):
            for ours, theirs in zip(perturbed.network.parameters(), model.network.parameters(), strict=True):
                away = random.integers(-1, 2, theirs.shape, np.int8) * np.finfo(np.float32).eps
                ours.set_value(theirs.numpy() * (1 + away))
            found.append(self.run(perturbed.at_every_position))
        runs = map(np.stack, zip(*(by_output(logits, self.signature.outputs) for logits in found), strict=True))
        return [LEEWAY * np.abs(rows - rows[0]).max(axis=(0, 2))[:, None] for rows in runs]

    def compare(
        self,
        what: str,
        found: Logits,
        expected: Logits,
        rounding_noise: float | None,
        leeway: Sequence[np.ndarray] = (),
    ) -> float:
        """Return the largest difference, and raise if the logits are not those of the same model.

        Where activations are rounded, a last-bit difference can move a value to the next code. Then the
        median row may differ by `rounding_noise`, as a share of how much the logits vary.
        """
        outputs = self.signature.outputs
        largest = 0.0
        matrices = by_output(found, outputs), by_output(expected, outputs), leeway or [np.zeros(1)] * len(outputs)
        for output, ours, theirs, slack in zip(outputs, *matrices, strict=True):
            if ours.shape != theirs.shape:
                raise CheckError(f"{what} gives logits of shape {ours.shape}, not {theirs.shape}")
            if not np.isfinite(theirs).all():
                raise CheckError(
                    f"{what} cannot be checked, since the model itself gives NaN or infinite logits: its weights are "
                    "corrupt, or training diverged and needs a lower --learning_rate"
                )
            differences = np.abs(ours - theirs)
            close = (differences - slack).max() <= TOLERANCE * (1 + np.abs(theirs).max())
            if rounding_noise is not None and np.isfinite(differences).all():
                # The values that a regressor gives a few rows may happen to be alike, so their magnitude is the unit.
                spread = np.abs(theirs).max() if theirs.shape[1] == 1 and not output.per_position else theirs.std()
                close = close or np.median(np.sqrt(np.mean(differences**2, axis=1))) <= rounding_noise * spread
            if not close:
                raise CheckError(
                    f"{what} differs from the model that it came from, by up to {differences.max():.3g} in a logit"
                )
            largest = max(largest, float(differences.max()))
        return largest


def _truncated(feature: Feature, size: int) -> Feature:
    return Feature(0, {name: values[:size] for name, values in feature.inputs.items()})
