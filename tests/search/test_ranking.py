"""`auto` for embedders and rerankers."""

import numpy as np
import pytest
from jobs import sentences
from retrieval_building import write_beir, write_embedder, write_lines
from runs import compress, predict, tool
from tiny import write_checkpoint

pytestmark = pytest.mark.usefixtures("use_timer")


def test_a_pretrained_student_comes_first_and_answers_in_the_originals_space(tmp_path, capsys):
    model = write_embedder(write_checkpoint(tmp_path / "model", head=None, layers=3, neurons=128))
    student = write_checkpoint(tmp_path / "student", head=None, layers=1, neurons=128)  # its first layer
    options = {"encode": "queries", "student": student, "time_budget": "150s", "max_metric_drop": 40, "threads": 1}
    report = compress(
        "embed", tmp_path / "out", model_name_or_path=model, dataset=write_beir(tmp_path / "data"), **options
    )
    made = report["candidates"][1]
    assert (made["heads"], "student" in made, "student" in report["best"]) == ([4], True, True)
    assert report["best"]["neurons"] < made["neurons"] == [128]
    assert f"{report['best']['neurons'][0]} of 128" in (tmp_path / "out/report.html").read_text()
    assert made["score"] > 0.6 * report["original"]["score"]
    (answer,) = predict(capsys, tmp_path / "out", "--text", "a good film")
    assert (len(answer["embedding"]), np.linalg.norm(answer["embedding"])) == (32, pytest.approx(1))
    assert "It is for queries alone" in (tmp_path / "out/best/README.md").read_text()
    assert tool("predict", tmp_path / "out", "--text", "document", "a good film") == 2


@pytest.fixture
def judged(tmp_path):
    """The options for a random reranker, its student, and judgements that are easy to learn."""

    def write(name, count):
        rows = [
            {"query": query, "positive": [f"great {query}"], "negative": [f"dull {query}", f"bad {query}", query]}
            for query in sentences(count, seed=count)
        ]
        return write_lines(tmp_path / name, rows)

    options = {"train_file": write("train.jsonl", 100), "dev_file": write("dev.jsonl", 60), "learning_rate": 2e-3}
    options["model_name_or_path"] = write_checkpoint(tmp_path / "model", labels="a", layers=3)
    options["student"] = write_checkpoint(tmp_path / "student", labels="a", layers=1, seed=1)
    return options | {"time_budget": "170s", "threads": 1}


def test_a_rerankers_student_learns_the_judgements_and_beats_an_original_that_ignores_them(judged, tmp_path):
    report = compress("rerank", tmp_path / "out", **judged)
    assert report["best"]["student"]["name"] == str(judged["student"])
    assert report["best"]["score"] > 95 > 80 > report["original"]["score"]


def test_a_student_that_nearly_meets_the_floor_is_trained_on_before_the_original_is_pruned(
    judged, tmp_path, monkeypatch
):
    monkeypatch.setattr("slimline.search.auto.Search._first_student_seconds", lambda _: 0)
    monkeypatch.setattr("slimline.search.constants.SUPERVISED_NEAR_MISS", 100)
    report = compress("rerank", tmp_path / "out", **judged)
    _, missed, trained_on, *_ = report["candidates"]
    assert missed["drop_bound"] > 1
    assert trained_on["made_by"].startswith(f"{missed['name']}, distilled")
    assert "student" in report["best"]


@pytest.mark.slow
@pytest.mark.parametrize("task", ["rerank", "embed"])
def test_without_a_student_the_original_is_pruned(tmp_path, task):
    model = write_checkpoint(
        tmp_path / "model", head="SequenceClassification" if task == "rerank" else None, labels="a"
    )
    options = {"dataset": write_beir(tmp_path / "data"), "time_budget": "90s", "max_metric_drop": 25, "threads": 1}
    options |= {"student": "none"}
    report = compress(
        task, tmp_path / "out", model_name_or_path=model if task == "rerank" else write_embedder(model), **options
    )
    assert report["best"]["flops"] < 0.7 * report["original"]["flops"]
    assert report["best"]["drop_bound"] <= 25
