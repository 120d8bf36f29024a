"""The names of what a run writes in its output folder."""

from __future__ import annotations

from compression_core.cascade.options import CascadeOptions
from compression_core.options import DYNAMIC, Options, width_folder

MANIFEST, REPORT, LOG = "manifest.json", "report.json", "framework.log"
BEST, RESUME_FOLDER, SEARCH_FOLDER, CASCADE_FOLDER = "best", "resume", "auto", "cascade"
SEARCH_PLAN = "plan.json"  # in the search's folder
CUT_FOLDER, UNCUT_FOLDER = "pretrained_model", "uncut"  # the checkpoint with a cut vocabulary, and the export without


def stage_folder(index: int) -> str:
    return f"stage_{index}"


def written_names(options: Options, fine_tunes: bool) -> list[str]:
    """Return the files and folders that the run will write at the top of its output folder."""
    stages = options.stages if options.compresses else ()
    pruned = bool({"prune", "dynabert"} & {*stages})
    qat_on_top = "qat" in stages and not pruned
    embeddings_on_top = "embeddings" in stages and (qat_on_top or not {"ptq", "qat"} & {*stages})
    prefixes = ["model", *(["int8"] if qat_on_top else []), *(["quant_emb"] if embeddings_on_top else [])]
    names = [REPORT, "report.html", *(f"{p}.{kind}" for p in prefixes for kind in ("json", "pdiparams", "onnx"))]
    if isinstance(options, CascadeOptions) and options.stage_names:
        on_top = [name for name in names if not name.startswith("quant_emb")]
        return [*on_top, *map(stage_folder, range(len(options.stage_names))), CASCADE_FOLDER, BEST]
    if fine_tunes:
        names += ["model_state.pdparams", "config.json", "tokenizer.json"]
    if options.prune_embeddings:
        names += [CUT_FOLDER, UNCUT_FOLDER]
    if "auto" in stages:
        names.append(SEARCH_FOLDER)
    if "prune" in stages:
        names.append(options.prune_folder)
    elif "dynabert" in stages:
        names += map(width_folder, options.widths)
    if qat_on_top:
        names += ["best_quant.pdparams", "int8.scales"]
    if {"ptq", "qat"} & {*stages}:
        names += [DYNAMIC, *(options.grid if "ptq" in stages and not pruned else ())]
    return [*names, BEST] if stages else names
