"""Run a best/ folder on text, files or standard input, and print one JSON prediction a line. Paddle is not needed."""

from __future__ import annotations

import json
import re
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from compression_core.errors import InputError
from slimline.arguments import Parser, add_serving_arguments
from slimline.cli import exit_status

TASKS = Path(__file__).resolve().parent.parent / "tasks"
ROWS_AT_A_TIME = 2048


def parse(argv: Sequence[str] | None) -> Namespace:
    parser = Parser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a best/ folder, or the output folder that holds one")
    given = parser.add_mutually_exclusive_group()
    given.add_argument(
        "--text", nargs="+", action="append",
        help="one example: a text, two for a pair, or a question and its context; may be repeated",
    )  # fmt: skip
    given.add_argument(
        "--file", nargs="+", action="extend",
        help="files or glob patterns, in any format that the task reads, or - for standard input, the default",
    )  # fmt: skip
    add_serving_arguments(parser)
    arguments = parser.parse_args(argv)
    if not (arguments.text or arguments.file):
        if sys.stdin is None or sys.stdin.isatty():
            parser.error("give --text or --file, or pipe the examples in")
        arguments.file = ["-"]
    return arguments


def check_texts(examples: Sequence[Sequence[str]]) -> None:
    """Refuse bytes that the command line could not decode, which Python passes on as surrogates."""
    for number, parts in enumerate(examples, 1):
        if any(re.search("[\ud800-\udfff]", part) for part in parts):
            raise InputError(
                f"--text number {number} is not valid {sys.getfilesystemencoding().upper()}; convert it, as with iconv"
            )


def note_blank_lines(path: Path, examples: int) -> None:
    """Say so if a file has an example a line, and blank lines put the predictions out of step with it."""
    from compression_core.data.text import read_lines

    filled = last = 0
    try:
        for number, line in enumerate(read_lines(path), 1):
            if line.strip():
                filled, last = filled + 1, number
    except InputError:  # the task has read it, so it is a folder or Parquet
        return
    if last > filled and filled - examples in (0, 1):  # one line may be a header
        print(
            f"note: {path} has {last - filled:,} blank line(s), which get no prediction, "
            "so the predictions do not match its line numbers",
            file=sys.stderr,
        )


def predict(arguments: Namespace) -> None:
    from compression_core.data.files import read_files
    from compression_core.task import Split
    from slimline.runtime.folder import open_served

    check_texts(arguments.text or ())
    served = open_served(arguments.folder, TASKS, arguments.task_folder)

    def read(path: Path) -> Split:
        split: Split = served.data.read_split(path, served.config, text_columns=columns, labels=False)
        note_blank_lines(path, len(split))
        return split

    columns = tuple(arguments.text_columns)
    with redirect_stdout(sys.stderr):  # notes on the file must not get among the predictions
        if arguments.file:
            split = read_files(arguments.file, read)
        elif arguments.text_columns:
            raise InputError("--text_columns names columns of a file; give --file, or leave it out")
        else:
            split = Split("--text", [served.data.row_from_text(parts, served.config) for parts in arguments.text])
    runner = served.runner(arguments.threads)
    escape = "utf" not in (sys.stdout.encoding or "utf-8").lower()  # any terminal can show JSON's escapes
    for start in range(0, len(split), ROWS_AT_A_TIME):
        rows = split.take(range(start, min(start + ROWS_AT_A_TIME, len(split))))
        for prediction in served.predict(runner, rows, arguments.batch_size):
            print(json.dumps(prediction, ensure_ascii=escape))


def main(argv: Sequence[str] | None = None) -> int:
    return exit_status(lambda: predict(parse(argv)))


if __name__ == "__main__":
    sys.exit(main())
