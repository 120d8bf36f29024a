"""Cascades that the search makes from one model."""

import pytest
from fake_timer import FakeTimer
from jobs import sentences
from runs import compress, predict
from tiny import encode, write_checkpoint

from compression_core.models.source import open_source
from slimline.runtime.session import OnnxRunner

pytestmark = pytest.mark.usefixtures("use_timer")
slow = pytest.mark.slow


class InterruptedAtTheCascade(FakeTimer):
    def speeds(self, candidates, *others):
        if candidates[0].route:
            raise KeyboardInterrupt
        return super().speeds(candidates, *others)


def stages_of(report):
    return [next(model for model in report["candidates"] if model["name"] == name) for name in report["best"]["stages"]]


def test_an_interrupted_search_keeps_its_models_and_ends_in_a_cascade(trained, use_timer, tmp_path, capsys):
    use_timer(InterruptedAtTheCascade)
    before = compress("cascade", tmp_path, **trained, time_budget="70s")
    assert "interrupted" in before["search"]["outcome"]
    written = {model["path"]: (tmp_path / model["path"]).stat().st_mtime_ns for model in before["candidates"]}

    use_timer(FakeTimer)
    report = compress("cascade", tmp_path, **trained, time_budget="70s")
    paths = [model["path"] for model in report["candidates"]]
    assert f"the search goes on from {len(written)} model(s)" in capsys.readouterr().out
    assert paths[: len(written)] == [*written]
    assert all((tmp_path / path).stat().st_mtime_ns == written[path] for path in written if (tmp_path / path).exists())
    assert not (tmp_path / "resume").exists()

    best, (first, *_, last) = report["best"], stages_of(report)
    assert max(best["drop"], best["drop_bound"]) <= 1
    assert report["cascade"]["eval_exit_distribution"][0] > 100
    assert first["flops"] < report["original"]["flops"] / 5
    assert len(first["parity"]) == len(last["parity"]) == 4
    assert predict(capsys, tmp_path, "--text", "the film was great")[0]["label"] == "positive"


@slow
def test_the_cascade_command_reaches_a_target_speed_by_early_exits(trained, tmp_path):
    report = compress("cascade", tmp_path, **trained, time_budget="70s", target_speedup=2)
    assert report["best"]["speedup"] >= 2
    assert report["cascade"]["eval_exit_distribution"][0] > 0


@slow
@pytest.mark.parametrize(
    ("options", "exits"),
    [({"max_metric_drop": 0}, [0, 200]), ({"confidence_threshold": 0, "max_metric_drop": 60}, [200, 0])],
)
def test_even_with_no_time_the_cascade_command_makes_one_on_the_float_model(trained, tmp_path, options, exits):
    report = compress("cascade", tmp_path, **trained, time_budget="0.5s", **options)
    assert report["cascade"]["eval_exit_distribution"] == exits
    assert stages_of(report)[1]["made_by"] == "float graph"
    assert "longer --time_budget" in report["search"]["outcome"]


@slow
def test_auto_keeps_a_cascade_that_wins(noisy, tmp_path):
    report = compress("seq-cls", tmp_path / "out", time_budget="200s", max_metric_drop=3, **noisy)
    assert all(report["cascade"]["eval_exit_distribution"])
    best, (first, *_, last) = report["best"], stages_of(report)
    assert max(best["drop"], best["drop_bound"]) <= 3 < first["drop"]
    assert best["speedup"] > 1.1 * last["speedup"]  # a tiny student's luck depends on the CPU's kernels
    assert first["hidden_size"] == 16
    # Of two easy rows, one is longer than any that the threshold was tested on.
    inputs = encode(open_source(str(noisy["model_name_or_path"])), ["the film was great", "the film was great " * 9])
    exits = OnnxRunner(tmp_path / "out/best/model.onnx", 1).session.run(["exit_stage"], inputs)[0]
    assert exits[0] < exits[1] == len(best["stages"]) - 1


@slow
def test_auto_makes_no_cascade_of_a_model_that_needs_none(trained, tmp_path, monkeypatch):
    monkeypatch.setattr("slimline.candidates.cost.NORM_COST", 20)  # as in the timer, no model is next to free
    report = compress("seq-cls", tmp_path, time_budget="110s", **trained)
    assert report["best"]["flops"] < report["original"]["flops"] / 5
    assert not any("stages" in model for model in report["candidates"])


@slow
def test_a_tagger_gets_a_cascade_too_with_the_outputs_of_any_tagger(use_timer, tmp_path, capsys):
    """The longest sentences take two windows."""
    data = {"max_seq_length": 24, "threads": 1}
    for seed, name in enumerate(("train", "dev")):
        rows = [text.split() for text in [*sentences(200, seed), " ".join(sentences(6, seed))]]
        tagged = ("".join(f"{word} {'B-X' if len(word) > 4 else 'O'}\n" for word in row) for row in rows)
        data[f"{name}_file"] = tmp_path / f"{name}.txt"
        data[f"{name}_file"].write_text("\n".join(tagged))
    bare = write_checkpoint(tmp_path / "bare", head=None, layers=3, neurons=128)
    learning = {"learning_rate": 5e-3, "max_steps": 60, "per_device_train_batch_size": 16}
    compress("token-cls", tmp_path / "model", model_name_or_path=bare, do_train=True, **data, **learning)
    out, options = tmp_path / "out", {"strategy": "auto", "time_budget": "280s", "max_metric_drop": 2}
    report = compress("token-cls", out, model_name_or_path=tmp_path / "model", **data, **options)
    best, cascade, (*_, last) = report["best"], report["cascade"], stages_of(report)
    assert max(best["drop"], best["drop_bound"]) <= 2
    assert best["speedup"] > 1.1 * last["speedup"]
    latencies = {name: times["mean"] for name, times in cascade["batch_1_ms"].items()}
    for model, name in (best, "cascade"), (last, "last_stage"):
        relative = model["latency_ms"] / report["original"]["latency_ms"]
        assert relative == pytest.approx(latencies[name] / latencies["original"])
    assert sum(cascade["eval_exit_distribution"]) > 201
    (chosen,) = (row for row in cascade["sweep"] if row["threshold"] == cascade["confidence_threshold"])
    assert chosen["score"] == pytest.approx(best["score"], abs=0.5)
    assert [output.name for output in OnnxRunner(out / "best/model.onnx", 1).session.get_outputs()] == ["logits"]
    (prediction,) = predict(capsys, out, "--text", "the film was great")
    assert [entity["text"] for entity in prediction["entities"]] == ["great"]
