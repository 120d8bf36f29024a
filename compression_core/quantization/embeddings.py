"""Storing every lookup table as one byte a value."""

from __future__ import annotations

from paddle import nn

from compression_core.models.model import Model
from compression_core.quantization.plan import Integers, to_integers


def integer_tables(model: Model) -> dict[str, Integers]:
    """Return each embedding layer's table with a step for each row.

    Tables enter no integer product, so they cannot saturate one and may use all of ±127.
    """
    return {
        name: to_integers(layer.weight.numpy(), 127, axis=1)
        for name, layer in model.network.named_sublayers()
        if isinstance(layer, nn.Embedding)
    }
