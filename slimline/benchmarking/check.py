"""The check: score a served folder and its original on a file, and tell whether the floor holds there."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from compression_core.batches import Arrays
from compression_core.errors import InputError
from compression_core.options import Options, suggestion
from compression_core.terminal import say
from slimline.benchmarking.comparison import check_output_file, read_dev
from slimline.benchmarking.original import open_original
from slimline.evaluation.rescaling import describe_probabilities
from slimline.evaluation.scorer import Scorer
from slimline.report.table import show_decisions, show_table
from slimline.report.wording import brief_change, describe_change, describe_interval
from slimline.runtime.card import CARD, read_metadata
from slimline.runtime.folder import Served, open_served
from slimline.storage.formats import FORMAT_VERSION
from slimline.storage.output_folder import write_json


def check(arguments: Namespace, tasks: Path) -> dict[str, Any]:
    """Run the check that `tools/check.py` has parsed the arguments of, show its result, and return it."""
    served = _with_metric(open_served(arguments.folder, tasks, arguments.task_folder), arguments.metric)
    record, metric = read_metadata(served.folder), served.config["metric"]
    if not (where := {"name": arguments.against} if arguments.against else record.get("original")):
        raise InputError(f"{served.folder} has no {CARD} that records its original; name that with --against")
    check_output_file(arguments.output_file)
    dev = read_dev(served, arguments.dev_file, arguments).sample(arguments.max_eval_samples, arguments.seed)
    floor = _floor(arguments, record, dev.labelled)
    runner, original = (
        served.runner(arguments.threads, with_exits=True),
        open_original(served, arguments.threads, **where),
    )
    exits: list[np.ndarray] = []

    def run(inputs: Arrays) -> list[np.ndarray]:
        results = runner(inputs)
        exits.extend(results[len(served.signature.outputs) :])
        return results[: len(served.signature.outputs)]

    theirs, ours = (Scorer(model.evaluator, model.signature, dev, metric) for model in (original, served))
    before = theirs(original.runner, arguments.batch_size)
    theirs.check_support(before)
    ours.follow(theirs)
    after = ours(run, arguments.batch_size)
    drop = before.score - after.score
    result = {
        "format_version": FORMAT_VERSION,
        "against": where["name"],
        "metric": metric,
        "rows": len(dev),
        "labelled": dev.labelled,
        "original": before.score,
        "best": after.score,
        "drop": drop,
        "drop_interval": ours.drop_interval(before, after, arguments.seed),
        "agreement": ours.agreement(after.answers, before.answers),
        "max_metric_drop": floor.max_metric_drop,
        "classes": ours.class_changes(before, after),
        "lost_classes": list(ours.lost_classes(before.tallies, after.tallies, floor)),
    }
    result["within_floor"] = (
        ours.worst_drop(before, after) <= floor.max_metric_drop + 1e-9 and not result["lost_classes"]
    )
    result |= {"notes": notes, "scores": after.scores} if (notes := ours.notes(before, after)) else {}
    if [f.inputs for f in ours.features] == [f.inputs for f in theirs.features]:
        result["probabilities"] = describe_probabilities(
            after.logits, before.logits, ours.features, served.signature.outputs
        )
    if exits:
        counts = np.bincount(np.concatenate(exits), minlength=len(served.config["cascade"]["temperatures"]))
        result |= {"exit_distribution": counts.tolist(), "early_exits": float(1 - counts[-1] / counts.sum())}
    _show(result)
    if arguments.output_file:
        write_json(arguments.output_file, result)
    return result


def _with_metric(served: Served, metric: str | None) -> Served:
    served = replace(served, config=served.config | {"metric": metric}) if metric else served
    if metric and metric not in (known := getattr(served.evaluator, "metrics", ())):
        raise InputError(f"--metric is {metric!r}{suggestion(metric, known)}; this task has {', '.join(known)}")
    return served


def _floor(arguments: Namespace, record: dict[str, Any], labelled: bool) -> Options:
    """Return the limits that were given, or else the run's.

    Without labels every change counts as a loss. So the run's limit is widened by the changes that lost nothing on dev.
    """
    limits = {name: record[name] for name in ("max_metric_drop", "max_class_drop") if name in record}
    if "agreement" in record and not (labelled or arguments.metric):
        limits["max_metric_drop"] += max(100 - record["agreement"] - max(record["drop"], 0), 0)
        limits["max_metric_drop"] = min(limits["max_metric_drop"], 100)
    given = {name: getattr(arguments, name) for name in ("max_metric_drop", "max_class_drop")}
    return Options(output_dir="unused", **limits | {name: value for name, value in given.items() if value is not None})


def _show(result: dict[str, Any]) -> None:
    drop, metric = result["drop"], result["metric"]
    if result["classes"]:
        rows = [
            [c["label"], f"{c['original']:.2f}", f"{c['best']:.2f}", brief_change(c["original"] - c["best"])]
            for c in result["classes"]
        ]
        show_table(["F1 by class", "original", "this model", "change"], rows)
        say()
    show_decisions(result.get("probabilities"))
    change = f"{describe_change(drop)} (95% interval: {describe_interval(drop, result['drop_interval'])})"
    if result["labelled"]:
        scores = f"{result['best']:.2f} against {result['original']:.2f}"
        say(f"On {result['rows']:,} rows its {metric} is {scores}: {change}.")
    else:
        say(f"The {result['rows']:,} rows have no labels, so the original's predictions count as right: {change}.")
    say(f"Its agreement with {result['against']} is {result['agreement']:.2f}, by {metric}.")
    for note in result.get("notes", ()):
        say(note)
    if "early_exits" in result:
        counts = ", ".join(f"{count:,}" for count in result["exit_distribution"])
        say(f"{result['early_exits']:.0%} of the rows exit early; at each stage: {counts}.")
    allowed = f"it allows a drop of {result['max_metric_drop']:.2f} points"
    if result["within_floor"]:
        say(f"The floor holds: {allowed}.")
    else:
        lost = (
            f", and the model loses too much of {', '.join(result['lost_classes'])}" if result["lost_classes"] else ""
        )
        say(f"NOT MET: the floor is broken: {allowed}{lost}.")
