"""What can be a cascade, and the stages that a user names. Importing this does not load Paddle."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from compression_core.cascade.options import CascadeOptions
from compression_core.data.labels import are_placeholders, label_key, shown
from compression_core.errors import InputError
from compression_core.models.source import Source, open_source
from compression_core.options import Options
from slimline.data.task_data import TaskData

_PROBES = ["Plain words, CAPITALS, àccents, 中文 and 3.14!", ("One of a pair.", "The other one?")]


@dataclass(frozen=True)
class NamedStage:
    """A named stage, before its weights are read."""

    source: Source
    layers: int
    trains: bool


def default_length(options: Options, last: Source) -> int:
    """Return the model's own length. Named stages read the same token ids, so theirs is the shortest."""
    names = options.stage_names if isinstance(options, CascadeOptions) else ()
    others = [open_source(name, with_weights=False, dry_run=True) for name in names if name != last.name]
    return min(source.default_length for source in (last, *others))


def open_stages(data: TaskData, last: Source) -> tuple[NamedStage, ...]:
    """Return the named stages, if the task suits a cascade and they suit each other. `last` is already open."""
    options, head = data.options, data.task.head
    if not isinstance(options, CascadeOptions):
        return ()
    if not data.task.can_route or data.task.outputs[0].per_position:
        raise InputError(
            f"a cascade routes by the probability of one label, and this is {head.problem_type or 'another task'}; "
            "compress the model with --strategy auto instead"
        )
    stages = []
    for name, layers in zip(options.stage_names, options.stage_layers, strict=True):
        source = last
        if name != last.name:
            source = open_source(name, lower_case=options.do_lower_case, dry_run=options.dry_run)
        source = replace(source, head_kind=None) if head.fresh else source
        source.check_length(options.max_seq_length)
        _check_tokenizer(source, last)
        if trained := source.head_kind == head.kind:
            _check_head(source, head.labels)
        depth = len(source.encoder_config.heads)
        if layers not in (None, depth):
            _check_layers(source, layers)
        stages.append(
            NamedStage(source, layers or depth, options.do_train or not trained or layers not in (None, depth))
        )
    return tuple(stages)


def with_all_inputs(data: TaskData, stages: Sequence[NamedStage]) -> TaskData:
    """Return the data with every input that some stage takes."""
    names = (*data.signature.inputs, *(name for stage in stages for name in stage.source.input_names))
    return replace(data, signature=replace(data.signature, inputs=tuple(dict.fromkeys(names))))


def _check_tokenizer(source: Source, last: Source) -> None:
    def behaviour(of: Source) -> tuple[Any, ...]:
        typed = "token_type_ids" in source.input_names
        encodings = [(e.ids, e.type_ids if typed else None) for e in of.tokenizer.encode_batch(_PROBES)]
        return of.tokenizer.get_vocab(), encodings, of.pad_token_id, of.truncation_side

    if behaviour(source) != behaviour(last):
        raise InputError(
            f"{source.name} and {last.name} have different tokenizers, but all the stages of a cascade read the "
            "same token ids; use models that share one, or make the stages from one model with --model_name_or_path"
        )


def _check_head(source: Source, labels: Sequence[str]) -> None:
    if source.problem_type not in (None, "single_label_classification"):
        raise InputError(f"{source.name} is for {source.problem_type}, and a cascade gives one label; use another")
    unnamed = are_placeholders(source.labels) or are_placeholders(labels)
    alike = unnamed or [*map(label_key, source.labels)] == [*map(label_key, labels)]
    if len(source.labels) != len(labels) or not alike:
        raise InputError(
            f"{source.name} has the labels {shown(source.labels)}, but the cascade has {shown(labels)}; "
            "every stage needs the same labels in the same order, so name a model with those or with no head yet"
        )


def _check_layers(source: Source, layers: int | None) -> None:
    config = source.encoder_config
    if layers and layers > len(config.heads):
        raise InputError(f"{source.name} has {len(config.heads)} layers, not {layers}; lower --cascade_model_layers")
    if config.gates or config.first_layers:
        raise InputError(
            f"{source.name} has token pruning, so none of its layers can be removed; "
            f"give it all {len(config.heads)} in --cascade_model_layers"
        )
