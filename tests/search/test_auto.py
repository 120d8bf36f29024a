"""`auto` and `prune`, run as a user runs them. No assertion depends on the real clock."""

import functools
import itertools
import json
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from compression_core.search import cascading, clock, distillation, trials
from jobs import sentences, write_sentiment
from runs import QUICK_GRID, compress, predict, status_of
from tiny import write_checkpoint

from compression_core import stopwatch
from slimline.cascade.graph import cascade_graph
from slimline.runtime.session import OnnxRunner
from slimline.runtime.timing import Speed
from slimline.selection.selector import Selector

SCRIPT = Path(__file__).parents[2] / "tasks/sequence_classification/compress_seq_cls.py"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    data = {"train_file": write_sentiment(folder / "train.tsv", 400), "dev_file": folder / "dev.tsv"}
    header, *rows = write_sentiment(data["dev_file"], 500, seed=1).read_text().splitlines()
    seen = data["train_file"].read_text().splitlines()
    data["dev_file"].write_text("\n".join([header, *[row for row in rows if row not in seen][:400]]))
    bare = write_checkpoint(folder / "bare", head=None, layers=4, hidden=64, neurons=256)
    learning = {"learning_rate": 2e-3, "max_steps": 100, "per_device_train_batch_size": 16}
    report = compress("seq-cls", folder / "model", model_name_or_path=bare, do_train=True, **data, **learning)
    assert report["original"]["score"] == 100
    return {"model_name_or_path": folder / "model", "threads": 1, **data}


@pytest.fixture
def machine(monkeypatch):
    """Each reading of the clock takes a second, and a model's time follows its heads and neurons."""
    ticks = itertools.count()
    time = SimpleNamespace(monotonic=lambda: next(ticks), perf_counter=lambda: 0.0)
    for module in (clock, distillation, trials, stopwatch):
        monkeypatch.setattr(module, "time", time)

    def work(details):
        layers = len(details["heads"]) - details.get("first_layers", 0)
        wide, picked = (np.array(details.get(key, 0)) for key in ("wide_neurons", "wide_tokens"))
        narrow = details["neurons"] - wide
        sizes = (32 * np.array(details["heads"]) + narrow) * details.get("tokens", 1) + (wide - narrow) * picked
        return 200 + float(sizes[:layers].sum())

    def speeds(self, candidates, rounds=5, beside=None, tokens=0):
        def time_of(model):
            if not model.route:
                return work(model.details)
            first, last = (next(c for c in self.store.candidates if c.path == path) for path in model.route.paths)
            graph, scorer = cascade_graph(model.route, self.store.folder.path), self.store.scorer
            runner = OnnxRunner(graph.SerializeToString(), 1)
            inputs = scorer.signature.collate(scorer.features).inputs
            (places,) = runner.session.run(["exit_stage"], inputs)
            return work(first.details) + places.mean() * work(last.details)

        return {m.name: Speed(time_of(m) / 1e3, 1e9 / time_of(m)) for m in (beside or self.original, *candidates)}

    monkeypatch.setattr(Selector, "time", speeds)


