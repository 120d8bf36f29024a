"""The table and the lines that close a run in the terminal."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from compression_core.terminal import say
from slimline.report.standing import describe_shift, describe_standing, standing, target_of

MARKS = {"eligible": " ", "loses": "x", "loses_joined": "j", "loses_class": "c", "doubtful": "?", "slow": "x"}


def show_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Show a table with its first column on the left and the others on the right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for first, *others in (header, ["-" * width for width in widths], *rows):
        cells = [first.ljust(widths[0]), *(cell.rjust(w) for cell, w in zip(others, widths[1:], strict=True))]
        say("  ".join(cells).rstrip())


def show_report(report: dict[str, Any], folder: Path) -> None:
    options, best, metric = report["options"], report["best"], report["metric"]

    def row(model: dict[str, Any]) -> list[str]:
        mark = "*" if best and model["name"] == best["name"] else MARKS[standing(model, report)]
        return [
            f"{mark} {model['name']}",
            f"{model['score']:.2f}",
            f"{model['drop']:.2f}",
            f"{model['size_bytes'] / 1e6:.1f}",
            f"{model['latency_ms']:.1f}",
            f"{model['throughput']:.0f}",
            f"{model['speedup']:.2f}x",
        ]

    say()
    header = [
        "  model",
        metric,
        "drop",
        "MB",
        "ms at 1",
        f"per s at {options['serve_batch_size']}",
        "speed-up",
    ]
    show_table(header, [row(model) for model in (report["original"], *report["candidates"])])
    if best:
        present = {standing(model, report) for model in report["candidates"]}
        notes = [f"{mark} {describe_standing(s, report)}" for s, mark in MARKS.items() if s in present - {"eligible"}]
        say("    ".join(["  * the winner", *notes]))
    say()
    if report["scored_against"] != "labels":
        say("The dev data has no labels, so each score is agreement with the original.")
    for warning in report["warnings"]:
        say(f"Warning: {warning}")
    if test := report.get("test"):
        winner = f", and the winner {test['best']:.2f}" if best else ""
        say(f"On the {test['rows']:,} test rows, the original scores {test['original']:.2f}{winner}.")
    say(f"The report is {folder / 'report.html'}, and {folder / 'report.json'} for programs.")
    if cascade := report.get("cascade"):
        _show_cascade(cascade)
    if best:
        _show_winner(report, folder)


def _show_cascade(cascade: dict[str, Any]) -> None:
    threshold, counts = cascade["confidence_threshold"], cascade.get("eval_exit_distribution")
    rule = f"With --infer_mode {cascade['infer_mode']}" if threshold is None else f"At the threshold {threshold:.4g}"
    left = f"the stages answer {' and '.join(f'{count:,}' for count in counts)} dev rows, and " if counts else ""
    saving, measured = cascade["eval_expected_saving"], cascade.get("measured_acceleration")
    say(
        f"{rule}, {left}the expected saving is {saving:.0%}: {cascade['eval_expected_acceleration']:.2f}x "
        f"the last stage alone{f', measured as {measured:.2f}x' if measured else ''}."
    )
    if singles := cascade.get("batch_1_ms"):
        times = [f"{name.replace('_', ' ')} {ms['mean']:.1f} ({ms['p95']:.1f})" for name, ms in singles.items()]
        say(f"Mean ms at batch 1 (95th percentile): {', '.join(times)}.")


def _show_winner(report: dict[str, Any], folder: Path) -> None:
    best, interval = report["best"], report["best"]["drop_interval"]
    if best["path"] != report["original"]["path"]:
        say(
            f"{folder / 'best'} is {best['name']}: {best['speedup']:.2f}x as fast as the original and "
            f"{report['original']['size_bytes'] / best['size_bytes']:.1f}x smaller, with a drop of {best['drop']:.2f}"
            + (f" (95% interval {interval[0]:.2f} to {interval[1]:.2f})." if interval else ".")
        )
    if "joined_drop" in best:
        say(f"On dev rows that are joined into long ones, its drop is {best['joined_drop']:.2f}.")
    if probabilities := best.get("probabilities"):
        say(describe_shift(probabilities))
    if search := report.get("search"):
        say(search["outcome"])
    if shortfall := report.get("shortfall"):
        say(f"NOT MET: {shortfall}.")
        say(f"Try {', or '.join(_remedies(report))}.")


def _remedies(report: dict[str, Any]) -> list[str]:
    options, strategy = report["options"], report["options"]["strategy"].split("+")
    if target_of(report):
        return ["a longer --time_budget", "a lower --target_speedup"]
    fixed = options.get("confidence_threshold") is not None or options.get("infer_mode", "cascade") != "cascade"
    quantises = bool({"auto", "ptq", "qat"} & {*strategy})
    ideas = {
        "a larger --max_vocab_size": report.get("vocabulary", {}).get("drop", 0) > 0,
        "leaving out --confidence_threshold and --infer_mode": fixed,
        "a longer --time_budget": "auto" in strategy,
        "more dev rows": "auto" in strategy,
        "a wider --width_mult_list or more --max_steps": "dynabert" in strategy,
        "a higher --keep_flops": "prune" in strategy,
        "a lower --max_logit_error": "ptq" in strategy,
        "--strategy ptq": not quantises,
        "a higher --max_class_drop": any(model.get("lost_classes") for model in report["candidates"]),
        "a higher --max_metric_drop": True,
    }
    return [idea for idea, apt in ideas.items() if apt]
