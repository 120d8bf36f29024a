"""Take in a live network: PaddleNLP's, or a user's own around Paddle's `TransformerEncoder`."""

from __future__ import annotations

import copy
import hashlib
import inspect
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import nn
from tokenizers import Tokenizer

from compression_core.errors import InputError
from compression_core.models.backbone import Backbone, TaskNetwork
from compression_core.models.config import ACTIVATIONS, DEFAULTS, normalise
from compression_core.models.encoder import Encoder
from compression_core.models.encoder_config import EncoderConfig
from compression_core.models.exportable import make_exportable
from compression_core.models.families import HEAD_KINDS, OWN_NETWORK, Family, find_family
from compression_core.models.model import Model, as_outputs, evaluation_mode, load_weights, set_training, weights_of
from compression_core.models.source import Source, describe
from compression_core.models.tokenizer import finished, read_tokenizer
from compression_core.models.tokenizer_config import TokenizerConfig
from compression_core.task import Head


def adopt_network(
    network: nn.Layer, head: Head, tokenizer: Any = None, input_names: Sequence[str] | None = None
) -> Model:
    """Return a model, in evaluation mode, on a copy of `network` whose encoder is ours."""
    name = type(network).__name__
    encoders = [layer for layer in network.sublayers() if isinstance(layer, Encoder | nn.TransformerEncoder)]
    if len(encoders) != 1:
        raise InputError(
            f"{name} has {len(encoders)} encoders; it needs exactly one paddle.nn.TransformerEncoder, "
            "as PaddleNLP's BERT and ERNIE have; for its XLM-RoBERTa, save the model and pass the folder"
        )
    encoder = encoders[0]
    ours = copy.deepcopy(encoder) if isinstance(encoder, Encoder) else _converted(encoder, name)
    copied = copy.deepcopy(network, {id(encoder): ours})
    set_training(copied, False)
    source = _source_of(copied, ours, head, tokenizer)
    make_exportable(copied, source.family)
    names = tuple(input_names) if input_names else _accepted(copied, source.input_names)
    return Model(copied, head, replace(source, input_names=names, weights_digest=_digest(copied)))


def _converted(encoder: nn.TransformerEncoder, name: str) -> Encoder:
    """Return our encoder with the sizes and the weights of Paddle's."""
    layers, first = list(encoder.layers), encoder.layers[0]
    activation = getattr(first.activation, "__name__", str(first.activation)).lstrip("_")
    if activation not in ACTIVATIONS:
        raise InputError(f'{name}: the activation "{activation}" is not supported; use GELU or ReLU')
    if encoder.norm is not None and not isinstance(encoder.norm, nn.LayerNorm):
        raise InputError(f"{name}: the encoder ends in a {type(encoder.norm).__name__}; use a LayerNorm or none")
    config = EncoderConfig(
        hidden_size=first.self_attn.embed_dim,
        head_size=first.self_attn.head_dim,
        heads=tuple(layer.self_attn.num_heads for layer in layers),
        neurons=tuple(layer.linear1.weight.shape[1] for layer in layers),
        activation=ACTIVATIONS[activation],
        norm_epsilon=first.norm1._epsilon,
        pre_norm=first.normalize_before,
        final_norm=encoder.norm is not None,
        dropout=first.dropout1.p,
        attention_dropout=first.self_attn.dropout,
    )
    ours, weights = Encoder(config), weights_of(encoder)
    # An encoder that was made without biases gets ours, which are zeros.
    biases = {key: tensor.numpy() for key, tensor in ours.state_dict().items() if key.endswith(".bias")}
    if strays := sorted(weights.keys() - ours.state_dict().keys()):
        raise InputError(f"{name}: its encoder has weights that a plain one lacks, such as {strays[0]}")
    load_weights(ours, biases | weights)
    if not _agree(encoder, ours):
        raise InputError(
            f"{name}: its encoder computes something that Paddle's own does not; use plain "
            "TransformerEncoderLayers, all with the same activation and norms"
        )
    return ours


