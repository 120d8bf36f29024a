"""Whole runs of the sequence classification script and of the tools, on a tiny model that has learnt its task."""

import json
import runpy
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from jobs import ROOT, sentences, write_sentiment
from runs import QUICK_GRID, SCRIPTS, compress, flags, in_new_process, predict, status_of, tool
from tiny import encode, write_checkpoint

from compression_core.errors import CheckError
from compression_core.models.model import weights_of
from compression_core.models.source import open_source
from slimline.compression import Compression
from slimline.evaluation.scorer import Scorer
from slimline.runtime.session import OnnxRunner

FIELDS = {"name", "path", "score", "size_bytes", "latency_ms", "throughput", "speedup"}

BEST_FILES = (
    "README.md",
    "config.json",
    "model.onnx",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
)
PEERS = Path(__file__).parents[1] / ".venv/peers/bin/python"


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    """Data, and a model that `--do_train` has fine-tuned on it."""
    folder = tmp_path_factory.mktemp("given")
    files = {
        "train_file": write_sentiment(folder / "train.tsv", 300),
        "dev_file": write_sentiment(folder / "dev.tsv", 60, 1),
    }
    report = compress(
        "seq-cls", folder / "model", model_name_or_path=write_checkpoint(folder / "bare", head=None), **files,
        do_train=True, do_eval=True, do_export=True, export_model_dir=folder / "exported",
        learning_rate=3e-3, max_steps=80,
    )  # fmt: skip
    assert (report["original"]["score"], report["best"], report["candidates"]) == (100, None, [])
    return {"model_name_or_path": folder / "model", **files}


