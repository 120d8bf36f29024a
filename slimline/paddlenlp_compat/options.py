"""From a trainer's arguments to a run's options. What would be ignored is refused, or draws a warning."""

from __future__ import annotations

from dataclasses import fields
from enum import Enum
from typing import Any

from compression_core.errors import InputError
from compression_core.options import CLASSIC_STRATEGY, Options
from compression_core.terminal import warn
from slimline.arguments import make_options
from slimline.paddlenlp_compat.arguments import SCRIPT_OPTIONS

_FOR_THE_CALLER = {"do_train", "do_eval", "do_export", "do_compress", "prune_embeddings"}


def read_options(args: Any, kind: type[Options], **overrides: Any) -> Options:
    """Return the options of class `kind` that `args` holds, and leave `args` as it is."""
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
    if options.trains:
        _check_training(args)
    return options


def _check_training(args: Any) -> None:
    # PaddleNLP fills in eval_steps from logging_steps, so that value says nothing of what the user wants.
    if args.eval_steps not in (None, 0, args.save_steps, args.logging_steps):
        warn(f"--eval_steps is for train(); compression evaluates every --save_steps ({args.save_steps}) steps")