def _agree(encoder: nn.Layer, ours: Encoder) -> bool:
    """Return whether both give the same output, as a subclass or an edited layer might not."""
    shape = (1, 4, ours.config.hidden_size)
    probe = paddle.to_tensor(np.random.default_rng(0).standard_normal(shape, np.float32))
    with paddle.no_grad(), evaluation_mode(encoder), evaluation_mode(ours):
        wanted, found = (as_outputs(layer(probe, None))[0].numpy() for layer in (encoder, ours))
    return bool(np.abs(found - wanted).max() <= 1e-3 * np.abs(wanted).max())


def _source_of(network: nn.Layer, encoder: Encoder, head: Head, tokenizer: Any) -> Source:
    name = type(network).__name__
    family, config = _config_of(network, encoder)
    config.update(
        head_kind=head.kind if head.build else _built_in_kind(network, family) or name,
        labels=list(head.labels),
        problem_type=head.problem_type,
        head_settings=dict(head.settings),
        stack=asdict(encoder.config),
    )
    return describe(name, family, config, *_converted_tokenizer(tokenizer))


def _built_in_kind(network: nn.Layer, family: Family) -> str | None:
    """Return the kind of head from which `load_model` builds this very network. A subclass has none."""
    from paddlenlp import transformers

    if type(network) is TaskNetwork:
        return network.kind
    kinds = {getattr(transformers, f"{family.classes}For{kind}", None): kind for kind in HEAD_KINDS}
    return kinds.get(type(network))


def _config_of(network: nn.Layer, encoder: Encoder) -> tuple[Family, dict[str, Any]]:
    """Return the family and the config of the backbone around `encoder`, or what the layers show."""
    from paddlenlp import __version__, transformers

    tables = [layer for layer in network.sublayers() if isinstance(layer, nn.Embedding)]
    shown = {"vocab_size": max((table.weight.shape[0] for table in tables), default=2**31)}
    for layer in network.sublayers(include_self=True):
        if isinstance(layer, Backbone):
            return layer.family, {**vars(layer.config), "model_type": layer.family.name}
        if isinstance(layer, transformers.PretrainedModel) and getattr(layer, "encoder", None) is encoder:
            raw = {**layer.config.to_dict(), "paddlenlp_version": __version__}
            if family := find_family(type(layer).__name__.removesuffix("Model")):
                # What the layers do, which is not always what PaddleNLP's config says.
                raw["layer_norm_eps"] = layer.embeddings.layer_norm._epsilon
                raw["vocab_size"] = layer.embeddings.word_embeddings.weight.shape[0]
                return family, normalise(raw, family, type(layer).__name__)
            shown |= {key: raw[key] for key in DEFAULTS if raw.get(key) is not None}
    return OWN_NETWORK, {**DEFAULTS, **shown, "model_type": OWN_NETWORK.name}


def _converted_tokenizer(tokenizer: Any) -> tuple[Tokenizer | None, TokenizerConfig]:
    if tokenizer is None:
        return None, TokenizerConfig()
    if isinstance(tokenizer, Tokenizer):  # which does cut text by its own truncation
        padding, truncation = tokenizer.padding or {}, tokenizer.truncation or {}
        cut = truncation.get("max_length"), truncation.get("direction", "right")
        return finished(copy.deepcopy(tokenizer), "the tokenizer"), TokenizerConfig(padding.get("pad_token"), *cut)
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        converted, saved = read_tokenizer(Path(folder))
    # Settings that were changed after the tokenizer was made are not saved.
    length, types = int(min(tokenizer.model_max_length, 2**31)), "token_type_ids" in tokenizer.model_input_names
    return converted, TokenizerConfig(saved.pad_token, length, tokenizer.truncation_side, types)


def _accepted(network: nn.Layer, names: tuple[str, ...]) -> tuple[str, ...]:
    """Return those of the usual inputs that the network's `forward` takes."""
    parameters = inspect.signature(network.forward).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return names
    if "input_ids" not in parameters:
        raise InputError(f"{type(network).__name__}.forward has no `input_ids`; give its argument that name")
    wanted = ("input_ids", "attention_mask", "token_type_ids")
    required = {name for name, parameter in parameters.items() if parameter.default is parameter.empty}
    return tuple(name for name in wanted if name in parameters and (name in names or name in required))


def _digest(network: nn.Layer) -> str:
    digest = hashlib.sha256()
    for name, tensor in network.state_dict().items():
        digest.update(name.encode())
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()
