"""`slimline embed`, on tiny models."""

import json

import numpy as np
import onnxruntime
import pytest
from peers import hugging_face
from retrieval_building import write_beir, write_embedder
from runs import QUICK_GRID, compress, predict, status_of, tool
from slimline.tasks.embedding.compress_embedder import EmbeddingOptions, build_task
from tiny import encode, write_checkpoint
from tiny_families import write_relative

from compression_core.batches import Signature
from compression_core.models.loading import load_model
from compression_core.models.source import open_source
from slimline.evaluation.drop import DropEstimator
from slimline.evaluation.scorer import Scorer

TEXTS = ["who lives in paris", "a", "the film was very good and the music was fine " * 9]
PROMPTS = {"query": "what is: ", "document": "this book: "}
LOOSE = {"max_metric_drop": 100, "threads": 1}
VARIANTS = {
    "mean": {"prompts": PROMPTS, "default_prompt_name": "query", "length": 20},
    "cls": {"pooling": ["cls"], "after": ["Tanh", "Normalize"], "truncate_dim": 16},
    "several": {
        "pooling": ["weightedmean", "max", "lasttoken", "mean_sqrt_len_tokens", "cls"],
        "after": ["GELU", "Identity"],
        "include_prompt": False,
        "prompts": PROMPTS,
    },
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_beir(tmp_path_factory.mktemp("data"), train=80, dev=40, test=20)


@pytest.fixture(scope="module")
def run(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("run")
    model = write_embedder(
        write_relative(folder / "model", "mpnet", None), after=["Tanh", "Normalize"], prompts=PROMPTS
    )
    options = {"strategy": "prune ptq", "keep_flops": 0.8, **QUICK_GRID, **LOOSE}
    return folder, compress("embed", folder / "out", model_name_or_path=model, dataset=data, **options)


def loaded(folder, data, **options):
    source = open_source(folder)
    task = build_task(
        EmbeddingOptions(output_dir="unused", dataset=str(data), max_seq_length=source.default_length, **options),
        source,
    )
    return task, Signature(source.input_names, task.outputs, source.pad_token_id), load_model(source, task.head)


def vectors(capsys, folder, *name, size=32):
    words = [word for text in TEXTS for word in ("--text", *name, text)]
    return np.array([answer["embedding"] for answer in predict(capsys, folder, *words, "--batch_size", size)])


def test_the_vectors_stay_in_the_originals_space_whatever_their_batch(run, data, capsys):
    folder, report = run
    task, signature, original = loaded(folder / "model", data)
    features = task.evaluator.encode([{"text": text, "prompt": PROMPTS["query"]} for text in TEXTS])
    ours, theirs = vectors(capsys, folder / "out", "query"), np.array(signature.run(original, features, 1))[:, 0]
    assert report["best"]["flops"] < report["original"]["flops"]
    assert ours.shape == (3, 24) and (ours * theirs).sum(axis=1).min() > 0.9
    np.testing.assert_allclose(vectors(capsys, folder / "out", "query", size=1), ours, atol=1e-5)
    assert np.abs(vectors(capsys, folder / "out") - ours).max() > 0.05  # as in `encode`, no prompt is the default


def test_the_graph_gives_the_tokens_first_and_takes_padding_on_the_left(run):
    session = onnxruntime.InferenceSession(run[0] / "out/best/model.onnx")
    assert [output.name for output in session.get_outputs()] == ["last_hidden_state", "sentence_embedding"]
    right = encode(open_source(run[0] / "model"), TEXTS[:2])
    left = {name: np.array([rows[0], np.roll(rows[1], 3)]) for name, rows in right.items()}
    (tokens, pooled), (rolled, same) = (session.run(None, inputs) for inputs in (right, left))
    assert tokens.shape == (2, 6, 32)
    np.testing.assert_allclose(rolled[1, 3:], tokens[1, :3], atol=1e-5)
    np.testing.assert_allclose(same, pooled, atol=1e-5)


def test_the_report_and_the_check_have_both_indexes(run, data):
    folder, report = run
    scores = report["original"]["scores"]
    assert scores["ndcg@10"] == scores["reindexed_ndcg@10"] == report["original"]["score"] > 15
    assert f"{report['best']['scores']['reindexed_ndcg@10']:.2f}." in (folder / "out/report.html").read_text()
    assert (
        tool("check", folder / "out", "--dev_file", data / "qrels/test.tsv", "--output_file", folder / "check.json")
        == 0
    )
    result = json.loads((folder / "check.json").read_text())
    assert (result["original"], result["best"]) == pytest.approx((report["test"]["original"], report["test"]["best"]))


def test_a_model_that_moves_the_space_or_spoils_the_passages_is_not_within_the_floor(tmp_path, data):
    task, signature, model = loaded(write_embedder(tmp_path, prompts=PROMPTS), data)
    scorer = Scorer(task.evaluator, signature, task.splits.dev, "ndcg@10")
    original, word = scorer(model, 32), model.source.tokenizer.token_to_id("this")
    turned = scorer(lambda inputs: [model(inputs)[0][:, ::-1]], 32)
    spoilt = scorer(lambda inputs: [model(inputs)[0] * np.where(inputs["input_ids"][:, 1:2] == word, -1, 1)], 32)
    assert turned.score < 15 and turned.scores["reindexed_ndcg@10"] == pytest.approx(original.score)
    assert spoilt.score == original.score > 40
    for found in turned, spoilt:
        assert min(scorer.worst_drop(original, found), DropEstimator(scorer, original, 0)(found, 1).bound) > 20


def test_for_queries_alone_only_the_original_encodes_the_corpus(tmp_path, data):
    task, signature, model = loaded(write_embedder(tmp_path), data, encode="queries")
    scorer, rows = Scorer(task.evaluator, signature, task.splits.dev, "ndcg@10"), []

    def counting(inputs):
        rows[-1] += len(inputs["input_ids"])
        return model(inputs)

    for _ in range(2):
        rows.append(0)
        assert "reindexed_ndcg@10" not in scorer(counting, 32).scores
    assert rows == [40 + 150, 40]


@pytest.mark.parametrize(("side", "size", "share"), [("queries", 1000, 1), ("queries", 250, 0.25), ("both", 500, 0.5)])
def test_the_scored_queries_passages_are_learnt_no_more_often_than_others_will_be(tmp_path, side, size, share):
    data, model = write_beir(tmp_path / "data", 1000, dev=100), write_embedder(tmp_path / "model")
    splits = loaded(model, data, encode=side, max_corpus_size=size)[0].splits
    corpus, targets = splits.dev.corpus, [row["targets"] for row in splits.supervised.rows]
    learnt, held = {corpus[t["passage"]]["id"] for t in targets}, corpus[: targets[0]["first_passage"]]
    assert np.mean([row["judgements"].keys() <= learnt for row in splits.dev.rows]) == pytest.approx(share, abs=0.12)
    assert not {row["id"] for row in held} & learnt
    assert not {row["text"] for row in held} & {row["text"] for row in splits.train.rows}


def test_a_corpus_too_large_to_encode_is_cut_to_the_relevant_and_the_hard(tmp_path, capsys):
    data = write_beir(tmp_path / "data", 1000, dev=300)
    dev = loaded(write_embedder(tmp_path / "model"), data, max_corpus_size=150)[0].splits.dev
    assert (len(dev.corpus), 100 <= len(dev) < 120) == (150, True)
    assert {id_ for row in dev.rows for id_ in row["judgements"]} <= {row["id"] for row in dev.corpus}
    assert "search 150 of the passages" in capsys.readouterr().out


def test_a_pruned_checkpoint_is_an_embedder_too(run, data):
    task, signature, model = loaded(run[0] / "out/keep_flops_0.8", data)
    (wanted,) = (c["score"] for c in run[1]["candidates"] if c["name"] == "keep_flops_0.8/model")
    assert Scorer(task.evaluator, signature, task.splits.dev, "ndcg@10")(model, 32).score == pytest.approx(
        wanted, abs=15
    )
    assert task.settings["prompts"] == PROMPTS and "2_Dense/model.safetensors" in task.files


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (("modules.json", "models.Normalize", "models.LayerNorm"), {}, "Transformer, Pooling, LayerNorm"),
        (("modules.json", "1_Pooling", "../elsewhere"), {}, "has no ../elsewhere/config.json"),
        (("1_Pooling/config.json", "mean", "median"), {}, "the pooling mode median"),
        (("config.json", "BertModel", "BertForQuestionAnswering"), {}, "name an embedder"),
        (None, {"label_column": "a"}, "takes no --label_column"),
        (None, {"metric": "map"}, "this task has ndcg@10"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, data, capsys, change, options, message):
    model = write_embedder(tmp_path / "model")
    if change:
        (model / change[0]).write_text((model / change[0]).read_text().replace(*change[1:]))
    assert status_of("embed", output_dir=tmp_path / "out", model_name_or_path=model, dataset=data, **options) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_sentence_transformers_gives_what_predict_does_for_the_original_and_for_best(tmp_path, run, data, capsys):
    folders = [run[0] / "out/best"]
    for name, variant in VARIANTS.items():
        model, export = write_embedder(tmp_path / name, **variant), tmp_path / f"{name}_float"
        options = {"do_export": True, "export_model_dir": export, "max_eval_samples": 10, "threads": 1}
        compress("embed", tmp_path / f"{name}_out", model_name_or_path=model, dataset=data, **options)
        folders.append(export)
    calls = [["embed", folder, TEXTS, "onnx"] for folder in folders] + [
        ["embed", tmp_path / n, TEXTS, "torch"] for n in VARIANTS
    ]
    code = (folders[0] / "README.md").read_text().split("```python")[1].split("```")[0]
    *results, printed = hugging_face(*calls, ["run_code", code, folders[0].parent])
    for folder, theirs in zip([*folders, *folders[1:]], results, strict=True):
        ours = [vectors(capsys, folder, *name) for name in ((), ("query",), ("document",))]
        np.testing.assert_allclose(ours, theirs, atol=2e-5, err_msg=str(folder))
    assert len(printed.strip("[]\n ").split()) == 24


@pytest.mark.slow
def test_a_corpus_alone_is_enough_for_the_training_methods_and_a_cut_vocabulary(tmp_path, data):
    options = {"strategy": "dynabert qat embeddings", "max_steps": 4, "prune_embeddings": True, "max_eval_samples": 40}
    model = write_embedder(write_checkpoint(tmp_path / "model", head=None), pooling=["cls"])
    report = compress(
        "embed", tmp_path / "out", model_name_or_path=model, corpus_file=data / "corpus.jsonl", **options, **LOOSE
    )
    assert (report["scored_against"], report["original"]["score"]) == ("agreement with the original", 100)
    assert min(candidate["score"] for candidate in report["candidates"]) > 50
    assert (tmp_path / "out/pretrained_model/1_Pooling/config.json").is_file()
