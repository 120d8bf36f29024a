"""Cut a model's vocabulary to a corpus, and write a folder that every script accepts as a model.

This does not score the result. To have the loss measured, give a task's script --prune_embeddings.
"""

from __future__ import annotations

import importlib
import itertools
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from compression_core.errors import InputError
from compression_core.options import Options
from compression_core.script import folder_package
from slimline.arguments import Parser, positive
from slimline.cli import exit_status

if TYPE_CHECKING:
    from tokenizers import Tokenizer

TASKS = Path(__file__).resolve().parent.parent / "tasks"
TASK_OF_HEAD = {"SequenceClassification": "seq-cls", "TokenClassification": "token-cls", "QuestionAnswering": "qa"}
TEXTS_AT_A_TIME = 1000


def parse(argv: Sequence[str] | None) -> Namespace:
    parser = Parser(description=__doc__)
    parser.add_argument("--model_name_or_path", required=True, help="a model's name or folder, with or without a head")
    parser.add_argument("--model_revision", help="the model's branch, tag or commit on the Hugging Face hub")
    parser.add_argument("--model_subfolder", help="the folder inside the model's that holds its files")
    parser.add_argument("--train_file", type=Path, required=True, help="the text that chooses the tokens")
    parser.add_argument("--output_dir", type=Path, required=True, help="where the cut model goes")
    parser.add_argument(
        "--max_vocab_size", type=positive, default=Options.max_vocab_size,
        help="the most tokens to keep (default: %(default)s)",
    )  # fmt: skip
    parser.add_argument("--max_seq_length", type=positive, help="the positions to keep (default: all)")
    parser.add_argument(
        "--dev_file", type=Path, help="text to measure the unknown rate on (default: the training file)"
    )
    parser.add_argument(
        "--task", choices=tuple(TASK_OF_HEAD.values()),
        help="whose formats the files have (default: that of the model's head, or seq-cls, which reads plain text)",
    )  # fmt: skip
    parser.add_argument("--text_columns", nargs="+", default=(), help="the text columns, where a file is ambiguous")
    parser.add_argument("--do_lower_case", action="store_true", help="make the cut tokenizer lower-case its text")
    parser.add_argument("--overwrite_output_dir", action="store_true", help="replace a model in output_dir")
    return parser.parse_args(argv)


def read_texts(path: Path, task: str, columns: tuple[str, ...]) -> Iterator[str]:
    """Yield a file's texts, without its labels."""
    from compression_core.data.words import words_of

    if task == "token-cls":
        reader = _module("token_classification", "data").Reader(None, columns, None, labels=False)
        for row in reader.read(path).rows:
            # Each of a tagger's words follows a space, which byte-level BPE makes part of its first token.
            yield row["text"] if row.get("raw") else "".join(f" {word}" for word in words_of(row))
    elif task == "qa":
        for row in _module("question_answering", "data").read_split(path, {}, text_columns=columns, labels=False).rows:
            yield from (row["question"].strip(), row["context"])
    else:
        chooser, layouts = (_module("sequence_classification", name) for name in ("columns", "layouts"))
        table = layouts.open_examples(layouts.examples_file(path), (*chooser.KNOWN_NAMES, *columns), (), "none")
        names = chooser.choose_columns(table, columns, None, labelled=False).texts
        yield from (text for _, row in table for name in names if (text := str(row[name] or "")).strip())


def token_ids(tokenizer: Tokenizer, texts: Iterator[str]) -> Iterator[list[int]]:
    while batch := list(itertools.islice(texts, TEXTS_AT_A_TIME)):
        encodings = tokenizer.encode_batch(batch, add_special_tokens=False)
        yield from (encoding.ids for encoding in encodings)


def cut_embeddings(arguments: Namespace) -> None:
    from compression_core.data.files import find_files, matching_paths
    from compression_core.models.source import open_source
    from compression_core.models.weights import PADDLE_WEIGHTS
    from compression_core.terminal import say
    from slimline.storage.output_folder import OutputFolder
    from slimline.vocabulary.cut import FILES, check_folder, plan_cut
    from slimline.vocabulary.effect import describe_effect, show_effect

    train, output = arguments.train_file.expanduser(), arguments.output_dir.expanduser()
    dev = arguments.dev_file.expanduser() if arguments.dev_file else train
    for name, path in (("train_file", train), ("dev_file", dev)):
        if not matching_paths(str(path)):
            raise InputError(f"{path}: no such file; check --{name}")
    source = open_source(
        arguments.model_name_or_path,
        revision=arguments.model_revision,
        subfolder=arguments.model_subfolder,
        lower_case=arguments.do_lower_case,
    )
    if source.folder and output.resolve().is_relative_to(source.folder.resolve()):
        raise InputError(
            f"--output_dir lies in the model's folder {source.folder}, which is never written to; choose another"
        )
    check_folder(output)
    folder = OutputFolder(output, "cut-embeddings", FILES, arguments.overwrite_output_dir)
    if folder.files and not arguments.overwrite_output_dir:
        raise InputError(f"{output} already holds a cut; choose another --output_dir, or pass --overwrite_output_dir")
    source.check_length(length := arguments.max_seq_length or source.max_length)
    task = arguments.task or TASK_OF_HEAD.get(source.head_kind or "", "seq-cls")

    def texts(path: Path) -> Iterator[str]:
        for file in find_files([str(path)]):
            yield from read_texts(file, task, tuple(arguments.text_columns))

    cut = plan_cut(source, token_ids(source.tokenizer, texts(train)), arguments.max_vocab_size, length, str(train))
    sides = map(token_ids, (source.tokenizer, cut.tokenizer), itertools.tee(texts(dev)))
    show_effect(describe_effect(cut.pieces, cut.kept, zip(*sides, strict=True), str(dev)))
    with folder.claimed(), folder.writing(durably=True) as staged:
        cut.save(staged)
    before, after = sum(path.stat().st_size for path in source.weight_files()), (output / PADDLE_WEIGHTS).stat().st_size
    say(f"weights: {before / 1e6:,.1f} MB before, {after / 1e6:,.1f} MB after, in {output}")
    if source.head_kind is None:
        say(f"{source.name} has no task head, and neither has the cut model; a task's script will fine-tune one.")
    else:
        say("The cut model has not been scored. A task's script with --prune_embeddings measures the loss.")


def _module(task: str, name: str) -> ModuleType:
    return importlib.import_module(f"{folder_package(TASKS / task)}.{name}")


def main(argv: Sequence[str] | None = None) -> int:
    return exit_status(lambda: cut_embeddings(parse(argv)))


if __name__ == "__main__":
    sys.exit(main())
