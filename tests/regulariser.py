"""Measure what the difficulty-aware regulariser does, for the table in docs/results.md.

Give it the options of `slimline cascade`, with two named stages. In place of the run, it makes the last stage and
derives difficulty once, then trains the first stage from each of a few seeds, with the regulariser and without.
"""

import sys
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from compression_core import run
from tasks.sequence_classification import compress_cascade

SEEDS, EXITS = 2, (0.3, 0.5, 0.7)


def compare(data, members, warnings, trains, code):
    from compression_core.terminal import say
    from slimline.cascade.sweep import Sweep
    from slimline.framework import copying_kernels
    from slimline.methods.cascade import StageMaker
    from slimline.methods.strategy import Stages
    from slimline.stopwatch import Stopwatch
    from slimline.training.loop import fit

    def trained(maker, training, seed):
        model = maker.load(seed)
        if maker.member.trains:
            fit(model, replace(training, options=replace(training.options, seed=seed)), "training")
        return maker.stages.scorer(model, 32)

    options, scorer = data.options, run._scorer(data)
    small, big = (StageMaker(member, options, Stages(data, scorer, None, Stopwatch())) for member in members)
    with copying_kernels():
        last = trained(big, big.training_job(first=False), options.seed)
        say(f"the last stage scores {last.score:.2f}; then the first alone, and the cascade at early exits of {EXITS}")
        jobs = {"off": small.training_job(first=False), "on": small.training_job(first=True)}
        for seed in range(options.seed, options.seed + SEEDS):
            for name, training in jobs.items():
                first = trained(small, training, seed)
                sweep = Sweep(scorer, last, [first], seed)
                points = [min(sweep.points, key=lambda p, at=at: abs((p.places == 0).mean() - at)) for at in EXITS]
                scores = [first.score, *(sweep.score(point, last) for point in points)]
                say(f"seed {seed}, {name:3}: {'  '.join(f'{score:.2f}' for score in scores)}")


if __name__ == "__main__":
    run._run_named_stages = compare
    sys.exit(compress_cascade.main())
