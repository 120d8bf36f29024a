"""Pruning without training: rank heads and neurons by OBS, keep those that are worth their FLOPs, and reconstruct."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from compression_core.batches import Batch, Signature
from compression_core.errors import InputError
from compression_core.models.model import Model
from compression_core.pruning.fisher import measure_fisher
from compression_core.pruning.flops import FlopCounter, allocate
from compression_core.pruning.hidden_size import can_project, principal_directions, project
from compression_core.pruning.obs import RemovalOrder, removal_order
from compression_core.pruning.reconstruction import reconstruct
from compression_core.pruning.sublayers import Sublayer, sublayers
from compression_core.pruning.surgery import keep_units, with_cls_layers, with_gates
from compression_core.pruning.token_pruning import TokenImportance
from compression_core.task import Output

NEURON_MULTIPLE = 64  # FFN sizes are multiples of this, which the integer kernels run fastest


def prune(
    model: Model,
    batches: Iterable[Batch],
    keep_flops: float,
    outputs: Sequence[Output] = (),
    *,
    hidden_size: int | None = None,
) -> Model:
    """Return a copy with at most `keep_flops` of the encoder's FLOPs, and with a smaller `hidden_size` if one is given.

    Only a custom head needs its `outputs` named.
    """
    if not 0 < keep_flops <= 1:
        raise InputError(f"keep_flops is {keep_flops}, outside (0, 1]; to keep half of the FLOPs, pass 0.5")
    if hidden_size is not None and not 2 < hidden_size < model.config.hidden_size:
        raise InputError(f"hidden_size is {hidden_size}; pass one from 3 to {model.config.hidden_size - 1}")
    if hidden_size and not can_project(model):
        raise InputError("the hidden size is pruned only in a model from load_model that keeps all its tokens")
    pruner = Pruner(model, outputs or Signature.of(model).outputs, batches)
    sizes = pruner.sizes_within(keep_flops, hidden_size)
    return pruner.narrow(sizes, hidden_size)[0] if hidden_size else pruner.prune(sizes)


class Pruner:
    """Measures a model once, on batches that need no labels, and can then prune it to any sizes."""

    def __init__(self, model: Model, outputs: Sequence[Output], batches: Iterable[Batch]) -> None:
        self.model, self.outputs, config = model, outputs, model.config
        factors, self.cache = measure_fisher(model, outputs, batches)
        if not self.cache:
            raise InputError("pruning needs at least one batch of text")
        lengths = np.concatenate([cached.batch.lengths for cached in self.cache])
        self.flops = FlopCounter.for_lengths(lengths, model.head_reads_cls)
        self.orders: dict[Sublayer, RemovalOrder] = {}
        self._gradients = {sublayer: fisher.gradients for sublayer, fisher in factors.items()}
        for sublayer in list(factors):
            fisher = factors.pop(sublayer)
            weight = sublayer.projection(model.encoder.layers[sublayer.layer]).weight.numpy()
            multiple = int(np.clip(sublayer.count(config) // 128 * 8, 4, NEURON_MULTIPLE))
            self.orders[sublayer] = removal_order(
                fisher.input_covariance(),
                weight,
                fisher.gradients.total(),
                sublayer.unit_size(config),
                1 if sublayer.is_attention else multiple,
            )

    @cached_property
    def token_importance(self) -> TokenImportance:
        return TokenImportance(self.model, self.outputs, self.cache)

    def prune(
        self, sizes: Mapping[Sublayer, int], cls_layers: int = 0, token_shares: Mapping[int, float] | None = None
    ) -> Model:
        """Return a reconstructed copy with those sizes, and at least so many layers that update only [CLS].

        With `token_shares`, new gates stand before those layers, and keep those shares of the tokens.
        """
        config, pruned = self.model.config, self._keep_units(sizes)
        if cls_layers > config.first_layers:
            pruned = with_cls_layers(pruned, cls_layers)
        if token_shares:
            gated = with_gates(pruned, token_shares)
            return reconstruct(gated, self.model, self.cache, token_shares, self.token_importance)
        return pruned if pruned.config == config else reconstruct(pruned, self.model, self.cache)

    def narrow(self, sizes: Mapping[Sublayer, int], hidden_size: int) -> tuple[Model, np.ndarray]:
        """Return a reconstructed copy with those sizes, and the projection onto its hidden states."""
        gradients = {sublayer: gram.total() for sublayer, gram in self._gradients.items()}
        projection = principal_directions(self.model, self.cache, gradients, hidden_size)
        return project(self._keep_units(sizes), self.model, self.cache, projection), projection

    def sizes_within(
        self, keep_flops: float, hidden_size: int | None = None, flops: FlopCounter | None = None
    ) -> dict[Sublayer, int]:
        """Return the best sizes that keep that share of the FLOPs, at `hidden_size` or else at the model's own."""
        config, flops = self.model.config, flops or self.flops
        narrowed = replace(config, hidden_size=hidden_size or config.hidden_size)
        costs = {sublayer: flops.of_unit(sublayer, narrowed) for sublayer in self.orders}
        return allocate(self.orders, costs, keep_flops * flops.total(config))

    def _keep_units(self, sizes: Mapping[Sublayer, int]) -> Model:
        config = self.model.config
        kept = [self.orders[s].kept(sizes[s]) if s in sizes else np.arange(s.count(config)) for s in sublayers(config)]
        return keep_units(self.model, kept[::2], kept[1::2])
