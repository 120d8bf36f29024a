"""Converting a copy of a trainer's model to ours, and inferring its task and the kinds of its outputs."""

from __future__ import annotations

import copy
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import paddle
from paddle import nn

from compression_core.batches import Signature
from compression_core.errors import InputError
from compression_core.models.adoption import adopt_network
from compression_core.models.families import HEAD_KINDS, OWN_NETWORK
from compression_core.models.model import Model, set_training
from compression_core.task import IGNORED, Head, Output
from compression_core.terminal import warn
from slimline.paddlenlp_compat.collation import Collation
from slimline.paddlenlp_compat.outputs import Level, OutputStructure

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
_LABEL_ROWS = 500  # enough to tell two classes from a regression


@dataclass(frozen=True)
class TrainerModel:
    """Our copy of a trainer's model, with how the original takes its batches and returns its outputs."""

    model: Model
    outputs: tuple[Output, ...]
    collation: Collation
    structure: OutputStructure
    token_labels: tuple[str, ...]  # the label fields with an entry for each token
    built_in: bool  # whether it is one of the three built-in tasks

    @property
    def parameters(self) -> list[str]:
        """The arguments of the original's `forward`, in order."""
        return list(self.collation.parameters)[1:]


def head_kind(network: nn.Layer) -> str | None:
    """Return the built-in head of which `network` is an instance."""
    theirs = [base for base in type(network).__mro__ if base.__module__.startswith("paddlenlp.transformers.")]
    return next((kind for base in theirs for kind in HEAD_KINDS if base.__name__.endswith(f"For{kind}")), None)


def convert_model(trainer: Any, dataset: Any) -> TrainerModel:
    """Return a copy of the trainer's model, with the inputs and outputs that the batches of `dataset` show."""
    network = _eager_copy(trainer.model)
    model, kind = _with_tokenizer(network, trainer.tokenizer), head_kind(network)
    pad_token_id = model.source.pad_token_id
    collation = Collation(trainer, dataset, pad_token_id)
    taken = collation.input_names
    if kind and "attention_mask" in collation.parameters and "attention_mask" not in taken:
        taken = (*taken, "attention_mask")
    input_names = tuple(dict.fromkeys(("input_ids", "attention_mask", *taken)))
    unlabelled = [replace(feature, targets={}) for feature in collation.probe_features]
    batch = Signature(input_names, (), pad_token_id).collate(unlabelled).inputs
    structure = OutputStructure(model, {name: batch[name] for name in taken}, len(collation.label_names))
    structure.patch(model.network, pad_token_id)

    if kind and tuple(_BUILT_IN_OUTPUTS[kind].values()) != structure.levels:
        kind = None  # a subclass that has made it another task
    stated = getattr(getattr(network, "config", None), "problem_type", None)
    if stated == _PROBLEM_TYPES["multi_label"] and (kind or not collation.label_names):
        output_kinds = ["multi_label" if level == "sequence" else level for level in structure.levels]
    else:
        shapes = zip(structure.levels, structure.sizes, strict=True)
        output_kinds = [_output_kind(level, size, stated, collation, dataset) for level, size in shapes]
    outputs = tuple(map(Output, _BUILT_IN_OUTPUTS[kind] if kind else structure.names, output_kinds))

    head = Head(kind or type(network).__name__)
    if kind in ("SequenceClassification", "TokenClassification"):
        head = replace(head, labels=_label_list(trainer, structure.sizes[0]))
    if kind == "SequenceClassification":
        plain = type(network).__module__.startswith("paddlenlp.") and model.source.family is not OWN_NETWORK
        head = replace(head, problem_type=_PROBLEM_TYPES[output_kinds[0]], reads="first" if plain else "all")
    model = Model(model.network, head, replace(model.source, input_names=input_names))
    has_tokens = any(output.per_position for output in outputs)
    token_labels = tuple(name for name in collation.label_names if has_tokens and collation.is_per_token(name))
    converted = TrainerModel(model, outputs, collation, structure, token_labels, kind is not None)
    _check_parity(converted, network, model(batch))
    return converted


def _eager_copy(network: nn.Layer) -> nn.Layer:
    """Return a copy in evaluation mode that shares the weights, without what an export left in the layers."""
    eager = copy.deepcopy(network, {id(tensor): tensor for tensor in network.state_dict().values()})
    for layer in eager.sublayers(include_self=True):
        if "forward" in layer._original_funcs:  # `to_static` replaced it
            vars(layer).pop("forward", None)
    set_training(eager, False)
    return eager


def _with_tokenizer(network: nn.Layer, tokenizer: Any) -> Model:
    """Return the network as our model, with the tokenizer if that can be converted."""
    head, names = Head(type(network).__name__), ("input_ids",)
    try:
        return adopt_network(network, head, tokenizer, names)
    except InputError as error:
        model = adopt_network(network, head, None, names)  # raises again, unless the tokenizer was the cause
        warn(f"best/ will have no tokenizer, since the trainer's cannot be converted: {error}")
        return model


def _output_kind(level: Level, size: int, stated: str | None, collation: Collation, dataset: Any) -> str:
    """Return the name of an output's kind. `stated`, the config's problem type, counts before the labels do."""
    if level != "sequence":
        return level
    if stated == "regression":
        return "regression"
    if size == 1:  # with two classes, the one output is a sigmoid's logit
        return "multi_label" if stated or _has_binary_labels(collation, dataset) else "regression"
    labels = [collation.probe[name] for name in collation.label_names]
    multi_hot = any(values.shape[1:] == (size,) and np.isin(values, (0, 1)).all() for values in labels)
    return "multi_label" if multi_hot and stated is None else "class"


def _has_binary_labels(collation: Collation, dataset: Any) -> bool:
    """Tell whether the labels that are one number a row are 0 and 1, with a few -1 for rows without a label."""
    names = [name for name in collation.label_names if collation.probe[name][0].size == 1]
    indices = np.random.default_rng(0).permutation(len(dataset))[: _LABEL_ROWS if names else 0]
    targets = [collation.feature(dataset, dataset[int(index)]).targets for index in indices]
    counts = Counter(row[name].item() for row in targets for name in names)
    is_binary = bool(counts.keys() & {0, 1}) and counts.keys() <= {0, 1, -1, IGNORED}
    return is_binary and 2 * counts[-1] <= min(counts[0], counts[1])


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


def _check_parity(converted: TrainerModel, network: nn.Layer, found: list[np.ndarray]) -> None:
    """Raise unless our copy, on our batch, gives what the trainer's model gives on its collator's."""
    collation = converted.collation
    with paddle.no_grad():
        result = network(**{name: paddle.to_tensor(collation.probe[name]) for name in collation.input_names})
    for output, ours, theirs in zip(converted.outputs, found, converted.structure.logits(result), strict=True):
        wanted = theirs.numpy()
        for row, length in enumerate(collation.lengths):
            real = (row, slice(length)) if output.per_position else (row,)
            if not np.allclose(ours[real], wanted[real], atol=1e-3 * (1 + np.abs(wanted[real]).max())):
                raise InputError(
                    f"the output of {type(network).__name__} depends on a batch's padding, so no served model could "
                    "match it; have the collator give an attention_mask, and keep padding out of any pooling"
                )
