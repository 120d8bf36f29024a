"""The benchmark: gather the models, score each, time them together, and show the result."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from compression_core.batches import Batch
from compression_core.data.files import read_files
from compression_core.errors import InputError
from compression_core.task import Split
from compression_core.terminal import say
from slimline.benchmarking.baselines import Entrant, baselines, float_model, onnx_entrant
from slimline.benchmarking.openvino_peer import openvino_peers
from slimline.console import progress
from slimline.evaluation.scorer import Scorer
from slimline.machine import describe_hardware, describe_versions
from slimline.report.table import show_table
from slimline.runtime.folder import Served, open_served
from slimline.runtime.profile import milliseconds_by_operator
from slimline.runtime.timing import sample_workload, time_models
from slimline.storage.formats import FORMAT_VERSION
from slimline.storage.output_folder import make_folder, write_json

CALIBRATION_ROWS = 64
_SHOWN_OPERATORS = 8


def compare(arguments: Namespace, tasks: Path, scratch: Path) -> None:
    """Run the benchmark that `tools/benchmark.py` has parsed the arguments of."""
    served = open_served(arguments.models[0], tasks, arguments.task_folder)
    if arguments.output_file:
        if arguments.output_file.is_dir():
            raise InputError(f"{arguments.output_file} is a folder; give --output_file the name of a file")
        make_folder(arguments.output_file.parent, "--output_file")
    dev = _read(served, arguments.dev_file, arguments).sample(arguments.max_eval_samples, arguments.seed)
    metric = served.config["metric"]
    scorer = Scorer(served.evaluator, served.signature, dev, metric)
    entrants = [_named(path, served, tasks, arguments) for path in dict.fromkeys(arguments.models)]
    run = served.folder.resolve().parent
    if not arguments.no_baselines and (run / "report.json").is_file() and (run / "model.onnx").is_file():
        calibration = _calibration(served, dev, arguments)
        dtype, threads = served.config["input_dtype"], arguments.threads
        name, folder = float_model(run)
        graph = folder / "model.onnx"
        peers = openvino_peers(name, graph, dtype, calibration, threads, scratch) if arguments.openvino else []
        entrants = baselines(run, dtype, calibration, threads, scratch) + peers + entrants
    elif arguments.openvino:
        raise InputError("--openvino adds to the baselines, so name a run's folder first and leave out --no_baselines")
    scores = [_score(entrant, scorer, arguments.batch_size) for entrant in progress(entrants, "scoring")]
    workload = sample_workload(served.signature, scorer.features, arguments.batch_size, arguments.timing_tokens)
    speeds = time_models({entrant.name: entrant.runner for entrant in entrants}, workload, arguments.rounds)
    first = speeds[entrants[0].name]
    models: list[dict[str, Any]] = []
    for entrant, score in zip(entrants, scores, strict=True):
        speed = speeds[entrant.name]
        models.append(
            {
                "name": entrant.name,
                "score": score if dev.labelled or models else None,  # the reference would only agree with itself
                "size_bytes": entrant.size_bytes,
                "latency_ms": speed.latency_ms,
                "speedup_at_1": first.latency_ms / speed.latency_ms,
                "throughput": speed.throughput,
                "speedup": speed.throughput / first.throughput,
            }
        )
        if arguments.profile and entrant.graph:
            models[-1]["operators_ms"] = milliseconds_by_operator(
                entrant.graph, workload.batches, arguments.threads, scratch
            )
    _show(models, metric, dev, arguments)
    if arguments.output_file:
        result = {
            "format_version": FORMAT_VERSION,
            "metric": metric if dev.labelled else "agreement",
            **({} if dev.labelled else {"agreement_metric": metric, "reference": entrants[0].name}),
            "rows": len(dev),
            "batch_size": arguments.batch_size,
            "threads": arguments.threads,
            "hardware": describe_hardware(),
            "versions": describe_versions(),
            "models": models,
        }
        write_json(arguments.output_file, result)


def _read(served: Served, names: Sequence[str], arguments: Namespace) -> Split:
    columns = {"text_columns": tuple(arguments.text_columns), "label_column": arguments.label_column}
    return read_files(names, lambda path: served.data.read_split(path, served.config, **columns))


def _named(path: Path, first: Served, tasks: Path, arguments: Namespace) -> Entrant:
    if path.is_file():
        return onnx_entrant(str(path), path, arguments.threads)
    served = open_served(path, tasks, arguments.task_folder)
    same_tokens = len({(s.folder / "tokenizer.json").read_bytes() for s in (served, first)}) == 1
    if not same_tokens or any(served.config.get(key) != first.config.get(key) for key in ("task", "id2label")):
        raise InputError(f"{path} has another task, labels or tokenizer than {first.folder}; benchmark it by itself")
    return onnx_entrant(str(served.folder), served.graph, arguments.threads)


def _calibration(served: Served, dev: Split, arguments: Namespace) -> list[Batch]:
    split = _read(served, arguments.train_file, arguments) if arguments.train_file else dev
    features = served.evaluator.encode(split.sample(CALIBRATION_ROWS, arguments.seed).take())
    return [batch for _, batch in served.signature.sorted_batches(features, 4)]


def _score(entrant: Entrant, scorer: Scorer, batch_size: int) -> float:
    try:
        return scorer(entrant.runner, batch_size).score
    except (KeyError, ValueError, IndexError) as error:
        raise InputError(
            f"{entrant.name} does not take and give what the first model does ({error!r}); leave it out"
        ) from error


def _show(models: list[dict[str, Any]], metric: str, dev: Split, arguments: Namespace) -> None:
    speeds = ["ms at 1", "speed-up", f"per s at {arguments.batch_size}", "speed-up"]
    layout = "{mb:.1f}", "{latency_ms:.1f}", "{speedup_at_1:.2f}x", "{throughput:.0f}", "{speedup:.2f}x"

    def row(model: dict[str, Any]) -> list[str]:
        score = "reference" if model["score"] is None else f"{model['score']:.2f}"
        return [model["name"], score, *(cell.format(**model, mb=model["size_bytes"] / 1e6) for cell in layout)]

    say()
    show_table(["model", metric if dev.labelled else "agreement", "MB", *speeds], [row(model) for model in models])
    say(f"\n{len(dev):,} rows, {arguments.threads} threads; speed-ups are against the first model.")
    if not dev.labelled:
        say("The file has no labels, so each model is scored on its agreement with the reference's answers.")
    for model in models:
        if operators := model.get("operators_ms"):
            total = sum(operators.values())
            rows = [[name, f"{spent:.1f}", f"{spent / total:.0%}"] for name, spent in operators.items()]
            say()
            show_table([model["name"], "ms", "share"], rows[:_SHOWN_OPERATORS])
