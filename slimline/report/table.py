"""The table and the lines that close a run in the terminal."""

from __future__ import annotations

from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

from compression_core.terminal import say
from slimline.report.standing import describe_standing, standing, target_of
from slimline.report.summary import describe_best, summarize, summarize_cascade
from slimline.report.wording import brief_change, describe_models

MARKS = {"eligible": " ", "loses": "x", "loses_joined": "j", "loses_class": "c", "doubtful": "?", "slow": "x"}


def show_table(header: Sequence[str], rows: Sequence[Sequence[str]], left: Container[int] = (0,)) -> None:
    """Show a table whose columns are aligned right, but for those numbered in `left`."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, ["-" * width for width in widths], *rows):
        cells = [cell.ljust(widths[at]) if at in left else cell.rjust(widths[at]) for at, cell in enumerate(row)]
        say("  ".join(cells).rstrip())


def show_decisions(probabilities: dict[str, Any] | None) -> None:
    """Show how many decisions change at each confidence threshold."""
    if decisions := (probabilities or {}).get("decisions"):
        rows = {"original": "the original's predictions above it", "changed": "decisions that change"}
        header = ["confidence threshold", *(f"{row['threshold']:g}" for row in decisions)]
        show_table(header, [[title, *(f"{row[key]:,}" for row in decisions)] for key, title in rows.items()])
        say()


def show_report(report: dict[str, Any], folder: Path) -> None:
    say()
    _show_models(report)
    say()
    show_decisions((report["best"] or {}).get("probabilities"))
    for warning in report["warnings"]:
        say(f"Warning: {warning}")
    say(f"The report is {folder / 'report.html'}, and {folder / 'report.json'} for programs.")
    if report["best"]:
        say(f"Selected, in {folder / 'best'}: {describe_best(report)}.")
    for sentence in summarize(report):
        say(sentence)
    if cascade := report.get("cascade"):
        _show_cascade(cascade)
    if shortfall := report.get("shortfall"):
        say(f"NOT MET: {shortfall}.")
        say(f"Try {', or '.join(_remedies(report))}.")


def _show_models(report: dict[str, Any]) -> None:
    original, best, descriptions = report["original"], report["best"], describe_models(report)
    models = [original, *report["candidates"]]

    def row(model: dict[str, Any]) -> list[str]:
        mark = "*" if best and model["name"] == best["name"] else MARKS[standing(model, report)]
        return [
            f"{mark} {descriptions[model['name']]}",
            f"{model['score']:.2f}",
            "" if model is original else brief_change(model["drop"]),
            f"{model['speedup']:.2f}x",
            f"{model['size_bytes'] / 1e6:.1f}",
            f"{model['latency_ms']:.1f}" + (f" ({model['latency_p95_ms']:.1f})" if "latency_p95_ms" in model else ""),
            f"{model['throughput']:.0f}",
            model["path"] if model.get("kept", True) else "not kept",
        ]

    header = ["  model", report["metric"], "change", "speed-up", "MB", "ms (p95)", "rows/s", "file"]
    show_table(header, [row(model) for model in models], left=(0, len(header) - 1))
    present = {standing(model, report) for model in models} - {"eligible"}
    legend = [f"{mark} {describe_standing(kind, report)}" for kind, mark in MARKS.items() if kind in present]
    units = f"ms at batch 1; speed-up and rows/s at batch {report['options']['serve_batch_size']}"
    say("  " + "    ".join(["* selected", *legend, units] if best else [units]))


def _show_cascade(cascade: dict[str, Any]) -> None:
    for sentence in summarize_cascade(cascade):
        say(sentence)
    if singles := cascade.get("batch_1_ms"):
        times = [f"{name.replace('_', ' ')} {ms['mean']:.1f} ({ms['p95']:.1f})" for name, ms in singles.items()]
        say(f"Mean ms at batch 1 (95th percentile): {', '.join(times)}.")


def _remedies(report: dict[str, Any]) -> list[str]:
    """Return the changes to the command that may let the next run meet its goal."""
    options, strategy = report["options"], report["options"]["strategy"].split("+")
    if target_of(report):
        return ["a longer --time_budget", "a lower --target_speedup"]
    fixed = options.get("confidence_threshold") is not None or options.get("infer_mode", "cascade") != "cascade"
    quantizes = bool({"auto", "ptq", "qat"} & {*strategy})
    ideas = {
        "a larger --max_vocab_size": report.get("vocabulary", {}).get("drop", 0) > 0,
        "leaving out --confidence_threshold and --infer_mode": fixed,
        "a longer --time_budget": "auto" in strategy,
        "more dev rows": "auto" in strategy or report.get("more_rows"),
        "a wider --width_mult_list or more --max_steps": "dynabert" in strategy,
        "a higher --keep_flops": "prune" in strategy,
        "a lower --max_logit_error": "ptq" in strategy,
        "--strategy ptq": not quantizes,
        "a higher --max_class_drop": any(model.get("lost_classes") for model in report["candidates"]),
        "a higher --max_metric_drop": True,
    }
    return [idea for idea, apt in ideas.items() if apt]
