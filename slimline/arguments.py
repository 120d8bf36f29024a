"""Turning a command line, a JSON file or keyword arguments into options."""

from __future__ import annotations

import argparse
import json
import os
import typing
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from compression_core.errors import InputError
from compression_core.options import CLASSIC_STRATEGY, Options, suggestion, usable_cores

AnyOptions = TypeVar("AnyOptions", bound=Options)

_TRUTHS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)
_ASK_FOR_COMPRESSION = {
    *("strategy", "max_metric_drop", "width_mult_list", "algo_list", "batch_size_list", "batch_num_list"),
    *("weight_quantize_type", "max_class_drop", "max_logit_error", "activation_quantize_type", "round_type"),
    *("bias_correction", "input_infer_model_path", "onnx_format", "use_pact", "moving_rate"),
    *("embedding_quantize_type", "smooth_outliers", "keep_flops", "time_budget", "target_speedup"),
    *("student", "plan"),
}
# Without --strategy, the first group that holds one of the given options chooses it.
_IMPLIED_STRATEGIES = {
    "ptq": {"input_infer_model_path"},
    CLASSIC_STRATEGY: {"width_mult_list", "algo_list", "batch_size_list", "batch_num_list", "use_pact", "moving_rate"},
    "prune+ptq": {"keep_flops"},
}
# PaddleNLP's options that have one setting here, which a command line may spell out, and why.
_FIXED: dict[str, tuple[tuple[Any, ...], str]] = {
    "overwrite_cache": ((False, True), ""),  # no tokenised data is cached, so both are true of what happens
    "preprocessing_num_workers": ((1,), "rows are tokenised as they are drawn, in this process"),
    "dataloader_num_workers": ((0,), "rows are tokenised as they are drawn, in this process"),
    "remove_unused_columns": ((True,), "the model is fed only the inputs that it takes"),
    "label_names": ((), "--label_column names the labels in a file"),
    "eval_steps": ((), "dev is scored every --save_steps steps"),
    "resume_from_checkpoint": ((), "the same command resumes an unfinished run by itself"),
}
_FILES = str | tuple[str, ...] | None  # one name stays a text, and none is split at its spaces
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors are ours, and which takes no abbreviations."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; --help lists the options")


def positive(text: str) -> int:
    """An argument type: a whole number above zero."""
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_serving_arguments(parser: Parser) -> None:
    """Add the arguments of every tool that runs a served folder."""
    parser.add_argument("--text_columns", nargs="+", default=(), help="the text columns, where a file is ambiguous")
    parser.add_argument("--batch_size", type=positive, default=32, help="sequences in a batch (default: 32)")
    parser.add_argument("--threads", type=positive, default=usable_cores(), help="default: all usable cores")
    parser.add_argument("--task_folder", type=Path, help="the task's folder, if it is one of your own")


def add_scoring_arguments(parser: Parser) -> None:
    """Add the arguments of every tool that scores a served folder on a file."""
    parser.add_argument("--dev_file", nargs="+", required=True, help="files or glob patterns to score on")
    parser.add_argument("--label_column", help="the label column, where the file is ambiguous")
    parser.add_argument("--max_eval_samples", type=positive, help="use a seeded random sample of the dev file")
    parser.add_argument("--seed", type=int, default=42, help="seeds that sample (default: 42)")
    parser.add_argument("--output_file", type=Path, help="also write the results there, as JSON")


def parse_options(kind: type[AnyOptions], argv: Sequence[str], description: str | None = None) -> AnyOptions:
    """Return the options on a command line, which may start with a JSON file that the rest overrides."""
    parser = Parser(
        description=description,
        usage="%(prog)s [OPTIONS.json] --model_name_or_path MODEL --train_file FILE --output_dir FOLDER ...",
        argument_default=argparse.SUPPRESS,
    )
    hints = typing.get_type_hints(kind)
    for declared in fields(kind):
        _add_argument(parser, declared, hints[declared.name])
    for name in _FIXED:
        parser.add_argument(f"--{name}", nargs="?", const=True, help=argparse.SUPPRESS)
    stored: dict[str, Any] = {}
    if argv and argv[0].endswith(".json") and not argv[0].startswith("-"):
        stored, argv = _read_json(Path(argv[0])), argv[1:]
    given, unknown = parser.parse_known_args(argv)
    if unknown:
        word = unknown[0].split("=")[0]
        parser.error(f"unknown option {word}{suggestion(word, [f'--{name}' for name in hints])}")
    values = vars(given)
    if "strategy" in values:
        values["strategy"] = " ".join(values["strategy"])
    return make_options(kind, stored | values)