def test_it_meets_the_floor_in_its_time_and_each_cut_is_a_checkpoint(trained, machine, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(cascading.CascadeSearch, "_is_promising", lambda self: False)
    out = tmp_path / "out"
    report = compress("seq-cls", out, strategy="auto", time_budget="150s", test_file=trained["dev_file"], **trained)
    best, unpruned = report["best"], report["candidates"][0]
    assert best["met"]
    assert max(best["drop"], best["expected_drop"], report["test"]["drop"]) <= 1
    assert best["speedup"] > 1.3 * unpruned["speedup"]
    assert report["search"]["seconds"] <= 165
    assert any("distilled" in model["made_by"] for model in report["candidates"])
    assert len(best["parity"]) == 4
    assert (out / "best/model.onnx").stat().st_size == best["size_bytes"]
    assert predict(capsys, out, "--text", "the film was great")[0]["label"] == "positive"

    checkpoint = {"model_name_or_path": (out / best["path"]).parent}
    again = compress("seq-cls", tmp_path / "again", do_train=True, max_steps=2, **trained | checkpoint)
    assert again["original"]["neurons"] == best["neurons"]
    assert again["original"]["score"] >= 99


@pytest.mark.parametrize(
    ("options", "early"),
    [
        ({"time_budget": "250s"}, range(200, 401)),
        ({"time_budget": "100s", "target_speedup": 2}, range(401)),
        ({"time_budget": "0.5s"}, range(401)),
        ({"time_budget": "100s", "max_metric_drop": 0}, [0]),
        ({"time_budget": "100s", "confidence_threshold": 0, "max_metric_drop": 60}, [400]),
    ],
)
def test_the_cascade_command_makes_both_stages_from_one_model(trained, machine, tmp_path, capsys, options, early):
    report = compress("cascade", tmp_path, **trained, **options)
    best, cascade = report["best"], report["cascade"]
    first, last = (next(m for m in report["candidates"] if m["name"] == name) for name in best["stages"])
    assert best["met"]
    assert cascade["eval_exit_distribution"][0] in early
    assert sum(first["neurons"]) < sum(report["original"]["neurons"]) / 8
    assert len(first["parity"]) == len(last["parity"]) == 4
    assert best["size_bytes"] < first["size_bytes"] + last["size_bytes"] or "float_products" not in last
    assert predict(capsys, tmp_path, "--text", "the film was great")[0]["label"] in ("negative", "positive")


def test_auto_keeps_a_cascade_that_wins(trained, machine, tmp_path, monkeypatch):
    """No cut is allowed, and some dev rows are too unlike the training text for the first stage alone."""
    monkeypatch.setattr(cascading.CascadeSearch, "_cut_without_distilling", lambda self: None)
    unlabelled = tmp_path / "dev.txt"
    texts = [row.split("\t")[0] for row in trained["dev_file"].read_text().splitlines()[1:]]
    unlabelled.write_text("\n".join([*texts, *sentences(150)]))
    options = trained | {"dev_file": unlabelled, "max_metric_drop": 5}
    report = compress("seq-cls", tmp_path / "out", strategy="auto", time_budget="250s", **options)
    best, (unpruned, first, _) = report["best"], report["candidates"]
    assert best["stages"] == [first["name"], unpruned["name"]]
    assert max(best["drop"], best["expected_drop"]) <= 5 < first["drop"]
    assert best["speedup"] > 1.3 * unpruned["speedup"]


def test_a_tagger_gets_a_cascade_too_with_the_outputs_of_any_tagger(machine, tmp_path, monkeypatch, capsys):
    """No cut is allowed. The longest sentences take two windows."""
    monkeypatch.setattr(cascading.CascadeSearch, "_cut_without_distilling", lambda self: None)
    data = {"max_seq_length": 24, "threads": 1}
    for seed, name in enumerate(("train", "dev")):
        rows = [text.split() for text in [*sentences(300, seed), " ".join(sentences(6, seed))]]
        tagged = ("".join(f"{word} {'B-X' if len(word) > 4 else 'O'}\n" for word in row) for row in rows)
        data[f"{name}_file"] = tmp_path / f"{name}.txt"
        data[f"{name}_file"].write_text("\n".join(tagged))
    bare = write_checkpoint(tmp_path / "bare", head=None, layers=4, hidden=64, neurons=256)
    learning = {"learning_rate": 2e-3, "max_steps": 60, "per_device_train_batch_size": 16}
    compress("token-cls", tmp_path / "model", model_name_or_path=bare, do_train=True, **data, **learning)
    out, options = tmp_path / "out", {"strategy": "auto", "time_budget": "120s", "max_metric_drop": 3}
    report = compress("token-cls", out, model_name_or_path=tmp_path / "model", **data, **options)
    best, cascade, (unpruned, first, _) = report["best"], report["cascade"], report["candidates"]
    assert best["stages"] == [first["name"], unpruned["name"]]
    assert max(best["drop"], best["expected_drop"]) <= 3
    assert best["speedup"] > 1.3 * unpruned["speedup"]
    singles = {name: times["mean"] for name, times in cascade["batch_1_ms"].items()}
    for row, name in (best, "cascade"), (unpruned, "last_stage"):
        assert row["latency_ms"] / report["original"]["latency_ms"] == pytest.approx(
            singles[name] / singles["original"]
        )
    assert sum(cascade["eval_exit_distribution"]) > 301
    (chosen,) = (row for row in cascade["sweep"] if row["threshold"] == cascade["confidence_threshold"])
    assert chosen["score"] == pytest.approx(best["score"], abs=0.5)
    assert [output.name for output in OnnxRunner(out / "best/model.onnx", 1).session.get_outputs()] == ["logits"]
    assert [entity["text"] for entity in predict(capsys, out, "--text", "the film was great")[0]["entities"]] == [
        "great"
    ]


@pytest.mark.parametrize("last_step", ["_make_first_stage", "finish"])
def test_a_search_that_was_stopped_goes_on_with_its_models_and_its_clock(
    trained, machine, tmp_path, monkeypatch, capsys, last_step
):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(cascading.CascadeSearch, last_step, interrupt)
        before = compress("cascade", tmp_path, **trained, time_budget="250s")
    plain = [model["path"] for model in before["candidates"] if "stages" not in model]
    times = [(tmp_path / path).stat().st_mtime_ns for path in plain]
    report = compress("cascade", tmp_path, **trained, time_budget="250s")
    assert f"the search goes on from {len(plain)} model(s)" in capsys.readouterr().out
    assert [model["path"] for model in report["candidates"]][: len(plain)] == plain
    assert [(tmp_path / path).stat().st_mtime_ns for path in plain] == times
    assert (report["best"]["met"], len(report["best"]["stages"])) == (True, 2)
    assert report["search"]["seconds"] > before["search"]["seconds"] / 2
    assert {str(file.relative_to(tmp_path)) for file in tmp_path.glob("auto/*/*.onnx")} == {
        model["path"] for model in report["candidates"]
    }
    assert not (tmp_path / "resume").exists()


def test_with_nothing_to_spare_it_hands_over_an_exact_model_and_says_why(trained, machine, tmp_path):
    report = compress("seq-cls", tmp_path, strategy="auto", max_metric_drop=0, **trained)
    assert (report["best"]["met"], report["best"]["made_by"]) == (True, "float graph")
    assert report["best"]["logit_error"] < 1e-4
    assert "nothing to spare" in report["search"]["outcome"]


@pytest.mark.parametrize(("options", "count"), [({}, 0), ({"activation_quantize_type": "abs_max"}, 16)])
def test_scales_are_stored_unless_run_time_ones_are_asked_for(trained, machine, tmp_path, options, count):
    report = compress("seq-cls", tmp_path, strategy="auto", target_speedup=1, **trained, **options)
    assert (len(report["best"]["run_time_products"]), report["warnings"]) == (count, [])


def test_with_no_time_it_hands_over_the_original_and_says_why(trained, machine, tmp_path):
    report = compress("seq-cls", tmp_path, True, strategy="auto", time_budget="0.5s", **trained)
    assert (report["best"]["name"], report["best"]["met"]) == ("uncompressed", True)
    assert "longer --time_budget" in report["search"]["outcome"]


@pytest.mark.parametrize(("target", "met"), [(2, True), (500, False)])
def test_a_target_speed_takes_the_place_of_the_floor(trained, machine, tmp_path, capsys, target, met):
    report = compress("seq-cls", tmp_path, not met, target_speedup=target, time_budget="110s", **trained)
    fast = [model for model in report["candidates"] if model["speedup"] >= target]
    assert (report["best"]["met"], bool(fast), "NOT MET" not in capsys.readouterr().out) == (met, met, met)
    key, rivals = ("score", fast) if met else ("speedup", report["candidates"])
    assert report["best"][key] == max(model[key] for model in rivals)


def test_best_is_valid_while_it_runs_and_after_ctrl_c(trained, tmp_path, capsys):
    flags = [f"--{name}={value}" for name, value in trained.items()]
    command = [sys.executable, SCRIPT, *flags, "--strategy=auto", "--time_budget=1h", f"--output_dir={tmp_path}"]
    restored = functools.partial(signal.signal, signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=restored) as run:
        try:
            assert any(line.startswith("best/ is now") for line in run.stdout)
            run.send_signal(signal.SIGSTOP)
            seen = json.loads((tmp_path / "report.json").read_text())["best"]
            assert (tmp_path / "best/model.onnx").stat().st_size == seen["size_bytes"]
            run.send_signal(signal.SIGINT)
            run.send_signal(signal.SIGCONT)
            run.communicate(timeout=120)
        finally:
            run.kill()
    report = json.loads((tmp_path / "report.json").read_text())
    assert (run.returncode, report["best"]["met"]) == (0, True)
    assert "interrupted" in report["search"]["outcome"]
    assert predict(capsys, tmp_path, "--text", "the film was dull")[0]["label"] == "negative"


@pytest.mark.parametrize(
    ("task", "head", "labels", "line"),
    [("token-cls", "TokenClassification", ("O", "B-PER", "I-PER"), "{}"), ("qa", "QuestionAnswering", (), "who\t{}")],
)
def test_unlabelled_text_serves_the_other_tasks(trained, machine, tmp_path, task, head, labels, line):
    texts = [row.split("\t")[0] for row in trained["train_file"].read_text().splitlines()[1:]]
    (tmp_path / "text.txt").write_text("\n".join(map(line.format, texts)))
    options = {"train_file": tmp_path / "text.txt", "max_metric_drop": 30, "time_budget": "100s", "threads": 1}
    model = write_checkpoint(tmp_path / "model", head=head, labels=labels)
    best = compress(task, tmp_path / "out", model_name_or_path=model, strategy="auto", **options)["best"]
    assert best["score"] >= 70
    assert sum(best["neurons"]) < 128


@pytest.mark.parametrize(
    ("strategy", "written"),
    [
        ("prune+ptq+embeddings", "keep_flops_0.3/mse8_1/quant_emb"),
        ("prune+qat", "keep_flops_0.3/int8"),
        ("prune+dynabert", "keep_flops_0.3/width_mult_0.75/model"),
    ],
)
def test_prune_combines_with_the_other_stages(trained, tmp_path, strategy, written):
    report = compress("seq-cls", tmp_path, strategy=strategy, keep_flops=0.3, max_steps=2, **QUICK_GRID, **trained)
    (found,) = (model for model in report["candidates"] if model["name"] == written)
    assert found["score"] > 95
    assert sum(found["neurons"]) < 0.6 * sum(report["original"]["neurons"])


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"strategy": "auto+ptq"}, "give it alone"),
        ({"time_budget": "30"}, "with its unit"),
        ({"time_budget": "0m"}, "above 0"),
        ({"keep_flops": 0}, "above 0"),
        ({"target_speedup": 3, "max_metric_drop": 2}, "leave one out"),
        ({"strategy": "prune", "input_infer_model_path": "model"}, "cannot train or prune"),
    ],
)
def test_bad_options_are_refused(tmp_path, capsys, options, said):
    assert status_of("seq-cls", output_dir=tmp_path, **options) == 2
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"time_budget": "0.1s"}, range(400, 1000)),
        ({"time_budget": "0.01s"}, [300]),
        ({"time_budget": "1s"}, [2000]),
        ({"time_budget": "0.1s", "max_eval_samples": 1500}, [1500]),
        ({"time_budget": "0.1s", "strategy": "ptq"}, [2000]),
    ],
)
def test_dev_and_test_are_sampled_to_what_the_budget_has_time_for(trained, tmp_path, options, rows):
    files = {f"{name}_file": write_sentiment(tmp_path / f"{name}.tsv", 2000, 7) for name in ("dev", "test")}
    assert status_of("seq-cls", output_dir=tmp_path / "out", dry_run=True, **trained | files, **options) == 0
    spec = json.loads((tmp_path / "out/spec.json").read_text())
    assert spec["dev"]["rows"] == spec["test"]["rows"] in rows
