"""Whether a model of a report was eligible for `best/`, and if not, why."""

from __future__ import annotations

from typing import Any


def target_of(report: dict[str, Any]) -> float | None:
    """Return the speed-up that the run aimed at in place of a floor, if any."""
    return report["options"]["target_speedup"] if "search" in report else None


def standing(model: dict[str, Any], report: dict[str, Any]) -> str:
    """Return "eligible", or the key of the first reason against the model."""
    if target := target_of(report):
        return "eligible" if model["speedup"] >= target else "slow"
    allowed = report["options"]["max_metric_drop"] + 1e-9
    if model["drop"] > allowed:
        return "loses"
    if model.get("joined_drop", 0) > allowed:
        return "loses_joined"
    if model.get("lost_classes"):
        return "loses_class"
    return "doubtful" if model.get("drop_bound", model.get("expected_drop", 0)) > allowed else "eligible"


def describe_standing(kind: str, report: dict[str, Any]) -> str:
    allowed = report["options"]["max_metric_drop"]
    too_much = f"more than {allowed:g} point{'' if allowed == 1 else 's'}"
    return {
        "eligible": "fast enough" if target_of(report) else "accurate enough",
        "slow": "slower than the target",
        "loses": f"loses {too_much}",
        "loses_joined": f"loses {too_much} on joined rows",
        "loses_class": "loses too much of a class",
        "doubtful": f"may lose {too_much} on new data",
    }[kind]