@pytest.fixture(scope="module")
def run(given, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    before = {path: path.stat().st_mtime_ns for path in given["model_name_or_path"].iterdir()}
    result = in_new_process(
        SCRIPTS["seq-cls"], "--width_mult_list", "2/3", cwd=folder, **given, output_dir="out",
        strategy="dynabert ptq embeddings", algo_list="abs_max", batch_size_list=4, max_steps=3, logging_steps=2,
        test_file=write_sentiment(folder / "test.tsv", 30, 2),
    )  # fmt: skip
    assert result.returncode == 0, result.stderr
    assert before == {path: path.stat().st_mtime_ns for path in given["model_name_or_path"].iterdir()}
    report = json.loads((folder / "out/report.json").read_text())
    return SimpleNamespace(out=folder / "out", report=report, stdout=result.stdout, stderr=result.stderr)


def test_every_stage_writes_its_files(run):
    base = "width_mult_0.67"
    prefixes = ["model", "dynamic/int8", "dynamic/quant_emb", f"{base}/model"]
    prefixes += [f"{base}/{cell}/{name}" for cell in ("dynamic", "abs_max4_1") for name in ("int8", "quant_emb")]
    assert (run.out / base / "model_state.pdparams").is_file()
    assert [model["path"] for model in (run.report["original"], *run.report["candidates"])] == [
        f"{p}.onnx" for p in prefixes
    ]
    assert all((run.out / f"{p}.{kind}").is_file() for p in prefixes for kind in ("json", "pdiparams", "onnx"))
    assert sorted(path.name for path in (run.out / "best").iterdir()) == sorted(BEST_FILES)
    assert not list(run.out.rglob(".*"))


def test_the_report_describes_the_saved_files(run):
    report, best = run.report, run.report["best"]
    assert {"format_version", "task", "metric", "options", "versions", "hardware", "seconds"} <= report.keys()
    for model in (report["original"], best, *report["candidates"]):
        assert model.keys() >= FIELDS
        path = "best/model.onnx" if model is report["best"] else model["path"]
        assert model["size_bytes"] == (run.out / path).stat().st_size
        assert model["speedup"] == pytest.approx(model["throughput"] / report["original"]["throughput"])
    inputs = encode(open_source(report["options"]["model_name_or_path"]), sentences(8))
    served, own = (OnnxRunner(run.out / path, 1)(inputs)[0] for path in ("best/model.onnx", best["path"]))
    assert served.argmax(axis=1).tolist() == own.argmax(axis=1).tolist()
    assert served == pytest.approx(own, rel=0.1)
    eligible = [model for model in report["candidates"] if model["drop"] <= 1]
    assert best["met"]
    assert best["throughput"] >= 0.95 * max(model["throughput"] for model in eligible)
    assert best["drop_interval"][0] <= best["drop"] <= best["drop_interval"][1]
    assert best["parity"].keys() == {"paddle_inference", "onnxruntime", "jit_load", "executor"}
    assert best["runtime_agreement"] == 100
    assert (report["test"]["rows"], report["test"]["original"]) == (30, 100)


def test_the_terminal_has_our_lines_and_no_noise(run):
    assert "dynabert: step 2/3, epoch 1, batch 2, learning rate" in run.stdout
    (selected,) = (line for line in run.stdout.splitlines() if line.startswith("* "))
    assert selected.startswith(("* INT8", "* float")) and selected.endswith(run.report["best"]["path"])
    assert "% of the FLOPs, static scales (abs_max on 4 rows), INT8 embeddings" in run.stdout
    assert all(line.endswith(" left") or line.startswith("warning: ") for line in run.stderr.splitlines())
    assert "Paddle2ONNX" not in run.stdout
    assert "Paddle2ONNX" in (run.out / "framework.log").read_text()


def test_the_score_is_reproduced_with_only_the_serving_libraries(run, given):
    result = in_new_process(ROOT / "tests/serve_alone.py", run.out / "best", given["dev_file"], cwd=run.out)
    assert float(result.stdout) == pytest.approx(run.report["best"]["score"])


def test_a_width_reloads_in_another_process_and_trains(run, given, tmp_path):
    options = given | {"model_name_or_path": run.out / "width_mult_0.67"}
    saved = next(model for model in run.report["candidates"] if model["name"] == "width_mult_0.67/model")
    reloaded = compress("seq-cls", tmp_path / "scored", **options, do_eval=True)["original"]
    assert (reloaded["score"], reloaded["heads"], reloaded["neurons"]) == (saved["score"], [2, 2], [42, 42])
    trained = compress("seq-cls", tmp_path / "trained", **options, do_train=True, max_steps=40, learning_rate=2e-3)
    assert trained["original"]["score"] == 100


def test_predict_gives_labels_without_paddle(run, given, capsys):
    script = "import sys; sys.modules['paddle'] = None; from slimline.tools.predict import main; main()"
    result = in_new_process("-c", script, run.out / "best", "--text", "a good film", "--text", "very dull", cwd=run.out)
    assert [json.loads(line)["label"] for line in result.stdout.splitlines()] == ["positive", "negative"], result.stderr
    exported = given["model_name_or_path"].parent / "exported"
    predictions = predict(capsys, exported, "--file", given["dev_file"])
    assert [prediction["label"] for prediction in predictions] == ["positive", "negative"] * 30


def test_predict_refuses_a_broken_or_newer_folder(run, tmp_path, capsys):
    best = shutil.copytree(run.out / "best", tmp_path / "best")
    (best / "model.onnx").write_bytes(b"cut short")
    assert tool("predict", best, "--text", "good") == 2
    assert "model.onnx" in capsys.readouterr().err
    (best / "config.json").write_text('{"format_version": 2}')
    assert tool("predict", best, "--text", "good") == 2
    assert "format_version 2" in capsys.readouterr().err


def test_the_benchmark_scores_and_times_models_beside_real_baselines(run, given, tmp_path):
    other = run.out / "dynamic/int8.onnx"
    words = "--dev_file", given["dev_file"], "--rounds", 1, "--profile", "--output_file", tmp_path / "result.json"
    assert tool("benchmark", run.out, other, *words) == 0
    models = {model["name"]: model for model in json.loads((tmp_path / "result.json").read_text())["models"]}
    peers = ["ONNX Runtime dynamic INT8", "ONNX Runtime static INT8"]
    assert list(models) == [
        "original, ONNX Runtime",
        "original, Paddle Inference",
        *peers,
        str(run.out / "best"),
        str(other),
    ]
    assert models[str(run.out / "best")]["score"] == run.report["best"]["score"]
    assert min(model["score"] for model in models.values()) > 95
    for peer in peers:
        assert models[peer]["operators_ms"].keys() & {"DynamicQuantizeMatMul", "MatMulIntegerToFloat"}


@pytest.mark.skipif(not PEERS.exists(), reason="requirements-peers.txt is not installed in .venv/peers")
def test_openvino_joins_the_benchmark_as_a_peer(run, given, tmp_path):
    words = "--dev_file", given["dev_file"], "--rounds", "1", "--openvino", "--output_file", tmp_path / "result.json"
    subprocess.run([PEERS, "-m", "tools.benchmark", run.out, *words], cwd=PEERS.parents[3], check=True)
    models = {model["name"]: model for model in json.loads((tmp_path / "result.json").read_text())["models"]}
    assert models["original, OpenVINO"]["score"] == run.report["original"]["score"]
    assert models["OpenVINO, NNCF INT8"]["score"] > 95
    assert models["OpenVINO, NNCF INT8"]["size_bytes"] < models["original, OpenVINO"]["size_bytes"]


def test_when_every_model_misses_the_floor_best_is_the_original(given, tmp_path, capsys):
    ruinous = {"width_mult_list": "0.01", "max_steps": 1, "warmup_ratio": 0, "learning_rate": 10}
    report = compress("seq-cls", tmp_path, falls_short=True, **given, strategy="dynabert", **ruinous)
    (ruined,) = report["candidates"]
    assert ruined["drop"] > 1
    assert (tmp_path / ruined["path"]).is_file()
    assert (report["best"]["name"], report["best"]["drop"], report["best"]["drop_interval"]) == ("original", 0, None)
    assert (tmp_path / "best/model.onnx").read_bytes() == (tmp_path / "model.onnx").read_bytes()
    assert "NOT MET: no faster model is within the floor" in capsys.readouterr().out.splitlines()[-2]
    assert "best/ is the original" in (tmp_path / "report.html").read_text()


def test_plain_text_is_enough_and_the_report_says_how_it_scored(given, tmp_path, capsys):
    text = tmp_path / "text.txt"
    text.write_text("\n".join(line.split("\t")[0] for line in given["train_file"].read_text().splitlines()[1:]))
    options = {"model_name_or_path": given["model_name_or_path"], "train_file": text}
    report = compress("seq-cls", tmp_path / "out", **options, strategy="embeddings")
    assert report["scored_against"] == "agreement with the original"
    assert report["original"]["score"] == 100
    assert report["best"]["met"]
    assert status_of("seq-cls", **options, output_dir=tmp_path / "trained", do_train=True) == 2
    assert "no labels" in capsys.readouterr().err


def test_swapped_labels_draw_a_warning(given, tmp_path):
    swapped = tmp_path / "swapped.tsv"
    swapped.write_text(given["dev_file"].read_text().replace("positive", "0").replace("negative", "1"))
    report = compress("seq-cls", tmp_path / "out", **given | {"dev_file": swapped}, do_eval=True)
    assert "probably mismatched" in report["warnings"][0]


def test_a_floor_that_cannot_fail_draws_warnings(given, tmp_path):
    one_class = tmp_path / "dev.tsv"
    one_class.write_text("sentence\tlabel\na good film\tnegative\nvery great\tnegative\n")
    report = compress("seq-cls", tmp_path / "out", **given | {"dev_file": one_class}, strategy="embeddings")
    for cause in ("one label throughout", "any model is within the floor", "2 dev rows"):
        assert any(cause in warning for warning in report["warnings"])


def test_neither_best_nor_an_export_replaces_a_checkpoint(given, tmp_path, capsys):
    model = write_checkpoint(tmp_path / "best")
    before = (model / "config.json").read_bytes()
    options = given | {"model_name_or_path": model}
    assert status_of("seq-cls", **options, output_dir=tmp_path, overwrite_output_dir=True) == 2
    assert "would replace the model's folder" in capsys.readouterr().err
    assert status_of("seq-cls", **given, output_dir=tmp_path / "out", do_export=True, export_model_dir=model) == 2
    assert "already holds config.json" in capsys.readouterr().err
    assert (model / "config.json").read_bytes() == before


@pytest.mark.parametrize("way", ["plain", "cut", "named"])
def test_corrupt_weights_do_not_cost_the_run_that_was_to_be_replaced(given, tmp_path, capsys, way):
    model, out = write_checkpoint(tmp_path / "model"), tmp_path / "out"
    compress("seq-cls", out, **given, do_eval=True)
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    weights = model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + np.float32("nan").tobytes())
    options = given | {"model_name_or_path": model, "prune_embeddings": way == "cut"}
    if way == "named":
        options = {
            "dev_file": given["dev_file"],
            "cascade_model_name_or_path": f"{model};{given['model_name_or_path']}",
        }
    task = "cascade" if way == "named" else "seq-cls"
    assert status_of(task, **options, output_dir=out, overwrite_output_dir=True) == 2
    assert "holds NaN" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in out.rglob("*") if path.is_file()} == before


