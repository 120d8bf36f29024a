"""`--prune_embeddings` on every task."""

import json

import numpy as np
import pytest
from jobs import sentences, write_sentiment
from runs import QUICK_GRID, compress, predict, status_of, tool
from scipy.special import softmax
from tiny import encode, write_checkpoint

from compression_core.models.source import open_source
from slimline.runtime.session import OnnxRunner

CUT = {"prune_embeddings": True, "max_vocab_size": 64, "max_seq_length": 24, "strategy": "embeddings"}


def served_size(out):
    return len(json.loads((out / "best/tokenizer.json").read_text())["model"]["vocab"])


@pytest.fixture
def inputs(tmp_path):
    """A trained model, and unlabelled dev text that is unlike the training text."""
    (tmp_path / "dev.txt").write_text("\n".join(sentences(60)))
    return {
        "model_name_or_path": write_checkpoint(tmp_path / "model", layers=1, labels=("negative", "positive")),
        "train_file": write_sentiment(tmp_path / "train.tsv", 100),
        "dev_file": tmp_path / "dev.txt",
    }


def test_the_cut_of_a_trained_model_counts_against_the_floor(inputs, tmp_path, capsys):
    out = tmp_path / "out"
    report = compress("seq-cls", out, True, **inputs, **CUT | {"max_vocab_size": 54}, test_file=inputs["dev_file"])
    original, cut, vocabulary = report["original"], report["candidates"][0], report["vocabulary"]
    assert (original["path"], original["score"], cut["name"]) == ("uncut/model.onnx", 100, "cut")
    assert vocabulary["drop"] == cut["drop"] > 1
    assert cut["size_bytes"] < original["size_bytes"]
    assert vocabulary["unknown_rate_after"] > vocabulary["unknown_rate_before"] == 0
    assert (report["best"]["path"], report["best"]["met"]) == ("uncut/model.onnx", True)
    assert (report["test"]["original"], report["test"]["best"]) == (100, 100)
    assert any("alone loses" in warning for warning in report["warnings"])
    assert "a larger --max_vocab_size" in capsys.readouterr().out

    source = open_source(out / "pretrained_model")
    assert served_size(out) > source.config["vocab_size"] == 54
    assert source.max_length == 24
    assert source.tokenizer.token_to_id("london") is None  # it is only in dev
    (prediction,) = predict(capsys, out, "--text", "the film was good")
    assert prediction["label"] in ("negative", "positive")

    assert tool("benchmark", out, "--dev_file", inputs["dev_file"], "--rounds", 1) == 0
    shown = capsys.readouterr().out
    assert "original, ONNX Runtime" in shown
    assert "cut model" not in shown


@pytest.mark.slow
def test_a_model_that_is_fine_tuned_in_the_run_is_cut_first(inputs, tmp_path, capsys):
    inputs |= {"model_name_or_path": write_checkpoint(tmp_path / "bare", "roberta", None, layers=1), "dev_file": ""}
    out, options = tmp_path / "out", {"strategy": "dynabert ptq", "max_steps": 60, "learning_rate": 3e-3}
    report = compress("seq-cls", out, **inputs, **CUT | QUICK_GRID | options)
    assert report["original"]["path"] == "model.onnx"
    assert report["best"]["score"] > 90
    assert not (out / "uncut").exists()
    assert open_source(out / "pretrained_model").head_kind is None
    assert open_source(out).config["vocab_size"] == served_size(out) == 64
    assert predict(capsys, out, "--text", "the film was good")[0]["label"] == "positive"


@pytest.mark.slow
def test_more_training_that_beats_the_uncut_model_sets_the_floor(inputs, tmp_path):
    options = {"dev_file": "", "do_train": True, "max_steps": 60, "learning_rate": 3e-3}
    report = compress("seq-cls", tmp_path / "out", **inputs | CUT | options)
    assert report["original"]["path"] == "model.onnx"
    assert report["original"]["score"] > report["vocabulary"]["score_before"]


