"""Build a network around our stack, and fill it with a checkpoint's weights."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddlenlp import transformers

from compression_core.errors import InputError
from compression_core.models.adoption import adopt_network
from compression_core.models.config import DEFAULTS, SIZES
from compression_core.models.encoder import Encoder
from compression_core.models.exportable import make_exportable
from compression_core.models.families import HEAD_KINDS
from compression_core.models.model import Model, seeded, set_training
from compression_core.models.source import Source
from compression_core.models.weights import PRETRAINING_HEADS, as_float32
from compression_core.task import Head
from compression_core.terminal import warn

__all__ = ["adopt_network", "load_model"]


def load_model(source: Source, head: Head, seed: int = 0) -> Model:
    """Return the source's model, in evaluation mode. A head that it lacks is initialised from `seed`."""
    if source.encoder_config.first_layers and head.reads != "first":
        raise InputError(
            f"the last layers of {source.name} compute only the first token, and a {head.kind} head reads them all; "
            "start from the model that it was made from"
        )
    if source.encoder_config.gates and (source.head_kind != head.kind or head.fresh):
        raise InputError(
            f"{source.name} drops the tokens that its own head does not need, so it cannot take a new one; "
            "start from the model that it was made from"
        )
    stored, file = source.weights(), source.adapter.file if source.adapter else source.weight_files()[0]
    with seeded(seed):
        network, prefix = _build(source, head)
    state = network.state_dict()
    weights = {prefix + name: array for name, array in stored.bare.items()}
    optional = {name for name in state if name.startswith(f"{prefix}pooler.")}
    if source.head_kind == head.kind:
        weights |= stored.head
        if head.kind == "SequenceClassification" or head.build:
            optional = set()
        if unused := [n for n in stored.head if n not in state and not n.startswith(PRETRAINING_HEADS)]:
            warn(
                f"{file}: a {head.kind} head has no place for {_listed(unused)}; they are left out, as in transformers"
            )
    else:
        optional |= {name for name in state if not name.startswith(prefix)}
    essential = (f"{prefix}embeddings", f"{prefix}encoder.")
    strays = [name for name in weights if name not in state and name.startswith(essential)]
    _check(str(file), state, weights, optional, strays)
    for name, tensor in state.items():
        if name in weights:
            array = weights.pop(name)
            tensor.set_value(as_float32(array) if paddle.is_floating_point(tensor) else np.array(array))
    make_exportable(network, source.family)
    set_training(network, False)
    return Model(network, head, source)


def _build(source: Source, head: Head) -> tuple[nn.Layer, str]:
    """Return the network, and the start of its bare model's weight names."""
    config = _skeleton_config(source, head)
    if head.build is None:
        built_in = getattr(transformers, f"{source.family.classes}For{head.kind}", None)
        if built_in is None or head.kind not in HEAD_KINDS:
            raise InputError(
                f"PaddleNLP has no {head.kind} head for {source.family.name}; use another model, or give "
                "the task's head a `build` function"
            )
        network = built_in(config)
        bare = getattr(network, network.base_model_prefix)
        _flesh_out(bare, source)
    else:
        bare = getattr(transformers, f"{source.family.classes}Model")(config)
        _flesh_out(bare, source)
        for layer in bare.sublayers():
            layer._is_initialized = True  # or a head of PaddleNLP's kind would draw its weights again
        network = head.build(bare)
    path = next((name for name, layer in network.named_sublayers() if layer is bare), None)
    if path is None:
        raise InputError(f'the head "{head.kind}" must keep the model that `build` is given as a sublayer')
    return network, f"{path}."


def _skeleton_config(source: Source, head: Head) -> Any:
    """Return a config with no layers and almost no words, for which random initialisation takes no time."""
    values = {key: source.config[key] for key in (*SIZES, *DEFAULTS, *source.family.defaults)}
    values.update(
        vocab_size=source.pad_token_id + 1,
        num_hidden_layers=0,
        intermediate_size=1,
        hidden_act=source.config["head_act"],
        pad_token_id=source.pad_token_id,
        num_labels=len(head.labels) or (len(source.labels) if source.head_kind == head.kind else 0) or 1,
    )
    return getattr(transformers, f"{source.family.classes}Model").config_class(**values)


def _flesh_out(bare: nn.Layer, source: Source) -> None:
    """Give a skeleton its embedding matrix and our stack, both of zeros."""
    embeddings = bare.embeddings
    size = source.config["vocab_size"], embeddings.word_embeddings.weight.shape[1]
    # With no `padding_idx`, which paddle2onnx cannot convert. Nothing reads a padded position.
    embeddings.word_embeddings = nn.Embedding(*size, weight_attr=nn.initializer.Constant(0.0))
    embeddings.layer_norm._epsilon = source.config["layer_norm_eps"]
    bare.encoder = Encoder(source.encoder_config)
    for name in source.family.unused_layers:
        delattr(bare, name)
    bare.config.update({key: source.config[key] for key in (*SIZES, "intermediate_size", "hidden_act")})


def _check(
    file: str,
    state: Mapping[str, Any],
    weights: Mapping[str, np.ndarray],
    optional: Collection[str],
    strays: Collection[str],
) -> None:
    """Stop unless every weight that matters has its place, and every place its weight."""
    remedy = "use the config and the weights that were saved together"
    if missing := [name for name in state if name not in weights and name not in optional]:
        raise InputError(f"{file} lacks {_listed(missing)}; {remedy}")
    if strays:
        raise InputError(f"{file}: the model has no place for {_listed(strays)}; {remedy}")
    for name in sorted(state.keys() & weights.keys()):
        found, wanted = weights[name].shape, tuple(state[name].shape)
        if found != wanted:
            raise InputError(f"{file}: {name} has the shape {found}, but the model needs {wanted}; {remedy}")
        if paddle.is_floating_point(state[name]) and weights[name].dtype.char not in "efdH":
            raise InputError(f"{file}: {name} is stored as {weights[name].dtype}; use the unquantised model")
        if paddle.is_floating_point(state[name]) and not np.isfinite(as_float32(weights[name])).all():
            raise InputError(
                f"{file}: {name} holds NaN or infinite values, so the file is corrupt or its training diverged; "
                "copy it again, or use an earlier checkpoint"
            )
    stack = (name for name in weights if re.search(r"encoder\.layers\..*(proj|linear\d|norm\d)\.weight$", name))
    if blank := [name for name in stack if not weights[name].any()]:
        warn(f"{file}: nothing but zeros in {_listed(blank, 2)}, so the file may be corrupt; copy it again")


def _listed(names: Collection[str], most: int = 6) -> str:
    return ", ".join(list(names)[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
