"""How often the floor holds: draw dev sets from a labelled pool, choose a model on each, and score it on the rest.

The candidates are the models that a run kept and, for a classifier or a tagger, cascades of them. Of those that
pass, the furthest from the original is chosen. A pool of less than twice a dev set is drawn from with replacement, and
all of it is the rest.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import numpy as np

from compression_core.data.files import read_files
from slimline.candidates.route import row_confidences
from slimline.cascade.sweep import Calibration, routed
from slimline.evaluation.divergence import divergence
from slimline.evaluation.drop import DropEstimator, drop_between
from slimline.evaluation.scorer import Evaluation, Scorer
from slimline.runtime.folder import open_served
from slimline.runtime.session import OnnxRunner

SIZES = 300, 1000
ROUTED_SHARES = 0.05, 0.1, 0.15, 0.2, 0.27, 0.35, 0.45, 0.6
HOPELESS = 4  # times the allowed drop; no draw would choose such a model


def cascades(scorer: Scorer, original: Evaluation, first: Evaluation, last: Evaluation) -> list[Evaluation]:
    ids = [feature.inputs["input_ids"] for feature in scorer.features]
    temperature = Calibration(scorer, original).temperature(first)
    sure = row_confidences([row for (row,) in first.logits], ids, temperature)
    return [routed(scorer, [first, last], (sure < np.quantile(sure, share)).astype(int)) for share in ROUTED_SHARES]


def simulate(
    scorer: Scorer, original: Evaluation, models: list[Evaluation], draws: int, allowed: float = 1.0
) -> dict[int, dict[str, float]]:
    """Return, by dev size, the share of draws that keep the floor: by the rule, and by the dev score alone."""
    outputs, estimator = scorer.signature.outputs, DropEstimator(scorer, original, 0)
    models = sorted(models, key=lambda model: -scorer.agreement(model.answers, original.answers))
    if len(outputs) == 1 and outputs[0].kind.has_confidence and len(models) > 2:
        models += cascades(scorer, original, models[-1], models[1])
    models = [model for model in models if original.score - model.score < HOPELESS * allowed]
    models.sort(key=lambda model: scorer.agreement(model.answers, original.answers))
    tallies: dict[tuple[int, float], np.ndarray] = {}

    def scores(index: int, scale: float, rows: np.ndarray) -> np.ndarray:
        if (index, scale) not in tallies:
            tallies[index, scale] = estimator.tallies([*models, original][index], scale)
        return estimator.jackknife(tallies[index, scale][rows])

    def drop(model: Evaluation, rows: np.ndarray) -> float:
        before, after = (scorer.evaluator.scores(np.asarray(e.tallies)[rows])[scorer.metric] for e in (original, model))
        return before - after

    divergences = [divergence(model.logits, original.logits, scorer.features, outputs) for model in models]
    random, count, results = np.random.default_rng(0), len(scorer.rows), {}
    for size in SIZES:
        by_rule, by_dev = list[float](), list[float]()
        for _ in range(draws):
            dev = random.choice(count, size, replace=2 * size > count)
            rest = np.arange(count) if 2 * size > count else np.setdiff1d(np.arange(count), dev)
            scale = estimator.calibrate(dev)
            own, passing = scores(-1, scale, dev), [i for i, model in enumerate(models) if drop(model, dev) <= allowed]
            bounded = (
                i for i in passing if drop_between(own, scores(i, scale, dev), size, divergences[i]).bound <= allowed
            )
            for drops, chosen in (by_rule, next(bounded, None)), (by_dev, next(iter(passing), None)):
                drops.append(0.0 if chosen is None else drop(models[chosen], rest))
        holds, on_dev = (float(np.mean(np.array(drops) <= allowed + 1e-9)) for drops in (by_rule, by_dev))
        results[size] = {"holds": holds, "mean_drop": float(np.mean(by_rule)), "holds_by_dev_alone": on_dev}
    return results


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the folder of a finished run")
    parser.add_argument("pool", help="a labelled file that the original was not trained on")
    parser.add_argument("--draws", type=int, default=100)
    arguments = parser.parse_args(argv)
    served = open_served(arguments.run, Path(__file__).resolve().parent.parent / "tasks", None)
    pool = read_files([arguments.pool], lambda path: served.data.read_split(path, served.config))
    scorer = Scorer(served.evaluator, served.signature, pool, served.config["metric"])
    report = json.loads((arguments.run / "report.json").read_text(encoding="utf-8"))
    kept = [report["original"], *(model for model in report["candidates"] if model.get("kept", True))]
    original, *models = (scorer(OnnxRunner(arguments.run / model["path"], 0), 32) for model in kept)
    print(json.dumps(simulate(scorer, original, models, arguments.draws), indent=2))


if __name__ == "__main__":
    main()
