"""Each task on a published model and real data. Samples are small, so the margins are wide."""

from dataclasses import replace

import numpy as np
import pytest
from jobs import ROOT
from peers import assert_pipeline_agrees, hugging_face
from runs import QUICK_GRID, compress, in_new_process, predict
from task_building import REAL_DATA, needs_real_data
from tiny import published

from slimline.runtime.timing import time_models

pytestmark = [needs_real_data, pytest.mark.slow]


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    """Nothing here asserts a speed, and timing in full would take half of each test."""

    def once(runners, workload, *_):
        return time_models(runners, replace(workload, batches=workload.batches[:1], singles=workload.singles[:1]), 1)

    monkeypatch.setattr("slimline.candidates.candidate.time_models", once)
    monkeypatch.setattr("slimline.cascade.measurement.time_models", once)
    monkeypatch.setattr("slimline.methods.cascade.SWEEP_SECONDS", 1)
    monkeypatch.setattr("slimline.evaluation.scorer.JOINED_TOKENS", 2000)


def run(task, model, train, dev, folder, **options):
    published(model, weights=True)
    files = {"train_file": REAL_DATA / train, "dev_file": REAL_DATA / dev}
    return compress(task, folder, model_name_or_path=model, **files, **options)


def assert_optimum_agrees(head, run, examples, capsys):
    predictions = predict(capsys, run, *(word for parts in examples for word in ("--text", *parts)))
    assert_pipeline_agrees(head, run / "best", examples, predictions)


def test_sentiment(tmp_path):
    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    report = run("seq-cls", model, "sst2/train.tsv", "sst2/dev.tsv", tmp_path, strategy="auto", target_speedup=1)
    best = report["best"]
    assert round(report["original"]["score"], 2) == 91.06
    assert best["drop"] <= 1
    assert best["size_bytes"] < 70e6
    assert len(best["run_time_products"]) + len(best["float_products"]) < 6
    alone = in_new_process(ROOT / "tests/serve_alone.py", tmp_path / "best", REAL_DATA / "sst2/dev.tsv", cwd=tmp_path)
    assert abs(float(alone.stdout) - best["score"]) < 0.15  # one sentence, should a rounding flip


def test_a_cascade_of_a_tiny_model_and_a_fine_tuned_one(tmp_path, capsys):
    names = "google/bert_uncased_L-2_H-128_A-2", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    for name in names:
        published(name, weights=True)
    files = {"train_file": REAL_DATA / "sst2/train.tsv", "dev_file": REAL_DATA / "sst2/dev.tsv"}
    options = {"max_steps": 300, "per_device_train_batch_size": 32, "learning_rate": 3e-4, "max_eval_samples": 200}
    options |= {"cascade_model_name_or_path": ";".join(names), "max_metric_drop": 3}
    report = compress("cascade", tmp_path, **files, **options)
    assert report["best"]["met"]
    assert 30 < report["cascade"]["eval_exit_distribution"][0] < 190
    assert_optimum_agrees(
        "SequenceClassification", tmp_path, [["A warm and clever film."], ["It is not unwatchable."]], capsys
    )


def test_named_entities(tmp_path, capsys):
    files = "conll2003/train.txt", "conll2003/valid.txt"
    report = run("token-cls", "dslim/bert-base-NER", *files, tmp_path, strategy="embeddings", max_eval_samples=100)
    assert report["original"]["score"] > 92
    assert report["best"]["met"]
    (prediction,) = predict(capsys, tmp_path, "--text", "Maria Lopez moved to Lisbon.")
    assert [(entity["type"], entity["text"]) for entity in prediction["entities"]] == [
        ("PER", "Maria Lopez"),
        ("LOC", "Lisbon"),
    ]
    examples = [["Maria Lopez moved to Lisbon."], ["Szymborska met the United Nations' envoy in Kraków."]]
    assert_optimum_agrees("TokenClassification", tmp_path, examples, capsys)


def test_question_answering(tmp_path, capsys):
    model, files = (
        "distilbert/distilbert-base-cased-distilled-squad",
        ("squad/train-sample.json", "squad/dev-v1.1.json"),
    )
    options = {"strategy": "embeddings", "max_eval_samples": 48, "serve_batch_size": 4}
    report = run("qa", model, *files, tmp_path, **options)
    assert report["original"]["score"] > 75
    assert report["best"]["drop"] < 3
    (answer,) = predict(capsys, tmp_path, "--text", "Where did Maria move?", "In 2019, Maria moved to Lisbon for work.")
    assert answer["answer"] == "Lisbon"
    context = "In 2019, Maria moved to Lisbon for work. She has lived in Lisbon ever since."
    assert_optimum_agrees("QuestionAnswering", tmp_path, [["Where is Maria?", context], ["When?", context]], capsys)


def test_reranking(tmp_path, capsys):
    model = published("cross-encoder/ms-marco-MiniLM-L6-v2", weights=True).name
    options = {
        "strategy": "embeddings",
        "max_eval_samples": 12,
        "top_k": 5,
        "serve_batch_size": 4,
        "max_metric_drop": 5,
    }
    report = compress("rerank", tmp_path, model_name_or_path=model, dataset=REAL_DATA / "obliqa", **options)
    assert report["original"]["score"] > 50
    assert report["best"]["agreement"] > 99
    (answer,) = predict(capsys, tmp_path, "--text", "Where is Lisbon?", "Bread is baked.", "Lisbon is in Portugal.")
    assert (answer["top"], answer["scores"][0] < -5) == ("1", True)  # its activation is the identity


def test_embedding(tmp_path, capsys):
    model, texts = published("sentence-transformers/all-MiniLM-L6-v2", weights=True).name, ["Wing flutter", "Lift?"]
    options = {"strategy": "ptq", "max_eval_samples": 8, "max_corpus_size": 60, "max_metric_drop": 15, **QUICK_GRID}
    options |= {"encode": "queries", "serve_batch_size": 1}
    report = compress("embed", tmp_path, model_name_or_path=model, dataset=REAL_DATA / "cranfield", **options)
    assert report["original"]["score"] > 30
    assert (report["best"]["float_products"], report["best"]["batch_effect"] < 1e-6) == ([], True)
    ours = [answer["embedding"] for answer in predict(capsys, tmp_path, "--text", texts[0], "--text", texts[1])]
    (served, *_), (original, *_) = hugging_face(
        ["embed", tmp_path / "best", texts, "onnx"], ["embed", model, texts, "torch"]
    )
    np.testing.assert_allclose(ours, served, atol=1e-5)
    assert np.multiply(ours, original).sum(axis=1).min() > 0.98


def test_intents_and_slots(tmp_path):
    options = {"max_steps": 200, "learning_rate": 1e-3, "per_device_train_batch_size": 32, "max_eval_samples": 300}
    options |= {"strategy": "ptq", **QUICK_GRID}
    report = run("intent", "google/bert_uncased_L-2_H-128_A-2", "snips/train", "snips/dev", tmp_path, **options)
    assert report["best"]["scores"]["intent_accuracy"] > 85
    assert report["best"]["scores"]["slot_f1"] > 45