def test_a_dry_run_writes_only_its_plan(given, tmp_path):
    assert status_of("seq-cls", **given, output_dir=tmp_path, dry_run=True, max_train_samples=50) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["plan.json"]
    plan = json.loads((tmp_path / "plan.json").read_text())
    assert (plan["stages"], plan["train"]["rows"] + plan["overlap"]["removed_from_train"]) == (["auto"], 50)
    assert plan["dev"]["label_counts"] == {"negative": 30, "positive": 30}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dev_file": "absent.tsv"}, "absent.tsv"),
        ({"strategy": "dynabrt"}, "dynabrt"),
        ({"width_mult_list": "5/4"}, "5/4"),
        ({"train_file": "neutral.tsv"}, "neutral.tsv, row 3: unknown label 'neutral'"),
        ({"metric": "bleu"}, "accuracy"),
        ({"max_seq_length": 9000}, "at most 512"),
        ({"model_name_or_path": "./absent"}, "./absent"),
        ({"output_dir": "neutral.tsv"}, "cannot write"),
        ({"model_name_or_path": "."}, "never written to"),
    ],
)
def test_bad_input_stops_the_run_before_any_work(given, tmp_path, monkeypatch, capsys, options, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "paddle", None)
    (tmp_path / "neutral.tsv").write_text("sentence\tlabel\ngood\tpositive\nso so\tneutral\nbad\tnegative\n")
    assert status_of("seq-cls", **given | {"output_dir": "out"} | options) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("options", [{"strategy": "dynabert"}, {"do_train": True}])
