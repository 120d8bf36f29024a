"""The sentences that sum up a run, in the terminal and in `report.html` alike."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from slimline.report.wording import describe_change, describe_interval, describe_model


def describe_best(report: dict[str, Any]) -> str:
    """Say what `best/` holds, as in "INT8, 41% of the FLOPs, 0.60 points better"."""
    best = report["best"]
    if best["path"] == report["original"]["path"]:
        return "the original, unchanged"
    return f"{describe_model(best, report['original'])}, {describe_change(best['drop'])}"


def summarize(report: dict[str, Any]) -> Iterator[str]:
    """Yield sentences on how the selected model compares with the original."""
    original, best, metric, rows = report["original"], report["best"], report["metric"], report["rows"]["dev"]
    if best and best["path"] != original["path"]:
        yield f"It is {best['speedup']:.2f}x as fast as the original, and {_size(best, original)}."
        yield f"On {rows:,} dev rows its {metric} is {_comparison(best['score'], original['score'], best)}."
        if "drop_bound" in best:
            bound, expected = best["drop_bound"], best["expected_drop"]
            yield f"On new data like dev's it should lose {expected:.2f} points, and at most {bound:.2f} (90% bound)."
        if "latency_p95_ms" in best:
            yield (
                f"At batch 1 it is {best['speedup_at_1']:.2f}x as fast, and takes {best['latency_ms']:.1f} ms on "
                f"average and {best['latency_p95_ms']:.1f} at the 95th percentile."
            )
        if "joined_drop" in best:
            yield f"On dev rows that are joined into long ones: {describe_change(best['joined_drop'])}."
        yield from best.get("notes", ())
    else:
        yield f"On {rows:,} dev rows the original's {metric} is {original['score']:.2f}."
    if report["scored_against"] != "labels":
        yield "The dev data has no labels, so each score is agreement with the original."
    if (test := report.get("test")) and best:
        scores = _comparison(test["best"], test["original"], test)
        yield f"On {test['rows']:,} test rows, which had no say in the choice, it is {scores}."
    elif test:
        yield f"On {test['rows']:,} test rows it is {test['original']:.2f}."
    if best and best.get("probabilities"):
        yield _probability_shift(best["probabilities"])
    yield from _students(report)
    if search := report.get("search"):
        yield search["outcome"]
    if more := report.get("more_rows"):
        model = next(model for model in report["candidates"] if model["name"] == more["model"])
        yield (
            f"{rows:,} dev rows are too few to allow {model['name']}, which is {model['speedup']:.2f}x as fast; "
            f"about {more['dev_rows']:,} should be enough."
        )


def _students(report: dict[str, Any]) -> Iterator[str]:
    """Yield a sentence on any pretrained student, whose licence binds a model that is made from it."""
    best, students = report["best"] or {}, [model for model in report["candidates"] if "student" in model]
    if students:
        used = any(model["name"] in (best.get("name"), *best.get("stages", ())) for model in students)
        name, licence = students[0]["student"]["name"], students[0]["student"]["license"] or "not stated"
        yield f"The pretrained student {name} (licence: {licence}) {'is in best/' if used else 'was not used'}."


def summarize_cascade(cascade: dict[str, Any]) -> Iterator[str]:
    """Yield sentences on where a cascade's rows exit, and what that saves."""
    if (threshold := cascade["confidence_threshold"]) is None:
        yield f"With --infer_mode {cascade['infer_mode']}, one stage predicts every row."
    else:
        yield f"A row exits at the first stage whose confidence is above {threshold:.4g}."
    if counts := cascade.get("eval_exit_distribution"):
        yield f"Dev rows that exit at each stage: {', '.join(f'{count:,}' for count in counts)}."
    saving, measured = cascade["eval_expected_saving"], cascade.get("measured_acceleration")
    yield (
        f"Against the last stage alone, the cascade does {abs(saving):.0%} {'less' if saving >= 0 else 'more'} work, "
        f"so it should be {cascade['eval_expected_acceleration']:.2f}x as fast"
        + (f"; it was timed at {measured:.2f}x." if measured else ".")
    )


def _comparison(score: float, original: float, change: dict[str, Any]) -> str:
    drop, interval = change["drop"], change["drop_interval"]
    uncertainty = f" (95% interval: {describe_interval(drop, interval)})" if interval else ""
    return f"{score:.2f} against {original:.2f}: {describe_change(drop)}{uncertainty}"


def _size(model: dict[str, Any], original: dict[str, Any]) -> str:
    ratio = model["size_bytes"] / original["size_bytes"]
    if 0.95 < ratio < 1.05:
        return "about the same size"
    return f"{1 / ratio:.1f}x smaller" if ratio < 1 else f"{ratio:.1f}x as large"


def _probability_shift(probabilities: dict[str, Any]) -> str:
    shares = [
        f"{row['share']:.0%} are above {row['threshold']:g}, against {row['original']:.0%}"
        for row in probabilities["above"]
    ]
    return (
        f"Its probabilities differ from the {probabilities.get('against', 'original')}'s by "
        f"{probabilities['mean_change']:.3f} on average, and by at most {probabilities['p95_change']:.3f} for 95% of "
        f"the predictions; {'; '.join(shares)}."
    )