@pytest.mark.parametrize(
    ("task", "head", "line"),
    [
        ("token-cls", "TokenClassification", "{}"),
        pytest.param("qa", "QuestionAnswering", "who\t{}", marks=pytest.mark.slow),
    ],
)
def test_models_with_an_output_for_each_token_are_compared_across_tokenizers(tmp_path, task, head, line):
    (tmp_path / "text.txt").write_text("\n".join(map(line.format, sentences(100))))
    model = write_checkpoint(tmp_path / "model", head=head, labels=("O", "B-PER", "I-PER"), layers=1)
    options = CUT | {"model_name_or_path": model, "train_file": tmp_path / "text.txt", "max_vocab_size": 80}
    report = compress(task, tmp_path / "out", **options, max_metric_drop=100)
    assert report["vocabulary"]["length_ratio"] > 1
    assert report["original"]["score"] == 100 > report["vocabulary"]["score_after"]
    assert served_size(tmp_path / "out") == 80


def test_a_custom_head_survives_the_cut(tmp_path):
    texts = sentences(40)
    (tmp_path / "train").mkdir()
    tags = [" ".join("B-city" if word == "paris" else "O" for word in text.split()) for text in texts]
    for name, lines in {"seq.in": texts, "seq.out": tags, "label": ["play", "book"] * 20}.items():
        (tmp_path / "train" / name).write_text("\n".join(lines) + "\n")
    options = {"train_file": tmp_path / "train", "max_steps": 1, "prune_embeddings": True}
    model = write_checkpoint(tmp_path / "model", head=None, layers=1)
    first = compress("intent", tmp_path / "a", model_name_or_path=model, do_train=True, **options)
    second = compress("intent", tmp_path / "b", model_name_or_path=tmp_path / "a", do_eval=True, **options)
    assert second["best"] is None
    assert second["candidates"][0]["scores"] == second["original"]["scores"] == first["original"]["scores"]


def test_the_vocabulary_size_is_checked_before_any_work(inputs, tmp_path, capsys):
    out = tmp_path / "out"
    assert status_of("seq-cls", output_dir=out, **inputs, **CUT | {"max_vocab_size": 9}) == 2
    assert "give at least" in capsys.readouterr().err
    assert status_of("seq-cls", output_dir=out, **inputs | {"train_file": ""}, **CUT) == 2
    assert "needs training text" in capsys.readouterr().err
    assert not out.exists()
    assert status_of("seq-cls", output_dir=out, dry_run=True, **inputs, **CUT) == 0
    plan = json.loads((out / "plan.json").read_text())
    assert (plan["stages"], plan["vocabulary"]["size_after"]) == (["cut_vocabulary", "embeddings"], 64)


@pytest.mark.slow
def test_probabilities_are_compared_with_the_uncut_model(inputs, tmp_path, capsys):
    report = compress("seq-cls", tmp_path / "out", **inputs, **CUT | {"max_vocab_size": 54}, max_metric_drop=100)
    source = open_source(str(inputs["model_name_or_path"]))
    (logits,) = OnnxRunner(tmp_path / "out/uncut/model.onnx", 1)(encode(source, sentences(60)))
    predictions = predict(capsys, tmp_path / "out", "--file", inputs["dev_file"])
    positive = [
        prediction["score"] if prediction["label"] == "positive" else 1 - prediction["score"]
        for prediction in predictions
    ]
    moved = np.abs(softmax(logits, axis=1)[:, 1] - positive).mean()
    assert report["best"]["probabilities"]["mean_change"] == pytest.approx(moved, abs=1e-4)
    assert moved > 0.01
    assert tool("benchmark", tmp_path / "out", "--dev_file", inputs["dev_file"], "--rounds", 1) == 0
    shown = capsys.readouterr().out
    assert "cut model, ONNX Runtime" in shown
    assert "original, " not in shown
