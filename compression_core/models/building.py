"""Building a network from a source's config and a head. Its backbone's weights are still to be set."""

from __future__ import annotations

from dataclasses import asdict, replace
from types import SimpleNamespace
from typing import Any

from paddle import nn

from compression_core.errors import InputError
from compression_core.models.backbone import Backbone, TaskNetwork
from compression_core.models.config import network_settings
from compression_core.models.encoder_config import EncoderConfig
from compression_core.models.model import Model, seeded, set_training
from compression_core.task import Head


def build_network(source: Any, head: Head) -> tuple[nn.Layer, str]:
    """Return the network, and the start of its backbone's weight names."""
    family, labels = source.family, head.labels or (source.labels if source.head_kind == head.kind else ())
    config = SimpleNamespace(**network_settings(source.config, family), num_labels=len(labels) or 1)
    config.pad_token_id = source.pad_token_id
    if head.build is None:
        backbone = Backbone(family, config, source.encoder_config, pooler="pooler" in family.sequence_head)
        return TaskNetwork(backbone, head.kind), f"{family.backbone_name}."
    backbone = Backbone(family, config, source.encoder_config, pooler=family.pooler)
    for layer in backbone.sublayers():
        layer._is_initialized = True  # or a head that extends PaddleNLP's `PretrainedModel` would reset the layer
    network = head.build(backbone)
    path = next((name for name, layer in network.named_sublayers() if layer is backbone), None)
    if path is None:
        raise InputError(f'the head "{head.kind}" must keep the model that `build` is given as a sublayer')
    return network, f"{path}."


def with_sizes(like: Model, encoder: EncoderConfig, sizes: dict[str, Any], seed: int = 0) -> Model:
    """Return a model with that one's tokenizer and kind of head, under a config with other `sizes`."""
    config = {**like.source.config, **sizes, "stack": asdict(encoder), "resized": True}
    source = replace(like.source, config=config, encoder_config=encoder)
    with seeded(seed):
        network, _ = build_network(source, like.head)
    set_training(network, False)
    return Model(network, like.head, source)
