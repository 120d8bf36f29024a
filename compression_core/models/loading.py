"""Build a model's network, and fill it with a checkpoint's weights."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import paddle
from paddle import Tensor

from compression_core.errors import InputError
from compression_core.models.adoption import adopt_network
from compression_core.models.building import build_network
from compression_core.models.exportable import make_exportable
from compression_core.models.families import HEAD_KINDS
from compression_core.models.model import Model, seeded, set_training
from compression_core.models.source import Source
from compression_core.models.weights import PRETRAINING_HEADS, as_float32
from compression_core.task import Head
from compression_core.terminal import warn

__all__ = ["adopt_network", "load_model"]

_REMEDY = "use the config and the weights that were saved together"
_ENCODER_WEIGHT = re.compile(r"encoder\.layers\..*(proj|linear\d|norm\d)\.weight$")


def load_model(source: Source, head: Head | None = None, seed: int = 0) -> Model:
    """Return the source's model in evaluation mode, with `head` or else its own. A new head is drawn from `seed`."""
    head = head or _trained_head(source)
    _check_head_fits(source, head)
    stored, file = source.weights(), source.adapter.file if source.adapter else source.weight_files()[0]
    with seeded(seed):
        network, prefix = build_network(source, head)
    state = network.state_dict()
    weights = {prefix + name: array for name, array in stored.bare.items()}
    required = [name for name in state if name.startswith(prefix) and not name.startswith(f"{prefix}pooler.")]
    if source.head_kind == head.kind:
        weights |= stored.head
        reads_pooler = head.build or "pooler" in source.family.head_steps(head.kind)
        required = [name for name in state if reads_pooler or not name.startswith(f"{prefix}pooler.")]
        if unused := [name for name in stored.head if name not in state and not name.startswith(PRETRAINING_HEADS)]:
            warn(
                f"{file}: a {head.kind} head has no place for {_listed(unused)}; they are left out, as in transformers"
            )
    elif head.build is None:
        weights |= {name: a for name, a in stored.head.items() if name.startswith(source.family.pretrained_head)}
    if missing := [name for name in required if name not in weights]:
        raise InputError(f"{file} lacks {_listed(missing)}; {_REMEDY}")
    essential = (f"{prefix}embeddings", f"{prefix}encoder.")
    if strays := [name for name in weights if name not in state and name.startswith(essential)]:
        raise InputError(f"{file}: the model has no place for {_listed(strays)}; {_REMEDY}")
    _fill(state, weights, file)
    make_exportable(network, source.family)
    set_training(network, False)
    return Model(network, head, source)


def _trained_head(source: Source) -> Head:
    if source.head_kind is None:
        raise InputError(f"{source.name} has no trained head; pass load_model a Head, which is then drawn at random")
    reads_first = source.head_kind == "SequenceClassification"
    return Head(source.head_kind, source.labels, source.problem_type, "first" if reads_first else "all")


def _check_head_fits(source: Source, head: Head) -> None:
    if head.build is None and head.kind not in HEAD_KINDS:
        raise InputError(
            f'"{head.kind}" is not a built-in head ({", ".join(HEAD_KINDS)}); pass a Head with its `build` function'
        )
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


def _fill(state: Mapping[str, Tensor], weights: Mapping[str, np.ndarray], file: Path) -> None:
    """Set each tensor that has a stored weight. Stop at one that is misshapen, quantised or not finite."""
    for name in sorted(state.keys() & weights.keys()):
        tensor, array = state[name], weights[name]
        if array.shape != (wanted := tuple(tensor.shape)):
            raise InputError(f"{file}: {name} has the shape {array.shape}, but the model needs {wanted}; {_REMEDY}")
        if paddle.is_floating_point(tensor) and array.dtype.char not in "efdH":
            raise InputError(f"{file}: {name} is stored as {array.dtype}; use the unquantised model")
        array = as_float32(array) if paddle.is_floating_point(tensor) else np.array(array)
        if not np.isfinite(array).all():
            raise InputError(
                f"{file}: {name} holds NaN or infinite values, so the file is corrupt or its training diverged; "
                "copy it again, or use an earlier checkpoint"
            )
        tensor.set_value(array)
    if blank := [name for name, array in weights.items() if _ENCODER_WEIGHT.search(name) and not array.any()]:
        warn(f"{file}: nothing but zeros in {_listed(blank, 2)}, so the file may be corrupt; copy it again")


def _listed(names: Collection[str], most: int = 6) -> str:
    return ", ".join(list(names)[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
