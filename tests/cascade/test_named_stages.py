"""Cascades of models that the user names, run as a user runs them."""

import json
import shlex
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from jobs import make_data, sentences, write_sentiment
from runs import compress, predict, status_of, tool
from safetensors.numpy import load_file, save_file
from tiny import WORDS, encode, tiny_model, write_checkpoint

import slimline
from compression_core.models.loading import load_model
from compression_core.models.source import open_source
from compression_core.task import Head
from slimline.cascade import difficulty
from slimline.storage.journal import Journal

slow = pytest.mark.slow
LEARNING = {"learning_rate": 3e-3, "max_steps": 60, "per_device_train_batch_size": 16, "threads": 1}


def named(*folders):
    return {"cascade_model_name_or_path": ";".join(map(str, folders))}


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    """Three random classifiers of two families, and unlabelled text. Only the first takes token types."""
    folder = tmp_path_factory.mktemp("stages")
    kinds = ("bert", 1), ("distilbert", 2), ("distilbert", 4)
    models = [write_checkpoint(folder / str(n), family, layers=n, seed=n) for family, n in kinds]
    (folder / "text.txt").write_text("\n".join(sentences(120)))
    return models, {"dev_file": folder / "text.txt", "threads": 1}


def logits_of(folder, texts):
    source = open_source(str(folder))
    return load_model(source, Head("SequenceClassification", source.labels, reads="first"))(encode(source, texts))[0]


def serve(out, model, texts, profile=None):
    settings = onnxruntime.SessionOptions()
    if profile:
        settings.enable_profiling, settings.profile_file_prefix = True, str(profile)
    session = onnxruntime.InferenceSession(out / "best/model.onnx", settings)
    return session, session.run(None, encode(open_source(str(model)), texts))


def assert_rescaled(found, logits):
    """Assert that each row is the same row of `logits`, times a factor above zero."""
    unit = [rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in (found, logits)]
    np.testing.assert_allclose(*unit, atol=1e-3)


def rows_seen(session):
    """Return how many rows each stage's first lookup got, from the runtime's own profile."""
    with open(session.end_profiling()) as file:  # noqa: PTH123
        events = [e for e in json.load(file) if e["name"].startswith("stage_") and "output_type_shape" in e["args"]]
    seen = {}
    for event in events:
        (shape,) = event["args"]["output_type_shape"][0].values()
        if event["args"]["op_name"] == "Gather" and len(shape) == 3:
            seen[int(event["name"][6])] = max(shape[0], seen.get(int(event["name"][6]), 0))
    return seen


def test_one_file_routes_each_row_and_later_stages_see_only_theirs(stages, tmp_path, capsys):
    (models, data), texts = stages, sentences(120)
    out, threshold = tmp_path / "out", 0.6
    report = compress("cascade", out, confidence_threshold=threshold, max_metric_drop=100, **named(*models), **data)
    cascade = report["cascade"]
    alone = np.stack([logits_of(m, texts) / s["temperature"] for m, s in zip(models, cascade["stages"], strict=True)])
    sure = np.exp(alone).max(axis=2) / np.exp(alone).sum(axis=2) > threshold
    exits = np.where(sure[0], 0, np.where(sure[1], 1, 2))
    session, (logits, found) = serve(out, models[0], texts, tmp_path / "all")
    assert [output.name for output in session.get_outputs()] == ["logits", "exit_stage"]
    assert found.tolist() == exits.tolist()
    assert_rescaled(logits, alone[exits, range(120)])
    counts = np.bincount(exits).tolist()
    assert 0 < counts[2] < 100
    assert rows_seen(session) == {0: 120, 1: counts[1] + counts[2], 2: counts[2]}
    assert (cascade["eval_exit_distribution"], cascade["model_layer_num"]) == (counts, [1, 3, 7])
    assert cascade["eval_expected_acceleration"] == pytest.approx(4 * 120 / np.dot(counts, [1, 3, 7]))
    assert cascade["eval_accuracy"] == report["best"]["score"]
    assert sum(row["measured_acceleration"] is not None for row in cascade["sweep"]) >= 5
    assert cascade["batch_1_ms"].keys() == {"original", "last_stage", "cascade"}

    early = [text for text, place in zip(texts, exits, strict=True) if place == exits.min()]
    assert max(rows_seen(serve(out, models[0], early, tmp_path / "early")[0])) == exits.min()
    onnx.checker.check_model(out / "best/model.onnx")
    predictions = predict(capsys, out, "--file", data["dev_file"], "--batch_size", 1)
    assert [prediction["label"] == "positive" for prediction in predictions] == (logits.argmax(axis=1) == 1).tolist()
    assert tool("benchmark", out / "best", "--dev_file", data["dev_file"], "--no_baselines", "--profile") == 0
    assert (out / "report.html").read_text().count("<polyline") == 3
    assert status_of("cascade", **dict(zip(*[iter(_words(report))] * 2, strict=True)), dry_run=True) == 0


