"""Running the scripts as a user does, or in this process, where Paddle is already imported."""

import importlib
import json
import multiprocessing
import os
import runpy
import subprocess
import sys

import numpy as np
from jobs import ROOT

from compression_core import folder_package
from slimline.runtime.session import OnnxRunner

SCRIPTS = {
    "seq-cls": ROOT / "tasks/sequence_classification/compress_seq_cls.py",
    "cascade": ROOT / "tasks/sequence_classification/compress_cascade.py",
    "token-cls": ROOT / "tasks/token_classification/compress_token_cls.py",
    "qa": ROOT / "tasks/question_answering/compress_qa.py",
    "rerank": ROOT / "tasks/reranking/compress_reranker.py",
    "embed": ROOT / "tasks/embedding/compress_embedder.py",
    "intent": ROOT / "tasks/intent_and_slots/compress_intent_slots.py",
}
QUICK_GRID = {"algo_list": "mse", "batch_size_list": 8}


def flags(**options):
    return [word for name, value in options.items() for word in (f"--{name}", str(value))]


def in_new_process(script, *words, cwd, **options):
    command = [sys.executable, script, *map(str, words), *flags(**options)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)


def status_of(task, **options):
    script = SCRIPTS[task]
    return importlib.import_module(f"{folder_package(script)}.{script.stem}").main(flags(**options))


def started(task, log, **options):
    """Return a process that runs a task's script and writes to `log`. It is forked from one that has the frameworks."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["slimline.compression"])
    process = context.Process(target=_logged, args=(task, log, options))
    process.start()
    return process


def _logged(task, log, options):
    with log.open("w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    sys.exit(status_of(task, **options))


def compress(task, output_dir, falls_short=False, **options):
    """Run a task's script, and return its report. A tiny model may be slower in INT8, which no test depends on."""
    status = status_of(task, output_dir=output_dir, **options)
    assert status in (0, 3)
    report = json.loads((output_dir / "report.json").read_text(encoding="utf-8"))
    shortfall = report["shortfall"] or ""
    assert status == (3 if shortfall else 0)
    assert bool(shortfall) == falls_short or "slower than the original" in shortfall, shortfall
    return report


def contents(folder):
    """Return every file under a folder, with its bytes and when it was written."""
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in folder.rglob("*") if file.is_file()}


def tool(name, *words):
    return runpy.run_path(ROOT / "tools" / f"{name}.py")["main"](list(map(str, words)))


def predict(capsys, folder, *words):
    capsys.readouterr()
    assert tool("predict", folder, *words) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def assert_same_models(report, expected, folder, expected_folder, tolerance=0.0):
    """Assert that two runs have the same candidates, whose files give the same logits."""
    ours, theirs = ([found["original"], *found["candidates"]] for found in (report, expected))
    assert [model["path"] for model in ours] == [model["path"] for model in theirs]
    assert tolerance or [model["scores"] for model in ours] == [model["scores"] for model in theirs]
    ids = np.random.default_rng(0).integers(5, 18, (16, 9))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    for model in ours:
        found, wanted = (OnnxRunner(place / model["path"], 1)(inputs)[0] for place in (folder, expected_folder))
        rounded = tolerance and "float_products" in model  # the least change can move a value to the next integer
        assert np.abs(found - wanted).mean() <= (0.05 * wanted.std() if rounded else tolerance), model["name"]
