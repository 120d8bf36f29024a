"""Our options as PaddleNLP's training arguments: declaring them, parsing them and reading them back."""

from __future__ import annotations

import copy
import dataclasses
import typing
from dataclasses import dataclass, field, fields, make_dataclass
from enum import Enum
from typing import Any, Optional

import paddle
from paddlenlp import trainer

from compression_core.errors import InputError
from compression_core.options import CLASSIC_STRATEGY, Options
from compression_core.terminal import say, warn
from slimline.arguments import make_options

SCRIPT_OPTIONS = frozenset(
    {"model_name_or_path", "export_model_dir", "dataset", "train_file", "dev_file", "test_file"}
    | {"text_columns", "label_column", "max_train_samples", "max_eval_samples", "max_seq_length"}
    | {"do_lower_case", "config", "max_vocab_size", "model_revision", "model_subfolder"}
)
"""A trainer is handed its model and data, so these are left to the user's own dataclasses."""

_FOR_THE_CALLER = {"do_train", "do_eval", "do_export", "do_compress", "prune_embeddings"}

_OURS = {declared.name: declared for declared in fields(Options) if declared.name not in SCRIPT_OPTIONS}
_DEFAULTS = {name: declared.default for name, declared in _OURS.items()} | {"strategy": CLASSIC_STRATEGY}
_TRAINING = {declared.name: declared for declared in fields(trainer.TrainingArguments)}

_COMPRESSION = [name for name in _OURS if name not in _TRAINING]
_PADDLENLP_HAS = {"strategy", "do_compress", "prune_embeddings", "onnx_format", "input_infer_model_path"}
_PADDLENLP_HAS |= {"activation_quantize_type", "round_type", "bias_correction", "use_pact", "moving_rate"}
_ADDED = set(_COMPRESSION) - _PADDLENLP_HAS


def int_or_none(text: str) -> int | None:
    """Parse an entry of a list of counts, which may be None."""
    return None if text == "None" else int(text)


def _field(name: str, hint: Any, default: Any, text: str) -> tuple[str, Any, Any]:
    """Declare a field in the only spellings that PaddleNLP's parser knows: `list[X]` and `Optional[X]`."""
    metadata = {"help": text.replace("%", "%%")}
    kind: Any = next(iter(typing.get_args(hint)), hint)
    if typing.get_origin(hint) is tuple:
        entry: Any = int_or_none if kind is int else kind
        return name, list[entry], field(default_factory=lambda: list(default), metadata=metadata)
    return name, kind if default is not None else Optional[kind], field(default=default, metadata=metadata)  # noqa: UP045


def _derived_fields() -> list[tuple[str, Any, Any]]:
    """Return our options that `TrainingArguments` lacks, or has with another default."""
    hints = typing.get_type_hints(Options)
    return [
        _field(name, hints[name], _DEFAULTS[name], declared.metadata["help"])
        for name, declared in _OURS.items()
        if name not in _TRAINING or _TRAINING[name].default not in (declared.default, dataclasses.MISSING)
    ]


_Derived: Any = make_dataclass("_Derived", _derived_fields(), bases=(trainer.TrainingArguments,), repr=False)


@dataclass(repr=False)
class CompressionArguments(_Derived):
    """PaddleNLP's training arguments, with every option of ours that is not about files of data.

    The values are checked when `compress` or `quant` reads them, which never changes them.
    """

    def print_config(self, args: Any = None, key: str = "") -> None:
        """Show the compression options with their defaults resolved, or every field of `args`."""
        if args is None:
            key, values = key or "Compression", {name: self._resolved(name) for name in _COMPRESSION}
        elif dataclasses.is_dataclass(args):
            values = {declared.name: getattr(args, declared.name) for declared in fields(args)}
        else:
            values = vars(args)
        say("=" * 60)
        say(f"{key} Configuration Arguments".strip().center(60).rstrip())
        for name, value in {"paddle version": paddle.__version__, **values}.items():
            say(f"{name:<30}: {value}")
        say()

    def to_sanitized_dict(self) -> dict[str, Any]:
        """Return the values for `train` to log. VisualDL, its default logger, fails on a boolean."""
        values = super().to_sanitized_dict()
        return {name: str(value) if isinstance(value, bool) else value for name, value in values.items()}

    def _resolved(self, name: str) -> Any:
        if (value := getattr(self, name)) is not None:
            return value
        default = _DEFAULTS[name]
        return list(default) if isinstance(default, tuple) else default


class PdArgumentParser(trainer.PdArgumentParser):
    """PaddleNLP's parser. A flag that the user's own dataclass has, such as `--metric`, stays theirs."""

    def __init__(self, dataclass_types: Any, **settings: Any) -> None:
        kinds: list[Any] = [dataclass_types] if dataclasses.is_dataclass(dataclass_types) else list(dataclass_types)
        theirs = {f.name for kind in kinds if not issubclass(kind, CompressionArguments) for f in fields(kind)}
        if clashes := theirs & _ADDED:
            kinds = [_without(kind, clashes) if issubclass(kind, CompressionArguments) else kind for kind in kinds]
        super().__init__(kinds, **settings)


def _without(kind: Any, names: set[str]) -> type:
    """Return a dataclass that shows the parser fewer fields, and whose instances are plain ones of `kind`."""
    hints = typing.get_type_hints(kind)
    kept = [(f.name, hints[f.name], copy.copy(f)) for f in fields(kind) if f.name not in names]
    return make_dataclass(kind.__name__, kept, namespace={"__new__": lambda _, **values: kind(**values)}, init=False)


def read_options(args: Any, kind: type[Options], **overrides: Any) -> Options:
    """Return the options of class `kind` that `args` holds, and warn of those that compression ignores."""
    if not hasattr(args, "strategy"):
        raise InputError(f"the trainer's args are {type(args).__name__}; give it slimline.CompressionArguments")
    names = {declared.name for declared in fields(kind)} - SCRIPT_OPTIONS - _FOR_THE_CALLER
    values = {name: getattr(args, name, None) for name in names}
    values = {name: value.value if isinstance(value, Enum) else value for name, value in values.items()}
    values["strategy"] = values["strategy"] or CLASSIC_STRATEGY
    options = make_options(kind, values | {"do_compress": True} | overrides)
    if args.prune_embeddings:
        warn("--prune_embeddings is for your script, which calls cut_embeddings before it tokenises, not compress()")
    if args.max_evaluate_steps > 0:
        warn("compression scores all of eval_dataset, whatever --max_evaluate_steps is")
    if args.metric_for_best_model not in (None, "loss", "eval_loss"):
        warn("--metric_for_best_model is for train(); compression goes by --metric or custom_evaluate")
    # PaddleNLP fills in eval_steps from logging_steps, so that value says nothing of what the user wants.
    if options.trains and args.eval_steps not in (None, 0, args.save_steps, args.logging_steps):
        warn(f"--eval_steps is for train(); compression evaluates every --save_steps ({args.save_steps}) steps")
    return options