def _words(report):
    return [word.removeprefix("--") for word in shlex.split(report["command"])[2:]]


@slow
@pytest.mark.parametrize(
    ("options", "stage", "acceleration"),
    [
        ({"confidence_threshold": 1}, 1, 4 / 6),
        ({"infer_mode": "big"}, 1, 1),
        ({"infer_mode": "small", "require_exit_distribution": False}, 0, 2),
    ],
)
def test_the_ends_of_the_sweep_and_the_modes_are_single_models(stages, tmp_path, options, stage, acceleration):
    models, data = stages[0][1:], stages[1]
    report = compress("cascade", tmp_path, **named(*models), **data, **options, max_metric_drop=100)
    cascade, texts = report["cascade"], sentences(30, seed=5)
    logits, *exits = serve(tmp_path, models[0], texts)[1]
    assert_rescaled(logits, logits_of(models[stage], texts))
    assert [part.tolist() for part in exits] == [[stage] * 30] * options.get("require_exit_distribution", True)
    assert cascade["eval_expected_acceleration"] == pytest.approx(acceleration)


@slow
def test_a_threshold_that_breaks_the_floor_leaves_the_cascade_out_of_best(stages, tmp_path):
    report = compress("cascade", tmp_path, True, **named(*stages[0][1:]), **stages[1], confidence_threshold=0)
    assert "the cascade is not within the floor" in report["shortfall"]
    assert (report["best"]["path"], report["best"]["drop"]) == ("stage_1/model.onnx", 0)
    assert report["candidates"][-1]["drop"] > 1
    assert (tmp_path / "cascade/model.onnx").is_file()


@slow
def test_an_early_exit_has_the_probabilities_of_the_original(tmp_path):
    """The last stage is the first with a head five times as confident."""
    timid, bold = (write_checkpoint(tmp_path / name, layers=1) for name in ("timid", "bold"))
    weights = load_file(bold / "model.safetensors")
    save_file({n: w * (5 if n.startswith("classifier") else 1) for n, w in weights.items()}, bold / "model.safetensors")
    (tmp_path / "dev.txt").write_text("\n".join(sentences(200)))
    report = compress("cascade", tmp_path / "out", **named(timid, bold), dev_file=tmp_path / "dev.txt", threads=1)
    unseen = [*sentences(50, seed=9), " ".join(sentences(8))]
    logits, exits = serve(tmp_path / "out", timid, unseen)[1]
    assert not exits.any()  # no dev row reached the last stage, which was therefore dropped
    assert report["best"]["size_bytes"] < 1.1 * report["candidates"][0]["size_bytes"]
    np.testing.assert_allclose(logits, logits_of(bold, unseen), atol=1e-3)
    assert report["best"]["probabilities"]["p95_change"] < 1e-3


@slow
def test_bare_models_are_truncated_trained_and_quantized_and_the_floor_sets_the_threshold(tmp_path, capsys):
    bare = write_checkpoint(tmp_path / "bare", head=None, layers=3)
    data = {
        f"{name}_file": write_sentiment(tmp_path / f"{name}.tsv", 300, n) for n, name in enumerate(("train", "dev"))
    }
    options = {
        "cascade_model_layers": "1;3",
        "strategy": "ptq+embeddings",
        "dar_weight": 0.5,
        "difficulty_runs": 1,
        "difficulty_folds": 2,
        "input_dtype": "int32",
    }
    report = slimline.compress(
        "cascade", output_dir=tmp_path / "out", **named(bare, bare), **data, **LEARNING, **options
    )
    cascade = report["cascade"]
    assert (cascade["difficulty"]["from"], cascade["model_layer_num"]) == ("folds", [1, 4])
    assert report["best"]["score"] >= 99
    assert cascade["eval_exit_distribution"][0] > 250
    assert len(open_source(str(tmp_path / "out/stage_0")).encoder_config.heads) == 1
    assert predict(capsys, tmp_path / "out", "--text", "the film was dull")[0]["label"] == "negative"


def test_the_regularizer_is_off_by_default(tmp_path, capsys):
    bare, big = write_checkpoint(tmp_path / "bare", head=None, layers=1), write_checkpoint(tmp_path / "big", layers=1)
    data = {f"{name}_file": write_sentiment(tmp_path / f"{name}.tsv", 60, n) for n, name in enumerate(("train", "dev"))}
    report = compress("cascade", tmp_path / "out", **named(bare, big), **data, max_steps=2, threads=1)
    assert "stage_0: training" in capsys.readouterr().out
    assert "difficulty" not in report["cascade"] | report["seconds"]


