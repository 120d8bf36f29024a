"""The width-elastic supernet (once-for-all, OFA): one set of weights that runs at any width."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction

from paddle import nn
from paddleslim.nas.ofa.layers import SuperLinear

from compression_core.models.encoder_config import EncoderConfig
from compression_core.models.model import Model, replace_sublayer
from compression_core.pruning.surgery import config_at_width


@contextmanager
def elastic(model: Model, width: Fraction, full: EncoderConfig | None = None) -> Iterator[None]:
    """Inside the block, the model runs on its leading heads and neurons, and trains only those.

    Its linear layers give way to elastic ones over the same parameters, and come back on any exit.
    `full` is the config of which `width` is a share, if the model is already narrower than that.
    """
    config, encoder = config_at_width(full or model.config, width), model.encoder
    outputs: dict[str, int] = {}
    for index, (heads, neurons) in enumerate(zip(config.heads, config.neurons, strict=True)):
        if heads:
            outputs |= {f"layers.{index}.self_attn.{p}_proj": heads * config.head_size for p in "qkv"}
            outputs[f"layers.{index}.self_attn.out_proj"] = config.hidden_size
        if neurons:
            outputs |= {f"layers.{index}.linear1": neurons, f"layers.{index}.linear2": config.hidden_size}
            outputs |= {f"layers.{index}.linear1_gate": neurons} if config.gated_ffn else {}
    layers = dict(encoder.named_sublayers())
    try:
        for name, size in outputs.items():
            replace_sublayer(encoder, name, _elastic_linear(layers[name], size))
        yield
    finally:
        for name in outputs:
            replace_sublayer(encoder, name, layers[name])


def _elastic_linear(linear: nn.Linear, outputs: int) -> SuperLinear:
    """Return a layer over the first `outputs` columns of `linear`, and as many rows as its input has."""
    layer = SuperLinear(1, 1, weight_attr=nn.initializer.Constant(0.0))
    layer.weight, layer.bias = linear.weight, linear.bias
    layer.forward = functools.partial(layer.forward, channel=outputs)
    return layer
