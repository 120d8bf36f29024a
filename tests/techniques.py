"""Measure what each technique of `auto` contributes, for the table in docs/results.md.

Give it a task's script, then that script's options. In place of the search, it makes one model for each
technique, all cut for about the same speed, and prints the table.
"""

import importlib
import json
import sys
from fractions import Fraction
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from compression_core import folder_package
from compression_core.options import usable_cores
from slimline.machine import prepare_for_paddle

GAIN, GENTLE_GAIN, TOKENS = 2, 1.5, 12_000


def one_by_one(search):
    from compression_core.pruning.sublayers import sublayers
    from compression_core.pruning.surgery import at_width, keep
    from compression_core.quantization.spec import QuantizationSpec
    from slimline.search.sensitivity import Study

    model, stages = search.trials.unpruned, search.stages
    exporter = stages.exporter(model)
    search.trials.enter(exporter, QuantizationSpec(), None, "float graph")
    run_time = search.trials.plan_for(exporter, search.logit_error, stores=False)
    search.trials.enter(exporter, *run_time, "quantised with run-time scales")
    graph = stages.folder.path / search.root.candidate.path
    study = Study(model, graph, search.data, search.text.sample(TOKENS), stages.scorer, limit=1)

    def cut(first_layers=0, gain=GAIN, *, gates=False, forks=False):
        cuts = study.cuts_with(first_layers, gates=gates, forks=forks)
        return min((c for c in cuts if c.gain >= gain), key=lambda c: c.harm)

    uneven, ladders, places = cut(), study.pruner.ladders, sublayers(model.config)
    kept = [ladders[place].kept(uneven.sizes[place]) for place in places]
    search.try_model(keep(model, kept[::2], kept[1::2]), "uneven cut, no refit")
    search.try_model(study.make(uneven), "uneven cut, refitted")
    even = at_width(model.config, Fraction(5, 12))
    search.try_model(study.pruner.prune({place: place.count(even) for place in places}), "even cut, refitted")
    if model.head_reads_cls:
        search.try_model(study.make(cut(2, gates=True)), "uneven cut with gates and 2 first-token layers")
        search.try_model(study.make(cut(0, GENTLE_GAIN, gates=True)), "gentler cut with gates")
        search.try_model(study.make(cut(2, GENTLE_GAIN, gates=True)), "gentler cut with gates and 2 first-token layers")
    search.try_model(study.make(cut(gates=True, forks=True)), "uneven cut with gates and forks")
    search.distil(search.try_model(study.make(cut(gates=True)), "uneven cut with gates"), 120)
    return "every technique had been tried"


if __name__ == "__main__":
    prepare_for_paddle(usable_cores())
    from slimline.search.auto import Search
    from slimline.search.cascading import CascadeSearch

    Search.go_on = CascadeSearch.go_on = one_by_one
    script, flags = Path(sys.argv[1]).resolve(), sys.argv[2:]
    if status := importlib.import_module(f"{folder_package(script)}.{script.stem}").main(
        [*flags, "--strategy", "auto"]
    ):
        sys.exit(status)
    report = json.loads((Path(flags[flags.index("--output_dir") + 1]) / "report.json").read_text())
    for row in report["candidates"]:
        print(f"{row['made_by']:50}{row['speedup']:5.2f}x{row['drop']:7.2f}{1000 * row['divergence']:8.1f}")