def test_export_is_tried_before_training(given, tmp_path, monkeypatch, capsys, options):
    monkeypatch.setattr("paddle2onnx.export", lambda *_, **__: b"not a graph")
    assert status_of("seq-cls", **given, output_dir=tmp_path, logging_steps=1, **options) == 1
    shown = capsys.readouterr()
    assert "paddle2onnx cannot convert" in shown.err
    assert "step 1" not in shown.out


@pytest.mark.parametrize("fails", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_run_changes_neither_its_model_nor_the_framework(given, tmp_path, monkeypatch, fails):
    def state(model):
        classes = paddle.nn.Layer, paddle.nn.Linear, paddle.nn.MultiHeadAttention, paddle.nn.TransformerEncoder
        layers = [
            (layer, layer.training, set(vars(layer)), len(layer._forward_post_hooks), len(layer._forward_pre_hooks))
            for layer in model.network.sublayers()
        ]
        weights = [array.tobytes() for array in weights_of(model.network).values()]
        slopes = [(parameter.stop_gradient, parameter.grad) for parameter in model.network.parameters()]
        modes = paddle.in_dynamic_mode(), paddle.is_grad_enabled(), paddle.get_flags("FLAGS_use_stride_kernel")
        return layers, weights, slopes, modes, [dict(vars(kind)) for kind in classes], np.random.get_state()[2]

    real, states = Compression.run, []

    def watched(compression, context):
        states.append(state(compression.model))
        try:
            return real(compression, context)
        finally:
            states.append(state(compression.model))

    def broken(*_):
        raise CheckError("broken")

    monkeypatch.setattr(Compression, "run", watched)
    if fails:
        monkeypatch.setattr("slimline.candidates.store.save_checkpoint", broken)
    options = {"strategy": "dynabert ptq embeddings", "max_steps": 2, **QUICK_GRID}
    assert status_of("seq-cls", **given, output_dir=tmp_path, **options) == int(fails)
    assert states[0] == states[1]


@pytest.mark.slow
def test_do_train_replaces_a_head_whose_classes_differ(given, tmp_path, capsys):
    data = tmp_path / "three.tsv"
    data.write_text(given["train_file"].read_text() + "the music was fine\tneutral\n" * 150)
    options = {"model_name_or_path": given["model_name_or_path"], "train_file": data, "max_steps": 60}
    assert status_of("seq-cls", **options, output_dir=tmp_path / "refused") == 2
    assert "--do_train" in capsys.readouterr().err
    report = compress("seq-cls", tmp_path / "out", **options, do_train=True, learning_rate=3e-3)
    assert report["original"]["score"] > 90
    assert len(json.loads((tmp_path / "out/config.json").read_text())["labels"]) == 3


def test_a_loss_on_the_test_file_is_warned_of_beside_an_idle_speed_target(given, tmp_path, monkeypatch):
    scored = Scorer.__call__

    def unlucky(scorer, runner, batch_size):
        """The second model that sees the test file loses five points."""
        evaluation, scorer.seen = scored(scorer, runner, batch_size), hasattr(scorer, "seen")
        return replace(evaluation, score=evaluation.score - 5 * (scorer.seen and len(scorer.rows) == 30))

    monkeypatch.setattr(Scorer, "__call__", unlucky)
    test_file = write_sentiment(tmp_path / "test.tsv", 30, 2)
    report = compress(
        "seq-cls", tmp_path / "out", strategy="embeddings", target_speedup=2, test_file=test_file, **given
    )
    assert any("the selected model loses 5.00 points" in warning for warning in report["warnings"])


def test_a_run_goes_on_when_its_reader_has_left(tmp_path):
    options = {
        "model_name_or_path": write_checkpoint(tmp_path / "model"),
        "strategy": "embeddings",
        "output_dir": "out",
    }
    command = [sys.executable, SCRIPTS["seq-cls"], *flags(**options, dev_file=write_sentiment(tmp_path / "d.tsv", 20))]
    process = subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    process.stdout.close()
    assert process.wait() in (0, 3)
    assert (tmp_path / "out/best/model.onnx").exists()


def test_a_wrong_ending_of_the_served_graph_stops_the_run(tmp_path, monkeypatch, capsys):
    options = {"model_name_or_path": write_checkpoint(tmp_path / "model"), "strategy": "embeddings"}
    negated = {"logits": lambda graph, logits: graph("Neg", logits)}
    monkeypatch.setattr("slimline.selection.selector.endings_of", lambda *_: negated)
    dev, out = write_sentiment(tmp_path / "d.tsv", 20), tmp_path / "out"
    assert status_of("seq-cls", **options, dev_file=dev, output_dir=out) == 1
    assert "change its logits" in capsys.readouterr().err
    assert not (out / "best").exists()


def test_the_floor_benchmark_reads_a_run(given, tmp_path, capsys):
    compress("seq-cls", tmp_path, **given, strategy="ptq", max_metric_drop=50, **QUICK_GRID)
    capsys.readouterr()
    runpy.run_path(ROOT / "benchmarks/floor.py")["main"]([str(tmp_path), str(given["dev_file"]), "--draws", "2"])
    assert json.loads(capsys.readouterr().out).keys() == {"300", "1000"}


@pytest.mark.parametrize("metric", ["average_precision", "recall:positive"])
def test_a_run_is_judged_by_what_its_user_decides_by(given, tmp_path, capsys, metric):
    report = compress("seq-cls", tmp_path / "out", strategy="embeddings", metric=metric, **given)
    assert (report["metric"], report["best"]["scores"][metric], report["changes"]["count"]) == (metric, 100, 0)
    assert "Decisions at a confidence threshold" in (tmp_path / "out/report.html").read_text()
    assert tool("check", tmp_path / "out", "--dev_file", given["dev_file"]) == 0
    negative = [row for row in given["dev_file"].read_text().splitlines() if not row.endswith("positive")]
    (tmp_path / "negative.tsv").write_text("\n".join(negative))
    assert tool("check", tmp_path / "out", "--dev_file", tmp_path / "negative.tsv") == 2
    assert f"counts towards {metric}" in capsys.readouterr().err
