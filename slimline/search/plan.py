"""The search's plan: every decision that it took from the clock or the machine, such as a count of tokens or of steps.

Nothing else about a search depends on them. So the same command, given the plan, makes the same model.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from compression_core.errors import InputError
from compression_core.options import Options
from compression_core.terminal import warn
from slimline.storage.formats import FORMAT_VERSION, read_versioned

Decision = TypeVar("Decision", int, float, bool)
_REMEDY = "give --plan the auto/plan.json of an earlier run"


class Plan:
    def __init__(self, given: dict[str, Any]) -> None:
        self.given, self.decisions, self._warned = given, dict[str, Any](), False

    def decide(self, name: str, measure: Callable[[], Decision]) -> Decision:
        """Return the decision that the plan has under `name`, or else `measure` it and add it."""
        if name not in self.decisions:
            if self.given and name not in self.given and not self._warned:
                warn(f'--plan has no "{name}", so this run departs from it; it repeats only the run that stored it')
                self._warned = True
            self.decisions[name] = self.given[name] if name in self.given else measure()
        return self.decisions[name]

    def content(self, options: Options) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "time_budget": options.time_budget,
            "decisions": self.given | self.decisions,
        }


def read_plan(options: Options, fine_tunes: bool) -> dict[str, Any]:
    """Return the decisions of `--plan`, if it is given and can be followed."""
    if not (options.plan and options.compresses and "auto" in options.stages):
        return {}
    path = Path(options.plan).expanduser()
    stored = read_versioned(path, _REMEDY)
    decisions = stored.get("decisions")
    if not isinstance(decisions, dict) or not all(
        isinstance(value, int | float) and 0 <= value < math.inf for value in decisions.values()
    ):
        raise InputError(f"{path} is not the plan of a search; {_REMEDY}")
    if (budget := stored.get("time_budget")) != options.time_budget:
        raise InputError(f"{path} is for --time_budget {budget}, which also sets the sample of dev; give that too")
    if fine_tunes:
        raise InputError("--plan cannot repeat fine-tuning, which follows the clock; run --do_train alone first")
    return decisions
