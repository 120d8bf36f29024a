"""The installed `slimline` command, which runs the same scripts that a checkout has."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence

from compression_core.options import suggestion

COMMANDS = {
    "seq-cls": ("tasks.sequence_classification.compress_seq_cls", "compress a sequence classifier"),
    "token-cls": ("tasks.token_classification.compress_token_cls", "compress a tagger"),
    "qa": ("tasks.question_answering.compress_qa", "compress an extractive question-answering model"),
    "cascade": ("tasks.sequence_classification.compress_cascade", "make a cascade of classifiers"),
    "cut-embeddings": ("tools.cut_embeddings", "cut a model's vocabulary to a corpus"),
    "predict": ("tools.predict", "run a best/ folder on text or a file"),
    "benchmark": ("tools.benchmark", "score and time models side by side"),
}


def main(argv: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if argv is None else argv) or [""]
    if command in COMMANDS:
        if argv is None:
            sys.argv[0] = f"slimline {command}"  # for the usage line
        return importlib.import_module(f"slimline.{COMMANDS[command][0]}").main(rest)
    lines = [f"  {name:<16}{text}" for name, (_, text) in COMMANDS.items()]
    usage = "\n".join(["usage: slimline COMMAND [options]", "", *lines, "", "Each command has its own --help."])
    if command in ("-h", "--help"):
        print(usage)
        return 0
    problem = f"unknown command {command!r}{suggestion(command, COMMANDS)}" if command else "name a command"
    print(f"error: {problem}\n{usage}", file=sys.stderr)
    return 2