def make_options(kind: type[AnyOptions], values: Mapping[str, Any]) -> AnyOptions:
    """Return options from loosely typed values. None, or an empty list, means the default."""
    hints = typing.get_type_hints(kind)
    converted = {}
    for name, value in values.items():
        if name in _FIXED:
            _check_fixed(name, value)
            continue
        if name not in hints:
            raise InputError(f"unknown option {name}{suggestion(name, hints)}")
        if value is not None and (typed := _convert(name, value, hints[name])) != ():
            converted[name] = typed
    if converted.keys() & _ASK_FOR_COMPRESSION:
        converted.setdefault("do_compress", True)
    implied = [strategy for strategy, names in _IMPLIED_STRATEGIES.items() if converted.keys() & names]
    if implied and kind.strategy == Options.strategy:  # a command with a default of its own keeps it
        converted.setdefault("strategy", implied[0])
        if implied[0] == CLASSIC_STRATEGY and "keep_flops" in converted and values.get("strategy") is None:
            converted["strategy"] = f"prune+{CLASSIC_STRATEGY}"
    return kind(**converted)


def _check_fixed(name: str, value: Any) -> None:
    allowed, reason = _FIXED[name]
    if value is not None and not (allowed and _convert_entry(name, value, type(allowed[0])) in allowed):
        raise InputError(f"--{name} {value} cannot be honoured: {reason}; leave it out")


def _add_argument(parser: Parser, declared: Any, hint: Any) -> None:
    name, default = declared.name, declared.default
    text = declared.metadata.get("help", "")
    if len(choices := declared.metadata.get("choices", ())) > 1:
        text += f": {', '.join(map(str, choices))}"
    if default not in (None, "", ()) and default is not False:
        text += f" (default: {' '.join(map(str, default)) if isinstance(default, tuple) else default})"
    text = text.replace("%", "%%")
    if hint is bool:
        parser.add_argument(f"--{name}", nargs="?", const=True, metavar="BOOL", help=text)
        if default:
            parser.add_argument(f"--no_{name}", action="store_false", dest=name, help=f"--{name} false")
    elif typing.get_origin(hint) is tuple or hint == _FILES or name == "strategy":
        parser.add_argument(f"--{name}", nargs="+", metavar="X", help=text)
    else:
        parser.add_argument(f"--{name}", metavar="X", help=text)


def _convert(name: str, value: Any, hint: Any) -> Any:
    entry_kind = next(iter(typing.get_args(hint)), hint)  # of `int | None` and `tuple[int, ...]` alike
    entries = value if isinstance(value, list | tuple) else [value]
    if hint == _FILES:
        names = tuple(_convert_entry(name, entry, str) for entry in entries)
        return names[0] if len(names) == 1 else names
    if typing.get_origin(hint) is not tuple:
        return _convert_entry(name, value, entry_kind)
    if not name.endswith("_columns"):  # a column's name may hold spaces, or be "None"
        words = [word for entry in entries for word in str(entry).split()]
        if name == "batch_num_list":
            words = ["0" if word == "None" else word for word in words]
        entries = [] if words == ["None"] else words
    return tuple(_convert_entry(name, entry, entry_kind) for entry in entries)


def _convert_entry(name: str, value: Any, kind: type) -> Any:
    try:
        if not isinstance(value, str | int | float | os.PathLike):
            raise ValueError(value)
        return _TRUTHS[str(value).lower()] if kind is bool else kind(str(value))
    except (KeyError, ValueError):
        raise InputError(f"--{name} is {value!r}; it must be {_KINDS[kind]}") from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: cannot read the options file ({error.strerror}); check the path") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON ({error}); fix it or give the options as flags") from None
    if not isinstance(values, dict):
        raise InputError(f'{path}: an options file holds one JSON object, as in {{"strategy": "ptq"}}')
    return values