@slow
def test_the_regularizer_makes_the_first_stage_less_confident_of_hard_rows(tmp_path, capsys):
    _, *lines = write_sentiment(tmp_path / "dev.tsv", 300).read_text().splitlines()
    lines = [f"a {line}" for line in lines]  # or they would be left out, as dev's
    marked = [f"{line}\t{'Hard' if 'plot' in line else 'easy'}" for line in lines]
    (tmp_path / "train.tsv").write_text("\n".join(["sentence\tlabel\tdifficulty", *marked]))
    bare, big = write_checkpoint(tmp_path / "bare", head=None), write_checkpoint(tmp_path / "big")
    given = {"train_file": tmp_path / "train.tsv", "dev_file": tmp_path / "dev.tsv", **LEARNING, "max_steps": 150}
    gaps = []
    for weight in (0, 2):
        report = compress("cascade", tmp_path / str(weight), dar_weight=weight, **named(bare, big), **given)
        logits = logits_of(tmp_path / str(weight) / "stage_0", [line.split("\t")[0] for line in lines])
        sure, hard = np.exp(logits).max(axis=1) / np.exp(logits).sum(axis=1), np.array(["plot" in t for t in lines])
        gaps.append(sure[~hard].mean() - sure[hard].mean())
    assert report["cascade"]["difficulty"] == {"from": "column", "hard": hard.mean()}
    assert not (tmp_path / "2/stage_1/config.json").exists()  # a trained stage is left as it is
    assert gaps[0] < 0.05 < 0.15 < gaps[1]

    (tmp_path / "train.tsv").write_text("\n".join(["sentence\tlabel\tdifficulty", *marked, "good\tpositive\tmedium"]))
    assert status_of("cascade", output_dir=tmp_path / "bad", dar_weight=2, **named(bare, big), **given) == 2
    assert "train.tsv, row 302: difficulty is 'medium'" in capsys.readouterr().err


def test_a_row_is_easy_only_if_every_model_that_never_saw_it_gets_it_right(tmp_path, monkeypatch):
    data, trained_on, seeds = make_data(tiny_model(tmp_path), rows=30), Counter(), []
    texts = data.task.splits.train.take()
    monkeypatch.setattr(
        difficulty, "train", lambda loss, schedule: trained_on.update(loss.data.task.splits.train.take())
    )

    def always(label_of_run):
        def new_model(seed):
            seeds.append(seed)
            prediction = np.eye(2)[label_of_run[(len(seeds) - 1) // 3 % 2]]
            return lambda inputs: [np.tile(prediction, (len(inputs["input_ids"]), 1))]

        return difficulty.derive_difficulty(new_model, data, Journal(), folds=3, runs=2).tolist()

    assert always([0, 0]) == [len(text) % 2 == 1 for text in texts]
    assert (len(set(seeds)), trained_on) == (6, Counter(texts * 4))
    assert all(always([0, 1]))


@pytest.mark.parametrize(
    ("small", "big", "options", "said"),
    [
        ({"labels": ("positive", "negative")}, {}, {}, "same labels in the same order"),
        ({"labels": ("LABEL_0", "LABEL_1", "LABEL_2")}, {}, {}, "same labels in the same order"),
        ({"words": WORDS[::-1]}, {}, {}, "different tokenizers"),
        ({"problem_type": "multi_label_classification"}, {}, {}, "gives one label"),
        ({}, {"labels": ("score",)}, {}, "this is regression"),
        ({}, {"problem_type": "multi_label_classification"}, {}, "this is multi_label"),
        ({"head": None}, {}, {}, "needs training text"),
        ({}, {}, {"cascade_model_layers": "2;12"}, "has 2 layers, not 12"),
        ({}, {}, {"cascade_model_layers": "2"}, "each of the 2 stages"),
        ({}, {}, {"cascade_model_name_or_path": "one"}, "two models or more"),
        ({}, {}, {"model_name_or_path": "another"}, "not among the named stages"),
        ({}, {}, {"strategy": "dynabert"}, "cannot go through dynabert"),
        ({}, {}, {"infer_mode": "big", "confidence_threshold": 0.5}, "runs one stage"),
        ({}, {}, {"confidence_threshold": 1.5}, "at most 1"),
        ({}, {}, {"prune_embeddings": True}, "is for one model"),
    ],
)
def test_what_cannot_be_a_cascade_is_refused_before_any_work(stages, tmp_path, capsys, small, big, options, said):
    models = write_checkpoint(tmp_path / "small", **small), write_checkpoint(tmp_path / "big", **big)
    assert status_of("cascade", output_dir=tmp_path / "out", **named(*models) | stages[1] | options) == 2
    assert said in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
