"""The benchmark: gather the models, score each, time them together, and show the result."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from compression_core.data.files import read_files
from compression_core.errors import InputError
from compression_core.task import Split
from compression_core.terminal import say
from slimline.benchmarking.baselines import Baselines, BenchmarkModel, onnx_model
from slimline.console import progress
from slimline.evaluation.scorer import Scorer
from slimline.machine import describe_hardware, describe_versions
from slimline.report.table import show_table
from slimline.runtime.folder import Served, open_served
from slimline.runtime.profile import milliseconds_by_operator
from slimline.runtime.session import graph_size
from slimline.runtime.timing import sample_workload, time_models
from slimline.storage.formats import FORMAT_VERSION
from slimline.storage.output_folder import make_folder, write_json

CALIBRATION_ROWS = 64
_SHOWN_OPERATORS = 8


def compare(arguments: Namespace, tasks: Path, scratch: Path) -> None:
    """Run the benchmark that `tools/benchmark.py` has parsed the arguments of."""
    served = open_served(arguments.models[0], tasks, arguments.task_folder)
    check_output_file(arguments.output_file)
    dev = read_dev(served, arguments.dev_file, arguments).sample(arguments.max_eval_samples, arguments.seed)
    metric = served.config["metric"]
    scorer = Scorer(served.evaluator, served.signature, dev, metric)
    named = [_open_model(path, served, tasks, arguments) for path in dict.fromkeys(arguments.models)]
    models = _baselines(served, dev, arguments, scratch) + named
    scores = [_score(model, scorer, arguments.batch_size) for model in progress(models, "scoring")]
    workload = sample_workload(served.signature, scorer.features, arguments.batch_size, arguments.timing_tokens)
    speeds = time_models({model.name: model.runner for model in models}, workload, arguments.rounds)
    reference, results = models[0], []
    for model, score in zip(models, scores, strict=True):
        speed, base = speeds[model.name], speeds[reference.name]
        result: dict[str, Any] = {
            "name": model.name,
            "score": score if dev.labelled or model is not reference else None,  # it would only agree with itself
            "size_bytes": model.size_bytes,
            "latency_ms": speed.latency_ms,
            "latency_p95_ms": speed.p95_ms,
            "speedup_at_1": base.latency_ms / speed.latency_ms,
            "throughput": speed.throughput,
            "speedup": speed.throughput / base.throughput,
        }
        if arguments.profile and model.graph:
            result["operators_ms"] = milliseconds_by_operator(model.graph, workload.batches, arguments.threads, scratch)
        results.append(result)
    _show(results, metric, dev, arguments)
    if arguments.output_file:
        report = {
            "format_version": FORMAT_VERSION,
            "metric": metric if dev.labelled else "agreement",
            **({} if dev.labelled else {"agreement_metric": metric, "reference": reference.name}),
            "rows": len(dev),
            "batch_size": arguments.batch_size,
            "threads": arguments.threads,
            "hardware": describe_hardware(),
            "versions": describe_versions(),
            "models": results,
        }
        write_json(arguments.output_file, report)


def check_output_file(path: Path | None) -> None:
    if path and path.is_dir():
        raise InputError(f"{path} is a folder; give --output_file the name of a file")
    if path:
        make_folder(path.parent, "--output_file")


def read_dev(served: Served, names: Sequence[str], arguments: Namespace) -> Split:
    columns = {"text_columns": tuple(arguments.text_columns), "label_column": arguments.label_column}
    return read_files(names, lambda path: served.data.read_split(path, served.config, **columns))


def _open_model(path: Path, first: Served, tasks: Path, arguments: Namespace) -> BenchmarkModel:
    if path.is_file():
        return onnx_model(str(path), path, arguments.threads)
    served = open_served(path, tasks, arguments.task_folder)
    same_tokens = len({(s.folder / "tokenizer.json").read_bytes() for s in (served, first)}) == 1
    if not same_tokens or any(served.config.get(key) != first.config.get(key) for key in ("task", "id2label")):
        raise InputError(f"{path} has another task, labels or tokenizer than {first.folder}; benchmark it by itself")
    return BenchmarkModel(str(served.folder), served.runner(arguments.threads), graph_size(served.graph), served.graph)


def _baselines(served: Served, dev: Split, arguments: Namespace, scratch: Path) -> list[BenchmarkModel]:
    """Return the baselines of the run that `served` belongs to, if there is one and they are wanted."""
    run = served.folder.resolve().parent
    if arguments.no_baselines or not ((run / "report.json").is_file() and (run / "model.onnx").is_file()):
        if arguments.openvino:
            raise InputError("--openvino adds to the baselines, so name a run's folder first, without --no_baselines")
        return []
    split = read_dev(served, arguments.train_file, arguments) if arguments.train_file else dev
    features = served.evaluator.encode(split.sample(CALIBRATION_ROWS, arguments.seed).take())
    calibration = [batch.inputs for _, batch in served.signature.sorted_batches(features, 4)]
    baselines = Baselines(run, served.config["input_dtype"], calibration, arguments.threads, scratch)
    openvino = baselines.openvino() if arguments.openvino else []  # first, since it may not be installed
    return [*baselines.in_float(), *baselines.onnxruntime_int8(), *openvino]


def _score(model: BenchmarkModel, scorer: Scorer, batch_size: int) -> float:
    try:
        return scorer(model.runner, batch_size).score
    except (KeyError, ValueError, IndexError) as error:
        raise InputError(
            f"{model.name} does not take and give what the first model does ({error!r}); leave it out"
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
        say("The file has no labels, so each model is scored on its agreement with the reference's predictions.")
    for model in models:
        if operators := model.get("operators_ms"):
            total = sum(operators.values())
            rows = [[name, f"{spent:.1f}", f"{spent / total:.0%}"] for name, spent in operators.items()]
            say()
            show_table([model["name"], "ms", "share"], rows[:_SHOWN_OPERATORS])
