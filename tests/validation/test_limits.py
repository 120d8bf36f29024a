"""Input beyond the stated limits, broken input, and sizes beyond what one ONNX file holds."""

import itertools
import json
import tracemalloc

import numpy as np
import pyarrow
import pytest
from jobs import write_sentiment
from pyarrow import parquet
from runs import compress, predict, status_of, tool
from safetensors.numpy import load_file, save_file
from tiny import write_checkpoint

from compression_core import InputError
from compression_core.data.json_rows import MAX_NESTING
from compression_core.data.labels import MAX_LABELS
from compression_core.data.text import MAX_ROW_CHARACTERS
from compression_core.models.source import open_source
from slimline.export import onnx_files

HEADS = {"seq-cls": "SequenceClassification", "token-cls": "TokenClassification", "qa": "QuestionAnswering"}


def long_text():
    return "a " * (MAX_ROW_CHARACTERS // 2 + 1)


def nested(levels):
    return '{"text": "good", "label": 1, "more": ' + "[" * (levels - 1) + "]" * (levels - 1) + "}\n"


def flagged(place):
    return json.dumps({"text": "good", "labels": [int(n == place) for n in range(MAX_LABELS + 1)]})


def dry_run(tmp_path, task, path, *, trained=True):
    labels = ("O", "B-PER") if task == "token-cls" else ("negative", "positive")
    model = write_checkpoint(tmp_path / "model", head=HEADS[task] if trained else None, labels=labels)
    return status_of(task, model_name_or_path=model, train_file=path, dry_run=True, output_dir=tmp_path / "out")


FAULTS = [
    ("seq-cls", "a.tsv", lambda: f"text\tlabel\ngood\t1\n{long_text()}\t0", "row 3: longer than 10,000,000"),
    ("seq-cls", "a.json", lambda: json.dumps([{"text": "a"}, {"text": long_text()}]), "row 2: longer than"),
    ("token-cls", "a.txt", lambda: f"tom B-PER\n\n{long_text()}", "row 3: longer than"),
    ("token-cls", "a.txt", lambda: "tom B-PER\nis O\n" * 250_001, "row 1: a sentence of over 500,000 words"),
    ("qa", "a.json", lambda: json.dumps({"context": long_text(), "qas": [{"question": "a"}]}), "row 1: longer than"),
    ("seq-cls", "a.jsonl", lambda: nested(MAX_NESTING) + nested(MAX_NESTING + 1), "row 2: JSON nested over 100"),
    ("qa", "a.json", lambda: "[" * 1_000_000, "JSON nested over 100"),
    ("seq-cls", "a.csv", lambda: "text,label\n" + "".join(f"a,c{n}\n" for n in range(MAX_LABELS + 1)), "over 20,000"),
    ("token-cls", "a.txt", lambda: "".join(f"a B-c{n}\n\n" for n in range(MAX_LABELS + 1)), "over 20,000"),
    ("seq-cls", "a.csv", lambda: "text,label\n" + "good,yes\n" * 9, "a single class"),
    ("token-cls", "a.txt", lambda: "".join(f"tom O\n{n} O\n\n" for n in range(9)), "a single class"),
    ("seq-cls", "a.jsonl", lambda: json.dumps({"text": long_text()}) + '\n{"text": "a"}', "row 1: longer than"),
    ("token-cls", "a.json", lambda: json.dumps([{"tokens": ["a" * 1000] * 10_000}]), "row 1: longer than"),
    ("seq-cls", "a.csv", lambda: ("1," * 500_000 + "1\n") * 20, "over 5,000 columns"),
    ("seq-cls", "a.jsonl", lambda: "".join(f'{{"k{n}": 1}}\n' for n in range(5001)) + "{", "over 5,000 different keys"),
    ("seq-cls", "a.jsonl", lambda: "\n".join(map(flagged, (0, 1))), "over 20,000"),
    ("qa", "a.tsv", lambda: 'question\tcontext\tanswers\na\tb\t["a", ' + "[" * 5000 + "]" * 5001, "nested too deep"),
    ("seq-cls", "a.csv", lambda: "text,label\n", "has no examples"),
]


@pytest.mark.parametrize(("task", "name", "content", "said"), FAULTS)
def test_bad_data_is_refused_by_its_cause(tmp_path, capsys, task, name, content, said):
    (tmp_path / name).write_text(content())
    assert dry_run(tmp_path, task, tmp_path / name, trained=task == "qa") == 2
    error = capsys.readouterr().err
    assert said in error
    assert name in error


@pytest.mark.parametrize("short", [0, 30])
def test_a_small_parquet_file_is_not_unpacked_to_a_huge_row(tmp_path, capsys, short):
    table = pyarrow.table({"text": [*["good"] * short, 5 * long_text()]})
    parquet.write_table(table, tmp_path / "a.parquet", compression="zstd")
    tracemalloc.start()
    status, peak = dry_run(tmp_path, "seq-cls", tmp_path / "a.parquet"), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (status, peak < 4 * MAX_ROW_CHARACTERS) == (2, True)
    assert f"from row {short + 1}: longer than" in capsys.readouterr().err


@pytest.mark.slow
def test_a_label_that_first_comes_after_very_many_combinations_is_a_class(tmp_path):
    triples = itertools.islice(itertools.combinations([f"c{n}" for n in range(70)], 3), 50_100)
    rows = [*triples, *[("late", f"c{n}") for n in range(9)]]
    (tmp_path / "a.jsonl").write_text(
        "\n".join(json.dumps({"text": f"good {n}", "labels": r}) for n, r in enumerate(rows))
    )
    assert dry_run(tmp_path, "seq-cls", tmp_path / "a.jsonl", trained=False) == 0
    assert "late" in json.loads((tmp_path / "out/plan.json").read_text())["train"]["label_counts"]


def test_a_trained_head_is_not_trained_on_a_single_class(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("text,label\n" + "".join(f"good {n},positive\n" for n in range(9)))
    options = {"model_name_or_path": write_checkpoint(tmp_path / "model"), "train_file": tmp_path / "a.csv"}
    for more, status in [({"do_train": True}, 2), ({"strategy": "qat"}, 2), ({"strategy": "ptq"}, 0)]:
        assert status_of("seq-cls", output_dir=tmp_path / "out", dry_run=True, **options, **more) == status
        assert ("a single class" in capsys.readouterr().err) == bool(status)


@pytest.mark.parametrize(
    ("task", "name", "row"),
    [
        ("seq-cls", "a.tsv", "a good film {0}\tpositive\nit was dull {0}\tnegative\n"),
        ("token-cls", "a.txt", "tom B-PER\nsaw O\n{0} O\n\n" * 2),
        ("qa", "a.jsonl", '{{"question": "who", "context": "tom saw {0}", "answer": "tom"}}\n' * 2),
    ],
)
@pytest.mark.slow
def test_rows_stream_past(tmp_path, task, name, row):
    def peak(count):
        (tmp_path / name).write_text("".join(map(row.format, range(count // 2))))
        tracemalloc.start()
        try:
            assert dry_run(tmp_path, task, tmp_path / name) == 0
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(100)  # for the imports
    assert (peak(16_000) - peak(6000)) / 10_000 < 150  # bytes a row; a row in memory takes over 400


def test_weights_that_are_not_numbers_and_a_strangers_tokenizer_are_named(tmp_path, capsys):
    model = write_checkpoint(tmp_path / "model")
    options = {"model_name_or_path": model, "train_file": write_sentiment(tmp_path / "a.tsv", 20), "do_eval": True}
    weights, vocabulary = load_file(model / "model.safetensors"), (model / "vocab.txt").read_text()
    save_file(weights | {"classifier.bias": np.array([0, np.nan], np.float32)}, model / "model.safetensors")
    for tokens, said in [
        (vocabulary, "classifier.bias holds NaN"),
        (vocabulary + "one\nmore\n", "use the tokenizer that the model was trained with"),
        (vocabulary[:200], "check that it is the tokenizer"),
    ]:
        (model / "vocab.txt").write_text(tokens)
        assert status_of("seq-cls", output_dir=tmp_path / "out", **options) == 2
        assert said in capsys.readouterr().err


@pytest.mark.parametrize(("factor", "said"), [(0, "nothing but zeros"), (1e38, "its weights are corrupt")])
def test_weights_that_are_blank_or_huge_are_named(tmp_path, capsys, factor, said):
    model = write_checkpoint(tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    weights |= {name: np.sign(array) * np.float32(factor) for name, array in weights.items() if "layer.1." in name}
    save_file(weights, model / "model.safetensors")
    data = write_sentiment(tmp_path / "a.tsv", 20)
    status_of("seq-cls", model_name_or_path=model, dev_file=data, do_eval=True, output_dir=tmp_path / "out")
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "damage", "said"),
    [
        ("config.json", {"id2label": ["a", "b"]}, "an entry of the wrong form"),
        ("config.json", {"stack": {"heads": [1]}}, "an entry of the wrong form"),
        ("tokenizer_config.json", {"added_tokens_decoder": {"0": {}}}, "not a readable tokenizer"),
    ],
)
def test_a_models_damaged_settings_are_named(tmp_path, name, damage, said):
    file = write_checkpoint(tmp_path / "model") / name
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | damage))
    with pytest.raises(InputError, match=said):
        open_source(str(file.parent))


def test_weights_too_large_for_one_file_lie_beside_the_graph_and_are_served(tmp_path, monkeypatch, capsys):
    options = {"model_name_or_path": write_checkpoint(tmp_path / "model"), "strategy": "prune", "keep_flops": 0.9}
    options["train_file"] = write_sentiment(tmp_path / "a.tsv", 40)
    monkeypatch.setattr(onnx_files, "MOST_BYTES", 1000)
    monkeypatch.setattr(onnx_files, "_MOST_IN_MEMORY", 1000)
    best = compress("seq-cls", tmp_path / "out", **options)["best"]
    served = (tmp_path / "out/best").rename(tmp_path / "served")
    sizes = [(served / name).stat().st_size for name in ("model.onnx", "model.onnx.data")]
    assert sum(sizes) == best["size_bytes"]
    assert predict(capsys, served, "--text", "a good film")[0]["label"] in ("negative", "positive")
    (served / "model.onnx.data").unlink()
    assert tool("predict", served, "--text", "a good film") == 2
    assert "model.onnx.data" in capsys.readouterr().err
