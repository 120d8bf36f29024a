"""Whether a model of a report could have won, and if not, why."""

from __future__ import annotations

from typing import Any


def target_of(report: dict[str, Any]) -> float | None:
    """Return the speed-up that the run aimed at in place of a floor, if any."""
    return report["options"]["target_speedup"] if "search" in report else None


def standing(model: dict[str, Any], report: dict[str, Any]) -> str:
    if target := target_of(report):
        return "eligible" if model["speedup"] >= target else "slow"
    allowed = report["options"]["max_metric_drop"] + 1e-9
    if model["drop"] > allowed:
        return "loses"
    if model.get("joined_drop", 0) > allowed:
        return "loses_joined"
    if model.get("lost_classes"):
        return "loses_class"
    return "doubtful" if model.get("expected_drop", 0) > allowed else "eligible"


def describe_standing(kind: str, report: dict[str, Any]) -> str:
    allowed = report["options"]["max_metric_drop"]
    return {
        "eligible": "fast enough" if target_of(report) else "within the floor",
        "slow": "slower than the target",
        "loses": f"loses more than {allowed:g}",
        "loses_joined": f"loses more than {allowed:g} on joined rows",
        "loses_class": "loses too much of a class",
        "doubtful": f"may lose more than {allowed:g} on new data",
    }[kind]


def describe_shift(probabilities: dict[str, Any]) -> str:
    """Say how far the probabilities of the original's answers have moved."""
    shares = [
        f"{row['share']:.0%} of the answers are above {row['threshold']:g}, against {row['original']:.0%}"
        for row in probabilities["above"]
    ]
    against = probabilities.get("against", "original")
    return (
        f"Probabilities are {probabilities['mean_change']:.3f} from the {against}'s on average, and within "
        f"{probabilities['p95_change']:.3f} for 95% of the answers; {'; '.join(shares)}."
    )
