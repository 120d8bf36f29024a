"""Score a best/ folder against its original on any file. The exit status is 3 if the floor is broken there."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from slimline.arguments import Parser, add_scoring_arguments, add_serving_arguments
from slimline.cli import exit_status, quietly_with_paddle

TASKS = Path(__file__).resolve().parent.parent / "tasks"


def parse(argv: Sequence[str] | None) -> Namespace:
    parser = Parser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="BEST", help="a best/ folder, or the output folder that holds one")
    parser.add_argument(
        "--against", metavar="ORIGINAL",
        help="a model's folder or hub name, or a run's folder (default: what the model card records)",
    )  # fmt: skip
    parser.add_argument("--metric", help="the score (default: the run's)")
    parser.add_argument("--max_metric_drop", type=float, help="points that may be lost (default: the run's, or 1)")
    parser.add_argument("--max_class_drop", type=float, help="the share of a class's F1 that may be lost (likewise)")
    add_scoring_arguments(parser)
    add_serving_arguments(parser)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    result: dict[str, Any] = {}

    def work() -> None:
        arguments = parse(argv)
        with quietly_with_paddle(arguments.threads):
            from slimline.benchmarking.check import check

            result.update(check(arguments, TASKS))

    return exit_status(work) or (0 if result.get("within_floor") else 3)


if __name__ == "__main__":
    sys.exit(main())
