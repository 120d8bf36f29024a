"""What a run understood and what it will do: `plan.json`, and the lines that open a run."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compression_core.cascade.options import CascadeOptions
from compression_core.data.taken_columns import taken_columns
from compression_core.errors import InputError
from compression_core.models.source import Source
from compression_core.options import DYNAMIC, Options
from compression_core.terminal import say
from slimline.data.overlap import overlap_of
from slimline.data.task_data import TaskData
from slimline.storage.formats import FORMAT_VERSION, read_versioned
from slimline.storage.output_folder import make_folder, write_json
from slimline.vocabulary.cut import Cut

_SHOWN_LABELS = 12


def describe_plan(
    data: TaskData, source: Source, fine_tunes: bool, cut: Cut | None, cascade: list[dict[str, Any]]
) -> dict[str, Any]:
    """Return the content of `plan.json`."""
    options, task = data.options, data.task
    stages = [*(["fine_tune"] if fine_tunes else []), *(options.stages if options.compresses else ())]
    plan: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "task": task.settings["task"],
        "problem_type": task.settings.get("problem_type"),
        "metric": data.metric,
        "model": {"name": source.name, "family": source.family.name, "layers": len(source.encoder_config.heads)},
        "stages": stages,
        "columns": taken_columns(),
        "overlap": overlap_of(data),
    }
    if isinstance(options, CascadeOptions):
        stages.append("cascade")
    if cascade:
        plan["cascade"] = cascade
    if cut is not None:
        stages.insert(0, "cut_vocabulary")
        plan["vocabulary"] = {"size_before": len(cut.pieces.tokens), "size_after": len(cut.kept)}
    if fine_tunes or options.trains:
        plan["training_steps"] = data.training_steps
    if "auto" in stages:
        plan["time_budget_seconds"] = options.budget_seconds
    if "prune" in stages:
        plan["keep_flops"] = options.keep_flops
    if "dynabert" in stages:
        plan["widths"] = [str(width) for width in options.widths]
    if "ptq" in stages:
        plan["ptq"] = [DYNAMIC, *options.grid]
    for name in ("train", "dev", "test"):
        if (split := getattr(task.splits, name)) is not None:
            counts = task.label_counts(split) if split.labelled and len(split) else {}
            plan[name] = {
                "source": split.source,
                "rows": len(split),
                "labelled": split.labelled,
                "label_counts": counts,
            } | ({"corpus": len(split.corpus)} if split.corpus else {})
    return plan


def save_plan(plan: dict[str, Any], options: Options) -> None:
    """Write `plan.json`, in place of an earlier plan but not of the user's own file."""
    path = Path(options.output_dir) / "plan.json"
    make_folder(path.parent)
    remedy = "move it away, or choose another --output_dir"
    if path.exists() and "stages" not in read_versioned(path, remedy):
        raise InputError(f"{path} is not a plan that Slimline wrote; {remedy}")
    write_json(path, plan)


def show_plan(plan: dict[str, Any], *, in_full: bool) -> None:
    model = plan["model"]
    say(f"model: {model['name']} ({model['family']}, {model['layers']} layers)")
    for index, stage in enumerate(plan.get("cascade", ())):
        say(f"stage {index}: {stage['layers']} layers of {stage['name']}{', to be trained' if stage['trains'] else ''}")
    for name in ("train", "dev", "test"):
        if (split := plan.get(name)) and split["rows"]:
            say(f"{name}: {split['rows']:,} rows of {split['source']}{'' if split['labelled'] else ', without labels'}")
            if name == "dev" and "corpus" in split:
                say(f"corpus: {split['corpus']:,} passages")
            if in_full and (counts := [f"{label} {count:,}" for label, count in split["label_counts"].items()]):
                more = f", and {len(counts) - _SHOWN_LABELS} more" if len(counts) > _SHOWN_LABELS else ""
                say(f"  {', '.join(counts[:_SHOWN_LABELS])}{more}")
    _show_columns(plan["columns"])
    _show_overlap(plan["overlap"] or {})
    agreement = "" if plan["dev"]["labelled"] else ", as agreement with the original"
    say(f"stages: {', '.join(plan['stages']) or 'none'}; scored by {plan['metric']}{agreement}")
    if "training_steps" in plan:
        limit = ", or as many as fit in half of --time_budget" if "time_budget_seconds" in plan else " a stage"
        say(f"training: {plan['training_steps']:,} steps{limit}")
    if in_full and "vocabulary" in plan:
        say("vocabulary: {size_after:,} of {size_before:,} tokens kept".format(**plan["vocabulary"]))
    for name in ("widths", "ptq") if in_full else ():
        if name in plan:
            say(f"{name}: {', '.join(plan[name])}")


def _show_columns(by_file: dict[str, dict[str, list[str]]]) -> None:
    files: dict[str, list[str]] = {}
    for file, columns in by_file.items():
        roles = [f"{role} from {', '.join(map(repr, names))}" for role, names in columns.items() if names]
        files.setdefault("; ".join(roles), []).append(file)
    for columns_taken, (first, *others) in files.items():
        which = "" if len(files) == 1 else f" of {first}{f' and {len(others)} more' if others else ''}"
        say(f"columns{which}: {columns_taken}")


def _show_overlap(overlap: dict[str, int]) -> None:
    shared = [f"{count:,} {name} rows" for name in ("dev", "test") if (count := overlap.get(f"{name}_rows"))]
    removed = [f"{n:,} from {name}" for name in ("train", "dev", "test") if (n := overlap.get(f"removed_from_{name}"))]
    if shared:
        outcome = f"left out: {', '.join(removed)}" if removed else "this run fits nothing on them"
        say(f"overlap: {' and '.join(shared)} are also in train; {outcome}")
