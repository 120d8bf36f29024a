"""`report.html`: one page, made from the report alone, that loads nothing and runs nothing."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from slimline.report.standing import describe_standing, standing, target_of
from slimline.report.summary import describe_best, summarize, summarize_cascade
from slimline.report.wording import brief_change, describe_models

_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 700, 20, 320  # the plot's area
_PANEL = 170  # the bottom of each of a sweep's plots


@dataclass(frozen=True)
class _Axis:
    """Maps the values from its first tick to its last onto the pixels from `start` to `end`."""

    ticks: list[float]
    start: float
    end: float

    def __call__(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)


def _axis(values: list[float], start: float, end: float) -> _Axis:
    """Return an axis with round ticks and a little room around `values`. The room does not cross zero."""
    room = max(max(values) - min(values), 0.2) * 0.06
    low, high = max(min(values) - room, 0 if min(values) >= 0 else -math.inf), max(values) + room
    unit = 10 ** math.floor(math.log10((high - low) / 8))
    step = next(unit * times for times in (1, 2, 5, 10, 20) if unit * times * 8 >= high - low)
    return _Axis([round(n * step, 6) for n in range(math.floor(low / step), math.ceil(high / step) + 1)], start, end)


def _sweep_axes(cascade: dict[str, Any], floor: float | None) -> dict[str, _Axis]:
    """Return the axes of the sweep's three plots. Speeds go by their logarithms, to base 2."""
    rows = cascade["sweep"]
    speeds = [row.get(f"{kind}_acceleration") or 1 for row in rows for kind in ("expected", "measured")]
    doublings = range(math.floor(math.log2(min(*speeds, 1))), math.floor(math.log2(max(speeds))) + 2)
    scores = [row["score"] for row in rows]
    lowest = min(math.floor(10 * min(row["threshold"] for row in rows)), 9)
    return {
        "x": _Axis([tenth / 10 for tenth in range(lowest, 11)], _LEFT, _RIGHT),
        "score": _axis(scores if floor is None else [*scores, floor], _PANEL, _TOP),
        "early_exits": _Axis([0, 0.25, 0.5, 0.75, 1], _PANEL, _TOP),
        "speed": _Axis(list(doublings), _PANEL, _TOP),
    }


def render_page(report: dict[str, Any]) -> str:
    original, target = report["original"], target_of(report)
    models = [model | {"standing": standing(model, report)} for model in report["candidates"]]
    floor = None if target else original["score"] - report["options"]["max_metric_drop"]
    scores = [model["score"] for model in (original, *models)]
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.get_template("page.html").render(
        report=report,
        original=original,
        best=report["best"],
        models=models,
        legend={model["standing"]: describe_standing(model["standing"], report) for model in models},
        floor=floor,
        sweep=_sweep_axes(report["cascade"], floor) if "cascade" in report else None,
        descriptions=describe_models(report),
        describe_best=describe_best,
        summarize=summarize,
        summarize_cascade=summarize_cascade,
        brief_change=brief_change,
        log2=math.log2,
        target=target,
        x=_axis([1, target or 1, *(model["speedup"] for model in models)], _LEFT, _RIGHT),
        y=_axis(scores if floor is None else [*scores, floor], _BOTTOM, _TOP),
    )
