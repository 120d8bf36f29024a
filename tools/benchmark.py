"""Score and time models side by side, in one interleaved run, at batch 1 and at the serving batch size.

Where the first folder belongs to a run, that run's original and its baselines are added: the original on
ONNX Runtime and on Paddle Inference, and ONNX Runtime's own dynamic and static INT8.
"""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from slimline.arguments import Parser, add_scoring_arguments, add_serving_arguments, positive
from slimline.cli import exit_status, quietly_with_paddle

TASKS = Path(__file__).resolve().parent.parent / "tasks"


def parse(argv: Sequence[str] | None) -> Namespace:
    parser = Parser(description=__doc__)
    parser.add_argument(
        "models", nargs="+", type=Path, metavar="MODEL",
        help="a run's folder or a best/ folder; after the first, also .onnx files with the same inputs",
    )  # fmt: skip
    parser.add_argument("--train_file", nargs="+", help="calibrates the static baseline (default: the dev file)")
    parser.add_argument("--rounds", type=positive, default=5, help="times that each batch is run (default: 5)")
    parser.add_argument(
        "--timing_tokens", type=positive, default=12_000, help="size of the timed sample (default: 12000)"
    )
    parser.add_argument("--no_baselines", action="store_true", help="measure only the models that are named")
    parser.add_argument("--openvino", action="store_true", help="add OpenVINO, in float and in NNCF's INT8")
    parser.add_argument("--profile", action="store_true", help="also show each ONNX model's time by operator")
    add_scoring_arguments(parser)
    add_serving_arguments(parser)
    return parser.parse_args(argv)


def benchmark(arguments: Namespace) -> None:
    with quietly_with_paddle(arguments.threads) as folder:
        from slimline.benchmarking.comparison import compare

        compare(arguments, TASKS, folder)


def main(argv: Sequence[str] | None = None) -> int:
    return exit_status(lambda: benchmark(parse(argv)))


if __name__ == "__main__":
    sys.exit(main())
