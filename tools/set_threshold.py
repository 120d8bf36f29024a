"""Change the confidence above which a row leaves a cascade early. Higher is safer and slower."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from compression_core.errors import InputError
from compression_core.terminal import say
from slimline.arguments import Parser
from slimline.cli import exit_status


def parse(argv: Sequence[str] | None) -> Namespace:
    parser = Parser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a cascade's best/ folder, which is changed in place")
    parser.add_argument("threshold", type=float, help="from 0, where every row leaves, to 1, where none does")
    arguments = parser.parse_args(argv)
    if not 0 <= arguments.threshold <= 1:
        parser.error(f"the threshold is {arguments.threshold}; give a probability from 0 to 1")
    return arguments


def set_threshold(arguments: Namespace) -> None:
    try:
        from slimline.cascade.threshold import change_threshold
    except ImportError as error:
        raise InputError(f"set-threshold needs {error.name}, which the light install lacks; pip install it") from None
    from slimline.runtime.folder import served_folder

    before = change_threshold(folder := served_folder(arguments.folder), arguments.threshold)
    say(f"the threshold of {folder} was {before:g}, and is now {arguments.threshold:g}")
    say(f"The floor was not tested at that; `slimline check {folder} --dev_file FILE` measures what it loses.")


def main(argv: Sequence[str] | None = None) -> int:
    return exit_status(lambda: set_threshold(parse(argv)))


if __name__ == "__main__":
    sys.exit(main())
