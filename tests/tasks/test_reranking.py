"""`slimline rerank`, on tiny models."""

import json

import numpy as np
import paddle
import pytest
from peers import hugging_face
from retrieval_building import write_beir, write_lines
from runs import QUICK_GRID, compress, predict, status_of, tool
from slimline.tasks.reranking.compress_reranker import OPTIONS
from slimline.tasks.reranking.data import read_data, read_split
from slimline.tasks.reranking.loss import LISTWISE_WEIGHT, listwise_loss
from tiny import encode, write_checkpoint

from compression_core.batches import Batch
from compression_core.models.loading import load_model
from compression_core.models.source import open_source

SETTINGS = {"max_seq_length": 64, "truncation_side": "right", "top_k": 5}
QUERY, PASSAGES = "who lives in paris", ["anna lives in paris", "a dull film", "tom works in london and in paris"]
LOOSE = {"max_metric_drop": 100, "threads": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("reranker"), labels=("LABEL_0",))


@pytest.fixture(scope="module")
def run(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("run")
    data = write_beir(folder / "data", train=80, dev=40, test=20)
    options = {"strategy": "prune ptq", "keep_flops": 0.7, "top_k": 8, "metric": "recall@3", **QUICK_GRID, **LOOSE}
    return folder, compress("rerank", folder / "out", model_name_or_path=model, dataset=data, **options)


def test_a_run_is_scored_by_query_and_says_what_became_of_the_ranking(run):
    folder, report = run
    assert (report["rows"]["dev"], report["test"]["rows"], report["scored_against"]) == (40, 20, "labels")
    assert 0 < report["original"]["scores"]["recall@3"] == report["original"]["score"] < 100
    assert report["original"]["scores"]["recall@100"] > 90  # BM25 has found them
    for page in "report.html", "best/README.md":
        assert "top ten, and its first result is another" in (folder / "out" / page).read_text()


def test_scores_keep_the_originals_scale_and_do_not_depend_on_the_batch(run, model, capsys):
    folder, original = run[0], load_model(open_source(model))
    rows = read_split(folder / "data/qrels/test.tsv", SETTINGS).rows
    file = write_lines(
        folder / "rows.jsonl", [{"query": r["query"], "passages": [*r["candidates"].values()]} for r in rows]
    )
    together, alone = (predict(capsys, folder / "out", "--file", file, "--batch_size", size) for size in (32, 1))
    ours = np.ravel([answer["scores"] for answer in together])
    np.testing.assert_allclose(ours, np.ravel([answer["scores"] for answer in alone]), atol=1e-5)
    (logits,) = original(
        encode(original.source, [(r["query"], text) for r in rows for text in r["candidates"].values()])
    )
    theirs = 1 / (1 + np.exp(-logits[:, 0]))
    assert (ours.mean(), ours.std()) == pytest.approx((theirs.mean(), theirs.std()), abs=0.2 * theirs.std())
    assert all(answer["top"] == str(np.argmax(answer["scores"])) for answer in together)


def test_check_and_benchmark_take_a_qrels_file(run):
    folder, report = run
    words = folder / "out", "--dev_file", folder / "data/qrels/test.tsv", "--output_file", folder / "result.json"
    assert tool("check", *words) == 0
    result = json.loads((folder / "result.json").read_text())
    assert (result["original"], result["best"]) == pytest.approx((report["test"]["original"], report["test"]["best"]))
    assert tool("benchmark", *words, "--no_baselines", "--rounds", 1, "--timing_tokens", 200) == 0
    assert json.loads((folder / "result.json").read_text())["models"][0]["score"] == pytest.approx(result["best"])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"query": "q", "candidates": ["a b", "c"], "labels": [0, 1]}'),
        ("a.jsonl", '{"query": "q", "positive": ["c"], "negative": ["a b"]}'),
        (
            "a.jsonl",
            '{"query": "q", "docs": [{"title": "a", "text": "b", "label": 0}, {"id": 4, "text": "c", "label": 1}]}',
        ),
        ("a.csv", "query,passages,labels\nq,\"['a b', 'c']\",\"[0, 1]\"\n"),
        ("a.tsv", "query\tpassage\tlabel\tscore\nq\ta b\t0\t7.5\nq\tc\t1\t3.1\n"),
    ],
)
def test_a_query_with_its_candidates_reads_alike_in_any_layout(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    (row,) = read_split(tmp_path / name, SETTINGS).rows
    assert row["query"] == "q"
    assert {text: row["judgements"][id_] for id_, text in row["candidates"].items()} == {"a b": 0, "c": 1}


def test_training_lists_put_a_more_relevant_candidate_first_and_have_no_scored_query(tmp_path, model):
    rows = [{"query": query, "candidates": [*"abcdef"], "labels": [0, 2, 1, 0, 0, 0]} for query in ("one", "Two ")]
    rows += [{"query": "none", "candidates": [*"ab"], "labels": [0, 0]}]
    files = {"train": rows, "dev": [rows[0] | {"query": "two"}]}
    files = {f"{name}_file": str(write_lines(tmp_path / f"{name}.jsonl", each)) for name, each in files.items()}
    lists = read_data(OPTIONS(output_dir="unused", **files), SETTINGS).supervised.rows
    assert {row["query"] for row in lists} == {"one"}
    for first, *others in ([*row["candidates"].values()] for row in lists):
        assert len(others) == 3
        assert first == "b" or (first == "c" and "b" not in others)


def test_the_listwise_loss_compares_each_list_with_itself():
    batch = Batch({}, {"is_relevant": np.array([True, False, True, False, False])})
    loss = listwise_loss([paddle.to_tensor([[0.0], [0.0], [9.0], [9.0], [9.0]])], batch)
    assert float(loss) / LISTWISE_WEIGHT == pytest.approx((np.log(2) + np.log(3)) / 2, rel=1e-5)


def test_without_judgements_the_original_is_the_reference_and_qat_learns_from_it(tmp_path, model):
    rows = read_split(write_beir(tmp_path / "data") / "qrels/dev.tsv", SETTINGS).rows
    file = write_lines(
        tmp_path / "rows.jsonl", [{"query": r["query"], "passages": [*r["candidates"].values()]} for r in rows]
    )
    report = compress(
        "rerank", tmp_path / "out", model_name_or_path=model, train_file=file, strategy="qat", max_steps=4, **LOOSE
    )
    assert (report["scored_against"], report["original"]["score"]) == ("agreement with the original", 100)
    assert min(candidate["score"] for candidate in report["candidates"]) > 97


@pytest.mark.parametrize(
    ("options", "content", "message"),
    [
        ({}, '{"query": "q", "candidates": ["a", "b"], "labels": [1]}', "row 1: it has 2 candidates, but 1 labels"),
        ({}, '{"query": "q", "passage": "a"}\n{"query": "r", "passage": "b"}', "no query has two candidates"),
        ({}, '{"a": "q", "b": "a"}\n{"a": "q", "b": "b"}', "--text_columns QUERY CANDIDATES"),
        ({"top_k": 5}, '{"query": "q", "candidates": ["a", "b"]}', "--top_k is not for given candidates"),
        ({"do_train": True}, '{"query": "q", "candidates": ["a", "b"]}', "--do_train would change the scores"),
    ],
)
def test_bad_input_is_named(tmp_path, model, capsys, options, content, message):
    (file := tmp_path / "rows.jsonl").write_text(content)
    assert status_of("rerank", output_dir=tmp_path / "out", model_name_or_path=model, train_file=file, **options) == 2
    assert message in capsys.readouterr().err


def test_a_classifier_is_refused(tmp_path, capsys):
    options = {"model_name_or_path": write_checkpoint(tmp_path / "model"), "dataset": write_beir(tmp_path / "data")}
    assert status_of("rerank", output_dir=tmp_path / "out", **options) == 2
    assert "is not a cross-encoder with one output" in capsys.readouterr().err


@pytest.mark.slow
def test_a_cross_encoder_gives_what_predict_does(run, capsys):
    best = run[0] / "out/best"
    code = (best / "README.md").read_text().split("```python")[1].split("```")[0]
    theirs, printed = hugging_face(
        ["cross_encoder", best, [[QUERY, p] for p in PASSAGES], "onnx"], ["run_code", code, best.parent]
    )
    assert predict(capsys, best, "--text", QUERY, *PASSAGES)[0]["scores"] == pytest.approx(theirs, abs=1e-5)
    assert len(printed.strip("[]\n").split()) == 2
