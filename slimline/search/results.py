"""What a search leaves: `best/`, the reports, its plan, and the models on the speed-quality frontier."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from compression_core.cascade.options import CascadeOptions
from slimline.candidates.candidate import Candidate
from slimline.cascade.assembly import CASCADE_LOSES, with_speeds
from slimline.search import constants
from slimline.search.trials import Trial, Trials
from slimline.storage.layout import SEARCH_FOLDER, SEARCH_PLAN
from slimline.storage.output_folder import write_json


def write_best(trials: Trials, best: Trial, reason: str, *, final: bool) -> dict[str, Any]:
    """Write `best/`, the plan and the reports, which give `reason` for going no further. Return the report."""
    store, sections, options = trials.store, trials.selector.sections, trials.options
    kept = _kept(trials, best) if final else trials.all

    def described(trial: Trial) -> Candidate:
        more = {"made_by": trial.made_by, "kept": trial in kept}
        more |= {"student": trial.pretrained} if trial.pretrained else {}
        return replace(trial.candidate, details={**trial.candidate.details, **more})

    store.candidates = [*map(described, trials.all)]
    speeds, seconds = trials.speeds(), trials.timer.elapsed()
    sections.pop("cascade", None)
    if best.stages:
        timed = speeds["original"], speeds[best.stages[-1]], speeds[best.name]
        sections["cascade"] = with_speeds(best.section, *timed) if final else best.section
    outcome = f"After {seconds:.0f} s of {options.budget_seconds:.0f}, {reason}.{_nearest_miss(trials, best)}"
    sections["search"] = {"budget_seconds": options.budget_seconds, "seconds": round(seconds, 1), "outcome": outcome}
    with store.folder.writing(SEARCH_FOLDER) as staged:
        write_json(staged / SEARCH_PLAN, trials.plan.content(options))
    lost = isinstance(options, CascadeOptions) and not best.stages and any(trial.stages for trial in trials.all)
    return trials.selector.write_results(speeds, described(best), shortfall=CASCADE_LOSES if lost else "", final=final)


def finish(trials: Trials, reason: str) -> dict[str, Any]:
    """Time and check the best model in full, write the results, and remove the files that the user has no need of."""
    timed: list[Trial] = []
    while (best := trials.best()) not in timed:  # with a target, a new timing may change which is best
        seconds = 0 if timed else constants.FINAL_TIMING_SHARE * trials.options.budget_seconds
        trials.time([best, *map(trials.named, best.stages[-1:])], seconds)
        timed.append(best)
        if trials.options.target_speedup:
            best.cost = 1 / trials.plan.decide(f"final speed-up of {best.name}", lambda: best.relative_speed.throughput)
    parts = [*map(trials.named, best.stages)] or [best]
    for trial in parts:
        _export_in_full(trials, trial)
    report = write_best(trials, best, reason, final=True)

    folder, graphs = trials.store.folder, {trial.candidate.path for trial in _kept(trials, best)}
    whole = {trial.candidate.path.parent for trial in parts}
    for file in map(Path, sorted(folder.files)):
        is_trial = file.parent.parent == Path(SEARCH_FOLDER)
        is_needed = file.with_name(file.name.removesuffix(".data")) in graphs or file.parent in whole
        is_paddle_graph = file.suffix in (".pdiparams", ".json") and file.stem in ("model", "quant_emb")
        # A cascade cannot run on its stages' Paddle graphs. The original's stays if it is served, or is a new model.
        is_spare = bool(best.stages) if is_trial else file.parent == Path() and _original_is_at_hand(trials, best)
        if (is_trial and not is_needed) or (is_paddle_graph and is_spare):
            folder.remove(file)
    return report


def _original_is_at_hand(trials: Trials, best: Trial) -> bool:
    in_a_folder = trials.unpruned_model.source.folder is not None and "config.json" not in trials.store.folder.files
    return in_a_folder and best.candidate.path.parent != Path() and not trials.options.do_export


def _kept(trials: Trials, best: Trial) -> list[Trial]:
    """Return the best model, its stages, and those that no other beats in both cost and expected drop."""

    def place(trial: Trial) -> tuple[float, float]:
        """Of those that should lose nothing, the one that gains most on dev is the better."""
        return trial.cost, trial.candidate.drop.expected or min(trial.candidate.drop.on_labels, 0)

    def is_beaten(trial: Trial) -> bool:
        ours, others = place(trial), map(place, trials.all)
        return any(cost <= ours[0] and drop <= ours[1] and (cost, drop) != ours for cost, drop in others)

    return [
        t
        for t in trials.all
        if t is best or t.name in best.stages or (t.spec is None and not t.stages) or not is_beaten(t)
    ]


def _nearest_miss(trials: Trials, best: Trial) -> str:
    faster = [trial for trial in trials.all if trial.relative_speed.throughput > best.relative_speed.throughput]
    misses = [trial for trial in faster if not trials.meets_goal(trial)]
    if trials.options.target_speedup or not misses:
        return ""
    nearest = min(misses, key=lambda trial: trial.candidate.drop.bound)
    lost = ", ".join(nearest.candidate.lost_classes)
    return f" The nearest faster model is {trials.describe(nearest)}." + f" It loses too much of {lost}." * bool(lost)


def _export_in_full(trials: Trials, trial: Trial) -> None:
    """Write and check the Paddle graph, which a trial goes without."""
    if trial.spec is not None:
        store, path = trials.store, trial.candidate.path
        exporter = store.exporter(trials.model_of(trial))
        with store.stopwatch("export"), store.folder.writing(path.parent) as staged:
            parity = exporter.save(staged / path.stem, trial.spec, trial.logit_error).differences
            for duplicate in staged.glob("*.onnx*"):  # the file that was scored stays
                duplicate.unlink()
        trial.candidate = replace(trial.candidate, details={**trial.candidate.details, "parity": parity})
