"""A trainer's model, on a copy that the core can work on, with its task and the kinds of its outputs."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import paddle
from paddle import nn

from compression_core.batches import Signature
from compression_core.errors import InputError
from compression_core.models.adoption import adopt_network
from compression_core.models.families import HEAD_KINDS, OWN_NETWORK
from compression_core.models.model import Model, as_outputs, set_training
from compression_core.task import Head, Output
from compression_core.terminal import warn
from slimline.paddlenlp_compat.collation import Collation
from slimline.paddlenlp_compat.outputs import Returned, one_output_kind

_BUILT_IN_OUTPUTS = {
    "SequenceClassification": {"logits": "sequence"},
    "TokenClassification": {"logits": "token"},
    "QuestionAnswering": {"start_logits": "position", "end_logits": "position"},
}
_PROBLEM_TYPES = {
    "class": "single_label_classification",
    "multi_label": "multi_label_classification",
    "regression": "regression",
}


@dataclass(frozen=True)
class LiveModel:
    model: Model
    outputs: tuple[Output, ...]
    collation: Collation
    returned: Returned
    per_position: tuple[str, ...]  # the label fields with an entry for each token
    built_in: bool  # whether it is one of the three built-in tasks

    @property
    def parameters(self) -> list[str]:
        """The arguments of the original's `forward`, in order."""
        return list(self.collation.parameters)[1:]


def head_kind(network: nn.Layer) -> str | None:
    """Return the built-in head of which `network` is an instance."""
    theirs = [base for base in type(network).__mro__ if base.__module__.startswith("paddlenlp.transformers.")]
    return next((kind for base in theirs for kind in HEAD_KINDS if base.__name__.endswith(f"For{kind}")), None)


def adopt(trainer: Any, dataset: Any) -> LiveModel:
    """Return the trainer's model, as the batches of `dataset` show it. The trainer's own is only copied."""
    network = _eager_twin(trainer.model)
    model = _with_tokenizer(network, trainer.tokenizer)
    collation = Collation(trainer, dataset, model.source.pad_token_id)
    taken = collation.input_names
    if "attention_mask" not in taken and "attention_mask" in collation.parameters and head_kind(network):
        taken = (*taken, "attention_mask")
    names = tuple(dict.fromkeys(("input_ids", "attention_mask", *taken)))
    features = [collation.feature(dataset, row) for row in collation.probe_rows]
    batch = Signature(names, (), model.source.pad_token_id).collate([replace(f, targets={}) for f in features]).inputs
    returned = Returned(model, {name: batch[name] for name in taken}, len(collation.label_names))
    returned.confine(model.network, model.source.pad_token_id)

    tagging = any(form != "sequence" for form in returned.forms)
    per_position = tuple(name for name in collation.label_names if tagging and collation.follows_positions(name))
    kind = head_kind(network)
    if kind and tuple(_BUILT_IN_OUTPUTS[kind].values()) != returned.forms:
        kind = None  # a subclass that has made it another task
    outputs = _outputs(network, kind, returned, collation, dataset)
    head = Head(kind or type(network).__name__)
    if kind in ("SequenceClassification", "TokenClassification"):
        head = replace(head, labels=_label_list(trainer, returned.sizes[0]))
    if kind == "SequenceClassification":
        plain = type(network).__module__.startswith("paddlenlp.") and model.source.family is not OWN_NETWORK
        head = replace(head, problem_type=_PROBLEM_TYPES[outputs[0].kind.name], reads="first" if plain else "all")
    model = Model(model.network, head, replace(model.source, input_names=names))
    live = LiveModel(model, outputs, collation, returned, per_position, kind is not None)
    _check_same(live, network, model(batch))
    return live


def _eager_twin(network: nn.Layer) -> nn.Layer:
    """Return a copy in evaluation mode that shares the weights, without what an export left in the layers."""
    twin = copy.deepcopy(network, {id(tensor): tensor for tensor in network.state_dict().values()})
    for layer in twin.sublayers(include_self=True):
        if "forward" in layer._original_funcs:  # `to_static` replaced it
            vars(layer).pop("forward", None)
    set_training(twin, False)
    return twin


def _with_tokenizer(network: nn.Layer, tokenizer: Any) -> Model:
    head, names = Head(type(network).__name__), ("input_ids",)
    try:
        return adopt_network(network, head, tokenizer, names)
    except InputError as error:
        model = adopt_network(network, head, None, names)  # raises again, unless the tokenizer was the cause
        warn(f"best/ will have no tokenizer, since the trainer's cannot be converted: {error}")
        return model


def _outputs(
    network: nn.Layer, kind: str | None, returned: Returned, collation: Collation, dataset: Any
) -> tuple[Output, ...]:
    count = len(returned.forms)
    if kind:
        names = list(_BUILT_IN_OUTPUTS[kind])
    elif returned.keys:
        names = [returned.keys[index] for index in returned.places]
    else:
        names = ["logits"] if count == 1 else [f"logits_{index}" for index in range(count)]
    stated = getattr(getattr(network, "config", None), "problem_type", None)
    label_shapes = [collation.probe[name].shape[1:] for name in collation.label_names]
    outputs = []
    for name, form, size in zip(names, returned.forms, returned.sizes, strict=True):
        flags = [label for label in collation.label_names if collation.probe[label].shape[1:] == (size,)]
        multi_label = any(set(np.unique(collation.probe[label])) <= {0, 1} for label in flags)
        if form != "sequence":
            outputs.append(Output(name, form))
        elif stated == _PROBLEM_TYPES["multi_label"] and (kind or not label_shapes):
            outputs.append(Output(name, "multi_label"))
        elif size == 1:
            outputs.append(Output(name, one_output_kind(stated, collation, dataset)))
        elif stated == "regression":
            outputs.append(Output(name, "regression"))
        else:
            outputs.append(Output(name, "multi_label" if multi_label and stated is None else "class"))
    return tuple(outputs)


def _label_list(trainer: Any, count: int) -> tuple[str, ...]:
    """Return the labels' names by id: a data set's if it has them, and otherwise the model's."""
    lists = []
    for dataset in (trainer.train_dataset, trainer.eval_dataset):
        lists.append(getattr(dataset, "label_list", None))
        columns = getattr(dataset, "features", None) or {}
        column = columns.get("labels", columns.get("label"))
        lists.append(getattr(getattr(column, "feature", column), "names", None))
    by_id = {int(index): name for index, name in (trainer.model.config.id2label or {}).items()}
    lists += [[by_id[index] for index in sorted(by_id)], [f"LABEL_{index}" for index in range(count)]]
    return tuple(map(str, next(names for names in lists if names is not None and len(set(names)) == count)))


def _check_same(live: LiveModel, network: nn.Layer, found: list[np.ndarray]) -> None:
    """Raise unless our copy, on our batch, gives what the trainer's model gives on its collator's."""
    collation = live.collation
    with paddle.no_grad():
        result = network(**{name: paddle.to_tensor(collation.probe[name]) for name in collation.input_names})
    for output, ours, theirs in zip(live.outputs, found, live.returned.logits_among(as_outputs(result)), strict=True):
        wanted = theirs.numpy()
        for row, length in enumerate(collation.lengths):
            real = (row, slice(length)) if output.per_position else (row,)
            if not np.allclose(ours[real], wanted[real], atol=1e-3 * (1 + np.abs(wanted[real]).max())):
                raise InputError(
                    f"the output of {type(network).__name__} depends on a batch's padding, so no served model could "
                    "match it; have the collator give an attention_mask, and keep padding out of any pooling"
                )
